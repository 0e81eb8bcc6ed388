"""Calls that may change a service. Its recorded replies hold only after the writes that came before them.

Replay cannot see a service's state. So it looks for two edits that change that state while every request stays the
same: calls that have changed places, and a write that an import no longer makes. The project's stack shows both.
"""

import dis
import re
import traceback
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from types import FrameType
from urllib.parse import urlsplit

from msgspec import Struct

from aes import providers
from aes.core.exchange import Exchange, Kind, Request
from aes.core.imports import project_line
from aes.providers.environment import is_sign_in
from aes.recording.drift import describe
from aes.recording.headers import host_of
from aes.recording.lookup import Rules
from aes.recording.take import Take, may_be_cached

Stack = list[tuple[FrameType, int]]
"""The project's frames, outermost first, each with the instruction that it is at."""


def _project_stack(root: Path) -> Stack:
    frames = [frame for frame, line in traceback.walk_stack(None) if project_line(frame.f_code.co_filename, line, root)]
    return [(frame, frame.f_lasti) for frame in reversed(frames)]


def _is_for_a_service(request: Request) -> bool:
    is_remote = request.kind is Kind.HTTP and not (request.api or providers.is_model_call(request))
    return is_remote or request.calls_a_tool


class CallOrder(Struct, dict=True):
    """Follows one replay's calls of services and marked tools.

    Order counts only where the code fixes it. What threads, tasks and loops send may come in any order.
    """

    take: Take
    root: Path
    _last: tuple[Exchange, Stack] | None = None

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        """The positions in the take of the calls to each address or tool."""
        places = defaultdict(list)
        for position, exchange in enumerate(self.take.exchanges):
            places[describe(exchange.request)].append(position)
        return places

    def swap_before(self, recorded: Exchange) -> str:
        """Note that a recorded call is made now. Say how it has changed places with the last one, or return ""."""
        if recorded.cached or is_sign_in(recorded.request) or not _is_for_a_service(recorded.request):
            return ""  # The first two may not be this trial's own.
        stack = _project_stack(self.root)
        last, self._last = self._last, (recorded, stack)
        if last is None:
            return ""
        earlier, earlier_stack = last
        only_read = may_be_cached(earlier) and may_be_cached(recorded)
        if only_read or host_of(earlier.request) != host_of(recorded.request):
            return ""
        # Like requests answer for each other, so all of the one kind must have come before all of the other.
        first, second = describe(earlier.request), describe(recorded.request)
        if self._places[second][-1] >= self._places[first][0] or not _has_fixed_order(earlier_stack, stack):
            return ""
        return f"{first} now comes before {second}, and was recorded after it"


def _has_fixed_order(earlier: Stack, later: Stack) -> bool:
    """Whether one run of a function made both calls, with no loop around them that could give another order."""
    for (frame, first), (other, second) in zip(earlier, later, strict=False):
        if frame is not other:
            break
        if first != second:
            jumps = (each for each in dis.get_instructions(frame.f_code) if each.opcode in dis.hasjrel)
            return not any(jump.argval <= min(first, second) and jump.offset >= max(first, second) for jump in jumps)
    return False


class ImportWrites(Struct):
    """The writes that the project's modules make as they are imported.

    One that follows a read is left out: the service's answer may decide whether it is made.
    """

    rules: Rules
    files: dict[str, str] = {}
    """For each write's name, the file whose import led to it."""
    made: set[str] = set()
    """The names of all writes, those after a read too."""
    _has_read: bool = False

    def note(self, request: Request) -> None:
        """Look at a call that belongs to no trial."""
        if not _is_for_a_service(request):
            return
        root = self.rules.settings.root
        if may_be_cached(Exchange(request=request)):
            self._has_read |= request.method in ("GET", "HEAD")
        elif modules := [frame for frame, _ in _project_stack(root) if frame.f_code.co_name == "<module>"]:
            # The rest of a URL may come from the machine, or hold a secret.
            end = urlsplit(request.url).path.rstrip("/").rpartition("/")[2]
            is_plain = re.fullmatch(r"[a-z_-]{1,20}", end) and self.rules.redactor().text(end) == end
            name = describe(request) if request.calls_a_tool else f"{request.method} …/{end if is_plain else '*'}"
            self.made.add(name)
            if not self._has_read:
                self.files.setdefault(name, Path(modules[0].f_code.co_filename).relative_to(root).as_posix())
