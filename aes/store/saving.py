"""Making a run the baseline, without letting a worse result in unnoticed."""

from msgspec import Struct
from msgspec.structs import replace

from aes.data.result import CaseResult, Counts, Key, Run
from aes.data.text import count, fields_of
from aes.data.verdict import Status
from aes.diff import noise
from aes.diff.baseline import Baseline, BaselineEntry, standing
from aes.diff.gate import compare
from aes.errors import AesError
from aes.settings import Settings
from aes.store.baseline import Line, baseline_path, read_baseline, since, write_baseline
from aes.store.history import NEWEST, History
from aes.store.pool import Pool
from aes.store.runs import find_baseline, find_run, is_run
from aes.store.schema import StoreError

_LISTED = 20


class Saved(Struct, frozen=True):
    run: str
    cases: dict[Key, BaselineEntry]
    accepted: int = 0
    kept: int = 0
    """The cases that the run left out."""
    removed: int = 0
    note: str = ""


def save_baseline(name: str, accept: str | None, settings: Settings) -> Saved:
    if accept is not None and not accept.strip():
        raise AesError('--accept needs a reason, such as --accept "the refund tool was removed".')
    if name in ("baseline", "history"):
        raise AesError(f'"{name}" is not one run. Save a run: its counts are pooled from history.')
    run, path = find_run(name, settings), baseline_path(settings)
    judged = _judged(run)
    file = read_baseline(path)
    old = dict(file.cases) if file else {}
    lines = {case.key: Line(**fields_of(standing(case))) for case in judged}
    if not is_run(name) and (committed := find_baseline(name, settings)):
        lines = {key: Line(**fields_of(committed.cases[key])) for key in lines}
    regressed = _regressed(file, run) if file else {}
    worse = {key: why for key, new in lines.items() if file and (why := _worse(old.get(key), new))} | regressed
    if worse and not accept:
        raise AesError(
            f"{count(len(worse), 'case')} would be worse in the baseline:\n{_listed(worse)}\n"
            'Nothing was saved. If that is as it should be, say why: aes baseline save --accept "REASON"'
        )
    note, accepted = "", 0
    try:
        pool = Pool(history := History(settings.database_path), _after(history, run))
    except StoreError as error:
        pool, note = None, f"{error} The counts are not pooled."
    for key, new in lines.items():
        was = old.get(key)
        start = since(was)
        counts = _best_known(new, was, pool.of(key, new.fingerprint, start).counts if pool else Counts())
        reason = was.accepted if was and (not _clean(new) or new.sample == was.sample) else ""
        fell = False
        if accept:
            last = pool.last_flagged(key, new.fingerprint, start) if pool else None
            fell = key in regressed or (key in worse and noise.fell(counts, new.sample))
            fell = fell or (last is not None and last.rate < counts.rate)
            if fell or key in worse:
                reason, accepted = accept.strip(), accepted + 1
        # Pooled with its old failures, a fixed case could break again unnoticed.
        fixed = was and new.status is Status.PASSED and was.status is not Status.PASSED and not was.counts.passes
        if fell or fixed:
            counts, start = new.sample, f"{run.info.started} {run.info.id}"
        lines[key] = replace(new, counts=counts, accepted=reason, since=start)
    present = {case.key for case in run}
    partial = run.info.filtered or run.info.shard
    kept = {key: was for key, was in old.items() if key not in lines and (partial or key in present)}
    cases = {**kept, **lines}
    write_baseline(path, cases)
    return Saved(run.info.id, cases, accepted, len(kept), len(old.keys() - cases.keys()), note)


def _judged(run: Run) -> list[CaseResult]:
    if not run.info.complete:
        raise AesError(f"run {run.info.id} did not finish, so it cannot be the baseline. Run it again.")
    unsettled = {}
    for case in run:
        if case.status in (Status.STALE, Status.ERROR, Status.PENDING):
            unsettled[case.key] = case.status.value
        elif any(finding.status is Status.STALE for trial in case.trials for finding in trial.verdicts):
            unsettled[case.key] = Status.STALE.value
    if unsettled:
        raise AesError(
            f"run {run.info.id} has {count(len(unsettled), 'case')} that no baseline can excuse:\n"
            f"{_listed(unsettled)}\nNothing was saved. Mend, record or review them, or save a run that leaves them out."
        )
    if not (judged := [case for case in run if case.status is not Status.SKIPPED]):
        raise AesError(f"run {run.info.id} judged nothing, so there is nothing to save.")
    return judged


def _regressed(file: Baseline, run: Run) -> dict[Key, str]:
    """The cases that the gate would name or, where the whole suite fell, that had a part in it."""
    diff, found = compare(file, run), {}
    for case in run if diff.suite_fall else ():
        if (old := file.cases.get(case.key)) and case.counts.trials and case.counts.rate < old.counts.rate:
            found[case.key] = f"passed {old.counts} before, {case.counts} now, and {diff.suite_fall}"
    return found | {change.key: change.reason for change in diff.regressions}


def _clean(line: BaselineEntry) -> bool:
    return line.status is Status.PASSED and not line.events


def _worse(old: BaselineEntry | None, new: BaselineEntry) -> str:
    """What the new line would excuse that the old one does not."""
    if events := set(new.events).difference(old.events if old else ()):
        return f"newly breaches {', '.join(sorted(events))}"
    if new.status is Status.PASSED:
        return ""
    if old is None:
        return f"is new, and passed {new.sample}"
    if old.status is Status.PASSED or new.sample.rate < old.sample.rate:
        return f"passed {old.sample} before, {new.sample} now"
    checks = set(new.failing).difference(old.failing)
    return f"now also fails {', '.join(sorted(checks))}" if checks else ""


def _best_known(new: BaselineEntry, old: BaselineEntry | None, pooled: Counts) -> Counts:
    """The most trials that describe the case as it is now. This machine may have less history than the file."""
    known = [new.counts]
    if old and old.fingerprint == new.fingerprint:
        known.append(old.counts)
    # Trials from before a fix would hide the next fall, and so would a fall that no gate saw.
    fitting = [c for c in (pooled, *known) if c.trials and (c is new.counts or not noise.fell(new.sample, c))]
    return max(fitting, key=lambda counts: counts.trials, default=new.counts)


def _after(history: History, run: Run) -> int:
    number = history.find(run.info.id)
    return number + 1 if number else NEWEST


def _listed(reasons: dict[Key, str]) -> str:
    lines = [f"  {'/'.join(key)}: {reason}" for key, reason in list(reasons.items())[:_LISTED]]
    return "\n".join(lines + [f"  and {len(reasons) - _LISTED:,} more"] * (len(reasons) > _LISTED))
