"""Git's conflict markers in a file of aes's own, where no other line can begin like one."""

import re
from typing import NamedTuple

from aes.core.errors import AesError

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
