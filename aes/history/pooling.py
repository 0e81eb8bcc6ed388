"""The baseline that `--baseline history` means: each case's counts, pooled over its recent live runs."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.core.result import Counts, Key, Run
from aes.core.verdict import Status
from aes.gate import noise
from aes.gate.baseline import Baseline, BaselineEntry
from aes.gate.decision import Diff
from aes.history.baseline import readable_recording
from aes.history.database import NUMBER_OF_RUN, POOLED_RUNS, History
from aes.recording.take import asked_models
from aes.settings import Settings

_LOOK_BACK = 200
"""Live runs. It bounds the search for a case that is new, or has long been flagged."""
_ENOUGH_TO_LOWER = 7
"""Fewer trials than this never take the place of better counts."""
_RECENT_RUNS = 7
"""A lasting fall shows in these, however good the runs before them were."""
_ROWS = """SELECT number, live_passes, live_trials, status, flagged, takes, json_extract(result, '$.asked_models')
    FROM runs INDEXED BY runs_pooled CROSS JOIN cases ON run = number AND suite = ? AND cases.id = ?
    WHERE pooled AND number BETWEEN ? AND ? AND started >= ? AND fingerprint = ? AND live_trials
    AND status IN ('passed', 'failed') AND flagged <= ? ORDER BY number DESC LIMIT ? OFFSET ?"""


Fingerprints = Mapping[Key, str]
"""The fingerprint of each case that is to be compared. Only runs of the same fingerprint are pooled."""


class Sample(Struct, frozen=True):
    """What one live run showed of one case."""

    run: int
    counts: Counts
    passed: bool


class LiveRuns:
    """The latest live runs before the run with the id `before`. Every method may raise `StoreError`."""

    def __init__(self, history: History, settings: Settings, before: str = "", *, inclusive: bool = False) -> None:
        self._history = history
        self._settings = settings
        self._runs = history.query(
            f"SELECT number, filtered FROM runs WHERE pooled AND number < {NUMBER_OF_RUN} + ? ORDER BY 1 DESC LIMIT ?",
            *(before, inclusive, _LOOK_BACK),
        )

    def baseline(self, file: Baseline | None, fingerprints: Fingerprints | None) -> Baseline:
        """Return the pooled baseline for these cases, or by default for those that ran last."""
        entries = file.cases if file else {}
        if fingerprints is None:
            fingerprints = {key: entry.fingerprint for key, entry in entries.items()} | self._last_fingerprints()
        samples = {key: self.samples(key, fingerprint, entries.get(key)) for key, fingerprint in fingerprints.items()}
        return pooled_baseline(file, fingerprints, samples)

    def samples(self, key: Key, fingerprint: str, entry: BaselineEntry | None) -> list[Sample]:
        """Return the case's last live runs that count as normal, newest first, back to its entry's `since`.

        A run counts only if it asked for the models that the case's recording asks for. The name that was asked
        for decides, and not the one that answered, so a model that changes behind its name is held to its past.
        """
        samples: dict[str | int, Sample] = {}
        recorded = functools.cache(lambda: self._recorded_models(key))
        for number, passes, trials, status, _, takes, asked in self._rows(key, fingerprint, entry, flagged_too=False):
            if not asked or not recorded() or frozenset(json.loads(asked)) in recorded():
                # Takes that were recorded twice, the second time from the first, are one sample.
                samples[takes or number] = Sample(number, Counts(passes, trials), status == Status.PASSED)
            if len(samples) == POOLED_RUNS:
                break
        return list(samples.values())

    def last_was_flagged_below(self, key: Key, entry: BaselineEntry) -> bool:
        """Whether the case's last live run was flagged, with a lower pass rate than the entry's."""
        for _, passes, trials, _, flagged, *_ in self._rows(key, entry.fingerprint, entry, flagged_too=True):
            return bool(flagged) and Counts(passes, trials).rate < entry.counts.rate
        return False

    def _rows(self, key: Key, fingerprint: str, entry: BaselineEntry | None, *, flagged_too: bool) -> Iterator[Any]:
        if not self._runs:
            return
        # The time serves where the accepted run was made on another machine.
        time, _, run_id = (entry.since if entry else "").partition(" ")
        accepted = self._history.find(run_id) if run_id else None
        oldest, newest = max(self._runs[-1][0], accepted or 0), self._runs[0][0]
        for offset in range(0, _LOOK_BACK, POOLED_RUNS):
            page = self._history.query(_ROWS, *key, oldest, newest, time, fingerprint, flagged_too, POOLED_RUNS, offset)
            yield from page
            if len(page) < POOLED_RUNS:
                return

    def _recorded_models(self, key: Key) -> set[frozenset[str]]:
        """Return the models that each take asks for, and those of all takes together. Empty where that is unknown."""
        recording = readable_recording(self._settings, key)
        by_take = {frozenset(asked_models(take.exchanges)) for take in (recording.takes if recording else ())}
        return {models for models in (*by_take, frozenset().union(*by_take)) if models}

    def _last_fingerprints(self) -> dict[Key, str]:
        """Return the cases of the last whole live run and of those after it, each as it last ran."""
        found: dict[Key, str] = {}
        for number, filtered in self._runs:
            cases = self._history.query("SELECT suite, id, fingerprint FROM cases WHERE run = ?", number)
            for suite, case_id, fingerprint in cases:
                found.setdefault((suite, case_id), fingerprint)
            if not filtered:
                break
        return found


def pooled_baseline(
    file: Baseline | None, fingerprints: Fingerprints, samples: Mapping[Key, Sequence[Sample]]
) -> Baseline:
    """Return the file's entries with the history's counts. Only the file can excuse a failure or a safety event.

    `samples` has every case of `fingerprints`, with its samples newest first.
    """
    file = file or Baseline("recent live runs", {})
    pooled: dict[Key, BaselineEntry] = {}
    nights: dict[int, dict[Key, Counts]] = defaultdict(dict)
    for key, fingerprint in fingerprints.items():
        old = file.cases.get(key)
        used = samples[key] if old else since_first_pass(samples[key])
        counts = total(used)
        if old is None and any(sample.passed for sample in used):
            pooled[key] = BaselineEntry(Status.PASSED, counts, counts, fingerprint=fingerprint)
        elif old and should_replace(used, old, fingerprint, len(fingerprints)):
            pooled[key] = replace(old, counts=counts)
        else:
            continue
        for sample in used:
            nights[sample.run][key] = sample.counts
    from_file = sum(key in file.cases and key not in pooled for key in fingerprints)
    note = f"{_note(len(pooled), from_file)} {file.note}".strip()
    name = "recent live runs" if pooled else file.name
    return Baseline(name, {**file.cases, **pooled}, note, noise.wobble(list(nights.values())))


def total(samples: Sequence[Sample]) -> Counts:
    return Counts(sum(each.counts.passes for each in samples), sum(each.counts.trials for each in samples))


def since_first_pass(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Return the samples, newest first, without the oldest ones in which no trial passed.

    A new case is often seen to fail, and is mended before any baseline holds it. Nobody excused those failures.
    """
    with_a_pass = [place for place, sample in enumerate(samples) if sample.counts.passes]
    return samples[: with_a_pass[-1] + 1] if with_a_pass else []


