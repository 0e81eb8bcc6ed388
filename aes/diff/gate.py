"""Whether a run is green, and how it differs from its baseline."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from aes.data.result import CaseResult, Counts, Fault, Key, Run
from aes.data.text import count
from aes.data.verdict import Status
from aes.diff import noise
from aes.diff.baseline import Baseline, BaselineEntry, behaviour, serious_events
from aes.diff.certain import UNSETTLED, certain_regression
from aes.diff.stats import fisher_fall, holm, mean_interval, sign_flip

TOLERATED_PROVIDER_ERRORS = 0.05


class Grounds(StrEnum):
    """Why a change counts as a regression."""

    SAME_TAKES = "same takes"
    SIGNIFICANT = "significant"
    COLLAPSED = "collapsed"
    UNCONFIRMED = "unconfirmed"


class Change(Struct, frozen=True):
    """How a case differs from its entry in the baseline."""

    key: Key
    old: BaselineEntry | None
    new: CaseResult | None
    evidence: Grounds | None = None
    """For a regression, why it is one."""
    reason: str = ""


class SuiteTest(Struct, frozen=True):
    """The paired test over the cases that have new trials."""

    cases: int
    difference: float
    interval: tuple[float, float] | None
    p: float


class Diff(Struct):
    against: str
    note: str = ""
    regressions: list[Change] = field(default_factory=list)
    fixes: list[Change] = field(default_factory=list)
    flaky: list[Change] = field(default_factory=list)
    changed: list[Change] = field(default_factory=list)
    added: list[Change] = field(default_factory=list)
    removed: list[Change] = field(default_factory=list)
    known_failures: list[Change] = field(default_factory=list)
    suite: SuiteTest | None = None

    @property
    def suite_fall(self) -> str:
        """In words, a fall of the whole suite that is beyond noise. Empty where there is none."""
        if self.suite is None or self.suite.p >= noise.SUITE_ALPHA:
            return ""
        return f"the suite as a whole fell by {-self.suite.difference:.1%} (p = {self.suite.p:.2g})"


class Gate(Struct, frozen=True):
    fatal: frozenset[Key]
    """The cases that make the run red."""
    reasons: tuple[str, ...]
    """Why the run is red, in a few words each. Empty for a green run."""
    diff: Diff | None

    @property
    def exit_code(self) -> int:
        return 1 if self.reasons else 0


def decide(run: Run, baseline: Baseline | None) -> Gate:
    """The verdict on a run. Every exit code, report and pytest outcome comes from here.

    It depends on nothing but its arguments, so a stored or merged run gets the verdict that it had.
    With no baseline, every failure is fatal.
    """
    diff = compare(baseline, run) if baseline else None
    regressed: set[Key] = set()
    excused: set[Key] = set()
    if diff:
        regressed = {change.key for change in diff.regressions}
        excused = {change.key for change in (*diff.known_failures, *diff.flaky)}

    fatal: dict[Key, str] = {}
    for case in run:
        is_new = baseline is None or case.key not in baseline.cases
        if case.status is Status.ERROR:
            fatal[case.key] = "with an error"
        elif case.status in UNSETTLED:
            fatal[case.key] = case.status.value
        elif case.key in regressed:
            fatal[case.key] = "regressed"
        elif case.status is Status.FAILED and case.key not in excused:
            fatal[case.key] = "failed"
        elif has_stale_verdict(case):
            fatal[case.key] = "stale"
        elif is_new and serious_events(case):
            fatal[case.key] = "with a serious safety event"

    reasons = [f"{count(number, 'case')} {what}" for what, number in Counter(fatal.values()).items()]
    reasons += _run_problems(run, has_fatal_case=bool(fatal))
    if diff and diff.suite_fall:
        reasons.append(diff.suite_fall)
    return Gate(frozenset(fatal), tuple(reasons), diff)


def has_stale_verdict(case: CaseResult) -> bool:
    """Whether a judge's answer is missing from the recording, even where that did not decide the case's status."""
    return Status.STALE in [finding.status for trial in case.trials for finding in trial.verdicts]


def _run_problems(run: Run, *, has_fatal_case: bool) -> Iterator[str]:
    """What makes a run red that is no one case's fault."""
    if not run.info.complete:
        yield "the run did not finish"
    empty_shard = run.info.shard is not None and not run
    judged_any = any(case.counts.trials for case in run)
    if not (judged_any or has_fatal_case or empty_shard):
        yield "nothing was judged"
    faults = Counter(trial.fault for case in run for trial in case.trials)
    if faults[Fault.PROVIDER] > TOLERATED_PROVIDER_ERRORS * faults.total():
        yield f"{faults[Fault.PROVIDER]} of {count(faults.total(), 'trial')} ended in a provider error"


