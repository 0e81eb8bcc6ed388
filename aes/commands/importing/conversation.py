"""A logged conversation, and the reading of logged messages into one.

Readers give a list of steps, and `Conversation.add` sorts those into turns. Logs mix shapes, even within one
message, so each part is read by its own kind. A kind that is not known here becomes `Unread`: only what is known to
call no tool may be skipped.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from aes.core.fields import as_list
from aes.core.text import JsonObject, as_text, clip, without
from aes.core.transcript import Message, ToolCall
from aes.providers import DECODERS
from aes.providers.api import (
    UNREADABLE,
    all_have,
    arguments_of,
    as_object,
    dig,
    filled,
    first_value,
    has_any,
    list_at,
    objects_in,
    result_of,
    text_at,
)
from aes.providers.gemini import camel_keys

T = TypeVar("T")


class Unread(Struct, frozen=True):
    """Something that aes could not read, and that may be or hide a tool call."""

    what: str


class LeftOut(Struct, frozen=True):
    """Something that a case cannot hold and that calls no tool, such as an image."""

    what: str


Step = Message | ToolCall | Unread | LeftOut
"""A tool call is a step of its own, after its message. A result names its call by id, by tool or only by order."""
Steps = list[Step]


def of_type(steps: Iterable[Step], kind: type[T]) -> list[T]:
    return [step for step in steps if isinstance(step, kind)]


def role_of(step: Step) -> str:
    """Return a message's role, or "" for any other step."""
    return step.role if isinstance(step, Message) else ""


def with_role(steps: Iterable[Step], role: str) -> list[Message]:
    return [message for message in of_type(steps, Message) if message.role == role]


def without_answers(steps: Iterable[Step]) -> Steps:
    """The steps without what the assistant said. Its tool calls stay."""
    return [step for step in steps if role_of(step) != "assistant"]


def user_messages(steps: Iterable[Step]) -> list[Any]:
    """The content of each message from the user."""
    return [message.content for message in with_role(steps, "user")]


def split_at_last_user_message(steps: Steps) -> tuple[Steps, Steps]:
    """The steps up to and with the user's last message, and those after it."""
    end = max((index + 1 for index, step in enumerate(steps) if role_of(step) == "user"), default=0)
    return steps[:end], steps[end:]


class LoggedTurn(Struct):
    """One message from the user, and what the log says that the agent did about it."""

    message: Any
    output: Any = None
    tool_calls: list[ToolCall] = []
    unread: list[Unread] = []
    model_messages: list[Message] = []
    """All that a model said, in the answer or not. Its text may call a tool."""
    expected_answer: Any = None
    """What a data set says that the answer should be. A list holds answers of which any will do."""
    expected_calls: list[ToolCall] | None = None

    @property
    def is_answered(self) -> bool:
        return self.output is not None or bool(self.tool_calls or self.unread)

    def add(self, steps: Sequence[Step]) -> None:
        """Add what the agent did. The answer is all that it said, so a check also sees the words before a call."""
        for answer in with_role(steps, "assistant"):
            self.output = _joined(self.output, answer.content)
            self.model_messages.append(answer)
        self.tool_calls += of_type(steps, ToolCall)
        self.unread += of_type(steps, Unread)
        if results := with_role(steps, "tool"):
            self._attach(results)

    def confirm(self, calls: Iterable[ToolCall]) -> None:
        """Merge another record of the same calls, such as the tools' own spans. A call that is new is added."""
        unmatched = set(range(len(self.tool_calls)))
        for call in calls:
            index = self._find(call, unmatched)
            if index is None:
                self.tool_calls.append(call)
                if call.arguments is None:
                    self.unread.append(Unread(f"the arguments of a call of {call.name}"))
                continue
            unmatched.discard(index)
            if call.answered:
                self._set_result(index, call.result)

    def _find(self, call: ToolCall, unmatched: set[int]) -> int | None:
        """The index of the same call: by its id, or else by its arguments, or else by its name alone."""
        known = {index: other for index, other in enumerate(self.tool_calls) if other.name == call.name}
        namesakes = [index for index in known if index in unmatched]
        same_id = [index for index in known if call.id and known[index].id == call.id]
        same_arguments = [index for index in namesakes if known[index].arguments == call.arguments]
        could_be = [index for index in namesakes if not (call.id and known[index].id)]
        by_id = [index for index in same_id if index in unmatched] or same_id
        return next(iter(by_id or same_arguments or could_be), None)

    def _attach(self, results: list[Message]) -> None:
        """Give the nth result for an id or a name to the nth such call, so a prompt may repeat earlier results."""
        waiting: dict[tuple[str, str], deque[int]] = defaultdict(deque)
        for index, call in enumerate(self.tool_calls):
            for key in (("id", call.id), ("name", call.name), ("any", "")):
                waiting[key].append(index)
        every_call_has_an_id = ("id", "") not in waiting
        for result in results:
            if result.call_id and (every_call_has_an_id or ("id", result.call_id) in waiting):
                key = ("id", result.call_id)
            else:
                key = ("name", result.tool) if result.tool else ("any", "")
            if waiting.get(key):
                self._set_result(waiting[key].popleft(), result.content)
            else:
                self.unread.append(Unread("the call that a tool's result answers"))

    def _set_result(self, index: int, content: Any) -> None:
        if not self.tool_calls[index].answered:
            self.tool_calls[index] = replace(self.tool_calls[index], result=content, answered=True)


