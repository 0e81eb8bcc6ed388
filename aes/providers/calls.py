"""Reads any request or reply by asking the decoder of its API: is it a model call, what was said, what did it cost."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from msgspec.structs import replace

from aes.core.exchange import Ending, Exchange, Kind, Reply, Request
from aes.core.text import THOUGHT_TAGS, JsonObject, as_text, without
from aes.core.transcript import NO_USAGE, ModelCall, Usage
from aes.providers import undecoded
from aes.providers.anthropic_messages import AnthropicMessages
from aes.providers.api import UNPRICED, UNREADABLE, Api, Charges, Prompt, as_object, path_of, text_at, with_total
from aes.providers.bedrock import BedrockConverse, BedrockInvoke
from aes.providers.events import NO_ANSWER, Malformed, is_whole_event
from aes.providers.gemini import Gemini
from aes.providers.gemini_interactions import GeminiInteractions
from aes.providers.ollama import Ollama, OllamaEmbeddings
from aes.providers.openai_chat import OpenAIChat, OpenAIEmbeddings
from aes.providers.openai_responses import OpenAIResponses

_APIS: tuple[Api, ...] = (
    OpenAIChat(),
    OpenAIResponses(),
    OpenAIEmbeddings(),
    AnthropicMessages(),
    Gemini(),
    GeminiInteractions(),
    BedrockConverse(),
    BedrockInvoke(),
    Ollama(),
    OllamaEmbeddings(),
    undecoded.Media(),
)
"""A request belongs to the first that accepts it."""

DECODERS = {api.name: api for api in _APIS}
SERVICES = tuple(service for api in _APIS for service in api.services)
KEY_VARIABLES = tuple(name for service in SERVICES for name in service.keys)
"""Every variable that may hold a provider's credential."""
VARIABLES = frozenset(name for service in SERVICES for name in (*service.settings, *service.addresses))
"""The other variables that providers' SDKs read, such as a region."""
COUNTED_HEADERS = frozenset(name for api in _APIS for name in api.counted_headers)
MODEL_HOSTS = re.compile("|".join(service.hosts for service in SERVICES if service.hosts))
_OTHER = "other"
"""Stands for the API where a model's SDK calls an endpoint that no decoder reads, such as files."""
CUT_SHORT = "the stream ended before its answer did"
"""The error of an answer that is well formed as far as it goes."""
NOTHING_WRITTEN = "the model stopped before it wrote anything"
"""The error of an empty answer whose stop reason is not known to be good."""
_NO_WORDS = re.compile(rf"(?is)\s*(<({THOUGHT_TAGS})>((?!</\2>).)*+(</\2>\s*)?)?")
_LIMITS = ("max_tokens", "max_completion_tokens")
_TOTALS = ("usage.total_tokens", "usage.totalTokens", "usageMetadata.totalTokenCount")
_TIER_KEYS = ("service_tier", "serviceTier", "trafficType", "speed", "inference_geo", "performanceConfig")
_PRICED_TIERS = {
    *("default", "auto", "standard", "standard_only", "on_demand", "unspecified", "traffic_type_unspecified"),
    *("global", "not_available"),
}
"""The tiers, speeds and regions that are billed at a model's list price."""

