"""A trial's temporary folder, and the container around it."""

import asyncio
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import Struct

from aes.capture.tape import Tape
from aes.checks.workspace import last_lines
from aes.core import processes, threads
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.text import quote
from aes.core.workspace import Contents, Workspace, WorkspaceForm, within
from aes.settings import Settings

_LEAST_SECONDS = 30.0
"""Setup and teardown get this long, however short the agent's time limit is."""
_SETUP_TIME = "setup time"


class Folder(Struct):
    root: Path
    path: Path
    project: Path
    engine: str = ""
    """The program that runs this workspace's container, once that was asked for."""

    def contain(self, command: Sequence[str], env: Mapping[str, str], folder: str = ".") -> Sequence[str]:
        if not self.engine:
            return command
        names = [f"--env={name}" for name in env]  # Values stay off the command line, which others can read.
        return [self.engine, "exec", "-i", f"--workdir={self.path / folder}", *names, self.root.name, *command]

    def fill(self, contents: Contents) -> None:
        try:
            for name in contents.copy_from:
                source = self.project / name
                if not source.exists():
                    raise AesError(f'copy_from: "{name}" does not exist. Give a path from the project root.')
                if self.root.is_relative_to(source.resolve()):
                    raise AesError(f'copy_from: "{name}" holds the workspace itself. Name a folder inside it.')
                for item in source.iterdir() if source.is_dir() else [source.resolve()]:
                    self._copy(item, Path(item.name if source.is_dir() else source.name))
            for name, text in contents.files.items():
                self._cleared(Path(name)).write_bytes(text.encode(errors="backslashreplace"))
        except OSError as error:
            raise AesError(f"cannot put files into the workspace: {error}") from None

    async def shell(self, command: str, folder: str = ".", env: Mapping[str, str] | None = None) -> tuple[int, str]:
        if not (self.path / folder).is_dir():
            return 1, f'there is no folder "{(self.path / folder).relative_to(self.root)}" to run in'
        # Python trusts its cache for a file that was edited within a second and kept its size.
        await threads.call(_remove_outdated_bytecode, self.root)
        env = {**(env or {}), "PYTHONDONTWRITEBYTECODE": "1"}
        if not self.engine:  # Programs installed beside aes are found without activating its environment.
            env["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
        shell = ["cmd", "/c"] if os.name == "nt" and not self.engine else ["sh", "-c"]
        done = await processes.run(self.contain([*shell, command], env, folder), self.path / folder, env)
        return done.code, "\n".join(filter(None, (done.out.rstrip(), done.err.rstrip())))

    def _copy(self, source: Path, name: Path) -> None:
        if source.is_symlink():
            self._cleared(name).symlink_to(source.readlink())
        elif source.is_dir():
            if (self.root / name).is_symlink():
                self._cleared(name)
            (self.root / name).mkdir(exist_ok=True)
            for item in source.iterdir():
                self._copy(item, name / item.name)
        else:
            target = self._cleared(name)
            shutil.copy(source, target)
            target.chmod(target.stat().st_mode | stat.S_IWUSR)

    def _cleared(self, name: Path) -> Path:
        """The place for a new file. Nothing is written through a link, which could lead anywhere."""
        if (folder := within(self.root, name.parent)) is None:
            raise AesError(f'cannot write "{name}": a link leads out of the workspace.')
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name.name).unlink(missing_ok=True)
        return folder / name.name


def _remove_outdated_bytecode(root: Path) -> None:
    """Remove what Python cached of a file that has since been written, or moved into place. No link is followed."""
    for folder, _, names in os.walk(root):
        if os.path.basename(folder) != "__pycache__":
            continue
        for name in names:
            cached = Path(folder, name)
            source = cached.parent.with_name(name.partition(".")[0] + ".py")
            with suppress(OSError):
                status = source.stat()
                if max(status.st_mtime_ns, status.st_ctime_ns) >= cached.stat().st_mtime_ns:
                    cached.unlink()


