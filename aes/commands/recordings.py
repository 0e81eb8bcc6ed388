"""Compares the recordings on disk with the cases that exist, for `aes recordings`, pruning and renames."""

import contextlib
import functools
import glob
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import filterfalse
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from aes.checks.human import Label, labels_path, labels_text, read_labels
from aes.checks.text import strings_in
from aes.commands.options import echo
from aes.commands.validate import validate
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import agent_requests
from aes.core.files import first_bytes, read_text, shown, write_text
from aes.core.progress import end_progress
from aes.core.result import Key
from aes.core.text import count
from aes.gate.baseline import BaselineEntry
from aes.history.baseline import baseline_path, read_baseline, readable_recording, write_baseline
from aes.history.database import StoreError
from aes.history.replaced import forget_replaced
from aes.recording.file import SHARED_FILE, move_recording, names_in, read_recording, recording_files, recording_path
from aes.recording.take import Recording
from aes.report.wording import case_name
from aes.runner.record.refused import refused_folder
from aes.runner.session import Session
from aes.settings import Settings, load_settings

_START_OF_A_RECORDING = re.compile(rb'"format":\s*\d+,\s*"(suite|salt|takes)":')
"""Format, then one of these: that also tells a recording which is damaged, or newer than this aes."""
_SUITE_SUFFIXES = {".yaml", ".yml", ".json", ".py", ".md"}
_NO_CASES = (".git", ".aes", "__pycache__", "node_modules")
_CASE_ID = re.compile(r"""\b(?:id["']?\s*[:=]\s*["']?|def )([^"'\n,(}#]+)""")


@click.group("recordings")
def command() -> None:
    """Look at the recordings, or remove them."""


@command.command()
def show() -> None:
    """List each recording's size, takes and age, and the orphans of deleted cases."""
    settings = load_settings()
    orphans = _orphan_files(settings)
    sizes = {path: path.stat().st_size / 1000 for path in sorted(recording_files(settings.recordings_path))}
    width = max(map(len, map(shown, sizes)), default=0)
    for path, size in sizes.items():
        echo(f"{shown(path):{width}}  {size:9,.1f} KB  {_takes_and_age(path)}{', orphan' if path in orphans else ''}")
    advice = f" {count(len(orphans), 'orphan')} of deleted cases; remove with: aes record --prune" if orphans else ""
    click.echo(f"{count(len(sizes), 'recording')}, {sum(sizes.values()):,.1f} KB.{advice}")


@command.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def clear(yes: bool) -> None:
    """Remove every recording. The baseline and review labels stay."""
    settings = load_settings()
    files = all_files(settings)
    how_many = count(len(files), "recording")
    if files and not yes:
        if not sys.stdin.isatty():
            raise click.UsageError(f"This would remove {how_many}. Add --yes to go ahead.")
        end_progress()
        click.confirm(f"Remove {how_many}?", abort=True)
    for file in files:
        remove(file)
    forget_replaced(settings)
    click.echo(f"Removed {how_many}.")


def _orphan_files(settings: Settings, paths: Sequence[Path] = ()) -> set[Path]:
    """Return the recordings whose cases are gone. Every case file is read, whatever a filter leaves out."""
    folder = settings.recordings_path
    files = set(recording_files(folder))
    sources = [path for path in (settings.cases_path, *paths) if path.exists()]
    in_use = _recordings_of(sources, settings)
    for suite_folder in {file.parent for file in files} - {path.parent for path in in_use}:
        for source in _sources_elsewhere(settings.root / suite_folder.relative_to(folder)):
            try:
                in_use |= _recordings_of([source], settings)
            except AesError:  # Its cases may well exist.
                in_use |= {file for file in files if file.parent == suite_folder}
    orphans = set(filter(_is_recording, files - in_use))
    is_parked = _parked_cases(settings) if orphans else bool
    return {path for path in orphans if not any(map(is_parked, names_in(path)[-1:]))}


