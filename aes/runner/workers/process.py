"""A process that runs a share of the cases, and the handle by which another process drives it.

The two ends are both aes, and talk over the child's own pipes. Each worker reads the case files itself,
since cases written in Python hold functions.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from msgspec import Struct

from aes.data.case import Case
from aes.data.result import CaseResult, Key, Trial
from aes.errors import AesError
from aes.replay.take import Recording
from aes.runner.interpreter import tune_interpreter
from aes.runner.job import Job
from aes.runner.schedule import run_cases
from aes.runner.trial import printing
from aes.runner.trial.harness import Harness
from aes.runner.trial.watchdog import STOPPING
from aes.runtime.processes import end_group
from aes.suite.load import load


class Share(Struct, frozen=True):
    job: Job
    """Its baseline holds only these cases."""
    folder: Path
    paths: Sequence[Path]
    cases: dict[Key, tuple[int, str]]
    """Each with its position and fingerprint."""


class Ended(Struct, frozen=True):
    """The last message about a share."""

    shared: Recording
    late: dict[Key, str]
    """Calls that came after their case, which may have been in an earlier share."""


Message = CaseResult | tuple[Key, int, Trial] | Ended
"""A finished case, a finished trial of an unfinished case, or the end."""


class WorkerDied(Exception):
    pass


class WorkerProcess:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, share: Share) -> Iterator[Message]:
        """Blocks between messages. A worker that has died is started anew for the next share."""
        if self._process is None:
            command = [sys.executable, "-P", "-c", "from aes.runner.workers.process import serve; serve()"]
            self._process = subprocess.Popen(
                command, cwd=share.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            _send(process.stdin, share)
            while not isinstance(message := pickle.load(process.stdout), Ended | AesError):
                yield message
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            raise WorkerDied(f"its worker process ended with code {process.wait()}") from None
        if isinstance(message, AesError):
            raise message
        yield message

    def stop(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(10)
            end_group(process.pid)


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _work(share: Share, cases: dict[Key, Case]) -> list[tuple[int, Case]]:
    for key, (_, fingerprint) in share.cases.items():
        if key not in cases or cases[key].fingerprint() != fingerprint:
            raise AesError(
                f"a worker did not load the case {'/'.join(key)} as this process did. Give it the same checkout, "
                "and build Python cases the same way each time: not from a set, a clock or chance."
            )
    return [(position, cases[key]) for key, (position, _) in share.cases.items()]


def serve() -> None:
    """The worker's whole life. It ends when its input does, so it never outlives the process that drives it."""
    inbox, outbox = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    shares: SimpleQueue[Share | None] = SimpleQueue()
    loop = asyncio.new_event_loop()

    def listen() -> None:
        with contextlib.suppress(EOFError):
            while True:
                shares.put(pickle.load(inbox))
        shares.put(None)
        loop.call_soon_threadsafe(lambda: running and running.cancel())
        STOPPING.set()
        threading.Timer(8, os._exit, (1,)).start()

    running: asyncio.Task[None] | None = None
    threading.Thread(target=listen, daemon=True).start()

    async def deliver(result: CaseResult) -> None:
        _send(outbox, result)

    gc.disable()
    try:
        if share := shares.get():
            harness = Harness(share.job)
            harness.on_trial = lambda *trial: _send(outbox, trial)
            with printing.captured(), harness.active(owns_process=True):
                cases = {case.key: case for case in load(share.paths, harness.settings, harness.planner)}
                while share:
                    work = _work(share, cases)
                    harness.allow(share.job)
                    harness.prepare([case for _, case in work])
                    if not gc.isenabled():
                        tune_interpreter(share.job.source)
                    loop.run_until_complete(running := loop.create_task(run_cases(harness, work, deliver)))
                    _send(outbox, Ended(harness.shared.saved, dict(harness.rules.late)))
                    share = shares.get()
    except AesError as error:
        _send(outbox, error)
    except (asyncio.CancelledError, BrokenPipeError):
        pass
    os._exit(0)
