"""Finding each case's recent live runs in the history, for `diff.pooling`."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import Counts, Key, Run
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.baseline import Baseline, BaselineEntry
from aes.gate.decision import Decision
from aes.history.database import NEWEST, POOLED_RUNS, History
from aes.recording.file import read_recording, recording_path
from aes.recording.take import asked_models
from aes.settings import Settings

_LOOK_BACK = 200
"""Live runs. It bounds the search for a case that is new, or has long been flagged."""
_ROWS = """SELECT number, live_passes, live_trials, status, flagged, takes, json_extract(result, '$.asked_models')
    FROM runs INDEXED BY runs_pooled CROSS JOIN cases ON run = number AND suite = ? AND cases.id = ?
    WHERE pooled AND number BETWEEN ? AND ? AND started >= ? AND fingerprint = ? AND live_trials
    AND status IN ('passed', 'failed') AND flagged <= ? ORDER BY number DESC LIMIT ? OFFSET ?"""


class Pool:
    """The live runs whose number is below `before`. Every method may raise `StoreError`."""

    def __init__(self, history: History, settings: Settings, before: int = NEWEST) -> None:
        self._history = history
        self._recordings = settings.recordings_path
        statement = "SELECT number, filtered FROM runs WHERE pooled AND number < ? ORDER BY number DESC LIMIT ?"
        self._runs = history.query(statement, before, _LOOK_BACK)

    def baseline(self, file: Baseline | None, fingerprints: Mapping[Key, str] | None) -> Baseline:
        """What `--baseline history` means for these cases, or by default for those that ran last."""
        entries = file.cases if file else {}
        if fingerprints is None:
            fingerprints = {key: entry.fingerprint for key, entry in entries.items()} | self._last_fingerprints()
        samples = {}
        for key, fingerprint in fingerprints.items():
            since = entries[key].since if key in entries else ""
            samples[key] = self.samples(key, fingerprint, since)
        return pooled_baseline(file, fingerprints, samples)

    def samples(self, key: Key, fingerprint: str, since: str = "") -> "list[Sample]":
        """The case's last live runs that count as normal, newest first. `since` is its baseline entry's.

        A run counts only if it asked for the models that the case's recording asks for. The name that was asked
        for decides, and not the one that answered, so a model that changes behind its name is held to its past.
        """
        samples: dict[str | int, Sample] = {}
        recorded = None
        for number, passes, trials, status, _, takes, asked in self._rows(key, fingerprint, since, flagged_too=False):
            if asked:
                recorded = self._recorded_models(key) if recorded is None else recorded
                if recorded and frozenset(json.loads(asked)) not in recorded:
                    continue
            # Takes that were recorded twice, the second time from the first, are one sample.
            samples[takes or number] = Sample(number, Counts(passes, trials), status == Status.PASSED)
            if len(samples) == POOLED_RUNS:
                break
        return list(samples.values())

    def last_flagged(self, key: Key, fingerprint: str, since: str = "") -> Counts | None:
        """The counts of the case's last live run, if it was flagged there."""
        for _, passes, trials, _, flagged, *_ in self._rows(key, fingerprint, since, flagged_too=True):
            return Counts(passes, trials) if flagged else None
        return None

    def _rows(self, key: Key, fingerprint: str, since: str, *, flagged_too: bool) -> Iterator[Any]:
        if not self._runs:
            return
        # The time serves where the accepted run was made on another machine.
        time, _, run_id = since.partition(" ")
        accepted = self._history.find(run_id) if run_id else None
        newest = self._runs[0][0]
        oldest = max(self._runs[-1][0], accepted or 0)
        values = (*key, oldest, newest, time, fingerprint, flagged_too)
        for offset in range(0, _LOOK_BACK, POOLED_RUNS):
            page = self._history.query(_ROWS, *values, POOLED_RUNS, offset)
            yield from page
            if len(page) < POOLED_RUNS:
                return

    def _recorded_models(self, key: Key) -> set[frozenset[str]]:
        """The models that each take asks for, and those of all takes together. Empty where that is not known."""
        recording = None
        with contextlib.suppress(AesError):
            recording = read_recording(recording_path(self._recordings, key))
        if recording is None:
            return set()
        by_take = {frozenset(asked_models(take.exchanges)) for take in recording.takes}
        return {models for models in (*by_take, frozenset().union(*by_take)) if models}

    def _last_fingerprints(self) -> dict[Key, str]:
        """The cases of the last whole live run and of those after it, each as it last ran."""
        found: dict[Key, str] = {}
        for number, filtered in self._runs:
            cases = self._history.query("SELECT suite, id, fingerprint FROM cases WHERE run = ?", number)
            for suite, case_id, fingerprint in cases:
                found.setdefault((suite, case_id), fingerprint)
            if not filtered:
                break
        return found


