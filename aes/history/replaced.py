"""What a run's changes are shown against: the takes that it replaced, or else those that it replayed.

The baseline may be older than both. `aes record` keeps the recording that it last replaced in `.aes/replaced/`.
"""

import contextlib
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from aes.core.errors import AesError
from aes.core.files import scratch_folder
from aes.core.result import CaseResult, Key, Run, RunInfo, Source
from aes.core.text import digest, dumps
from aes.history.baseline import readable_recording
from aes.history.redaction import ResultRedactor
from aes.history.runs import results_before
from aes.history.snapshot import case_as_recorded
from aes.recording.file import read_recording, recording_path
from aes.recording.take import Recording
from aes.settings import Settings


def _path(settings: Settings, key: Key, new_takes: str | None) -> Path:
    return settings.root / ".aes" / "replaced" / digest(dumps(key)) / f"{new_takes}.json"


def keep_replaced(settings: Settings, key: Key, new: Recording) -> None:
    """Copy the case's recording before `new` takes its place. An error is not raised, as only reports need it."""
    path = _path(settings, key, new.digest())
    with contextlib.suppress(OSError):
        scratch_folder(settings.root)
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir(parents=True)
        shutil.copyfile(recording_path(settings.recordings_path, key), path)


def forget_replaced(settings: Settings) -> None:
    shutil.rmtree(settings.root / ".aes" / "replaced", ignore_errors=True)


def recorded_again(run: Run, settings: Settings) -> set[Key]:
    """Return the cases whose takes this run replaced, as far as the old ones are still kept."""
    saved = (case for case in run if case.spending and case.spending.saved)
    return {case.key for case in saved if _path(settings, case.key, case.takes).exists()}


def replaced_recording(settings: Settings, case: CaseResult) -> Recording | None:
    """Return the recording that the case's takes replaced, if it is still kept."""
    with contextlib.suppress(AesError):
        return read_recording(_path(settings, case.key, case.takes))
    return None


def previous_results(run: Run, replaced: Collection[Key], moved: Collection[Key], settings: Settings) -> Run:
    """Return each case's result before this change, redacted. `replaced` is what `recorded_again` gives.

    A case that the gate finds `moved` gets the latest result with another pass rate, since its own takes may be what
    moved it.
    """
    in_baseline = {case.key: case for case in results_before(None, settings) or ()}

    def latest_first(case: CaseResult) -> Iterator[CaseResult]:
        saved = in_baseline.get(case.key)
        is_unsaved = not (saved and saved.takes == case.takes)
        own = readable_recording(settings, case.key) if is_unsaved and case.key not in replaced else None
        if own and case.takes in (None, own.digest()):
            yield saved if saved and saved.takes == own.digest() else case_as_recorded(case.key, own)
        if (is_unsaved or case.key in replaced) and (old := replaced_recording(settings, case)):
            yield saved if saved and saved.takes == old.digest() else case_as_recorded(case.key, old)
        yield from filter(None, [saved])

    def previous(case: CaseResult) -> CaseResult | None:
        unlike = (old for old in latest_first(case) if case.key in moved and old.counts.rate != case.counts.rate)
        return next(unlike, None) or next(latest_first(case), None)

    return ResultRedactor(settings).run(Run(RunInfo("before", source=Source.REPLAY), filter(None, map(previous, run))))
