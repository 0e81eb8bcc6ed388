"""What went wrong in a trial. Any code may report a `Problem`; only `runner.conclude` decides what comes of it."""

from collections.abc import Iterable
from enum import StrEnum, auto

from msgspec import Struct

from aes.core.result import Drift
from aes.core.transcript import BlindSpot, Hidden


class ProblemKind(StrEnum):
    NO_RECORDING = auto()
    """The case has no recording, or too few takes."""
    OTHER_OUTCOME = auto()
    """A tool that the model asked for did not run, or raise, as it did in the take."""
    NEW_CALL = auto()
    """Tools are reused, and the agent made a call that no take holds."""
    STOPPED = auto()
    """As `NEW_CALL`, in a trial that is judged as far as it got."""
    CHANGED_CALL = auto()
    """A call differs from the recorded one. It got the old answer, and the trial went on."""
    MISS = auto()
    """The agent made a call that the take has no answer to."""
    SIMULATOR_MISS = auto()
    JUDGE_MISS = auto()
    UNANSWERED_CALL = auto()
    """A provider or another service gave no answer."""
    REJECTED_CALL = auto()
    """A call got no answer, and the agent may be to blame: it gave up waiting, or its request was invalid."""
    HARNESS = auto()
    """The trial could not be set up or watched, so its verdicts cannot be trusted."""
    TIMEOUT = auto()
    CRASH = auto()
    SIMULATOR_CRASH = auto()
    UNUSED_CALL = auto()
    """The agent no longer makes a call that the take holds."""
    UNSOUND_TAKE = auto()
    """The take holds a call that was not answered."""
    LATE_CALL = auto()
    """A thread, task or process of the trial made a call after the trial had ended."""
    LOST_MODEL_CALLS = auto()
    """The agent made no model call, and the take that this one would replace has some."""
    LOST_VERDICT = auto()
    """A required check ended in an error, and there is an older take to keep."""
    UNRECORDABLE = auto()
    """The trial did something that a take cannot hold, or cannot replay."""
    BLIND_SPOT = auto()
    """The agent may have done something that the transcript lacks."""
    WARNING = auto()


class Problem(Struct, frozen=True):
    """One thing that went wrong. Its text is not redacted."""

    kind: ProblemKind
    message: str
    remedy: str = ""
    """What the user can do about it, where the message does not say."""
    hides: tuple[Hidden, ...] = ()
    tools: tuple[str, ...] = ()
    """For a blind spot: the only tools whose calls it can hide. Empty where it can hide any.

    For another outcome or an unused call: what `forget_outcomes` drops if a check replay has this problem.
    """
    drift: tuple[Drift, ...] = ()
    """For a miss or an unused call: each difference from the take."""
    traceback: str = ""
    is_transient: bool = False
    """Another attempt at the trial may not meet it."""
    retry_after: float | None = None
    """The seconds that the provider asks aes to wait before that attempt."""

    def __str__(self) -> str:
        return f"{self.message}. {self.remedy}" if self.remedy else self.message

    def as_blind_spot(self) -> BlindSpot:
        """The form that transcripts and recordings store."""
        return BlindSpot(self.message, self.remedy, self.hides, self.tools)


def warnings_among(problems: Iterable[Problem]) -> tuple[str, ...]:
    return tuple(problem.message for problem in list(problems) if problem.kind is ProblemKind.WARNING)


def unseen_model_call(message: str, remedy: str, *, is_chat: bool = True) -> Problem:
    """A blind spot for a model call that is not in the transcript. Only a chat model can call a tool."""
    hides = tuple(Hidden) if is_chat else (Hidden.MODEL_CALLS, Hidden.USAGE)
    return Problem(ProblemKind.BLIND_SPOT, message, remedy, hides)


def unseen_tool_call(message: str, remedy: str, *tools: str) -> Problem:
    """A blind spot for a call of one of these tools, or of any tool if none is named."""
    return Problem(ProblemKind.BLIND_SPOT, message, remedy, (Hidden.TOOL_CALLS,), tools)
