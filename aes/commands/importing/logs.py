"""The sources that log whole conversations: messages or pairs, Google ADK's eval sets, and vcrpy's cassettes."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.alias_generators import to_snake

from aes import providers
from aes.capture.http import decompress, reply_body, request_of
from aes.commands.importing.conversation import (
    NAMELESS_CALL,
    Conversation,
    Step,
    Steps,
    Unread,
    holds_messages,
    of_type,
    parse_json,
    read_message,
    read_prompt,
    read_reply,
    read_response,
    role_of,
    split_at_last_user_message,
    steps_of,
    user_messages,
    with_role,
    without_answers,
)
from aes.commands.importing.entries import Entry, ImportResult
from aes.core.exchange import Exchange, Reply, Request
from aes.core.fields import as_list
from aes.core.text import JsonObject, clip
from aes.core.transcript import Message, ToolCall
from aes.providers.api import (
    as_object,
    dig,
    filled,
    first_value,
    has_any,
    list_at,
    object_at,
    objects_in,
    text_at,
)

# Conversations, requests with their responses, and inputs with their outputs

NEEDS = "needs `messages` with a user's message and an answer, or `input` and `output`. Or add --for-agent."

_MESSAGES = ("messages", "conversation", "trajectory", "traj", "contents", "input")
_INPUTS = ("input", "prompt", "question", "query", "instruction")
_OUTPUTS = ("output", "response", "answer", "completion", "actual_output", "actualoutput")
_CALLS = ("tool_calls", "tools_called", "toolscalled")
_EXPECTED_ANSWER = re.compile(
    r"expected|ideal|reference|gold|target|ground[_ ]?truths?"
    r"|(expected|ideal|reference|gold(en)?|correct)[_ ]?(output|answer|response)s?"
)
_EXPECTED_CALLS = re.compile(r"expected[_ ]?tool(s|[_ ]?calls)")
_MAY_BE_EXPECTED = re.compile(r".*(expect|assert|rubric|criteri|context|reference|label|solution|must).*")


def is_log(value: Any) -> bool:
    if isinstance(value, dict):
        return has_any(_lower_keys(value), "request", *_MESSAGES, *_INPUTS)
    return holds_messages(value)


def read_logs(entries: Sequence[Entry], imported: ImportResult) -> None:
    for entry in entries:
        with imported.reading(entry, NEEDS):
            fields = _lower_keys(entry.value) if isinstance(entry.value, dict) else {"messages": entry.value}
            has_an_id = fields.get("id") not in (None, "")
            conversation = Conversation(str(fields["id"]) if has_an_id else entry.name)
            conversation.add(_log_steps(fields, imported))
            _add_expected(conversation, fields)
            imported.add(conversation, entry)


def _add_expected(conversation: Conversation, fields: JsonObject) -> None:
    """Give the last turn what a data set's row expects of it, and name what a case has no place for."""
    for turn in conversation.turns[-1:]:
        for key, value in fields.items():
            if value in (None, "") or (value == [] and not _EXPECTED_CALLS.fullmatch(key)):
                continue
            if _EXPECTED_ANSWER.fullmatch(key) and turn.expected_answer is None:
                turn.expected_answer = parse_json(value)
            elif _EXPECTED_CALLS.fullmatch(key) and (calls := _expected_calls(value)) is not None:
                turn.expected_calls = calls
            elif _MAY_BE_EXPECTED.fullmatch(key):
                conversation.left_out.append(f"`{clip(key, 80)}`")


def _expected_calls(written: Any) -> list[ToolCall] | None:
    """Read a row's expected calls. None if one has no name, since the rest would then ask for something else."""
    steps = _listed_calls(written)
    return None if NAMELESS_CALL in steps else of_type(steps, ToolCall)


def _listed_calls(written: Any) -> Steps:
    """Read a row's list of calls. A call may be a name alone, and a table's cell may list such names."""
    calls = parse_json(written)
    calls = re.findall(r"[^,;|\s]+", calls) if isinstance(calls, str) else as_list(calls)
    return read_message({"tool_calls": [{"name": call} if isinstance(call, str) else call for call in calls]})


def _streamed(events: Any, request: JsonObject) -> Steps:
    """The answer in a list of a stream's events, as Bedrock logs one."""
    api = "anthropic-messages" if as_object(events[0]).get("type") == "message_start" else "bedrock-invoke"
    reply = Reply(200, {"content-type": "application/json"}, "compact", events)
    return _reply_steps(Exchange(request=Request(method="POST", api=api, body=request), reply=reply))


