"""Cases and tapes inside a test runner, which has the process and asks for one test at a time."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from aes.data.case import Case
from aes.data.exchange import Channel
from aes.data.result import CaseResult, Drift, Run, RunInfo, Source
from aes.data.text import dumps
from aes.data.verdict import Status
from aes.diff.gate import Gate, decide
from aes.errors import AesError
from aes.redaction.redactor import HIDDEN
from aes.replay.current import Track, by_default
from aes.replay.faults import provider_fault
from aes.replay.recording import DamagedRecording, read_recording, recording_files, write_recording
from aes.replay.take import Recording, Take, take_id
from aes.replay.tape import EVERYTHING, Tape
from aes.runner.job import Job
from aes.runner.schedule import run_cases
from aes.runner.trial.harness import Harness
from aes.settings import Settings
from aes.store.runs import find_baseline
from aes.suite.load import load


class HostedCases:
    """The harness is active only while a case runs, so that the tests around it are left alone."""

    def __init__(self, settings: Settings, source: Source | None, paths: Sequence[Path]) -> None:
        recorded = next(recording_files(settings.recordings_path), None)
        source = source or (Source.REPLAY if recorded else Source.LIVE)
        self.harness = Harness(Job(settings, source, find_baseline(None, settings)))
        with self.harness.active(owns_process=True):
            self.cases = load(paths, settings, self.harness.planner)
            self.harness.job = replace(self.harness.job, cases=len(self.cases))
            # Before any test module can import an agent unseen, or without the keys that replay stands in for.
            self.harness.prepare(self.cases)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all cases: an agent's async client is bound to the loop that first used it."""
        return asyncio.new_event_loop()

    def run(self, case: Case) -> tuple[CaseResult, Gate]:
        results = []

        async def deliver(result: CaseResult) -> None:
            results.append(result)

        with self.harness.active(owns_process=True):
            self._loop.run_until_complete(run_cases(self.harness, [(0, case)], deliver))
        job = self.harness.job
        return results[-1], decide(Run(RunInfo("", source=job.source, filtered=True), results[-1:]), job.baseline)

    def close(self) -> None:
        if "_loop" in vars(self):
            self._loop.close()


class HostedTape:
    """The tape of one hand-written test."""

    def __init__(self, harness: Harness, path: Path) -> None:
        self._harness, self._path, self._source = harness, path, harness.job.source
        try:
            self._old = None if self._source is Source.LIVE else read_recording(path)
        except DamagedRecording:
            if self._source is Source.REPLAY:
                raise
            self._old = None
        self._salt = self._old.salt if self._old else secrets.token_hex(8)
        live = () if self._source is Source.REPLAY else EVERYTHING
        self._tape = Tape(harness.rules, self._old.takes[0] if self._old else None, live, salt=self._salt)
        self.status: Status | None = None
        """How the test ended. None for a crash, a skip or an interruption, which never replace a recording."""

    @contextmanager
    def playing(self) -> Iterator[None]:
        """As the process's default, since an async test runs in a context that was copied earlier."""
        with self._harness.active(owns_process=False), by_default(Track(self._tape, Channel.AGENT)):
            self._harness.rules.open_tapes.add(self._tape)
            try:
                yield
            finally:
                self._tape.close()

    def drift(self, *, ended: bool) -> list[Drift]:
        """Why the test is stale so far, whatever it made of the errors."""
        tape = self._tape
        if self._source is not Source.REPLAY:
            return []
        missed = tape.misses.get(Channel.AGENT)
        if not self._old and (missed or self.status):
            return [Drift("there is no recording")]
        if missed:
            return missed
        if self.status is not Status.PASSED:
            return []
        if tape.recorded.status is Status.FAILED and HIDDEN.search(dumps([e.reply for e in tape.exchanges])):
            return [Drift("the test failed when it was recorded, and passes on a recording with redacted text")]
        return tape.leftovers() if ended else []

    def save(self) -> None:
        tape = self._tape
        if self._source is not Source.RECORD:
            return
        if problem := provider_fault(tape) or provider_fault(self._harness.shared.tape) or tape.unrecordable:
            raise AesError(f"not saved: {tape.redactor.text(str(problem))}")
        exchanges = tape.redacted()
        if self.status and (take_id(exchanges), self.status) != (tape.recorded.id, tape.recorded.status):
            at, since = (time.isoformat(timespec="seconds") for time in (tape.started, tape.rules.since))
            take = Take(id=take_id(exchanges), at=at, since=since, status=self.status, exchanges=exchanges)
            self._harness.shared.save()
            write_recording(self._path, Recording(salt=self._salt, takes=(take,)))
