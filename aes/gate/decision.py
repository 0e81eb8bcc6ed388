"""Whether a run is green, and how it differs from its baseline."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from aes.core.result import CaseResult, Counts, ErrorKind, Key, Reruns, Ruling, Run, RunInfo, Source
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.baseline import (
    Baseline,
    BaselineEntry,
    FailedItem,
    behaviour,
    breaches_in_words,
    describe_items,
    item_names,
    more_often,
    new_breaches,
    new_failures,
    serious_events,
)
from aes.gate.stats import fisher_fall, holm, mean_interval, sign_flip

TOLERATED_PROVIDER_ERRORS = 0.05
INTERRUPTED = 130
_MOST_EXPLAINED = 5

_STALE_VERDICT = "with a stale verdict"


class RegressionKind(StrEnum):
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
    evidence: RegressionKind | None = None
    """For a regression, why it is one."""
    reason: str = ""


class SuiteTest(Struct, frozen=True):
    """The paired test over the cases that have new trials."""

    cases: int
    difference: float
    interval: tuple[float, float] | None
    p: float
    """Of a sign-flip test."""
    dropped: bool = False
    """The suite fell beyond noise."""
    put_down_to_wobble: bool = False
    """It fell beyond the chance of its trials, but no further than a bad night could take it."""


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
    undecided: list[Change] = field(default_factory=list)
    """Falls that reruns neither proved nor cleared. Each is among the regressions or the flaky cases too."""
    suite: SuiteTest | None = None

    @property
    def suite_fall(self) -> str:
        """In words, a fall of the whole suite that is beyond noise. Empty where there is none."""
        if self.suite is None or not self.suite.dropped:
            return ""
        return f"the suite as a whole fell by {-self.suite.difference:.1%} (p = {self.suite.p:.2g})"


class Decision(Struct, frozen=True):
    fatal: frozenset[Key]
    """The cases that make the run red."""
    reasons: tuple[str, ...]
    """Why the run is red, in a few words each. Empty for a green run."""
    diff: Diff | None
    is_only_stale: bool = False
    """Stale cases are the one reason for red."""

    @property
    def exit_code(self) -> int:
        """The code that reports show: that of the verdict alone."""
        return exit_code(bool(self.reasons))


def exit_code(
    is_red: bool,
    *,
    is_only_stale: bool = False,
    stale_exit_code: int = 1,
    interrupted: bool = False,
    delivered: bool = True,
) -> int:
    """Return the exit code of a command that reached a verdict. No command works out its own.

    `stale_exit_code` is the user's code for a run that only stale cases make red. `delivered` is False where a
    report could not be written, which makes even a green run exit with 1.
    """
    if interrupted:
        return INTERRUPTED
    if is_only_stale and delivered:
        return stale_exit_code
    return 1 if is_red or not delivered else 0


def decide(run: Run, baseline: Baseline | None) -> Decision:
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
        key = case.key
        is_new = baseline is None or key not in baseline.cases
        if case.status is Status.ERROR:
            fatal[key] = "with an error"
        elif case.status in UNSETTLED:
            fatal[key] = case.status.value
        elif key in regressed:
            fatal[key] = "regressed"
        elif case.status is Status.FAILED and key not in excused:
            fatal[key] = "failed"
        elif has_stale_verdict(case):
            fatal[key] = _STALE_VERDICT
        elif is_new and serious_events(case):
            fatal[key] = "with a serious safety event"

    tally = Counter(fatal.values())
    reasons = [f"{count(number, 'case')} {what}" for what, number in tally.items()]
    reasons += _run_problems(run, has_fatal_case=bool(fatal))
    if diff and diff.suite_fall:
        reasons.append(diff.suite_fall)
    is_only_stale = bool(fatal) and set(fatal.values()) <= {"stale", _STALE_VERDICT} and len(reasons) == len(tally)
    return Decision(frozenset(fatal), tuple(reasons), diff, is_only_stale)


def is_surely_fatal(case: CaseResult, baseline: Baseline | None) -> bool:
    """For `--fail-fast`: whether the case is red however the rest of the run, and its own reruns, turn out."""
    if case.reruns and case.reruns.ruling is Ruling.OPEN:
        all_pass = Counts(noise.MANY_RERUNS, noise.MANY_RERUNS)
        case = replace(case, confirmation=all_pass, reruns=Reruns(first_trials_are_void=True))
    return bool(decide(Run(RunInfo("", complete=False), [case]), baseline).fatal)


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
    faults = Counter([trial.fault for case in run for trial in case.trials])
    if faults[ErrorKind.PROVIDER] > TOLERATED_PROVIDER_ERRORS * faults.total():
        yield f"{faults[ErrorKind.PROVIDER]} of {count(faults.total(), 'trial')} ended in a provider error"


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
            grounds = RegressionKind.SAME_TAKES if certain.on_same_takes else RegressionKind.UNCONFIRMED
            diff.regressions.append(Change(case.key, old, case, grounds, certain.reason))
        elif old.is_resampled_by(case):
            resampled.append((old, case))
        else:
            _list_unregressed(diff, old, case, is_fix=True)
    if resampled:
        _compare_samples(diff, resampled, baseline, run)
        diff.suite = _suite_test(resampled, baseline.wobble)
    diff.regressions.sort(key=lambda change: change.new.position if change.new else 0)

    has_every_case = run.info.complete and not run.info.filtered and not run.info.shard
    if has_every_case:
        present = {case.key for case in run}
        diff.removed = [Change(key, old, None) for key, old in baseline.cases.items() if key not in present]
    return diff


def without_confirmation(run: Run) -> Run:
    """For comparing two finished runs: confirmation answered a question about another baseline."""
    return Run(run.info, [replace(case, confirmation=None, reruns=None) if case.confirmation else case for case in run])


def undecided_warnings(diff: Diff | None) -> list[str]:
    """What the user must be told of each case, and of a suite, that is left undecided."""
    if diff is None:
        return []
    warnings = [f"{'/'.join(change.key)} is undecided: {change.reason}" for change in diff.undecided[:_MOST_EXPLAINED]]
    if others := ["/".join(change.key) for change in diff.undecided[_MOST_EXPLAINED:]]:
        warnings.append(f"Also undecided: {', '.join(others)}.")
    if diff.suite and diff.suite.put_down_to_wobble:
        warnings.append(
            f"The suite as a whole fell by {-diff.suite.difference:.1%}, which its history cannot tell from a bad "
            "night. To test it against the baseline file, run: aes report"
        )
    return warnings


def _compare_samples(
    diff: Diff, resampled: list[tuple[BaselineEntry, CaseResult]], baseline: Baseline, run: Run
) -> None:
    """Tell falls and fixes from noise, among the cases whose trials the baseline has not seen."""
    p_values = [fisher_fall(old.counts, noise.evidence(case)) for old, case in resampled]
    # A run that was stopped must not name a case that the whole run would have let pass.
    unreached = 0 if run.info.complete else max(len(baseline.cases) - len(run), 0)
    rerun = [(old.counts, noise.latest_counts(case)) for old, case in resampled if case.reruns]
    cut_off = holm(p_values, noise.alpha(noise.slump(rerun, baseline.wobble)), unreached)
    for (old, case), p in zip(resampled, p_values, strict=True):
        ruling = _ruling(old, case)
        if ruling is Ruling.OPEN:
            grounds = RegressionKind.UNCONFIRMED if run.info.complete else None
        else:
            grounds = _grounds_in_counts(old, case, significant=p <= cut_off)
        if ruling is Ruling.REGRESSED and grounds in (None, RegressionKind.UNCONFIRMED):
            grounds = RegressionKind.SIGNIFICANT

        if grounds:
            diff.regressions.append(Change(case.key, old, case, grounds, _before_and_now(old, case)))
        else:
            _list_unregressed(diff, old, case, is_fix=_is_fix(old, case, len(baseline.cases)))
        if ruling is Ruling.OPEN or (ruling is Ruling.UNDECIDED and not grounds):
            diff.undecided.append(Change(case.key, old, case, reason=_why_undecided(old, case, ruling)))


def _ruling(old: BaselineEntry, case: CaseResult) -> Ruling:
    """What the case's reruns found. That may have been against another baseline, so it must be a fall here too."""
    if case.reruns is None or noise.evidence(case).rate >= old.counts.rate:
        return Ruling.NOISE
    return case.reruns.ruling


