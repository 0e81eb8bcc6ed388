"""What Claude Code, which the Claude Agent SDK runs, writes into a request about the run and the machine."""

import re

from aes.core.text import map_strings
from aes.providers.events import Json

_SIGNATURE = re.compile(r'"session_id"\s*:|_session_[0-9a-f-]{36}')
_MACHINE = re.compile(r"(?m)^( - (?:Platform|Shell|OS Version): ).*$")
_NOTES_FOLDER = re.compile(r"(?<=/\.claude/projects/)[\w-]+")
"""Its name is the working folder's path, with dashes, which is not recognised as that path."""


def without_run_details(body: Json) -> Json:
    """The body without the ids of the device and the session, and without what describes the machine."""
    metadata = body.get("metadata")
    if not isinstance(metadata, dict) or not _SIGNATURE.search(str(metadata.get("user_id"))):
        return body
    plain: Json = map_strings(body, _without_machine)
    return plain | {"metadata": metadata | {"user_id": ""}}


def _without_machine(text: str) -> str:
    text = _NOTES_FOLDER.sub("", text)
    return _MACHINE.sub(r"\1", text) if "# Environment\n" in text else text
