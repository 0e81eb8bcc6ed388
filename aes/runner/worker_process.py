"""Talking to a worker process: the batches that it is sent, and the messages that come back.

Its other end is `workers.serve`.
"""

import contextlib
import functools
import pickle
import subprocess
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec
from msgspec import Struct

from aes.core import threads
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.imports import IMPORTED
from aes.core.problem import Problem
from aes.core.processes import end_group
from aes.core.result import CaseResult, Key, Trial
from aes.recording.take import Recording
from aes.runner.options import SessionOptions
from aes.runner.resources import Candidate, Resources
from aes.runner.warm import Fork, Launcher, NeedsNewInterpreter, launcher

Job = Callable[[Resources], Awaitable[Any]]
"""Work for a worker's session. It and its answer are pickled."""


@functools.cache
def _python_case_files() -> list[str]:
    """Return the case files that were imported. All cases are loaded before the first batch is made."""
    return [variables["__file__"] for variables in IMPORTED.own() if "_aes_cases" in variables]


class Batch(Struct, frozen=True):
    options: SessionOptions
    """The options of the run, with a baseline that holds only these cases."""
    cases: Sequence[tuple[int, Case]]
    reruns: Mapping[Key, int] | None = None
    jobs: Sequence[Job] | None = None
    """If given, the cases' agents are imported, and these are run in place of the cases."""
    open_session: Callable[["Batch"], Any] | None = None
    """Gives the worker's session as a context manager, where that is not the project's as it is."""
    python_files: Sequence[str] = msgspec.field(default_factory=_python_case_files)
    """The case files to import, for the judges and sentences that they register."""


class BatchEnded(Struct, frozen=True):
    """The last message about a batch that was finished."""

    shared: Recording
    late_calls: dict[Key, Problem]
    """Calls that came after their case, which may have been in an earlier batch."""
    candidates: dict[Key, Candidate]
    answers: Sequence[Any]
    """One for each job."""


class WorkerDied(AesError):
    """The last message about a batch that was not finished."""


Message = CaseResult | tuple[Key, int, Trial] | BatchEnded | AesError
"""A finished case, a finished trial of an unfinished case, or the batch's end."""


@dataclass
class WorkerProcess:
    """A worker on this machine. Both ends are aes, and they exchange pickles over the process's own pipes."""

    variables: Mapping[str, str] = field(default_factory=dict)
    """What to add to the environment that the process starts with."""
    launcher: Launcher = field(default_factory=launcher)
    may_fork: bool = True
    """A fork may prove to differ from a new process once its trials have run. A replay is then made again. Whoever
    has a fork make live trials must check `warm.differs_from_new_process`, and pay for those that are of no use."""
    _process: subprocess.Popen[bytes] | Fork | None = None

    def run(self, batch: Batch) -> Iterator[Message]:
        """Yield the batch's messages, and block between them. A worker that has ended is started anew."""
        process = self._process = self._process or self.launcher.start_worker(self.variables, may_fork=self.may_fork)
        assert process.stdin and process.stdout
        try:
            send(process.stdin, batch)
            while not isinstance(message := pickle.load(process.stdout), BatchEnded | AesError):
                yield message
        except (EOFError, OSError, pickle.UnpicklingError):
            message = None
        if not isinstance(message, BatchEnded):
            self.stop()
        if isinstance(message, NeedsNewInterpreter):
            self.may_fork = False
            yield from self.run(batch)
        else:
            yield message or WorkerDied(f"its worker process ended with code {process.wait()}")

    async def ask(self, batch: Batch) -> Sequence[Any]:
        """Return the answers of the batch's jobs. Raises `AesError` where the worker gives none."""
        *_, last = await threads.call(list, self.run(batch))
        if isinstance(last, BatchEnded):
            return last.answers
        raise last

    def stop(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            with contextlib.suppress(OSError), process.stdin:
                send(process.stdin, None)  # A fork that the agent made here may hold the pipe open.
            with contextlib.suppress(TimeoutError, subprocess.TimeoutExpired):
                process.wait(10)
            end_group(process.pid)


def send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()
