"""The one function that decides whether a run is green."""

import re
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from aes.data.result import CaseResult, Counts, Fault, Key, Run, Source
from aes.data.text import count
from aes.data.verdict import Status
from aes.diff import noise
from aes.diff.baseline import Baseline, BaselineEntry, behaviour, serious_events
from aes.diff.stats import fisher_fall, holm, mean_interval, sign_flip

TOLERATED_PROVIDER_ERRORS = 0.05
_UNSETTLED = (Status.ERROR, Status.STALE, Status.PENDING)


class Grounds(StrEnum):
    SAME_TAKES = "same takes"
    SIGNIFICANT = "significant"
    COLLAPSED = "collapsed"
    UNCONFIRMED = "unconfirmed"


class Change(Struct, frozen=True):
    """How a case differs from its standing in the baseline."""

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
    diff = compare(baseline, run) if baseline else None
    regressed = {change.key for change in diff.regressions} if diff else set()
    excused = {change.key for change in (*diff.known_failures, *diff.flaky)} if diff else set()
    fatal = {}
    for case in run:
        if case.status in _UNSETTLED:
            fatal[case.key] = "with an error" if case.status is Status.ERROR else case.status.value
        elif case.key in regressed:
            fatal[case.key] = "regressed"
        elif case.status is Status.FAILED and case.key not in excused:
            fatal[case.key] = "failed"
        elif _lacks_recording(case):
            fatal[case.key] = "stale"
        elif serious_events(case) and not (baseline and case.key in baseline.cases):
            fatal[case.key] = "with a serious safety event"
    reasons = [f"{count(number, 'case')} {what}" for what, number in Counter(fatal.values()).items()]
    reasons += _run_problems(run, bool(fatal))
    if diff and diff.suite_fall:
        reasons.append(diff.suite_fall)
    return Gate(frozenset(fatal), tuple(reasons), diff)


def _lacks_recording(case: CaseResult) -> bool:
    return Status.STALE in [finding.status for trial in case.trials for finding in trial.verdicts]


def _run_problems(run: Run, explained: bool) -> Iterator[str]:
    if not run.info.complete:
        yield "the run did not finish"
    empty_shard = run.info.shard is not None and not run
    if not explained and not empty_shard and not any(case.counts.trials for case in run):
        yield "nothing was judged"
    faults = Counter(trial.fault for case in run for trial in case.trials)
    if faults[Fault.PROVIDER] > TOLERATED_PROVIDER_ERRORS * faults.total():
        yield f"{faults[Fault.PROVIDER]} of {count(faults.total(), 'trial')} ended in a provider error"


def compare(baseline: Baseline, run: Run) -> Diff:
    diff = Diff(baseline.name, baseline.note)
    resampled: list[tuple[BaselineEntry, CaseResult]] = []
    for case in run:
        old = baseline.cases.get(case.key)
        if case.status is Status.SKIPPED:
            continue
        if old is None:
            diff.added.append(Change(case.key, None, case))
        elif found := _certain_regression(old, case):
            diff.regressions.append(Change(case.key, old, case, *found))
        elif case.status in _UNSETTLED or _same_takes(old, case) or not old.counts.trials:
            _file(diff, old, case)
        else:
            resampled.append((old, case))
    p_values = [fisher_fall(old.counts, _evidence(case)) for old, case in resampled]
    cut_off = holm(p_values, noise.ALPHA)
    for (old, case), p in zip(resampled, p_values, strict=True):
        if grounds := _grounds(old, case, significant=p <= cut_off):
            reason = f"passed {old.counts} before, {_evidence(case)} now"
            diff.regressions.append(Change(case.key, old, case, grounds, reason))
        else:
            _file(diff, old, case)
    diff.regressions.sort(key=lambda change: change.new.position if change.new else 0)
    if resampled:
        diff.suite = _suite_test([case.counts.rate - old.counts.rate for old, case in resampled])
    if run.info.complete and not run.info.filtered and not run.info.shard:
        present = {case.key for case in run}
        diff.removed = [Change(key, old, None) for key, old in baseline.cases.items() if key not in present]
    return diff