def _parked_cases(settings: Settings) -> Callable[[Key], bool]:
    """Return a test of whether a case may be in a file that is not loaded, such as `_old.yaml` or `old.yaml.off`."""
    folder = settings.cases_path
    suites = set()
    texts = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in _NO_CASES and "pyvenv.cfg" not in names]
        for path in (Path(parent, name) for name in names):
            is_skipped = any(part[0] in "._" for part in path.relative_to(folder).parts)
            if path.suffix in _SUITE_SUFFIXES if is_skipped else _SUITE_SUFFIXES.intersection(path.suffixes[:-1]):
                suites.add(path.name.strip("._").partition(".")[0])
                with contextlib.suppress(AesError):
                    texts.append(read_text(path))
    ids = {case_id.strip() for case_id in _CASE_ID.findall("\n".join(texts))}
    return lambda key: key[0].rpartition("/")[2].strip("._") in suites or key[1].partition("[")[0] in ids


def _recordings_of(sources: Sequence[Path], settings: Settings) -> set[Path]:
    cases = validate(sources, settings)[0] if sources else []
    return {recording_path(settings.recordings_path, case.key) for case in cases}


def _sources_elsewhere(suite: Path) -> list[Path]:
    """Return the files that may hold a suite outside `cases`, which is named by its path from the project's root."""
    sources = list(suite.parent.glob(f"{glob.escape(suite.name)}.*"))
    return [*sources, suite] if suite.is_dir() else sources


def why_not_to_prune(settings: Settings, to_be_recorded: Collection[Key] = ()) -> str:
    """Return why a recording that no case claims may still be needed. Empty where it is safe to remove one."""
    for name in ("cases", "recordings"):
        if name in settings.forced:
            return f"AES_{name.upper()} is set, so some recordings may belong to other cases. Unset it to prune."
    folder = settings.cases_path
    if not folder.exists():
        return f"there is no {settings.cases}/, so every recording would go. Set `cases`, or run: aes recordings clear"
    for case in validate([folder], settings)[0]:
        is_settled = case.skip or case.key in to_be_recorded
        if not is_settled and not recording_path(settings.recordings_path, case.key).exists():
            return f"{case_name(case.key)} has no recording yet, and may be a case that was renamed. Record it first."
    return ""


