import json

import pytest

from tests.project import public_data

HUMAN = "human: Is this a good answer?"
OPENAI = [
    {"role": "system", "content": "Help."},
    {"role": "user", "content": "Refund 7"},
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "refund", "arguments": '{"order": 7}'}}]},
    {"role": "tool", "tool_call_id": "a", "content": "done"},
    {"role": "assistant", "content": "Refunded."},
    {"role": "user", "content": "Bye"},
]
ANTHROPIC = [
    {"role": "user", "content": [{"type": "text", "text": "Refund 7"}]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "refund", "input": {"order": 7}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "done"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Refunded."}]},
]


@pytest.fixture(autouse=True)
def no_agent(project):
    project.write("aes.toml", 'redact = ["cust_[0-9]+"]')


def test_message_logs_are_judged_with_no_agent(project):
    project.write("log.jsonl", f"{json.dumps({'id': 'one', 'messages': OPENAI})}\n\n{json.dumps(ANTHROPIC)}\n")
    assert project.aes("import", "log.jsonl").code == 0
    assert project.replay().statuses == {"one": "pending", "log-2": "pending"}
    project.edit("cases/log.yaml", HUMAN, "equals: Refunded.")
    for outcome in (project.replay(), project.record("--all")):
        assert (outcome.code, outcome.json["summary"]["answers_only"]) == (0, 2), outcome.text
    for case in outcome.json["cases"]:
        assert case["trials"][0]["tool_calls"] == [{"name": "refund", "arguments": {"order": 7}, "result": "done"}]
    assert project.aes("import", "log.jsonl").code == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pairs.json", '[{"input": "no: cust_12", "output": "010"}]'),
        ("pairs.csv", "\ufeffExport\r\n\r\nInput;Output\r\nno: cust_12;010\r\n"),
    ],
)
def test_pairs_are_imported_and_redacted(project, name, text):
    (project.path / name).write_bytes(text.encode())
    assert project.aes("import", name).code == 0
    assert "cust_12" not in project.read("cases/pairs.yaml") + project.read("recordings/pairs/pairs.json")
    project.edit("cases/pairs.yaml", HUMAN, "equals: 010")
    assert project.replay().code == 0


def test_a_pattern_that_matches_a_key_of_the_case_file_hides_only_what_was_logged(project):
    project.write("aes.toml", r"redact = ['(user|turns|expect)\w*']")
    project.write("log.jsonl", '{"input": "I am user_7", "output": "Hello."}\n')
    assert project.aes("import", "log.jsonl").code == 0
    assert "user_7" not in project.read("cases/log.yaml")
    project.edit("cases/log.yaml", HUMAN, "equals: Hello.")
    assert project.replay().statuses == {"log": "passed"}


def test_an_entry_that_is_no_conversation_is_named_and_nothing_is_written(project):
    project.write("log.jsonl", '{"input": "a", "output": "b"}\n{"input": "a"}\n')
    outcome = project.aes("import", "log.jsonl")
    assert (outcome.code, outcome.err.split(" needs")[0]) == (2, "log.jsonl:2: entry 2")
    assert not (project.path / "recordings").exists()


def test_real_trajectories_keep_every_tool_call(project):
    files = sorted(public_data("data/trajectories").glob("*.json"))
    assert project.aes("import", *files, "--suite", "airline").code == 0
    project.edit("cases/airline.yaml", HUMAN, "tools: {forbidden: [delete_everything]}")
    outcome = project.replay()
    assert outcome.code == 0
    found = [len(case["trials"][0]["tool_calls"]) for case in outcome.json["cases"]]
    assert found == [file.read_text().count('"function": {') for file in files]