class Conversation(Struct):
    name: str
    turns: list[LoggedTurn] = []
    left_out: list[str] = []
    """What its case cannot hold."""
    is_ideal: bool = False
    """Its turns say what an agent should do, and not what one did."""
    keys: JsonObject = {}
    """Where the source is a test, and no log: its case's keys beside `id` and `input`."""

    def add(self, steps: Sequence[Step]) -> None:
        """Add steps in their order. Before the user's first message, a greeting is dropped, but not a tool call."""
        self.left_out += [step.what for step in of_type(steps, LeftOut)]
        waiting: Steps = []
        for step in steps:
            if isinstance(step, Message) and step.role == "user":
                self._add_to_last_turn(waiting)
                self._add_user_message(step.content)
            elif self.turns or role_of(step) != "assistant":
                waiting.append(step)
        self._add_to_last_turn(waiting)

    def add_turn(self, steps: Sequence[Step]) -> None:
        """Start a turn, even if the last one was not answered. Raises `ValueError` unless the user speaks first."""
        [message] = user_messages(steps[:1])
        self.turns.append(LoggedTurn(message))
        self.add(steps[1:])

    def _add_to_last_turn(self, waiting: Steps) -> None:
        if self.turns:
            self.turns[-1].add(waiting)
            waiting.clear()

    def _add_user_message(self, content: Any) -> None:
        if self.turns and not self.turns[-1].is_answered:
            self.turns[-1].message = _joined(self.turns[-1].message, content)
        else:
            self.turns.append(LoggedTurn(content))


def _joined(first: Any, second: Any) -> Any:
    if first in (None, ""):
        return second
    return first if second == "" else f"{as_text(first)}\n\n{as_text(second)}"


# Reading logged messages

_ROLES = {
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "system": "system",
    "developer": "system",
}
_LANGCHAIN_KINDS = ("human", "ai", "system", "tool", "function", "chat")
"""Each is a key of `_ROLES`, but for a `chat` message, which names its own role."""
_TEXT = {"text", "input_text", "output_text", "refusal"}
_NOT_SAID = {"thinking", "redacted_thinking", "reasoning", "reasoningContent", "cachePoint", "step-start", "empty"}
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document)(_url)?|inlineData|fileData|blob|uri|media")
_PLAIN_CALLS = {"tool_call", "tool-call", "invalid_tool_call", "toolName"}
_PLAIN_RESULTS = {"tool_call_response", "tool-result"}
_ANNOTATIONS = {"thought", "thoughtSignature", "videoMetadata", "partMetadata", "mediaResolution", "toolCallId"}
"""Keys that a part without a `type` may have beside the one that says what it is."""
_PROVIDER_PARTS = {
    "tool_use": ("anthropic-messages", "assistant", "content"),
    "server_tool_use": ("anthropic-messages", "assistant", "content"),
    "mcp_tool_use": ("anthropic-messages", "assistant", "content"),
    "tool_result": ("anthropic-messages", "user", "content"),
    "toolUse": ("bedrock-converse", "assistant", "content"),
    "toolResult": ("bedrock-converse", "user", "content"),
    "functionCall": ("gemini", "model", "parts"),
    "functionResponse": ("gemini", "user", "parts"),
    "function": ("openai-chat", "assistant", "tool_calls"),
    "custom": ("openai-chat", "assistant", "tool_calls"),
}
"""For each kind of part that is a provider's own: its API, and the role and the key of a message that holds one."""
_RESPONSES_ITEMS = ("_call", "_call_output")
"""The endings of the types of the Responses API's tool items."""