def prunable(settings: Settings, paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the recordings of deleted cases. A file that cannot be read as a recording is left alone."""
    for path in sorted(_orphan_files(settings, paths)):
        with contextlib.suppress(AesError):
            read_recording(path)
            yield path


def all_files(settings: Settings) -> list[Path]:
    """Return every recording, and no other file that users keep beside them."""
    folder = settings.recordings_path
    files = (*recording_files(folder), folder / SHARED_FILE, *recording_files(refused_folder(settings)))
    return list(filter(_is_recording, files))


def _is_recording(path: Path) -> bool:
    try:
        return bool(_START_OF_A_RECORDING.search(first_bytes(path), 0, 300) or read_recording(path))
    except AesError:
        return False


def remove(file: Path) -> None:
    """Delete a file, and its folder if that is then empty."""
    try:
        file.unlink()
    except OSError as error:
        raise AesError(f"{shown(file)}: cannot remove the file: {error.strerror}.") from None
    with contextlib.suppress(OSError):
        file.parent.rmdir()


def _takes_and_age(path: Path) -> str:
    """Say how many takes a recording has and how old the oldest is, or why it cannot be read."""
    try:
        recording = read_recording(path)
    except AesError as error:
        return str(error)
    takes = recording.takes if recording else ()
    days = [(datetime.now(UTC) - datetime.fromisoformat(take.at)).days for take in takes if take.at]
    age = f"{count(max(0, *days), 'day')} old" if days else "age unknown"
    return f"{count(len(takes), 'take')}, {age}"


_TIE_BREAKS: tuple[Callable[[Key], str], ...] = (lambda key: key[1], lambda key: key[0], lambda key: "")
"""Among cases that are alike, the same id shows a moved suite, and the same suite a renamed case."""


class Renames:
    """The renames among a run's cases. Finding them writes nothing.

    A case that was renamed or moved keeps its recording, its line in the baseline, its labels and its history. The
    recording is moved first, and notes the name that it had. The rest follows from that note, so it also follows in a
    teammate's history or in CI's, and after a run that was interrupted.
    """

    def __init__(self, session: Session, loaded: Sequence[Case], paths: Sequence[Path]) -> None:
        """Find the renames. `loaded` has all the cases in `paths`, before any filter."""
        self.notes: list[str] = []
        """What the user must be told."""
        self._session = session
        self._settings = session.settings
        self._path = functools.partial(recording_path, self._settings.recordings_path)
        self._cases = {case.key: case for case in loaded}
        self._entries: Mapping[Key, BaselineEntry] = {}
        with contextlib.suppress(AesError):
            baseline = read_baseline(baseline_path(self._settings))
            self._entries = baseline.cases if baseline else {}
        self._labels: list[Label] = []
        with contextlib.suppress(AesError):
            self._labels = list(read_labels(labels_path(self._settings)).values())
        self._fingerprints = self._known_fingerprints()
        self._to_move: dict[Key, Key] = {}
        """By a case's new name, the old one under which its recording still is."""
        self._new_names: dict[Key, Key] = {}
        """By their old names, all the cases that were renamed, also those whose recordings have moved already."""
        self._find(is_partial=bool(paths))

    def as_on_disk(self, case: Case) -> Case:
        """Return the case with the name under which its recording is, until `carry_out`."""
        suite, case_id = self._to_move.get(case.key, case.key)
        return case.model_copy(update={"suite": suite, "id": case_id})

    @property
    def moved_files(self) -> set[Path]:
        return {self._path(old) for old in self._to_move.values()}

    def carry_out(self) -> None:
        """Move all that belongs to the renamed cases. Raises `AesError` where a file cannot be written."""
        for new, old in self._to_move.items():
            move_recording(self._path(old), self._path(new), old, new)
        if not self._new_names:
            return
        entries = dict(self._entries)
        for old, new in self._new_names.items():
            path = self._path(new)
            if names_in(path)[-1:] == [old]:  # It was moved by hand.
                move_recording(path, path, old, new)
            if old in entries and new not in entries:
                entries[new] = entries.pop(old)
        if entries != self._entries:
            write_baseline(baseline_path(self._settings), entries)
        labels = list(map(self._renamed, self._labels))
        if labels != self._labels:
            write_text(labels_path(self._settings), labels_text(labels))
        with contextlib.suppress(StoreError):  # The run will say what is wrong with the history.
            self._session.history.rename(self._new_names)

    def _renamed(self, label: Label) -> Label:
        key = label.suite, label.id
        suite, case_id = self._new_names.get(key, key)
        return replace(label, suite=suite, id=case_id)

    def _known_fingerprints(self) -> dict[Key, set[str]]:
        """Return what each case asked and expected when the baseline was saved, and when it last ran."""
        known = defaultdict(set, {key: {entry.fingerprint} for key, entry in self._entries.items()})
        with contextlib.suppress(StoreError):
            for key, fingerprint in self._session.history.last_fingerprints().items():
                known[key].add(fingerprint)
        return {key: fingerprints - {""} for key, fingerprints in known.items()}

    def _find(self, *, is_partial: bool) -> None:
        files = set(recording_files(self._settings.recordings_path))
        orphans = self._orphans(files)
        labelled = {(label.suite, label.id) for label in self._labels}
        missing = {*orphans, *self._fingerprints, *labelled}.difference(self._cases)
        candidates = orphans.union(self._successors(missing) if missing else ())
        if not candidates:
            return
        gone = self._gone(candidates, is_partial=is_partial)
        newcomers = [case for key, case in self._cases.items() if self._path(key) not in files]
        self._to_move = self._pair(orphans & gone, newcomers)
        successors = self._successors(missing.difference(self._cases, candidates - gone))
        self._new_names = {old: found[0] for old, found in successors.items() if len(found) == 1}
        to_report = dict(self._to_move)
        for old, new in self._new_names.items():
            if old in self._entries and new not in self._entries:
                to_report.setdefault(new, old)
        self.notes = [*_describe_renames(to_report), *self.notes]

    def _orphans(self, files: set[Path]) -> set[Key]:
        """Return the cases that have a recording and were not loaded. Empty where every loaded case has one."""
        wanted = {self._path(key) for key in self._cases}
        if wanted <= files:
            return set()
        named = ((path, names_in(path)) for path in files - wanted)
        return {names[-1] for path, names in named if names and self._path(names[-1]) == path}

    def _successors(self, old_names: set[Key]) -> dict[Key, list[Key]]:
        """Return, for each of these names, the cases whose recordings have had it."""
        successors = defaultdict(list)
        for key in self._cases:
            for name in old_names.intersection(names_in(self._path(self._to_move.get(key, key)))):
                successors[name].append(key)
        return successors

    def _gone(self, keys: set[Key], *, is_partial: bool) -> set[Key]:
        """Return those of these cases that no file of the project holds, whatever this run was given."""
        own_cases = self._settings.cases_path
        has_other_cases = "cases" in self._settings.forced  # Those of the settings file, at least.
        if has_other_cases or (is_partial and own_cases.exists() and not self._load(own_cases)):
            return set()
        gone = set(filterfalse(_parked_cases(self._settings), keys))
        for suite in {suite for suite, _ in keys} - {suite for suite, _ in self._cases}:
            for source in _sources_elsewhere(self._settings.root / suite):
                if not self._load(source) and source.is_file():  # It has a mistake, or holds no cases at all.
                    content = source.read_bytes()
                    gone -= {key for key in keys if key[0] == suite and key[1].encode(errors="replace") in content}
        return gone.difference(self._cases)

    def _load(self, source: Path) -> bool:
        try:
            self._cases = {case.key: case for case in self._session.load([source])} | self._cases
        except AesError:
            return False
        return True

    def _pair(self, orphans: set[Key], newcomers: Sequence[Case]) -> dict[Key, Key]:
        """Return the old name of each new case that resembles just one orphan, which resembles no other."""
        by_fingerprint = defaultdict(list)
        for case in newcomers:
            by_fingerprint[case.fingerprint()].append(case.key)
        alike: set[tuple[Key, Key]] = set()
        for old in orphans:
            if fingerprints := self._fingerprints.get(old):
                alike.update((new, old) for fingerprint in fingerprints for new in by_fingerprint[fingerprint])
            else:  # With no line to inherit, a wrong pair could excuse nothing.
                said = _texts_sent(readable_recording(self._settings, old))
                alike.update((case.key, old) for case in newcomers if _was_sent_in(case, said))
        pairs: dict[Key, Key] = {}
        for kept in _TIE_BREAKS:
            pairs |= _one_to_one([(new, old) for new, old in alike if kept(new) == kept(old)])
            taken = set(pairs.values())
            alike = {(new, old) for new, old in alike if new not in pairs and old not in taken}
        if alike:
            new_names, old_names = (", ".join(sorted(set(map(case_name, keys)))) for keys in zip(*alike, strict=True))
            self.notes.append(
                f"{new_names} may once have been {old_names}, but aes cannot tell which was which, and pairs none. "
                "To say which, move its recording to the new name."
            )
        return pairs


def _describe_renames(old_names: Mapping[Key, Key]) -> Iterator[str]:
    """Yield one line for each suite that was moved, and for each other rename."""
    moved: dict[tuple[str, str], list[Key]] = defaultdict(list)
    for new, old in sorted(old_names.items()):
        moved[(old[0], new[0]) if old[1] == new[1] else (case_name(old), case_name(new))].append(new)
    for (was, now), keys in moved.items():
        if len(keys) > 1:
            moved_cases = f"{len(keys):,} cases of {was} are now in {now}"
            yield f"{moved_cases}, and keep their recordings, baseline lines, labels and history."
        else:
            renamed = f"{case_name(old_names[keys[0]])} is now {case_name(keys[0])}"
            yield f"{renamed}, and keeps its recording, baseline line, labels and history."


def _one_to_one(pairs: Sequence[tuple[Key, Key]]) -> dict[Key, Key]:
    """Return those pairs of a new name and an old one in which neither name has another partner."""
    new_names = Counter(new for new, _ in pairs)
    old_names = Counter(old for _, old in pairs)
    return {new: old for new, old in pairs if new_names[new] == old_names[old] == 1}


def _texts_sent(recording: Recording | None) -> set[str]:
    """Return every text in the agent's requests of the first take."""
    exchanges = recording.takes[0].exchanges if recording else ()
    return set(strings_in([request.body for request in agent_requests(exchanges)]))


def _was_sent_in(case: Case, texts: Collection[str]) -> bool:
    """Whether each of the case's messages is among these texts."""
    messages: list[Any] = [turn.user for turn in case.turns] if case.turns else [case.input]
    return all(isinstance(message, str) and message in texts for message in messages)
