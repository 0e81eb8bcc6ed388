"""Writes conversations as a new suite: with their logged answers as recordings, or as inputs for an agent."""

import json
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from aes.agents.loading import NO_AGENT
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.commands.importing.conversation import Conversation, LoggedTurn
from aes.core.errors import AesError
from aes.core.exchange import Channel, Reply
from aes.core.files import shown, write_text
from aes.core.text import JsonObject, as_text, map_strings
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


def new_suite(name: str, settings: Settings) -> str:
    """The name, made fit for a file. Raises `AesError` where a suite has it."""
    suite = re.sub(r"[^\w-]+", "-", name).strip("-_") or "imported"
    path = case_file(suite, settings)
    namesakes = [path.with_suffix(suffix) for suffix in (".yaml", ".yml", ".json", ".py", ".md")]
    if taken := [other for other in (*namesakes, settings.recordings_path / suite) if other.exists()]:
        raise AesError(f'the suite "{suite}" exists already ({shown(taken[0])}). Choose another name with --suite.')
    return suite


def write_suite(
    suite: str, conversations: Sequence[Conversation], settings: Settings, *, for_agent: bool
) -> Counter[str]:
    """Write the suite, redacted. If anything fails or is interrupted, nothing is left.

    Returns each thing that could not be read, with the number of cases that it is in.
    """
    rules = Rules(settings)
    rules.secrets.read_environment()
    # A credential that one conversation shows to be one is then hidden in all of them.
    learning = Tape(rules, Live()).redactor
    for conversation in conversations:
        for turn in conversation.turns:
            learning.learn(answer_request(None), _reply(turn))

    ids: dict[str, int] = {}
    lines = [_FOR_AGENT if for_agent else _WITH_ANSWERS]
    unread = Counter[str]()
    try:
        for conversation in conversations:
            salt = secrets.token_hex(8)
            tape = Tape(rules, Live(), salt=salt)
            redactor = tape.redactor.without(path=PROJECT)
            case_id = _unique_id(HIDDEN.sub("redacted", redactor.text(_storable(conversation.name))), ids)
            messages = [redactor.value(_storable(turn.message)) for turn in conversation.turns]
            lines.append(f"  - id: {_scalar(case_id)}\n    turns:\n")
            lines += [f"      - user: {_scalar(message)}\n" for message in messages]
            if for_agent:
                lines += _first_expect(conversation, redactor)
            else:
                key = (suite, case_id)
                recording = Recording(salt=salt, takes=(_take(conversation.turns, messages, tape),))
                write_recording(recording_path(settings.recordings_path, key), recording, key)
            unread.update({redactor.text(step.what) for turn in conversation.turns for step in turn.unread})
        write_text(case_file(suite, settings), lines)
    except BaseException:
        shutil.rmtree(settings.recordings_path / suite, ignore_errors=True)  # `new_suite` saw that it was not there.
        raise
    return unread


def _unique_id(name: str, uses: dict[str, int]) -> str:
    """The name, or if it is taken `name~2` and so on. `uses` holds the ids so far, each with its last number."""
    case_id = name
    while case_id in uses:
        uses[name] += 1
        case_id = f"{name}~{uses[name]}"
    uses[case_id] = 1
    return case_id


def case_file(suite: str, settings: Settings) -> Path:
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
    history: list[JsonObject] = []
    for number, (message, turn) in enumerate(zip(messages, turns, strict=True), 1):
        tape.turn = number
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
    spots = [BlindSpot(f"aes could not read {step.what}", remedy) for step in dict.fromkeys(turn.unread)]
    spots.append(_NO_MODEL_CALLS)
    seen = {call.name for call in turn.tool_calls}
    answer = as_text(turn.output)
    for text in (as_text(message.content) for message in turn.model_messages if message.content):
        written = calls_in_text(text, answer, seen, has_native_tools=bool(seen))
        spots += [replace(spot, remedy="Log the tools' own calls too") for spot in written]
    response = Response("" if turn.output is None else turn.output, calls)
    return Reply(json=answer_reply(with_blind_spots(response, spots)))


def _storable(value: Any) -> Any:
    """The value without lone surrogates and infinities. A case file holds neither, so nor may its recording."""
    whole_characters = map_strings(value, lambda text: re.sub("[\ud800-\udfff]", "\ufffd", text))
    return json.loads(json.dumps(whole_characters), parse_constant=str)


def _scalar(value: Any) -> str:
    """The value as one line of YAML: its JSON, with the characters escaped that YAML would read differently."""
    text = json.dumps(_storable(value), ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", text)