NAMELESS_CALL = Unread("a tool call without a name")
_NO_CONTENT = Unread("a message whose content was not logged")
_NAME_KEYS = ("name", "toolName", "tool_name")
_ARGUMENT_KEYS = ("arguments", "args", "input", "tool_input", "input_parameters", "inputParameters")
_CALL_KEYS = ("tool_calls", "toolCalls", "function_call")
_READ_KEYS = {*_CALL_KEYS, "invalid_tool_calls", "tool_call_chunks", "tool_call_id"}
_STOPPED_FOR_A_CALL = re.compile(r"tool[-_](calls?|use)|function_call")
_MENTIONS_A_CALL = re.compile(r"""(?i)["'<](tool|function)[-_]?(calls?|use)\\*(?:>|["'](?!:\s*(null|None|\[\])))""")


def is_message(value: Any) -> bool:
    """Whether this is a message, or an item of the Responses API. An agent's own data may have a `role` too."""
    if not isinstance(value, dict):
        return False
    parts = objects_in(as_list(value.get("parts")))
    if any(_kind(part) in ("text", "functionCall", "functionResponse") for part in parts):
        return True
    if "role" in value:
        is_known_role = str(value["role"]).lower() in _ROLES
        has_content = has_any(value, "content", *_CALL_KEYS) or (is_known_role and "parts" in value)
        return value["role"] == "assistant" or has_content
    kind = str(value.get("type"))
    if kind.endswith(_RESPONSES_ITEMS):
        return has_any(value, "call_id", "status", "arguments")
    return kind == "reasoning" or _from_langchain(value) is not None


def parse_json(value: Any) -> Any:
    """Parse JSON text, repeatedly, as some tracing tools encode data twice. Any other value stays as it is."""
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        try:
            value = json.loads(value, parse_constant=str)
        except ValueError:
            break
    return value


def read_prompt(value: Any) -> Steps:
    """Read what a model or an agent was asked: text, messages, a request that holds them, or any other data."""
    value = parse_json(value)
    if isinstance(value, dict) and not is_message(value):
        for held in map(value.get, ("messages", "contents", "new_message", "input", "prompt")):
            if holds_messages(held) or isinstance(held, str):
                return read_prompt(held)
    if holds_messages(value):
        return [step for message in as_list(value) for step in read_message(message, "user")]
    return [] if value in (None, "", [], {}) else [Message("user", value)]


def read_reply(value: Any) -> Steps:
    """Read what came back: text, messages, a provider's whole response, or any other data."""
    data = parse_json(value)
    if data is None:
        return []
    if (steps := read_response(data)) is not None:
        return steps
    is_cut_short = isinstance(data, str) and re.match(r'\s*\[?\s*\{\s*"', data)
    if is_cut_short or _MENTIONS_A_CALL.search(as_text(data)):
        return [Message("assistant", data), Unread("an answer that may hold a tool call")]
    return [Message("assistant", data)]


def read_response(body: Any) -> Steps | None:
    """The steps of a message, or of a response that holds some. None where this is neither."""
    if holds_messages(body):
        return [step for message in as_list(body) for step in read_message(message)]
    if body and all_have(body, "toolName"):
        return [step for part in body for step in _plain_call(part)]
    if not isinstance(body, dict):
        return None
    if isinstance(choices := body.get("choices") or body.get("candidates"), list):
        return _read_choices(choices)
    for key in ("message", "messages", "content", "output"):
        if (steps := read_response(body.get(key))) is not None:
            return steps + _missing_call(body, steps)
    return None