def _grounds_in_counts(old: BaselineEntry, case: CaseResult, *, significant: bool) -> RegressionKind | None:
    """Why the counts alone show a regression, whatever the reruns were ruled to show."""
    now = noise.evidence(case)
    if case.passed and not noise.fell(old.counts, now):
        return None
    if significant:
        return RegressionKind.SIGNIFICANT
    if case.confirmation and case.confirmation.trials:
        collapsed = noise.collapsed_outright if case.reruns else noise.collapsed
        return RegressionKind.COLLAPSED if collapsed(old.counts, now) else None
    if case.passed:
        return None
    if noise.fell(old.counts, now) and noise.was_reliable(old.counts):
        return RegressionKind.UNCONFIRMED
    # A small fall needs no confirmation, but only a run that could have confirmed a large one may say so.
    if case.confirmation is None and old.status is Status.PASSED:
        return RegressionKind.UNCONFIRMED
    return None


def _is_fix(old: BaselineEntry, case: CaseResult, cases: int) -> bool:
    """Whether a pass on new trials is more than luck. Where no rerun could be made, it is taken at its word."""
    if case.reruns is None or old.status is not Status.FAILED:
        return True
    return case.reruns.ruling is not Ruling.OPEN and noise.is_fixed(old.counts, case, cases)


