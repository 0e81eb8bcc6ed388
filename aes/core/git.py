"""Running git, and reading files out of it."""

import io
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

GIT_FAILED = (OSError, subprocess.CalledProcessError)
"""What is raised where git is not installed, or refuses."""


def run_git(folder: Path, *arguments: str, given: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
    """Return what git prints, with `env` added to its environment. Raises one of `GIT_FAILED`."""
    command = ["git", "--literal-pathspecs", *arguments]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, cwd=folder, env=environment, input=given, capture_output=True, check=True).stdout


def blob_texts(folder: Path, blobs: Sequence[bytes]) -> list[str | None]:
    """Return the text of each of git's ids, or None where the clone lacks it. Raises one of `GIT_FAILED`."""
    stream = io.BytesIO(run_git(folder, "cat-file", "--batch", given=b"".join(blob + b"\n" for blob in blobs)))
    texts = []
    for _ in blobs:  # Each comes as a line that ends in its size, its bytes, and a line break.
        size = stream.readline().split()[-1]
        texts.append(stream.read(int(size) + 1).decode("utf-8-sig", "replace") if size.isdigit() else None)
    return texts
