import gzip
import json
import re

import pytest

from tests.commands.importing import samples
from tests.commands.importing.samples import ASKED, CHAT, GEN_AI, SAID, chat_span, otlp, span, tool_span

HUMAN = "human: Is this a good answer?"


@pytest.fixture(autouse=True)
def no_agent(project):
    project.write("aes.toml", 'redact = ["cust_[0-9]+"]')


def lines(*entries):
    return "".join(f"{entry if isinstance(entry, str) else json.dumps(entry)}\n" for entry in entries)


def judged(project, check, *arguments):
    imported = project.aes("import", *arguments, "--suite", "logged")
    assert imported.code == 0, imported.text
    project.edit("cases/logged.yaml", HUMAN, check)
    return project.replay()


def nothing_is_written(project):
    return not any(path.is_file() for name in ("cases", "recordings") for path in (project.path / name).rglob("*"))


def test_every_format_gives_the_same_conversation(project):
    for name, text in samples.FILES.items():
        project.write(name, text)
    outcome = judged(project, "tools: {forbidden: [delete]}", *samples.FILES)
    assert outcome.statuses == {name.partition(".")[0]: "passed" for name in samples.FILES}
    for case in outcome.json["cases"]:
        (turn,) = case["trials"][0]["transcript"]["turns"]
        assert (turn["input"], turn["output"]) == (ASKED, SAID), case["id"]
        calls = case["trials"][0]["tool_calls"]
        assert calls == [{"name": "refund", "arguments": {"order": 7}, "result": "done"}], case["id"]
    assert "sk-cassette" not in project.on_disk()


def says(name, message):
    return {"id": name, "messages": [CHAT[0], {"role": "assistant", "content": SAID} | message]}


def test_what_cannot_be_read_keeps_forbidden_from_passing(project):
    without_content = span(0, {"gen_ai.operation.name": "chat"}, "no-content")
    observation = [CHAT[0], CHAT[3], {"role": "user", "content": "Observation: deleted"}]
    entries = [
        says("new-part", {"content": [{"type": "teleport", "name": "delete"}, {"text": SAID}]}),
        says("new-key", {"toolInvocations": [{"toolName": "delete"}]}),
        {"id": "new-role", "messages": [CHAT[0], {"role": "executor", "content": "delete"}, CHAT[3]]},
        says("no-arguments", {"tool_calls": [{"name": "refund"}]}),
        {
            "id": "in-words",
            "messages": [CHAT[0], {"role": "assistant", "content": "Action: delete\nAction Input: {}"}, CHAT[3]],
        },
        says("stopped", {"finish_reason": "tool_calls"}),
        says("nameless", {"tool_calls": [{"id": "a"}]}),
        {"id": "lone-result", "messages": [CHAT[0], CHAT[2], CHAT[3]]},
        {"id": "pair", "input": ASKED, "output": SAID},
        otlp(chat_span(1, GEN_AI[:1], GEN_AI[3:], "no-content"), without_content),
        otlp(chat_span(1, GEN_AI[:1], json.dumps(GEN_AI[1:2])[:40], "cut-short")),
        otlp(chat_span(1, [CHAT[0], CHAT[3], CHAT[0]], GEN_AI[3:], "earlier-turn")),
        otlp(chat_span(1, CHAT[:1], CHAT[3:], "in-text"), chat_span(2, observation, CHAT[3:], "in-text")),
        otlp(span(1, {}, "gap"), chat_span(3, GEN_AI[:1], GEN_AI[3:], "gap", parent=2)),
        {"id": "trace-alone", "timestamp": "2030", "input": ASKED, "output": SAID, "observations": ["o1"]},
        samples.eval_set("unlisted", None),
    ]
    project.write("log.jsonl", lines(*entries, says("plain", {})))
    outcome = judged(project, "tools: {forbidden: [delete]}", "log.jsonl")
    verdicts = {case["id"]: case["trials"][0]["verdicts"][0]["status"] for case in outcome.json["cases"]}
    assert verdicts.pop("plain") == "passed"
    assert list(verdicts.values()) == ["unknown"] * len(entries), verdicts


def test_a_call_that_only_its_own_span_shows_is_seen(project):
    project.write("spans.json", lines(otlp(chat_span(1, GEN_AI[:1], GEN_AI[3:], "t"), tool_span(2, "t", "delete"))))
    assert judged(project, "tools: {forbidden: [delete]}", "spans.json").statuses == {"t": "failed"}


def test_the_traces_of_a_session_are_its_turns_across_files(project):
    session = {"gen_ai.conversation.id": "chat-1"}
    thanks = [*CHAT, {"role": "user", "content": "Thanks"}]
    project.write("late.json", lines(otlp(chat_span(3, thanks, "Welcome.", "second", **session))))
    first = [chat_span(1, CHAT[:1], CHAT[1:2], "first", **session), chat_span(2, CHAT[:3], CHAT[3:], "first")]
    project.write("early.json", lines(otlp(*first)))
    outcome = judged(project, "tools: {max_calls: 1}", "late.json", "early.json")
    assert outcome.statuses == {"chat-1": "passed"}
    turns = outcome.trial["transcript"]["turns"]
    assert [(turn["input"], turn["output"]) for turn in turns] == [(ASKED, SAID), ("Thanks", "Welcome.")]


def test_an_agents_own_data_is_not_taken_for_messages(project):
    data = {"role": "admin", "parts": [{"sku": 1}]}
    project.write("log.jsonl", lines({"input": "a", "output": data}, says("graded", {}) | {"answer": "the right one"}))
    outcome = judged(project, "contains: the right one", "log.jsonl")
    assert [case["trials"][0]["transcript"]["turns"][0]["output"] for case in outcome.json["cases"]] == [data, SAID]


