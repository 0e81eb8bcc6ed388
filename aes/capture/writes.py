"""Calls that may change a service. Its recorded replies hold only after the writes that came before them.

Replay cannot see a service's state. So it looks for two edits that change that state while every request stays the
same: calls that have changed places, and a write that an import no longer makes. The project's stack shows both.
"""

import bisect
import dis
import re
import traceback
from collections import Counter, defaultdict
from functools import cached_property, lru_cache
from pathlib import Path
from types import CodeType, FrameType
from urllib.parse import urlsplit

from msgspec import Struct, field

from aes import providers
from aes.core.exchange import Exchange, Kind, Request
from aes.core.imports import project_line
from aes.core.text import other_objects, quick_dumps
from aes.providers.environment import is_sign_in
from aes.recording.drift import describe
from aes.recording.headers import at_host, host_of
from aes.recording.lookup import Rules, is_identical
from aes.recording.take import Take, is_sign_in_or_health, may_be_cached

Stack = list[tuple[FrameType, int]]
"""The project's frames, outermost first, each with the instruction that it is at."""
_Latest = dict[str, int]
"""Of some calls, the latest position in the take: for each request, and for each service's reads and its writes."""


def _project_stack(root: Path) -> Stack:
    frames = [frame for frame, line in traceback.walk_stack(None) if project_line(frame.f_code.co_filename, line, root)]
    return [(frame, frame.f_lasti) for frame in reversed(frames)]


def _is_for_a_service(request: Request) -> bool:
    is_remote = request.kind is Kind.HTTP and not (request.api or providers.is_model_call(request))
    return is_remote or request.calls_a_tool


class _Frame(Struct):
    """The calls that one run of one of the project's functions has made so far."""

    frame: FrameType
    by_instruction: dict[int, _Latest] = {}
    in_a_row: dict[int, _Latest] = {}
    """The same for the latest instructions, as far back as no branch lies between them."""

    def move_to(self, instruction: int, *, has_returned: bool) -> list[_Latest]:
        """Return the calls that must come before one that this instruction makes.

        `has_returned` says that the function which made the last call has returned to this one.
        """
        code = self.frame.f_code
        last = next(reversed(self.in_a_row), instruction)
        if (has_returned or last != instruction) and not _runs_straight(code, last, instruction):
            self.in_a_row = {}
        self.in_a_row.setdefault(instruction, {})
        self.by_instruction.setdefault(instruction, {})
        outside = [calls for at, calls in self.by_instruction.items() if _has_no_loop(code, at, instruction)]
        return [*outside, *(calls for at, calls in self.in_a_row.items() if at != instruction)]


class CallOrder(Struct, dict=True):
    """Follows one replay's calls of services and marked tools.

    Order counts only where the code fixes it. Threads, tasks and the rounds of a loop may come in any order.
    Like requests answer for each other, so each call is given the first place in the take that it could have had.
    """

    take: Take
    root: Path
    _frames: list[_Frame] = []
    """Those of the last call's stack."""

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        """The positions in the take of the calls to each address or tool, and of each request."""
        places = defaultdict(list)
        for position, exchange in enumerate(self.take.exchanges):
            if _is_for_a_service(exchange.request):
                places[describe(exchange.request)].append(position)
                places[quick_dumps(exchange.request)].append(position)
        return places

    def swap_before(self, recorded: Exchange, made: Request) -> str:
        """Note that a recorded call is made now. Say how it has changed places with an earlier one, or return ""."""
        request = recorded.request
        if recorded.cached or is_sign_in(request) or not _is_for_a_service(request):
            return ""  # The first two may not be this trial's own.
        here = at_host(request, host_of(made)) if host_of(request) else request
        kind = quick_dumps(request) if is_identical(here, made) else describe(request)  # `ignore` makes others alike.
        reads, writes = f"reads {host_of(request)}", f"writes {host_of(request)}"
        role, rivals = (reads, (kind, writes)) if may_be_cached(recorded) else (writes, (reads, writes))
        stack = _project_stack(self.root)
        was, now = [run.frame for run in self._frames], [frame for frame, _ in stack]
        same = next(other_objects(was, now), min(len(was), len(now)))
        self._frames[same:] = map(_Frame, now[same:])
        runs = list(zip(self._frames, stack, strict=True))
        innermost = self._frames[same - 1] if same else None
        earlier = [calls for run, (_, at) in runs for calls in run.move_to(at, has_returned=run is innermost)]
        after = max((calls.get(rival, -1) for calls in earlier for rival in rivals), default=-1)
        places = self._places[kind]
        place = places[min(bisect.bisect_right(places, after), len(places) - 1)]
        for run, (_, instruction) in runs:
            for calls in (run.by_instruction[instruction], run.in_a_row[instruction]):
                calls |= {key: max(place, calls.get(key, -1)) for key in (kind, role)}
        if place > after:
            return ""
        first, second = describe(self.take.exchanges[after].request), describe(request)
        return f"{first} now comes before {'another' if first == second else second}, and was recorded after it"


@lru_cache(maxsize=256)
def _jumps(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel]


def _has_no_loop(code: CodeType, one: int, other: int) -> bool:
    """Whether these are two instructions with no loop around both, which could give another order."""
    first, last = sorted((one, other))
    return first < last and not any(jump.argval <= first and jump.offset >= last for jump in _jumps(code))


def _runs_straight(code: CodeType, first: int, second: int) -> bool:
    """Whether the second instruction runs after the first in the same round of any loop. An `await` is no branch."""
    branches = (jump for jump in _jumps(code) if jump.opname not in ("SEND", "JUMP_BACKWARD_NO_INTERRUPT"))
    return first < second and not any(first < at <= second for jump in branches for at in (jump.offset, jump.argval))


class ImportWrites(Struct):
    """The writes that the project's modules make as they are imported.

    One that follows a read of its service is left out: the answer may decide whether it is made.
    """

    rules: Rules
    files: dict[str, str] = {}
    """For each write's name, the file whose import led to it. Where the code fixes an order, that has a name too."""
    made: set[str] = set()
    """The names of all writes, those after a read too, and of their order."""
    _read_hosts: set[str] = set()
    _counts: Counter[str] = field(default_factory=Counter)
    _last: dict[str, tuple[str, Stack]] = {}
    """By host."""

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
                self.files.setdefault(own_name, file)
                if last != name and _has_fixed_order(last_stack, stack):
                    self.files.setdefault(f"{own_name} after {last}", file)
                self._last[host] = name, stack

    def _name_of(self, request: Request) -> str:
        """Return a write's name. The rest of a URL may come from the machine, or hold a secret."""
        end = urlsplit(request.url).path.rstrip("/").rpartition("/")[2]
        is_plain = re.fullmatch(r"[a-z_-]{1,20}", end) and self.rules.redactor().text(end) == end
        return describe(request) if request.calls_a_tool else f"{request.method} …/{end if is_plain else '*'}"


def _has_fixed_order(earlier: Stack, later: Stack) -> bool:
    """Whether one run of a function made both calls, with no loop around them."""
    for (frame, first), (other, second) in zip(earlier, later, strict=False):
        if frame is not other or first != second:
            return frame is other and _has_no_loop(frame.f_code, first, second)
    return False