def _read_choices(choices: list[Any]) -> Steps | None:
    """The first choice's answer, and the tool calls of all, as the agent may have acted on any."""
    first, *rest = map(read_response, choices)
    if first is None:
        return None
    others = [step for steps in rest for step in without_answers(steps or ())]
    return first + [step for step in others if step not in first]


def holds_messages(value: Any) -> bool:
    return any(map(is_message, as_list(value)))


def read_message(message: Any, default_role: str = "assistant") -> Steps:
    """Read one message in any known shape. A system message gives no steps."""
    if isinstance(message, str):
        message = {"content": message}
    message = _from_langchain(message) or message
    if "role" not in message and "type" in message:
        return _read_part(message)
    written_role = str(message.get("role") or default_role)
    role = _ROLES.get(written_role.strip().lower())
    if role == "system":
        return []
    if role is None:
        return [Unread(f'a message with the role "{clip(written_role, 80)}"')]

    content = first_value(message, "parts", "content")
    parts = [step for part in as_list(content) for step in _read_part(part)]
    if role == "tool" and not with_role(parts, "tool"):
        return [Message("tool", result_of(content), first_text(message, "tool_call_id"), first_text(message, "name"))]
    text = "".join(as_text(step.content) for step in with_role(parts, "assistant"))
    steps = without_answers(parts)
    steps += _calls_beside(message, steps)
    steps += _missing_call(message, steps) + _unknown_keys(message)
    if role == "assistant":
        return [Message("assistant", text or message.get("refusal") or ""), *steps]
    if with_role(steps, "tool"):  # Here the agent speaks in the user's role.
        return [*steps, LeftOut("text beside a tool's result")] if text else steps
    if content is None or (_NO_CONTENT in steps and not text):
        return [*steps, _NO_CONTENT]
    return [Message("user", text), *steps]


def _calls_beside(message: JsonObject, in_content: Steps) -> Steps:
    """The calls under a message's own keys. LangChain repeats there those of the content."""
    written = [call for key in _CALL_KEYS for call in as_list(parse_json(message.get(key)))]
    steps: Steps = []
    for call in written + _langchain_calls(message):
        kinds = list(filled(call, "function", "custom"))
        steps += _provider_part(call, kinds[0]) if kinds else _plain_call(call)
    known = {(step.id, step.name) for step in of_type(in_content, ToolCall) if step.id}
    return [step for step in steps if not isinstance(step, ToolCall) or (step.id, step.name) not in known]


def _missing_call(holder: JsonObject, steps: Steps) -> Steps:
    """A blind spot, where a model stopped in order to call a tool and the steps hold no call."""
    reasons = map(holder.get, ("finish_reason", "finishReason", "stop_reason", "stopReason"))
    stopped_for_a_call = any(_STOPPED_FOR_A_CALL.fullmatch(str(reason)) for reason in reasons)
    return (
        [Unread("the tool call for which a model stopped")]
        if stopped_for_a_call and not of_type(steps, ToolCall)
        else []
    )


def _unknown_keys(message: JsonObject) -> Steps:
    """A blind spot for each key of a message that is not read, and whose name suggests a tool call."""
    suspects = [key for key in without(filled(message), *_READ_KEYS) if re.search("(?i)tool|function|action|call", key)]
    if dig(message, "additional_kwargs.tool_outputs"):  # LangChain lists the provider's own tools apart.
        suspects.append("tool_outputs")
    return [Unread(f'a message\'s "{clip(key, 80)}"') for key in suspects]


