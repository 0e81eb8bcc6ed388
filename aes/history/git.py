"""The baseline and the recordings as git has them: at a commit, or on the two sides of a merge."""

import contextlib
import functools
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from aes.core.conflicts import Versions, has_markers
from aes.core.errors import AesError
from aes.core.git import GIT_FAILED, blob_texts, run_git
from aes.core.result import Key
from aes.gate.baseline import Baseline
from aes.history.baseline import baseline_path, parse_baseline
from aes.recording.file import DamagedRecording, parse_recording, refuse_mixed
from aes.recording.take import Recording
from aes.settings import Settings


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
                recording = parse_recording(text, Path(self._shown(path)))
                head = json.loads(text)
                if head["format"] == 1:
                    refuse_mixed(recording, self._settings.recordings_path / path, text, self._shown(path))
            except DamagedRecording as error:
                damaged.append(error)
                continue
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
