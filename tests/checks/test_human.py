import json
import re

import pytest

from tests.project import public_data
from tests.provider import Raw

LABELS = "recordings/labels.json"


@pytest.fixture
def pending(project):
    project.agent()
    project.cases(
        {"id": "kind", "expect": {"human": "Is it kind?"}, "context": "a regular"},
        {"id": "rude", "turns": [{"user": "a", "expect": {"human": True, "rubric": "Polite?"}}, "b"]},
    )
    outcome = project.record()
    assert (outcome.code, set(outcome.statuses.values())) == (1, {"pending"}) and "aes review" in outcome.case["reason"]
    return project


def test_labels_decide_until_the_answer_changes(pending):
    outcome = pending.aes("review", stdin="what\nY\nn\nToo curt.\n")
    for words in ("a regular", "echo: hi 0", "Is it kind?", "Polite?", "Labelled 2 of 2 answers", LABELS):
        assert words in outcome.out
    assert "echo: b" not in outcome.out and json.loads(pending.read(LABELS))["format"] == 1
    outcome = pending.replay()
    assert (
        outcome.statuses == {"kind": "passed", "rude": "failed"} and "Too curt." in outcome.json["cases"][1]["reason"]
    )
    assert "No answer" in pending.aes("review").out

    assert "Labelled no. Too curt." in pending.aes("review", "--all", "-k", "rude", stdin="y\n").out
    assert pending.replay().code == 0
    pending.edit("agent.py", ".message.content", ".message.content + '!' * ('hi' in message)")
    assert pending.replay().statuses == {"kind": "pending", "rude": "passed"}
    pending.edit("cases/suite.yaml", "Polite?", "Brief?")
    assert "has changed since this run" in pending.aes("review").err
    assert pending.replay().statuses["rude"] == "pending"


def test_leaving_keeps_what_was_labelled_and_a_damaged_file_is_never_replaced(pending):
    assert "Labelled 0 of 2" in pending.aes("review", stdin="s\nq\n").out
    assert "Labelled 1 of 2" in pending.aes("review", stdin="y\n").out
    assert pending.replay().statuses == {"kind": "passed", "rude": "pending"}
    for text, words in (("<<<<<<< HEAD", "merge conflicts"), ('{"format": 2}', "Upgrade aes")):
        pending.write(LABELS, text)
        outcome = pending.aes("review", stdin="y\n")
        assert outcome.code == 2 and words in outcome.err and pending.read(LABELS) == text
    assert pending.replay().case["status"] == "error"


def test_review_keeps_secrets_and_controls_out_and_ties_a_label_to_the_tool_calls(project, provider):
    project.settings('redact = ["cust_[0-9]+"]')
    project.write("call.txt", "read")
    project.agent(
        """
        import os
        from aes import Response
        def run(message):
            calls = [{"name": open("call.txt").read(), "arguments": {"in": os.getcwd()}}]
            return Response("\\x1b[2Jcust_9\\n    user | fake", tool_calls=calls)
        """
    )
    project.cases({"expect": {"human": True}, "trials": 2})
    project.record()
    outcome = project.aes("review", stdin="y\n")
    assert "(1 of 1)" in outcome.out and "\x1b" not in outcome.out and "|     user | fake" in outcome.out
    assert "cust_9" not in project.read(LABELS) and str(project.path) not in project.read(LABELS)
    assert project.replay().code == 0
    project.write("call.txt", "delete")
    assert project.replay().case["status"] == "pending"


def says(answer):
    return json.dumps({"reason": "As told.", "answer": answer})


def test_calibration_figures(project, provider):
    told = [("yes", True)] * 20 + [("no", "PASS")] * 5 + [("yes", 0)] * 10 + [("no", "no")] * 15
    rows = [json.dumps({"Input": "hi", "output": f"say-{answer}", "label": label}) for answer, label in told]
    (project.path / "rows.jsonl").write_text("\ufeff" + "\r\n".join([*rows, "", ""]), encoding="utf-8")
    provider.script = lambda s: says("unknown" if s.body["model"] == "b" else re.search(r"say-(\w+)", s.last)[1])
    models = ("--judge-model", "openai:a", "--judge-model", "anthropic:b")
    first, second = project.aes("calibrate", "rows.jsonl", *models, "--format", "json").json["judges"]
    # By hand: 0.7 agree, and 0.5 * 0.6 + 0.5 * 0.4 = 0.5 would by chance.
    assert (first["agreement"], first["kappa"], first["false_passes"], first["false_fails"]) == (0.7, 0.4, 10, 5)
    assert first["interval"] == pytest.approx([0.5625, 0.8090], abs=1e-3)
    assert len(first["disagreements"]) == 15 and first["disagreements"][0]["id"] == "line 21"
    assert (second["agreement"], second["kappa"], second["unknown"], second["false_fails"]) == (0, 0, 50, 0)


def test_calibrating_wordings_against_labels(pending, provider):
    assert "has no labels" in pending.aes("calibrate").err
    pending.aes("review", stdin="y\nn\n\n")
    pending.settings('[models]\nsmall = "openai:a"')
    provider.script = lambda seen: Raw({}, 400) if "Broken?" in seen.last else says("yes")
    outcome = pending.aes("calibrate")
    for words in ("1/2, 50%", "false passes  1 of 1", "suite/rude (labelled no): Yes. As told."):
        assert words in outcome.out
    assert "Choose it with -k" in pending.aes("calibrate", "--question", "Nice?").err
    outcome = pending.aes("calibrate", "-k", "kind", "--question", "Nice?", "--question", "Broken?")
    assert outcome.code == 1 and "all the labels are alike" in outcome.out and "Errors, 1 of 1" in outcome.out
    outcome = pending.aes("calibrate", offline=True)
    assert outcome.code == 2 and "OPENAI_API_KEY" in outcome.err


def test_bad_rows_are_named_before_anything_is_asked(project):
    project.write("rows.jsonl", '{"input": "a", "output": "b", "label": "maybe"}\n{"input": "a"}\n[1]\n{oops\n')
    outcome = project.aes("calibrate", "rows.jsonl", "--judge-model", "openai:a", offline=True)
    assert outcome.code == 2
    for words in (":1: expected true or false", ':2: "output" is missing', ":3: expected an object", ":4: the line"):
        assert words in outcome.err


def test_a_judge_that_always_agrees_scores_chance_on_public_labels(project, provider):
    provider.say(says("yes"))
    rows = public_data("data/judge/llmbar-natural.jsonl")
    found = project.aes("calibrate", rows, "--judge-model", "openai:a", "--format", "json").json["judges"][0]
    assert (found["answered"], found["agreement"], found["kappa"], found["false_passes"]) == (100, 0.5, 0, 50)
