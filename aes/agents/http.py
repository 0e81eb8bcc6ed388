"""Agents behind any HTTP endpoint, and the error messages that they share with A2A agents."""

import json
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote as escape
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from aes.agents.base import History, Open, Respond, TrialContext
from aes.agents.file import AgentForm, Connection, Header, Url
from aes.capture.current import use_tape
from aes.capture.http import httpx
from aes.capture.soundness import retry_after
from aes.core import jsonpath
from aes.core.errors import AesError, ProviderError, suggestion
from aes.core.fields import Json, Word, listed
from aes.core.text import JsonObject, as_text, clip, dumps, map_strings, quote
from aes.core.transcript import UNREPORTED_TOOLS, BlindSpot, Response, with_blind_spots
from aes.settings import Settings

_TRANSIENT = (429, 502, 503, 504)
"""The statuses of a gateway's trouble, which is worth another trial. Any other, 500 too, is the agent's failure."""
MOST_ANSWER_BYTES = 64 * 2**20
_PLACEHOLDERS = ("input", "history", "messages", "context", "conversation")
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_WEB_PAGE = re.compile(r"(?i)\s*<(!doctype html|html)")
_PLAIN_START = re.compile(r"\$(?:\.[\w-]+|\[\d+\])*|[\w-]+")
"""The part of a JSONPath that comes before any wildcard or filter."""


def _known_placeholders(template: Any) -> Any:
    for name in _PLACEHOLDER.findall(dumps(template)):
        if name not in _PLACEHOLDERS:
            raise ValueError(f"nothing fills in {{{{{name}}}}}. {suggestion(name, _PLACEHOLDERS)}")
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

    is_remote = True

    url: Annotated[Url, AfterValidator(_known_placeholders)]
    method: Annotated[Literal["POST", "PUT", "GET"], BeforeValidator(lambda name: str(name).upper())] = "POST"
    headers: dict[Header, Header] = Field(default_factory=dict)
    body: Annotated[Json, AfterValidator(_known_placeholders)] = None
    answer: ReplyPath | None = None
    tool_calls: ReplyPath | None = None
    usage: ReplyPath | None = None

    def opener(self, form: AgentForm, settings: Settings) -> Open:
        if {"input", "messages"}.isdisjoint(_PLACEHOLDER.findall(dumps([self.url, self._template]))):
            raise AesError('the case\'s input would never be sent. Put "{{input}}" in `body` or `url`.')
        return self._open

    @property
    def _template(self) -> Any:
        is_default = self.body is None and self.method != "GET"
        return {"input": "{{input}}", "history": "{{history}}"} if is_default else self.body

    @asynccontextmanager
    async def _open(self, trial: TrialContext) -> AsyncIterator[Respond]:
        conversation = str(uuid.uuid4())

        async def answer(message: Any, history: History) -> Response:
            given = trial.case.prefer_text(message)
            messages = [*history, {"role": "user", "content": given}]
            values = dict(zip(_PLACEHOLDERS, (given, history, messages, trial.case.context, conversation), strict=True))
            with use_tape(None):
                return self._read(await self._send(client, values), trial)

        async with new_client({"content-type": "application/json"}) as client:
            client.headers.update(self.headers)
            yield answer

    async def _send(self, client: Any, values: JsonObject) -> str:
        url = _PLACEHOLDER.sub(lambda found: escape(as_text(values[found[1]]), safe=""), self.url)
        body = None if self._template is None else json.dumps(map_strings(self._template, partial(_filled, values)))
        content = bytearray()
        try:
            async with client.stream(self.method, url, content=body) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > MOST_ANSWER_BYTES:
                        raise AesError(f"its answer is larger than the limit of {MOST_ANSWER_BYTES // 2**20} MB.")
        except httpx().RequestError as error:
            raise connection_error(url, error) from None
        text = content.decode(response.encoding, errors="replace").removeprefix("\ufeff")
        if not response.is_success:
            raise status_error(url, response, text)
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
            if self.answer or self.tool_calls or self.usage:
                raise AesError(f"its reply is not JSON: {quote(text)}") from None
            data = text
        whole = data if isinstance(data, dict | list | str) else text  # As a number, 1.10 would lose its spelling.
        answers = _find(self.answer, data) if self.answer else [whole]
        if not answers:
            raise AesError(f"its reply has nothing at {self.answer}: {quote(data)}. Check `answer`.")
        if answers == [""] and isinstance(data, dict) and data.get("error"):
            raise AesError(f"its reply has an error and an empty answer: {quote(data)}.")
        calls = [call for found in _find(self.tool_calls, data) for call in listed(found)]
        usage = next(iter(_find(self.usage, data)), None)
        metadata = {} if self.tool_calls else dict(UNREPORTED_TOOLS)
        response = Response(answers[0] if len(answers) == 1 else answers, calls, usage, metadata=metadata)
        start = _PLAIN_START.match(self.tool_calls or "")
        if start and not jsonpath.find(start[0], data, lenient=True):
            reason = f"the agent's reply has nothing at {self.tool_calls}"
            remedy = "Check `tool_calls` in its file, or have it send an empty list"
            trial.warn(f"{reason[0].upper()}{reason[1:]}. {remedy}.")
            return with_blind_spots(response, [BlindSpot(reason, remedy)])
        return response


def _find(path: str | None, data: Any) -> list[Any]:
    """Return the values at a path that are not null."""
    return [value for value in jsonpath.find(path, data, lenient=True) if value is not None] if path else []


def _filled(values: JsonObject, text: str) -> Any:
    """Fill in the placeholders. One that stands alone becomes its JSON value, and one inside text becomes text."""
    if whole := _PLACEHOLDER.fullmatch(text):
        return values[whole[1]]
    return _PLACEHOLDER.sub(lambda found: as_text(values[found[1]]), text)


def new_client(headers: dict[str, str]) -> Any:
    """Return a client that follows no redirect, which would carry the headers elsewhere, and has no time limit."""
    return httpx().AsyncClient(headers=headers, timeout=None)


def host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def status_error(url: str, response: Any, text: str) -> AesError:
    """Return the error for a status outside 2xx."""
    status = response.status_code
    said = clip(" ".join(text.split()))
    hint = " Check the credentials in the agent file." if status in (401, 403) else ""
    if "location" in response.headers:
        hint = f" It points to {response.headers['location']}. Put the final address in `url`."
    message = f"{host(url)} answered {status}{f': {said}' if said else '.'}{hint}"
    return ProviderError(message, retry_after(dict(response.headers))) if status in _TRANSIENT else AesError(message)


def connection_error(url: str, error: BaseException) -> AesError:
    cause = str(error) or type(error).__name__
    return AesError(f"the connection to {host(url)} failed ({cause}). Check that the agent is running there.")
