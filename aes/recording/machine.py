"""What describes the machine, such as its host name. A request may hold this one's in place of the recording one's.

A take keeps its text as it was, and pins the facts that its requests hold. So only the step from the pinned value
to today's is forgiven, and a take without pins matches as it always has.
"""

import contextlib
import os
import platform
import re
import socket
from collections.abc import Iterable, Mapping

from aes.core.exchange import Exchange, Reply, Request
from aes.core.pool import outer_parts
from aes.core.text import quick_dumps
from aes.redaction.redactor import Redactor

PIN_PREFIX = "machine "
_HOME = f"{PIN_PREFIX}home"
_DISTINCTIVE = re.compile(r"(?=.*[\d./\\-]).{5,}")
"""Unlike `web` or `ubuntu`, it is no ordinary word."""
_LABEL = r"""(?i:(?:host|machine|node|release|kernel)(?:[ _]?name)?["']?\s*[:=]\s*["']?)|\b(?:Linux|Darwin) |\w@"""
"""What must stand before any other value, for it to be about the machine."""


def _facts() -> dict[str, str]:
    facts = {
        "host": socket.gethostname(),
        "node": platform.node(),
        "kernel": platform.release(),
        "kernel build": platform.version(),
        "home": os.path.expanduser("~"),
    }
    with contextlib.suppress(AttributeError, ValueError, OSError):  # As `platform.platform()` spells it.
        facts["libc"] = (os.confstr("CS_GNU_LIBC_VERSION") or "").replace(" ", "")
    return {PIN_PREFIX + name: value for name, value in facts.items() if value not in ("", "/", "~", "localhost")}


def machine_pins(exchanges: Iterable[Exchange]) -> dict[str, str]:
    """The facts that these redacted requests hold already, so that a pin gives nothing away."""
    parts = {id(part): part for exchange in exchanges for part in outer_parts(exchange.request.body)}
    facts = {name: (value, quick_dumps(value)[1:-1]) for name, value in _facts().items()}
    pins = {}
    for part in parts.values():
        text = quick_dumps([part])
        for name, (value, written) in facts.items():
            if written in text and re.search(rf"(?:\\n|\W){re.escape(written)}(?!\w)", text):
                pins[name] = value
    return pins


def _changes_since(pins: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    pinned = {name: value for name, value in pins.items() if name.startswith(PIN_PREFIX)}
    today = _facts() if pinned else {}
    return {name: (old, today[name]) for name, old in pinned.items() if today.get(name, old) != old}


class MachineChange:
    """How this machine differs from the one that a take was recorded on. It is false where nothing does."""

    def __init__(self, pins: Mapping[str, str]) -> None:
        self._changes = _changes_since(pins) if pins else {}

    def __bool__(self) -> bool:
        return bool(self._changes)

    def as_here(self, text: str) -> str:
        """A recorded text as this machine would have written it."""
        today = dict(self._changes.values())
        alternatives = "|".join(map(re.escape, sorted(today, key=len, reverse=True)))

        def translated(match: re.Match[str]) -> str:
            label = match["label"] or ""
            value = match["value"]
            return label + (today[value] if label or _DISTINCTIVE.fullmatch(value) else value)

        return re.sub(rf"(?P<label>{_LABEL})?(?<![\w./])(?P<value>{alternatives})(?!\w|\.\w)", translated, text)

    def moves_home(self, old: Request, new: Request) -> bool:
        """Whether two requests that match differ in the home folder. One that is written in the code does not."""
        if _HOME not in self._changes:
            return False
        home = quick_dumps(self._changes[_HOME][0])[1:-1]
        return quick_dumps(old.body).count(home) != quick_dumps(new.body).count(home)

    def reply_as_here(self, reply: Reply, request: Request) -> Reply:
        """A model names files by the home folder that it was told of, and the agent must find them."""
        if _HOME not in self._changes:
            return reply
        old, new = self._changes[_HOME]
        return Redactor(None, [], "", {new: old}).reply(reply, request)
