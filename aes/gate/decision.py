"""Whether a run is green, how it differs from its baseline, and the exit code that follows."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import CaseResult, ErrorKind, Key, Ruling, Run, RunInfo
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.baseline import (
    Baseline,
    BaselineEntry,
    Entries,
    RegressionKind,
    behaviour,
    breaches,
    deterministic_regression,
)
from aes.gate.evidence import proves
from aes.gate.noise import SuiteTest

TOLERATED_PROVIDER_ERRORS = 0.05
INTERRUPTED = 130
NO_VERDICT = {Status.ERROR: "with an error", Status.STALE: "stale", Status.PENDING: "pending"}
"""The statuses that are red whatever the baseline says, each with the words that follow "2 cases"."""
_STALE_VERDICT = "with a stale verdict"
_MOST_EXPLAINED = 5


class Change(Struct, frozen=True):
    """How a case differs from its entry in the baseline."""

    old: BaselineEntry | None
    """None for a case that the baseline lacks."""
    new: CaseResult
    evidence: RegressionKind | None = None
    """For a regression, why it is one."""
    reason: str = ""


Changes = dict[Key, Change]


class Diff(Struct):
    """A run's cases, grouped by how they differ from the baseline. A case that is as it was is in no group."""

    against: str = ""
    """The baseline's name. It is empty, and so is every group, where the run was compared with nothing."""
    note: str = ""
    regressions: Changes = {}
    fixes: Changes = {}
    flaky: Changes = {}
    changed: Changes = {}
    added: Changes = {}
    removed: Entries = {}
    known_failures: Changes = {}
    undecided: Changes = {}
    """Falls that are neither proven nor cleared. Each is among the regressions too if it is red, and else flaky."""
    suite: SuiteTest | None = None

    @property
    def suite_fall(self) -> str:
        """In words, a fall of the whole suite that is beyond noise. Empty where there is none."""
        if self.suite is None or not self.suite.dropped:
            return ""
        return f"the suite as a whole fell by {-self.suite.difference:.1%} (p = {self.suite.p:.2g})"


class Decision(Struct, frozen=True):
    """The gate's verdict on a run."""

    fatal: frozenset[Key]
    """The cases that make the run red."""
    reasons: tuple[str, ...]
    """Why the run is red, in a few words each. Empty for a green run."""
    diff: Diff
    is_only_stale: bool = False
    """Stale cases are the one reason for red."""

    @property
    def exit_code(self) -> int:
        """The code that reports show: that of the verdict alone."""
        return exit_code(bool(self.reasons))


def decide(run: Run, baseline: Baseline | None, *, only_regressions: bool = False) -> Decision:
    """Return the verdict on a run. Every report, pytest outcome and exit code of a run follows from it.

    It depends on nothing but its arguments, so a stored or merged run gets the verdict that it had. With no baseline,
    every failure is fatal. With `only_regressions`, as for `aes diff`, nothing is but what got worse.
    """
    diff = compare(baseline, run) if baseline else Diff()
    excused = diff.known_failures | diff.flaky
    fatal: dict[Key, str] = {}
    for case in run:
        key = case.key
        if only_regressions and key not in diff.regressions:
            continue
        if case.status in NO_VERDICT:
            fatal[key] = NO_VERDICT[case.status]
        elif key in diff.regressions:
            fatal[key] = "undecided" if key in diff.undecided else "regressed"
        elif case.status is Status.FAILED and key not in excused:
            fatal[key] = "failed"
        elif has_stale_verdict(case):
            fatal[key] = _STALE_VERDICT
        elif (baseline is None or key not in baseline.cases) and breaches(case):
            fatal[key] = "with a serious safety event"

    tally = Counter(fatal.values())
    reasons = [f"{count(number, 'case')} {what}" for what, number in tally.items()]
    if not only_regressions:
        reasons += _run_problems(run, has_fatal_case=bool(fatal))
    if diff.suite_fall:
        reasons.append(diff.suite_fall)
    is_only_stale = bool(fatal) and tally.keys() <= {"stale", _STALE_VERDICT} and len(reasons) == len(tally)
    return Decision(frozenset(fatal), tuple(reasons), diff, is_only_stale)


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


def is_surely_fatal(case: CaseResult, baseline: Baseline | None) -> bool:
    """Whether the case is red however the rest of the run, and its own reruns, turn out. `--fail-fast` stops there."""
    return bool(decide(Run(RunInfo("", complete=False), [noise.at_best(case)]), baseline).fatal)


def has_stale_verdict(case: CaseResult) -> bool:
    """Whether a judge's answer is missing from the recording, even where that did not decide the case's status."""
    return Status.STALE in [finding.status for trial in case.trials for finding in trial.verdicts]


def without_confirmation(run: Run) -> Run:
    """Return the run without its reruns, for comparing it with another run. They were made for another baseline."""
    return Run(run.info, [replace(case, confirmation=None, reruns=None) if case.confirmation else case for case in run])


