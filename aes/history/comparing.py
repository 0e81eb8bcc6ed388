"""Deciding on a run that has already ended: for `aes diff`, `aes report` and `aes merge`."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import Key, Run
from aes.core.text import count, map_strings
from aes.core.verdict import Status
from aes.gate.baseline import Baseline, from_run
from aes.gate.decision import Decision, Diff, compare, decide, without_confirmation
from aes.gate.differences import Cause, causes
from aes.history.database import NEWEST, History, StoreError, save_or_warn
from aes.history.pooling import cases_to_flag
from aes.history.redaction import ResultRedactor
from aes.history.runs import (
    Commit,
    check_label,
    find_baseline,
    find_old_commit,
    find_run,
    is_commit,
    is_run,
    merge_reports,
    results_before,
)
from aes.recording.file import read_recording, recording_path
from aes.recording.match import Comparable, Ignore
from aes.recording.take import Recording
from aes.settings import Settings


class DecidedRun(Struct, frozen=True):
    """A stored run with the gate's decision, ready for a report."""

    run: Run
    gate: Decision
    settings: Settings
    against: str | None
    """The RUN that it was compared with. None is the baseline file."""
    old: Run | None = None
    causes: Sequence[Cause] = ()
    new_names: Mapping[Key, Key] = {}
    """By their old names, the cases that were renamed between the two runs."""

    def before(self) -> Run | None:
        """The results that it was compared with, where they can still be had."""
        if self.old is not None or not self.gate.diff:
            return self.old
        return results_before(self.against, self.settings, current=self.run.info.id)


def decide_stored(run: Run, against: str | None, no_baseline: bool, settings: Settings) -> DecidedRun:
    """The gate's decision, as `aes run` would reach it now."""
    baseline = None if no_baseline else _baseline_for(run, against, settings)
    return DecidedRun(run, decide(run, baseline), settings, against)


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
    """Compare two runs. The gate that comes back is red only for a regression.

    Raises `AesError` where finding none would prove nothing: NEW did not finish, or no case is in both.
    """
    new = find_run(new_name, settings) if new_name else _last_finished(settings)
    if not new.info.complete:
        raise AesError(
            f"run {new.info.id} did not finish, so a regression may be among the cases that it never reached. "
            f"Run it again, or see what it has with: aes report {new_name}"
        )
    old = None
    if old_name and is_commit(old_name):
        old = find_old_commit(old_name, settings)
        baseline = _with_answers(find_baseline(old_name, settings), old)
    elif not is_run(old_name) and (found := _baseline_for(new, old_name, settings)):
        baseline = found
    else:
        if old_name and new_name:
            old = find_run(old_name, settings, finished=True)
        else:
            old = _run_before(new, old_name, settings)
        baseline = from_run(old)
    recordings = NewRecordings(new_name, settings)
    if new_names := recordings.new_names(baseline.cases, (case.key for case in new)):
        baseline = under_new_names(baseline, new_names)
        old = old and _renamed(old, new_names)
    are_single_runs = old is not None and not is_commit(old_name)
    diff = compare(baseline, without_confirmation(new) if are_single_runs else new)

    if old is not None and not old.info.complete:
        _warn(new, f"Run {old.info.id} did not finish, so only the cases that it reached are compared.")
    if any(case.key in baseline.cases and case.status is not Status.SKIPPED for case in new):
        gate = _red_for_regressions(diff)
    elif is_commit(old_name):
        # The commit before a project's first recordings is an ordinary OLD in CI.
        _warn(new, f"{old_name} has none of these cases, so each one that did not pass counts.")
        gate = _red_unless_passed(new, diff)
    else:
        raise AesError(
            f"no case is in both {baseline.name} and run {new.info.id}, so there is nothing to compare. "
            "Name two runs of the same cases. List the runs with: aes history"
        )
    causes = recordings.causes_since(old_name, new, new_names) if old_name and is_commit(old_name) else []
    return DecidedRun(new, gate, settings, old_name, old, causes, new_names)


def _renamed(run: Run, new_names: Mapping[Key, Key]) -> Run:
    cases = []
    for case in run:
        suite, case_id = new_names.get(case.key, case.key)
        cases.append(replace(case, suite=suite, id=case_id))
    return Run(run.info, cases)


def _red_for_regressions(diff: Diff) -> Decision:
    """A case that is stale, pending or in error now is counted by that, as in the gate of a run."""
    words = {Status.STALE: "stale", Status.PENDING: "pending", Status.ERROR: "with an error"}
    kinds = Counter(words.get(change.new.status, "regressed") for change in diff.regressions if change.new)
    reasons = [f"{count(number, 'case')} {kind}" for kind, number in kinds.items()]
    if diff.suite_fall:
        reasons.append(diff.suite_fall)
    return Decision(frozenset(change.key for change in diff.regressions), tuple(reasons), diff)