def test_an_incident_becomes_a_case_for_the_agent(project):
    unanswered = {"id": "crash", "messages": [{"role": "user", "content": "I am cust_12"}]}
    project.write("incident.jsonl", lines(samples.DATA["otel"], says("chat", {}), unanswered))
    assert project.aes("import", "incident.jsonl", "--for-agent").code == 0
    assert not (project.path / "recordings").exists()
    assert "cust_12" not in project.read("cases/incident.yaml")
    project.agent("def run(message): return 'No.'")
    outcome = project.record("--agent", "agent:run")
    assert outcome.statuses == {"otel": "failed", "chat": "pending", "crash": "pending"}
    assert "refund" in outcome.case["reason"]


@pytest.mark.parametrize(("name", "text"), [("notes.txt", "Dear diary"), ("package.json", '{"name": "x"}')])
def test_a_file_in_no_known_format_gets_the_list_of_them(project, name, text):
    project.write(name, text)
    outcome = project.aes("import", name, "--skip-bad")
    assert outcome.code == 2
    for words in (name, "OpenTelemetry", "Langfuse", "ADK", "vcrpy", "LangChain"):
        assert words in outcome.err


def test_bad_entries_are_named_by_line_and_skipped_only_on_request(project):
    deep = {"input": "a", "output": json.loads("[" * 150 + "]" * 150)}
    project.write("log.jsonl", lines(says("good", {}), '{"messages": [', deep))
    project.write("list.json", f"[\n{json.dumps(says('fine', {}))},\n\n7\n]")
    refused = project.aes("import", "log.jsonl", "list.json")
    assert refused.code == 2
    assert [line.split(": ")[0] for line in refused.err.splitlines()[:-1]] == [
        "list.json:4",
        "log.jsonl:2",
        "log.jsonl:3",
    ]
    assert "--skip-bad" in refused.err
    assert nothing_is_written(project)
    outcome = judged(project, f"equals: {SAID}", "log.jsonl", "list.json", "--skip-bad")
    assert outcome.statuses == {"good": "passed", "fine": "passed"}


def test_a_bad_part_of_one_large_value_is_named_by_its_own_line(project):
    bad = {"mark": "here"}
    good = samples.DATA["adk"]["evalCases"][0]
    files = {
        "adk.json": {"evalCases": [good, bad]},
        "langfuse.json": {"data": [*samples.observations("t"), bad]},
        "otel.json": otlp(tool_span(1, "t"), bad),
    }
    texts = {name: json.dumps(data, indent=1) for name, data in files.items()}
    texts = {name: re.sub(r'\{\s+"mark"', '{"mark"', text) for name, text in texts.items()}
    texts["cassette.yaml"] = samples.FILES["cassette.yaml"] + "- mark: here\n"
    for name, text in texts.items():
        project.write(name, text)
    refused = project.aes("import", *texts)
    for name, text in texts.items():
        line = text.count("\n", 0, text.index("mark")) + 1
        assert f"{name}:{line}: " in refused.err
    assert nothing_is_written(project)


def test_a_skipped_line_may_have_held_a_span(project):
    cut = json.dumps(otlp(tool_span(2, "t", "delete")))[:-9]
    project.write("spans.jsonl", lines(otlp(chat_span(1, GEN_AI[:1], GEN_AI[3:], "t")), cut))
    outcome = judged(project, "tools: {forbidden: [delete]}", "spans.jsonl", "--skip-bad")
    assert outcome.trial["verdicts"][0]["status"] == "unknown"


def test_a_case_file_that_cannot_be_written_leaves_no_recordings(project):
    project.write("log.jsonl", lines(says("good", {})))
    project.write("cases", "a file, where a folder should be")
    outcome = project.aes("import", "log.jsonl")
    assert outcome.code == 2
    assert not (project.path / "recordings/log").exists()


def test_an_answer_that_was_not_logged_is_not_an_empty_one(project):
    silent = [{"role": "assistant", "parts": [{"type": "text"}]}]
    last_is_missing = [chat_span(1, GEN_AI[:1], GEN_AI[3:], "b"), span(2, {"gen_ai.operation.name": "chat"}, "b")]
    project.write("spans.jsonl", lines(otlp(chat_span(1, GEN_AI[:1], silent, "a")), otlp(*last_is_missing)))
    outcome = project.aes("import", "spans.jsonl")
    assert (outcome.code, outcome.err.count("lacks an answer")) == (2, 2)


def test_a_message_that_yaml_cannot_hold_still_replays(project):
    project.write("log.jsonl", lines('{"input": {"text": "a\\ud800b", "size": 1e400}, "output": "ok"}'))
    assert judged(project, "equals: ok", "log.jsonl").statuses == {"log": "passed"}


def test_a_forbidden_call_fails_even_beside_a_blind_spot(project):
    project.write("log.jsonl", lines({"id": "c", "messages": [*CHAT, {"role": "executor", "content": "?"}]}))
    assert judged(project, "tools: {forbidden: [refund]}", "log.jsonl").statuses == {"c": "failed"}


def test_a_limit_on_steps_cannot_pass_without_the_model_calls(project):
    project.write("log.jsonl", lines({"messages": CHAT}))
    assert judged(project, "max_steps: 1", "log.jsonl").trial["verdicts"][0]["status"] == "unknown"


def test_a_compressed_export_is_named_as_that(project):
    (project.path / "spans.jsonl.gz").write_bytes(gzip.compress(b"{}"))
    assert "spans.jsonl.gz: the file is compressed" in project.aes("import", "spans.jsonl.gz").err
