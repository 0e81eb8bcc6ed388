"""What a data set expects becomes checks, and further tools' files are read."""

import json

import yaml

from tests.commands.importing.samples import ARGUMENTS, AS_TEXT, ASKED, BEDROCK, CHAT, SAID, otlp, span

LONG = "The order was refunded in full, and the money arrives within five days."
AGENT = """
import os
import aes

CALLS = {"Refund 7": [("find", 7), ("refund", 7)], "And 8": [("refund", 8)]}

def run(message):
    calls, way = CALLS.get(message, []), os.environ["WAY"]
    calls = {"arguments": [(name, 9) for name, _ in calls], "order": calls[::-1], "turns": CALLS["And 8"]}.get(way, calls)
    said = "" if way == "empty" else "Refunded, in Paris."
    return aes.Response(said, tool_calls=[{"name": name, "arguments": {"order": order}} for name, order in calls])
"""


def write_lines(project, name, *entries):
    project.write(name, "".join(f"{json.dumps(entry)}\n" for entry in entries))


def invocation(asked, *calls):
    uses = [{"name": name, "args": {"order": order}} for name, order in calls]
    texts = {"user_content": {"parts": [{"text": asked}]}, "final_response": {"parts": [{"text": LONG}]}}
    return texts | {"intermediate_data": {"tool_uses": uses}}


def test_what_a_file_expects_is_checked(project):
    turns = [invocation(ASKED, ("find", 7), ("refund", 7)), invocation("And 8", ("refund", 8))]
    wanted = [{"name": "refund", "input_parameters": ARGUMENTS}]
    write_lines(
        project,
        "set.jsonl",
        {"eval_cases": [{"eval_id": "adk", "conversation": turns}]},
        {"id": "golden", "input": ASKED, "expected_output": "Refunded.", "expected_tools": wanted, "context": ["a"]},
        {"id": "ideal", "input": [{"role": "user", "content": "Where?"}], "ideal": ["Lyon", "Paris"]},
        {"id": "long", "input": "Why?", "expected_output": LONG},
        {"id": "log", "messages": CHAT},
        {"id": "chat", "messages": [{"role": "user", "content": "Hi"}, CHAT[3]]},
    )
    imported = project.aes("import", "set.jsonl", "--for-agent")
    for words in ("`context`", "a long expected answer", "the logged answers"):
        assert words in imported.err
    project.agent(AGENT)

    def failed(way):
        statuses = project.live(env={"WAY": way}).statuses
        assert "passed" not in (statuses.pop("long"), statuses.pop("chat"))
        return {name for name, status in statuses.items() if status != "passed"}

    assert failed("right") == set()
    assert failed("arguments") == {"adk", "golden"}
    assert failed("order") == {"adk"}
    assert failed("turns") == {"adk", "golden"}
    assert failed("empty") == {"adk", "golden", "ideal", "log"}


def test_a_short_expected_answer_must_be_a_word_and_a_call_without_a_name_is_left_out(project):
    rows = [("A", "Answer: B, a cat"), ("No.", "Yes, I know"), ("A", "(A)"), ("No.", "no")]
    entries = [{"input": said, "correct_answer": wanted} for wanted, said in rows]
    write_lines(project, "set.jsonl", *entries, {"input": "hi", "expected_tools": [{"tool": "search"}]})
    assert "Left out of 1 case: `expected_tools`" in project.aes("import", "set.jsonl", "--for-agent").err
    project.agent("def run(message): return message")
    assert list(project.live().statuses.values()) == ["failed", "failed", "passed", "passed", "pending"]


def test_a_judge_compares_with_a_long_expected_answer(project):
    project.settings('judge_model = "openai:m"')
    write_lines(project, "set.jsonl", {"input": "Why?", "expectedOutput": LONG})
    assert project.aes("import", "set.jsonl", "--for-agent").code == 0
    assert yaml.safe_load(project.read("cases/set.yaml"))["cases"][0]["turns"][0]["expect"] == {"reference": LONG}


def bedrock_log(name, messages, events):
    return {"id": name, "input": {"inputBodyJson": {"messages": messages}}, "output": {"outputBodyJson": events}}