def should_replace(samples: Sequence[Sample], old: BaselineEntry, fingerprint: str, cases: int) -> bool:
    """Whether these samples, newest first, are to replace the entry's counts.

    A short history must not weaken the file's counts, nor may a fall that nobody accepted become the norm.
    """
    pooled = total(samples)
    enough = old.counts.trials if fingerprint == old.fingerprint else 1
    if pooled.rate < old.counts.rate:
        enough = max(enough, _ENOUGH_TO_LOWER)
    has_fallen = any(noise.is_worse(old.counts, counts, cases) for counts in (pooled, total(samples[:_RECENT_RUNS])))
    return pooled.trials >= enough and not has_fallen


def _note(from_history: int, from_file: int) -> str:
    if not from_file:
        return "" if from_history else "There is no history of these cases yet, and no baseline: every failure is new."
    if not from_history:
        return "There is too little history yet, so the baseline file was used."
    cases = from_history + from_file
    return f"The baseline file's counts were used for {from_file:,} of {cases:,} cases, where history falls short."


def cases_to_flag(run: Run, diff: Diff) -> list[Key]:
    """Return the cases whose trials must never be pooled as normal: what regressed, and what an outage spoiled."""
    if not diff.against:
        return []
    if diff.suite_fall:
        return [case.key for case in run]
    spoiled = {case.key for case in run if case.reruns and case.reruns.first_trials_are_void}
    return sorted(spoiled.union(diff.regressions))
