"""What the trials of a comparison show."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct

from aes.core.result import CaseResult, Counts, Key, Trial
from aes.core.text import clip, count
from aes.core.transcript import Usage
from aes.core.verdict import Status
from aes.gate.baseline import breaches, item_names
from aes.gate.decision import TOLERATED_PROVIDER_ERRORS
from aes.gate.stats import Pairs, VariantVerdict, interval, verdict_of
from aes.settings import VariantForm

Breach = tuple[Key, str]
"""A case, and the words of a critical item that failed in it."""

_NO_CALL_SEEN = "aes saw no model call of this agent, so it could not change the model"
_LONGEST_ANSWER = 1000


class Finish(Enum):
    """How a trial ended, as far as a comparison cares."""

    PASSED = auto()
    FAILED = auto()
    CRASHED = auto()
    """An error of the agent's own, which counts as a failure."""
    VOID = auto()
    """Any other error. It says nothing of the agent, so it is no loss and no tie."""
    UNJUDGED = auto()
    """It awaits a person, or no check ran."""


_COUNTED = (Finish.PASSED, Finish.FAILED, Finish.CRASHED)
_ERRORS = (Finish.CRASHED, Finish.VOID)


class TrialBrief(Struct, frozen=True):
    """The little that is kept of a trial."""

    finish: Finish
    reason: str
    answer: str
    usage: Usage
    seconds: float | None
    breaches: tuple[str, ...]

    @property
    def counted(self) -> bool:
        return self.finish in _COUNTED

    @property
    def passed(self) -> bool:
        return self.finish is Finish.PASSED


class Contender:
    """`current` or a variant, with all that its trials have shown. `hide` takes secrets out of a text."""

    def __init__(self, name: str, variant: VariantForm, hide: Callable[[str], str]) -> None:
        self.name = name
        self.variant = variant
        self.trials: dict[Key, dict[tuple[int, int], TrialBrief]] = {}
        """For each case, by round and number. That is how two contenders' trials are paired."""
        self.tries: Counter[Key] = Counter()
        """With those that only looked for a critical failure."""
        self.breaches: Counter[Breach] = Counter()
        self.models: set[str] = set()
        self.warnings: dict[str, None] = {}
        self.spent = 0.0
        """Dollars, with judges and retries, as far as prices are known."""
        self.has_unpriced_calls = False
        self.refusal = ""
        """Why it is no comparison at all."""
        self._changed_calls = 0
        self._asked_models: set[str] = set()
        self._hide = hide

    def add(self, result: CaseResult, round_: int | None) -> None:
        """With no round, the trials only count for their critical failures and their cost."""
        self._add_spending(result)
        for number, trial in enumerate(result.trials):
            brief = self._brief(trial)
            self.tries[result.key] += 1
            self.breaches.update((result.key, item) for item in brief.breaches)
            self.models.update(trial.models)
            self.warnings.update(dict.fromkeys(map(self._hide, trial.warnings)))
            self._changed_calls += trial.changed_calls
            self._asked_models.update(trial.asked_models)
            if self.variant.model and trial.status is Status.STALE:  # Live, only a model that stays makes it so.
                self.refusal = self.refusal or brief.reason
            if round_ is not None:
                self.trials.setdefault(result.key, {})[round_, number] = brief

    def end_round(self) -> None:
        """A model that no request was given is not what was measured, unless the variant changes more than that."""
        variant = self.variant
        if not variant.model or not self.trials or self._changed_calls or self.refusal:
            return
        if variant.model in self._asked_models and (variant.agent or variant.env):
            return
        if variant.model in self._asked_models:
            self.refusal = f"no request was changed, as the agent asks for {variant.model} already. Name another model"
        elif self.errors and not self.counts.passes:
            self.refusal = f"no request was changed before this error: {self.errors.most_common(1)[0][0]}"
        else:
            self.refusal = (
                "no request was changed, as aes saw no model call of the agent. For a remote agent, "
                "choose its model with a variant's `agent` or `env`"
            )

    @property
    def briefs(self) -> Iterator[TrialBrief]:
        return (brief for of_case in self.trials.values() for brief in of_case.values())

    @property
    def counts(self) -> Counts:
        return _tally(self.briefs)

    def counts_of(self, key: Key) -> Counts:
        return _tally(self.trials.get(key, {}).values())

    @property
    def errors(self) -> Counter[str]:
        """The trials that were errors, by reason."""
        return Counter(brief.reason for brief in self.briefs if brief.finish in _ERRORS)

    @property
    def mostly_errors(self) -> bool:
        return 2 * self.errors.total() > sum(map(len, self.trials.values()))

    @property
    def cost(self) -> float | None:
        """The agent's dollars for each trial. None where a price is unknown."""
        usages = [brief.usage for brief in self.briefs if brief.counted]
        total = Usage.total(usages).cost
        return None if total is None else total / len(usages)

    @property
    def seconds(self) -> float | None:
        """The agent's time for a trial. It is the median, as a process's first trials also load its libraries."""
        times = [brief.seconds for brief in self.briefs if brief.counted and brief.seconds is not None]
        return statistics.median(times) if times else None

    def _add_spending(self, result: CaseResult) -> None:
        """A remote agent's cost is on no tape. Only its usage tells of it."""
        usages = [usage for trial in result.trials for usage in (trial.usage, trial.judge_usage, trial.simulator_usage)]
        taped = result.spending.cost if result.spending else 0.0
        self.spent += max(taped or 0.0, sum(usage.cost or 0.0 for usage in usages))
        if taped is None or any(trial.answers_only and trial.usage.cost is None for trial in result.trials):
            self.has_unpriced_calls = True

    def _brief(self, trial: Trial) -> TrialBrief:
        finish = _finish_of(trial)
        reason = trial.reason
        saw_a_request = trial.changed_calls or trial.asked_models
        may_hide_its_model = (trial.answers_only or trial.usage.calls) and not saw_a_request
        if self.variant.model and may_hide_its_model and finish in (Finish.PASSED, Finish.FAILED):
            finish = Finish.VOID
            reason = _NO_CALL_SEEN
        failed = item_names(breaches(CaseResult("", "", trial.status, trials=(trial,))))
        answer = clip(self._hide(trial.output), _LONGEST_ANSWER)
        return TrialBrief(finish, self._hide(reason), answer, trial.usage, trial.seconds, failed)


