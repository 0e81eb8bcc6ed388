"""What git's merges do to aes's files: conflict markers, and recordings mixed from the lines of two others.

In a file of aes's own, no other line can begin like a marker.
"""

import difflib
import functools
import os
import re
from collections import Counter, defaultdict
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from aes.core.errors import AesError
from aes.core.git import GIT_FAILED, blob_texts, run_git

_MARKER = re.compile(r"([<|=>])\1{6}")
_MOST_VERSIONS = 60
"""Of one file, the newest first."""
TAKE_ID = re.compile(r'(?m)^   "id": "(\w+)"')


class Versions(NamedTuple):
    """The texts that a merge had to join."""

    ours: str
    theirs: str
    base: str | None = None
    """What both began from. None where that is not known."""


def has_markers(text: str) -> bool:
    return bool(re.search(r"(?m)^(<{7}|>{7})", text))


def damage_in(text: str, file: str) -> AesError:
    """The error for a file that cannot be parsed."""
    if has_markers(text):
        return AesError(f"{file} has merge conflicts. To join both sides, run: aes record")
    return AesError(f"{file} is damaged. Restore it from git.")


def as_one_conflict(ours: str, theirs: str) -> str:
    """A text with both sides between markers, each whole."""
    return f"<<<<<<< ours\n{ours.rstrip()}\n=======\n{theirs.rstrip()}\n>>>>>>> theirs\n"


def split_at_markers(text: str) -> Versions:
    """Split a text with conflict markers into its sides. Each side also has the lines that git did merge."""
    if not has_markers(text):
        return Versions(text, text)
    sides: dict[str, list[str]] = {"<": [], "=": [], "|": []}  # Ours, theirs and the base, by their opening markers.
    marker = ">"
    for line in text.split("\n"):
        if _MARKER.match(line):
            marker = line[0]
        else:
            for side in sides if marker == ">" else marker:
                sides[side].append(line)
    ours, theirs, base = map("\n".join, sides.values())
    return Versions(ours, theirs, base if "\n|||||||" in text else None)


class _Version(Struct, frozen=True):
    """A recording's file as one commit has it."""

    commit: str
    lines: list[str]
    distinct_lines: set[str]
    take_ids: list[str]


def was_mixed_by_git(text: str, path: Path) -> bool:
    """Whether git made a recording that has no seal out of two others.

    In such a file a take's id does not fit its calls. Nor does it after an edit by hand, which must go on replaying.
    The difference is where the changed lines come from: in a mix, each is from a recording on another line of history.
    That holds after a rebase, a cherry-pick or a squash too, which leave no merge commit.

    False also where git cannot say: outside a repository, or in a clone that lacks one of the two sides.
    """
    path = path.resolve()
    mix = _version("", text)
    try:
        versions = [version for version in _versions(path.parent, path.name) if version.lines != mix.lines]
    except GIT_FAILED:
        return False
    return any(_is_made_of(mix, ours, theirs, path) for ours, theirs in permutations(versions, 2))


def _is_made_of(mix: _Version, ours: _Version, theirs: _Version, path: Path) -> bool:
    """Whether `mix` is `ours` plus changes that `theirs` made since their merge base, with no line of its own."""
    were_recorded_apart = ours.take_ids != theirs.take_ids
    new_lines = mix.distinct_lines - ours.distinct_lines
    if not were_recorded_apart or set(mix.take_ids).isdisjoint(ours.take_ids) or new_lines - theirs.distinct_lines:
        return False
    changes = _changes(ours.lines, mix.lines)
    # Git and difflib need not pair the same lines, so the diffs are compared only where no new line shows its origin.
    may_be_theirs = new_lines or changes <= _changes(ours.lines, theirs.lines)
    base = _base_of(ours, theirs, path) if may_be_theirs else None
    return base is not None and not changes.isdisjoint(_net_changes(base.lines, theirs.lines))


def _changes(old: list[str], new: list[str]) -> set[str]:
    """The lines that were removed or added, each with its sign."""
    return {line for line in difflib.unified_diff(old, new, n=0) if not line.startswith(("---", "+++", "@@"))}


def _net_changes(old: list[str], new: list[str]) -> set[str]:
    """As `_changes`, without the lines that a diff removes in one place and adds in another."""
    added = Counter(new) - Counter(old)
    removed = Counter(old) - Counter(new)
    return {f"+{line}" for line in added} | {f"-{line}" for line in removed}


def _base_of(ours: _Version, theirs: _Version, path: Path) -> _Version | None:
    """Return the file at the merge base. None if one commit descends from the other, since then nothing was merged."""
    try:
        commit = run_git(path.parent, "merge-base", ours.commit, theirs.commit).decode().strip()
        if commit in (ours.commit, theirs.commit):
            return None
        (text,) = blob_texts(path.parent, [os.fsencode(f"{commit}:./{path.name}")])
    except GIT_FAILED:
        return None
    return _version(commit, text or "")


def _version(commit: str, text: str) -> _Version:
    """Split a recording's text into lines, without commas and lone brackets, which change with a line's neighbours."""
    stripped = (line.strip(" \r,") for line in text.split("\n"))
    lines = [line for line in stripped if line.strip("[]{}")]
    return _Version(commit, lines, set(lines), TAKE_ID.findall(text))


def _versions(folder: Path, name: str) -> list[_Version]:
    commits = _history(folder).get(name, {})
    blobs = list(commits)[:_MOST_VERSIONS]
    texts = blob_texts(folder, blobs) if len(blobs) > 1 else []
    found = zip(blobs, texts, strict=False)
    return [_version(commits[blob], text) for blob, text in found if text and not has_markers(text)]


@functools.cache
def _history(folder: Path) -> dict[str, dict[bytes, str]]:
    """For each file, the ids of its versions, each with the first commit that had it.

    The reflog has the side that a rebase has replaced, or whose branch is deleted.
    """
    everywhere = ("--all", "--reflog", "--ignore-missing", "MERGE_HEAD", "--full-history")
    form = ("--format=%H", "--raw", "--root", "--no-abbrev", "--no-renames", "--no-show-signature", "--relative", "-z")
    fields = iter(run_git(folder, "log", *everywhere, *form, "--", ".").split(b"\0"))
    history: dict[str, dict[bytes, str]] = defaultdict(dict)
    commit = ""
    for field in map(bytes.strip, fields):
        if field.startswith(b":"):  # The two modes, the two ids and a letter. The file's name is the next field.
            history[os.fsdecode(next(fields))][field.split()[3]] = commit
        else:
            commit = field.decode()
    return history
