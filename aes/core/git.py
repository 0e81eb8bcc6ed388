"""Running git, and reading files out of it."""

import hashlib
import io
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from aes.core.text import digest

GIT_FAILED = (OSError, subprocess.CalledProcessError)
"""What is raised where git is not installed, or refuses."""
_SOURCE = re.compile(r"(?i)\.(py|ya?ml|toml|[cm]?[jt]s|sh|j2|jinja2?|baml)$|prompt")
_INSTALLED = re.compile(r"(^|/)(site-packages|node_modules|__pycache__)/")


def run_git(folder: Path, *arguments: str, given: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
    """Return what git prints, with `env` added to its environment. Raises one of `GIT_FAILED`."""
    command = ["git", "--literal-pathspecs", *arguments]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, cwd=folder, env=environment, input=given, capture_output=True, check=True).stdout


def edits_digest(top: Path, inputs: Path, left_out: Path | None) -> str:
    """Return a digest of a checkout's uncommitted edits, or "" if it has none. Raises one of `GIT_FAILED`.

    A file that git does not track may be a report or a log. It counts only if it is code, a prompt or in `inputs`.
    """
    listed = run_git(top, "--no-optional-locks", "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    edited = []
    for entry in sorted(filter(None, os.fsdecode(listed).split("\0")), key=lambda entry: entry[3:]):
        name = entry[3:]
        path = top / name
        is_source = (_SOURCE.search(name) or path.is_relative_to(inputs)) and not _INSTALLED.search(name)
        if (is_source or not entry.startswith("??")) and not (left_out and path.is_relative_to(left_out)):
            edited.append(f"{name} {_content_digest(path)}")
    return digest("\n".join(edited)) if edited else ""


def _content_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # It was deleted, or is a submodule.
        return ""


def blob_texts(folder: Path, blobs: Sequence[bytes]) -> list[str | None]:
    """Return the text of each of git's ids, or None where the clone lacks it. Raises one of `GIT_FAILED`."""
    stream = io.BytesIO(run_git(folder, "cat-file", "--batch", given=b"".join(blob + b"\n" for blob in blobs)))
    texts = []
    for _ in blobs:  # Each comes as a line that ends in its size, its bytes, and a line break.
        size = stream.readline().split()[-1]
        texts.append(stream.read(int(size) + 1).decode("utf-8-sig", "replace") if size.isdigit() else None)
    return texts
