"""The interface that each model API's module implements, and the helpers that those modules share."""

import functools
import itertools
import json
import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar
from urllib.parse import unquote, urlsplit

from msgspec import Struct, ValidationError, convert, field
from msgspec.structs import replace

from aes.core.exchange import Reply, Request
from aes.core.text import JsonObject, Variables, without
from aes.core.transcript import Message, ModelCall, OfferedTool, OfferedTools, ToolCall, Usage
from aes.providers.events import DROPPED, NO_ANSWER, Malformed, read_content

UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)
"""What a decoder raises on a shape that it does not expect."""
UNPRICED = "unpriced"
"""The unit of a charge for which the price table has no rate, such as an image or a faster tier."""

Charges = dict[str, int]
"""The count of each unit that is billed at another rate than plain tokens, as `calls.price` takes it."""

_ATTACHMENTS = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "audio": "audio",
    "input_audio": "audio",
    "video": "video",
    "video_url": "video",
    "file": "file",
    "input_file": "file",
    "document": "file",
    "inlineData": "file",
    "fileData": "file",
}


class Service(Struct, frozen=True, kw_only=True):
    """A place that serves models, and how its SDKs are set up."""

    hosts: str = ""
    """A pattern for the hosts that serve models and nothing else."""
    other_hosts: str = ""
    """A pattern for the other hosts that take its credential."""
    keys: tuple[str, ...] = ()
    """The variables that may hold its credential, the usual one first."""
    base_url: str = ""
    base_url_variables: tuple[str, ...] = ()
    proxy_path: str = ""
    """Where a trial's proxy serves it to another process. Empty where it does not."""
    versioned_paths: tuple[str, ...] = ()
    """The paths that some SDKs put straight after the base URL, where others put `/v1` first."""
    settings: Variables = {}
    """Other variables that its SDKs read, such as a region, each with a placeholder. Recordings hold their values."""
    addresses: Variables = {}
    """The same for variables whose values are private: an endpoint, a project, a file."""
    variables_in_url: str = ""
    """A pattern for URLs that show set-up which an SDK may have read from a file. Each group is named for the
    variable that replaces that file in replay. An empty group asks for the placeholder."""
    sdk_module: str = ""
    sdk_needs: tuple[str, ...] = ()
    """The variables that this module needs even to build a client, and may have found in a file of the user's."""
    sign_in_urls: str = ""
    """A pattern for the URLs from which its SDKs fetch tokens."""
    keyless: str = ""
    """A pattern for the URLs of calls that its SDKs can make with no key set. Replay then sets `keys[1]`, a token."""
    offline: Variables = {}
    """The variables that keep its SDKs from looking for a cloud's metadata server."""


class Prompt(Struct, frozen=True):
    """What a request asks of a model, in a form that is the same for every API."""

    model: str = ""
    system: str = ""
    messages: tuple[Message, ...] = ()
    tools: OfferedTools = {}
    options: JsonObject = {}
    """The rest of the request, such as the temperature."""


class StreamedPart(Struct):
    """A part of an answer while its stream is read: what its first event held, and the deltas since, by kind."""

    start: JsonObject = {}
    deltas: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))


