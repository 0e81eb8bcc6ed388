"""Logged messages as steps, in whichever shape they were logged.

Logs mix shapes, even within one message, so each part is read by its own kind. A kind that is not known here is
`Unread`: only what is known to call no tool may be passed over.
"""

import json
import re
from typing import Any

from pydantic.alias_generators import to_camel

from aes.commands.importing import decoded, langchain
from aes.commands.importing.conversation import Answer, LeftOut, Question, Result, Step, Unread
from aes.core.fields import as_list
from aes.core.text import as_text, clip
from aes.core.transcript import ToolCall
from aes.providers.api import arguments_of, result_of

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
_TEXT = {"text", "input_text", "output_text", "refusal"}
_NOT_SAID = {"thinking", "redacted_thinking", "reasoning", "reasoningContent", "cachePoint", "step-start", "empty"}
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document)(_url)?|inlineData|fileData|blob|uri|media")
_PLAIN_CALLS = {"tool_call", "tool-call", "invalid_tool_call", "toolName"}
_PLAIN_RESULTS = {"tool_call_response", "tool-result"}
_ANNOTATIONS = {"thought", "thoughtSignature", "videoMetadata", "partMetadata", "mediaResolution", "toolCallId"}
"""Keys that a part without a `type` may have beside the one that says what it is."""

_NO_CONTENT = Unread("a message whose content was not logged")
_ARGUMENT_KEYS = ("arguments", "args", "input", "tool_input")
_CALL_KEYS = ("tool_calls", "toolCalls", "function_call")
_READ_KEYS = {*_CALL_KEYS, "invalid_tool_calls", "tool_call_chunks", "tool_call_id"}
_STOPPED_FOR_A_CALL = re.compile(r"tool[-_](calls?|use)|function_call")
_MENTIONS_A_CALL = re.compile(r"""(?i)["'<](tool|function)[-_]?(calls?|use)\\*(?:>|["'](?!:\s*(null|None|\[\])))""")


def is_message(value: Any) -> bool:
    """Whether this is a message, or an item of the Responses API. An agent's own data may have a `role` too."""
    if not isinstance(value, dict):
        return False
    parts = [part for part in as_list(value.get("parts")) if isinstance(part, dict)]
    if any(_kind(part) in ("text", "functionCall", "functionResponse") for part in parts):
        return True
    if "role" in value:
        is_known_role = str(value["role"]).lower() in _ROLES
        keys = ("content", "parts", *_CALL_KEYS) if is_known_role else ("content", *_CALL_KEYS)
        return value["role"] == "assistant" or not value.keys().isdisjoint(keys)
    kind = str(value.get("type"))
    if decoded.is_responses_item(kind):
        return not value.keys().isdisjoint(("call_id", "status", "arguments"))
    return kind == "reasoning" or langchain.as_message(value) is not None


def parsed(value: Any) -> Any:
    """Tracing tools store data as JSON text, and some do so twice. Any other text stays as it is."""
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        try:
            value = json.loads(value, parse_constant=str)
        except ValueError:
            break
    return value


def read_prompt(value: Any) -> list[Step]:
    """What was put to a model or an agent: text, messages, a request that holds them, or any other data."""
    value = parsed(value)
    if isinstance(value, dict) and not is_message(value):
        for key in ("messages", "contents", "new_message", "input", "prompt"):
            if holds_messages(value.get(key)) or isinstance(value.get(key), str):
                return read_prompt(value[key])
    if holds_messages(value):
        return read_messages(as_list(value), "user")
    return [] if value in (None, "", [], {}) else [Question(value)]


def read_reply(value: Any) -> list[Step]:
    """What came back: text, messages, a provider's whole response, or any other data."""
    data = parsed(value)
    if data is None:
        return []
    if (steps := read_response(data)) is not None:
        return steps
    is_cut_short = isinstance(data, str) and re.match(r'\s*\[?\s*\{\s*"', data)
    if is_cut_short or _MENTIONS_A_CALL.search(as_text(data)):
        return [Answer(data), Unread("an answer that may hold a tool call")]
    return [Answer(data)]


def read_response(body: Any) -> list[Step] | None:
    """The steps of a message, or of a response that holds some. None where this is neither."""
    if holds_messages(body):
        return read_messages(as_list(body), "assistant")
    if isinstance(body, list) and body and all(isinstance(part, dict) and "toolName" in part for part in body):
        return [step for part in body for step in _plain_call(part)]
    if not isinstance(body, dict):
        return None
    if isinstance(choices := body.get("choices") or body.get("candidates"), list):
        return _read_choices(choices)
    for key in ("message", "messages", "content", "output"):
        if (steps := read_response(body.get(key))) is not None:
            return steps + _missing_call(body, steps)
    return None


def _read_choices(choices: list[Any]) -> list[Step] | None:
    """The answer is the first choice's, but the agent may have acted on any."""
    each = [read_response(choice) for choice in choices]
    if each[0] is None:
        return None
    others = [step for steps in each[1:] for step in steps or () if not isinstance(step, Answer)]
    return each[0] + [step for step in others if step not in each[0]]


def holds_messages(value: Any) -> bool:
    return any(map(is_message, as_list(value)))


def read_messages(messages: list[Any], default_role: str) -> list[Step]:
    return [step for message in messages for step in read_message(message, default_role)]


