"""What a RUN on the command line names: a run in the history, a JSON report, a commit or the baseline.

Results and baselines are returned redacted by today's settings, however old they are. A name that means nothing
raises `AesError`. `--last-failed` and `--resume` look up their earlier runs here too.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from msgspec import convert
from msgspec.structs import replace

from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.files import first_bytes, read_text, shown
from aes.core.git import GIT_FAILED, blob_texts, run_git
from aes.core.imports import module_files
from aes.core.result import CaseResult, Key, Run, RunInfo, Source
from aes.core.text import digest, dumps
from aes.core.verdict import Status
from aes.gate.baseline import Baseline, BaselineEntry, breaches, from_run
from aes.gate.decision import has_stale_verdict
from aes.history.baseline import baseline_path, parse_baseline, read_baseline, readable_recording
from aes.history.database import RESERVED, DamagedHistory, History, NewNames, StoreError, set_aside
from aes.history.pooling import Fingerprints, LiveRuns
from aes.history.redaction import ResultRedactor
from aes.history.snapshot import case_from_entry, cases_of, latest_cases
from aes.recording.conflicts import Versions, has_markers
from aes.recording.file import DamagedRecording, parse_recording
from aes.recording.take import Recording
from aes.settings import Settings

T = TypeVar("T")

SCHEMA = 1
"""The version of the JSON report: the one that is written, and the newest that can be read."""
_START_OF_A_REPORT = re.compile(
    rb'\{\s*"schema":\s*\d+,\s*(?!\s|"cases")|## \S* ?aes\b|<\?xml.*\s*<testsuites name="aes"'
    rb"|\xef\xbb\xbfrun,suite,id,case_status,"
    rb"|<!doctype html>[\s\S]*content=.default-src 'none'; style-src 'unsafe-inline'; script-src"
)


def find_run(
    name: str, settings: Settings, *, finished: bool = False, before: str = "", half_done: bool = False
) -> Run:
    """Return the results that a name means. For the options, see `History.find` and `History.load`."""
    history = History(settings.database_path)
    if commit := commit_named(name, settings):
        run = commit.run()
    elif not is_run(name):
        run = _baseline_as_run(name, settings)
    elif _is_report(name):
        run = _read_report(Path(name))
    elif (number := history.find(name, finished=finished, before=before)) is not None:
        run = history.load(number, half_done=half_done)
    else:
        kind = "finished run" if finished else "run"
        if name == "latest":
            raise AesError(f"there is no {kind} in {shown(history.path)} yet. Make one with: aes run")
        raise AesError(f'there is no {kind} "{name}" in {shown(history.path)}. List the runs with: aes history')
    return ResultRedactor(settings).run(run)


def find_baseline(
    name: str | None,
    settings: Settings,
    fingerprints: Fingerprints | None = None,
    *,
    before: str = "",
    heal: bool = False,
) -> Baseline | None:
    """Return what a name means as a baseline. With no name, that is the baseline file if there is one.

    `fingerprints` are those of the cases to be compared, so that one which has just changed has no history.
    `before` leaves the run with that id, and later ones, out of `history`, `latest` and labels.
    `heal` is for a run that is about to start: a history that proves damaged is set aside.
    """
    if not name or name in ("baseline", "history"):
        baseline = read_baseline(baseline_path(settings))
    elif commit := commit_named(name, settings):
        baseline = replace(commit.baseline or from_run(commit.run()), name=name)
    else:
        baseline = from_run(find_run(name, settings, finished=True, before=before))
    if name == "baseline" and baseline is None:
        raise AesError(f"there is no {shown(baseline_path(settings))}. Make one with: aes baseline save")
    if name == "history":
        baseline = _pooled(baseline, settings, fingerprints, before, heal)
    return ResultRedactor(settings).baseline(baseline) if baseline else None


def _pooled(
    file: Baseline | None, settings: Settings, fingerprints: Fingerprints | None, before: str, heal: bool
) -> Baseline:
    """Return the pooled baseline, or the file with a note where the history cannot be read."""
    try:
        with contextlib.closing(History(settings.database_path)) as history:
            return LiveRuns(history, settings, before).baseline(file, fingerprints)
    except StoreError as error:
        problem = str(error)
        if heal and isinstance(error, DamagedHistory):
            with contextlib.suppress(StoreError):
                problem = set_aside(settings.database_path)
    if file is None:
        return Baseline("recent live runs", {}, f"{problem} There is no baseline: every failure is new.")
    return replace(file, note=f"{problem} The baseline file was used. {file.note}".rstrip())


def _baseline_as_run(name: str, settings: Settings) -> Run:
    """Return the baseline file with the answers of the recordings, or pooled history, which has no answers."""
    baseline = find_baseline(name, settings)
    assert baseline
    if name == "history":
        cases = cases_of({key: replace(old, sample=old.counts, takes=None) for key, old in baseline.cases.items()}, {})
    else:
        recordings = {key: found for key in baseline.cases if (found := readable_recording(settings, key))}
        cases = cases_of(baseline.cases, recordings)
    return Run(RunInfo(name, source=Source.REPLAY, warnings=(baseline.note,) if baseline.note else ()), cases)


def results_before(name: str | None, settings: Settings, *, current: str = "") -> Run | None:
    """Return the results behind `find_baseline(name)`, for the cases whose transcripts can still be had.

    `current` is the id of the run being compared: once it is stored, it would be `latest` itself.
    """
    with contextlib.suppress(AesError):
        if name and name not in ("baseline", "history"):
            return find_run(name, settings, finished=True, before=current)
        if file := read_baseline(baseline_path(settings)):
            history = History(settings.database_path)
            cases = [case for key, old in file.cases.items() if (case := _result_of(key, old, history, settings))]
            run = Run(RunInfo("baseline", source=Source.REPLAY), cases)
            return ResultRedactor(settings).run(run) if cases else None
    return None


def _result_of(key: Key, old: BaselineEntry, history: History, settings: Settings) -> CaseResult | None:
    """Return a stored result that is as the entry says, or else one made from the recording that the entry saw."""
    with contextlib.suppress(StoreError):
        if stored := history.result_like(key, old):
            return stored
    recording = readable_recording(settings, key)
    return case_from_entry(key, old, recording) if recording and recording.digest() == old.takes else None


def check_label(label: str | None) -> None:
    """Raise `AesError` for a label that could not be told from another kind of name."""
    if label is not None and (label in RESERVED or is_commit(label) or _is_report(label) or not label.strip()):
        raise AesError(f'"{label}" cannot be a label, as it already names a run. Choose another label.')


def is_run(name: str | None) -> bool:
    """Whether the name is that of one run, and not of the baseline, history or a commit."""
    return name not in (None, "baseline", "history") and not is_commit(name)


def is_commit(name: str | None) -> bool:
    return name is not None and name.startswith("git:")


def _is_report(name: str) -> bool:
    return name.lower().endswith(".json")


# Cases that were renamed since a commit

RecordingOf = Callable[[Key], Recording | None]


def following_renames(baseline: Baseline, keys: Iterable[Key], settings: Settings) -> Baseline:
    """Return a commit's baseline for a run of these cases, some of which may have been renamed since."""
    return with_new_names(baseline, find_renames(baseline, keys, recordings_behind(None, settings)))


