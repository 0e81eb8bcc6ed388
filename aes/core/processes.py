"""Running a program, and killing it and its children when its trial ends."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from aes.core.errors import AesError
from aes.core.text import Variables

MOST_OUTPUT_BYTES = 64 * 2**20


async def run(command: Sequence[str], cwd: Path, env: Variables, stdin: str = "") -> subprocess.CompletedProcess[str]:
    """Run a program to its end, with `env` added to the environment. Cancelling this kills its process group."""
    # Files, not pipes: a pipe stays open for as long as any background child holds it.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        given.write(stdin.encode(errors="backslashreplace"))
        given.seek(0)
        process = await start(command, cwd, env, stdin=given, stdout=out, stderr=err)
        ended = asyncio.ensure_future(process.wait())
        try:
            while not ended.done():
                await asyncio.wait([ended], timeout=0.1)
                if any(os.fstat(file.fileno()).st_size > MOST_OUTPUT_BYTES for file in (out, err)):
                    raise AesError(f'"{command[0]}" printed more than the limit of {MOST_OUTPUT_BYTES // 2**20} MB.')
        finally:
            end_group(process.pid)
            code = await ended
        return subprocess.CompletedProcess(command, code, _read(out), _read(err))


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


async def start(command: Sequence[str], cwd: Path, env: Variables, **streams: Any) -> asyncio.subprocess.Process:
    """Start a program in its own session, for `end_group` to end, with `env` added to the environment."""
    # Windows looks only for a .exe, and npx is npx.cmd.
    found = shutil.which(command[0], path=env.get("PATH")) if sys.platform == "win32" else None
    try:
        return await asyncio.create_subprocess_exec(
            found or command[0], *command[1:], cwd=cwd, env={**os.environ, **env}, start_new_session=True, **streams
        )
    except OSError as error:
        raise AesError(f'cannot start "{command[0]}": {error.strerror}. Check its name and PATH.') from None


def end_group(pid: int) -> None:
    """Kill a process that was started in its own session, and all that it started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
