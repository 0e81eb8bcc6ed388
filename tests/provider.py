"""A scripted provider on loopback, which speaks OpenAI chat completions and Anthropic messages."""

import json
import threading
import time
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
        """The last message's content."""
        return self.body["messages"][-1]["content"]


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
            reply = (_anthropic if "/messages" in seen.path else _openai)(seen.body, say)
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
