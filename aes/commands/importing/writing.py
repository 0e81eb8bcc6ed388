"""Writes conversations as a new suite: with their logged answers as recordings, or as inputs for an agent."""

import json
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from aes.agents.loading import NO_AGENT
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.cases.writing import case_lines
from aes.commands.importing.conversation import Conversation, LoggedTurn
from aes.core.errors import AesError
from aes.core.exchange import Channel, Reply
from aes.core.fields import as_list
from aes.core.files import shown, write_text
from aes.core.text import JsonObject, as_text, map_strings
from aes.core.transcript import BlindSpot, Hidden, Response, with_blind_spots
from aes.providers.api import filled, objects_in
from aes.recording.file import recording_path, write_recording
from aes.recording.lookup import Rules
from aes.recording.take import Recording, Take, take_id
from aes.redaction.redactor import HIDDEN, PROJECT, Redactor
from aes.replay import answer_reply, answer_request
from aes.runner.transcribe import calls_in_text
from aes.settings import Settings

_QUESTION = "Is this a good answer?"
_MOST_WORDS = 5
"""In an expected answer that the agent's must hold word for word. A longer one needs a judge."""
_INSIDE_OTHER_WORDS = re.compile("[A-Za-z]{1,2}")
"""An expected answer such as `B` or `No`, which `contains` would find in nearly any text."""
_WITH_ANSWERS = f"""defaults:
  agent: {NO_AGENT}  # The answers were imported. Name an agent to put the same messages to it.
  expect:
    human: {_QUESTION}
cases:
"""
_FOR_AGENT = """# Each `expect` says what the file expected, or else what the logged agent did. Check that it should.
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
            learning.value([turn.message, turn.output])

    ids: dict[str, int] = {}
    lines = [_FOR_AGENT if for_agent else _WITH_ANSWERS]
    unread = Counter[str]()
    try:
        for conversation in conversations:
            salt = secrets.token_hex(8)
            tape = Tape(rules, Live(), salt=salt)
            redactor = tape.redactor.without(path=PROJECT)
            hide = partial(_as_stored, redactor)
            case_id = _unique_id(HIDDEN.sub("redacted", hide(conversation.name)), ids)
            messages = [hide(turn.message) for turn in conversation.turns]
            case: JsonObject = {"id": case_id}
            if conversation.keys:
                case |= {"input": messages[0]} | {key: hide(value) for key, value in conversation.keys.items()}
            else:
                expected = [_expected(turn, conversation, settings, for_agent) for turn in conversation.turns]
                case["turns"] = [{"user": m, "expect": hide(own)} for m, own in zip(messages, expected, strict=True)]
                case["expect"] = hide(_as_logged(conversation, any(expected))) if for_agent else {}
            lines += case_lines(case)
            if not for_agent:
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
    return settings.cases_path / f"{suite}.yaml"


def _expected(turn: LoggedTurn, conversation: Conversation, settings: Settings, for_agent: bool) -> JsonObject:
    """The checks that a turn's source asks for. What cannot be one is added to the conversation's `left_out`."""
    checks: JsonObject = {}
    answer, calls = turn.expected_answer, turn.expected_calls
    if conversation.is_ideal and for_agent:
        answer, calls = turn.output, (None if turn.unread else turn.tool_calls)
    if calls is not None:
        listed = [{"name": call.name} | filled({"arguments": call.arguments}) for call in calls]
        exactly = filled({"order": listed}) | {"max_calls": len(calls)}
        checks["tools"] = exactly if conversation.is_ideal or not calls else {"required": listed}
    texts = [as_text(each).strip().rstrip(".") for each in as_list(answer) if each != ""]
    if isinstance(answer, dict) or objects_in(answer):
        return checks | {"equals": answer}
    if not texts:
        return checks
    if any(map(_INSIDE_OTHER_WORDS.fullmatch, texts)) and all(map(str.isalnum, texts)):
        ignores_case = "(?i)" if min(map(len, texts)) > 1 else ""
        return checks | {"regex": rf"{ignores_case}(?<![^\W_])({'|'.join(texts)})(?![^\W_])"}
    if all(0 < len(text.split()) <= _MOST_WORDS for text in texts):
        return checks | {"contains_any" if len(texts) > 1 else "contains": texts}
    if settings.judge_model in settings.models or ":" in settings.judge_model:
        return checks | {"reference": "\nOr: ".join(map(as_text, as_list(answer)))}
    conversation.left_out.append("a long expected answer, as no judge model is set up to compare with it")
    question = f"Does the answer agree with this? {' Or: '.join(texts)}"
    return checks | ({"length": {"min": 1}} if calls else {"human": question})


def _as_logged(conversation: Conversation, has_checks: bool) -> JsonObject:
    """The checks of a case whose source expects nothing, or no answer. None of them passes an empty answer."""
    last = conversation.turns[-1]
    if has_checks:
        expects_an_answer = last.output if conversation.is_ideal else last.expected_answer
        return {} if expects_an_answer else {"length": {"min": 1}}
    if any(turn.is_answered for turn in conversation.turns):
        conversation.left_out.append("the logged answers, and the arguments and order of the logged calls")
    names = dict.fromkeys(call.name for turn in conversation.turns for call in turn.tool_calls)
    if names:
        return {"tools": {"required": list(names)}, "length": {"min": 1}}
    called_none = all(turn.is_answered and not turn.unread for turn in conversation.turns)
    return ({"tools": {"max_calls": 0}} if called_none else {}) | {"human": _QUESTION}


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


def _as_stored(redactor: Redactor, value: Any) -> Any:
    """The value redacted, and without lone surrogates and infinities, which a case file cannot hold."""
    whole_characters = map_strings(value, lambda text: re.sub("[\ud800-\udfff]", "\ufffd", text))
    return redactor.value(json.loads(json.dumps(whole_characters), parse_constant=str))
