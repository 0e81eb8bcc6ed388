"""Calls that may change a service. Its recorded replies hold only after the writes that came before them.

Replay cannot see a service's state. So it looks for two edits that change that state while every request stays the
same: calls that have changed places, and a write that an import no longer makes. The project's stack shows both.
"""

import dis
import operator
import re
import traceback
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from types import CodeType, FrameType
from urllib.parse import urlsplit

from msgspec import Struct, field

from aes import providers
from aes.core.exchange import Exchange, Kind, Request
from aes.core.imports import project_line
from aes.core.text import other_objects
from aes.providers.environment import is_sign_in
from aes.recording.drift import describe
from aes.recording.headers import host_of
from aes.recording.lookup import Rules
from aes.recording.take import Take, is_sign_in_or_health, may_be_cached

Stack = list[tuple[FrameType, int]]
"""The project's frames, outermost first, each with the instruction that it is at."""
_Site = tuple[object, ...]
"""A service, and the code and the instruction of each frame from which it is called."""
_Latest = dict[tuple[int, str, bool], "_Call"]
"""Of the calls of one run of a function, the last in the take: by instruction, service and whether it only reads."""
_JUMPS_OF_AWAIT = ("SEND", "JUMP_BACKWARD_NO_INTERRUPT")


def _project_stack(root: Path) -> Stack:
    frames = [frame for frame, line in traceback.walk_stack(None) if project_line(frame.f_code.co_filename, line, root)]
    return [(frame, frame.f_lasti) for frame in reversed(frames)]


def _is_for_a_service(request: Request) -> bool:
    is_remote = request.kind is Kind.HTTP and not (request.api or providers.is_model_call(request))
    return is_remote or request.calls_a_tool


class _Call(Struct, frozen=True):
    position: int
    """In the take."""
    site: _Site
    request: Request


class CallOrder(Struct, dict=True):
    """Follows one replay's calls of services and marked tools.

    Order counts only where the code fixes it. Threads, tasks and the rounds of a loop may come in any order, and a
    cache or a counter then gives a call to another round. So all the calls of two lines must have changed places too.
    """

    take: Take
    root: Path
    _frames: list[tuple[FrameType, _Latest]] = []
    """Those of the last call's stack."""
    _by_site: dict[_Site, list[int]] = {}
    _suspects: dict[tuple[_Site, _Site], tuple[Request, Request]] = {}

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id(exchange.request): position for position, exchange in enumerate(self.take.exchanges)}

    def note(self, recorded: Exchange) -> None:
        """Note that a recorded call is made now."""
        request = recorded.request
        if recorded.cached or is_sign_in(request) or not _is_for_a_service(request):
            return  # The first two may not be this trial's own.
        stack = _project_stack(self.root)
        service, only_reads = host_of(request), may_be_cached(recorded)
        call = _Call(self._positions[id(request)], (service, *((frame.f_code, at) for frame, at in stack)), request)
        self._by_site.setdefault(call.site, []).append(call.position)
        was, now = [frame for frame, _ in self._frames], [frame for frame, _ in stack]
        same = next(other_objects(was, now), min(len(was), len(now)))
        self._frames[same:] = [(frame, {}) for frame in now[same:]]
        for (frame, latest), (_, instruction) in zip(self._frames, stack, strict=True):
            for (at, its_service, it_only_reads), earlier in latest.items():
                may_matter = its_service == service and not (only_reads and it_only_reads)
                if may_matter and earlier.position > call.position and _comes_first(frame.f_code, at, instruction):
                    self._suspects.setdefault((earlier.site, call.site), (earlier.request, request))
            key = instruction, service, only_reads
            latest[key] = max(latest.get(key, call), call, key=operator.attrgetter("position"))

    def swaps(self) -> Iterator[str]:
        """Once the trial is over, say which calls have changed places."""
        for sites, requests in list(self._suspects.items()):
            earlier, later = (sorted(self._by_site[site]) for site in sites)
            in_each_round = len(earlier) == len(later) and all(map(operator.lt, later, earlier))
            if in_each_round or later[-1] < earlier[0]:
                first, second = map(describe, requests)
                yield f"{first} now comes before {'another' if first == second else second}, and was recorded after it"


@lru_cache(maxsize=256)
def _jumps(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel]


def _comes_first(code: CodeType, earlier: int, later: int) -> bool:
    """Whether the code fixes the order of two instructions: no loop is around both, or no branch is between them."""
    first, last = sorted((earlier, later))
    if not any(jump.argval <= first and jump.offset >= last for jump in _jumps(code)):
        return first != last
    branches = (jump for jump in _jumps(code) if jump.opname not in _JUMPS_OF_AWAIT)
    return earlier < later and not any(first < at <= last for jump in branches for at in (jump.offset, jump.argval))


class ImportWrites(Struct):
    """The writes that the project's modules make as they are imported.

    One that follows a read of its service is left out: the answer may decide whether it is made.
    """

    rules: Rules
    made: set[str] = set()
    """The names of all writes, those after a read too, and of their order."""
    _files: dict[str, str] = {}
    _orders: list[tuple[str, str]] = []
    _read_hosts: set[str] = set()
    _counts: Counter[str] = field(default_factory=Counter)
    _last: dict[str, tuple[str, Stack]] = {}
    """By host."""

    @property
    def files(self) -> dict[str, str]:
        """For each write's name, the file whose import led to it. The order of two single ones has a name too."""
        orders = (pair for pair in self._orders if all(self._counts[name] == 1 for name in pair))
        return self._files | {f"{name} after {last}": self._files[name] for last, name in orders}

    def note(self, request: Request) -> None:
        """Look at a call that belongs to no trial."""
        if not _is_for_a_service(request):
            return
        root, host = self.rules.settings.root, host_of(request)
        stack = _project_stack(root)
        if may_be_cached(Exchange(request=request)):
            self._read_hosts.update(() if is_sign_in_or_health(request) else [host])
        elif modules := [frame for frame, _ in stack if frame.f_code.co_name == "<module>"]:
            name = self._name_of(request)
            self._counts[name] += 1
            own_name = f"{name} (#{self._counts[name]})".removesuffix(" (#1)")
            self.made.update([own_name], (f"{own_name} after {other}" for other in self._counts))
            if host not in self._read_hosts:
                file = Path(modules[0].f_code.co_filename).relative_to(root).as_posix()
                last, last_stack = self._last.get(host, (name, []))
                self._files[own_name] = file
                if _has_fixed_order(last_stack, stack):
                    self._orders.append((last, name))
                self._last[host] = name, stack

    def _name_of(self, request: Request) -> str:
        """Return a write's name. The rest of a URL may come from the machine, or hold a secret."""
        end = urlsplit(request.url).path.rstrip("/").rpartition("/")[2]
        is_plain = re.fullmatch(r"[a-z_-]{1,20}", end) and self.rules.redactor().text(end) == end
        return describe(request) if request.calls_a_tool else f"{request.method} …/{end if is_plain else '*'}"


def _has_fixed_order(earlier: Stack, later: Stack) -> bool:
    """Whether one run of a function made both calls, in an order that its code fixes."""
    for (frame, first), (other, second) in zip(earlier, later, strict=False):
        if frame is not other or first != second:
            return frame is other and _comes_first(frame.f_code, first, second)
    return False