# Gateways pass one API's fields and errors on through another, so these lists hold for every API.
CREDENTIAL_FIELDS = ("tools", "data_sources", "mcp_servers", "environment", "webhook_config")
"""The fields of a request that tell the provider how to sign in to another service."""
_VOLATILE_FIELDS = ("prompt_cache_key",)
"""The fields of a request that never reach the model, and that SDKs fill anew in each run."""
_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key")
"""Each takes the place of `Authorization`, by the way in which the machine signs in."""
_ID_KEYS = {"id", "call_id", "tool_call_id", "tool_use_id", "toolUseId"}
"""The keys under which SDKs invent ids for messages and tool calls."""
_DATA_KEYS = {"metadata", "input", "args", "arguments", "response", "result", "json"}
"""The keys under which a message holds the user's own data. An id in there must always match."""
_TRANSIENT_ERRORS = {
    # OpenAI, and the servers that copy it
    "server_error", "internal_error", "internal_server_error", "server_is_overloaded", "service_unavailable",
    "service_unavailable_error", "rate_limit_exceeded", "too_many_requests", "insufficient_system_resource",
    "network_error", "vector_store_timeout",
    # Anthropic
    "api_error", "overloaded_error", "rate_limit_error", "timeout_error",
    # Google
    "internal", "unavailable", "resource_exhausted", "deadline_exceeded",
    # Bedrock
    "internalserverexception", "modelstreamerrorexception", "modeltimeoutexception", "throttlingexception",
    "serviceunavailableexception",
    *map(str, (408, 429, *range(500, 600))),
}  # fmt: skip
"""The types and codes, in lower case, of errors that a retry may get past."""

# The providers' paths that no decoder reads.
_UNDECODED_PATH = re.compile(
    # OpenAI, and the servers that copy it
    r"/(chat|fim|agents|v1|deployments/[^/]+)/completions/?$"
    r"|/threads(/[^/]+)?/runs(/stream|/wait|/[^/]+/submit_tool_outputs)?$"
    r"|/(v\d\w*|openai)/agents/(sessions(/[^/]+/events)?|automations/[^/]+/invocations)$"
    r"|/v\d/models/.+/(predictions|generate|generate_stream)$"
    # Anthropic
    r"|/v1/(complete|messages/batches|sessions/sesn_[^/]+/events)$"
    # Google
    r"|:((stream|batch)?[gG]enerate(Content|Text|Answer|Message)|rawPredict|streamRawPredict)$|BidiGenerateContent"
    r"|/reasoningEngines/[^/]+:(query|streamQuery)$"
    # Bedrock
    r"|/agentAliases/[^/]+/sessions/[^/]+/text$|^/flows/[^/]+/aliases/[^/]+$|^/retrieveAndGenerate(Stream)?$"
    r"|^/(runtimes|endpoints)/.+/invocations(-response-stream)?$|^/async-invoke$"
    r"|/model/.+/invoke(-with-\w+-stream)?$"
)
"""A request to one of these runs a model."""
_HOUSEKEEPING_PATH = re.compile(
    # OpenAI, and the servers that copy it
    r"/(v\d\w*|openai)/(files|uploads|moderations|vector_stores|assistants|containers|fine_tuning|evals"
    r"|organization|traces|skills|libraries|datasets|realtime/(sessions|client_secrets))(/[^:]*)?$"
    r"|/(v\d\w*|openai)/agents(/(ag(ent)?|asst)[_:-][^/]+|/(environments|history_stores|memory_stores)(/.*)?)?$"
    r"|/(v\d\w*|openai)/threads(/(?!runs)[^/]+(/messages(/[^/]+)?)?)?$"
    r"|/(cancel|moderations|search|(de)?tokenize|apply-template|estimate-token-count)$"
    r"|/responses/input_tokens$|/conversations/[^/]+/items(/[^/]+)?$"
    # Anthropic
    r"|/count_tokens$|/count-tokens:rawPredict$|^/api/(?!v\d)\w+_(logging|cli|code)/|/oauth/"
    r"|/v1/(environments|vaults|sessions$|memory_stores)"
    # Google
    r"|:(countTokens|computeTokens|cancel)$|/v1\w*/(.+/)?(cachedContents|fileSearchStores|corpora|auth_tokens)\b"
    # Bedrock
    r"|/model/.+/count-tokens$|^/guardrail(-checks)?/"
    # Ollama
    r"|/api/(show|pull|push|create|copy|delete|web_search|web_fetch)$"
)
"""A request to one of these runs no model, whatever it looks like."""
_SCREENING_PATH = re.compile(r"/(v\d\w*|openai)/moderations$|^/guardrail(-checks)?/")
"""A request to one of these screens a text. It is in no transcript, but it must be answered."""
_OTHER_ENDPOINT = re.compile(r"(?<=/v1)/.*")
_MODEL_ONLY_PATH = re.compile(
    r"/v1/(messages|responses|embeddings)$|/completions$|enerateContent$|/model/.+/(converse|invoke)"
)
"""Paths that no ordinary service has, unlike a bare `/messages`."""
_SOCKET_PATH = re.compile(r"/(responses|realtime)$|BidiGenerateContent")

