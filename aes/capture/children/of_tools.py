"""The processes of a marked tool. Nothing that they send is recorded or refused, but their model calls are noticed."""

import functools
import weakref

from aes.capture.marks import MarkedCall
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.core.problem import Problem, ProblemKind
from aes.core.transcript import Hidden
from aes.recording.lookup import Rules

RUNNING: dict[MarkedCall, Tape] = {}
"""The marked tools that are really running, each with its trial's tape."""
_REMEDY = "List the tool in watched_tools instead, so that aes records the calls of its processes"


class _OfMarkedTool(Live):
    """Lets every call out, and passes blind spots on to the marked call whose processes make them."""

    def __init__(self, name: str, call: MarkedCall, trial: Tape) -> None:
        super().__init__()
        self._name = name
        # Routes are kept for the whole run, and trials must not be.
        self._call = weakref.ref(call)
        self._trial = weakref.ref(trial)

    def on_problem(self, problem: Problem) -> None:
        """A blind spot goes into the tool's recorded reply, since replay starts no process."""
        if problem.kind is not ProblemKind.BLIND_SPOT:
            return
        if Hidden.MODEL_CALLS in problem.hides:
            reason = f"a process of the marked tool `{self._name}` calls a model, and that call is in no transcript"
            problem = Problem(ProblemKind.BLIND_SPOT, reason, _REMEDY, problem.hides)
        running = RUNNING.copy()
        starter = self._call()
        if starter and starter in running:
            starter.report(problem)
            return
        for call in running:  # The process lives on, as a shell's session does. Any of these may be using it.
            call.report(problem)
        trial = self._trial()
        if trial and not trial.closed and trial not in running.values():
            trial.report(problem)
            message = f"{problem.message}. The tool had returned by then. {problem.remedy}."
            trial.report(Problem(ProblemKind.UNRECORDABLE, message))


def tape_for_processes(name: str, call: MarkedCall, trial: Tape) -> Tape:
    """Return the tape for the processes of one marked call. It allows every host, and is never closed."""
    return Tape(_allowing_all(trial.rules), _OfMarkedTool(name, call, trial))


@functools.cache
def _allowing_all(rules: Rules) -> Rules:
    return Rules(rules.settings.model_copy(update={"allow_hosts": ["*"]}))
