"""A secret that a reply spells out in pieces is hidden, and the reply can still be read."""

import base64
import json
import re

import pytest
from botocore.eventstream import EventStreamBuffer
from msgspec.structs import replace

from aes import providers
from aes.redaction.redactor import Redactor
from tests.provider import Raw, Say, aws_frame, aws_stream, spoken
from tests.providers.traffic import STREAMED, WHOLE, exchange, stream

SECRET = "hush-12345678"
PIECES = ["say hu", "sh-12", "345", "678 now"]


def hidden(original):
    redactor = Redactor(None, [re.compile(r"hush-\d{8}")], "", {})
    return replace(original, reply=redactor.reply(original.reply, original.request))


def content(recorded):
    return b"".join(recorded.reply.chunks())


def frames_of(recorded):
    """As botocore reads them, which refuses a wrong checksum."""
    buffer = EventStreamBuffer()
    buffer.add_data(content(recorded))
    return list(buffer)


@pytest.mark.parametrize("name", STREAMED)
def test_an_answer_and_its_arguments_are_hidden_across_events(name):
    say = Say(f"It is {SECRET}.", [("send", {"code": SECRET})])
    call = providers.read_call(hidden(exchange(*STREAMED[name], spoken(*STREAMED[name], say))))
    placeholder = call.tool_calls[0].arguments["code"]
    assert placeholder.startswith("<aes:redacted:")
    assert (call.text, call.error) == (f"It is {placeholder}.", "")


@pytest.mark.parametrize("name", STREAMED)
def test_a_stream_with_nothing_to_hide_keeps_its_bytes(name):
    original = exchange(*STREAMED[name], spoken(*STREAMED[name], Say("Nothing here.", [("send", {"n": 1})])))
    assert content(hidden(original)) == content(original)


@pytest.mark.parametrize("name", ["converse", "invoke"])
def test_changed_frames_have_valid_checksums(name):
    raw = spoken(*STREAMED[name], Say(f"It is {SECRET}."))
    assert len(frames_of(hidden(exchange(*STREAMED[name], raw)))) == len(raw.body)


def test_a_bedrock_agents_text_is_hidden_inside_its_base64():
    frames = [aws_frame("chunk", {"bytes": base64.b64encode(piece.encode()).decode()}) for piece in PIECES]
    recorded = hidden(exchange("/agents/A/agentAliases/B/sessions/C/text", {"inputText": "hi"}, aws_stream(frames)))
    text = b"".join(base64.b64decode(json.loads(frame.payload)["bytes"]) for frame in frames_of(recorded))
    assert re.fullmatch(rb"say <aes:redacted:\w+> now", text)


def token(text):
    entry = {"token": text, "logprob": -1, "bytes": list(text.encode())}
    return entry | {"top_logprobs": [entry]}


def lines(events):
    return "".join(json.dumps(event) + "\n" for event in events)


RESPONSES = "/v1/responses", {"model": "m", "input": "hi", "stream": True}
TOOL = "/tool", {}
CANDIDATES = [{"candidates": [{"token": piece, "tokenId": 12}]} for piece in PIECES]
GEMINI_TOKENS = {"chosenCandidates": [{"token": piece} for piece in PIECES], "topCandidates": CANDIDATES}
SPLIT = {
    "logprobs": (WHOLE["chat"], {"choices": [{"logprobs": {"content": [token(piece) for piece in PIECES]}}]}),
    "streamed logprobs": (STREAMED["chat"], [{"choices": [{"logprobs": {"content": [token(p)]}}]} for p in PIECES]),
    "responses logprobs": (RESPONSES, [{"type": "response.output_text.delta", "logprobs": [token(p)]} for p in PIECES]),
    "gemini logprobs": (WHOLE["gemini"], {"candidates": [{"logprobsResult": GEMINI_TOKENS}]}),
    "ollama logprobs": (STREAMED["ollama"], lines({"logprobs": [token(piece)]} for piece in PIECES)),
    "completion logprobs": (
        ("/v1/completions", {"model": "m", "prompt": "hi"}),
        {"choices": [{"logprobs": {"tokens": PIECES, "top_logprobs": [{piece: -1} for piece in PIECES]}}]},
    ),
    "custom tool": (STREAMED["chat"], [{"choices": [{"delta": {"tool_calls": [{"custom": {"input": p}}]}}]} for p in PIECES]),
    "responses custom tool": (RESPONSES, [{"type": "response.custom_tool_call_input.delta", "delta": p} for p in PIECES]),
    "transcript": (STREAMED["chat"], [{"choices": [{"delta": {"audio": {"transcript": p}}}]} for p in PIECES]),
    "a server's own field": (STREAMED["chat"], [{"choices": [{"delta": {"details": [{"summary": p}]}}]} for p in PIECES]),
    "a block's start": (
        STREAMED["claude"],
        [
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": PIECES[0]}},
            *({"type": "content_block_delta", "index": n, "delta": {"text": p}} for n, p in enumerate(PIECES[1:])),
        ],
    ),
    "an array": (STREAMED["gemini"], json.dumps([{"candidates": [{"content": {"parts": [{"text": p}]}}]} for p in PIECES], indent=3)),
    "ollama thinking": (STREAMED["ollama"], lines({"message": {"thinking": piece}} for piece in PIECES)),
    "unknown lines": (TOOL, lines({"output": {"chunk": piece}} for piece in PIECES)),
    "unknown events": (TOOL, [{"token": {"id": 1, "text": piece}} for piece in PIECES]),
    "unknown events of text": (TOOL, PIECES),
    "bare words": (TOOL, Raw([f"data: {p}\n\n" for p in PIECES], headers={"content-type": "text/event-stream"})),
    "mislabelled events": (TOOL, Raw(stream({"v": piece} for piece in PIECES), headers={"content-type": "text/plain"})),
}  # fmt: skip


@pytest.mark.parametrize("name", SPLIT)
def test_no_piece_of_a_split_secret_is_kept(name):
    api, body = SPLIT[name]
    text = content(hidden(exchange(*api, body))).decode()
    assert "<aes:redacted:" in text
    assert "sh-12" not in text
    assert json.dumps(list(b"sh-12")) not in text


def test_rows_that_each_hold_a_whole_match_are_not_joined_into_one():
    original = exchange(*TOOL, lines({"email": address} for address in ("ann@a.org", "bob@b.org")))
    reply = Redactor(None, [re.compile(r"[\w.]+@[\w.]+")], "", {}).reply(original.reply, original.request)
    assert [bool(re.fullmatch(r"<aes:redacted:\w+>", json.loads(line)["email"])) for line in reply.text] == [True, True]
