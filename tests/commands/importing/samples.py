"""One conversation in every format: the user asks for a refund, the agent calls `refund`, and it answers."""

import gzip
import json

import yaml

ASKED = "Refund 7"
SAID = "Refunded."
ARGUMENTS = {"order": 7}
AS_TEXT = json.dumps(ARGUMENTS)

CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "refund", "arguments": AS_TEXT}}
CHAT = [
    {"role": "user", "content": ASKED},
    {"role": "assistant", "content": None, "tool_calls": [CHAT_CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "done"},
    {"role": "assistant", "content": SAID},
]
BEDROCK = [
    {"role": "user", "content": [{"text": ASKED}, {"cachePoint": {"type": "default"}}]},
    {"role": "assistant", "content": [{"toolUse": {"toolUseId": "a", "name": "refund", "input": ARGUMENTS}}]},
    {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": "done"}]}}]},
    {"role": "assistant", "content": [{"text": SAID}]},
]
GEMINI = [
    {"role": "user", "parts": [{"text": ASKED}]},
    {
        "role": "model",
        "parts": [{"text": "Hm.", "thought": True}, {"functionCall": {"name": "refund", "args": ARGUMENTS}}],
    },
    {"role": "user", "parts": [{"text": None, "function_response": {"name": "refund", "response": "done"}}]},
    {"role": "model", "parts": [{"text": SAID}]},
]
RESPONSES = [
    {"role": "user", "content": [{"type": "input_text", "text": ASKED}]},
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "call_id": "a", "name": "refund", "arguments": AS_TEXT},
    {"type": "function_call_output", "call_id": "a", "output": "done"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": SAID}]},
]
LANGCHAIN = [
    ("human", "HumanMessage", {"content": ASKED}),
    (
        "ai",
        "AIMessage",
        {
            "content": [{"type": "tool_use", "id": "a", "name": "refund", "input": ARGUMENTS}],
            "tool_calls": [{"name": "refund", "args": ARGUMENTS, "id": "a", "type": "tool_call"}],
            "invalid_tool_calls": [],
        },
    ),
    ("tool", "ToolMessage", {"content": "done", "tool_call_id": "a"}),
    ("ai", "AIMessage", {"content": SAID}),
]
GEN_AI = [
    {"role": "user", "parts": [{"type": "text", "content": ASKED}]},
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "a", "name": "refund", "arguments": ARGUMENTS}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "a", "response": "done"}]},
    {"role": "assistant", "parts": [{"type": "text", "content": SAID}]},
]


def span(number, attributes, trace, parent=None):
    pairs = [
        {"key": key, "value": {"stringValue": value if isinstance(value, str) else json.dumps(value)}}
        for key, value in attributes.items()
    ]
    ids = {"traceId": trace, "spanId": f"s{number}", "parentSpanId": f"s{parent}" if parent else ""}
    return ids | {"name": "span", "startTimeUnixNano": str(number), "attributes": pairs}


def chat_span(number, prompt, reply, trace, parent=None, **more):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": prompt, "gen_ai.output.messages": reply}
    return span(number, attributes | more, trace, parent)


def tool_span(number, trace, name="refund"):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return span(number, attributes | {"gen_ai.tool.call.arguments": ARGUMENTS}, trace)


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def observation(number, kind, given, returned, trace, name="step"):
    row = {
        "id": f"o{number}",
        "traceId": trace,
        "type": kind,
        "name": name,
        "startTime": f"2030-01-01T00:00:0{number}Z",
    }
    return row | {"input": json.dumps(given), "output": json.dumps(returned)}


def observations(trace):
    return [
        observation(3, "GENERATION", CHAT[:3], CHAT[3], trace),
        observation(2, "TOOL", ARGUMENTS, None, trace, name="refund"),
        observation(1, "GENERATION", CHAT[:1], CHAT[1], trace),
    ]


def interaction(messages, answer):
    body = json.dumps({"choices": [{"index": 0, "message": answer, "finish_reason": "stop"}]})
    headers = {"Content-Type": ["application/json"], "Content-Encoding": ["gzip"]}
    return {
        "request": {
            "method": "POST",
            "uri": "https://models.example/v1/chat/completions",
            "headers": {"authorization": ["Bearer sk-cassette-0123456789abcdef"]},
            "body": json.dumps({"model": "m", "messages": messages}),
        },
        "response": {"status": {"code": 200}, "headers": headers, "body": {"string": gzip.compress(body.encode())}},
    }


def eval_set(name, between):
    turn = {"userContent": GEMINI[0], "finalResponse": GEMINI[3], "intermediateData": between}
    return {"evalSetId": "set", "evalCases": [{"evalId": name, "conversation": [turn]}]}


NUMBERED = {
    "gen_ai.request.model": "m",
    "gen_ai.prompt.0.role": "user",
    "gen_ai.prompt.0.content": ASKED,
    "gen_ai.prompt.1.role": "assistant",
    "gen_ai.prompt.1.tool_calls.0.id": "a",
    "gen_ai.prompt.1.tool_calls.0.name": "refund",
    "gen_ai.prompt.1.tool_calls.0.arguments": AS_TEXT,
    "gen_ai.prompt.2.role": "tool",
    "gen_ai.prompt.2.tool_call_id": "a",
    "gen_ai.prompt.2.content": "done",
    "gen_ai.completion.0.content": SAID,
}
DATA = {
    "bedrock": {"messages": BEDROCK},
    "bedrock-log": {
        "input": {"inputBodyJson": {"messages": BEDROCK[:3]}},
        "output": {"outputBodyJson": {"output": {"message": BEDROCK[3]}, "stopReason": "end_turn"}},
    },
    "gemini": {"contents": GEMINI},
    "gemini-call": {"request": {"contents": GEMINI[:3]}, "response": {"candidates": [{"content": GEMINI[3]}]}},
    "responses": RESPONSES,
    "responses-call": {"request": {"input": RESPONSES[:4]}, "response": {"output": RESPONSES[4:]}},
    "langchain-dicts": [{"type": kind, "data": fields} for kind, _, fields in LANGCHAIN],
    "langchain-state": {"messages": [{"type": kind, **fields} for kind, _, fields in LANGCHAIN]},
    "langchain-dumpd": [
        {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", name], "kwargs": fields}
        for _, name, fields in LANGCHAIN
    ],
    "otel": otlp(
        chat_span(30, GEN_AI[:3], GEN_AI[3:], "otel"),
        tool_span(20, "otel"),
        chat_span(8, GEN_AI[:1], GEN_AI[1:2], "otel"),
        chat_span(9, CHAT[:1], CHAT[1:2], "otel", parent=8),
    ),
    "otel-numbered": otlp(span(1, NUMBERED, "otel-numbered")),
    "langfuse": {
        "trace": {"id": "langfuse", "timestamp": "2030-01-01T00:00:00Z", "input": ASKED, "bookmarked": False},
        "observations": observations("langfuse"),
    },
    "langfuse-page": {"data": observations("langfuse-page"), "meta": {}},
    "adk": eval_set(
        "adk",
        {
            "toolUses": [{"name": "refund", "args": ARGUMENTS}],
            "toolResponses": [{"name": "refund", "response": "done"}],
        },
    ),
    "adk-events": eval_set("adk-events", {"invocationEvents": [{"content": content} for content in GEMINI[1:3]]}),
}
FILES = {f"{name}.json": json.dumps(data, indent=1) for name, data in DATA.items()}
FILES["cassette.yaml"] = yaml.safe_dump(
    {"interactions": [interaction(CHAT[:1], CHAT[1]), interaction(CHAT[:3], CHAT[3])]}
)
