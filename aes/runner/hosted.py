"""The tape of one hand-written test that uses the `aes_tape` fixture. The test is concluded as a trial is."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from aes.capture.current import TapeContext, use_tape, use_tape_by_default
from aes.capture.policy import LenientReplay, Reuse
from aes.capture.soundness import lost_model_calls, unsound_take
from aes.checks.judging import Judgement
from aes.core.exchange import Channel
from aes.core.problem import Problem, ProblemKind
from aes.core.result import Key, Source, Trial
from aes.core.verdict import Status
from aes.providers.environment import fill_in, replay_variables
from aes.recording.file import DamagedRecording, read_recording, write_recording
from aes.recording.take import Recording, Take, needs_now
from aes.redaction.redactor import hide_texts, hides_text
from aes.runner.conclude import Conclusion, conclude, unjudged
from aes.runner.session import Session

_PASSES_ON_REDACTED_TEXT = "the test failed when it was recorded, and passes on a recording with redacted text"


def _marks_in(take: Take) -> set[str]:
    return {repr(exchange.marks) for exchange in take.exchanges}


class HostedTape:
    """Raises `AesError` for a recording that cannot be replayed, or must not be written over."""

    def __init__(self, session: Session, key: Key, path: Path) -> None:
        self._session = session
        self._shared = session.resources.shared
        self._source = session.options.source
        self._path = path
        try:
            self._old = None if self._source is Source.LIVE else read_recording(path)
        except DamagedRecording:
            if self._source is Source.REPLAY:
                raise
            self._old = None
        self._salt = self._old.salt if self._old else secrets.token_hex(8)
        take = self._old.takes[0] if self._old else Take()
        policy = LenientReplay(take) if self._source is Source.REPLAY else Reuse(take)
        self._tape = self._shared.group.open_tape(policy, self._salt, key)
        self._status: Status | None = None

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Put every call on this tape. Afterwards, wait for the test's processes and threads as a trial does."""
        with ExitStack() as stack:
            if self._source is Source.REPLAY:
                for name in fill_in(replay_variables([self._old.environment if self._old else None])):
                    stack.callback(os.environ.pop, name, None)
            stack.enter_context(self._session)
            context = TapeContext(self._tape, Channel.AGENT, is_a_test=True)
            stack.enter_context(use_tape(context))
            stack.enter_context(use_tape_by_default(context))  # An async test may run in a context copied earlier.
            stack.callback(self._tape.stop)
            yield
            self._session.complete(self._end())

    async def _end(self) -> None:
        await self._tape.finish_children()
        self._tape.stop()
        await self._shared.group.wait_for_threads()

    def note_ending(self, status: Status | None) -> None:
        """None is a crash, a skip or an interruption, which never replace a recording. A subtest's failure stays."""
        if self._status is not Status.FAILED:
            self._status = status

    def so_far(self) -> Trial:
        """Return the test's result while its tape is open. A miss makes it stale, whatever it made of the error."""
        return self._conclude(list(self._tape.problems)).trial

    @property
    def failure_is_new(self) -> bool:
        """Whether a failure of the test is neither that of its recording, nor due to a call that was refused."""
        return self._tape.recorded.status is Status.PASSED and not self._tape.is_stale

    def finish(self) -> Trial:
        """Close the tape, save the take if this is a recording and nothing forbids it, and return the result."""
        log = self._tape.close()
        problems = list(log.problems)
        is_saving = self._source is Source.RECORD
        if log.is_replay:
            problems += unsound_take(log.exchanges, log.recorded, log.rules)
        if is_saving and self._status:
            problems += lost_model_calls(log.recorded.exchanges, log.exchanges, self._path)
        if self._status is not Status.PASSED and not is_saving:  # The test ended early, and pytest says why.
            problems = [problem for problem in problems if problem.kind in (ProblemKind.CHANGED_CALL, ProblemKind.MISS)]
        conclusion = self._conclude(problems, saving=is_saving)
        if is_saving and self._status and conclusion.may_be_saved:
            take = replace(log.take(), status=self._status)
            is_sent_otherwise = log.paid and _marks_in(take) != _marks_in(log.recorded)
            if is_sent_otherwise or (take.id, take.status) != (log.recorded.id, log.recorded.status):
                self._shared.save()
                write_recording(self._path, Recording(salt=self._salt, environment=needs_now([take]), takes=(take,)))
        return conclusion.trial

    def _conclude(self, problems: list[Problem], *, saving: bool = False) -> Conclusion:
        tape = self._tape
        if self._source is Source.REPLAY:
            if not self._old and (tape.is_stale or self._status):
                problems.append(Problem(ProblemKind.NO_RECORDING, "there is no recording"))
            is_fixed = self._status is Status.PASSED and tape.recorded.status is Status.FAILED
            if is_fixed and hides_text(tape.exchanges):
                problems.append(Problem(ProblemKind.UNSOUND_TAKE, _PASSES_ON_REDACTED_TEXT))
        judgement = Judgement(self._status or Status.SKIPPED, None, "")
        conclusion = conclude(unjudged(self._source), problems, judgement=judgement, saving=saving)
        return replace(conclusion, trial=hide_texts(conclusion.trial, tape.redactor))
