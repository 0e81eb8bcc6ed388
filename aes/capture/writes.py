"""Calls that may change a service. Its recorded replies hold only after the writes that came before them.

Replay cannot see a service's state. So it looks for two edits that change that state while every request stays the
same: calls that have changed places, and a write that an import no longer makes. The project's stack shows both.
"""

import re
import traceback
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
from aes.recording.take import Take, may_be_cached
from aes.redaction.redactor import Redactor

Stack = list[tuple[FrameType, int]]
"""The project's frames, outermost first, each with the line that it is at."""


def _project_stack(root: Path) -> Stack:
    stack = traceback.walk_stack(None)
    return [(frame, line) for frame, line in stack if project_line(frame.f_code.co_filename, line, root)][::-1]


def _is_for_a_service(request: Request) -> bool:
    is_remote = request.kind is Kind.HTTP and not (request.api or providers.is_model_call(request))
    return is_remote or request.calls_a_tool


class CallOrder(Struct):
    """Follows one replay's calls of services and marked tools.

    Order counts only where one function makes a call, and on a later line the next. What threads, tasks and the
    rounds of a loop send may come in any order.
    """

    take: Take
    root: Path
    _last: tuple[Exchange, Stack] | None = None

    def swap_before(self, recorded: Exchange) -> str:
        """Note that a recorded call is made now. Say how it has changed places with the last one, or return ""."""
        if recorded.cached or is_sign_in(recorded.request) or not _is_for_a_service(recorded.request):
            return ""  # The first two may not be this trial's own.
        stack = _project_stack(self.root)
        last, self._last = self._last, (recorded, stack)
        if last is None:
            return ""
        earlier, earlier_stack = last
        parting = next(((old, new) for old, new in zip(earlier_stack, stack, strict=False) if old != new), None)
        is_in_sequence = parting and parting[0][0] is parting[1][0] and parting[0][1] < parting[1][1]
        only_read = may_be_cached(earlier) and may_be_cached(recorded)
        if not is_in_sequence or only_read or host_of(earlier.request) != host_of(recorded.request):
            return ""
        requests = (each.request for each in self.take.exchanges)
        first = next(request for request in requests if request is earlier.request or request is recorded.request)
        if first is earlier.request:
            return ""
        return f"{describe(earlier.request)} now comes before {describe(recorded.request)}, and was recorded after it"


class ImportWrites(Struct):
    """The writes that the project's modules make as they are imported.

    One that follows a read is left out: the service's answer may decide whether it is made.
    """

    root: Path
    files: dict[str, str] = {}
    """For each write's name, the file whose import led to it."""
    made: set[str] = set()
    """The names of all writes, those after a read too."""
    _has_read: bool = False

    def note(self, request: Request, redactor: Redactor) -> None:
        """Look at a call that belongs to no trial."""
        if not _is_for_a_service(request):
            return
        modules = [frame for frame, _ in _project_stack(self.root) if frame.f_code.co_name == "<module>"]
        if may_be_cached(Exchange(request=request)):
            self._has_read |= request.method in ("GET", "HEAD")
        elif modules:
            # The rest of a URL may come from the machine, or hold a secret.
            end = urlsplit(request.url).path.rstrip("/").rpartition("/")[2]
            is_plain = re.fullmatch(r"[a-z_-]{1,20}", end) and redactor.text(end) == end
            name = describe(request) if request.calls_a_tool else f"{request.method} …/{end if is_plain else '*'}"
            self.made.add(name)
            if not self._has_read:
                self.files.setdefault(name, Path(modules[0].f_code.co_filename).relative_to(self.root).as_posix())
