"""Recordings of answers alone, for agents whose model calls cannot be seen."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aes.capture.current import current
from aes.capture.policy import Live, Replay
from aes.capture.tape import Tape
from aes.core.errors import Abort, AesError, Miss
from aes.core.exchange import Channel, Kind, Reply, Request
from aes.core.problem import unseen_tool_call
from aes.core.result import Drift
from aes.core.text import jsonable, quote, without
from aes.core.transcript import Response
from aes.recording.file import read_recording, write_recording
from aes.recording.lookup import Rules
from aes.recording.take import Recording, Take, take_id
from aes.settings import load_settings

_NO_TOOL_CALLS = unseen_tool_call(
    "the recorded answer lists no tool calls",
    "Record it as aes.Response(answer, tool_calls=[…]), even if that is empty",
)


def answer_request(message: Any, history: Sequence[dict[str, Any]] = (), context: Any = None) -> Request:
    """Return one turn's question, as a tape holds it."""
    body = {"history": list(history), "input": message}
    if context is not None:
        body["context"] = context
    return Request(Kind.ANSWER, body=jsonable(body))


def answer_reply(response: Response) -> Any:
    """Return the output, and whatever else the agent reported, as JSON data."""
    empty = [name for name in ("tool_calls", "metadata") if not getattr(response, name)]
    reported = {name: value for name, value in vars(response).items() if name == "output" or value is not None}
    return jsonable(without(reported, *empty))


class Recorder:
    """Collects questions and their answers, and saves them as a recording."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._salt = secrets.token_hex(8)
        self._tape = Tape(Rules(load_settings()), Live(), salt=self._salt)

    def record(self, query: Any, answer: Any) -> None:
        response = answer if isinstance(answer, Response) else Response(answer)
        exchange, _ = self._tape.play(Channel.AGENT, answer_request(query))
        says_none: dict[str, Any] = {"tool_calls": []} if response.tool_calls == [] else {}
        exchange.reply = Reply(json=answer_reply(response) | says_none)

    def save(self) -> None:
        exchanges = self._tape.redacted()
        take = Take(id=take_id(exchanges), exchanges=exchanges)
        write_recording(self._path, Recording(salt=self._salt, takes=(take,)))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Replayer":
        recording = read_recording(Path(path))
        if recording is None:
            raise AesError(f"{path}: there is no such recording. Write it with Recorder.save().")
        return Replayer(recording)


class Replayer:
    """An agent that gives recorded answers. A question that was never recorded makes its trial stale."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._rules = Rules(load_settings())
        self._tape = self._rewound()

    def __call__(self, query: Any) -> Any:
        """Return the recorded answer. Several answers to one question come in the order recorded, and then repeat."""
        request = answer_request(query)
        answer = self._play(self._tape, request) or self._play(self._rewound(), request)
        context = current()
        if not answer:
            drift = Drift(f"no answer is recorded for {quote(query)}")
            raise context.tape.refuse(context.channel, drift) if context else Miss(drift.cause)
        if context:
            context.tape.answers_only = True
            if "tool_calls" not in answer:
                context.tape.report(_NO_TOOL_CALLS)
        response = Response(**answer)
        is_output_alone = response in (Response(response.output), Response(response.output, []))
        return response.output if is_output_alone else response

    def _rewound(self) -> Tape:
        return Tape(self._rules, Replay(self._recording.takes[0]), salt=self._recording.salt)

    def _play(self, tape: Tape, request: Request) -> Any:
        """Return the answer on a tape, and go on with that tape. None where it has no answer left."""
        try:
            exchange, _ = tape.play(Channel.AGENT, request)
        except (Miss, Abort):
            return None
        self._tape = tape
        return exchange.reply.json