def recordings_behind(name: str | None, settings: Settings) -> RecordingOf:
    """Return the look-up of a run's recordings: a commit's own, or else those on disk."""
    commit = commit_named(name, settings)
    return lambda key: commit.recordings.get(key) if commit else readable_recording(settings, key)


def find_renames(baseline: Baseline, keys: Iterable[Key], recording_of: RecordingOf) -> NewNames:
    """Return, for each case of the baseline that the run lacks, the one new case whose recording once had its name."""
    now = set(keys)
    gone = baseline.cases.keys() - now
    successors = defaultdict(list)
    for key in now.difference(baseline.cases) if gone else ():
        recording = recording_of(key)
        for name in gone.intersection(recording.formerly if recording else ()):
            successors[name].append(key)
    return {name: found[0] for name, found in successors.items() if len(found) == 1}


def with_new_names(baseline: Baseline, new_names: NewNames) -> Baseline:
    return replace(baseline, cases={new_names.get(key, key): entry for key, entry in baseline.cases.items()})


# JSON reports, and the shards of a run


def _read_report(path: Path) -> Run:
    """Return the run in a JSON report. Raises `AesError` for any other file."""
    try:
        data = json.loads(read_text(path))
        if data["schema"] > SCHEMA:
            raise AesError(
                f"{shown(path)} has report schema {data['schema']}, and this aes reads up to {SCHEMA}. Upgrade aes."
            )
        cases = []
        for case in data["cases"]:
            trials = [trial | {"detail": dumps(trial.pop("transcript", {}))} for trial in case["trials"]]
            cases.append(convert(case | {"trials": trials}, CaseResult))
        return Run(convert(data["run"], RunInfo), cases)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = "is cut short or is not JSON" if isinstance(error, json.JSONDecodeError) else "is not a report of aes"
        raise AesError(f"{shown(path)} {cause}. Write one with: aes run --output report.json") from None


