"""What recordings add to a comparison of two runs: which cases were renamed, and what was changed in the agent."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import Key, Run
from aes.core.text import map_strings
from aes.gate.baseline import Baseline
from aes.gate.causes import Cause, causes
from aes.history.git import Commit
from aes.history.hiding import Hiding
from aes.history.runs import is_commit
from aes.recording.file import read_recording, recording_path
from aes.recording.ignore import Ignore
from aes.recording.match import shape
from aes.recording.take import Recording
from aes.settings import Settings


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
        hiding = Hiding(self._settings)
        return causes(old, new, lambda request: map_strings(shape(request, ignore)["body"], hiding.text))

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