def _lower_keys(entry: dict[Any, Any]) -> JsonObject:
    return {str(key).strip().lower(): value for key, value in entry.items()}


def _log_steps(fields: JsonObject, imported: ImportResult) -> Steps:
    # Bedrock's invocation logs hold the two bodies a level down.
    request = as_object(fields.get("input")).get("inputBodyJson") or fields.get("request")
    output = first_value(fields, *_OUTPUTS)
    body = as_object(output).get("outputBodyJson")
    output = body or output
    if not isinstance(request, dict):
        request = fields
    written = (parse_json(request.get(key)) for key in _MESSAGES)
    history = next(filter(holds_messages, written), None)
    is_streamed = body and isinstance(body, list)
    response = _streamed(body, request) if is_streamed else read_response(parse_json(output))
    question = first_value(request, *_INPUTS, "contents", "inputText")
    calls = first_value(fields, *_CALLS)
    if history is None and (question is None or (output is None and imported.needs_answers)):
        raise ValueError("half a pair")

    steps: Steps = [Message("user", question)] if history is None else read_prompt(history)
    if response is not None:
        steps += response
    elif output is not None and not with_role(split_at_last_user_message(steps)[1], "assistant"):
        steps.append(Message("assistant", output))
        if calls in (None, ""):
            steps.append(Unread("the tool calls, which a bare output does not list"))
    elif output is not None and role_of(steps[-1]) != "assistant":
        # An output that follows the last answer repeats it, or is the expected one, and so is not read.
        steps += read_reply(output)
    return steps + _listed_calls(calls) if calls else steps


# Google ADK's eval sets, and the lists of queries that came before them

_EVAL_CASES = ("eval_cases", "evalCases")
_UNLISTED = Unread("the tool calls, which the eval case does not list")


def is_eval_set(value: Any) -> bool:
    return has_any(value, *_EVAL_CASES) or _is_queries(value) or _is_queries(as_object(value).get("data"))


def read_eval_sets(entries: Sequence[Entry], imported: ImportResult) -> None:
    for entry in entries:
        with imported.reading(entry, "needs a list of `eval_cases`."):
            cases = entry.items(*_EVAL_CASES) if has_any(entry.value, *_EVAL_CASES) else [entry]
            for number, case in enumerate(cases, 1):
                subject = f"eval case {number}"
                with imported.reading(case, "needs a `conversation`, with `user_content` in each turn.", subject):
                    imported.add(_eval_case(case), case, subject)


def _snake_keys(written: JsonObject) -> JsonObject:
    """The object with its keys in snake case. ADK also reads them in camel case."""
    return {to_snake(str(key)): value for key, value in written.items()}


def _is_queries(value: Any) -> bool:
    return any("expected_tool_use" in turn for turn in objects_in(value))


def _eval_case(entry: Entry) -> Conversation:
    case: JsonObject = {"data": entry.value} if isinstance(entry.value, list) else _snake_keys(entry.value)
    conversation = Conversation(str(text_at(case, "eval_id", "name") or entry.name), is_ideal=True)
    for turn in case["data"] if "data" in case else case["conversation"]:
        conversation.add_turn(list(_query(turn) if "data" in case else _invocation(_snake_keys(turn))))
    for part in (case, *map(_snake_keys, objects_in(case.get("conversation")))):
        conversation.left_out += [f"`{key}`" for key in filled(part, "rubrics", "final_session_state")]
    if text_at(case, "session_input.state", "initial_session", "initial_state"):
        conversation.left_out.append("a session's first state")
    return conversation


def _invocation(turn: JsonObject) -> Iterator[Step]:
    """The steps of one turn of an eval case."""
    yield from read_message(turn["user_content"] | {"role": "user"})
    between = _snake_keys(object_at(turn, "intermediate_data"))
    parts = [{"function_call": call} for call in list_at(between, "tool_uses")]
    parts += [{"function_response": result} for result in list_at(between, "tool_responses")]
    parts += [part for _, said in list_at(between, "intermediate_responses") for part in said]
    for event in list_at(between, "invocation_events"):
        parts += dig(event, "content.parts") or ()
    yield from without_answers(read_message({"parts": parts}))
    if turn.get("final_response"):
        yield from read_message(turn["final_response"] | {"role": "model"})
    if turn.get("intermediate_data") is None:
        yield _UNLISTED