def _read_part(part: Any) -> Steps:
    """Read one part of a message. Text comes back in the assistant's role, whoever said it."""
    if not isinstance(part, dict):
        return [Message("assistant", as_text(part))]
    kind = _kind(part)
    if kind in _NOT_SAID or (kind == "text" and part.get("thought")):
        return []
    if kind in _TEXT:
        text = first_value(part, "text", "content", "refusal")
        return [_NO_CONTENT if text is None else Message("assistant", text)]
    if kind in _PLAIN_CALLS:
        return _plain_call(part)
    if kind in _PLAIN_RESULTS:
        result = first_value(part, "response", "result", "output")
        return [Message("tool", result, first_text(part, "id", "toolCallId"), first_text(part, *_NAME_KEYS))]
    if kind in _PROVIDER_PARTS or kind.endswith(_RESPONSES_ITEMS):
        return _provider_part(part, kind)
    if _MEDIA.fullmatch(kind):
        return [LeftOut("an image or a file")]
    return [Unread(f'a part of the kind "{clip(kind, 80)}"')]


def _kind(part: JsonObject) -> str:
    """A part's type. Gemini and Bedrock name it by its one key, which SDKs write in either spelling, among nulls."""
    if part.get("type"):
        return str(part["type"])
    given = camel_keys({key: value for key, value in part.items() if value is not None})
    kinds = without(given, *_ANNOTATIONS)
    return "toolName" if "toolName" in kinds else ", ".join(kinds) or "empty"


def _plain_call(call: JsonObject) -> Steps:
    """A call as OpenTelemetry, LangChain and most frameworks write one."""
    name = first_text(call, *_NAME_KEYS)
    if not name:
        return [NAMELESS_CALL]
    read = ToolCall(
        name=name,
        arguments=arguments_of(first_value(call, *_ARGUMENT_KEYS)),
        result=call.get("result"),
        id=first_text(call, "id", "toolCallId"),
        answered="result" in call,
    )
    return [read] if has_any(call, *_ARGUMENT_KEYS) else [read, Unread(f"the arguments of a call of {name}")]


def _provider_part(part: JsonObject, kind: str) -> Steps:
    """A tool call or a result in a provider's own shape, read by that provider's decoder."""
    api, role, key = _PROVIDER_PARTS.get(kind, ("openai-responses", "", ""))
    try:
        steps = steps_of(DECODERS[api].read_messages([{"role": role, key: [part]} if key else part]))
    except UNREADABLE:
        steps = []
    found = [step for step in steps if role_of(step) == "tool" or (isinstance(step, ToolCall) and step.name)]
    return found or [Unread(f'a part of the kind "{kind}"')]


def steps_of(messages: Iterable[Message]) -> Steps:
    """The steps of messages that a decoder read. Any role but the user's and a tool's counts as the assistant's."""
    steps: Steps = []
    for message in messages:
        role = message.role if message.role in ("user", "tool") else "assistant"
        steps.append(Message(role, message.content, str(message.call_id), message.tool))
        if role == "assistant":
            steps += [replace(call, name=str(call.name), id=str(call.id)) for call in message.tool_calls]
    return steps


def first_text(data: JsonObject, *keys: str) -> str:
    """As `first_value`, for a name or an id: always text, and empty where there is none."""
    return str(first_value(data, *keys) or "")


# LangChain's messages, as `dumpd`, `messages_to_dict` and `model_dump` write them


def _from_langchain(value: JsonObject) -> JsonObject | None:
    """The same message with a `role`, or None where this is none of LangChain's."""
    if value.get("type") == "constructor" and isinstance(value.get("id"), list) and value["id"]:
        kind = value["id"][-1]
        fields = as_object(value.get("kwargs"))
    else:
        kind = value.get("type")
        fields = value["data"] if isinstance(value.get("data"), dict) else value
    kind = re.sub("Message(Chunk)?$", "", str(kind)).lower()
    if kind not in _LANGCHAIN_KINDS or "content" not in fields:
        return None
    return fields | {"role": fields.get("role") if kind == "chat" else kind}


def _langchain_calls(message: JsonObject) -> list[Any]:
    """The calls that LangChain keeps beside `tool_calls`: those that it could not parse, and the provider's own."""
    if filled(message, "invalid_tool_calls", "tool_calls"):
        return list(list_at(message, "invalid_tool_calls"))
    if call := dig(message, "additional_kwargs.function_call"):
        return [call]
    return list(text_at(message, "additional_kwargs.tool_calls", "tool_call_chunks"))