_COUNTS = [name for name in Usage.__struct_fields__ if name.endswith("_tokens")]
_UNCOUNTED = Usage(calls=1)
_TOOL_CALL = re.compile(rb'(?i)(tool|function)[-_]?(call|use)(s|[-_]start)?"(?!\s*:\s*(null|\[\s*\]))')
_RATES = {
    "cache_write_1h_tokens": "cache_write_1h_mtok",
    "input_audio_tokens": "input_audio_mtok",
    "output_audio_tokens": "output_audio_mtok",
    "output_image_tokens": "output_image_mtok",
    "web_searches": "web_searches_kcount",
    "storage_searches": "storage_searches_kcount",
}
"""For each unit of `Charges`, the name of its rate in genai-prices."""


# Requests


def recognise(path: str, body: object, from_model_sdk: bool) -> str:
    """The name of the model API that a request is for, "other", or an empty string."""
    path = unquote(path)
    for name, api in DECODERS.items():
        if not api.endpoint.search(path):
            continue
        if api.accepts(body) if isinstance(body, dict) else api.accepts_without_json(path, body, from_model_sdk):
            return name
    return _OTHER if from_model_sdk and _OTHER_ENDPOINT.search(path) else ""


def api_name(request: Request) -> str:
    """As `request.api`, but also right for a request that was recorded before its API had a decoder."""
    if request.api in DECODERS or request.kind is not Kind.HTTP:
        return request.api
    return recognise(urlsplit(request.url).path, request.body, request.api == _OTHER) or request.api


def decoder_of(request: Request) -> Api | None:
    return DECODERS.get(api_name(request))


def endpoint(api: str, path: str) -> str:
    """The path without the part that a base URL sets."""
    match = (DECODERS[api].endpoint if api in DECODERS else _OTHER_ENDPOINT).search(path)
    return match[0] if match else path


def base_path(api: str, path: str) -> str:
    """The part of a path that a base URL sets."""
    path = unquote(path)
    return path.removesuffix(endpoint(api, path))