def openinference(name, tool_input):
    call = "llm.output_messages.0.message.tool_calls.0.tool_call"
    asked = {"openinference.span.kind": "LLM", "llm.input_messages.0.message.role": "user"}
    asked |= {"llm.input_messages.0.message.content": ASKED, "llm.output_messages.0.message.role": "assistant"}
    tool = {"openinference.span.kind": "TOOL", "tool.name": "refund", "tool.parameters": {"order": {}}}
    calling = {} if tool_input else {f"{call}.function.name": "refund", f"{call}.function.arguments": AS_TEXT}
    text = "llm.output_messages.0.message.contents.0.message_content"
    spans = [span(1, asked | calling, name), span(3, asked | {f"{text}.type": "text", f"{text}.text": SAID}, name)]
    return otlp(*spans, *([span(2, tool | {"input.value": tool_input}, name)] if tool_input else []))


def interaction(method, path, sent, received):
    kind = {"content-type": ["application/json"]}
    request = {"method": method, "uri": f"https://api.openai.com/v1{path}", "headers": kind}
    response = {"status": {"code": 200}, "headers": kind, "body": {"string": json.dumps(received)}}
    return {"request": request | {"body": sent and json.dumps(sent)}, "response": response}


def test_further_formats_give_the_same_conversation(project):
    converse = [
        {"messageStart": {"role": "assistant"}},
        *({"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": text}}} for text in ("Refu", "nded.")),
        {"contentBlockStart": {"contentBlockIndex": 1, "start": {"toolUse": {"toolUseId": "a", "name": "refund"}}}},
        {"contentBlockDelta": {"contentBlockIndex": 1, "delta": {"toolUse": {"input": AS_TEXT}}}},
        {"messageStop": {"stopReason": "tool_use"}},
    ]
    use = {"type": "tool_use", "id": "a", "name": "refund", "input": {}}
    claude = [
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": SAID}},
        {"type": "content_block_start", "index": 1, "content_block": use},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": AS_TEXT}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        {"type": "message_stop"},
    ]
    calls = [{"toolCallType": "function", "toolCallId": "a", "toolName": "refund", "args": AS_TEXT}]
    vercel = otlp(
        span(1, {"ai.prompt": {"prompt": ASKED}, "ai.response.text": SAID}, "vercel"),
        span(2, {"ai.prompt.messages": CHAT[:1], "ai.response.toolCalls": calls}, "vercel", parent=1),
        span(3, {"ai.prompt.messages": CHAT[:1], "ai.response.text": SAID}, "vercel", parent=1),
    )
    called = [{"name": "refund", "input_parameters": ARGUMENTS}]
    trace = {"timestamp": "2030-01-01T00:00:00Z", "input": ASKED, "output": SAID}
    entries = [
        bedrock_log("converse", BEDROCK[:1], converse),
        bedrock_log("claude", CHAT[:1], claude),
        openinference("messages", None),
        openinference("kwargs", {"args": [], "sanitize_inputs_outputs": False, "kwargs": ARGUMENTS}),
        openinference("args", {"args": [7], "kwargs": {}}),
        vercel,
        {"id": "golden", "input": ASKED, "actual_output": SAID, "expected_output": None, "tools_called": called},
        {"id": "trace-1", **trace, "observations": []},
        {"trace": {"id": "trace-2", "projectId": "p", **trace}, "observations": []},
        {"data": [{"id": "trace-3", **trace}]},
        {"trace": {"id": "trace-4", **trace}},
    ]
    write_lines(project, "log.jsonl", *entries)
    queued = {"id": "resp_1", "object": "response", "status": "queued", "background": True, "output": []}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": SAID}]}
    call = {"type": "function_call", "call_id": "a", "name": "refund", "arguments": AS_TEXT}
    done = interaction("GET", "/responses/resp_1", None, queued | {"status": "completed", "output": [said, call]})
    begun = interaction("POST", "/responses", {"model": "m", "input": ASKED, "background": True}, queued)
    polled = interaction("GET", "/responses/resp_1", None, queued)
    project.write(
        "background.yaml", yaml.safe_dump({"interactions": json.loads(json.dumps([begun, polled, done, done]))})
    )
    imported = project.aes("import", "log.jsonl", "background.yaml")
    assert imported.code == 0, imported.text
    cases = project.replay().json["cases"]
    assert len(cases) == len(entries) + 1
    for case in cases:
        trial = case["trials"][0]
        (turn,) = trial["transcript"]["turns"]
        made = [(call["name"], call["arguments"]) for call in trial.get("tool_calls", ())]
        wanted = [] if case["id"].startswith("trace") else [("refund", ARGUMENTS)]
        assert (turn["input"], turn["output"], made) == (ASKED, SAID, wanted), case["id"]