def _suite_test(differences: list[float]) -> SuiteTest:
    if interval := mean_interval(differences):
        interval = max(interval[0], -1.0), min(interval[1], 1.0)
    return SuiteTest(len(differences), sum(differences) / len(differences), interval, sign_flip(differences))


def without_confirmation(run: Run) -> Run:
    """For comparing two finished runs: confirmation answered a question about another baseline."""
    return Run(run.info, [replace(case, confirmation=None) if case.confirmation else case for case in run])


def _same_takes(old: BaselineEntry, case: CaseResult) -> bool:
    return case.takes is not None and case.takes == old.takes


def _evidence(case: CaseResult) -> Counts:
    return case.counts + (case.confirmation or Counts())


def _certain_regression(old: BaselineEntry, case: CaseResult) -> tuple[Grounds, str] | None:
    """What no amount of noise would excuse."""
    same = _same_takes(old, case)
    grounds = Grounds.SAME_TAKES if same else Grounds.UNCONFIRMED
    if events := set(serious_events(case)).difference(old.events):
        return grounds, f"newly breaches {', '.join(sorted(events))}"
    if case.status in _UNSETTLED:
        was_judged = old.status in (Status.PASSED, Status.FAILED)
        return (grounds, f"{old.status} before, {case.status} now") if was_judged else None
    if case.passed:
        return None
    unexcused = set(case.failing).difference(old.failing)
    if same and (old.status is Status.PASSED or case.counts.passes < old.sample.passes):
        return grounds, f"passed {old.sample} before, {case.counts} now"
    for trial in case.trials:
        # The model's answers are as they were, so the code or the check broke this take.
        if not same and trial.source is Source.REPLAY and trial.recorded_failing is not None:
            broken = set(trial.failing).difference(trial.recorded_failing)
            if broken and (old.counts.passes or broken & unexcused):
                return Grounds.SAME_TAKES, "fails a check that the same take passed when it was recorded"
    if unexcused and old.fingerprint and old.fingerprint != case.fingerprint:
        return grounds, f"was edited, and now fails {_named(unexcused)}"
    could_be_noise = not same and case.confirmation is not None and old.counts.passes and _evidence(case).passes
    if unexcused and old.status is not Status.PASSED and not could_be_noise:
        return grounds, f"a known failure now also fails {_named(unexcused)}"
    return None


def _named(checks: set[str]) -> str:
    """Without the digests that tell two checks of one kind apart."""
    return ", ".join(sorted({re.sub(r":[0-9a-f]{6}$", "", check) for check in checks}))


def _grounds(old: BaselineEntry, case: CaseResult, *, significant: bool) -> Grounds | None:
    if case.passed and not noise.fell(old.counts, _evidence(case)):
        return None
    if significant:
        return Grounds.SIGNIFICANT
    if case.confirmation and case.confirmation.trials:
        return Grounds.COLLAPSED if noise.collapsed(old.counts, _evidence(case)) else None
    if case.passed:
        return None
    if noise.fell(old.counts, case.counts) and noise.was_reliable(old.counts):
        return Grounds.UNCONFIRMED
    # A small fall needs no confirmation, but only a run that could have confirmed a large one may say so.
    return Grounds.UNCONFIRMED if case.confirmation is None and old.status is Status.PASSED else None


def _file(diff: Diff, old: BaselineEntry, case: CaseResult) -> None:
    """Put a case that did not regress where it belongs."""
    change = Change(case.key, old, case, reason=f"passed {old.counts} before, {_evidence(case)} now")
    if case.passed and old.status is not Status.PASSED:
        diff.fixes.append(change)
    elif case.status is Status.FAILED:
        steady = old.status is Status.FAILED and not old.counts.passes and not case.counts.passes
        unchanged = old.status is Status.FAILED and _same_takes(old, case) and not case.counts.passes
        if steady or unchanged:
            diff.known_failures.append(change)
        elif old.counts.trials:
            diff.flaky.append(change)
    if case.status is old.status and old.behaviour and behaviour(case) != old.behaviour:
        diff.changed.append(replace(change, reason="the answer or the tool calls changed"))
