"""What a RUN on the command line names."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from aes.data.result import CaseResult, Key, Run, RunInfo, Source
from aes.diff.baseline import Baseline, BaselineEntry, from_run
from aes.diff.summary import Summary
from aes.errors import AesError
from aes.replay.recording import read_recording, recording_path
from aes.replay.take import Recording
from aes.runtime.files import shown
from aes.settings import Settings
from aes.store.baseline import baseline_path, read_baseline, required_baseline
from aes.store.git import Commit
from aes.store.history import NEWEST, RESERVED, History
from aes.store.pool import Pool, pooled_baseline
from aes.store.reports import read_report
from aes.store.schema import StoreError
from aes.store.snapshot import cases_of, latest_cases, standing_case

_TREND_RUNS = 30
_SEARCHED_RUNS = 100


def check_label(label: str | None) -> None:
    if label is not None and (label in RESERVED or not is_run(label) or _is_report(label) or not label.strip()):
        raise AesError(f'"{label}" cannot be a label, as it already names a run. Choose another label.')


def is_run(name: str | None) -> bool:
    """Whether the name is that of one run, and not of standings: the baseline, history or a commit."""
    return name not in (None, "baseline", "history") and not str(name).startswith("git:")


def find_run(
    name: str, settings: Settings, *, finished: bool = False, before: int = NEWEST, half_done: bool = False
) -> Run:
    """`finished` and `before` narrow what `latest` or a label may mean. For `half_done`, see `History.load`."""
    if name.startswith("git:"):
        return _committed(Commit(name, settings))
    if not is_run(name):
        baseline = find_baseline(name, settings)
        assert baseline
        standings = baseline.cases
        if name == "history":
            standings = {key: replace(old, sample=old.counts, takes=None) for key, old in standings.items()}
        recordings = {key: found for key in standings if name == "baseline" and (found := _recording(key, settings))}
        info = RunInfo(name, source=Source.REPLAY, warnings=(baseline.note,) * bool(baseline.note))
        return Run(info, cases_of(standings, recordings))
    if _is_report(name):
        return read_report(Path(name))
    history = History(settings.database_path)
    if (number := history.find(name, finished=finished, before=before)) is not None:
        return history.load(number, half_done=half_done)
    kind = "finished run" if finished else "run"
    if name == "latest":
        raise AesError(f"there is no {kind} in {shown(history.path)} yet. Make one with: aes run")
    raise AesError(f'there is no {kind} "{name}" in {shown(history.path)}. List the runs with: aes history')


def find_baseline(
    name: str | None, settings: Settings, fingerprints: Mapping[Key, str] | None = None, *, before: int = NEWEST
) -> Baseline | None:
    """With no name, the baseline file if there is one.

    `fingerprints` are those of the cases to be compared, so that one which has just changed has no history.
    `before` leaves the run with that number, and later ones, out of `history`, `latest` and labels.
    """
    if name and name.startswith("git:"):
        commit = Commit(name, settings)
        return replace(commit.baseline or from_run(_committed(commit)), name=name)
    if name and is_run(name):
        return from_run(find_run(name, settings, finished=True, before=before))
    if name == "baseline":
        return required_baseline(baseline_path(settings))
    file = read_baseline(baseline_path(settings))
    if name == "history":
        try:
            return pooled_baseline(Pool(History(settings.database_path), before), file, fingerprints)
        except StoreError as error:
            used = "The baseline file was used." if file else "There is no baseline: every failure is new."
            return replace(file or Baseline("recent live runs", {}), note=f"{error} {used}")
    return file


def results_before(name: str | None, settings: Settings, *, current: str | None = None) -> Run | None:
    """The results behind `find_baseline(name)`, for the cases whose transcripts can still be had.

    `current` is the id of the run being compared: once it is stored, it would be `latest` itself.
    """
    with contextlib.suppress(AesError):
        if name and name.startswith("git:"):
            return find_run(name, settings)
        history = History(settings.database_path)
        if name and is_run(name):
            return find_run(name, settings, finished=True, before=(current and history.find(current)) or NEWEST)
        if file := read_baseline(baseline_path(settings)):
            cases = [case for key, old in file.cases.items() if (case := _result_of(key, old, history, settings))]
            return Run(RunInfo("baseline", source=Source.REPLAY), cases) if cases else None
    return None


def trend(settings: Settings) -> list[tuple[RunInfo, Summary]]:
    """Recent finished runs, oldest first. A history that cannot be read has none."""
    history = History(settings.database_path)
    statement = "SELECT info, summary FROM runs WHERE complete AND shard IS NULL ORDER BY number DESC LIMIT ?"
    try:
        found = history.query(statement, _TREND_RUNS)
        return [(history.parse(RunInfo, info), history.parse(Summary, summary)) for info, summary in reversed(found)]
    except StoreError:
        return []


def _is_report(name: str) -> bool:
    return name.lower().endswith(".json")


def _committed(commit: Commit) -> Run:
    cases = latest_cases(commit.baseline.cases if commit.baseline else {}, commit.recordings)
    return Run(RunInfo(commit.name, source=Source.REPLAY, commit=commit.hash), cases)


def _recording(key: Key, settings: Settings) -> Recording | None:
    with contextlib.suppress(AesError):
        return read_recording(recording_path(settings.recordings_path, key))
    return None


def _result_of(key: Key, old: BaselineEntry, history: History, settings: Settings) -> CaseResult | None:
    """A stored result that is as the baseline says, or else the recording that the baseline saw."""
    with contextlib.suppress(StoreError):
        if found := history.query(
            """SELECT run FROM (SELECT number FROM runs ORDER BY number DESC LIMIT ?)
            CROSS JOIN cases ON run = number AND suite = ? AND id = ?
            WHERE behaviour = ? AND takes IS ? AND status = ? AND passes = ? AND fingerprint = ? LIMIT 1""",
            *(_SEARCHED_RUNS, *key, old.behaviour, old.takes, old.status.value, old.sample.passes, old.fingerprint),
        ):
            return history.load_case(found[0][0], key)
    recording = _recording(key, settings)
    return standing_case(key, old, recording) if recording and recording.digest() == old.takes else None