def _red_unless_passed(run: Run, diff: Diff) -> Decision:
    fatal = frozenset(case.key for case in run if case.status not in (Status.PASSED, Status.SKIPPED))
    if fatal:
        return Decision(fatal, (f"{count(len(fatal), 'new case')} did not pass",), diff)
    if not any(case.passed for case in run):
        return Decision(fatal, ("nothing was judged",), diff)
    return Decision(fatal, (), diff)


def _last_finished(settings: Settings) -> Run:
    run = find_run("latest", settings, finished=True)
    history = History(settings.database_path)
    if history.find("latest") != history.find(run.info.id):
        _warn(run, f"The latest run did not finish, so this is the one before it, {run.info.id}.")
    return run


def _run_before(latest: Run, name: str | None, settings: Settings) -> Run:
    """After `aes run --label X` twice, `aes diff X` means the one before."""
    history = History(settings.database_path)
    if earlier := history.find(name or "latest", finished=True, before=_number(latest, settings)):
        return history.load(earlier)
    if not name:
        raise AesError("there is no baseline, and no earlier run to compare with. Run again, or: aes baseline save")
    old = find_run(name, settings, finished=True)
    if old.info.id == latest.info.id:
        raise AesError(f'"{name}" is the latest run, which would be compared with itself. Name the older run first.')
    return old


def _with_answers(baseline: Baseline | None, committed: Run) -> Baseline:
    """A commit's recordings may be newer than its baseline. They say what the agent did then."""
    assert baseline
    seen = from_run(committed).cases
    cases = {key: replace(old, behaviour=seen[key].behaviour) for key, old in baseline.cases.items()}
    return replace(baseline, cases=cases)


def _baseline_for(run: Run, name: str | None, settings: Settings) -> Baseline | None:
    fingerprints = {case.key: case.fingerprint for case in run if case.fingerprint}
    baseline = find_baseline(name, settings, fingerprints or None, before=_number(run, settings))
    if baseline and is_commit(name):
        return following_renames(baseline, (case.key for case in run), settings)
    return baseline


def _number(run: Run, settings: Settings) -> int:
    """A run is never compared with itself, or with what came after it."""
    try:
        return History(settings.database_path).find(run.info.id) or NEWEST
    except StoreError:
        return NEWEST


def _warn(run: Run, warning: str) -> None:
    run.info = replace(run.info, warnings=(*run.info.warnings, warning))


class NewRecordings:
    """The recordings behind the newer run: a commit's own, or else those on disk."""

    def __init__(self, name: str | None, settings: Settings) -> None:
        self._name = name
        self._settings = settings

    def new_names(self, old_keys: Iterable[Key], new_keys: Iterable[Key]) -> dict[Key, Key]:
        """For each old case that the run lacks, the one case that it has in its place and that once bore its name."""
        before = set(old_keys)
        now = set(new_keys)
        gone = before - now
        heirs = defaultdict(list)
        for key in now - before if gone else ():
            recording = self._of(key)
            for name in gone.intersection(recording.formerly if recording else ()):
                heirs[name].append(key)
        return {name: keys[0] for name, keys in heirs.items() if len(keys) == 1}

    def causes_since(self, commit: str, run: Run, new_names: Mapping[Key, Key]) -> list[Cause]:
        """A recording that the run did not judge says nothing of it."""
        old = {new_names.get(key, key): each for key, each in Commit(commit, self._settings).recordings.items()}
        new = {}
        for case in run:
            was_recorded_again = case.takes and case.key in old and old[case.key].digest() != case.takes
            if was_recorded_again and (recording := self._of(case.key)) and recording.digest() == case.takes:
                new[case.key] = recording
        ignore = Ignore(self._settings)
        redactor = ResultRedactor(self._settings)
        return causes(old, new, lambda request: map_strings(Comparable(request, ignore).shape["body"], redactor.text))

    @cached_property
    def _committed(self) -> Mapping[Key, Recording] | None:
        return Commit(self._name, self._settings).recordings if self._name and is_commit(self._name) else None

    def _of(self, key: Key) -> Recording | None:
        if self._committed is not None:
            return self._committed.get(key)
        with contextlib.suppress(AesError):
            return read_recording(recording_path(self._settings.recordings_path, key))
        return None


def under_new_names(baseline: Baseline, new_names: Mapping[Key, Key]) -> Baseline:
    return replace(baseline, cases={new_names.get(key, key): entry for key, entry in baseline.cases.items()})


def following_renames(baseline: Baseline, keys: Iterable[Key], settings: Settings) -> Baseline:
    """A commit's baseline for a run of these cases, some of which may have been renamed since."""
    return under_new_names(baseline, NewRecordings(None, settings).new_names(baseline.cases, keys))
