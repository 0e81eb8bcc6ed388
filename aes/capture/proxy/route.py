"""One process's way onto a tape."""

import contextlib
import os
import secrets
import weakref
from collections.abc import Mapping

from aes.capture.current import TapeContext
from aes.capture.http import HttpCall
from aes.capture.tape import Tape
from aes.core.problem import Problem, ProblemKind, unseen_model_call

_OUTLIVES = (
    "a process that the agent started called a model, and {}. Other trials could use it, so aes cannot tell "
    "whose calls it makes. Start one in each trial, and wait for its end before the agent returns or in its `close`."
)
_SHARED = unseen_model_call(
    "a process that another trial started took input from this one, and called a model", "Start one in each trial"
)


class Route:
    """The proxy puts the requests of whoever holds `token` on `track`.

    `environment` is what the process would have had without aes. It says where live calls go.
    """

    def __init__(self, track: TapeContext, environment: Mapping[str, str]) -> None:
        self.token = secrets.token_hex(16)
        self.track = track
        self.environment = environment
        self.called_a_model = False
        self._pid: int | None = None
        self._has_outlived = False
        self._awaited: list[HttpCall] = []
        self._customers: set[weakref.ref[Tape]] = set()

    def started(self, pid: int) -> None:
        """Name the process, unless its starter sees to its end."""
        self._pid = pid

    @property
    def is_running(self) -> bool:
        if self._pid is None:
            return False
        import psutil

        try:
            return bool(psutil.Process(self._pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return False

    def note_customer(self, tape: Tape) -> None:
        """This trial writes to the process, so a model call that follows may be made for it."""
        if tape is not self.track.tape:
            self._customers.add(weakref.ref(tape))

    def note_model_call(self) -> None:
        self.called_a_model = True
        for reference in self._customers.copy():
            if (customer := reference()) and not customer.closed:
                customer.report(_SHARED)
        if self._has_outlived and (shared := self.track.tape.group.shared):  # Any running trial may have asked for it.
            shared.report(Problem(ProblemKind.HARNESS, _OUTLIVES.format("belongs to an earlier trial")))
        if self._pid is not None and not self.is_running:
            self.track.tape.report(
                Problem(ProblemKind.HARNESS, _OUTLIVES.format("has left the process that started it"))
            )

    def begin_waiting(self, call: HttpCall) -> None:
        """The process has all that was recorded of an unfinished reply, and has not hung up."""
        self._awaited.append(call)

    def end_waiting(self, call: HttpCall) -> None:
        if not self.track.tape.closed:
            self._awaited.remove(call)

    def end_process(self) -> None:
        """Kill the process and all that it started."""
        if self._pid is None:
            return
        import psutil

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            for member in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.Error):
                    member.kill()

    def close(self, closed: TapeContext) -> None:
        """The trial is over. From now on, requests go to `closed`, which refuses and reports them."""
        tape = self.track.tape
        was_cut_short = tape.closed or tape.is_stale
        if tape.closed:  # A socket does not show how far its reader has come. One that waited this long wanted more.
            for call in self._awaited:
                call.read_too_far()
        if self.called_a_model and self.is_running:
            if was_cut_short:
                self.end_process()
            else:
                tape.report(Problem(ProblemKind.HARNESS, _OUTLIVES.format("outlives its trial")))
        self._has_outlived = self._pid is not None and not was_cut_short
        self.track = closed
        self.environment = os.environ  # A route is kept for the whole run, so it must stay small.
        self._pid = None