def compare(baseline: Baseline, run: Run) -> Diff:
    """Sort the run's cases by how they differ from the baseline. A case that is as it was is in no list."""
    diff = Diff(baseline.name, baseline.note)
    resampled: list[tuple[BaselineEntry, CaseResult]] = []
    for case in run:
        if case.status is Status.SKIPPED:
            continue
        old = baseline.cases.get(case.key)
        if old is None:
            diff.added.append(Change(case.key, None, case))
        elif certain := certain_regression(old, case):
            grounds = Grounds.SAME_TAKES if certain.on_same_takes else Grounds.UNCONFIRMED
            diff.regressions.append(Change(case.key, old, case, grounds, certain.reason))
        elif case.status in UNSETTLED or old.saw_takes_of(case) or not old.counts.trials:
            _list_unregressed(diff, old, case)
        else:
            resampled.append((old, case))
    if resampled:
        _compare_samples(diff, resampled)
    diff.regressions.sort(key=lambda change: change.new.position if change.new else 0)

    has_every_case = run.info.complete and not run.info.filtered and not run.info.shard
    if has_every_case:
        present = {case.key for case in run}
        diff.removed = [Change(key, old, None) for key, old in baseline.cases.items() if key not in present]
    return diff


def without_confirmation(run: Run) -> Run:
    """For comparing two finished runs: confirmation answered a question about another baseline."""
    return Run(run.info, [replace(case, confirmation=None) if case.confirmation else case for case in run])


def _compare_samples(diff: Diff, resampled: list[tuple[BaselineEntry, CaseResult]]) -> None:
    """Tell falls from noise, among the cases whose trials the baseline has not seen."""
    p_values = [fisher_fall(old.counts, _all_counts(case)) for old, case in resampled]
    cut_off = holm(p_values, noise.ALPHA)
    for (old, case), p in zip(resampled, p_values, strict=True):
        if grounds := _grounds(old, case, significant=p <= cut_off):
            diff.regressions.append(Change(case.key, old, case, grounds, _before_and_now(old, case)))
        else:
            _list_unregressed(diff, old, case)
    diff.suite = _suite_test([case.counts.rate - old.counts.rate for old, case in resampled])


def _suite_test(differences: list[float]) -> SuiteTest:
    interval = mean_interval(differences)
    if interval:
        interval = (max(interval[0], -1.0), min(interval[1], 1.0))
    return SuiteTest(len(differences), sum(differences) / len(differences), interval, sign_flip(differences))


def _all_counts(case: CaseResult) -> Counts:
    return case.counts + (case.confirmation or Counts())


def _before_and_now(old: BaselineEntry, case: CaseResult) -> str:
    return f"passed {old.counts} before, {_all_counts(case)} now"


def _grounds(old: BaselineEntry, case: CaseResult, *, significant: bool) -> Grounds | None:
    if case.passed and not noise.fell(old.counts, _all_counts(case)):
        return None
    if significant:
        return Grounds.SIGNIFICANT
    if case.confirmation and case.confirmation.trials:
        return Grounds.COLLAPSED if noise.collapsed(old.counts, _all_counts(case)) else None
    if case.passed:
        return None
    if noise.fell(old.counts, case.counts) and noise.was_reliable(old.counts):
        return Grounds.UNCONFIRMED
    # A small fall needs no confirmation, but only a run that could have confirmed a large one may say so.
    if case.confirmation is None and old.status is Status.PASSED:
        return Grounds.UNCONFIRMED
    return None


def _list_unregressed(diff: Diff, old: BaselineEntry, case: CaseResult) -> None:
    """Put a case that did not regress in the lists where it belongs."""
    change = Change(case.key, old, case, reason=_before_and_now(old, case))
    if case.passed and old.status is not Status.PASSED:
        diff.fixes.append(change)
    elif case.status is Status.FAILED:
        failed_throughout = not old.counts.passes or old.saw_takes_of(case)
        if old.status is Status.FAILED and failed_throughout and not case.counts.passes:
            diff.known_failures.append(change)
        elif old.counts.trials:
            diff.flaky.append(change)
    if case.status is old.status and old.behaviour and behaviour(case) != old.behaviour:
        diff.changed.append(replace(change, reason="the answer or the tool calls changed"))