def _finish_of(trial: Trial) -> Finish:
    match trial.status:
        case Status.PASSED:
            return Finish.PASSED
        case Status.FAILED:
            return Finish.FAILED
        case Status.PENDING | Status.SKIPPED:
            return Finish.UNJUDGED
        case _:
            return Finish.CRASHED if trial.counted else Finish.VOID


def _tally(briefs: Iterable[TrialBrief]) -> Counts:
    passes = [brief.passed for brief in briefs if brief.counted]
    return Counts(sum(passes), len(passes))


class VariantComparison(Struct, frozen=True):
    """One variant against `current`."""

    contender: Contender
    verdict: VariantVerdict
    pairs: Pairs = Pairs()
    interval: tuple[float, float] = (-1.0, 1.0)
    new_breaches: Sequence[Breach] = ()
    """The critical failures that `current` does not have."""
    flaw: str = ""
    """Why the trials cannot clear the variant, whatever their pass rates."""
    is_hopeless: bool = False
    """Further rounds would not mend the flaw."""
    unjudged: Mapping[Key, str] = {}
    """The cases that were judged under neither, each with the reason."""

    @property
    def needs_a_round(self) -> bool:
        return self.verdict is VariantVerdict.UNDECIDED and not self.is_hopeless

    @property
    def is_red(self) -> bool:
        return self.verdict is VariantVerdict.WORSE or bool(self.flaw)


def weigh(contender: Contender, current: Contender, keys: Sequence[Key], variants: int) -> VariantComparison:
    """What the trials so far say of a variant. `keys` names every case that is to be compared."""
    if contender.refusal:
        return VariantComparison(contender, VariantVerdict.UNDECIDED, flaw=contender.refusal, is_hopeless=True)
    gains: Counter[int] = Counter()
    broken = 0
    unjudged: dict[Key, str] = {}
    unpaired: list[Key] = []
    for key in keys:
        theirs = current.trials.get(key, {})
        both = [(brief, theirs[turn]) for turn, brief in contender.trials.get(key, {}).items() if turn in theirs]
        judged = [(new, old) for new, old in both if not new.finish is old.finish is Finish.UNJUDGED]
        whole = [new.passed - old.passed for new, old in judged if new.counted and old.counted]
        gains.update(whole)
        broken += len(judged) - len(whole)
        if both and not judged:
            unjudged[key] = both[0][0].reason
        elif not whole:
            unpaired.append(key)

    pairs = Pairs(wins=gains[1], losses=gains[-1], ties=gains[0])
    new_breaches = [breach for breach in contender.breaches if breach not in current.breaches]
    flaw = _flaw(contender, pairs, broken, unpaired)
    verdict = verdict_of(pairs, variants)
    if new_breaches:
        verdict = VariantVerdict.WORSE
    elif flaw and verdict is not VariantVerdict.WORSE:
        verdict = VariantVerdict.UNDECIDED
    nothing_to_judge = len(unjudged) == len(keys)
    is_hopeless = broken > pairs.total or nothing_to_judge or (contender.mostly_errors and not pairs.losses)
    limits = interval(pairs, variants)
    return VariantComparison(contender, verdict, pairs, limits, new_breaches, flaw, is_hopeless, unjudged)


def _flaw(contender: Contender, pairs: Pairs, broken: int, unpaired: Sequence[Key]) -> str:
    """The trials that are left out may be just those that the variant would have failed."""
    if contender.mostly_errors:
        return "most of its trials were errors"
    if broken > TOLERATED_PROVIDER_ERRORS * (broken + pairs.total):
        return f"in {broken:,} of {count(broken + pairs.total, 'pair')}, a trial was an error or was not judged"
    if unpaired:
        return f"{count(len(unpaired), 'case')} had no judged trial under both, such as {'/'.join(unpaired[0])}"
    return "" if pairs.total else "no case was judged"
