"""An agent behind any HTTP endpoint."""

import json
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal
from urllib.parse import quote as escape

from pydantic import AfterValidator, BeforeValidator, Field

from aes.agents import remote
from aes.agents.base import Agent, History, Respond, TrialContext
from aes.agents.connection import AgentForm, Connection, Header, Url
from aes.capture.current import use_tape
from aes.capture.http import httpx
from aes.core import jsonpath
from aes.core.errors import AesError, suggestion
from aes.core.fields import Json, Word
from aes.core.text import as_text, dumps, quote
from aes.core.transcript import UNREPORTED_TOOLS, BlindSpot, Response, with_blind_spots
from aes.settings import Settings

MOST_ANSWER_BYTES = 64 * 2**20
_BLANKS = ("input", "history", "messages", "context", "conversation")
_BLANK = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_WEB_PAGE = re.compile(r"(?i)\s*<(!doctype html|html)")
_PLAIN_START = re.compile(r"\$(?:\.[\w-]+|\[\d+\])*|[\w-]+")
"""The part of a JSONPath that comes before any wildcard or filter."""


def _known_blanks(template: Any) -> Any:
    for name in _BLANK.findall(dumps(template)):
        if name not in _BLANKS:
            raise ValueError(f"nothing fills in {{{{{name}}}}}. {suggestion(name, _BLANKS)}")
    return template


def _path(text: str) -> str:
    try:
        return jsonpath.validate(text, lenient=True)
    except ValueError:
        raise ValueError(f"{quote(text)} is not a JSONPath. Write one like $.reply.text") from None


ReplyPath = Annotated[Word, AfterValidator(_path)]


class HttpConnection(Connection):
    """An agent behind a URL. Only its answers are recorded.

        url: https://agent.example/chat
        headers: {Authorization: "Bearer ${AGENT_TOKEN}"}
        body: {message: "{{input}}", history: "{{history}}"}   # by default, input and history
        answer: $.reply.text          # a path, as in json_path; without it, the whole reply
        tool_calls: $.steps           # this and usage are shaped as in Response

    `method` may also be PUT or GET. `body` and `url` may also hold `{{messages}}` (the history and the new message),
    `{{context}}` and `{{conversation}}` (an id for the trial). One that stands alone in `body` becomes its JSON
    value. Cookies last for the conversation. Redirects are not followed.

    After 429, 502, 503 or 504, the trial is tried again. Any other status outside 2xx is the agent's error. So is a
    lost connection, a reply over 64 MB, a whole web page, an `answer` that finds nothing, or an empty one beside an
    `error`.
    """

    url: Annotated[Url, AfterValidator(_known_blanks)]
    method: Annotated[Literal["POST", "PUT", "GET"], BeforeValidator(lambda name: str(name).upper())] = "POST"
    headers: dict[Header, Header] = Field(default_factory=dict)
    body: Annotated[Json, AfterValidator(_known_blanks)] = None
    answer: ReplyPath | None = None
    tool_calls: ReplyPath | None = None
    usage: ReplyPath | None = None

    @property
    def remote(self) -> bool:
        return True

    def agent(self, form: AgentForm, settings: Settings) -> Agent:
        return HttpAgent(self)


class HttpAgent(Agent):
    def __init__(self, connection: HttpConnection) -> None:
        self._connection, self._body = connection, connection.body
        if self._body is None and connection.method != "GET":
            self._body = {"input": "{{input}}", "history": "{{history}}"}
        if {"input", "messages"}.isdisjoint(_BLANK.findall(dumps([connection.url, self._body]))):
            raise AesError('the case\'s input would never be sent. Put "{{input}}" in `body` or `url`.')
        written = {name: getattr(connection, name) for name in ("answer", "tool_calls", "usage")}
        written["calls_start"] = (start := _PLAIN_START.match(connection.tool_calls or "")) and start[0]
        self._paths = {name: path for name, path in written.items() if path}

    @asynccontextmanager
    async def open(self, trial: TrialContext) -> AsyncIterator[Respond]:
        conversation = str(uuid.uuid4())

        async def answer(message: Any, history: History) -> Response:
            given = trial.own_text(message)
            messages = [*history, {"role": "user", "content": given}]
            values = dict(zip(_BLANKS, (given, history, messages, trial.case.context, conversation), strict=True))
            with use_tape(None):
                return self._read(await self._send(client, values), trial)

        async with remote.new_client({"content-type": "application/json"}) as client:
            client.headers.update(self._connection.headers)
            yield answer

    async def _send(self, client: Any, values: dict[str, Any]) -> str:
        url = _BLANK.sub(lambda blank: escape(as_text(values[blank[1]]), safe=""), self._connection.url)
        body = None if self._body is None else json.dumps(_filled(self._body, values))
        content = bytearray()
        try:
            async with client.stream(self._connection.method, url, content=body) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > MOST_ANSWER_BYTES:
                        raise AesError(f"its answer is larger than the limit of {MOST_ANSWER_BYTES // 2**20} MB.")
        except httpx().RequestError as error:
            raise remote.unreachable(url, error) from None
        text = content.decode(response.encoding, errors="replace").removeprefix("\ufeff")
        if not response.is_success:
            raise remote.refusal(url, response, text)
        if "text/html" in response.headers.get("content-type", "") and _WEB_PAGE.match(text):
            raise AesError(
                f"its reply is a web page, as a proxy's sign-in page is: {quote(text)}. "
                "If that is the answer, send it as text/plain or inside JSON."
            )
        return text

    def _read(self, text: str, trial: TrialContext) -> Response:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            if self._paths:
                raise AesError(f"its reply is not JSON: {quote(text)}") from None
            data = text
        whole = data if isinstance(data, dict | list | str) else text  # As a number, 1.10 would lose its spelling.
        answers = self._find("answer", data) if "answer" in self._paths else [whole]
        if not answers:
            raise AesError(f"its reply has nothing at {self._connection.answer}: {quote(data)}. Check `answer`.")
        if answers == [""] and isinstance(data, dict) and data.get("error"):
            raise AesError(f"its reply has an error and an empty answer: {quote(data)}.")
        calls = [c for found in self._find("tool_calls", data) for c in (found if type(found) is list else [found])]
        usage = next(iter(self._find("usage", data)), None)
        metadata = {} if "tool_calls" in self._paths else dict(UNREPORTED_TOOLS)
        response = Response(answers[0] if len(answers) == 1 else answers, calls, usage, metadata=metadata)
        if "calls_start" in self._paths and not self._find("calls_start", data, nulls=True):
            reason = f"the agent's reply has nothing at {self._connection.tool_calls}"
            remedy = "Check `tool_calls` in its file, or have it send an empty list"
            trial.warn(f"{reason[0].upper()}{reason[1:]}. {remedy}.")
            return with_blind_spots(response, [BlindSpot(reason, remedy)])
        return response

    def _find(self, name: str, data: Any, *, nulls: bool = False) -> list[Any]:
        found = jsonpath.find(self._paths[name], data, lenient=True) if name in self._paths else []
        return [value for value in found if nulls or value is not None]


def _filled(template: Any, values: dict[str, Any]) -> Any:
    """A blank alone becomes its JSON value, and one inside other text becomes text."""
    if isinstance(template, dict):
        return {key: _filled(item, values) for key, item in template.items()}
    if isinstance(template, list):
        return [_filled(item, values) for item in template]
    if not isinstance(template, str):
        return template
    if whole := _BLANK.fullmatch(template):
        return values[whole[1]]
    return _BLANK.sub(lambda blank: as_text(values[blank[1]]), template)
