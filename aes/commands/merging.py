"""What `aes record` does first after a git merge or rebase: it joins the files that both sides changed.

The baseline, the labels and `shared.json` are joined here. Of a case's recording, both sides are only laid out whole:
which one stands is for the recorder to find, as that takes a replay.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from aes.checks.human import labels_path, labels_text, parse_labels, stricter_label
from aes.core.conflicts import Versions, as_one_conflict, has_markers, split_at_markers
from aes.core.errors import AesError
from aes.core.files import read_text, shown, write_text
from aes.core.result import Key
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate.baseline import BaselineEntry, describe_items, join_lines, stricter_entry
from aes.history.baseline import baseline_lines, baseline_path, baseline_text
from aes.history.runs import merged_versions
from aes.recording.file import (
    SHARED_FILE,
    is_mixed,
    names_in,
    recording_files,
    recording_path,
    recording_text,
)
from aes.recording.sides import join_shared, parse_sides
from aes.settings import Settings


class JoinedFile(Struct, frozen=True):
    path: Path
    text: str
    note: str = ""
    """What the user must be told."""


def join_files(settings: Settings) -> Iterator[str]:
    """Write the joined files, and yield what to say of them."""
    for joined in joined_files(settings):
        write_text(joined.path, joined.text)
        if joined.note:
            yield joined.note


def joined_files(settings: Settings) -> Iterator[JoinedFile]:
    """The new text of each file that a merge left unusable. Nothing is written.

    Raises `AesError` where a side of the baseline or the labels cannot be read.
    """
    folder = settings.recordings_path
    for path in list(recording_files(folder)):
        if is_mixed(path) and (versions := merged_versions(path)):
            yield JoinedFile(path, as_one_conflict(versions))
    yield from _shared(folder / SHARED_FILE)
    yield from _labels(labels_path(settings))
    yield from _baseline(baseline_path(settings))


def _shared(path: Path) -> Iterator[JoinedFile]:
    """One whose sides cannot be had whole is left to be written anew, as a damaged one is."""
    if not is_mixed(path):
        return
    versions = merged_versions(path)
    sides = parse_sides(as_one_conflict(versions) if versions else read_text(path), path)
    if sides.are_whole:
        yield JoinedFile(path, recording_text(join_shared(sides)), f"{shown(path)}: the calls of both sides are kept.")


def _labels(path: Path) -> Iterator[JoinedFile]:
    if not path.is_file() or not has_markers(text := read_text(path)):
        return
    ours, theirs, base = (parse_labels(side, shown(path)) if side else {} for side in _versions(path, text))
    labels, contested = join_lines(ours, theirs, base, stricter_label)
    lines = [f"{shown(path)}: the labels of both sides are kept."]
    for subject in contested:
        if subject in ours and subject in theirs and ours[subject].passed != theirs[subject].passed:
            label = labels[subject]
            lines.append(f'  {label.suite}/{label.id}: the sides disagree on "{label.question}". The failure stands.')
    yield JoinedFile(path, labels_text(labels.values()), "\n".join(lines))


def _baseline(path: Path) -> Iterator[JoinedFile]:
    if not path.is_file():
        return
    text = read_text(path)
    doubled: list[Key] = []

    def entries(side: str | None) -> dict[Key, BaselineEntry]:
        """Git may merge without a conflict, and still leave two lines for one case."""
        found: dict[Key, BaselineEntry] = {}
        for key, entry in baseline_lines(side, shown(path)) if side else ():
            if found.setdefault(key, entry) != entry:
                found[key] = stricter_entry(found[key], entry) or entry
                doubled.append(key)
        return found

    if has_markers(text):
        ours, theirs, base = _under_new_names([entries(side) for side in _versions(path, text)], path.parent)
        cases, contested = join_lines(ours, theirs, base, stricter_entry)
        at_odds = [key for key in contested if _demands(ours.get(key)) != _demands(theirs.get(key))]
    else:
        try:
            cases = entries(text)
        except AesError:  # That is no merge's doing, and a run without a baseline may go on.
            return
        if not doubled:
            return
        contested = at_odds = doubled
    lines = [f"{shown(path)}: the sides are joined case by case."]
    if contested:
        lines[0] += f" Both changed {count(len(contested), 'line')}, and there the stricter stands."
    lines += [f"  {'/'.join(key)} {_demands(cases.get(key))}." for key in sorted(at_odds)]
    yield JoinedFile(path, baseline_text(cases), "\n".join(lines))


def _under_new_names(versions: list[dict[Key, BaselineEntry]], folder: Path) -> list[dict[Key, BaselineEntry]]:
    """Ours, theirs and the base, with a case that one side renamed under its new name in all three."""
    ours, theirs, _ = versions
    new_names = {}
    for renamed, other in ((ours, theirs), (theirs, ours)):
        for key in renamed.keys() - other.keys():
            for name in names_in(recording_path(folder, key)):
                if name in other and name not in renamed:
                    new_names[name] = key
    return [{new_names.get(key, key): entry for key, entry in version.items()} for version in versions]


def _demands(entry: BaselineEntry | None) -> str:
    if entry is None:
        return "has no line, as one side deleted it"
    excused = describe_items((*entry.failing, *entry.events))
    if entry.status is Status.PASSED and not excused:
        return "must pass"
    return f"must pass {entry.sample} trials, and is excused {f'for {excused}' if excused else 'nothing'}"


def _versions(path: Path, text: str) -> Versions:
    """Of a file that has one line for each item."""
    if versions := merged_versions(path):
        return versions
    ours, theirs, base = split_at_markers(text)
    return Versions(_with_commas(ours), _with_commas(theirs), base and _with_commas(base))


def _with_commas(text: str) -> str:
    """The last line has none, and among lines from both sides another may be the last."""
    return re.sub(r",\n\]", "\n]", text.replace("}\n{", "},\n{"))
