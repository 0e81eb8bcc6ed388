"""A scripted provider on loopback, which answers each request in the API that its path names.

It speaks OpenAI chat completions, Anthropic messages, Gemini, Gemini Interactions, Bedrock and Ollama.
"""

import base64
import json
import re
import struct
import threading
import time
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    content: bytes

    @property
    def body(self):
        return json.loads(self.content)

    @property
    def last(self):
        """The last message's content. Where an API has no other form for text than a lone part, it is that text."""
        body = self.body
        said = next(body[key] for key in ("messages", "contents", "input", "prompt") if key in body)
        if isinstance(said, str):
            return said
        content = said[-1].get("parts") or said[-1].get("content", said[-1])
        is_lone_text = isinstance(content, list) and [list(part) for part in content] == [["text"]]
        return content[0]["text"] if is_lone_text else content


@dataclass
class Say:
    """A model's answer. `calls` holds (name, arguments) pairs."""

    text: str = ""
    calls: list = field(default_factory=list)


@dataclass
class Raw:
    """Any response. A list of chunks is sent piece by piece, and `drop` cuts the connection before the end."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    drop: bool = False
    pause: float = 0.0


class Provider(ThreadingHTTPServer):
    """Set `script` to a function from `Seen` to text, `Say` or `Raw`. By default it echoes."""

    request_queue_size = 2048

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.script = lambda seen: f"echo: {seen.last}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def say(self, *answers):
        """Give these answers in order, and then the last one for ever."""
        left = list(answers)
        self.script = lambda seen: left.pop(0) if len(left) > 1 else left[0]

    @property
    def environment(self):
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_API_KEY": "sk-scripted-0123456789abcdef",
            "ANTHROPIC_API_KEY": "sk-ant-scripted-0123456789abcdef",
        }

    @property
    def cloud_environment(self):
        """For boto3, google-genai and ollama: each is sent here, and never looks for a metadata server."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_ACCESS_KEY_ID": "SCRIPTED0123456789",
            "AWS_SECRET_ACCESS_KEY": "scripted-0123456789",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GOOGLE_VERTEX_BASE_URL": self.url,
            "GEMINI_API_KEY": "scripted-gemini-0123456789",
            "NO_GCE_CHECK": "true",
            "OLLAMA_HOST": self.url,
        }

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in many tests."""

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def answer(self):
        seen = Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, self.content())
        self.server.seen.append(seen)
        reply = self.server.script(seen)
        if not isinstance(reply, Raw):
            say = Say(reply) if isinstance(reply, str) else reply
            reply = spoken(seen.path, seen.body, say)
        self.send(reply)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = answer

    def content(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        content = b""
        while size := int(self.rfile.readline(), 16):
            content += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return content

    def send(self, raw):
        self.close_connection = self.close_connection or raw.drop
        if raw.drop and not raw.body:
            return
        body = json.dumps(raw.body) if isinstance(raw.body, dict) else raw.body
        chunks = [c.encode() if isinstance(c, str) else c for c in (body if isinstance(body, list) else [body])]
        self.send_response(raw.status)
        framing = {"transfer-encoding": "chunked"} if isinstance(body, list) else {"content-length": len(chunks[0])}
        for name, value in ({"content-type": "application/json"} | framing | raw.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if not isinstance(body, list):
            self.wfile.write(b"" if self.command == "HEAD" else chunks[0])
            return
        for chunk in chunks if raw.drop else [*chunks, b""]:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            time.sleep(raw.pause)


def spoken(path, body, say):
    """An answer as the API at this path gives it: streamed, if the request asks for that."""
    path = path.partition("?")[0]
    if re.search(r"/model/.+/converse(-stream)?$", path):
        return _converse(body, say, streamed=path.endswith("-stream"))
    if re.search(r"/model/.+/invoke(-with-response-stream)?$", path):
        return _claude_on_bedrock(body, say, streamed=path.endswith("-stream"))
    if path.endswith(("/api/chat", "/api/generate")):
        return _ollama(body, say)
    if path.endswith((":generateContent", ":streamGenerateContent")):
        return _gemini(say, streamed=":stream" in path)
    if path.endswith("/interactions"):
        return _interaction(body, say)
    if "/messages" in path or path.endswith("awPredict"):
        return _anthropic({"model": "claude"} | body, say)
    return _openai(body, say)


def _pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def _stream(events):
    return Raw(events, headers={"content-type": "text/event-stream"})


def _openai(body, say):
    calls = [
        {
            "id": f"call_{len(body['messages'])}_{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for n, (name, arguments) in enumerate(say.calls)
    ]
    head = {"id": "chatcmpl-1", "created": 1, "model": body.get("model")}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    stop = "tool_calls" if calls else "stop"
    if not body.get("stream"):
        message = {"role": "assistant", "content": say.text or None} | ({"tool_calls": calls} if calls else {})
        choices = [{"index": 0, "message": message, "finish_reason": stop}]
        return Raw(head | {"object": "chat.completion", "choices": choices, "usage": usage})
    deltas = [{"role": "assistant"}, *({"content": piece} for piece in _pieces(say.text))]
    deltas += [{"tool_calls": [call | {"index": n}]} for n, call in enumerate(calls)]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": stop}], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return _stream([f"data: {event}\n\n" for event in [*events, "[DONE]"]])


def _anthropic(body, say):
    blocks = [{"type": "text", "text": say.text}] * bool(say.text) + [
        {"type": "tool_use", "id": f"toolu_{len(body['messages'])}_{n}", "name": name, "input": arguments}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    stop = "tool_use" if say.calls else "end_turn"
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    message["usage"] = {"input_tokens": 10, "output_tokens": 5}
    if not body.get("stream"):
        return Raw(message | {"content": blocks, "stop_reason": stop})
    events = [{"type": "message_start", "message": message | {"content": []}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": p} for p in _pieces(block["text"])]
        else:
            pieces = _pieces(json.dumps(block["input"]))
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in pieces]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}})
    return _stream([f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in [*events, {"type": "message_stop"}]])


def aws_frame(kind, payload, message_type="event"):
    """One frame of AWS's binary event stream."""
    named = {f":{message_type}-type": kind, ":content-type": "application/json", ":message-type": message_type}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in named.items()
    )
    content = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(content), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + content
    return frame + struct.pack(">I", zlib.crc32(frame))


