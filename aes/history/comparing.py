"""Giving the gate a run that has ended, for `aes report`, `aes merge` and `aes diff`.

This finds the baseline to compare with. The results are taken as they are, and `decide` draws every conclusion.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import Key, Run
from aes.core.text import map_strings
from aes.core.verdict import Status
from aes.gate.baseline import Baseline, from_run
from aes.gate.decision import Decision, decide, without_confirmation
from aes.gate.differences import Cause, causes
from aes.history.baseline import readable_recording
from aes.history.database import History, save_or_warn
from aes.history.pooling import cases_to_flag
from aes.history.redaction import ResultRedactor
from aes.history.runs import (
    Commit,
    check_label,
    find_baseline,
    find_run,
    is_commit,
    is_run,
    merge_reports,
    results_before,
)
from aes.recording.match import Comparable, Ignore
from aes.recording.take import Recording
from aes.settings import Settings

RecordingOf = Callable[[Key], Recording | None]


class DecidedRun(Struct, frozen=True):
    """A stored run with the gate's decision, ready for a report."""

    run: Run
    gate: Decision
    settings: Settings
    before: Callable[[], Run | None]
    """Gives the results that it was compared with, where they can still be had."""
    causes: Sequence[Cause] = ()
    new_names: Mapping[Key, Key] = {}
    """By their old names, the cases that were renamed between the two runs."""


def decide_stored(run: Run, against: str | None, no_baseline: bool, settings: Settings) -> DecidedRun:
    """Return the decision that `aes run` would reach now. `against` is a RUN, or None for the baseline file."""
    baseline = None if no_baseline else _baseline_for(run, against, settings)
    before = functools.partial(results_before, against, settings, current=run.info.id)
    return DecidedRun(run, decide(run, baseline), settings, before if baseline else lambda: None)


def merge_shards(
    paths: Sequence[Path], label: str | None, against: str | None, no_baseline: bool, settings: Settings
) -> DecidedRun:
    """Join the shards, decide over the whole, and keep the run in the history."""
    check_label(label)
    merged = decide_stored(ResultRedactor(settings).run(merge_reports(paths, label)), against, no_baseline, settings)
    if warning := save_or_warn(settings.database_path, merged.run, cases_to_flag(merged.run, merged.gate)):
        _warn(merged.run, warning)
    return merged


def diff_runs(old_name: str | None, new_name: str | None, settings: Settings) -> DecidedRun:
    """Compare two runs. The decision is red only for a regression.

    Raises `AesError` where finding none would prove nothing: NEW did not finish, or no case is in both.
    """
    new = _newer_run(new_name, settings)
    commit = Commit(old_name, settings) if old_name and is_commit(old_name) else None
    old = None
    if commit:
        old = ResultRedactor(settings).run(commit.run(lenient=True))
        baseline = _with_behaviour_of(old, find_baseline(old_name, settings))
    elif not is_run(old_name) and (found := _baseline_for(new, old_name, settings)):
        baseline = found
    else:
        if old_name and new_name:
            old = find_run(old_name, settings, finished=True)
        else:
            old = _run_before(new, old_name, settings)
        baseline = from_run(old)
    if old is not None and not old.info.complete:
        _warn(new, f"Run {old.info.id} did not finish, so only the cases that it reached are compared.")

    recording_of = _recordings_behind(new_name, settings)
    new_names = _new_names(baseline, (case.key for case in new), recording_of)
    baseline = _renamed(baseline, new_names)
    have_a_case_in_common = any(case.key in baseline.cases and case.status is not Status.SKIPPED for case in new)
    if not have_a_case_in_common:
        if not commit:  # The commit before a project's first recordings is an ordinary OLD in CI.
            raise AesError(
                f"no case is in both {baseline.name} and run {new.info.id}, so there is nothing to compare. "
                "Name two runs of the same cases. List the runs with: aes history"
            )
        _warn(new, f"{old_name} has none of these cases, so each one that did not pass counts.")
    compared = new if old is None or commit else without_confirmation(new)
    decision = decide(compared, baseline, only_regressions=have_a_case_in_common)

    def before() -> Run | None:
        if old is None:
            return results_before(old_name, settings, current=new.info.id)
        cases = []
        for case in old:
            suite, case_id = new_names.get(case.key, case.key)
            cases.append(replace(case, suite=suite, id=case_id))
        return Run(old.info, cases)

    found_causes = _causes(commit, new, new_names, recording_of, settings) if commit else []
    return DecidedRun(new, decision, settings, before, found_causes, new_names)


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
        _warn(run, f"The latest run did not finish, so this is the one before it, {run.info.id}.")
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