def is_model_call(request: Request) -> bool:
    """Whether a request runs a model, even if no decoder can read it.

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
    if _HOUSEKEEPING_PATH.search(path):  # A session of Anthropic's may start its agent at once.
        return bool(as_object(request.body).get("initial_events"))
    if _UNDECODED_PATH.search(path):
        return True
    # OpenAI's conversations only store items. Mistral's, on the same path, are told by their body.
    return undecoded.asks_a_model(path, request.body) or (on_model_host and "/conversations" not in path)


def may_be_model_call(request: Request) -> bool:
    """As `is_model_call`, for a request whose body cannot be seen."""
    return is_model_call(request) or (request.method == "POST" and bool(_MODEL_ONLY_PATH.search(path_of(request))))


def is_chat(request: Request) -> bool:
    """Whether a model call can be answered with words or tool calls. One for embeddings or an image cannot."""
    decoder = decoder_of(request)
    return decoder.is_chat if decoder else is_model_call(request)


def read_prompt(request: Request) -> Prompt | None:
    """What a request asks of a model. None where no decoder reads it. Never raises."""
    decoder = decoder_of(request)
    try:
        return decoder.read_prompt(request, request.body) if decoder else None
    except UNREADABLE:
        return None


def with_model(request: Request, name: str) -> Request:
    """The same call of another model, which may be named in the body, the URL or both.

    A request that asks for no answer in words, or that has no place for a model, is returned as it is.
    """
    if not is_chat(request) or not isinstance(request.body, dict):
        return request
    decoder = decoder_of(request)
    url = urlsplit(request.url)
    path = unquote(url.path)
    found = decoder.endpoint.search(path) if decoder else None
    in_url = found and found.groupdict().get("model")
    if found and in_url:
        path = path[: found.start("model")] + quote(name, safe="@") + path[found.end("model") :]
        request = replace(request, url=url._replace(path=path).geturl())
    in_body = "model" in request.body or (decoder and not in_url)
    return replace(request, body=request.body | {"model": name}) if in_body else request


def comparable_body(api: str, body: Any) -> Any:
    """A model request's body without what differs between two runs of the same agent, or cannot change the answer.

    Volatile fields, labels and defaults are dropped. Results of parallel tools are put in the order of their calls.
    """
    if not api or not isinstance(body, dict):
        return body
    body = without(body, *_VOLATILE_FIELDS)
    with contextlib.suppress(*UNREADABLE):
        body = DECODERS[api].comparable(body)
    return DECODERS[api].without_defaults(body) if api in DECODERS else body


def comparable_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """A model request's headers without the way of signing in, and with its betas in one order."""
    comparable = {"authorization" if name in _KEY_HEADERS else name: value for name, value in headers.items()}
    betas = set(comparable.pop("anthropic-beta", "").replace(",", " ").split())
    if chosen := sorted(beta for beta in betas if not beta.startswith("oauth-")):
        comparable["anthropic-beta"] = ",".join(chosen)
    return comparable


def may_be_invented_id(path: Sequence[str | int]) -> bool:
    """Whether a place in a request's body is one where SDKs give ids to messages and tool calls."""
    return bool(path) and path[-1] in _ID_KEYS and _DATA_KEYS.isdisjoint(path[1:])


def signing_keys(headers: Mapping[str, str]) -> tuple[str, ...]:
    """The variables whose keys signed a request without being sent. The headers' names are in lower case."""
    is_signed = headers.get("authorization", "").startswith("AWS4-")
    return ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY") if is_signed else ()


# Replies


def read_call(exchange: Exchange) -> ModelCall | None:
    """What the model answered. None where this is no call of a model, or its answer is still to come.

    `error` is empty only on positive evidence of a whole answer. It is set for a stream that the agent closed
    early too, with all that had arrived: `reply.ending` tells the two apart. Never raises.
    """
    request = exchange.request
    reply = exchange.reply
    if not (is_model_call(request) or _reports_tokens(request, reply)):
        return None
    if reply.status == HTTPStatus.SWITCHING_PROTOCOLS:  # A WebSocket.
        return ModelCall(usage=_UNCOUNTED, unread=True, seconds=exchange.seconds)
    if not 200 <= reply.status < 300:
        return ModelCall(error=f"HTTP {reply.status}" if reply.status else "no response", seconds=exchange.seconds)
    call = _read_reply(request, reply)
    if call is None:
        return None
    if reply.ending is Ending.LOST:
        call = replace(call, error="the connection was lost during the answer", transient=True)
    if call.tool_calls and request.api not in DECODERS:
        call = replace(call, tool_calls=tuple(replace(tool, newly_read=True) for tool in call.tool_calls))
    usage = call.usage if exchange.cost is None else replace(call.usage, cost=exchange.cost)
    return replace(call, usage=usage, seconds=exchange.seconds)


def read_screening(exchange: Exchange) -> ModelCall | None:
    """As `read_call`, for a moderation or a guardrail, of which only `error` is read. None for any other call."""
    request = exchange.request
    if request.method != "POST" or not _SCREENING_PATH.search(urlsplit(request.url).path):
        return None
    if not 200 <= exchange.reply.status < 300:
        return ModelCall(error=f"HTTP {exchange.reply.status}")
    return _read_reply(request, exchange.reply)


