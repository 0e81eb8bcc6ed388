"""The processes of a marked tool. Nothing that they send is recorded or refused, but their model calls are noticed."""

import functools
import weakref

from aes.capture.marks import MarkedCall
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.core.transcript import BlindSpot, Hidden
from aes.recording.lookup import Rules

RUNNING: dict[MarkedCall, Tape] = {}
"""The marked tools that are really running, each with its trial's tape."""
_REMEDY = "List the tool in watched_tools instead, so that aes records the calls of its processes"


class OpenTape(Tape):
    """For the processes of one call of a marked tool. It allows every host, keeps nothing, and never closes."""

    def __init__(self, name: str, call: MarkedCall, trial: Tape) -> None:
        super().__init__(_allowing_all(trial.rules), Live())
        self._name = name
        # Routes are kept for the whole run, and trials must not be.
        self._call = weakref.ref(call)
        self._trial = weakref.ref(trial)

    def note_blind_spot(self, spot: BlindSpot) -> None:
        """It goes into the tool's recorded reply, since replay starts no process."""
        if Hidden.MODEL_CALLS in spot.hides:
            reason = f"a process of the marked tool `{self._name}` calls a model, and that call is in no transcript"
            spot = BlindSpot(reason, _REMEDY, spot.hides)
        running = RUNNING.copy()
        starter = self._call()
        if starter and starter in running:
            starter.note_blind_spot(spot)
            return
        for call in running:  # The process lives on, as a shell's session does. Any of these may be using it.
            call.note_blind_spot(spot)
        trial = self._trial()
        if trial and not trial.closed and trial not in running.values():
            trial.note_blind_spot(spot)
            trial.refuse_saving(f"{spot.reason}. The tool had returned by then. {spot.remedy}.")


@functools.cache
def _allowing_all(rules: Rules) -> Rules:
    return Rules(rules.settings.model_copy(update={"allow_hosts": ["*"]}))
