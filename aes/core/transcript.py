"""The transcript: what happened in a trial, in a form that is the same for every provider.

The history and the JSON report store these types, so their fields keep their stored names.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct, to_builtins
from msgspec.structs import astuple

from aes.core.text import as_text

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)(?:;[\w=.-]+)*;base64,([A-Za-z0-9+/=_-]{64,})")
_BASE64 = re.compile(r"[A-Za-z0-9+/=_-]{256,}")
_DATA_KEYS = frozenset(("data", "bytes", "blob", "base64", "file_data", "image", "images"))


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens and dollars. None means not reported, which is never the same as zero."""

    input_tokens: int | None = None
    """All input, cached tokens included."""
    output_tokens: int | None = None
    """All output, reasoning included."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    calls: int = 0

    @staticmethod
    def total(parts: Iterable["Usage"]) -> "Usage":
        """The sum. A figure is unknown if any call left it out."""
        used = [part for part in parts if part.calls]
        if len(used) < 2:
            return used[0] if used else NO_USAGE
        sums: Any = [None if None in figures else sum(figures) for figures in zip(*map(astuple, used), strict=True)]
        return Usage(*sums)


NO_USAGE = Usage()
UNREPORTED_TOOLS = {"tool_calls": "not reported"}
"""The metadata of an answer from an agent that has no way to tell of its tool calls."""
BLIND_SPOTS = "aes_blind_spots"
"""The key in an answer's metadata under which its blind spots travel, also through a recording."""