def merge_reports(paths: Sequence[Path], label: str | None) -> Run:
    """Return the run that these shards are parts of. Merging them again gives the same id.

    Raises `AesError` unless they are all the shards of one run, each given once.
    """
    shards = _each_shard_once(paths)
    infos = [run.info for run in shards]
    for what, values in (
        ("commits", {info.commit for info in infos}),
        ("commands", {info.source.value for info in infos}),
        ("modes", {info.settings.get("mode") for info in infos}),
        ("agents", {info.settings.get("agent") for info in infos}),
    ):
        if len(values) > 1:
            found = ", ".join(sorted(map(str, values)))
            raise AesError(f"the shards come from different {what}: {found}. Merge the shards of one run.")
    if len({info.edits for info in infos}) > 1:
        raise AesError(
            "the shards ran with different uncommitted edits, so some did not judge today's files. Run them all again."
        )
    cases = sorted((case for run in shards for case in run), key=lambda case: case.position)
    first = min(infos, key=lambda info: info.started)
    info = replace(
        first,
        id=f"{first.id.rpartition('-')[0]}-m{digest(''.join(info.id for info in infos), 4)}",
        label=label or first.label,
        seconds=max(info.seconds for info in infos),
        complete=all(info.complete for info in infos),
        shard=None,
        selection="",
        ended=max(info.ended for info in infos),
        warnings=tuple(dict.fromkeys(warning for info in infos for warning in info.warnings)),
    )
    if mismatch := _mismatch(infos, cases, whole=info.complete and not info.filtered):
        raise AesError(
            f"the shards {mismatch}, so they did not load the same cases. Run each with the same files and filters."
        )
    return Run(info, cases)


def _mismatch(infos: Sequence[RunInfo], cases: Sequence[CaseResult], *, whole: bool) -> str:
    """Return how the cases of several shards, in order of position, fail to make one list. Empty if they make one."""
    if len({info.selection for info in infos}) > 1:
        return "chose from different lists"
    keys = Counter(case.key for case in cases)
    positions = Counter(case.position for case in cases)
    for case in cases:
        if keys[case.key] > 1 or positions[case.position] > 1:
            return f"overlap at {'/'.join(case.key)}"
    for position, case in enumerate(cases):
        if whole and case.position != position:
            return f"leave out a case before {'/'.join(case.key)}"
    return ""


def _each_shard_once(paths: Sequence[Path]) -> list[Run]:
    found: dict[tuple[int, int], tuple[Path, Run]] = {}
    for path in paths:
        run = _read_report(path)
        if not (shard := run.info.shard):
            raise AesError(f"{shown(path)} is not the report of a shard. Make those with: aes run --shard I/N")
        if shard in found:
            both = f"{shown(found[shard][0])} and {shown(path)}"
            raise AesError(f"shard {shard[0]}/{shard[1]} is given twice, in {both}. Leave one out.")
        found[shard] = path, run
    total, *others = sorted({total for _, total in found})
    if others:
        raise AesError(f"some reports are of {total} shards and some of {others[0]}. Merge the shards of one run.")
    if missing := [f"{index}/{total}" for index in range(1, total + 1) if (index, total) not in found]:
        raise AesError(f"there is no report of shard {', '.join(missing)}. Run what is missing, and merge again.")
    return [found[shard][1] for shard in sorted(found)]


# Commits


