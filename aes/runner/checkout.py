"""A copy of the project's repository at a commit, in a temporary folder. The user's checkout is only read."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from aes.core.errors import AesError
from aes.core.git import run_git

MOST_IGNORED_BYTES = 200 * 2**20
"""Of the files that git ignores, so much is copied, the smallest first."""
_DEPENDENCIES = ("node_modules", "vendor", "site-packages", "__pypackages__", ".pixi", ".tox", ".nox")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_LEFT_OUT = (".aes", ".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache")


class Copy:
    """The repository around `root` at a commit, or with None as the working tree has it.

    Raises one of `GIT_FAILED`.
    """

    def __init__(self, root: Path, commit: str | None) -> None:
        self.checkout = Path(os.fsdecode(run_git(root, "rev-parse", "--show-toplevel")).rstrip("\n")).resolve()
        self._temporary = tempfile.TemporaryDirectory(prefix="aes-version-", ignore_cleanup_errors=True)
        self.scratch = Path(self._temporary.name).resolve()
        """A folder beside the copy, which is removed with it."""
        self.top = self.scratch / "copy" / self.checkout.name
        self.top.mkdir(parents=True)
        self._originals: dict[Path, bytes | None] = {}
        self._changes = 0
        if commit:
            self._check_out(self.checkout, self.top, commit)
        else:
            for path in _listed(self.checkout, "--cached"):
                for file in self._files_in(path):
                    self._copy(file)
        others = _listed(self.checkout, "--others", "--directory", *(("-i", "--exclude-standard") if commit else ()))
        files = sorted((file.lstat().st_size, file) for path in others for file in self._files_in(path))
        self.too_large: list[Path] = []
        """Where the files that were not copied would be."""
        total = 0
        for size, file in files:
            total += size
            if total <= MOST_IGNORED_BYTES:
                self._copy(file)
            else:
                self.too_large.append(self.counterpart(file))
        ignored = _listed(self.checkout, "--others", "--directory", "-i", "--exclude-standard")
        self.unversioned = [self.checkout / ".git", *(path for path in ignored if path.name != "__pycache__")]
        """The paths of the checkout that are the same for every version."""

    def counterpart(self, path: Path) -> Path:
        return self.top / path.relative_to(self.checkout)

    def change(self, files: Mapping[Path, bytes | None]) -> None:
        """Give these files of the checkout other contents in the copy, and undo earlier changes. None removes one."""
        self._changes += 1
        for path, content in {**self._originals, **files}.items():
            file = self.counterpart(path)
            if not file.parent.resolve().is_relative_to(self.top):
                raise AesError(f"aes cannot change {path} in a copy of the project, as it is in a linked folder.")
            self._originals.setdefault(path, file.read_bytes() if file.exists() else None)
            if content is None or file.is_symlink():  # A link may lead to the checkout.
                file.unlink(missing_ok=True)
            if content is not None:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
                os.utime(file, (time.time() + self._changes,) * 2)  # Bytecode is reused for one size and one second.

    def installed_files(self) -> Iterator[Path]:
        """Yield the packages and modules that were installed from the checkout as copies, without `pip install -e`."""
        for package in metadata.distributions():
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            is_from_here = f"{origin.get('url')}/".startswith(f"{self.checkout.as_uri()}/")
            if is_from_here and origin.get("dir_info") in ({}, {"editable": False}) and package.name != "aes":
                tops = {file.parts[0] for file in package.files or () if file.suffix == ".py"} - {".."}
                yield from (Path(str(package.locate_file(top))).resolve() for top in tops)

    def remove(self) -> None:
        self._temporary.cleanup()

    def _check_out(self, repository: Path, target: Path, commit: str) -> None:
        """Write a commit's files, and its submodules', through an index of their own."""
        env = {"GIT_INDEX_FILE": str(self.scratch / "index")}
        plainly = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", "-c", "core.fsmonitor=false")
        run_git(repository, *plainly, "read-tree", commit, env=env)
        run_git(repository, *plainly, "checkout-index", "--all", f"--prefix={target}{os.sep}", env=env)
        for entry in os.fsdecode(run_git(repository, "ls-tree", "-rdz", commit)).split("\0"):
            if entry.startswith("160000 "):
                _, _, pinned, name = entry.split(maxsplit=3)
                if (repository / name / ".git").exists():
                    self._check_out(repository / name, target / name, pinned)

    def _files_in(self, path: Path) -> Iterator[Path]:
        """Yield the files at or under a path that the copy lacks, and link the dependency folders on the way."""
        target = self.counterpart(path)
        is_linked = self.top not in target.parent.resolve().joinpath(path.name).parents
        if path.name in _LEFT_OUT or is_linked or target.is_symlink() or target.is_file():
            return
        if path.is_symlink() or path.is_file():
            yield path
        elif path.name in _DEPENDENCIES or any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS):
            _link(path, target)
        elif path.is_dir() and os.access(path, os.R_OK | os.X_OK):
            target.mkdir(parents=True, exist_ok=True)
            yield from (file for entry in path.iterdir() for file in self._files_in(entry))

    def _copy(self, file: Path) -> None:
        target = self.counterpart(file)
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(target) and os.access(file, os.R_OK):
            shutil.copy2(file, target, follow_symlinks=False)


def _link(source: Path, target: Path) -> None:
    """Link a dependency folder. Node's relative links to the project's own packages then lead to the copy's."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink() and source.name.startswith(("node_modules", "@", ".bin")):
        for entry in source.iterdir():
            _link(entry, target / entry.name)
    elif not os.path.lexists(target):
        target.symlink_to(source.readlink() if source.is_symlink() else source, source.is_dir())


def _listed(checkout: Path, *options: str) -> list[Path]:
    return [checkout / name for name in os.fsdecode(run_git(checkout, "ls-files", "-z", *options)).split("\0") if name]
