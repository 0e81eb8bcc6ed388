"""The tape of one hand-written test, inside a test runner."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aes.capture.current import TapeContext, use_tape_by_default
from aes.capture.policy import Replay, Reuse
from aes.capture.soundness import Unanswered, lost_model_calls, unanswered
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.result import Drift, Source
from aes.core.verdict import Status
from aes.providers.environment import fill_in, replay_variables
from aes.recording.file import DamagedRecording, read_recording, write_recording
from aes.recording.take import Recording, Take, needs_now, take_id
from aes.redaction.redactor import hides_text
from aes.runner.session import Session


class HostedTape:
    """Raises `AesError` for a recording that cannot be replayed, or must not be written over."""

    def __init__(self, session: Session, path: Path) -> None:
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
        self._tape = self._shared.open_trial(Replay(take) if self._source is Source.REPLAY else Reuse(take), self._salt)
        self._status: Status | None = None

    @contextmanager
    def playing(self) -> Iterator[None]:
        """As the process's default, since an async test runs in a context that was copied earlier."""
        with ExitStack() as stack:
            if self._source is Source.REPLAY:
                for name in fill_in(replay_variables([self._old.environment if self._old else None])):
                    stack.callback(os.environ.pop, name, None)
            stack.enter_context(self._session)
            stack.enter_context(use_tape_by_default(TapeContext(self._tape, Channel.AGENT)))
            try:
                yield
            finally:
                self._tape.close()

    def note_ending(self, status: Status | None) -> None:
        """None is a crash, a skip or an interruption, which never replace a recording. A subtest's failure stays."""
        if self._status is not Status.FAILED:
            self._status = status

    def drift(self, *, ended: bool) -> Sequence[Drift]:
        """Why the test is stale so far, whatever it made of the errors."""
        tape = self._tape
        if self._source is not Source.REPLAY:
            return []
        missed = tape.misses.get(Channel.AGENT)
        if not self._old and (missed or self._status):
            return [Drift("there is no recording")]
        if missed:
            return missed
        if self._status is not Status.PASSED:
            return []
        if tape.recorded.status is Status.FAILED and hides_text(tape.exchanges):
            return [Drift("the test failed when it was recorded, and passes on a recording with redacted text")]
        return tape.leftovers() if ended else []

    def save(self) -> None:
        """Save the take, if this is a recording. Raises `AesError` for a test whose calls cannot be trusted."""
        tape = self._tape
        if tape.harness_error and self._status is Status.PASSED:
            raise AesError(tape.redactor.text(tape.harness_error))
        if self._source is not Source.RECORD:
            if self._status is Status.PASSED and (failure := self._unanswered()):
                raise AesError(f"a call was not answered: {tape.redactor.text(str(failure))}")
            return
        lost = self._status and lost_model_calls(tape.recorded.exchanges, tape.exchanges, self._path)
        if problem := self._unanswered() or tape.unrecordable or lost:
            raise AesError(f"not saved: {tape.redactor.text(str(problem))}")
        exchanges = tape.redacted()
        take = Take(
            id=take_id(exchanges),
            at=tape.started.isoformat(timespec="seconds"),
            since=tape.rules.since.isoformat(timespec="seconds"),
            status=self._status,
            saw_children=True,
            exchanges=exchanges,
        )
        if take.status and (take.id, take.status) != (tape.recorded.id, tape.recorded.status):
            self._shared.save()
            write_recording(self._path, Recording(salt=self._salt, environment=needs_now([take]), takes=(take,)))

    def _unanswered(self) -> Unanswered | None:
        return next(unanswered(self._tape, self._tape.exchanges), None) or self._shared.failure()