class Commit:
    """The recordings folder at the commit that `git:REF` names. Whatever git refuses is raised as an `AesError`."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name = name
        self._settings = settings
        ref = f"{name.removeprefix('git:')}^{{commit}}"
        self.hash = self._git(run_git, "rev-parse", "--verify", "--quiet", "--end-of-options", ref).decode().strip()
        self._blobs = dict(self._list_blobs())
        self._damage: list[DamagedRecording] = []

    def run(self, *, lenient: bool = False) -> Run:
        """Return the results that the commit's baseline and recordings describe, not yet redacted.

        Raises `DamagedRecording`. With `lenient`, for a commit that is only compared against, its baseline stands in
        for a damaged recording, so that the change which mends one can be reviewed.
        """
        cases = latest_cases(self.baseline.cases if self.baseline else {}, self.recordings)
        if self._damage and not (lenient and self.baseline):
            raise self._damage[0]
        return Run(RunInfo(self._name, source=Source.REPLAY, commit=self.hash), cases)

    @functools.cached_property
    def baseline(self) -> Baseline | None:
        path = Path(baseline_path(self._settings).name)
        return parse_baseline(self._read([path])[0], self._shown(path)) if path in self._blobs else None

    @functools.cached_property
    def recordings(self) -> dict[Key, Recording]:
        """The commit's recordings, without those that are damaged."""
        paths = [path for path in self._blobs if len(path.parts) > 1]
        found = {}
        for path, text in zip(paths, self._read(paths), strict=True):
            try:
                recording = parse_recording(text, Path(self._shown(path)), self._settings.recordings_path / path)
                head = json.loads(text)
                found[head.get("suite", path.parent.as_posix()), head.get("id", path.stem)] = recording
            except DamagedRecording as error:
                self._damage.append(error)
        return found

    def _list_blobs(self) -> Iterator[tuple[Path, bytes]]:
        """Yield each JSON file's path within the folder, and git's id for it."""
        folder = f"{self._settings.recordings_path.resolve()}/"
        top = self._git(run_git, "rev-parse", "--show-toplevel").decode().removesuffix("\n")
        for entry in self._git(run_git, "ls-tree", "-rz", "--full-name", self.hash, "--", folder).split(b"\0"):
            mode_kind_and_id, _, path = entry.partition(b"\t")
            if path.endswith(b".json"):
                yield Path(top, path.decode(errors="replace")).relative_to(folder), mode_kind_and_id.split()[2]

    def _shown(self, path: Path) -> str:
        return f"{self._name}:{self._settings.recordings}/{path.as_posix()}"

    def _read(self, paths: list[Path]) -> list[str]:
        texts = [text for text in self._git(blob_texts, [self._blobs[path] for path in paths]) if text is not None]
        if len(texts) < len(paths):
            raise AesError(f"{self._name}: this clone lacks some of the commit's files. Fetch it again.")
        return texts

    def _git(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function of `core.git` in the project's folder, and explain its failure."""
        try:
            return function(self._settings.root, *arguments)
        except OSError as error:
            raise AesError(f"{self._name}: cannot run git: {error.strerror}. Install it.") from None
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
            unknown = "git knows no such commit. Check the name, or fetch it: a clone in CI is often shallow."
            raise AesError(f"{self._name}: {said or unknown}") from None


def commit_named(name: str | None, settings: Settings) -> Commit | None:
    """Return the commit that `git:REF` names, or None for any other kind of name."""
    return Commit(name, settings) if name and is_commit(name) else None


def merged_versions(path: Path) -> Versions | None:
    """Return a file as each side of the merge that made it had it. None where git cannot say."""

    def ask(*arguments: str) -> str | None:
        try:
            return run_git(path.parent, *arguments).decode("utf-8-sig", "replace").replace("\r\n", "\n")
        except GIT_FAILED:
            return None

    def text_at(place: str) -> str | None:
        text = ask("cat-file", "blob", f"{place}:./{path.name}") if place else None
        return None if text is None or has_markers(text) else text

    places = [":2", ":3", ":1"]  # In the index, while a merge, rebase, cherry-pick or stash is still in conflict.
    if ask("cat-file", "-e", f":2:./{path.name}") is None:
        places = ["HEAD", "MERGE_HEAD"]
        if ask("rev-parse", "--verify", "--quiet", "MERGE_HEAD") is None:  # The merge is committed, if there was one.
            places = (ask("log", "-1", "--format=%P", "--", path.name) or "").split()
            was_edited_since = ask("diff", "--quiet", "HEAD", "--", path.name) is None
            if was_edited_since or len(places) != 2:
                return None
        places.append((ask("merge-base", *places) or "").strip())
    ours, theirs, base = map(text_at, places)
    return Versions(ours, theirs, base) if ours and theirs else None


# The runs that `--last-failed` and `--resume` go by


def not_passed(keys: Collection[Key], settings: Settings) -> set[Key]:
    """Return those of these cases that history does not show to have passed when they last ran.

    A run that left a case out, or skipped it, says nothing of it. Nor does a pass under a mode with fewer checks.
    """
    history = History(settings.database_path)
    numbers = history.query("SELECT number FROM runs ORDER BY number DESC")
    if not numbers:
        raise AesError(f"there is no run in {shown(history.path)} yet. Make one with: aes run")
    passed: dict[Key, bool] = {}
    skipped = set()
    for run in (history.load(number) for (number,) in numbers):
        mode = str(run.info.settings.get("mode"))
        checked_less = mode.startswith("dev") and mode != settings.mode
        for case in run:
            is_clean = case.passed and not breaches(case) and not has_stale_verdict(case)
            if case.status is Status.SKIPPED:
                skipped.add(case.key)
            elif not (is_clean and checked_less):
                passed.setdefault(case.key, is_clean)
        # A run that was cut short has not passed the cases that it never reached.
        was_for_all = not (run.info.filtered or run.info.shard or checked_less)
        if was_for_all or all(key in passed for key in keys):
            break
    return {key for key in keys if not passed.get(key, key in skipped)}


def run_to_resume(settings: Settings, now: RunInfo, cases: Sequence[Case], reports: Collection[Path]) -> Run:
    """Return the run of this kind that was interrupted, if its results still hold. Import the agents first.

    It becomes the latest. Runs made since do not count, unless one of the same kind went through every case.
    """
    history = History(settings.database_path)
    infos = (history.parse(RunInfo, info) for (info,) in history.query("SELECT info FROM runs ORDER BY number DESC"))
    then = next((info for info in infos if info.source is now.source and not (info.complete and info.filtered)), None)
    if then is None or then.complete:
        raise AesError("no such run was interrupted, so there is nothing to resume. Leave out --resume.")
    was_asked, is_asked = (info.settings | {"source": info.source, "concurrency": None} for info in (then, now))
    for name, value in is_asked.items():
        if was_asked.get(name) != value:
            raise AesError(f"the interrupted run had another {name}. Resume it with the command that began it.")
    began = datetime.fromisoformat(then.started).timestamp() + 1
    _refuse_changes(_code_files(settings, cases), began)
    # The agent may have written any of the other files itself.
    ended = datetime.fromisoformat(then.ended).timestamp() if then.ended else began
    _refuse_changes((path for path in _other_files(settings) if path not in reports), ended)
    history.make_latest(then.id)
    return find_run(then.id, settings)


def is_written_report(path: Path) -> bool:
    """Whether a file begins as one that `--output` wrote."""
    return bool(_START_OF_A_REPORT.match(first_bytes(path)))


def _refuse_changes(files: Iterable[Path], since: float) -> None:
    for path in files:
        with contextlib.suppress(OSError):
            found = path.stat()
            if found.st_mtime > since and found.st_size and not is_written_report(path):
                raise AesError(f"{shown(path)} has changed since that run, so its results may not hold. Run anew.")


def _code_files(settings: Settings, cases: Sequence[Case]) -> Iterator[Path]:
    files = {file for file in module_files(list(sys.modules)).values() if file.startswith(str(settings.root))}
    return map(Path, filter(None, {*files, settings.file, *(case.file for case in cases)}))


def _other_files(settings: Settings) -> Iterator[Path]:
    """Yield the project's files. Any may be a prompt, a command agent's script or a module that is imported late."""
    database = str(settings.database_path)
    for folder, folders, names in os.walk(settings.root):
        if "pyvenv.cfg" in names or Path(folder) == settings.recordings_path:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in ("__pycache__", "node_modules")]
        paths = (Path(folder, name) for name in names if not name.endswith(".log"))
        yield from (path for path in paths if not str(path).startswith(database))
