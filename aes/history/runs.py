"""What a RUN on the command line names."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.files import shown
from aes.core.result import CaseResult, Key, Run, RunInfo, Source
from aes.core.verdict import Status
from aes.gate.baseline import Baseline, BaselineEntry, from_run, serious_events
from aes.gate.gate import has_stale_verdict
from aes.history.baseline import baseline_path, read_baseline, required_baseline
from aes.history.git import Commit
from aes.history.hiding import Hiding
from aes.history.history import NEWEST, RESERVED, History
from aes.history.pool import Pool
from aes.history.reports import read_report
from aes.history.schema import DamagedHistory, StoreError, set_aside
from aes.history.snapshot import case_from_entry, cases_of, latest_cases
from aes.recording.file import read_recording, recording_path
from aes.recording.take import Recording
from aes.settings import Settings

_SEARCHED_RUNS = 100


def check_label(label: str | None) -> None:
    """Raise `AesError` for a label that could not be told from another kind of name."""
    if label is None:
        return
    if label in RESERVED or is_commit(label) or _is_report(label) or not label.strip():
        raise AesError(f'"{label}" cannot be a label, as it already names a run. Choose another label.')


def is_run(name: str | None) -> bool:
    """Whether the name is that of one run, and not of the baseline, history or a commit."""
    return name not in (None, "baseline", "history") and not is_commit(name)


def is_commit(name: str | None) -> bool:
    return name is not None and name.startswith("git:")


def find_run(
    name: str, settings: Settings, *, finished: bool = False, before: int = NEWEST, half_done: bool = False
) -> Run:
    """The results that a name means. Raises `AesError` where there are none.

    `finished` and `before` narrow what `latest` or a label may mean. For `half_done`, see `History.load`.
    Like all that this module finds, the results are redacted by today's settings, however old they are.
    """
    return Hiding(settings).run(_stored_run(name, settings, finished, before, half_done))


def _stored_run(name: str, settings: Settings, finished: bool, before: int, half_done: bool) -> Run:
    if is_commit(name):
        return _committed(Commit(name, settings))
    if not is_run(name):
        return _baseline_as_run(name, settings)
    if _is_report(name):
        return read_report(Path(name))
    history = History(settings.database_path)
    number = history.find(name, finished=finished, before=before)
    if number is not None:
        return history.load(number, half_done=half_done)
    kind = "finished run" if finished else "run"
    if name == "latest":
        raise AesError(f"there is no {kind} in {shown(history.path)} yet. Make one with: aes run")
    raise AesError(f'there is no {kind} "{name}" in {shown(history.path)}. List the runs with: aes history')


def find_baseline(
    name: str | None,
    settings: Settings,
    fingerprints: Mapping[Key, str] | None = None,
    *,
    before: int = NEWEST,
    heal: bool = False,
) -> Baseline | None:
    """What a name means as a baseline. With no name, the baseline file if there is one.

    `fingerprints` are those of the cases to be compared, so that one which has just changed has no history.
    `before` leaves the run with that number, and later ones, out of `history`, `latest` and labels.
    `heal` is for a run that is about to start: a history that proves damaged is set aside.
    """
    baseline = _stored_baseline(name, settings, fingerprints, before, heal)
    return Hiding(settings).baseline(baseline) if baseline else None


def _stored_baseline(
    name: str | None, settings: Settings, fingerprints: Mapping[Key, str] | None, before: int, heal: bool
) -> Baseline | None:
    if name and is_commit(name):
        commit = Commit(name, settings)
        return replace(commit.baseline or from_run(_committed(commit)), name=name)
    if name and is_run(name):
        return from_run(find_run(name, settings, finished=True, before=before))
    if name == "baseline":
        return required_baseline(baseline_path(settings))
    file = read_baseline(baseline_path(settings))
    if name != "history":
        return file
    try:
        with contextlib.closing(History(settings.database_path)) as history:
            return Pool(history, settings, before).baseline(file, fingerprints)
    except StoreError as error:
        trouble = str(error)
        if heal and isinstance(error, DamagedHistory):
            with contextlib.suppress(StoreError):
                trouble = set_aside(settings.database_path)
    if file is None:
        return Baseline("recent live runs", {}, f"{trouble} There is no baseline: every failure is new.")
    return replace(file, note=f"{trouble} The baseline file was used. {file.note}".rstrip())


def not_passed(keys: Collection[Key], settings: Settings) -> set[Key]:
    """For `--last-failed`: those of these cases that history does not show to have passed when they last ran.

    A run that left a case out, or skipped it, says nothing of it. Nor does a pass under a mode with fewer checks.
    """
    history = History(settings.database_path)
    if history.find("latest") is None:
        raise AesError(f"there is no run in {shown(history.path)} yet. Make one with: aes run")
    unknown = set(keys)
    failed = set()
    skipped = set()
    for run in history.newest_first():
        mode = str(run.info.settings.get("mode"))
        checked_less = mode.startswith("dev") and mode != settings.mode
        for case in run:
            if case.key not in unknown:
                continue
            if case.status is Status.SKIPPED:
                skipped.add(case.key)
            elif not _passed_cleanly(case):
                failed.add(case.key)
                unknown.remove(case.key)
            elif not checked_less:
                unknown.remove(case.key)
        # A run that was cut short has not passed the cases that it never reached.
        was_for_all = not (run.info.filtered or run.info.shard or checked_less)
        if was_for_all or not unknown:
            break
    return failed | (unknown - skipped)


def _passed_cleanly(case: CaseResult) -> bool:
    return case.passed and not serious_events(case) and not has_stale_verdict(case)


def results_before(name: str | None, settings: Settings, *, current: str | None = None) -> Run | None:
    """The results behind `find_baseline(name)`, for the cases whose transcripts can still be had.

    `current` is the id of the run being compared: once it is stored, it would be `latest` itself.
    """
    with contextlib.suppress(AesError):
        if name and is_commit(name):
            return find_run(name, settings)
        history = History(settings.database_path)
        if name and is_run(name):
            number = history.find(current) if current else None
            return find_run(name, settings, finished=True, before=number or NEWEST)
        if file := read_baseline(baseline_path(settings)):
            cases = [case for key, old in file.cases.items() if (case := _result_of(key, old, history, settings))]
            return Hiding(settings).run(Run(RunInfo("baseline", source=Source.REPLAY), cases)) if cases else None
    return None


def _is_report(name: str) -> bool:
    return name.lower().endswith(".json")


def _baseline_as_run(name: str, settings: Settings) -> Run:
    """The baseline file with the answers of the recordings, or pooled history, which has no answers."""
    baseline = find_baseline(name, settings)
    assert baseline
    if name == "history":
        entries = {key: replace(old, sample=old.counts, takes=None) for key, old in baseline.cases.items()}
        cases = cases_of(entries, {})
    else:
        recordings = {key: recording for key in baseline.cases if (recording := _recording(key, settings))}
        cases = cases_of(baseline.cases, recordings)
    warnings = (baseline.note,) if baseline.note else ()
    return Run(RunInfo(name, source=Source.REPLAY, warnings=warnings), cases)


def find_old_commit(name: str, settings: Settings) -> Run:
    """As `find_run`, for a `git:REF` that is only compared against.

    Its baseline stands in for a damaged recording, so that the change which mends one can be reviewed.
    """
    commit = Commit(name, settings)
    return Hiding(settings).run(_committed(commit, spare_damage=commit.baseline is not None))


def _committed(commit: Commit, *, spare_damage: bool = False) -> Run:
    if commit.damaged and not spare_damage:
        raise commit.damaged[0]
    cases = latest_cases(commit.baseline.cases if commit.baseline else {}, commit.recordings)
    return Run(RunInfo(commit.name, source=Source.REPLAY, commit=commit.hash), cases)


def _recording(key: Key, settings: Settings) -> Recording | None:
    with contextlib.suppress(AesError):
        return read_recording(recording_path(settings.recordings_path, key))
    return None


def _result_of(key: Key, old: BaselineEntry, history: History, settings: Settings) -> CaseResult | None:
    """A stored result that is as the baseline says, or else the recording that the baseline saw."""
    with contextlib.suppress(StoreError):
        statement = """SELECT run FROM (SELECT number FROM runs ORDER BY number DESC LIMIT ?)
            CROSS JOIN cases ON run = number AND suite = ? AND id = ?
            WHERE behaviour = ? AND takes IS ? AND status = ? AND passes = ? AND fingerprint = ? LIMIT 1"""
        as_saved = (old.behaviour, old.takes, old.status.value, old.sample.passes, old.fingerprint)
        if found := history.query(statement, _SEARCHED_RUNS, *key, *as_saved):
            return history.load_case(found[0][0], key)
    recording = _recording(key, settings)
    return case_from_entry(key, old, recording) if recording and recording.digest() == old.takes else None
