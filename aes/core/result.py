"""The outcome of a trial, of a case and of a run.

A run keeps all of its results, and none refers back to itself, so they do without the cycle collector's header.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct, convert, field
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.text import dumps
from aes.core.transcript import NO_USAGE, Transcript, Turn, Usage
from aes.core.verdict import JUDGED, Finding, SafetyEvent, Status

Key = tuple[str, str]
"""A case's suite and id."""
NO_DETAIL = "{}"


class Source(StrEnum):
    LIVE = "live"
    REPLAY = "replay"
    RECORD = "record"


class ErrorKind(StrEnum):
    """Why a trial is an error. The first two are the agent's own, and count as failed trials in rates."""

    CRASH = "crash"
    TIMEOUT = "timeout"
    PROVIDER = "provider"
    JUDGE = "judge"
    HARNESS = "harness"
    """The trial could not be set up or recorded."""


class Counts(Struct, frozen=True):
    passes: int = 0
    trials: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.passes + other.passes, self.trials + other.trials)

    def __str__(self) -> str:
        return f"{self.passes}/{self.trials}"

    @property
    def failures(self) -> int:
        return self.trials - self.passes

    @property
    def rate(self) -> float:
        return self.passes / self.trials if self.trials else 0.0


class Ruling(StrEnum):
    """What a case's reruns found."""

    NOISE = "noise"
    """No fall beyond noise."""
    REGRESSED = "regressed"
    UNDECIDED = "undecided"
    """The case had all the reruns that it may have, and they neither proved a fall nor ruled one out."""
    OPEN = "open"
    """Its reruns have yet to be made, or were cut short."""


class Reruns(Struct, frozen=True, omit_defaults=True):
    """What the gate must know of a case's reruns, besides their counts, to decide the same again."""

    ruling: Ruling = Ruling.NOISE
    fell_from: Counts | None = None
    """The counts against which a fall was proven."""
    second: Counts | None = None
    """The case's part in a second run of the whole suite."""
    first_trials_are_void: bool = False
    """The suite's second run showed that its first had met a passing trouble, such as an outage."""
    changed: bool = False
    """The case's recording was stale, so the old agent is its control, and undecided is red."""
    control: Counts | None = None
    """The trials of the old agent, which was asked again."""
    second_control: Counts | None = None
    """Those of them that were part of the suite's second run."""
    no_control: str = ""
    """Why the old agent could not be asked."""


class Drift(Struct, frozen=True, omit_defaults=True):
    """One reason why a trial no longer fits its recording. Equal drifts are reported once."""

    cause: str
    lines: tuple[str, ...] = ()
    """The changed lines, each starting with `- ` or `+ `, and then any advice."""
    uncut: tuple[str, ...] = ()
    """The same lines, all of them and whole. Empty where `lines` is that already."""
    removed: tuple[str, ...] = ()
    """The lines of a prompt that are gone, with nothing like them in their place. They come first in `lines`."""

    @property
    def every_line(self) -> tuple[str, ...]:
        """`lines`, or where those leave some out, `uncut`."""
        return self.uncut if self.uncut and self.lines[-1:] and self.lines[-1].startswith("…") else self.lines


class Trial(Struct, omit_defaults=True, gc=False):
    """One attempt at a case, already redacted."""

    status: Status
    source: Source
    score: float | None = None
    reason: str = ""
    verdicts: tuple[Finding, ...] = ()
    safety_events: tuple[SafetyEvent, ...] = ()
    failing: tuple[str, ...] = ()
    """The checks that made it fail."""
    fault: ErrorKind | None = None
    traceback: str = ""
    drift: tuple[Drift, ...] = ()
    would_fail: tuple[str, ...] = ()
    """In a stale trial, each crash or failed check that came of the old answers, and that the take did not have."""
    warnings: tuple[str, ...] = ()
    usage: Usage = NO_USAGE
    judge_usage: Usage = NO_USAGE
    simulator_usage: Usage = NO_USAGE
    seconds: float | None = None
    turns: int = 0
    ending: str = ""
    """Why a simulated user stopped: `goal`, `gave_up` or `max_turns`."""
    models: tuple[str, ...] = ()
    """Those that answered the agent."""
    asked_models: tuple[str, ...] = ()
    """Those that the agent asked for, in a trial that was not replayed."""
    changed_calls: int = 0
    """Under `aes compare`, how many of the agent's requests were given another model."""
    reusable_share: float | None = None
    """Of the tokens that its model calls sent again, the share that a prompt cache could serve."""
    answers_only: bool = False
    behaviour: str = ""
    """A digest of the answers and tool calls."""
    recorded_failing: tuple[str, ...] | None = None
    """In replay, what `failing` was when this take was recorded."""
    detail: Any = NO_DETAIL
    """The transcript as JSON text, or a function that fetches that text from history."""

    def measure(self, turns: Sequence[Turn]) -> None:
        """Set the time, usage and models of these turns. `behaviour` is left as text, to be redacted and digested."""
        seconds: list[Any] = [turn.seconds for turn in turns]
        self.turns = len(turns)
        self.seconds = None if not turns or None in seconds else round(sum(seconds, 0.0), 3)
        self.usage = Usage.total([turn.usage for turn in turns])
        self.models = tuple(sorted({call.model for turn in turns for call in turn.model_calls if call.model}))
        acts = [[turn.output, [[call.name, call.arguments] for call in turn.digested_calls]] for turn in turns]
        self.behaviour = dumps(acts)

    @property
    def transcript_json(self) -> str:
        detail: str | Callable[[], str] = self.detail
        return detail if isinstance(detail, str) else detail()

    @property
    def transcript(self) -> Transcript:
        try:
            return convert(json.loads(self.transcript_json), Transcript)
        except ValueError as error:
            raise AesError(f"a stored transcript is damaged: {error}. Run the case again.") from None

    @property
    def output(self) -> str:
        return self.transcript.output

    @property
    def counted(self) -> bool:
        """Whether the trial says anything about the agent's pass rate."""
        return self.status in JUDGED or self.fault in _AGENTS_OWN


