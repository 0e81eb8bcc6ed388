"""What a RUN on the command line names."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from msgspec import convert
from msgspec.structs import replace

from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.files import read_text, shown
from aes.core.git import GIT_FAILED, blob_texts, run_git
from aes.core.result import CaseResult, Key, Run, RunInfo, Source
from aes.core.text import digest, dumps
from aes.core.verdict import Status
from aes.gate.baseline import Baseline, BaselineEntry, from_run, serious_events
from aes.gate.decision import has_stale_verdict
from aes.history.baseline import baseline_path, parse_baseline, read_baseline, required_baseline
from aes.history.database import NEWEST, RESERVED, DamagedHistory, History, StoreError, set_aside
from aes.history.pooling import Pool
from aes.history.redaction import ResultRedactor
from aes.history.snapshot import case_from_entry, cases_of, latest_cases
from aes.recording.conflicts import Versions, has_markers
from aes.recording.file import DamagedRecording, parse_recording, read_recording, recording_path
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
    return ResultRedactor(settings).run(_stored_run(name, settings, finished, before, half_done))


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
    return ResultRedactor(settings).baseline(baseline) if baseline else None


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
            return (
                ResultRedactor(settings).run(Run(RunInfo("baseline", source=Source.REPLAY), cases)) if cases else None
            )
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
    return ResultRedactor(settings).run(_committed(commit, spare_damage=commit.baseline is not None))


def _committed(commit: "Commit", *, spare_damage: bool = False) -> Run:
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


SCHEMA = 1
"""The version of the JSON report: the one that is written, and the newest that can be read."""


def read_report(path: Path) -> Run:
    """The run in a JSON report. Raises `AesError` for any other file."""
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
    """The run that these shards are parts of. Merging them again gives the same id.

    Raises `AesError` unless they are all the shards of one run, each given once.
    """
    shards = _each_shard_once(paths)
    infos = [run.info for run in shards]
    _refuse_different_runs(infos)
    cases = sorted((case for run in shards for case in run), key=lambda case: case.position)
    first = min(infos, key=lambda info: info.started)
    complete = all(info.complete for info in infos)
    if len({info.selection for info in infos}) > 1:
        misfit = "chose from different lists"
    else:
        misfit = _misfit(cases, whole=complete and not first.filtered)
    if misfit:
        raise AesError(
            f"the shards {misfit}, so they did not load the same cases. Run each with the same files and filters."
        )
    info = replace(
        first,
        id=f"{first.id.rpartition('-')[0]}-m{digest(''.join(info.id for info in infos), 4)}",
        label=label or first.label,
        seconds=max(info.seconds for info in infos),
        complete=complete,
        shard=None,
        selection="",
        ended=max(info.ended for info in infos),
        warnings=tuple(dict.fromkeys(warning for info in infos for warning in info.warnings)),
    )
    return Run(info, cases)


def _refuse_different_runs(infos: Sequence[RunInfo]) -> None:
    for what, values in (
        ("commits", {info.commit for info in infos}),
        ("commands", {info.source.value for info in infos}),
        ("modes", {info.settings.get("mode") for info in infos}),
        ("agents", {info.settings.get("agent") for info in infos}),
    ):
        if len(values) > 1:
            found = ", ".join(sorted(map(str, values)))
            raise AesError(f"the shards come from different {what}: {found}. Merge the shards of one run.")


def _misfit(cases: Sequence[CaseResult], *, whole: bool) -> str:
    """How the cases of several shards, in order of position, fail to make one list."""
    keys = Counter(case.key for case in cases)
    positions = Counter(case.position for case in cases)
    for case in cases:
        if keys[case.key] > 1 or positions[case.position] > 1:
            return f"overlap at {case.suite}/{case.id}"
    for position, case in enumerate(cases):
        if whole and case.position != position:
            return f"leave out a case before {case.suite}/{case.id}"
    return ""


def _each_shard_once(paths: Sequence[Path]) -> list[Run]:
    found: dict[tuple[int, int], tuple[Path, Run]] = {}
    for path in paths:
        run = read_report(path)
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


class Commit:
    """The recordings folder at one commit. Whatever git refuses is raised as an `AesError`."""

    def __init__(self, name: str, settings: Settings) -> None:
        """`name` is `git:REF`."""
        self.name = name
        self._settings = settings
        ref = name.removeprefix("git:")
        found = self._git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
        self.hash = found.decode().strip()
        self._blobs = self._list_blobs()

    @functools.cached_property
    def baseline(self) -> Baseline | None:
        path = Path(baseline_path(self._settings).name)
        return parse_baseline(self._read([path])[0], self._shown(path)) if path in self._blobs else None

    @property
    def recordings(self) -> dict[Key, Recording]:
        """Without those that are `damaged`."""
        return self._parsed[0]

    @property
    def damaged(self) -> list[DamagedRecording]:
        return self._parsed[1]

    @functools.cached_property
    def _parsed(self) -> tuple[dict[Key, Recording], list[DamagedRecording]]:
        paths = [path for path in self._blobs if len(path.parts) > 1]
        found = {}
        damaged = []
        for path, text in zip(paths, self._read(paths), strict=True):
            try:
                recording = parse_recording(text, Path(self._shown(path)), self._settings.recordings_path / path)
            except DamagedRecording as error:
                damaged.append(error)
                continue
            head = json.loads(text)
            found[head.get("suite", path.parent.as_posix()), head.get("id", path.stem)] = recording
        return found, damaged

    def _list_blobs(self) -> dict[Path, bytes]:
        """Git's id for each JSON file, by its path within the folder."""
        folder = f"{self._settings.recordings_path.resolve()}/"
        top = self._git("rev-parse", "--show-toplevel").decode().removesuffix("\n")
        listing = self._git("ls-tree", "-rz", "--full-name", self.hash, "--", folder)
        blobs = {}
        for entry in listing.split(b"\0")[:-1]:
            about, _, path = entry.partition(b"\t")
            if path.endswith(b".json"):
                _mode, _kind, blob = about.split()
                blobs[Path(top, path.decode(errors="replace")).relative_to(folder)] = blob
        return blobs

    def _shown(self, path: Path) -> str:
        return f"{self.name}:{self._settings.recordings}/{path.as_posix()}"

    def _read(self, paths: list[Path]) -> list[str]:
        with self._explaining_git():
            found = blob_texts(self._settings.root, [self._blobs[path] for path in paths])
        texts = [text for text in found if text is not None]
        if len(texts) < len(paths):
            raise AesError(f"{self.name}: this clone lacks some of the commit's files. Fetch it again.")
        return texts

    def _git(self, *arguments: str) -> bytes:
        with self._explaining_git():
            return run_git(self._settings.root, *arguments)

    @contextlib.contextmanager
    def _explaining_git(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AesError(f"{self.name}: cannot run git: {error.strerror}. Install it.") from None
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
            unknown = "git knows no such commit. Check the name, or fetch it: a clone in CI is often shallow."
            raise AesError(f"{self.name}: {said or unknown}") from None


def merged_versions(path: Path) -> Versions | None:
    """A file as each side of the merge that made it had it. None where git cannot say."""
    folder = path.parent

    def ask(*arguments: str) -> str | None:
        try:
            return run_git(folder, *arguments).decode("utf-8-sig", "replace").replace("\r\n", "\n")
        except GIT_FAILED:
            return None

    def at(place: str) -> str | None:
        return ask("cat-file", "blob", f"{place}:./{path.name}")

    ours = at(":2")
    if ours is not None:  # The merge, rebase, cherry-pick or stash is still in conflict.
        theirs = at(":3")
        base = at(":1")
    else:
        commits = ["HEAD", "MERGE_HEAD"]
        is_merging = ask("rev-parse", "--verify", "--quiet", "MERGE_HEAD") is not None
        if not is_merging:
            is_as_committed = ask("diff", "--quiet", "HEAD", "--", path.name) is not None
            commits = (ask("log", "-1", "--format=%P", "--", path.name) or "").split()
            if not is_as_committed or len(commits) != 2:
                return None
        ours, theirs = map(at, commits)
        common = ask("merge-base", *commits)
        base = at(common.strip()) if common else None
    if not ours or not theirs or has_markers(ours) or has_markers(theirs):
        return None
    return Versions(ours, theirs, None if base is None or has_markers(base) else base)


_NOT_THE_PROJECTS = ("__pycache__", "node_modules")


def run_to_resume(settings: Settings, now: RunInfo, cases: Sequence[Case], reports: Collection[Path]) -> Run:
    """The latest run, if it is unfinished and its results still hold. Call this once the agents are imported."""
    run = find_run("latest", settings)
    then = run.info
    if then.complete:
        raise AesError("the latest run finished, so there is nothing to resume. Leave out --resume.")
    asked = [info.settings | {"source": info.source, "concurrency": None} for info in (then, now)]
    if differing := [name for name, value in asked[1].items() if asked[0].get(name) != value]:
        raise AesError(f"the latest run had another {differing[0]}. Resume it with the command that began it.")
    began = datetime.fromisoformat(then.started).timestamp() + 1
    _refuse_changes(_code(settings, cases), began)
    # The agent may have written any of the other files itself.
    ended = datetime.fromisoformat(then.ended).timestamp() if then.ended else began
    _refuse_changes((path for path in _other_files(settings) if path not in reports), ended)
    return run


def _refuse_changes(files: Iterable[Path], since: float) -> None:
    for path in files:
        with contextlib.suppress(OSError):
            found = path.stat()
            if found.st_mtime > since and found.st_size:
                raise AesError(f"{shown(path)} has changed since that run, so its results may not hold. Run anew.")


def _code(settings: Settings, cases: Sequence[Case]) -> Iterator[Path]:
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    files = {name for name in modules if isinstance(name, str) and name.startswith(str(settings.root))}
    return map(Path, filter(None, {*files, settings.file, *(case.file for case in cases)}))


def _other_files(settings: Settings) -> Iterator[Path]:
    """Any of them may be a prompt, a command agent's script or a module that is imported late."""
    database = settings.database_path
    for folder, folders, names in os.walk(settings.root):
        if "pyvenv.cfg" in names or Path(folder) == settings.recordings_path:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_THE_PROJECTS]
        paths = (Path(folder, name) for name in names if not name.endswith(".log"))
        yield from (path for path in paths if not str(path).startswith(str(database)))
