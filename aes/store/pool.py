"""Pass counts pooled over each case's recent live runs."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from aes.data.result import Counts, Key, Run
from aes.data.verdict import Status
from aes.diff import noise
from aes.diff.baseline import Baseline, BaselineEntry
from aes.diff.gate import Gate
from aes.store.history import NEWEST, POOLED_RUNS, History

_LOOK_BACK = 200
"""Live runs. It bounds the search for a case that is new, or has long been flagged."""
_SAMPLES = """SELECT live_passes, live_trials, status, flagged, takes FROM runs INDEXED BY runs_pooled
    CROSS JOIN cases ON run = number AND suite = ? AND cases.id = ?
    WHERE pooled AND number BETWEEN ? AND ? AND started >= ? AND fingerprint = ? AND live_trials
    AND status IN ('passed', 'failed') AND flagged <= ? ORDER BY number DESC LIMIT ?"""


def flagged(run: Run, gate: Gate) -> list[Key]:
    """The cases whose trials must never count as normal: regressions, or all where the whole suite fell."""
    if gate.diff and gate.diff.suite_fall:
        return [case.key for case in run]
    return [change.key for change in gate.diff.regressions] if gate.diff else []


class Pooled(Struct, frozen=True):
    counts: Counts
    ever_passed: bool


class Pool:
    """The live runs whose number is below `before`."""

    def __init__(self, history: History, before: int = NEWEST) -> None:
        self._history = history
        statement = "SELECT number, filtered FROM runs WHERE pooled AND number < ? ORDER BY number DESC LIMIT ?"
        self._runs = history.query(statement, before, _LOOK_BACK)

    def fingerprints(self) -> dict[Key, str]:
        """The cases of the last whole live run and of those after it, each as it last ran."""
        found: dict[Key, str] = {}
        for number, filtered in self._runs:
            for suite, case_id, fingerprint in self._history.query(
                "SELECT suite, id, fingerprint FROM cases WHERE run = ?", number
            ):
                found.setdefault((suite, case_id), fingerprint)
            if not filtered:
                break
        return found

    def of(self, key: Key, fingerprint: str, start: str = "") -> Pooled:
        """`start` is a baseline line's `since`."""
        samples = self._samples(key, fingerprint, start, False, POOLED_RUNS)
        distinct = {takes or at: Counts(passes, trials) for at, (passes, trials, *_, takes) in enumerate(samples)}
        return Pooled(sum(distinct.values(), Counts()), any(sample[2] == Status.PASSED for sample in samples))

    def last_flagged(self, key: Key, fingerprint: str, start: str = "") -> Counts | None:
        """The counts of the case's last live run, if it was flagged there."""
        samples = self._samples(key, fingerprint, start, True, 1)
        return Counts(*samples[0][:2]) if samples and samples[0][3] else None

    def _samples(
        self, key: Key, fingerprint: str, start: str, flagged_too: bool, most: int
    ) -> list[tuple[int, int, str, bool, str | None]]:
        if not self._runs:
            return []
        # The time serves where the accepted run was made on another machine.
        time, _, run_id = start.partition(" ")
        first = max(self._runs[-1][0], (run_id and self._history.find(run_id)) or 0)
        return self._history.query(_SAMPLES, *key, first, self._runs[0][0], time, fingerprint, flagged_too, most)


def pooled_baseline(pool: Pool, file: Baseline | None, fingerprints: Mapping[Key, str] | None) -> Baseline:
    """The file's standings with history's counts. Only the file can excuse a failure or a safety event."""
    cases = dict(file.cases) if file else {}
    if fingerprints is None:
        fingerprints = {key: standing.fingerprint for key, standing in cases.items()} | pool.fingerprints()
    from_history = from_file = 0
    for key, fingerprint in fingerprints.items():
        old = cases.get(key)
        pooled = pool.of(key, fingerprint, old.since if old else "")
        if old is None and pooled.ever_passed:
            cases[key] = BaselineEntry(Status.PASSED, pooled.counts, pooled.counts, fingerprint=fingerprint)
        elif old and _says_more(pooled.counts, old, fingerprint, len(fingerprints)):
            cases[key] = replace(old, counts=pooled.counts)
        else:
            from_file += old is not None
            continue
        from_history += 1
    return Baseline(
        "recent live runs" if from_history or not file else file.name, cases, _note(from_history, from_file)
    )


def _says_more(pooled: Counts, old: BaselineEntry, fingerprint: str, cases: int) -> bool:
    """A thin history must not blunt the file's counts, nor may a fall that nobody accepted become the norm."""
    enough = old.counts.trials if fingerprint == old.fingerprint else 1
    thin = pooled.trials < enough or (pooled.trials < POOLED_RUNS and pooled.rate < old.counts.rate)
    return not thin and not noise.moved(old.counts, pooled, cases)


def _note(from_history: int, from_file: int) -> str:
    if not from_file:
        return "" if from_history else "There is no history of these cases yet, and no baseline: every failure is new."
    if not from_history:
        return "There is too little history yet, so the baseline file was used."
    total = from_history + from_file
    return f"The baseline file's counts were used for {from_file:,} of {total:,} cases, where history falls short."