def _suite_test(resampled: list[tuple[BaselineEntry, CaseResult]], wobble: float) -> SuiteTest:
    differences = [noise.latest_counts(case).rate - old.counts.rate for old, case in resampled]
    interval = mean_interval(differences)
    if interval:
        interval = (max(interval[0], -1.0), min(interval[1], 1.0))
    p = sign_flip(differences)

    samples = [(old.counts, noise.latest_counts(case)) for old, case in resampled]
    if any(case.reruns and case.reruns.second for _, case in resampled):
        dropped = noise.has_dropped(samples, wobble)
    elif any(case.reruns for _, case in resampled):
        dropped = noise.has_surely_dropped(samples, wobble)
    else:
        dropped = False
    if any(case.reruns is None for _, case in resampled):
        dropped = dropped or p < noise.ALPHA
    put_down_to_wobble = not dropped and wobble > 0 and noise.has_surely_dropped(samples, wobble=0)
    return SuiteTest(len(differences), sum(differences) / len(differences), interval, p, dropped, put_down_to_wobble)


def _before_and_now(old: BaselineEntry, case: CaseResult) -> str:
    return f"passed {old.counts} before, {noise.evidence(case)} now"


def _why_undecided(old: BaselineEntry, case: CaseResult, ruling: Ruling) -> str:
    if ruling is Ruling.OPEN:
        cause = "Its reruns were cut short, so nothing clears it. Run it again, with more --max-cost or by itself."
    else:
        cause = "All the reruns that it may have neither prove a fall nor rule one out. Raise --confirm for more."
    return f"it {_before_and_now(old, case)}. {cause}"


def _list_unregressed(diff: Diff, old: BaselineEntry, case: CaseResult, *, is_fix: bool) -> None:
    """Put a case that did not regress in the lists where it belongs. `is_fix` is whether a new pass counts as one."""
    change = Change(case.key, old, case, reason=_before_and_now(old, case))
    if case.passed and old.status is not Status.PASSED:
        listing = diff.fixes if is_fix else diff.flaky
        listing.append(change)
    elif case.status is Status.FAILED:
        failed_throughout = not old.counts.passes or old.saw_takes_of(case)
        if old.status is Status.FAILED and failed_throughout and not case.counts.passes:
            diff.known_failures.append(change)
        elif old.counts.trials:
            diff.flaky.append(change)
    if case.status is old.status and old.behaviour and behaviour(case) != old.behaviour:
        diff.changed.append(replace(change, reason="the answer or the tool calls changed"))


UNSETTLED = (Status.ERROR, Status.STALE, Status.PENDING)
"""A case with one of these has no verdict. That is red, whatever the baseline says."""


class CertainRegression(Struct, frozen=True):
    reason: str
    on_same_takes: bool
    """The model's answers are as they were, so the code or a check is the cause."""


def certain_regression(old: BaselineEntry, case: CaseResult) -> CertainRegression | None:
    """Why the case is worse than its entry, where that needs no statistics. None leaves it to `noise`."""
    same_takes = old.saw_takes_of(case)
    if breached := new_breaches(old, case):
        return CertainRegression(f"newly breaches {breaches_in_words(breached)}", same_takes)
    if case.status in UNSETTLED:
        if old.status in (Status.PASSED, Status.FAILED):
            return CertainRegression(f"{old.status} before, {case.status} now", same_takes)
        return None
    repeated = more_often(old, case)
    if critical := {wrong for wrong in repeated if wrong.item in old.events}:
        return CertainRegression(f"breaches {breaches_in_words(critical)} more often", on_same_takes=True)
    if case.passed:
        return None

    passes_less = old.status is Status.PASSED or case.counts.passes < old.sample.passes
    if same_takes and passes_less:
        return CertainRegression(f"passed {old.sample} before, {case.counts} now", on_same_takes=True)
    unexcused = new_failures(old, case)
    if not same_takes and _broke_a_take(old, case, {wrong.whole for wrong in unexcused}):
        return CertainRegression("fails a check that the same take passed when it was recorded", on_same_takes=True)
    if repeated and not unexcused:
        return CertainRegression(f"a known failure now fails {_named(repeated)} more often", on_same_takes=True)
    if not unexcused:
        return None

    if old.fingerprint and old.fingerprint != case.fingerprint:
        return CertainRegression(f"was edited, and now fails {_named(unexcused)}", same_takes)
    if old.status is not Status.PASSED and not _could_be_noise(old, case):
        return CertainRegression(f"a known failure now also fails {_named(unexcused)}", same_takes)
    return None


def _broke_a_take(old: BaselineEntry, case: CaseResult, unexcused: set[str]) -> bool:
    """Whether a replayed take fails a check that it passed when it was recorded, and that the entry would miss."""
    for trial in case.trials:
        if trial.source is not Source.REPLAY or trial.recorded_failing is None:
            continue
        broken = set(trial.failing).difference(trial.recorded_failing)
        if broken and (old.counts.passes or broken & unexcused):
            return True
    return False


def _could_be_noise(old: BaselineEntry, case: CaseResult) -> bool:
    """A case that sometimes passed, and still does, may by chance fail another of its checks."""
    if old.saw_takes_of(case) or case.confirmation is None:
        return False
    now = case.counts + (case.confirmation or Counts())
    return old.counts.passes > 0 and now.passes > 0


def _named(wrongs: set[FailedItem]) -> str:
    return describe_items(item_names(wrongs))