class Api(ABC):
    """The decoder of one model API. An instance holds no state.

    A method may assume the API's shapes, and raise one of `UNREADABLE` on any other. Such traffic is still
    recorded and replayed, and the transcript says what it lacks.
    """

    name: str
    """Stored in recordings, so it never changes."""
    endpoint: re.Pattern[str]
    """Finds the part of a path that is the same on every server. A group called `model` finds the model."""
    is_chat = True
    """False where the model writes no answer and can call no tool, as with embeddings."""
    services: tuple[Service, ...] = ()
    last_event: re.Pattern[str] | None = None
    """Finds the server-sent event after which SDKs close a stream without reading on."""
    history_path = "messages"
    """The field of a request that lists its messages. With `.key` where tool results are parts of a message."""
    stored_history_fields: tuple[str, ...] = ()
    """The fields with which a request names messages that the provider holds, in place of sending them."""
    cached_fields: tuple[str, ...] = ()
    """The fields of a request that its provider's prompt cache depends on, in the order in which it reads them."""
    cache_markers: tuple[str, ...] = ("cache_control",)
    """The keys that only say where a cached part ends."""
    good_stops: tuple[str, ...] = ()
    """The stop reasons, in lower case, of a model that has finished. With any other, an empty answer is none."""
    defaults: ClassVar[JsonObject] = {}
    """The values that equal leaving a field out, and that the API never refuses, by their dotted paths in a request.

    A sampling option is never among them: its default belongs to the server or the model.
    """
    labels: ClassVar[JsonObject] = {}
    """The fields that only label a request, with the type that the API accepts. No model sees them."""
    billing_fields: tuple[str, ...] = ()
    """The options that change a call's price, speed or storage, and never its answer."""
    accepts_null = False
    """Whether null, in any optional field of a request, equals leaving it out."""
    counted_headers: tuple[str, ...] = ()
    """The headers that can change its answer, so that they are matched wherever their values came from."""
    streamed_answer = ""
    """A pattern for the dotted paths, in a stream's event, of text that a client joins even from several blocks."""
    streamed_texts: tuple[str, ...] = ()
    """Such a pattern for each other text that `assemble` joins, within one block, choice or tool call."""
    part_keys: tuple[str, ...] = ()
    """The keys that mark a stream's event as one that holds only a part of the answer."""
    empty_answer: ClassVar[JsonObject] = {}
    """What a body or an event holds where the model said nothing and called no tool, by dotted path."""

    # Requests

    @abstractmethod
    def accepts(self, body: JsonObject) -> bool:
        """Whether a request to `endpoint` is for a model, and not for another service with a path like it."""

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """As `accepts`, for a request with no body or with a form."""
        return False

    def model(self, request: Request) -> str:
        """The model that a request names, in its body or its URL."""
        if in_body := as_object(request.body).get("model"):
            return str(in_body)
        found = self.endpoint.search(path_of(request))
        return (found and found.groupdict().get("model")) or ""

    def read_prompt(self, request: Request, body: JsonObject) -> Prompt:
        """Read a request. `body` is its JSON."""
        return Prompt(self.model(request), options=without(dict(body), "model"))

    def read_messages(self, messages: list[JsonObject]) -> Iterable[Message]:
        """Read a conversation in this API's form, system messages included."""
        return ()

    def answered_call(self, item: JsonObject) -> str:
        """For a tool result at `history_path`, the id of its call, or else its tool's name. Empty for other items."""
        return ""

    def without_defaults(self, body: JsonObject) -> JsonObject:
        """A request's body without the fields that cannot change the answer."""
        if self.accepts_null:
            body = {name: value for name, value in body.items() if value is not None}
        for path, kind in self.labels.items():
            body = _replaced(body, path, functools.partial(_is_of_type, kind), DROPPED)
        for path, default in self.defaults.items():
            if body.get("tools") or path not in ("tool_choice", "parallel_tool_calls"):  # Alone, they are refused.
                body = _replaced(body, path, functools.partial(_equals, default), DROPPED)
        return body

    def comparable(self, body: JsonObject) -> JsonObject:
        """A request's body with each run of tool results sorted in the order of their calls.

        Results that neither id nor name tells apart keep their order. Where the provider holds the calls, their ids
        came from it and are the same in every replay, so those results are sorted by id.
        """
        history, _, key = self.history_path.partition(".")
        if not isinstance(items := body[history], list):
            return body
        calls = [call for message in self.read_messages(items) for call in message.tool_calls]
        places = {name: place for place, call in enumerate(calls) for name in (call.name, call.id) if name}
        if not key:
            return body | {history: _in_call_order(items, self.answered_call, places)}

        def sorted_within(message: JsonObject) -> JsonObject:
            has_parts = isinstance(message.get(key), list)
            return message | {key: _in_call_order(message[key], self.answered_call, places)} if has_parts else message

        def first_answered(message: JsonObject) -> str:
            parts = message.get(key)
            only_results = isinstance(parts, list) and parts and all(map(self.answered_call, parts))
            return self.answered_call(message[key][0]) if only_results else ""

        # Results may share a message, or each have one.
        return body | {history: _in_call_order(map(sorted_within, items), first_answered, places)}

    # Replies

    def read_body(self, request: Request, reply: Reply) -> JsonObject:
        """The reply's JSON, or for a stream what `assemble` makes of it. Raises `Malformed`."""
        content = read_content(reply)
        if isinstance(content, list):
            return self.assemble(request, content)
        wanted_stream = as_object(request.body).get("stream") is True
        if wanted_stream and self.last_event and not self.error(content):
            raise Malformed("a stream was asked for, and the response is none")  # An SDK finds no event in it.
        return content

    def assemble(self, request: Request, events: list[JsonObject]) -> JsonObject:
        """The body that a stream would have had unstreamed, with `"cut": True` if its answer did not end."""
        raise Malformed(NO_ANSWER)

    def error(self, body: JsonObject) -> Any:
        """The error that a body reports, as text or as an object with a `message`."""
        return body.get("error")

    def is_pending(self, request: Request, body: JsonObject) -> bool:
        """Whether the answer is still to come, in the reply to a later request."""
        return False

    def is_other_api(self, request: Request, reply: Reply) -> bool:
        """Whether the reply shows that the server speaks another API, or a dialect that aes does not know."""
        return False

    @abstractmethod
    def has_answer(self, body: JsonObject) -> bool:
        """Whether there is positive evidence that the model ran. `good_stops` decides whether it finished."""

    @abstractmethod
    def read_answer(self, request: Request, body: JsonObject) -> ModelCall:
        """Read all that a body holds, even if it was cut short. The caller sets `error`."""

    def extra_charges(self, request: Request, body: JsonObject) -> Charges:
        """What is billed at other rates than those of plain tokens. Unless a decoder says, the bill is unknown."""
        return {UNPRICED: 1}

    # Replies that went wrong, for `breakage`. An event is one of a stream, or a whole body.

    def failure(self, status: int, message: str) -> Reply:
        """The provider's own reply with the status 429, 500 or 503. Most servers copy OpenAI's."""
        is_limit = status == 429
        kind = "requests" if is_limit else "server_error"
        error = {"message": message, "type": kind, "param": None, "code": "rate_limit_exceeded" if is_limit else None}
        return json_reply(status, {"error": error})

    def without_answer(self, event: JsonObject) -> JsonObject | None:
        """The event as if the model had said nothing and called no tool. It may be altered in place. None drops it."""
        for path, empty in self.empty_answer.items():
            event = _replaced(event, path, bool, empty)
        return None if has_any(event, *self.part_keys) else event


