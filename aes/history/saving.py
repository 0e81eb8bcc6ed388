"""Making a run the baseline, without letting a worse result in unnoticed."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import CaseResult, Counts, Key, Run
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.baseline import (
    Baseline,
    BaselineEntry,
    breaches,
    breaches_in_words,
    critical_items,
    describe_items,
    from_run,
    item_names,
    new_breaches,
    new_failures,
)
from aes.gate.decision import UNSETTLED, Diff, compare, has_stale_verdict
from aes.history.baseline import baseline_path, write_baseline
from aes.history.database import NEWEST, History, StoreError
from aes.history.pooling import Pool, Sample, says_more, since_first_pass, total
from aes.history.redaction import ResultRedactor
from aes.history.runs import find_baseline, find_run, is_run
from aes.history.snapshot import cases_of
from aes.settings import Settings

_MOST_LISTED = 20


class Saved(Struct, frozen=True):
    """What `aes baseline save` did."""

    run: str
    cases: dict[Key, BaselineEntry]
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
    if name in ("baseline", "history"):
        raise AesError(f'"{name}" is not one run. Save a run: its counts are pooled from history.')
    run = find_run(name, settings)
    _refuse_unsettled(run)
    entries = _entries_of(run, name, settings)
    saved_cases = [case for case in run if case.key in entries] if is_run(name) else cases_of(entries, {})

    path = baseline_path(settings)
    file = find_baseline(None, settings)
    old_entries = file.cases if file else {}
    regressed: dict[Key, str] = {}
    worse: dict[Key, str] = {}
    unlucky: set[Key] = set()
    if file:
        diff = compare(file, run)
        regressed = _regressed(file, run, diff)
        unlucky = _unlucky(diff) - regressed.keys()
        worse = _newly_excused(file, [case for case in saved_cases if case.key not in unlucky]) | regressed
    else:
        worse = {case.key: f"fails {describe_items(sorted(items))}" for case in run if (items := critical_items(case))}
    if worse and not accept:
        raise AesError(
            f"{count(len(worse), 'case')} would be worse in the baseline:\n{_listed(worse)}\n"
            'Nothing was saved. If that is as it should be, say why: aes baseline save --accept "REASON"'
        )

    pool, note = _pool_up_to(run, settings)
    accepted = 0
    for key, new in entries.items():
        old = old_entries.get(key)
        samples = pool.samples(key, new.fingerprint, old.since if old else "") if pool else []
        pooled = total(samples)
        entry = _continued(new, old, pooled)
        if old and key in unlucky and new.sample.rate <= old.counts.rate:
            # Noise is no reason to expect less of the case from now on.
            use_pool = says_more(samples, old, new.fingerprint, len(entries))
            entry = replace(entry, counts=pooled if use_pool else old.counts)
        fell = False
        if accept:
            fell_far = key in worse and noise.fell(entry.counts, entry.sample)
            fell = key in regressed or fell_far or _fell_when_last_live(key, entry, pool)
            if fell or key in worse:
                entry = replace(entry, accepted=ResultRedactor(settings).text(accept.strip()))
                accepted += 1
        # Pooled with its old failures, a fixed case could break again unnoticed.
        if fell or _is_fixed(old, new, samples):
            entry = replace(entry, counts=entry.sample, since=f"{run.info.started} {run.info.id}")
        entries[key] = entry

    kept = {key: old for key, old in old_entries.items() if key not in entries}
    if not run.info.filtered and not run.info.shard:
        present = {case.key for case in run}
        kept = {key: old for key, old in kept.items() if key in present}
    cases = kept | entries
    write_baseline(path, cases)
    removed = len(old_entries.keys() - cases.keys())
    return Saved(run.info.id, cases, accepted, len(kept), removed, note)


def _refuse_unsettled(run: Run) -> None:
    if not run.info.complete:
        raise AesError(f"run {run.info.id} did not finish, so it cannot be the baseline. Run it again.")
    unsettled = {}
    for case in run:
        if case.status in UNSETTLED:
            unsettled[case.key] = case.status.value
        elif has_stale_verdict(case):
            unsettled[case.key] = Status.STALE.value
    if unsettled:
        raise AesError(
            f"run {run.info.id} has {count(len(unsettled), 'case')} that no baseline can excuse:\n"
            f"{_listed(unsettled)}\nNothing was saved. Mend, record or review them, or save a run that leaves them out."
        )
    if all(case.status is Status.SKIPPED for case in run):
        raise AesError(f"run {run.info.id} judged nothing, so there is nothing to save.")


def _entries_of(run: Run, name: str, settings: Settings) -> dict[Key, BaselineEntry]:
    """An entry for each case that the run judged. A commit gives the entries that it holds."""
    entries = dict(from_run(run).cases)
    if not is_run(name) and (committed := find_baseline(name, settings)):
        return {key: committed.cases[key] for key in entries}
    return entries


def _regressed(file: Baseline, run: Run, diff: Diff) -> dict[Key, str]:
    """The cases that the gate would name or, where the whole suite fell, that had a part in it."""
    reasons = {}
    if diff.suite_fall:
        for case in run:
            old = file.cases.get(case.key)
            if old and case.counts.trials and case.counts.rate < old.counts.rate:
                reasons[case.key] = f"passed {old.counts} before, {case.counts} now, and {diff.suite_fall}"
    return reasons | {change.key: change.reason for change in diff.regressions}


def _unlucky(diff: Diff) -> set[Key]:
    """The cases that failed on new trials, and that the gate called flaky. Saving one needs no reason."""
    unlucky = set()
    for change in diff.flaky:
        if change.old and change.new and not change.new.passed and change.old.is_resampled_by(change.new):
            unlucky.add(change.key)
    return unlucky


def _newly_excused(file: Baseline, cases: list[CaseResult]) -> dict[Key, str]:
    """The cases whose new entry would excuse something that the file does not, each with what that is."""
    reasons = {case.key: _wider_excuse(file.cases.get(case.key), case) for case in cases}
    return {key: reason for key, reason in reasons.items() if reason}


def _wider_excuse(old: BaselineEntry | None, case: CaseResult) -> str:
    if breached := new_breaches(old, case) if old else breaches(case):
        return f"newly breaches {breaches_in_words(breached)}"
    if case.passed:
        return ""
    if old is None:
        return f"is new, and passed {case.counts}"
    if old.status is Status.PASSED or case.counts.rate < old.sample.rate:
        return f"passed {old.sample} before, {case.counts} now"
    if failed := new_failures(old, case):
        return f"now also fails {describe_items(item_names(failed))}"
    return ""


def _pool_up_to(run: Run, settings: Settings) -> tuple[Pool | None, str]:
    """The history up to and with this run, or else a note that says why there is none."""
    history = History(settings.database_path)
    try:
        number = history.find(run.info.id)
        return Pool(history, settings, before=number + 1 if number else NEWEST), ""
    except StoreError as error:
        return None, f"{error} The counts are not pooled."


def _continued(new: BaselineEntry, old: BaselineEntry | None, pooled: Counts) -> BaselineEntry:
    """The new entry, with what still holds of the case's past: its counts, its start and an accepted reason."""
    since = old.since if old else ""
    is_clean = new.status is Status.PASSED and not new.events
    accepted = ""
    if old and (not is_clean or new.sample == old.sample):
        accepted = old.accepted
    return replace(new, counts=_best_known(new, old, pooled), accepted=accepted, since=since)


