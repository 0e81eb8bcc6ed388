"""A process that runs a batch of the cases, and the handle by which another process drives it.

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
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from msgspec import Struct

from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.processes import end_group
from aes.core.result import CaseResult, Key, Trial
from aes.recording.take import Recording
from aes.runner.options import SessionOptions
from aes.runner.session import Session
from aes.runner.trial.deadline import STOPPING
from aes.runner.trial.resources import Candidate


class Batch(Struct, frozen=True):
    options: SessionOptions
    """Its baseline holds only these cases."""
    folder: Path
    paths: Sequence[Path]
    cases: dict[Key, tuple[int, str]]
    """Each with its position and fingerprint."""
    reruns: Mapping[Key, int] | None = None


class BatchEnded(Struct, frozen=True):
    """The last message about a batch."""

    shared: Recording
    late_calls: dict[Key, str]
    """Calls that came after their case, which may have been in an earlier batch."""
    candidates: dict[Key, Candidate]


Message = CaseResult | tuple[Key, int, Trial] | BatchEnded
"""A finished case, a finished trial of an unfinished case, or the end."""


class WorkerDied(Exception):
    pass


class WorkerProcess:
    """`variables` are added to the environment that the process starts with."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._variables = dict(variables or {})
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, batch: Batch) -> Iterator[Message]:
        """Blocks between messages. A worker that has died is started anew for the next batch."""
        if self._process is None:
            command = [sys.executable, "-P", "-c", "from aes.runner.workers.process import serve; serve()"]
            self._process = subprocess.Popen(
                command,
                cwd=batch.folder,
                env=os.environ | self._variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            _send(process.stdin, batch)
            while not isinstance(message := pickle.load(process.stdout), BatchEnded | AesError):
                yield message
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            raise WorkerDied(f"its worker process ended with code {process.wait()}") from None
        if isinstance(message, AesError):
            raise message
        yield message

    def stop(self) -> None:
        process = self._process
        self._process = None
        if process and process.stdin:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(10)
            end_group(process.pid)


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _work(batch: Batch, cases: dict[Key, Case]) -> list[tuple[int, Case]]:
    for key, (_, fingerprint) in batch.cases.items():
        if key not in cases or cases[key].fingerprint() != fingerprint:
            raise AesError(
                f"a worker did not load the case {'/'.join(key)} as this process did. Give it the same checkout, "
                "and build Python cases the same way each time: not from a set, a clock or chance."
            )
    return [(position, cases[key]) for key, (position, _) in batch.cases.items()]


def serve() -> None:
    """The worker's whole life. It ends when its input does, so it never outlives the process that drives it."""
    inbox = os.fdopen(os.dup(0), "rb")
    outbox = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    batches: SimpleQueue[Batch | None] = SimpleQueue()
    running: asyncio.Task[None] | None = None

    def listen() -> None:
        with contextlib.suppress(EOFError):
            while True:
                batches.put(pickle.load(inbox))
        batches.put(None)
        STOPPING.set()
        if running:
            running.get_loop().call_soon_threadsafe(running.cancel)
        threading.Timer(8, os._exit, (1,)).start()

    async def deliver(result: CaseResult) -> None:
        _send(outbox, result)

    async def run(session: Session, work: list[tuple[int, Case]], reruns: Mapping[Key, int] | None) -> None:
        await session.run(work, deliver, lambda *trial: _send(outbox, trial), reruns)
        shared = session.resources.shared
        _send(outbox, BatchEnded(shared.saved, shared.group.late_calls, session.resources.candidates))
        session.resources.candidates.clear()

    threading.Thread(target=listen, daemon=True).start()
    gc.disable()
    try:
        if batch := batches.get():
            with Session.open(batch.options) as session:
                cases = {case.key: case for case in session.load(batch.paths)}
                while batch:
                    work = _work(batch, cases)
                    session.take_on(batch.options)
                    session.prepare([case for _, case in work])
                    if not gc.isenabled():
                        session.tune_interpreter()
                    running = session.loop.create_task(run(session, work, batch.reruns))
                    if not STOPPING.is_set():
                        session.loop.run_until_complete(running)
                    batch = batches.get()
    except AesError as error:
        _send(outbox, error)
    except (asyncio.CancelledError, BrokenPipeError):
        pass
    os._exit(0)
