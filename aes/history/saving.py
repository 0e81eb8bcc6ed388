"""Saving a run as the baseline, and adding a green recording to it. A worse result is saved only with `--accept`."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import CaseResult, Counts, Key, Ruling, Run
from aes.core.text import count
from aes.core.verdict import JUDGED, Status
from aes.gate import noise
from aes.gate.baseline import (
    Baseline,
    BaselineEntry,
    Entries,
    breaches,
    critical_items,
    describe_breaches,
    describe_items,
    entry_of,
    from_run,
    item_names,
    new_breaches,
    new_failures,
)
from aes.gate.decision import NO_VERDICT, Diff, compare, decide, has_stale_verdict
from aes.gate.evidence import MOST_TRIALS
from aes.history.baseline import baseline_path, write_baseline
from aes.history.database import History, StoreError
from aes.history.pooling import LiveRuns, Sample, should_replace, since_first_pass, total
from aes.history.redaction import ResultRedactor
from aes.history.replaced import replaced_recording
from aes.history.runs import find_baseline, find_run, is_run
from aes.history.snapshot import cases_of
from aes.settings import Settings

_MOST_LISTED = 20


class Saved(Struct, frozen=True):
    """What `aes baseline save` did."""

    run: str
    cases: Entries
    accepted: int = 0
    kept: int = 0
    """The cases that the run left out."""
    removed: int = 0
    note: str = ""


def save_baseline(name: str, accept: str | None, settings: Settings) -> Saved:
    """Write the run that `name` means to the baseline file, with its counts pooled from history.

    `accept` is the user's reason for a worse result. Raises `AesError`, with the file untouched, for a worse result
    without a reason, and for a run that is unfinished or has a case with no verdict.
    """
    if accept is not None and not accept.strip():
        raise AesError('--accept needs a reason, such as --accept "the refund tool was removed".')
    run = _run_to_save(name, settings)
    entries = dict(from_run(run).cases)
    if not is_run(name) and (committed := find_baseline(name, settings)):  # A commit gives the entries that it holds.
        entries = {key: committed.cases[key] for key in entries}

    file = find_baseline(None, settings)
    old_entries = file.cases if file else {}
    diff = compare(file, run) if file else Diff()
    regressed = _regressed(old_entries, run, diff)
    flaky = _flaky_failures(diff) - regressed.keys()
    if file:
        cases = [case for case in run if case.key in entries] if is_run(name) else cases_of(entries, {})
        excuses = {case.key: _wider_excuse(old_entries.get(case.key), case) for case in cases if case.key not in flaky}
        worse = {key: excuse for key, excuse in excuses.items() if excuse} | regressed
    else:
        worse = {case.key: f"fails {describe_items(sorted(items))}" for case in run if (items := critical_items(case))}
    if worse and not accept:
        raise AesError(
            f"{count(len(worse), 'case')} would be worse in the baseline:\n{_listed(worse)}\n"
            'Nothing was saved. If that is as it should be, say why: aes baseline save --accept "REASON"'
        )

    live_runs, note = _live_runs_up_to(run, settings)
    results = {case.key: case for case in run}
    accepted = 0
    for key, new in entries.items():
        old = old_entries.get(key)
        samples = live_runs.samples(key, new.fingerprint, old) if live_runs else []
        entry = _continued(new, old, samples)
        if old and key in flaky and new.sample.rate <= old.counts.rate:
            # Noise is no reason to expect less of the case from now on.
            use_history = should_replace(samples, old, new.fingerprint, len(entries))
            entry = replace(entry, counts=total(samples) if use_history else old.counts)
        fell = False
        if accept:
            fell_far = (key in worse and noise.fell(entry.counts, entry.sample)) or noise.model_changed(
                old, results[key]
            )
            # A nightly run may have flagged a fall that the saved run, a replay, does not show.
            fell = key in regressed or fell_far or bool(live_runs and live_runs.last_was_flagged_below(key, entry))
            if fell or key in worse:
                entry = replace(entry, accepted=ResultRedactor(settings).text(accept.strip()))
                accepted += 1
        # Pooled with its old failures, a fixed case could break again unnoticed.
        if fell or _is_fixed(old, new, samples):
            entry = _begun_anew(entry, results[key], run)
        entries[key] = entry

    may_exist = old_entries.keys() if run.info.filtered or run.info.shard else {case.key for case in run}
    kept = {key: old for key, old in old_entries.items() if key not in entries and key in may_exist}
    write_baseline(baseline_path(settings), kept | entries)
    return Saved(run.info.id, kept | entries, accepted, len(kept), len(old_entries.keys() - may_exist), note)


def add_recording(run: Run, baseline: Baseline, settings: Settings) -> int:
    """Add the new cases, takes and trials of a green `aes record` to the baseline. Return how many lines changed.

    That includes the takes of an earlier recording that was red or cut short. Only the trials that this command ran are
    counted, so none is counted twice. A case that may have fallen is left for a person.
    """
    entries = {}
    for case in run:
        old = baseline.cases.get(case.key)
        # A drop of the suite must not be saved a few cases at a time, each of which is green by itself.
        in_a_drop = run.info.filtered and case.reruns and case.reruns.second and not case.reruns.first_trials_are_void
        is_in_doubt = case.reruns and case.reruns.ruling in (Ruling.UNDECIDED, Ruling.OPEN)
        may_have_fallen = in_a_drop or is_in_doubt or noise.model_changed(old, case)
        if case.status in JUDGED and case.takes and _is_outdated(old, case, settings) and not may_have_fallen:
            entries[case.key] = _with_recording(old, case, run, len(baseline.cases))
    updated = replace(baseline, cases={**baseline.cases, **entries})
    if not entries or decide(run, updated).reasons:  # The offline gate must give the verdict that the recording did.
        return 0
    write_baseline(baseline_path(settings), updated.cases)
    return len(entries)


def _is_outdated(old: BaselineEntry | None, case: CaseResult, settings: Settings) -> bool:
    """Whether the case is new or edited, now passes, or has trials or takes that were recorded in this checkout."""
    if old is None or old.fingerprint not in ("", case.fingerprint):
        return True
    if case.spending and case.spending.saved:
        has_news = bool(case.spending.trials.trials) or not old.saw_takes_of(case)
    else:
        has_news = not old.saw_takes_of(case) and replaced_recording(settings, case) is not None
    return has_news or (case.passed and old.status is not Status.PASSED)


def _with_recording(old: BaselineEntry | None, case: CaseResult, run: Run, cases: int) -> BaselineEntry:
    """Return the entry for a case's new takes. Full counts stand, so that small falls cannot wear them down."""
    new = entry_of(case)
    if old is None or old.fingerprint not in ("", new.fingerprint):
        return new
    is_fixed = (old.saw_takes_of(case) and not old.counts.passes) or noise.is_fixed(old.counts, case, cases)
    if case.passed and old.status is not Status.PASSED and is_fixed:
        return _begun_anew(new, case, run)
    ran = case.spending.trials if case.spending else Counts()
    added = min(ran.trials, max(MOST_TRIALS - old.counts.trials, 0))
    counts = old.counts + Counts(round(ran.rate * added), added)
    return replace(new, counts=counts, accepted=old.accepted, since=old.since)