def _best_known(new: BaselineEntry, old: BaselineEntry | None, pooled: Counts) -> Counts:
    """The most trials that describe the case as it is now. This machine may have less history than the file."""

    def describes_now(counts: Counts) -> bool:
        # Trials from before a fix would hide the next fall, and so would a fall that no gate saw.
        return not noise.fell(new.sample, counts)

    candidates = [pooled] if describes_now(pooled) else []
    candidates.append(new.counts)
    if old and old.fingerprint == new.fingerprint and describes_now(old.counts):
        candidates.append(old.counts)
    return max(candidates, key=lambda counts: counts.trials)


def _fell_when_last_live(key: Key, entry: BaselineEntry, pool: Pool | None) -> bool:
    """A nightly run may have flagged a fall that the saved run, a replay, does not show."""
    last = pool.last_flagged(key, entry.fingerprint, entry.since) if pool else None
    return last is not None and last.rate < entry.counts.rate


def _is_fixed(old: BaselineEntry | None, new: BaselineEntry, samples: Sequence[Sample]) -> bool:
    """Whether the case passes after it always failed. `samples` come newest first."""
    if new.status is not Status.PASSED:
        return False
    if old:
        return old.status is not Status.PASSED and not old.counts.passes
    return len(since_first_pass(samples)) < len(samples)


def _listed(reasons: dict[Key, str]) -> str:
    lines = [f"  {'/'.join(key)}: {reason}" for key, reason in list(reasons.items())[:_MOST_LISTED]]
    if len(reasons) > _MOST_LISTED:
        lines.append(f"  and {len(reasons) - _MOST_LISTED:,} more")
    return "\n".join(lines)