def _replaced(value: Any, path: str, applies: Callable[[Any], bool], new: Any) -> Any:
    """A copy with the field at a dotted path replaced, or `DROPPED`, if that applies. A list stands for its items."""
    name, _, rest = path.partition(".")
    if isinstance(value, list):
        return [_replaced(item, path, applies, new) for item in value]
    if not isinstance(value, dict) or name not in value or not (rest or applies(value[name])):
        return value
    field = _replaced(value[name], rest, applies, new) if rest else new
    return without(value, name) if field is DROPPED else value | {name: field}


def _equals(default: Any, value: Any) -> bool:
    return type(value) is type(default) and value == default


def _is_of_type(kind: Any, value: Any) -> bool:
    try:
        convert(value, kind)
    except ValidationError:
        return False
    return True


def _in_call_order(
    items: Iterable[JsonObject], answered_call: Callable[[JsonObject], str], places: dict[str, int]
) -> list[JsonObject]:
    ordered = []
    for _, run in itertools.groupby(items, lambda item: bool(answered_call(item))):
        ordered += sorted(run, key=lambda item: (places.get(answered_call(item), math.inf), answered_call(item)))
    return ordered


def path_of(request: Request) -> str:
    return unquote(urlsplit(request.url).path)


# Reading JSON. APIs leave out an empty value or send null for it, and logs may hold anything.


def dig(data: Any, path: str) -> Any:
    """The value at a path such as `usage.input_tokens`. None where a key is missing, or an object is null."""
    for key in path.split("."):
        data = data.get(key) if data else None
    return data


def count_at(data: Any, *paths: str) -> Any:
    """The first count at these paths that is not zero, or else 0. APIs leave out a count of zero."""
    return text_at(data, *paths) or 0


def text_at(data: Any, *paths: str) -> Any:
    """The first value at these paths that is not empty, or else an empty string."""
    for path in paths:
        if value := dig(data, path):
            return value
    return ""


def list_at(data: JsonObject, key: str) -> list[Any]:
    return data.get(key) or []


def object_at(data: JsonObject, key: str) -> JsonObject:
    return data.get(key) or {}


def first_value(data: JsonObject, *keys: str) -> Any:
    """The first value under these keys that is not null, or else None. A key may hold dots."""
    return next((data[key] for key in keys if data.get(key) is not None), None)


def as_object(value: Any) -> JsonObject:
    """The value if it is an object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def objects_in(value: Any) -> list[JsonObject]:
    """The objects in a list. Any other value has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def has_any(value: Any, *keys: str) -> bool:
    """Whether this is an object with any of these keys."""
    return not as_object(value).keys().isdisjoint(keys)


def all_have(value: Any, key: str) -> bool:
    """Whether this is a list of objects that each have the key."""
    return isinstance(value, list) and all(key in as_object(item) for item in value)


def with_type(parts: Iterable[JsonObject], *types: str) -> list[JsonObject]:
    """The parts whose `type` is one of these."""
    return [part for part in parts if part.get("type") in types]


def values_at(parts: Iterable[JsonObject], key: str) -> list[Any]:
    """The value under the key in each part, where it is not empty."""
    return [part[key] for part in parts if part.get(key)]


def filled(data: JsonObject, *keys: str) -> JsonObject:
    """The fields that are not empty: of these keys, or of all if none is given."""
    return {key: data[key] for key in keys or data.keys() if data.get(key)}