def _begun_anew(entry: BaselineEntry, case: CaseResult, run: Run) -> BaselineEntry:
    """Return the entry of a case whose past no longer describes it, after a fix or an accepted fall."""
    return replace(entry, counts=noise.all_counts(case), since=f"{run.info.started} {run.info.id}")


def _run_to_save(name: str, settings: Settings) -> Run:
    """Return the run that `name` means. Raises `AesError` unless it can be a baseline."""
    if name in ("baseline", "history"):
        raise AesError(f'"{name}" is not one run. Save a run: its counts are pooled from history.')
    run = find_run(name, settings)
    if not run.info.complete:
        raise AesError(f"run {run.info.id} did not finish, so it cannot be the baseline. Run it again.")
    without_verdict = {
        case.key: case.status if case.status in NO_VERDICT else Status.STALE
        for case in run
        if case.status in NO_VERDICT or has_stale_verdict(case)
    }
    if without_verdict:
        raise AesError(
            f"run {run.info.id} has {count(len(without_verdict), 'case')} that no baseline can excuse:\n"
            f"{_listed(without_verdict)}\n"
            "Nothing was saved. Mend, record or review them, or save a run that leaves them out."
        )
    if all(case.status is Status.SKIPPED for case in run):
        raise AesError(f"run {run.info.id} judged nothing, so there is nothing to save.")
    return run


