"""The baseline and the recordings as they were at a commit."""

import functools
import io
import json
import subprocess
from pathlib import Path

from aes.data.result import Key
from aes.diff.baseline import Baseline
from aes.errors import AesError
from aes.replay.recording import parse_recording
from aes.replay.take import Recording
from aes.settings import Settings
from aes.store.baseline import baseline_path, parse_baseline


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

    @functools.cached_property
    def recordings(self) -> dict[Key, Recording]:
        paths = [path for path in self._blobs if len(path.parts) > 1]
        found = {}
        for path, text in zip(paths, self._read(paths), strict=True):
            recording = parse_recording(text, Path(self._shown(path)))
            head = json.loads(text)
            key = (head.get("suite", path.parent.as_posix()), head.get("id", path.stem))
            found[key] = recording
        return found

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
        output = self._git("cat-file", "--batch", given=b"".join(self._blobs[path] + b"\n" for path in paths))
        stream = io.BytesIO(output)
        texts = []
        for _ in paths:  # Each comes as a line that ends in its size, its bytes, and a line break.
            size = stream.readline().split()[-1]
            if not size.isdigit():
                raise AesError(f"{self.name}: this clone lacks some of the commit's files. Fetch it again.")
            texts.append(stream.read(int(size) + 1).decode("utf-8-sig", "replace"))
        return texts

    def _git(self, *arguments: str, given: bytes = b"") -> bytes:
        command = ["git", "--literal-pathspecs", *arguments]
        try:
            return subprocess.run(command, cwd=self._settings.root, input=given, capture_output=True, check=True).stdout
        except OSError as error:
            raise AesError(f"{self.name}: cannot run git: {error.strerror}. Install it.") from None
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
            unknown = "git knows no such commit. Check the name, or fetch it: a clone in CI is often shallow."
            raise AesError(f"{self.name}: {said or unknown}") from None
