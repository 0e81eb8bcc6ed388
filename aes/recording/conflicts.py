"""Git's conflict markers in a file of aes's own, where no other line can begin like one."""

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

_ANY_MARKER = re.compile(r"(?m)^(<{7}|>{7})")
_MARKER = re.compile(r"([<|=>])\1{6}")


class Versions(NamedTuple):
    """The texts that a merge had to join."""

    ours: str
    theirs: str
    base: str | None = None
    """What both began from. None where that is not known."""


def has_markers(text: str) -> bool:
    return bool(_ANY_MARKER.search(text))


def damage_in(text: str, file: str) -> AesError:
    """The error for a file that cannot be parsed."""
    if has_markers(text):
        return AesError(f"{file} has merge conflicts. To join both sides, run: aes record")
    return AesError(f"{file} is damaged. Restore it from git.")


def as_one_conflict(versions: Versions) -> str:
    """Both sides, each whole."""
    return f"<<<<<<< ours\n{versions.ours.rstrip()}\n=======\n{versions.theirs.rstrip()}\n>>>>>>> theirs\n"


def split_at_markers(text: str) -> Versions:
    """Each side's conflicting lines, among the lines that git did merge. A side may thus be a mix of the two."""
    if not has_markers(text):
        return Versions(text, text)
    ours: list[str] = []
    theirs: list[str] = []
    base: list[str] = []
    owners_after = {"<": [ours], "|": [base], "=": [theirs], ">": [ours, theirs, base]}
    owners = owners_after[">"]
    has_base = False
    for line in text.split("\n"):
        if marker := _MARKER.match(line):
            owners = owners_after[marker[1]]
            has_base = has_base or marker[1] == "|"
        else:
            for lines in owners:
                lines.append(line)
    return Versions("\n".join(ours), "\n".join(theirs), "\n".join(base) if has_base else None)


_MOST_VERSIONS = 60
"""Of one file, the newest first."""
_TAKE_ID = re.compile(r'(?m)^   "id": "(\w+)"')


class _Version(Struct, frozen=True):
    commit: str
    lines: list[str]
    distinct_lines: set[str]
    take_ids: list[str]


def was_mixed_by_git(text: str, path: Path) -> bool:
    """False also where git cannot say: outside a repository, or in a clone that lacks one of the two sides."""
    path = path.resolve()
    mix = _version("", text)
    try:
        versions = [version for version in _versions(path.parent, path.name) if version.lines != mix.lines]
    except GIT_FAILED:
        return False
    return any(_is_made_of(mix, ours, theirs, path) for ours, theirs in permutations(versions, 2))


def _is_made_of(mix: _Version, ours: _Version, theirs: _Version, path: Path) -> bool:
    """Whether it is `ours` with changes that `theirs` has made since the two parted, and with no line of its own."""
    were_recorded_apart = ours.take_ids != theirs.take_ids
    if not were_recorded_apart or set(mix.take_ids).isdisjoint(ours.take_ids):
        return False
    new_lines = mix.distinct_lines - ours.distinct_lines
    if not new_lines <= theirs.distinct_lines:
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
    """The file where the two parted. None if one descends from the other: to put back an older line is no merge."""
    try:
        commit = run_git(path.parent, "merge-base", ours.commit, theirs.commit).decode().strip()
        if commit in (ours.commit, theirs.commit):
            return None
        (text,) = blob_texts(path.parent, [os.fsencode(f"{commit}:./{path.name}")])
    except GIT_FAILED:
        return None
    return _version(commit, text or "")


def _version(commit: str, text: str) -> _Version:
    """Commas and lone brackets are left out, as they change with a line's neighbours."""
    stripped = (line.strip(" \r,") for line in text.split("\n"))
    lines = [line for line in stripped if line.strip("[]{}")]
    return _Version(commit, lines, set(lines), _TAKE_ID.findall(text))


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