_PASSED = Status.PASSED
"""Looking up an enum's member is slow, and every figure of a run goes through `tally`."""
_AGENTS_OWN = (ErrorKind.CRASH, ErrorKind.TIMEOUT)


def tally(trials: Sequence[Trial]) -> Counts:
    """Count the passes among the trials that say something about the agent."""
    passes = 0
    others = 0
    for trial in trials:
        if trial.status is _PASSED:
            passes += 1
        elif trial.counted:
            others += 1
    return Counts(passes, passes + others)


class Spending(Struct, frozen=True, omit_defaults=True):
    """What `aes record` did for a case."""

    reused: int = 0
    paid: int = 0
    cost: float | None = 0.0
    saved: bool = False
    unpriced: str = ""
    """A model that answered for a bill that is not known."""
    trials: Counts = Counts()
    """The trials in which a model gave new answers, the control's too. The baseline counts each of them once."""

    def __add__(self, other: "Spending") -> "Spending":
        return Spending(
            self.reused + other.reused,
            self.paid + other.paid,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            self.saved or other.saved,
            self.unpriced or other.unpriced,
            self.trials + other.trials,
        )


class CaseResult(Struct, frozen=True, omit_defaults=True, gc=False):
    suite: str
    id: str
    status: Status
    score: float | None = None
    reason: str = ""
    trials: tuple[Trial, ...] = ()
    confirmation: Counts | None = None
    """Further trials, run only to confirm a fall. None where none could have been run."""
    takes: str | None = None
    """A digest of the recorded takes that were judged. None for trials that no recording holds."""
    fingerprint: str = ""
    category: str | None = None
    tags: tuple[str, ...] = ()
    file: str = ""
    line: int | None = None
    position: int = 0
    """The case's place among all the loaded cases."""
    spending: Spending | None = None
    reruns: Reruns | None = None
    """None where the trials are not new to the baseline, or nothing could be rerun."""
    asked_models: tuple[str, ...] = ()
    """Those of all its trials. History pools a result only with recordings that ask for the same."""

    @property
    def key(self) -> Key:
        return self.suite, self.id

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def counts(self) -> Counts:
        return tally(self.trials)

    @property
    def flaky(self) -> bool:
        counts = self.counts
        return 0 < counts.passes < counts.trials

    @property
    def answers_only(self) -> bool:
        return any(trial.answers_only for trial in self.trials)

    @property
    def representative_trial(self) -> Trial | None:
        """The trial that best shows why the case has its status."""
        first = self.trials[0] if self.trials else None
        return next((trial for trial in self.trials if trial.status is self.status), first)


class RunInfo(Struct, frozen=True, omit_defaults=True):
    id: str
    label: str | None = None
    source: Source = Source.LIVE
    started: str = ""
    """UTC, in ISO 8601."""
    seconds: float = 0.0
    complete: bool = True
    """False for a run that was interrupted, stopped early or is still going."""
    commit: str | None = None
    branch: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    filtered: bool = False
    """Only some of the project's cases were selected, so an absent case may still exist."""
    shard: tuple[int, int] | None = None
    selection: str = ""
    """For a shard, a digest of the cases that all the shards divide among them."""
    ended: str = ""
    """UTC, in ISO 8601. Empty for a run that was killed or is still going."""
    warnings: tuple[str, ...] = ()
    guard: str = "python"
    """Which network guard was on: `python`, or also the `kernel`'s."""
    edits: str = ""
    """A digest of the edits that were not committed when the run began. Empty where there were none."""


class Run(list[CaseResult]):
    """The results of a run, in file order."""

    def __init__(self, info: RunInfo, cases: Iterable[CaseResult]) -> None:
        super().__init__(cases)
        self.info = info

    def warn(self, *warnings: str) -> None:
        """Add warnings to the run's own. An empty one is left out."""
        self.info = replace(self.info, warnings=(*self.info.warnings, *filter(None, warnings)))
