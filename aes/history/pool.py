"""Finding each case's recent live runs in the history, for `diff.pooling`."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from aes.core.errors import AesError
from aes.core.result import Counts, Key
from aes.core.verdict import Status
from aes.gate.baseline import Baseline
from aes.gate.pooling import POOLED_RUNS, Sample, pooled_baseline
from aes.history.history import NEWEST, History
from aes.recording.file import read_recording, recording_path
from aes.recording.models import asked_models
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

    def samples(self, key: Key, fingerprint: str, since: str = "") -> list[Sample]:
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
