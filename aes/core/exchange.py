"""One request and its response, in the shape that a recording stores."""

import base64
import functools
import json
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from msgspec import Struct, field


class Channel(StrEnum):
    """Who made a call. Only the agent's calls are part of its transcript and usage."""

    AGENT = "agent"
    JUDGE = "judge"
    SIMULATOR = "simulator"


class Kind(StrEnum):
    HTTP = "http"
    TOOL = "tool"
    """A call of a recorded tool. `url` is its name, and `body` holds `arguments` and `code`."""
    ANSWER = "answer"
    """One turn of an agent whose calls are hidden. `body` holds `history` and `input`."""
    MODEL = "model"
    """A question from a judge or the simulated user. `url` is the model's name."""


class Ending(StrEnum):
    WHOLE = "whole"
    CLOSED = "closed"
    """The caller stopped reading before the end."""
    LOST = "lost"
    """The connection failed, before or during the response."""
    CANCELLED = "cancelled"
    """The caller gave up before any response."""


AFTER_CALLS = "after_calls"
"""In an MCP client's request for a list: how many tools it had called."""
TIMED_OUT = "TimeoutError"
"""The `error` that each HTTP library plays as its own timeout."""
GIVEN_UP = "given up"
"""The `error` of a response that was closed while its reader was waiting for more."""


class Request(Struct, frozen=True):
    kind: Kind = Kind.HTTP
    method: str = ""
    url: str = ""
    api: str = ""
    """The model API that this is a call of, if any."""
    form: str = "json"
    """How `body` was sent: json, text, form, multipart, binary or none."""
    body: Any = None

    @property
    def is_optional(self) -> bool:
        """Whether another trial may make this call in replay, as it shares an MCP session."""
        return self.kind is Kind.TOOL and AFTER_CALLS in self.body

    @property
    def calls_a_tool(self) -> bool:
        """Whether this calls a tool. An MCP client's reads of resources and prompts have the same `kind`."""
        return self.kind is Kind.TOOL and self.body.get("mcp", "tools/call") == "tools/call"


LAYOUTS: dict[str, dict[str, Any]] = {
    "compact": {"separators": (",", ":")},
    "spaced": {},
    "indent2": {"indent": 2},
    "indent4": {"indent": 4},
}


def lay_out(value: Any, layout: str) -> str:
    """JSON text in a layout such as `indent2 ascii newline`."""
    text = _encoder(layout).encode(value)
    return f"{text}\n" if layout.endswith(" newline") else text


@functools.lru_cache(maxsize=32)
def _encoder(layout: str) -> json.JSONEncoder:
    spacing, *more = layout.split()
    return json.JSONEncoder(ensure_ascii="ascii" in more, check_circular=False, **LAYOUTS[spacing])


class Reply(Struct, frozen=True):
    """A response. An HTTP body is in one of `json`, `text` and `base64`; other kinds use `json`."""

    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    layout: str = ""
    """Set where the body is `json`: how to write it again, byte for byte."""
    json: Any = None
    text: list[str] = field(default_factory=list)
    """A text body in pieces: the events of a stream, or else lines."""
    base64: str = ""
    ending: Ending = Ending.WHOLE
    error: str = ""
    """The name of the exception with which the connection was lost, or `given up`."""

    @property
    def given_up(self) -> bool:
        """Whether the caller went away while it was waiting, for the response or for more of it."""
        return self.ending is Ending.CANCELLED or self.error == GIVEN_UP

    @property
    def streamed(self) -> bool:
        return "event-stream" in self.headers.get("content-type", "")

    def chunks(self) -> list[bytes]:
        """The body, decompressed: one chunk for each event of a stream, or else a single one."""
        if self.base64:
            return [base64.b64decode(self.base64)]
        if self.layout:
            return [lay_out(self.json, self.layout).encode("utf-8", "backslashreplace")]
        pieces = self.text if self.streamed else ["".join(self.text)]
        return [piece.encode("utf-8", "backslashreplace") for piece in pieces if piece]


class Exchange(Struct, kw_only=True):
    """A request, and its reply once that has ended."""

    channel: Channel = Channel.AGENT
    turn: int = 1
    at: str = ""
    """When the request was made, with the machine's UTC offset."""
    seconds: float = 0.0
    wait: float = 0.0
    """The longest wait for the server's next bytes, in seconds. A shorter timeout would have ended the call."""
    cost: float | None = None
    marks: dict[str, str] | None = None
    """For each header, address or MCP variable: a short digest, `$VARIABLE`, `credential`, or `*` for any value."""
    cached: bool = False
    """In `shared.json`: a process makes this call once, for whichever trial comes first."""
    request: Request
    reply: Reply = field(default_factory=lambda: Reply(ending=Ending.CANCELLED))

    @property
    def billed(self) -> bool:
        """Whether a model answered it, so that it cost something."""
        return self.request.kind is Kind.MODEL or bool(self.request.api and self.reply.status == 200)


def agent_requests(exchanges: Iterable[Exchange]) -> list[Request]:
    """The requests that the agent made, without those of judges and the simulated user."""
    return [exchange.request for exchange in exchanges if exchange.channel is Channel.AGENT]