def usage_at(usage: Any, given: str, output: str) -> Usage:
    """Read token counts as OpenAI's APIs write them, by an API's own names for the input's and the output's."""
    return Usage(
        input_tokens=dig(usage, given),
        output_tokens=dig(usage, output),
        cache_read_tokens=count_at(usage, f"{given}_details.cached_tokens", "prompt_cache_hit_tokens"),
        cache_write_tokens=count_at(usage, f"{given}_details.cache_write_tokens"),
        reasoning_tokens=count_at(usage, f"{output}_details.reasoning_tokens"),
        calls=1,
    )


def with_total(usage: Usage, total: Any) -> Usage:
    """Count as output whatever a reported total has beyond its parts. Some servers leave reasoning out of those."""
    given, output = usage.input_tokens, usage.output_tokens
    if isinstance(given, int) and isinstance(output, int) and type(total) is int and total > given + output:
        return replace(usage, output_tokens=total - given)
    return usage


def json_reply(status: int, body: JsonObject, headers: Mapping[str, str] | None = None) -> Reply:
    return Reply(status, {"content-type": "application/json", **(headers or {})}, "compact", body)


# Messages


def prompt_of(
    *, model: str, system: Iterable[str] = (), messages: Iterable[Message], tools: OfferedTools, options: JsonObject
) -> Prompt:
    """Build a prompt. System messages join `system`, and a result that has only its call's id gets its tool's name."""
    instructions = list(system)
    conversation = []
    tool_names: dict[str, str] = {}
    for message in messages:
        for call in message.tool_calls:
            tool_names[call.id] = call.name
        if message.role == "system":
            instructions.append(message.content)
        elif message.role == "tool" and not message.tool:
            conversation.append(replace(message, tool=tool_names.get(message.call_id, "")))
        else:
            conversation.append(message)
    return Prompt(model, "\n\n".join(instructions), tuple(conversation), tools, options)


def offered_tools(tools: Iterable[JsonObject] | None, schema_path: str = "parameters") -> OfferedTools:
    """Read tool definitions, by name. A provider's own tool may have only a type."""
    return {
        tool.get("name") or tool["type"]: OfferedTool(tool.get("description") or "", dig(tool, schema_path))
        for tool in tools or ()
    }


def blocks_of(content: Any) -> list[JsonObject]:
    """Content as a list of typed blocks. It may also be given as text, or as one block."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [content] if isinstance(content, dict) else content or []


def text_of(content: Any) -> str:
    """The text in a message's content, which is a string or a list of parts."""
    if isinstance(content, list):
        return "".join([part if isinstance(part, str) else part.get("text") or "" for part in content])
    return content or ""


def attachments_of(content: Any) -> tuple[str, ...]:
    """The kinds of the files in a message's content. An API names one by a part's `type`, or by its only key."""
    kinds = []
    for part in objects_in(content):
        for name in (str(part.get("type")), *part):
            if name in _ATTACHMENTS:
                kinds.append(_ATTACHMENTS[name])
                break
    return tuple(kinds)


def result_of(content: Any) -> Any:
    """A tool's result: text where it is all text, and otherwise as it was sent."""
    return text_of(content) if all_have(content, "text") else content


# Tool calls


def arguments_of(raw: Any) -> Any:
    """A tool call's arguments, parsed. Text that is not JSON stays text."""
    if not isinstance(raw, str):
        return {} if raw is None else raw
    try:
        return json.loads(raw or "{}")
    except (ValueError, RecursionError):
        return raw


def agent_call(name: str, arguments: Any, call_id: str | None) -> ToolCall:
    """A call of a tool that the agent is to run. The arguments may still be JSON text."""
    return ToolCall(name, arguments_of(arguments), id=call_id or "")


def provider_call(name: str, arguments: Any, result: Any = None, call_id: str | None = "") -> ToolCall:
    """A call of a tool that the provider runs itself. A result of None means that the reply shows none."""
    return ToolCall(name, arguments, result, call_id or "", answered=result is not None, by_provider=True)


def distinct_calls(alternatives: Iterable[list[ToolCall]]) -> tuple[ToolCall, ...]:
    """The calls of several answers to one request. The agent may act on any, and a call in two counts once."""
    calls: list[ToolCall] = []
    for alternative in alternatives:
        known = [(call.name, call.arguments) for call in calls]
        calls += [call for call in alternative if (call.name, call.arguments) not in known]
    return tuple(calls)


def may_be_tool_call(part: JsonObject) -> bool:
    """Whether a part of an answer, of a kind that its decoder does not know, looks like a tool call."""
    has_call_fields = has_any(part, "name", "input", "arguments", "args", "action", "call_id")
    return has_call_fields or bool(re.search(r"(?i)tool|call|invo[ck]", str(part.get("type"))))