def undecided_warnings(diff: Diff) -> Iterator[str]:
    """Yield what the user must be told of each case, and of a suite, that is left undecided and is not red."""
    undecided = [key for key in diff.undecided if key not in diff.regressions]
    for key in undecided[:_MOST_EXPLAINED]:
        yield f"{'/'.join(key)} is undecided: {diff.undecided[key].reason}"
    if others := ", ".join(map("/".join, undecided[_MOST_EXPLAINED:])):
        yield f"Also undecided: {others}."
    for key, change in diff.flaky.items():
        if key not in diff.undecided and noise.model_changed(change.old, change.new):
            yield f'{"/".join(key)} {change.reason}. To expect less of it, run: aes baseline save --accept "REASON"'
    if diff.suite and diff.suite.put_down_to_wobble:
        yield (
            f"The suite as a whole fell by {-diff.suite.difference:.1%}, which its history cannot tell from a bad "
            "night. To test it against the baseline file, run: aes report"
        )


def _run_problems(run: Run, *, has_fatal_case: bool) -> Iterator[str]:
    """Yield the reasons for a red run that belong to no single case."""
    if not run.info.complete:
        yield "the run did not finish"
    is_empty_shard = run.info.shard is not None and not run
    if not (has_fatal_case or is_empty_shard or any(case.counts.trials for case in run)):
        yield "nothing was judged"
    errors = Counter([trial.fault for case in run for trial in case.trials])
    if errors[ErrorKind.PROVIDER] > TOLERATED_PROVIDER_ERRORS * errors.total():
        yield f"{errors[ErrorKind.PROVIDER]} of {count(errors.total(), 'trial')} ended in a provider error"


def compare(baseline: Baseline, run: Run) -> Diff:
    """Apply the deterministic rules to each case, and then the statistical ones to those that have new trials."""
    diff = Diff(baseline.name, baseline.note)
    resampled = []
    for case in run:
        if case.status is Status.SKIPPED:
            continue
        old = baseline.cases.get(case.key)
        if old is None:
            diff.added[case.key] = Change(None, case)
        elif regression := deterministic_regression(old, case):
            diff.regressions[case.key] = Change(old, case, *regression)
        elif old.is_resampled_by(case):
            resampled.append((old, case))
        else:
            _add_unregressed(diff, old, case, is_fix=True)

    for old, case in resampled:
        _add_resampled(diff, old, case, len(baseline.cases), is_complete=run.info.complete)
    diff.suite = noise.suite_test(resampled, baseline.wobble) if resampled else None
    diff.regressions = dict(sorted(diff.regressions.items(), key=lambda item: item[1].new.position))

    has_every_case = run.info.complete and not run.info.filtered and not run.info.shard
    if has_every_case:
        present = {case.key for case in run}
        diff.removed = {key: old for key, old in baseline.cases.items() if key not in present}
    return diff


def _add_resampled(diff: Diff, old: BaselineEntry, case: CaseResult, cases: int, *, is_complete: bool) -> None:
    """Put a case that has new trials in the groups where it belongs."""
    ruling = noise.ruling_on(old, case, cases)
    if ruling is Ruling.REGRESSED:
        now = noise.all_counts(case)
        is_unproven = not proves(noise.counts_before(old.counts, case), now, cases) and now.rate <= noise.HARDLY_EVER
        kind = RegressionKind.COLLAPSED if is_unproven else RegressionKind.SIGNIFICANT
        diff.regressions[case.key] = Change(old, case, kind, noise.before_and_now(old, case))
        return
    if ruling is not Ruling.NOISE:
        reason = f"it {noise.before_and_now(old, case)}. {noise.what_would_decide(old, case, ruling)}"
        diff.undecided[case.key] = Change(old, case, reason=reason)
    if noise.is_red_and_undecided(case, ruling) and (is_complete or ruling is not Ruling.OPEN):
        diff.regressions[case.key] = Change(old, case, RegressionKind.UNCONFIRMED, noise.before_and_now(old, case))
    else:  # Where no rerun could be made, every pass counts as a fix.
        _add_unregressed(diff, old, case, is_fix=case.reruns is None or noise.is_fixed(old.counts, case, cases))


def _add_unregressed(diff: Diff, old: BaselineEntry, case: CaseResult, *, is_fix: bool) -> None:
    """Put a case that did not regress in the groups where it belongs. `is_fix` is whether a new pass counts as one."""
    change = Change(old, case, reason=noise.before_and_now(old, case))
    if case.passed and old.status is not Status.PASSED:
        group = diff.fixes if is_fix else diff.flaky
        group[case.key] = change
    elif case.status is Status.FAILED:
        failed_throughout = not old.counts.passes or old.saw_takes_of(case)
        if old.status is Status.FAILED and failed_throughout and not case.counts.passes:
            diff.known_failures[case.key] = change
        elif old.counts.trials:
            diff.flaky[case.key] = change
    if case.status is old.status and old.behaviour and behaviour(case) != old.behaviour:
        diff.changed[case.key] = replace(change, reason="the answer or the tool calls changed")
