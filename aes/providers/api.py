"""What aes must know of a model API. Each API's module fills this in."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from aes.core.exchange import Reply, Request
from aes.core.transcript import ModelCall
from aes.providers.events import Json, Malformed, read_content
from aes.providers.prompt import Prompt, PromptMessage
from aes.providers.strands import Piece

NOTHING = re.compile(r"(?!)")
NO_ANSWER = "the response holds no answer"
UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)
"""What a decoder raises on a shape that it does not expect."""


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
    settings: Mapping[str, str] = field(default_factory=dict)
    """Other variables that its SDKs read, such as a region, each with a stand-in. Recordings hold their values."""
    addresses: Mapping[str, str] = field(default_factory=dict)
    """The same for those whose values are private: an endpoint, a project, a file."""
    sdk_module: str = ""
    sdk_needs: tuple[str, ...] = ()
    """What that module needs even to build a client, and may have found in a file of the user's."""
    sign_in_urls: str = ""
    """A pattern for the URLs from which its SDKs fetch tokens."""
    offline: Mapping[str, str] = field(default_factory=dict)
    """The variables that keep its SDKs from looking for a cloud's metadata server."""


class Api(ABC):
    """One model API. An instance holds no state.

    A method may take the API's shapes for granted, and raise one of `UNREADABLE` on any other. Such traffic is
    still recorded and replayed, and the transcript says what it lacks.
    """

    name: str
    """Stored in recordings, so it never changes."""
    endpoint: re.Pattern[str]
    """Finds the part of a path that is the same on every server. A group called `model` finds the model."""
    is_chat = True
    """False where the model writes no answer and can call no tool, as with embeddings."""
    services: tuple[Service, ...] = ()
    undecoded_paths = NOTHING
    """The provider's other paths that run a model."""
    housekeeping_paths = NOTHING
    """The provider's paths that run no model, whatever the request looks like."""
    screening_paths = NOTHING
    """Those of them that screen a text. Such a call is in no transcript, but it must be answered."""
    last_event = NOTHING
    """Finds the server-sent event after which SDKs close a stream without reading on."""
    transient_errors: frozenset[str] = frozenset()
    """The types and codes, in lower case, of errors that are the provider's passing trouble."""
    volatile_fields: tuple[str, ...] = ()
    """Fields of a request that never reach the model, and that SDKs fill anew in each run."""
    id_keys: frozenset[str] = frozenset(("id",))
    """The keys under which SDKs invent ids for messages and tool calls."""
    data_keys: frozenset[str] = frozenset(("metadata",))
    """The keys under which a message holds the user's own data. An id in there is never forgiven."""
    credential_fields: tuple[str, ...] = ("tools",)
    """The fields of a request that tell the provider how to sign in to another service."""
    cached_fields: tuple[str, ...] = ()
    """The fields of a request that its provider's prompt cache depends on, in the order in which it reads them."""
    cache_markers: frozenset[str] = frozenset(("cache_control",))
    """The keys that only say where a cached part ends."""
    stored_history_fields: tuple[str, ...] = ()
    """The fields with which a request names messages that the provider holds, in place of sending them."""

    # Requests

    @abstractmethod
    def accepts(self, body: Json) -> bool:
        """Whether a request to `endpoint` is for a model, and not for another service with a path like it."""

    def accepts_without_json(self, path: str, body: Any, from_model_sdk: bool) -> bool:
        """The same, for a request with no body or with a form."""
        return False

    def implied_needs(self, request: Request) -> dict[str, str]:
        """The variables of `services` that could stand for the files in which a request's SDK found its set-up.

        Any HTTP request is shown to every API. An empty value asks for the stand-in.
        """
        return {}

    def signing_keys(self, headers: Mapping[str, str]) -> tuple[str, ...]:
        """The variables whose keys signed a request without being sent. The headers' names are in lower case."""
        return ()

    def model(self, request: Request) -> str:
        """The model that a request names."""
        if isinstance(request.body, dict) and request.body.get("model"):
            return str(request.body["model"])
        found = self.endpoint.search(unquote(urlsplit(request.url).path))
        return (found and found.groupdict().get("model")) or ""

    def with_model(self, request: Request, name: str) -> Request:
        url = urlsplit(request.url)
        path = unquote(url.path)
        found = self.endpoint.search(path)
        in_url = bool(found and found.groupdict().get("model"))
        if found and in_url:
            path = path[: found.start("model")] + quote(name, safe="@") + path[found.end("model") :]
            request = replace(request, url=url._replace(path=path).geturl())
        if isinstance(request.body, dict) and ("model" in request.body or not in_url):
            request = replace(request, body=request.body | {"model": name})
        return request

    def read_prompt(self, request: Request) -> Prompt:
        options = dict(request.body)
        options.pop("model", None)
        return Prompt(self.model(request), options=options)

    def wrote(self, message: Json) -> bool:
        """Whether a message has a shape that only this API gives one."""
        return False

    def read_messages(self, messages: list[Json]) -> list[PromptMessage]:
        """A conversation in this API's form, system messages included."""
        return []

    def without_run_details(self, body: Json) -> Json:
        """A request's body, without what a known client writes there about the run and the machine."""
        return body

    def with_results_in_order(self, body: Json) -> Json:
        """A request's body, with the results of parallel tools in the order in which they were asked for."""
        return body

    # Replies

    def read_body(self, request: Request, reply: Reply) -> Json:
        """The reply's JSON. That of a stream is what `gather` makes of it. Raises `Malformed`."""
        content = read_content(reply)
        if isinstance(content, list):
            return self.gather(request, content)
        wanted_stream = isinstance(request.body, dict) and request.body.get("stream") is True
        if wanted_stream and self.last_event is not NOTHING and not self.error(content):
            raise Malformed("a stream was asked for, and the response is none")  # An SDK finds no event in it.
        return content

    def gather(self, request: Request, events: list[Json]) -> Json:
        """The body that a stream would have had unstreamed, with `"cut": True` if its answer did not end."""
        raise Malformed(NO_ANSWER)

    def error(self, body: Json) -> Any:
        """The error that a body reports, as text or as an object with a `message`."""
        return body.get("error")

    def is_pending(self, request: Request, body: Json) -> bool:
        """Whether the answer is still to come, in the reply to a later request."""
        return False

    def is_foreign(self, request: Request, reply: Reply) -> bool:
        """Whether the reply shows that the server speaks another API, or a dialect that aes does not know."""
        return False

    @abstractmethod
    def has_answer(self, body: Json) -> bool:
        """Whether there is positive evidence of an answer. One that ran into its limit of tokens is an answer."""

    @abstractmethod
    def read_answer(self, request: Request, body: Json) -> ModelCall:
        """All that a body holds, even if it was cut short. `error` is set by the caller."""

    def extra_charges(self, request: Request, body: Json) -> dict[str, int]:
        """What is billed at other rates than those of plain tokens, in the units of `prices.price`."""
        return {}

    def pieces(self, event: Json) -> Iterator[Piece]:
        """The parts of a stream's event that `gather` joins to those of other events."""
        return iter(())

    # Replies that went wrong, for `breakage`. An event is one of a stream, or a whole body.

    def failure(self, status: int, message: str) -> Reply:
        """The provider's own reply with the status 429, 500 or 503. Most servers copy OpenAI's."""
        is_limit = status == 429
        kind = "requests" if is_limit else "server_error"
        error = {"message": message, "type": kind, "param": None, "code": "rate_limit_exceeded" if is_limit else None}
        return json_reply(status, {"error": error})

    def emptied(self, event: Json) -> Json | None:
        """The event, had the model said nothing and called no tool. It may be altered in place. None drops it."""
        return event

    def call_parts(self, event: Json) -> Iterator[Json]:
        """The objects in an event that hold the name of a tool that the agent is to run, or its arguments."""
        return iter(())


def json_reply(status: int, body: Json, headers: Mapping[str, str] | None = None) -> Reply:
    return Reply(status, {"content-type": "application/json", **(headers or {})}, "compact", body)


def may_be_tool_call(part: Json) -> bool:
    """Whether a part of an answer, of a kind that its decoder does not know, has the look of a tool call."""
    has_call_fields = not part.keys().isdisjoint(("name", "input", "arguments", "args", "action", "call_id"))
    return has_call_fields or bool(re.search(r"(?i)tool|call|invo[ck]", str(part.get("type"))))


def unfinished(stop_reason: str) -> str:
    """The warning for an answer that arrived whole, though the model had more to do."""
    return f'A model stopped with "{stop_reason}", so its answer is not finished.'