def _regressed(entries: Entries, run: Run, diff: Diff) -> dict[Key, str]:
    """Return the cases that the gate would name or, where the whole suite fell, that had a part in it."""
    reasons = {}
    for case in run if diff.suite_fall else ():
        old = entries.get(case.key)
        if old and case.counts.trials and case.counts.rate < old.counts.rate:
            reasons[case.key] = f"passed {old.counts} before, {case.counts} now, and {diff.suite_fall}"
    return reasons | {key: change.reason for key, change in diff.regressions.items()}


def _flaky_failures(diff: Diff) -> set[Key]:
    """Return the cases that failed on new trials, and that the gate called flaky. Saving one needs no reason."""
    return {
        key
        for key, change in diff.flaky.items()
        if change.old and not change.new.passed and change.old.is_resampled_by(change.new)
    }


def _wider_excuse(old: BaselineEntry | None, case: CaseResult) -> str:
    """Return what the case's new entry would excuse and the old one does not. Empty where there is nothing."""
    if breached := new_breaches(old, case) if old else breaches(case):
        return f"newly breaches {describe_breaches(breached)}"
    if case.passed:
        return ""
    if old is None:
        return f"is new, and passed {case.counts}"
    if old.status is Status.PASSED or case.counts.rate < old.sample.rate:
        return f"passed {old.sample} before, {case.counts} now"
    failed = new_failures(old, case)
    return f"now also fails {describe_items(item_names(failed))}" if failed else ""


def _live_runs_up_to(run: Run, settings: Settings) -> tuple[LiveRuns | None, str]:
    """Return the live runs up to and with this one, or else a note that says why they cannot be read."""
    try:
        return LiveRuns(History(settings.database_path), settings, run.info.id, inclusive=True), ""
    except StoreError as error:
        return None, f"{error} The counts are not pooled."


def _continued(new: BaselineEntry, old: BaselineEntry | None, samples: Sequence[Sample]) -> BaselineEntry:
    """Return the new entry with what carries over from the old one: its counts, its start and an accepted reason.

    It gets the most trials that describe the case as it is now. This machine may have less history than the file.
    """
    # Trials from before a fix would hide the next fall, and so would a fall that no gate saw.
    pooled = total(samples)
    current = [new.counts] if noise.fell(new.sample, pooled) else [pooled, new.counts]
    if old and old.fingerprint == new.fingerprint and not noise.fell(new.sample, old.counts):
        current.append(old.counts)
    is_clean = new.status is Status.PASSED and not new.events
    accepted = old.accepted if old and (not is_clean or new.sample == old.sample) else ""
    counts = max(current, key=lambda counts: counts.trials)
    return replace(new, counts=counts, accepted=accepted, since=old.since if old else "")


def _is_fixed(old: BaselineEntry | None, new: BaselineEntry, samples: Sequence[Sample]) -> bool:
    """Whether the case passes after it always failed. `samples` come newest first."""
    if new.status is not Status.PASSED:
        return False
    if old:
        return old.status is not Status.PASSED and not old.counts.passes
    return len(since_first_pass(samples)) < len(samples)


def _listed(reasons: Mapping[Key, str]) -> str:
    lines = [f"  {'/'.join(key)}: {reason}" for key, reason in reasons.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED:,} more"]
    return "\n".join(lines)