@asynccontextmanager
async def open_workspace(case: Case, settings: Settings, tape: Tape, timeout: float) -> AsyncIterator[Workspace]:
    """Raises `AesError` where the folder cannot be set up."""
    form, timeout = case.workspace or WorkspaceForm(), max(timeout, _LEAST_SECONDS)
    temporary = tempfile.TemporaryDirectory(prefix="aes-", suffix="-workspace", ignore_cleanup_errors=True)
    root = Path(temporary.name).resolve()
    folder = Folder(root, root / form.working_dir, settings.root)
    tape.hide_workspace(str(root))
    teardown: Sequence[str] = ()

    async def close() -> None:
        try:
            for command in teardown:
                if failure := await _failure(folder, command, timeout):
                    tape.warn(f"the teardown command {failure}")
            if folder.engine:
                await _end_container(folder, tape)
        finally:
            temporary.cleanup()

    try:
        await threads.call(folder.fill, form)
        if within(root, folder.path) is None or folder.path.is_file():
            raise AesError(f'working_dir: "{form.working_dir}" is not a folder of the workspace. Name one that is.')
        folder.path.mkdir(parents=True, exist_ok=True)
        if form.image:
            await _start_container(folder, form.isolation, form.image, timeout)
        teardown = form.teardown
        for command in form.setup:
            if failure := await _failure(folder, command, timeout, _commit_dates(tape)):
                raise AesError(f"the setup command {failure}")
        yield folder
    finally:
        await threads.to_its_end(close())


def _commit_dates(tape: Tape) -> dict[str, str]:
    """So that a commit which the setup makes has the same id in replay. An older take was recorded without them."""
    if tape.replays(Channel.AGENT) and _SETUP_TIME not in tape.recorded.recorded_choices:
        return {}
    moment = tape.pin(_SETUP_TIME, tape.started.isoformat(timespec="seconds"))
    return dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), moment)


async def _failure(folder: Folder, command: str, timeout: float, env: Mapping[str, str] | None = None) -> str:
    """Run a command, and say how it failed, if it did."""
    try:
        async with asyncio.timeout(timeout):
            code, printed = await folder.shell(command, env=env)
    except TimeoutError:
        return f"{quote(command)} did not end within {timeout:g} s. Raise the case's `timeout`."
    except AesError as error:
        return f"{quote(command)} failed: {error}"
    return f"{quote(command)} ended with exit code {code}{last_lines(printed)}" if code else ""


async def _start_container(folder: Folder, isolation: str, image: str, timeout: float) -> None:
    """The folder has the same path inside, and files made there belong to this user."""
    engine = next((name for name in (isolation, "podman") if shutil.which(name)), None)
    if engine is None:
        raise AesError(f"`isolation: {isolation}` needs a container engine. Install {isolation}, or remove the key.")
    options = [f"--name={folder.root.name}", "--network=host", f"--volume={folder.root}:{folder.root}:z"]
    if hasattr(os, "getuid") and os.getuid():
        options += ["--userns=keep-id"] if engine == "podman" else [f"--user={os.getuid()}:{os.getgid()}"]
        options.append("--env=HOME=/tmp")
    folder.engine = engine
    command = [engine, "run", "--detach", *options, "--entrypoint=tail", image, "-f", "/dev/null"]
    try:
        async with asyncio.timeout(timeout):
            done = await processes.run(command, folder.root, {})
    except TimeoutError:
        raise AesError(f"{engine} did not start {image} within {timeout:g} s. Pull the image first.") from None
    if done.code:
        raise AesError(f"{engine} cannot start a container from {image}{last_lines(done.err)}")


async def _end_container(folder: Folder, tape: Tape) -> None:
    at_once = ["--time=0"] if folder.engine == "podman" else []
    command = [folder.engine, "rm", "--force", *at_once, folder.root.name]
    try:
        async with asyncio.timeout(_LEAST_SECONDS):
            await processes.run(command, folder.project, {})
    except (TimeoutError, AesError):
        tape.warn(f"a container may still be running. End it with: {' '.join(command)}")
