import json
import os
import shutil
import sys

import pytest

from aes import load_cases
from tests.project import public_data

BEVAL = "data/formats/beval"


def judge(project, *, good, ending="goal"):
    """One reply that serves as any judge's, and as the simulated user's."""
    reply = {"reason": "x", "answer": "yes" if good else "no", "score": int(good), "winner": "tie"}
    reply |= {"status": ending, "message": "Teach me a greeting, please. " * 4}
    project.provider.script = lambda seen: json.dumps(reply)


@pytest.fixture
def judged(project):
    project.settings('models = {small = "openai:judge"}')
    project.agent("def run(message): return 'An answer of some length.'")
    (project.path / "cases").mkdir()
    return project


def test_every_sample_loads(in_project):
    assert len(load_cases(public_data("formats"))) == 3
    assert len(load_cases(public_data(f"{BEVAL}/samples"))) == 38


@pytest.mark.parametrize(
    "sample",
    [
        f"{BEVAL}/samples/klingon-agent/cases",
        f"{BEVAL}/samples/klingon-conversation",
        "formats/conversations.json",
        "formats/workflow.md",
    ],
)
def test_each_kind_passes_and_fails(judged, sample):
    for good, status in ((True, "passed"), (False, "failed")):
        judge(judged, good=good)
        assert set(judged.live(public_data(sample)).statuses.values()) == {status}
    if sample.endswith(".json"):
        assert "team_size" in judged.provider.seen[-1].last


def test_a_goal_must_be_met_and_its_unmatched_sentences_are_questions(judged):
    judged.write("cases/personas.yaml", "personas: [{id: p, name: P, description: Shy., goals: [g]}]")
    judged.write("cases/goals.yaml", "goals: [{id: g, objective: Ask., evals: {query: [{then: [It is polite]}]}}]")
    judge(judged, good=True, ending="gave_up")
    outcome = judged.live()
    assert (outcome.statuses, outcome.case["score"]) == ({"p.g": "failed"}, 1)
    assert any("<question>" in seen.last and "It is polite" in seen.last for seen in judged.provider.seen)


def test_a_task_passes_and_fails(judged):
    shutil.copy(public_data("formats/task.yaml"), judged.path / "cases")
    judged.agent("""
        import os, aes

        def run(prompt: str, workspace):
            assert prompt.startswith("Make total()")
            if "LAZY" not in os.environ:
                (workspace / "cart.py").write_text("def total(prices):\\n    return round(sum(prices), 2)\\n")
            return aes.Response("Fixed.", tool_calls=[{"name": "read_file"}], state={"files_modified": ["cart.py"]})
    """)
    judge(judged, good=True)
    env = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    assert judged.live(env=env).statuses == {"fix-rounding_1": "passed"}
    case = judged.live(env=env | {"LAZY": "1"}).case
    assert case["status"] == "failed"
    assert "pytest -q test_cart.py" in case["reason"]


def test_a_folder_of_tasks_is_a_suite(load):
    task = "task: {id: %s, input: {prompt: hi, n: 1}, graders: [{type: string_match, params: {pattern: 010}}]}"
    cases = load(**{"coding/a.yaml": task % "a", "coding/b.yaml": task % "b"})
    assert [case.key for case in cases.values()] == [("coding", "a"), ("coding", "b")]
    assert (cases["a"].input, cases["a"].text_input, cases["a"].workspace) == ({"prompt": "hi", "n": 1}, "hi", None)


def test_the_conformance_scores_are_reproduced(judged):
    folders = sorted(public_data(f"{BEVAL}/conformance").iterdir())
    found = judged.live(*(folder / "input.yaml" for folder in folders)).json["cases"]
    expected = [case for folder in folders for case in json.loads((folder / "expected.json").read_text())["cases"]]
    assert len(expected) == 12
    assert {case["id"]: (case["status"], case["score"]) for case in found} == {
        case["id"]: (
            "error" if case["error"] else "passed" if case["passed"] else "failed",
            pytest.approx(case["overall_score"]),
        )
        for case in expected
    }


def test_mistakes_keep_their_lines(refusal):
    files = {
        "a.yaml": "cases:\n- name: a\n  when: hi\n  then:\n  - response should contain: x\n"
        "  - response length should be: x\n- name: b\n  wen: hi",
        "b.yaml": "task:\n  id: a\n  input: hi\n  graders:\n  - type: string_mach\n  - type: tool_calls\n"
        "    params: {require: [a]}",
        "c.json": '[\n{"id": "a", "conversation": [{"content": "hi"}],\n "expected_behaviour": ["x"]}]',
        "d.md": "---\non: push\nevals:\n  - id: a\n    qestion: Is it?\n---\nBody",
    }
    places = [line.split(": ")[0].removeprefix("cases/") for line in refusal(**files)]
    assert places == ["a.yaml:6", "a.yaml:8", "b.yaml:5", "b.yaml:7", "c.json:2", "d.md:4", "d.md:5"]


def test_checks_in_a_scripted_conversation_are_not_taken_for_notes(refusal):
    [line] = refusal("[{id: a, conversation: [{content: hi}], expected_behavior: Greets, expect: {contains: x}}]")
    assert '"expect" would never be checked' in line