def _with_behaviour_of(committed: Run, baseline: Baseline | None) -> Baseline:
    """Return a commit's baseline with the behaviour in its recordings, which may be newer than the baseline."""
    assert baseline
    seen = from_run(committed).cases
    cases = {key: replace(old, behaviour=seen[key].behaviour) for key, old in baseline.cases.items()}
    return replace(baseline, cases=cases)


def _baseline_for(run: Run, name: str | None, settings: Settings) -> Baseline | None:
    fingerprints = {case.key: case.fingerprint for case in run if case.fingerprint}
    baseline = find_baseline(name, settings, fingerprints or None, before=run.info.id)
    if baseline and is_commit(name):
        return following_renames(baseline, (case.key for case in run), settings)
    return baseline


def _warn(run: Run, warning: str) -> None:
    run.info = replace(run.info, warnings=(*run.info.warnings, warning))


# What recordings add to a comparison: which cases were renamed, and what was changed in the agent


def following_renames(baseline: Baseline, keys: Iterable[Key], settings: Settings) -> Baseline:
    """Return a commit's baseline for a run of these cases, some of which may have been renamed since."""
    return _renamed(baseline, _new_names(baseline, keys, _recordings_behind(None, settings)))


def _recordings_behind(name: str | None, settings: Settings) -> RecordingOf:
    """Return the look-up of the newer run's recordings: a commit's own, or else those on disk."""
    commit = Commit(name, settings) if name and is_commit(name) else None
    return lambda key: commit.recordings.get(key) if commit else readable_recording(settings, key)


def _new_names(baseline: Baseline, keys: Iterable[Key], recording_of: RecordingOf) -> dict[Key, Key]:
    """Return, for each case of the baseline that the run lacks, the one new case whose recording once had its name."""
    now = set(keys)
    gone = baseline.cases.keys() - now
    successors = defaultdict(list)
    for key in now.difference(baseline.cases) if gone else ():
        recording = recording_of(key)
        for name in gone.intersection(recording.formerly if recording else ()):
            successors[name].append(key)
    return {name: found[0] for name, found in successors.items() if len(found) == 1}


def _renamed(baseline: Baseline, new_names: Mapping[Key, Key]) -> Baseline:
    return replace(baseline, cases={new_names.get(key, key): entry for key, entry in baseline.cases.items()})


def _causes(
    commit: Commit, run: Run, new_names: Mapping[Key, Key], recording_of: RecordingOf, settings: Settings
) -> list[Cause]:
    """Return why cases were recorded again since the commit. A recording that the run did not judge is left out."""
    old = {new_names.get(key, key): recording for key, recording in commit.recordings.items()}
    takes = {}
    for case in run:
        was_recorded_again = case.takes and case.key in old and old[case.key].digest() != case.takes
        if was_recorded_again and (recording := recording_of(case.key)) and recording.digest() == case.takes:
            takes[case.key] = old[case.key].takes[0], recording.takes[0]
    ignore = Ignore(settings)
    redactor = ResultRedactor(settings)
    return causes(takes, lambda request: map_strings(Comparable(request, ignore).shape["body"], redactor.text))
