"""The `Report` of a run that has ended, for `aes report`, `aes merge` and `aes diff`.

This finds the baseline to compare with. The results are taken as they are, and `decide` draws every conclusion.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from aes.cases.load import load
from aes.checks.judging import Planner
from aes.core.errors import AesError
from aes.core.result import Run
from aes.core.verdict import JUDGED, Status
from aes.gate.baseline import Baseline, from_run
from aes.gate.decision import decide, without_confirmation
from aes.history.database import History, save_or_warn
from aes.history.pooling import cases_to_flag
from aes.history.redaction import ResultRedactor
from aes.history.runs import (
    check_label,
    commit_named,
    find_baseline,
    find_renames,
    find_run,
    following_renames,
    is_commit,
    is_run,
    merge_reports,
    recordings_behind,
    with_new_names,
)
from aes.report.report import Report, causes_between, report_with_history
from aes.settings import Settings


def decide_stored(run: Run, against: str | None, no_baseline: bool, settings: Settings) -> Report:
    """Return the decision that `aes run` would reach now. `against` is a RUN, or None for the baseline file."""
    baseline = None if no_baseline else _baseline_for(run, against, settings)
    return report_with_history(run, decide(run, baseline), against, settings)


def merge_shards(
    paths: Sequence[Path], label: str | None, against: str | None, no_baseline: bool, settings: Settings
) -> Report:
    """Join the shards, decide over the whole, and keep the run in the history."""
    check_label(label)
    run = ResultRedactor(settings).run(merge_reports(paths, label))
    report = decide_stored(run, against, no_baseline, settings)
    run.warn(save_or_warn(settings.database_path, run, cases_to_flag(run, report.diff)))
    return report


def diff_runs(old_name: str | None, new_name: str | None, settings: Settings) -> Report:
    """Compare two runs. The decision is red only for a regression.

    Raises `AesError` where finding none would prove nothing: NEW did not finish, or no case is in both. If OLD is a
    commit with none of the cases, NEW gets the decision that `aes run` gives with no baseline.
    """
    new = _newer_run(new_name, settings)
    if is_commit(new_name):
        new = _with_min_pass_rates(new, settings)
    commit = commit_named(old_name, settings)
    old = None
    if commit:
        old = _with_min_pass_rates(ResultRedactor(settings).run(commit.run(lenient=True)), settings)
        as_run = replace(from_run(old), name=str(old_name))
        baseline = _up_to_date(old, find_baseline(old_name, settings)) if commit.baseline else as_run
    elif not is_run(old_name) and (found := _baseline_for(new, old_name, settings)):
        baseline = found
    else:
        if old_name and new_name:
            old = find_run(old_name, settings, finished=True)
        else:
            old = _run_before(new, old_name, settings)
        baseline = from_run(old)
    if old is not None and not old.info.complete:
        new.warn(f"Run {old.info.id} did not finish, so only the cases that it reached are compared.")

    new_names = find_renames(baseline, (case.key for case in new), recordings_behind(new_name, settings))
    baseline = with_new_names(baseline, new_names)
    have_a_case_in_common = any(case.key in baseline.cases and case.status is not Status.SKIPPED for case in new)
    if not have_a_case_in_common:
        if not commit:  # The commit before a project's first recordings is an ordinary OLD in CI.
            raise AesError(
                f"no case is in both {baseline.name} and run {new.info.id}, so there is nothing to compare. "
                "Name two runs of the same cases. List the runs with: aes history"
            )
        new.warn(f"{old_name} has none of these cases, so each one that did not pass counts.")
    compared = new if old is None or commit else without_confirmation(new)
    decision = decide(compared, baseline, only_regressions=have_a_case_in_common)
    report = report_with_history(new, decision, old_name, settings, is_diff=True, new_names=new_names)
    if commit:
        was = {new_names.get(key, key): recording for key, recording in commit.recordings.items()}
        found_causes = causes_between(((case, was.get(case.key)) for case in new), new_name, settings)
        report = dataclasses.replace(report, causes=found_causes)
    return report if old is None else dataclasses.replace(report, before=lambda: old)


def _with_min_pass_rates(run: Run, settings: Settings) -> Run:
    """Return a commit's run with those cases passed that reach today's `min_pass_rate`, which no recording holds."""
    judged = [case for case in run if all(trial.status in JUDGED for trial in case.trials)]
    mixed = {case.key for case in judged if case.flaky and not case.passed}
    if not mixed:
        return run
    try:
        rates = {
            case.key: case.min_pass_rate for case in load((), settings, Planner(settings, None)) if case.key in mixed
        }
    except AesError:
        run.warn("Today's cases cannot be loaded, so no `min_pass_rate` is known. See why with: aes validate")
        return run
    passes = {case.key for case in run if case.key in rates and case.counts.rate >= rates[case.key] - 1e-9}
    return Run(
        run.info, [replace(case, status=Status.PASSED, reason="") if case.key in passes else case for case in run]
    )


def _newer_run(name: str | None, settings: Settings) -> Run:
    """Return the run that NEW names, which is by default the latest finished one."""
    run = find_run(name or "latest", settings, finished=not name)
    if not run.info.complete:
        raise AesError(
            f"run {run.info.id} did not finish, so a regression may be among the cases that it never reached. "
            f"Run it again, or see what it has with: aes report {name}"
        )
    history = History(settings.database_path)
    if not name and history.find("latest") != history.find(run.info.id):
        run.warn(f"The latest run did not finish, so this is the one before it, {run.info.id}.")
    return run


def _run_before(latest: Run, name: str | None, settings: Settings) -> Run:
    """Return the run that OLD alone names. After `aes run --label X` twice, `aes diff X` means the one before."""
    history = History(settings.database_path)
    if earlier := history.find(name or "latest", finished=True, before=latest.info.id):
        return ResultRedactor(settings).run(history.load(earlier))
    if not name:
        raise AesError("there is no baseline, and no earlier run to compare with. Run again, or: aes baseline save")
    old = find_run(name, settings, finished=True)
    if old.info.id == latest.info.id:
        raise AesError(f'"{name}" is the latest run, which would be compared with itself. Name the older run first.')
    return old


def _up_to_date(committed: Run, baseline: Baseline | None) -> Baseline:
    """Return a commit's baseline as far as it saw the commit's recordings, and otherwise how those ended."""
    assert baseline
    cases = dict(from_run(committed).cases)
    for key, old in baseline.cases.items():
        cases[key] = old if old.takes == cases[key].takes else replace(cases[key], events=old.events)
    return replace(baseline, cases=cases)


def _baseline_for(run: Run, name: str | None, settings: Settings) -> Baseline | None:
    fingerprints = {case.key: case.fingerprint for case in run if case.fingerprint}
    baseline = find_baseline(name, settings, fingerprints or None, before=run.info.id)
    if baseline and is_commit(name):
        return following_renames(baseline, (case.key for case in run), settings)
    return baseline