class ToolCall(Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: Any = None
    """Parsed JSON, or the raw text where the model wrote something else."""
    result: Any = None
    id: str = ""
    answered: bool = False
    """Whether a result was seen, since None is a result too."""
    by_provider: bool = False
    """The provider ran it, as with a web search, and the agent was not asked to."""
    newly_read: bool = False
    """It is in a take that was recorded before aes could read its API."""
    kind: str = ""
    """The class of tool that an ACP agent gives, such as `delete`. A check may name it in place of the tool."""
    watched: bool = False
    """It is known only because aes saw the tool run: a watched one, or one inside a marked tool."""
    not_run: bool = False
    """The tool is marked or watched, and aes did not see it run with these arguments in this turn."""
    ran_with: Any = None
    """The arguments with which aes saw the tool run, where defaults or types make them differ from `arguments`."""
    unasked: bool = False
    """It is a run of a function that no setting names, and that aes watched because it fits a tool."""


class ToolRun(Struct):
    """A run of a watched tool. It is made as the run begins, and `call` is replaced once there is a result."""

    call: ToolCall
    after: object = None
    """The last exchange on the tape as it began."""
    raised: str = ""
    """The class of the exception with which it ended."""
    is_listed: bool = True
    """False where it may only stand for a model's request: another function fits as well, or a tool made the call."""


class Message(Struct, frozen=True, omit_defaults=True):
    """One message of a conversation with a model: in a request, a transcript or an imported log."""

    role: str
    """user, assistant, tool or system."""
    content: Any = ""
    """Text, or any JSON. In a transcript, an image or another file is only a note in it."""
    call_id: str = ""
    """For a tool's result, the id of its call. A transcript does not store it."""
    tool: str = ""
    """For a tool's result, the tool's name."""
    tool_calls: tuple[ToolCall, ...] = ()
    """For an assistant's message, the tools that it asked for."""
    attachments: tuple[str, ...] = ()
    """The kind of each part that is not text: image, audio, video or file."""


class OfferedTool(Struct, frozen=True, omit_defaults=True):
    """A tool that a request offered."""

    description: str = ""
    parameters: Any = None
    """Its JSON Schema. A transcript stores None where `Transcript.tool_schemas` has the same."""


OfferedTools = dict[str, OfferedTool]
"""The tools that a request offered, by name."""
StoredMessage = Message | tuple[int, int]
"""A message, or the start and the end of a slice of an earlier request's messages."""


class SentRequest(Struct, frozen=True, omit_defaults=True):
    """What a model was sent. Whatever an earlier request had too is referred to, and not repeated."""

    options: int
    """An index into `Transcript.request_options`."""
    system: int | None = None
    """An index into `Transcript.system_prompts`."""
    tools: int | None = None
    """An index into `Transcript.tool_lists`."""
    continues: int = 0
    """The number of an earlier model call, counted from 1 through all turns. 0 is none."""
    messages: tuple[StoredMessage, ...] = ()
    """A slice is of that call's messages."""


class ModelCall(Struct, frozen=True, omit_defaults=True):
    """One answer from a model."""

    model: str = ""
    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = NO_USAGE
    stop_reason: str = ""
    error: str = ""
    """Why this is not a whole answer. Empty only where it is one."""
    transient: bool = False
    """The error is the provider's own trouble, such as an overload reported inside a stream."""
    seconds: float = 0.0
    unread: bool = False
    """aes could not read all of the answer, so it may hold tool calls that `tool_calls` lacks."""
    warning: str = ""
    """A sentence for the user, where the answer is whole but the model had not finished."""
    request: SentRequest | None = None
    """None where aes could not read it. The first release stored none."""


class Span(Struct, frozen=True, omit_defaults=True):
    """An OpenTelemetry span that the agent emitted."""

    name: str
    attributes: dict[str, Any] = {}
    status: str = "unset"
    parent: str = ""


class Hidden(StrEnum):
    """The kinds of information that a blind spot can hide."""

    TOOL_CALLS = "tool calls"
    MODEL_CALLS = "model calls"
    USAGE = "tokens and cost"


class BlindSpot(Struct, frozen=True, omit_defaults=True):
    """A place where the agent may have done something that the transcript lacks."""

    reason: str
    remedy: str
    """What the user can do so that aes sees it."""
    hides: tuple[Hidden, ...] = (Hidden.TOOL_CALLS,)
    names: tuple[str, ...] = ()
    """The only tools whose calls it can hide. Empty where it can hide any."""
    low_confidence: bool = msgspec.field(default=False, name="faint")
    """Most likely there is no call at all. It counts only against a rule that names one of those tools."""


class Turn(Struct, frozen=True, omit_defaults=True):
    """One message from the user, and all that the agent did about it."""

    input: Any
    output: Any = ""
    """Text, or the JSON data that the agent returned."""
    model_calls: tuple[ModelCall, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: tuple[str, ...] = ()
    usage: Usage = NO_USAGE
    seconds: float | None = None
    state: Any = None
    metadata: dict[str, Any] = {}
    spans: tuple[Span, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()
    reports_usage: bool = False
    """`usage` is the agent's own figure, which also covers model calls that aes could not read or see."""
    refused_request: SentRequest | None = None
    """In a stale trial, the request to a model for which no answer was recorded."""
    unasked_runs: tuple[ToolCall, ...] = ()
    """The runs that aes saw unasked, and that are not among `tool_calls`. Only `forbidden` and `only` count them."""

    @property
    def text(self) -> str:
        return as_text(self.output)

    @property
    def digested_calls(self) -> list[ToolCall]:
        """The tool calls that digests and judges' prompts hold.

        Those are stored, so they leave out each kind of call that the first release did not see.
        """
        return [call for call in self.tool_calls if not (call.by_provider or call.newly_read or call.watched)]


class Transcript(Struct, frozen=True, omit_defaults=True):
    turns: tuple[Turn, ...] = ()
    system_prompts: tuple[str, ...] = ()
    tool_schemas: dict[str, Any] = {}
    """The JSON Schema of each tool that a model was offered, by name."""
    printed: str = ""
    tool_lists: tuple[OfferedTools, ...] = ()
    """Each distinct list of tools that a request offered."""
    request_options: tuple[dict[str, Any], ...] = ()
    """Each distinct set of a request's other fields, such as the model and the temperature."""
    persona: str = ""
    goal: str = ""
    """For a simulated user, who they are and what they want."""

    @property
    def output(self) -> str:
        """The last answer, as text."""
        return self.turns[-1].text if self.turns else ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.tool_calls]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation as `{role, content}` messages."""
        return [
            {"role": role, "content": content}
            for turn in self.turns
            for role, content in (("user", turn.input), ("assistant", turn.text))
        ]


@dataclass
class Response:
    """An agent's answer, with whatever it reports about itself.

    A tool call is a mapping with `name`, `arguments` and `result`. `usage` is a mapping with
    `input_tokens`, `output_tokens` and `cost`; it is used where aes saw no model call.
    """

    output: Any
    tool_calls: Sequence[Any] = ()
    usage: Any = None
    state: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)


class Notes(Struct):
    """What an agent tells aes during a turn. A Python agent gets this as `transcript`."""

    reasoning: list[str] = []
    tool_calls: list[ToolCall] = []

    def add_reasoning(self, text: str) -> None:
        self.reasoning.append(str(text))

    def taken(self) -> "Notes":
        """Return what has been noted, and forget it here."""
        taken = Notes(self.reasoning[:], self.tool_calls[:])
        self.reasoning.clear()
        self.tool_calls.clear()
        return taken


def with_blind_spots(response: Response, spots: Sequence[BlindSpot]) -> Response:
    if not spots:
        return response
    return replace(response, metadata={**response.metadata, BLIND_SPOTS: to_builtins(list(spots))})


def without_binary(value: Any, key: object = None) -> Any:
    """JSON data with a note, such as `[image/png, 24 KB]`, for each data URL and each file's field in base64."""
    if isinstance(value, str):
        if key in _DATA_KEYS and _BASE64.fullmatch(value):
            return _file_note("binary data", value)
        return _DATA_URL.sub(lambda match: _file_note(match[1], match[2]), value) if ";base64," in value else value
    if isinstance(value, list | tuple):
        return [without_binary(item, key) for item in value]
    if isinstance(value, dict):
        return {name: without_binary(item, name) for name, item in value.items()}
    return value


def _file_note(kind: str, encoded: str) -> str:
    kilobytes = len(encoded) * 3 / 4 / 1000
    return f"[{kind}, {max(round(kilobytes), 1):,} KB]"
