"""Deciding on a run that has already ended: for `aes diff`, `aes report` and `aes merge`."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from aes.data.result import Run
from aes.data.text import count
from aes.diff.baseline import Baseline, from_run
from aes.diff.gate import Gate, compare, decide, without_confirmation
from aes.errors import AesError
from aes.settings import Settings
from aes.store.history import NEWEST, History
from aes.store.pool import flagged
from aes.store.reports import merge_reports
from aes.store.runs import check_label, find_baseline, find_run, is_run, results_before
from aes.store.schema import StoreError


class Comparison(Struct, frozen=True):
    run: Run
    gate: Gate
    settings: Settings
    against: str | None
    """The RUN that it was compared with. None is the baseline file."""
    old: Run | None = None

    def before(self) -> Run | None:
        if self.old is not None or not self.gate.diff:
            return self.old
        return results_before(self.against, self.settings, current=self.run.info.id)


def diff_runs(old_name: str | None, new_name: str | None, settings: Settings) -> Comparison:
    """Red only for a regression. A run that did not finish is never a default."""
    new = find_run(new_name, settings) if new_name else _last_finished(settings)
    old = None
    if old_name and old_name.startswith("git:"):
        old = find_run(old_name, settings)
        diff = compare(_with_answers(find_baseline(old_name, settings), old), new)
    elif not is_run(old_name) and (baseline := _baseline(old_name, new, settings)):
        diff = compare(baseline, new)
    else:
        old = find_run(old_name, settings, finished=True) if old_name and new_name else _before(new, old_name, settings)
        diff = compare(from_run(old), without_confirmation(new))
    for run in (old, new):
        if run is not None and not run.info.complete:
            _warn(new, f"Run {run.info.id} did not finish, so only the cases that it reached are compared.")
    reasons = [f"{count(len(diff.regressions), 'case')} regressed"] if diff.regressions else []
    reasons += [diff.suite_fall] if diff.suite_fall else []
    gate = Gate(frozenset(change.key for change in diff.regressions), tuple(reasons), diff)
    return Comparison(new, gate, settings, old_name, old)


def _last_finished(settings: Settings) -> Run:
    run, history = find_run("latest", settings, finished=True), History(settings.database_path)
    if history.find("latest") != history.find(run.info.id):
        _warn(run, f"The latest run did not finish, so this is the one before it, {run.info.id}.")
    return run


def _before(latest: Run, name: str | None, settings: Settings) -> Run:
    """After `aes run --label X` twice, `aes diff X` means the one before."""
    history = History(settings.database_path)
    earlier = history.find(name or "latest", finished=True, before=_number(latest, settings))
    if not earlier and not name:
        raise AesError("there is no baseline, and no earlier run to compare with. Run again, or: aes baseline save")
    old = history.load(earlier) if earlier else find_run(str(name), settings, finished=True)
    if old.info.id == latest.info.id:
        raise AesError(f'"{name}" is the latest run, which would be compared with itself. Name the older run first.')
    return old


def judge_run(run: Run, against: str | None, no_baseline: bool, settings: Settings) -> Comparison:
    """The gate's decision, as `aes run` would reach it now."""
    return Comparison(run, decide(run, None if no_baseline else _baseline(against, run, settings)), settings, against)


def merge_shards(
    paths: Sequence[Path], label: str | None, against: str | None, no_baseline: bool, settings: Settings
) -> Comparison:
    """Join the shards, decide over the whole, and keep the run in the history."""
    check_label(label)
    merged = judge_run(merge_reports(paths, label), against, no_baseline, settings)
    try:
        History(settings.database_path).save(merged.run, flagged(merged.run, merged.gate))
    except StoreError as error:
        _warn(merged.run, f"{error} This run is not saved.")
    return merged


def _with_answers(baseline: Baseline | None, committed: Run) -> Baseline:
    """A commit's recordings may be newer than its baseline. They say what the agent did then."""
    assert baseline
    seen = from_run(committed).cases
    cases = {key: replace(old, behaviour=seen[key].behaviour) for key, old in baseline.cases.items()}
    return replace(baseline, cases=cases)


def _baseline(name: str | None, run: Run, settings: Settings) -> Baseline | None:
    fingerprints = {case.key: case.fingerprint for case in run if case.fingerprint} or None
    return find_baseline(name, settings, fingerprints, before=_number(run, settings))


def _number(run: Run, settings: Settings) -> int:
    """A run is never compared with itself, or with what came after it."""
    try:
        return History(settings.database_path).find(run.info.id) or NEWEST
    except StoreError:
        return NEWEST


def _warn(run: Run, warning: str) -> None:
    run.info = replace(run.info, warnings=(*run.info.warnings, warning))
