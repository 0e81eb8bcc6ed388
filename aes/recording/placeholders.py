"""What replay puts in the environment, since clients refuse to start without a key or a region."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from aes.core.exchange import Channel
from aes.providers.environment import Needs, joined, needs_of, variables_for
from aes.recording.take import Take
from aes.redaction.secrets import PLACEHOLDER_KEY

FIRST_RELEASE_KEYS = (
    *("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AZURE_OPENAI_API_KEY", "GEMINI_API_KEY"),
    *("GROQ_API_KEY", "MISTRAL_API_KEY", "OPENROUTER_API_KEY"),
)
"""The first release gave each of these a placeholder, so a recording that does not say what it needs gets them all."""

_HEAD_BYTES = 4096
_FIELD = re.compile(rb'"environment":\s*(\{[^{}]*\})|"(parts|takes)":')


def needs_now(takes: Sequence[Take]) -> dict[str, str]:
    """For takes that the agent has just made or replayed, in this process's environment."""
    requests = [exchange.request for take in takes for exchange in take.exchanges if exchange.channel is Channel.AGENT]
    return needs_of(requests, os.environ, sys.modules)


def placeholders_for(all_needs: Iterable[Needs | None]) -> dict[str, str]:
    """The variables for recordings with these needs. None stands for one that does not say."""
    known = [dict.fromkeys(FIRST_RELEASE_KEYS, "") if needs is None else needs for needs in all_needs]
    return variables_for(joined(known), PLACEHOLDER_KEY)


def recorded_needs(folder: Path) -> list[Needs | None]:
    """The distinct needs of a project's recordings.

    They must be known before the agent is imported, so only the start of each file is read.
    """
    fields: set[bytes] = set()
    for parent, _, names in os.walk(folder):
        if parent != str(folder):  # Files directly in the folder belong to no case.
            fields.update(_needs_field(os.path.join(parent, name)) for name in names if name.endswith(".json"))
    return [_parsed(field) for field in sorted(fields)] or [None]


def _needs_field(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            found = _FIELD.search(file.read(_HEAD_BYTES))
    except OSError:  # Replaying its case says what is wrong with the file.
        return b""
    return (found and found[1]) or b""


def _parsed(field: bytes) -> Needs | None:
    try:
        return {
            name: value for name, value in json.loads(field).items() if isinstance(value, str) and "\0" not in value
        }
    except ValueError:
        return None


def fill_in(variables: Mapping[str, str]) -> list[str]:
    """Set each of the variables that is missing, and return the names of those."""
    missing = {name: value for name, value in variables.items() if not os.environ.get(name)}
    os.environ.update(missing)
    return list(missing)
