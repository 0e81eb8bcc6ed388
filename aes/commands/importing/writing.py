"""Conversations as one new suite: with their logged answers as recordings, or as inputs for the project's agent."""

import json
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.agents.loading import NO_AGENT
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.commands.importing.conversation import Conversation, LoggedTurn
from aes.core.errors import AesError
from aes.core.exchange import Channel, Reply
from aes.core.files import shown, write_text
from aes.core.text import as_text, map_strings
from aes.core.transcript import BlindSpot, Hidden, Response, with_blind_spots
from aes.recording.file import recording_path, write_recording
from aes.recording.lookup import Rules
from aes.recording.take import Recording, Take, take_id
from aes.redaction.redactor import HIDDEN, PROJECT, Redactor
from aes.replay import answer_reply, answer_request
from aes.runner.transcribe import calls_in_text
from aes.settings import Settings

_ASK_A_PERSON = "human: Is this a good answer?"
_WITH_ANSWERS = f"""defaults:
  agent: {NO_AGENT}  # The answers were imported. Name an agent to put the same messages to it.
  expect:
    {_ASK_A_PERSON}
cases:
"""
_FOR_AGENT = """# Each `expect` says what the logged agent did. Where that was wrong, write what it should do.
cases:
"""
_NO_MODEL_CALLS = BlindSpot(
    "an imported answer does not list its model calls",
    "Put the messages to your agent with aes import --for-agent",
    (Hidden.MODEL_CALLS,),
)


class Imported(Struct, frozen=True):
    path: Path
    cases: int
    unread: Counter[str]
    """For each thing that could not be read, the number of cases that it is in."""
    left_out: Counter[str]


def new_suite(name: str, settings: Settings) -> str:
    """The name, made fit for a file. Raises `AesError` where a suite has it."""
    suite = re.sub(r"[^\w-]+", "-", name).strip("-_") or "imported"
    path = _case_file(suite, settings)
    namesakes = [path.with_suffix(suffix) for suffix in (".yaml", ".yml", ".json", ".py", ".md")]
    if taken := [other for other in (*namesakes, settings.recordings_path / suite) if other.exists()]:
        raise AesError(f'the suite "{suite}" exists already ({shown(taken[0])}). Choose another name with --suite.')
    return suite


def write_suite(suite: str, conversations: Sequence[Conversation], settings: Settings, *, for_agent: bool) -> Imported:
    """Everything is redacted. If anything fails or is interrupted, nothing is left."""
    rules = Rules(settings)
    rules.secrets.read_environment()
    # A credential that one conversation shows to be one is then hidden in all of them.
    learning = Tape(rules, Live()).redactor
    for conversation in conversations:
        for turn in conversation.turns:
            learning.learn(answer_request(None), _reply(turn))

    ids = _Ids()
    lines = [_FOR_AGENT if for_agent else _WITH_ANSWERS]
    unread = Counter[str]()
    path = _case_file(suite, settings)
    try:
        for conversation in conversations:
            salt = secrets.token_hex(8)
            tape = Tape(rules, Live(), salt=salt)
            redactor = tape.redactor.without(path=PROJECT)
            case_id = ids.unique(HIDDEN.sub("redacted", redactor.text(_as_yaml_holds_it(conversation.name))))
            messages = [redactor.value(_as_yaml_holds_it(turn.message)) for turn in conversation.turns]
            lines.append(f"  - id: {_scalar(case_id)}\n    turns:\n")
            lines += [f"      - user: {_scalar(message)}\n" for message in messages]
            if for_agent:
                lines += _first_expect(conversation, redactor)
            else:
                key = (suite, case_id)
                recording = Recording(salt=salt, takes=(_take(conversation.turns, messages, tape),))
                write_recording(recording_path(settings.recordings_path, key), recording, key)
            unread.update({redactor.text(what) for turn in conversation.turns for what in turn.unread})
        write_text(path, lines)
    except BaseException:
        shutil.rmtree(settings.recordings_path / suite, ignore_errors=True)  # `new_suite` saw that it was not there.
        raise
    left_out = Counter(what for conversation in conversations for what in set(conversation.left_out))
    return Imported(path, len(conversations), unread, left_out)


class _Ids:
    def __init__(self) -> None:
        self._given: set[str] = set()
        self._uses = Counter[str]()

    def unique(self, name: str) -> str:
        case_id = name
        while case_id in self._given:
            self._uses[name] += 1
            case_id = f"{name}~{self._uses[name] + 1}"
        self._given.add(case_id)
        return case_id


def _case_file(suite: str, settings: Settings) -> Path:
    return settings.root / settings.cases / f"{suite}.yaml"


def _first_expect(conversation: Conversation, redactor: Redactor) -> Iterator[str]:
    names = dict.fromkeys(redactor.text(call.name) for turn in conversation.turns for call in turn.tool_calls)
    yield "    expect:\n"
    if names:
        yield f"      tools: {{required: {_scalar(list(names))}}}\n"
    elif all(turn.is_answered and not turn.unread for turn in conversation.turns):
        yield "      tools: {max_calls: 0}\n"
    else:
        yield f"      {_ASK_A_PERSON}\n"


def _take(turns: Sequence[LoggedTurn], messages: Sequence[Any], tape: Tape) -> Take:
    history: list[dict[str, Any]] = []
    for number, (message, turn) in enumerate(zip(messages, turns, strict=True), 1):
        tape.begin_turn(number)
        exchange, _ = tape.play(Channel.AGENT, answer_request(message, history))
        exchange.reply = _reply(turn)
        answer = as_text(exchange.reply.json["output"])
        history += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]
    exchanges = tape.redacted()
    answers = tuple(exchange.reply.json["output"] for exchange in exchanges)
    return Take(id=take_id(exchanges), answers=answers, exchanges=exchanges)


def _reply(turn: LoggedTurn) -> Reply:
    calls = []
    for call in turn.tool_calls:
        reported = {"id": call.id, "name": call.name, "arguments": call.arguments}
        calls.append(reported | {"result": call.result} if call.answered else reported)
    remedy = "Import a log that holds it, or put the messages to your agent with --for-agent"
    spots = [BlindSpot(f"aes could not read {what}", remedy) for what in turn.unread]
    spots.append(_NO_MODEL_CALLS)
    seen = {call.name for call in turn.tool_calls}
    for text in turn.texts:
        written = calls_in_text(text, as_text(turn.output), seen, has_native_tools=bool(seen))
        spots += [replace(spot, remedy="Log the tools' own calls too") for spot in written]
    response = Response("" if turn.output is None else turn.output, calls)
    return Reply(json=answer_reply(with_blind_spots(response, spots)))


def _as_yaml_holds_it(value: Any) -> Any:
    """A case file can hold neither half a surrogate pair nor an infinite number, and its recording must match it."""
    whole_characters = map_strings(value, lambda text: re.sub("[\ud800-\udfff]", "\ufffd", text))
    return json.loads(json.dumps(whole_characters), parse_constant=str)


def _scalar(value: Any) -> str:
    """JSON is YAML, once the characters that YAML reads otherwise are escaped."""
    text = json.dumps(_as_yaml_holds_it(value), ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", text)