def _reports_tokens(request: Request, reply: Reply) -> bool:
    """Whether a reply counts input and output tokens. Then it ran a model, whatever the request looked like."""
    if request.kind is not Kind.HTTP or request.method != "POST" or not 200 <= reply.status < 300:
        return False
    fields = reply.json if isinstance(reply.json, dict) else "".join(reply.text)
    if "usage" not in fields:
        return False
    try:
        usage = undecoded.plain_usage(undecoded.read_events(reply))
    except UNREADABLE:
        return False
    is_housekeeping = _HOUSEKEEPING_PATH.search(path_of(request))
    return None not in (usage.input_tokens, usage.output_tokens) and not is_housekeeping


def _read_reply(request: Request, reply: Reply) -> ModelCall | None:
    decoder = decoder_of(request)
    try:
        if decoder is None or decoder.is_other_api(request, reply):
            events = undecoded.read_events(reply)
            return _with_error(_checked(undecoded.read_call(request.body, events)), undecoded.error_in(events))
        body = decoder.read_body(request, reply)
        if decoder.is_pending(request, body):
            return None
        error = decoder.error(body) or _why_incomplete(decoder, body)
    except (*UNREADABLE, RecursionError) as failure:
        words = str(failure) if isinstance(failure, Malformed) else "the response is not in the form of its API"
        may_call_tools = bool(reply.base64 or _TOOL_CALL.search(b"".join(reply.chunks())))
        return ModelCall(error=words, usage=_UNCOUNTED, unread=may_call_tools)
    try:
        call = _checked(decoder.read_answer(request, body))
        if "usage" in body or "usageMetadata" in body:
            call = replace(call, usage=with_total(call.usage, text_at(body, *_TOTALS)))
    except UNREADABLE:
        call = _checked(undecoded.read_call(request.body, [body]))
    if call.stop_reason and not error and call.stop_reason.lower() not in decoder.good_stops:
        return _unfinished(call, request)
    return _with_error(call, error)


def _unfinished(call: ModelCall, request: Request) -> ModelCall:
    """Return a call whose stop reason is not a good one, with an error if it is empty, and else with a warning."""
    if any(as_object(request.body).get(key) in (0, 1) for key in _LIMITS):  # It tests a key, or warms a cache.
        return call
    if _NO_WORDS.fullmatch(call.text) and not (call.tool_calls or call.unread):
        return replace(call, error=NOTHING_WRITTEN)
    return replace(call, warning=f'A model stopped with "{call.stop_reason}", so its answer is not finished.')


def _why_incomplete(decoder: Api, body: JsonObject) -> str:
    """Why a body that reports no error is still no whole answer."""
    if body.get("cut"):
        return CUT_SHORT
    with contextlib.suppress(*UNREADABLE):
        if decoder.has_answer(body):
            return ""
    return NO_ANSWER


def _with_error(call: ModelCall, error: Any) -> ModelCall:
    if not error:
        return call
    fields = as_object(error)
    labels = [str(fields.get(key)).lower() for key in ("type", "code", "status", "status_code")]
    message = as_text(fields.get("message") or error)
    return replace(call, error=message, transient=not _TRANSIENT_ERRORS.isdisjoint(labels))


def _checked(call: ModelCall) -> ModelCall:
    """The call with values of the declared types, as decoders pass on whatever a server sent. Raises `TypeError`."""
    if not all(isinstance(text, str) for text in (call.text, *[tool.name for tool in call.tool_calls])):
        raise TypeError("not text")
    usage = replace(call.usage, **{name: _token_count(call.usage, name) for name in _COUNTS})
    has_said_something = bool(call.text) or not all(tool.by_provider for tool in call.tool_calls)
    server_does_not_count = has_said_something and usage.input_tokens == usage.output_tokens == 0
    return replace(
        call,
        model=as_text(call.model),
        reasoning=as_text(call.reasoning),
        refusal=as_text(call.refusal),
        stop_reason=as_text(call.stop_reason),
        tool_calls=tuple(replace(tool, id=as_text(tool.id)) for tool in call.tool_calls),
        usage=_UNCOUNTED if server_does_not_count else usage,
    )


