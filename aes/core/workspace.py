"""A trial's temporary folder: how a case asks for one, and what agents and checks may do in it."""

import os
import shutil
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self

from msgspec import Struct
from pydantic import AfterValidator, Field, model_validator

from aes.core import processes, threads
from aes.core.errors import AesError
from aes.core.fields import Form, Many, Text, Word, typed
from aes.core.text import Variables


def _inside(name: str) -> str:
    path = PureWindowsPath(name)  # Reads both kinds of separator.
    if path.anchor or ".." in path.parts:
        raise ValueError(f'"{name}" leads out of the workspace. Write a relative path without ".."')
    return name


def _has_words(command: str) -> str:
    if not command.strip():
        raise ValueError("the command is empty. Write one, or remove it")
    return command


InnerPath = Annotated[Word, AfterValidator(_inside)]
ShellCommand = Annotated[Word, AfterValidator(_has_words)]


class Contents(Form):
    """Files to put into a workspace."""

    copy_from: Many[Word] = Field(default_factory=list)
    """Paths from the project root. A file keeps its name, and a folder gives what it holds."""
    files: dict[InnerPath, Text] = Field(default_factory=dict)
    """Names, each with its text."""


class WorkspaceForm(Contents):
    """A case's `workspace`. `true` asks for an empty one."""

    setup: Many[ShellCommand] = Field(default_factory=list)
    """Shell commands that run before the agent. If one fails, the trial is an error."""
    teardown: Many[ShellCommand] = Field(default_factory=list)
    """Shell commands that run last, also after a failed setup, a crash, a timeout or Ctrl-C. A failure is a warning."""
    working_dir: InnerPath = "."
    """The folder in which the agent and all commands start. Files are still named from the top."""
    isolation: Literal["none", "docker", "podman"] = "none"
    """`docker` gives each trial a container, with `podman` if there is no `docker`. `podman` asks for that one."""
    image: Annotated[str, Field(pattern=r"^\w\S*$")] | None = None
    """The container's image. It needs `sh` and `tail`."""

    @model_validator(mode="before")
    @classmethod
    def _empty(cls, value: Any) -> Any:
        return {} if typed(value) is True else value

    @model_validator(mode="after")
    def _image_goes_with_isolation(self) -> Self:
        if self.isolation != "none" and not self.image:
            raise ValueError(f"`isolation: {self.isolation}` needs an `image`, such as python:3.12")
        if self.isolation == "none" and self.image:
            raise ValueError("`image` is used only in a container. Add `isolation: docker`")
        return self


class Workspace(Struct):
    """One trial's folder. `runner.workspace` sets it up and removes it."""

    root: Path
    """The temporary folder, from which files are named."""
    path: Path
    """Where the agent and commands start: `working_dir` within the root."""
    project: Path
    engine: str = ""
    """The program that runs this workspace's container. Empty where there is none."""

    def contain(self, command: Sequence[str], env: Variables, folder: str = ".") -> Sequence[str]:
        """Return the command line that runs a program here: as it is, or inside the trial's container.

        `env` holds the variables that the program needs besides those that it inherits. The caller also sets them for
        the process that it starts. This machine's loopback is reachable either way.
        """
        if not self.engine:
            return command
        names = [f"--env={name}" for name in env]  # Values stay off the command line, which others can read.
        return [self.engine, "exec", "-i", f"--workdir={self.path / folder}", *names, self.root.name, *command]

    def fill(self, contents: Contents) -> None:
        """Put files in, over any that are there. Raises `AesError`."""
        try:
            for name in contents.copy_from:
                source = self.project / name
                if not source.exists():
                    raise AesError(f'copy_from: "{name}" does not exist. Give a path from the project root.')
                if self.root.is_relative_to(source.resolve()):
                    raise AesError(f'copy_from: "{name}" holds the workspace itself. Name a folder inside it.')
                self._copy(source.resolve(), Path("" if source.is_dir() else source.name))
            for name, text in contents.files.items():
                self._make_room(Path(name)).write_bytes(text.encode(errors="backslashreplace"))
        except OSError as error:
            raise AesError(f"cannot put files into the workspace: {error}") from None

    async def shell(self, command: str, folder: str = ".", env: Variables | None = None) -> tuple[int, str]:
        """Run a shell command in a folder under `path`, and return its exit code and all that it printed."""
        start = self.path / folder
        if not start.is_dir():
            return 1, f'there is no folder "{start.relative_to(self.root)}" to run in'
        # Python trusts its cache for a file that was edited within a second and kept its size.
        await threads.call(_remove_outdated_bytecode, self.root)
        env = {**(env or {}), "PYTHONDONTWRITEBYTECODE": "1"}
        if not self.engine:  # Programs installed beside aes are found without activating its environment.
            env["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
        shell = ["cmd", "/c"] if os.name == "nt" and not self.engine else ["sh", "-c"]
        done = await processes.run(self.contain([*shell, command], env, folder), start, env)
        return done.returncode, "\n".join(filter(None, (done.stdout.rstrip(), done.stderr.rstrip())))

    def _copy(self, source: Path, name: Path) -> None:
        if source.is_symlink():
            self._make_room(name).symlink_to(source.readlink())
        elif source.is_dir():
            if (self.root / name).is_symlink():
                self._make_room(name)
            (self.root / name).mkdir(exist_ok=True)
            for item in source.iterdir():
                self._copy(item, name / item.name)
        else:
            target = self._make_room(name)
            shutil.copy(source, target)
            target.chmod(target.stat().st_mode | stat.S_IWUSR)

    def _make_room(self, name: Path) -> Path:
        """Clear and return the place for a new file. Nothing is written through a link, which could lead anywhere."""
        if (folder := within(self.root, name.parent)) is None:
            raise AesError(f'cannot write "{name}": a link leads out of the workspace.')
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name.name).unlink(missing_ok=True)
        return folder / name.name


def _remove_outdated_bytecode(root: Path) -> None:
    """Remove what Python cached of a file that has since been written, or moved into place. No link is followed."""
    for folder, _, names in os.walk(root):
        for name in names if os.path.basename(folder) == "__pycache__" else ():
            cached = Path(folder, name)
            with suppress(OSError):
                source = cached.parent.with_name(name.partition(".")[0] + ".py").stat()
                if max(source.st_mtime_ns, source.st_ctime_ns) >= cached.stat().st_mtime_ns:
                    cached.unlink()


def within(root: Path, name: str | Path) -> Path | None:
    """Return a path under the root, or None where a link leads out of it."""
    path = (root / name).resolve()
    return path if path.is_relative_to(root) else None
