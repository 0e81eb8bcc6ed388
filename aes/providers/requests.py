"""What a request is for, and what it asks."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from aes.core.exchange import Kind, Request
from aes.providers import undecoded
from aes.providers.api import UNREADABLE, Api
from aes.providers.prompt import Prompt, PromptMessage, with_tool_names
from aes.providers.registry import DATA_KEYS, DECODERS, ID_KEYS, MODEL_HOSTS, VOLATILE_FIELDS

OTHER = "other"
"""Stands for the API where a model's SDK calls an endpoint that no decoder reads, such as files."""

_OTHER_ENDPOINT = re.compile(r"(?<=/v1)/.*")
_TELLING_PATH = re.compile(
    r"/v1/(messages|responses|embeddings)$|/completions$|enerateContent$|/model/.+/(converse|invoke)"
)
"""Unlike a bare `/messages`, no ordinary service has such a path."""
_SOCKET_PATH = re.compile(r"/(responses|realtime)$|BidiGenerateContent")


def recognise(path: str, body: object, from_model_sdk: bool) -> str:
    """The name of the model API that a request is for, `OTHER`, or an empty string."""
    path = unquote(path)
    for name, api in DECODERS.items():
        if not api.endpoint.search(path):
            continue
        if api.accepts(body) if isinstance(body, dict) else api.accepts_without_json(path, body, from_model_sdk):
            return name
    return OTHER if from_model_sdk and _OTHER_ENDPOINT.search(path) else ""


def api_name(request: Request) -> str:
    """As `request.api`, but also right for a request that was recorded before its API had a decoder."""
    if request.api in DECODERS or request.kind is not Kind.HTTP:
        return request.api
    return recognise(urlsplit(request.url).path, request.body, request.api == OTHER) or request.api


def decoder_of(request: Request) -> Api | None:
    return DECODERS.get(api_name(request))


def endpoint(api: str, path: str) -> str:
    """The path without the part that a base URL sets."""
    match = (DECODERS[api].endpoint if api in DECODERS else _OTHER_ENDPOINT).search(path)
    return match[0] if match else path


def is_model_call(request: Request) -> bool:
    """Whether a request runs a model, by its look, even if no decoder can read it.

    Uploads, lists of models, counts of tokens, moderations and a tool's ordinary REST calls do not.
    """
    if request.kind is not Kind.HTTP or request.method == "DELETE":
        return False
    if decoder_of(request):
        return True
    url = urlsplit(request.url)
    path = unquote(url.path)
    on_model_host = bool(MODEL_HOSTS.fullmatch(url.hostname or ""))
    if request.method != "POST":
        return (on_model_host or url.scheme in ("ws", "wss")) and bool(_SOCKET_PATH.search(path))
    if is_housekeeping(request):
        return False
    if any(api.undecoded_paths.search(path) for api in DECODERS.values()):
        return True
    # OpenAI's conversations only store items. Mistral's, on the same path, are told by their body.
    return undecoded.asks_a_model(path, request.body) or (on_model_host and "/conversations" not in path)


def may_be_model_call(request: Request) -> bool:
    """As `is_model_call`, for a request whose body cannot be seen."""
    path = unquote(urlsplit(request.url).path)
    return is_model_call(request) or (request.method == "POST" and bool(_TELLING_PATH.search(path)))


def is_housekeeping(request: Request) -> bool:
    """Whether the path is one at which providers run no model."""
    path = unquote(urlsplit(request.url).path)
    return any(api.housekeeping_paths.search(path) for api in DECODERS.values())


def is_chat(request: Request) -> bool:
    """Whether a model call can be answered with words or tool calls. One for embeddings or an image cannot."""
    decoder = decoder_of(request)
    return decoder.is_chat if decoder else is_model_call(request)


def read_prompt(request: Request) -> Prompt | None:
    """None where no decoder reads the request."""
    decoder = decoder_of(request)
    try:
        return decoder.read_prompt(request) if decoder else None
    except UNREADABLE:
        return None


def read_messages(messages: Sequence[Any], api: str = "") -> list[PromptMessage]:
    """A conversation in any API's form, or in that of `api`, as messages that belong to no provider.

    System messages are kept. A tool's result is a message, and is also filled in on the call that asked for it.
    Raises `ValueError` where these are no messages.
    """
    try:
        read = with_tool_names((DECODERS.get(api) or _author(messages)).read_messages(list(messages)))
    except UNREADABLE as error:
        raise ValueError("these are not the messages of a model API") from error
    waiting: list[tuple[int, int]] = []
    for place, message in enumerate(read):
        waiting += [(place, number) for number, call in enumerate(message.tool_calls) if not call.by_provider]
        for asked_at, number in waiting if message.role == "tool" else ():
            calls = list(read[asked_at].tool_calls)
            call = calls[number]
            if call.id == message.call_id if call.id and message.call_id else message.tool in (call.name, ""):
                calls[number] = replace(call, result=message.content, answered=True)
                read[asked_at] = replace(read[asked_at], tool_calls=tuple(calls))
                waiting.remove((asked_at, number))
                break
    return read


def _author(messages: Sequence[Any]) -> Api:
    """Later APIs come first, as they borrow the shapes of earlier ones. Plain messages are alike in all."""
    for api in reversed(DECODERS.values()):
        with contextlib.suppress(*UNREADABLE):
            if any(map(api.wrote, messages)):
                return api
    return next(iter(DECODERS.values()))


def with_model(request: Request, name: str) -> Request:
    """The same call of another model, which may be named in the body, the URL or both.

    A request that asks for no answer in words, or that has no place for a model, is returned as it is.
    """
    if not is_chat(request) or not isinstance(request.body, dict):
        return request
    if decoder := decoder_of(request):
        return decoder.with_model(request, name)
    return replace(request, body=request.body | {"model": name}) if "model" in request.body else request


def comparable_body(api: str, body: Any) -> Any:
    """A model request's body without what differs between two runs of the same agent.

    Volatile fields are dropped, and the results of parallel tools are put in the order of their calls.
    """
    if not api or not isinstance(body, dict):
        return body
    body = {key: value for key, value in body.items() if key not in VOLATILE_FIELDS}
    try:
        return DECODERS[api].with_results_in_order(DECODERS[api].without_run_details(body))
    except UNREADABLE:
        return body


def may_be_invented_id(path: Sequence[str | int]) -> bool:
    """Whether a place in a request's body is one where SDKs give ids to messages and tool calls."""
    return bool(path) and path[-1] in ID_KEYS and DATA_KEYS.isdisjoint(path[1:])