def aws_chunks(events):
    """A model's own events, as InvokeModel's response stream wraps them."""
    encoded = [base64.b64encode(json.dumps(event).encode()).decode() for event in events]
    return aws_stream([aws_frame("chunk", {"bytes": each}) for each in encoded])


def aws_stream(frames):
    return Raw(frames, headers={"content-type": "application/vnd.amazon.eventstream"})


def _converse(body, say, streamed):
    uses = [
        {"toolUseId": f"tooluse_{len(body['messages'])}_{n}", "name": name, "input": arguments}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    stop = {"stopReason": "tool_use" if uses else "end_turn"}
    counts = {"usage": {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}, "metrics": {"latencyMs": 1}}
    if not streamed:
        content = ([{"text": say.text}] if say.text else []) + [{"toolUse": use} for use in uses]
        return Raw({"output": {"message": {"role": "assistant", "content": content}}} | stop | counts)
    events = [("messageStart", {"role": "assistant"})]
    if say.text:
        events += [("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": p}}) for p in _pieces(say.text)]
        events.append(("contentBlockStop", {"contentBlockIndex": 0}))
    for index, use in enumerate(uses, 1):
        at = {"contentBlockIndex": index}
        pieces = _pieces(json.dumps(use.pop("input")))
        events.append(("contentBlockStart", at | {"start": {"toolUse": use}}))
        events += [("contentBlockDelta", at | {"delta": {"toolUse": {"input": piece}}}) for piece in pieces]
        events.append(("contentBlockStop", at))
    return aws_stream([aws_frame(*event) for event in [*events, ("messageStop", stop), ("metadata", counts)]])


def _claude_on_bedrock(body, say, streamed):
    answer = _anthropic(body | {"model": "claude", "stream": streamed}, say)
    return aws_chunks([json.loads(event.partition("data: ")[2]) for event in answer.body]) if streamed else answer


def _ollama(body, say):
    def line(text, **more):
        said = {"message": {"role": "assistant", "content": text} | more} if "messages" in body else {"response": text}
        return {"model": body["model"], "created_at": "2026-01-01T00:00:00Z", "done": False} | said

    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in say.calls]
    asked = {"tool_calls": calls} if calls else {}
    end = {"done": True, "done_reason": "stop", "prompt_eval_count": 10, "eval_count": 5}
    if not body.get("stream", True):
        return Raw(line(say.text, **asked) | end)
    lines = [*map(line, _pieces(say.text)), *([line("", **asked)] if calls else []), line("") | end]
    return Raw([json.dumps(each) + "\n" for each in lines], headers={"content-type": "application/x-ndjson"})


def _gemini(say, streamed):
    def chunk(parts, **more):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, "index": 0} | more]}

    calls = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in say.calls]
    usage = {"usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}}
    if not streamed:
        return Raw(chunk(([{"text": say.text}] if say.text else []) + calls, finishReason="STOP") | usage)
    chunks = [chunk([{"text": piece}]) for piece in _pieces(say.text)]
    chunks.append(chunk(calls or [{"text": ""}], finishReason="STOP") | usage)
    return _stream([f"data: {json.dumps(each)}\r\n\r\n" for each in chunks])


def _interaction(body, say):
    steps = [{"type": "model_output", "content": [{"type": "text", "text": say.text}]}] if say.text else []
    steps += [
        {"type": "function_call", "id": f"fc_{n}", "name": name, "arguments": arguments}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    head = {"id": "v1_1", "object": "interaction", "model": body.get("model")}
    usage = {"total_input_tokens": 10, "total_output_tokens": 5, "total_tokens": 15}
    end = head | {"status": "requires_action" if say.calls else "completed", "usage": usage}
    if not body.get("stream"):
        return Raw(end | {"steps": steps})
    events = [{"event_type": "interaction.created", "interaction": head | {"status": "in_progress"}}]
    for index, step in enumerate(steps):
        if step["type"] == "model_output":
            start = {"type": "model_output"}
            deltas = [{"type": "text", "text": piece} for piece in _pieces(say.text)]
        else:
            start = step | {"arguments": {}}
            deltas = [{"type": "arguments_delta", "arguments": p} for p in _pieces(json.dumps(step["arguments"]))]
        events.append({"event_type": "step.start", "index": index, "step": start})
        events += [{"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"event_type": "step.stop", "index": index})
    events.append({"event_type": "interaction.completed", "interaction": end})
    return _stream([f"event: {event['event_type']}\ndata: {json.dumps(event)}\n\n" for event in events])