def read_message(message: Any, default_role: str) -> list[Step]:
    if isinstance(message, str):
        message = {"content": message}
    message = langchain.as_message(message) or message
    if "role" not in message and "type" in message:
        return _read_part(message)
    written_role = str(message.get("role") or default_role)
    role = _ROLES.get(written_role.strip().lower())
    if role == "system":
        return []
    if role is None:
        return [Unread(f'a message with the role "{clip(written_role, 80)}"')]

    content = message["parts"] if message.get("parts") is not None else message.get("content")
    parts = [step for part in as_list(content) for step in _read_part(part)]
    if role == "tool" and not any(isinstance(step, Result) for step in parts):
        call_id = message.get("tool_call_id") or ""
        return [Result(result_of(content), str(call_id), str(message.get("name") or ""))]
    text = "".join(as_text(step.content) for step in parts if isinstance(step, Answer))
    steps: list[Step] = [step for step in parts if not isinstance(step, Answer)]
    steps += _calls_beside(message, steps)
    steps += _missing_call(message, steps) + _unknown_keys(message)
    if role == "assistant":
        return [Answer(text or message.get("refusal") or ""), *steps]
    if any(isinstance(step, Result) for step in steps):  # Here the agent speaks in the user's role.
        return [*steps, LeftOut("text beside a tool's result")] if text else steps
    if content is None or (_NO_CONTENT in steps and not text):
        return [*steps, _NO_CONTENT]
    return [Question(text), *steps]


def _calls_beside(message: dict[str, Any], in_content: list[Step]) -> list[Step]:
    """The calls under a message's own keys. LangChain repeats there those of the content."""
    written = [call for key in _CALL_KEYS for call in as_list(parsed(message.get(key)))]
    steps: list[Step] = []
    for call in written + langchain.tool_calls(message):
        kind = next((key for key in ("function", "custom") if call.get(key)), None)
        steps += decoded.tool_steps(call, kind) if kind else _plain_call(call)
    known = {(step.id, step.name) for step in in_content if isinstance(step, ToolCall) and step.id}
    return [step for step in steps if not isinstance(step, ToolCall) or (step.id, step.name) not in known]


def _missing_call(holder: dict[str, Any], steps: list[Step]) -> list[Step]:
    reasons = [holder.get(key) for key in ("finish_reason", "finishReason", "stop_reason", "stopReason")]
    stopped_for_a_call = any(_STOPPED_FOR_A_CALL.fullmatch(str(reason)) for reason in reasons)
    has_a_call = any(isinstance(step, ToolCall) for step in steps)
    return [Unread("the tool call for which a model stopped")] if stopped_for_a_call and not has_a_call else []


def _unknown_keys(message: dict[str, Any]) -> list[Step]:
    keys = [key for key, value in message.items() if value and key not in _READ_KEYS]
    suspects = [key for key in keys if re.search("(?i)tool|function|action|call", key)]
    if langchain.hides_calls(message):
        suspects.append("tool_outputs")
    return [Unread(f'a message\'s "{clip(key, 80)}"') for key in suspects]


def _read_part(part: Any) -> list[Step]:
    """Text comes back as an `Answer`, whoever said it."""
    if not isinstance(part, dict):
        return [Answer(as_text(part))]
    kind = _kind(part)
    if kind in _NOT_SAID or (kind == "text" and part.get("thought")):
        return []
    if kind in _TEXT:
        text = _first(part, "text", "content", "refusal")
        return [_NO_CONTENT if text is None else Answer(text)]
    if kind in _PLAIN_CALLS:
        return _plain_call(part)
    if kind in _PLAIN_RESULTS:
        call_id = _first(part, "id", "toolCallId") or ""
        return [Result(_first(part, "response", "result", "output"), str(call_id), _name(part))]
    if decoded.is_providers(kind):
        return decoded.tool_steps(part, kind)
    if _MEDIA.fullmatch(kind):
        return [LeftOut("an image or a file")]
    return [Unread(f'a part of the kind "{clip(kind, 80)}"')]


def _kind(part: dict[str, Any]) -> str:
    """Gemini and Bedrock name a part by its one key, which SDKs write in either spelling, and among nulls."""
    if part.get("type"):
        return str(part["type"])
    keys = [to_camel(key) if "_" in key else key for key, value in part.items() if value is not None]
    kinds = [key for key in keys if key not in _ANNOTATIONS]
    return "toolName" if "toolName" in kinds else ", ".join(kinds) or "empty"


def _plain_call(call: dict[str, Any]) -> list[Step]:
    """A call as OpenTelemetry, LangChain and most frameworks write one."""
    name = _name(call)
    if not name:
        return [Unread("a tool call without a name")]
    arguments = arguments_of(_first(call, *_ARGUMENT_KEYS))
    call_id = str(_first(call, "id", "toolCallId") or "")
    steps: list[Step] = [ToolCall(name, arguments, call.get("result"), call_id, "result" in call)]
    if call.keys().isdisjoint(_ARGUMENT_KEYS):
        steps.append(Unread(f"the arguments of a call of {name}"))
    return steps


def _name(part: dict[str, Any]) -> str:
    return str(_first(part, "name", "toolName", "tool_name") or "")


def _first(part: dict[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), None)
