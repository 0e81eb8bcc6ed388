"""Setting up a trial's workspace and its container, and removing both afterwards."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aes.capture.tape import WORKSPACE, Tape
from aes.checks.workspace import last_lines
from aes.core import processes, threads
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.text import quote
from aes.core.workspace import Workspace, WorkspaceForm, within
from aes.settings import Settings

_LEAST_SECONDS = 30.0
"""Setup and teardown get this long, however short the agent's time limit is."""
_SETUP_TIME = "setup time"


@asynccontextmanager
async def open_workspace(case: Case, settings: Settings, tape: Tape, timeout: float) -> AsyncIterator[Workspace]:
    """Make the case's workspace for one trial. Raises `AesError` where it cannot be set up."""
    form, timeout = case.workspace or WorkspaceForm(), max(timeout, _LEAST_SECONDS)
    cleanup = AsyncExitStack()
    temporary = tempfile.TemporaryDirectory(prefix="aes-", suffix="-workspace", ignore_cleanup_errors=True)
    root = Path(cleanup.enter_context(temporary)).resolve()
    workspace = Workspace(root, root / form.working_dir, settings.root)
    tape.redactor.add_path(WORKSPACE, str(root))

    async def tear_down() -> None:
        for command in form.teardown:
            if failure := await _failure(workspace, command, timeout):
                tape.warn(f"the teardown command {failure}")

    try:
        await threads.call(workspace.fill, form)
        if within(root, workspace.path) is None or workspace.path.is_file():
            raise AesError(f'working_dir: "{form.working_dir}" is not a folder of the workspace. Name one that is.')
        workspace.path.mkdir(parents=True, exist_ok=True)
        if form.image:
            workspace.engine = _find_engine(form.isolation)
            cleanup.push_async_callback(_end_container, workspace, tape)
            await _start_container(workspace, form.image, timeout)
        cleanup.push_async_callback(tear_down)
        for command in form.setup:
            if failure := await _failure(workspace, command, timeout, _commit_dates(tape)):
                raise AesError(f"the setup command {failure}")
        yield workspace
    finally:
        await threads.to_its_end(cleanup.aclose())


def _commit_dates(tape: Tape) -> dict[str, str]:
    """Return the variables that give a commit of the setup the same id in replay. Older takes were made without."""
    if tape.replays(Channel.AGENT) and _SETUP_TIME not in tape.recorded.recorded_choices:
        return {}
    moment = tape.choice(_SETUP_TIME, tape.started.astimezone().isoformat(timespec="seconds"))
    return dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), moment)


async def _failure(workspace: Workspace, command: str, timeout: float, env: Mapping[str, str] | None = None) -> str:
    """Run a command, and say how it failed, if it did."""
    try:
        code, printed = await asyncio.wait_for(workspace.shell(command, env=env), timeout)
    except TimeoutError:
        return f"{quote(command)} did not end within {timeout:g} s. Raise the case's `timeout`."
    except AesError as error:
        return f"{quote(command)} failed: {error}"
    return f"{quote(command)} ended with exit code {code}{last_lines(printed)}" if code else ""


def _find_engine(isolation: str) -> str:
    for engine in (isolation, "podman"):
        if shutil.which(engine):
            return engine
    raise AesError(f"`isolation: {isolation}` needs a container engine. Install {isolation}, or remove the key.")


async def _start_container(workspace: Workspace, image: str, timeout: float) -> None:
    """Start the container. The workspace has the same path inside, and files made there belong to this user."""
    engine = workspace.engine
    options = [f"--name={workspace.root.name}", "--network=host", f"--volume={workspace.root}:{workspace.root}:z"]
    if hasattr(os, "getuid") and os.getuid():
        options += ["--userns=keep-id"] if engine == "podman" else [f"--user={os.getuid()}:{os.getgid()}"]
        options.append("--env=HOME=/tmp")
    command = [engine, "run", "--detach", *options, "--entrypoint=tail", image, "-f", "/dev/null"]
    try:
        done = await asyncio.wait_for(processes.run(command, workspace.root, {}), timeout)
    except TimeoutError:
        raise AesError(f"{engine} did not start {image} within {timeout:g} s. Pull the image first.") from None
    if done.returncode:
        raise AesError(f"{engine} cannot start a container from {image}{last_lines(done.stderr)}")


async def _end_container(workspace: Workspace, tape: Tape) -> None:
    at_once = ["--time=0"] if workspace.engine == "podman" else []
    command = [workspace.engine, "rm", "--force", *at_once, workspace.root.name]
    try:
        await asyncio.wait_for(processes.run(command, workspace.project, {}), _LEAST_SECONDS)
    except (TimeoutError, AesError):
        tape.warn(f"a container may still be running. End it with: {' '.join(command)}")
