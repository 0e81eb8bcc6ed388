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
from aes.store.baseline import baseline_path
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
    history = History(settings.database_path)
    new = find_run(new_name or "latest", settings, finished=not new_name)
    if not new_name and history.find("latest") != history.find(new.info.id):
        _warn(new, f"The latest run did not finish, so this is the one before it, {new.info.id}.")
    old = baseline = None
    if old_name is None and not baseline_path(settings).exists():
        if (number := history.find("latest", finished=True, before=_number(new, settings))) is None:
            raise AesError("there is no baseline, and no earlier run to compare with. Run again, or: aes baseline save")
        old = history.load(number)
    elif old_name and old_name.startswith("git:"):
        old = find_run(old_name, settings)
        baseline = _with_answers(find_baseline(old_name, settings), old)
    elif old_name and is_run(old_name):
        # After `aes run --label X` twice, `aes diff X` means the one before.
        earlier = (
            not old_name.endswith(".json") and not new_name and history.find(old_name, before=_number(new, settings))
        )
        old = history.load(earlier) if earlier else find_run(old_name, settings)
    else:
        baseline = _baseline(old_name, new, settings)
    if baseline:
        diff = compare(baseline, new)
    else:
        assert old is not None
        diff = compare(from_run(old), without_confirmation(new))
    reasons = [f"{count(len(diff.regressions), 'case')} regressed"] * bool(diff.regressions)
    if diff.suite and diff.suite.significant:
        reasons.append(f"the suite as a whole fell by {-diff.suite.difference:.1%} (p = {diff.suite.p:.2g})")
    gate = Gate(frozenset(change.key for change in diff.regressions), tuple(reasons), diff)
    return Comparison(new, gate, settings, old_name, old)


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
