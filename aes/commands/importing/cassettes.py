"""vcrpy's cassettes. Their model calls are read as a recording's are, and one cassette is one conversation."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from aes import providers
from aes.capture.http import decompress, reply_body, request_body
from aes.commands.importing import decoded
from aes.commands.importing.conversation import (
    Answer,
    Conversation,
    Result,
    Step,
    Unread,
    questions,
    split_at_question,
)
from aes.commands.importing.entries import Entry, Findings
from aes.core.exchange import Exchange, Reply, Request
from aes.core.fields import as_list
from aes.core.transcript import ToolCall

NAME = "vcrpy cassettes (YAML, JSON)"

_NEEDS = "needs a `request` with its `method` and `uri`, and a `response` with its status. Its cassette is not read."


def recognises(value: Any) -> bool:
    return isinstance(value, dict) and "interactions" in value


def read(entries: Sequence[Entry], findings: Findings) -> None:
    for entry in entries:
        with findings.reading(entry, "needs `interactions`, each with a `request` and a `response`.", "the cassette"):
            interactions = entry.items("interactions")
            exchanges = []
            for number, interaction in enumerate(interactions, 1):
                with findings.reading(interaction, _NEEDS, f"interaction {number}"):
                    exchanges.append(_exchange(interaction.value))
            if len(exchanges) == len(interactions):  # One that was not read may hold a tool call.
                findings.add(_conversation(entry.name, exchanges), entry, "the cassette")


def _conversation(name: str, exchanges: list[Exchange]) -> Conversation:
    """A new question starts a turn. While the model waits for a tool, it is that tool's own use of a model."""
    conversation = Conversation(name)
    asked: list[Any] = []
    waits_for_a_tool = False
    steps: list[Step] = []
    for exchange in exchanges:
        reply = _reply(exchange)
        if not reply:
            continue
        prompt = decoded.prompt_steps(exchange.request)
        earlier, since = split_at_question(prompt)
        now_asked = questions(prompt)
        continues = now_asked[: len(asked)] == asked
        if now_asked and not continues and waits_for_a_tool:
            reply = [step for step in reply if not isinstance(step, Answer)]
        else:
            if now_asked and now_asked != asked:
                steps += earlier[-1:] if asked else prompt
                asked = now_asked
            waits_for_a_tool = any(isinstance(step, ToolCall) for step in reply)
        steps += reply
        if questions(steps) or conversation.turns:
            conversation.add(steps)
            conversation.add(step for step in since if isinstance(step, Result))
            steps = []
    return conversation


def _reply(exchange: Exchange) -> list[Step]:
    """Empty where no model answered."""
    call = providers.read_call(exchange)
    if call is None or not 200 <= exchange.reply.status < 300:
        return []
    if providers.is_model_call(exchange.request) and not providers.is_chat(exchange.request):
        return []
    steps: list[Step] = [Answer(call.text or call.refusal), *call.tool_calls]
    return [*steps, Unread("a model's response")] if call.error or call.unread else steps


def _exchange(interaction: dict[str, Any]) -> Exchange:
    sent = interaction["request"]
    content, content_type = _body(sent)
    form, body = request_body(content, content_type)
    api = providers.recognise(urlsplit(sent["uri"]).path, body, False)
    request = Request(method=sent["method"].upper(), url=sent["uri"], api=api, form=form, body=body)

    received = interaction["response"]
    content, content_type = _body(received)
    status = int(received.get("status_code") or received["status"]["code"])
    reply = Reply(status, {"content-type": content_type}, **reply_body(content, content_type, whole=True))
    return Exchange(request=request, reply=reply)


def _body(message: dict[str, Any]) -> tuple[bytes, str]:
    """The bytes and their type. Where they are depends on vcrpy's version, and on a project's own serializer."""
    headers = {
        name.lower(): ", ".join(map(str, as_list(value))) for name, value in (message.get("headers") or {}).items()
    }
    body = message.get("body", message.get("content"))
    if isinstance(body, dict):
        body = body["string"]
    if "parsed_body" in message:
        body = json.dumps(message["parsed_body"], default=str)
    if isinstance(body, bytes):
        with contextlib.suppress(ValueError):  # vcrpy may have undone it, and left the header.
            body = decompress(body, headers.get("content-encoding", ""))
    else:
        body = (body or "").encode(errors="backslashreplace")
    return body, headers.get("content-type", "")