def _token_count(usage: Usage, name: str) -> Any:
    """Return one of a usage's token counts. A value that is no whole number counts as not reported."""
    number = getattr(usage, name)
    is_count = type(number) in (int, float) and number >= 0 and number % 1 == 0
    return int(number) if is_count else getattr(NO_USAGE, name)


def is_finished(events: list[str]) -> bool:
    """Whether server-sent events reached a model's last one, after which SDKs close a stream without reading on."""
    if not events or not is_whole_event(events[-1]):
        return False
    return any(api.last_event and api.last_event.search(events[-1]) for api in DECODERS.values())


# Prices


def cost_of(exchange: Exchange) -> float | None:
    """What a live call cost in US dollars. None where any part of its bill is unknown, or it ran no model."""
    call = read_call(exchange)
    decoder = decoder_of(exchange.request)
    if call is None or decoder is None or call.unread:
        return None
    try:
        body = decoder.read_body(exchange.request, exchange.reply)
        extras = decoder.extra_charges(exchange.request, body)
    except UNREADABLE:
        return None
    list_price = price(call.model, call.usage, exchange.request.url, extras)
    if not (tiers := _other_tiers(exchange.request.body, body)):
        return list_price
    # For a tier that it does not know, the table gives the list price.
    cost = price(call.model, call.usage, exchange.request.url, extras, price_context=tiers)
    return cost if len(tiers) == 1 and cost != list_price else None


def _other_tiers(asked: Any, body: JsonObject) -> dict[str, str]:
    """The tiers of a call that lack the list price: those that the reply names, and else those that were asked for."""
    holders = map(as_object, (asked, body, body.get("usage"), body.get("usageMetadata")))
    named = {key: holder[key] for holder in holders for key in _TIER_KEYS if holder.get(key)}
    tiers = [(key, str(name).lower()) for key, tier in named.items() for name in as_object(tier).values() or [tier]]
    return {key: name for key, name in tiers if name not in _PRICED_TIERS}


def unpriced_model(exchange: Exchange) -> str:
    """Name the model that answered for a bill that is not known, or return "". One that Ollama runs here is free."""
    request = exchange.request
    is_local = request.api.startswith("ollama") and "ollama.com" not in request.url
    if exchange.cost is not None or is_local:
        return ""
    if request.kind is Kind.MODEL:
        return request.url if exchange.reply.json else ""
    call = read_call(exchange)
    has_answered = call and call.error in ("", NOTHING_WRITTEN)
    return call.model or str(urlsplit(request.url).hostname) if call and has_answered else ""


def price(model: str, usage: Usage, url: str = "", extras: Charges | None = None, **options: Any) -> float | None:
    """The price in US dollars by genai-prices. None where the model, its usage or a rate of `extras` is unknown.

    `extras` counts what is billed at other rates than plain tokens; its tokens are part of `usage` too. `options` are
    the library's, and one that an older version lacks makes the price unknown.
    The host's own price comes first. Behind a gateway that the table doesn't know, it is the maker's list price.
    """
    extras = {unit: number for unit, number in (extras or {}).items() if number}
    if usage.input_tokens is None or usage.output_tokens is None or not model or UNPRICED in extras:
        return None
    import genai_prices

    counts = {name: getattr(usage, name) for name in _COUNTS if name != "reasoning_tokens"}
    for host in dict.fromkeys((url or None, None)):
        try:
            used = genai_prices.Usage(**counts, **extras)
            priced = genai_prices.calc_price(used, model, provider_api_url=host, **options)
        except (LookupError, TypeError, ValueError):
            continue
        # The table bills a unit that it has no rate for as a plain token, or not at all.
        if any(getattr(priced.model_price, _RATES[unit], None) is None for unit in extras):
            return None
        cost = float(priced.total_price)
        # The table also lists models that it has no token prices for.
        return cost if cost or model.endswith(":free") else None
    return None