def _query(turn: JsonObject) -> Iterator[Step]:
    """The steps of one turn in the older form."""
    yield Message("user", turn["query"])
    if (expected := turn.get("expected_tool_use")) is None:
        yield _UNLISTED
    elif expected:
        calls = [{"name": call["tool_name"], "args": call.get("tool_input")} for call in expected]
        yield from read_message({"tool_calls": calls})
    if turn.get("reference") is not None:
        yield Message("assistant", turn["reference"])


# vcrpy's cassettes. Their model calls are read as a recording's are, and one cassette is one conversation.


def is_cassette(value: Any) -> bool:
    return has_any(value, "interactions")


def read_cassettes(entries: Sequence[Entry], imported: ImportResult) -> None:
    needs = "needs a `request` with its `method` and `uri`, and a `response` with its status. Its cassette is not read."
    for entry in entries:
        with imported.reading(entry, "needs `interactions`, each with a `request` and a `response`.", "the cassette"):
            interactions = entry.items("interactions")
            exchanges = []
            for number, interaction in enumerate(interactions, 1):
                with imported.reading(interaction, needs, f"interaction {number}"):
                    exchanges.append(_exchange(interaction.value))
            if len(exchanges) == len(interactions):  # One that was not read may hold a tool call.
                imported.add(_cassette(entry.name, exchanges), entry, "the cassette")


def _cassette(name: str, exchanges: list[Exchange]) -> Conversation:
    """Build a conversation from a cassette's model calls.

    A new user message starts a turn, unless the model is waiting for a tool: then it is that tool's own model call.
    """
    conversation = Conversation(name)
    asked: list[Any] = []
    waits_for_a_tool = False
    steps: Steps = []
    unanswered: Steps = []
    last_reply: Steps = []
    for exchange in exchanges:
        reply = _reply_steps(exchange)
        prompt = steps_of((providers.read_prompt(exchange.request) or providers.Prompt()).messages)
        if not reply:
            unanswered = prompt or unanswered
            continue
        if exchange.request.method == "GET":  # It fetches the answer to a request that ran in the background.
            prompt = unanswered
            if reply == last_reply and not unanswered:
                continue
        unanswered = []
        last_reply = reply
        earlier, since = split_at_last_user_message(prompt)
        now_asked = user_messages(prompt)
        continues = now_asked[: len(asked)] == asked
        if now_asked and not continues and waits_for_a_tool:
            reply = without_answers(reply)
        else:
            if now_asked and now_asked != asked:
                steps += earlier[-1:] if asked else prompt
                asked = now_asked
            waits_for_a_tool = bool(of_type(reply, ToolCall))
        steps += reply
        if user_messages(steps) or conversation.turns:
            conversation.add(steps)
            conversation.add(with_role(since, "tool"))
            steps = []
    return conversation


def _reply_steps(exchange: Exchange) -> Steps:
    """What a model answered. Empty where none did."""
    call = providers.read_call(exchange)
    is_media = providers.is_model_call(exchange.request) and not providers.is_chat(exchange.request)
    if call is None or is_media or not 200 <= exchange.reply.status < 300:
        return []
    steps: Steps = [Message("assistant", call.text or call.refusal), *call.tool_calls]
    return [*steps, Unread("a model's response")] if call.error or call.unread else steps


def _exchange(interaction: JsonObject) -> Exchange:
    sent = interaction["request"]
    content, content_type = _body(sent)
    may_poll = sent["method"].upper() == "GET"  # Only its path shows that it fetches a model's answer.
    request = request_of(sent["method"], sent["uri"], {"content-type": content_type}, content, to_provider=may_poll)

    received = interaction["response"]
    content, content_type = _body(received)
    status = int(received.get("status_code") or received["status"]["code"])
    reply = Reply(status, {"content-type": content_type}, **reply_body(content, content_type, whole=True))
    return Exchange(request=request, reply=reply)


def _body(message: JsonObject) -> tuple[bytes, str]:
    """Return a message's body and content type. Their place depends on vcrpy's version and the project's serializer."""
    headers = {
        name.lower(): ", ".join(map(str, as_list(value))) for name, value in object_at(message, "headers").items()
    }
    body = message.get("body", message.get("content"))
    if isinstance(body, dict):
        body = body["string"]
    if "parsed_body" in message:
        body = json.dumps(message["parsed_body"], default=str)
    if isinstance(body, bytes):
        with contextlib.suppress(ValueError):  # vcrpy may have undone it, and left the header.
            body = decompress(body, headers.get("content-encoding", ""))
    else:
        body = (body or "").encode(errors="backslashreplace")
    return body, headers.get("content-type", "")