_ENOUGH_TO_LOWER = 7
"""Fewer trials than this never take the place of better counts."""
_RECENT_RUNS = 7
"""A lasting fall shows in these, however good the runs before them were."""


class Sample(Struct, frozen=True):
    """What one live run showed of one case."""

    run: int
    counts: Counts
    passed: bool


def total(samples: Sequence[Sample]) -> Counts:
    return Counts(sum(each.counts.passes for each in samples), sum(each.counts.trials for each in samples))


def since_first_pass(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Samples, newest first, without the oldest in which no trial passed.

    A new case is often seen to fail, and is mended before any baseline holds it. Nobody excused those failures.
    """
    with_a_pass = [place for place, sample in enumerate(samples) if sample.counts.passes]
    return samples[: with_a_pass[-1] + 1] if with_a_pass else []


def cases_to_flag(run: Run, gate: Decision) -> list[Key]:
    """The cases whose trials must never count as normal: what regressed, and what an outage spoiled."""
    if gate.diff is None:
        return []
    if gate.diff.suite_fall:
        return [case.key for case in run]
    keys = {change.key for change in gate.diff.regressions}
    for case in run:
        if case.reruns and case.reruns.first_trials_are_void:
            keys.add(case.key)
    return sorted(keys)


def pooled_baseline(
    file: Baseline | None, fingerprints: Mapping[Key, str], samples: Mapping[Key, Sequence[Sample]]
) -> Baseline:
    """The file's entries with history's counts. Only the file can excuse a failure or a safety event.

    `fingerprints` and `samples` each have every case that is to be compared. Samples come newest first.
    """
    cases = dict(file.cases) if file else {}
    nights: dict[int, dict[Key, Counts]] = defaultdict(dict)
    from_history = 0
    from_file = 0
    for key, fingerprint in fingerprints.items():
        old = cases.get(key)
        pooled = samples[key] if old else since_first_pass(samples[key])
        counts = total(pooled)
        if old is None and any(sample.passed for sample in pooled):
            cases[key] = BaselineEntry(Status.PASSED, counts, counts, fingerprint=fingerprint)
        elif old and says_more(pooled, old, fingerprint, len(fingerprints)):
            cases[key] = replace(old, counts=counts)
        else:
            from_file += old is not None
            continue
        from_history += 1
        for sample in pooled:
            nights[sample.run][key] = sample.counts
    name = file.name if file and not from_history else "recent live runs"
    notes = [_note(from_history, from_file), file.note if file else ""]
    return Baseline(name, cases, " ".join(filter(None, notes)), noise.wobble(list(nights.values())))


def says_more(samples: Sequence[Sample], old: BaselineEntry, fingerprint: str, cases: int) -> bool:
    """Whether these samples, newest first, are to replace the entry's counts.

    A thin history must not blunt the file's counts, nor may a fall that nobody accepted become the norm.
    """
    pooled = total(samples)
    enough = old.counts.trials if fingerprint == old.fingerprint else 1
    if pooled.rate < old.counts.rate:
        enough = max(enough, _ENOUGH_TO_LOWER)
    has_sunk = any(noise.is_worse(old.counts, counts, cases) for counts in (pooled, total(samples[:_RECENT_RUNS])))
    return pooled.trials >= enough and not has_sunk


def _note(from_history: int, from_file: int) -> str:
    if not from_file:
        return "" if from_history else "There is no history of these cases yet, and no baseline: every failure is new."
    if not from_history:
        return "There is too little history yet, so the baseline file was used."
    cases = from_history + from_file
    return f"The baseline file's counts were used for {from_file:,} of {cases:,} cases, where history falls short."
