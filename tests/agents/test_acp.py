import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("acp")

SOURCE = Path(__file__).with_name("acp_agent.py").read_text()


@pytest.fixture
def editor(project):
    project.write("aes.toml", 'agent = "editor.yaml"\n')
    project.write("acp_agent.py", SOURCE)
    agent = {
        "protocol": "acp",
        "connection": {"command": [sys.executable, "acp_agent.py"]},
        "env": {"DB_PASSWORD": "written-in-the-file-123"},
        "permissions": {"allow_tools": ["read_*"]},
    }
    project.write("editor.yaml", json.dumps(agent))
    return project


def test_an_agent_that_aes_sees_no_call_of_is_never_started_in_replay(editor):
    editor.cases({"turns": ["tools", "again"], "expect": {"equals": "turn 2: again"}})
    assert editor.record().statuses == {"c0": "passed"}
    editor.write("acp.py", "raise ImportError('not installed')")
    replayed = editor.replay()
    assert (replayed.code, replayed.trial["answers_only"]) == (0, True)
    assert [(call["name"], call["arguments"], call["result"]) for call in replayed.trial["tool_calls"]] == [
        ("read_file", {"path": "a.txt"}, "done"),
        ("delete_file", {"path": "a.txt"}, "permission refused"),
    ]
    assert "allow_once reject_once" in editor.read("recordings/suite/c0.json")
    assert len(editor.read("started").split()) == 1
    editor.cases({"turns": ["tools", "other"], "expect": {"contains": "turn"}})
    assert editor.replay().statuses == {"c0": "stale"}


def test_a_call_can_be_forbidden_by_its_kind(editor):
    editor.cases(*({"input": "tools", "expect": {"tools": {"forbidden": kind}}} for kind in ("delete", "execute")))
    for outcome in (editor.record(), editor.replay()):
        assert outcome.statuses == {"c0": "failed", "c1": "passed"}


def test_an_agent_that_honours_the_base_url_runs_in_replay(editor):
    editor.cases({"input": "model", "expect": {"equals": "echo: model"}})
    recorded = editor.record()
    assert (recorded.code, recorded.trial["answers_only"], len(editor.provider.seen)) == (0, False, 1)
    editor.edit("acp_agent.py", "Be brief.", "Be long.")
    replayed = editor.replay()
    assert replayed.statuses == {"c0": "stale"}
    assert "system prompt" in replayed.case["reason"]


def test_a_dead_agent_is_an_error(editor):
    editor.write("lost.yaml", "{protocol: acp, connection: {command: no-such-program}}")
    editor.write("quits.yaml", "{protocol: acp, connection: {command: [sh, -c, 'echo hello']}}")
    editor.write("deaf.yaml", "{protocol: acp, connection: {command: sleep 60}, timeout: 0.5}")
    cases = [{"input": "die"}, *({"agent": f"{name}.yaml"} for name in ("lost", "quits", "deaf"))]
    editor.cases(*cases, defaults={"expect": {"not_contains": "x"}})
    outcome = editor.live()
    assert set(outcome.statuses.values()) == {"error"}
    reasons = [case["reason"] for case in outcome.json["cases"]]
    for reason, said in zip(reasons, ["status 3", "cannot start", "status 0", "timed out"], strict=True):
        assert said in reason
    assert "out of memory" in reasons[0]
    assert "written-in-the-file-123" not in outcome.text + editor.on_disk()


@pytest.mark.slow
def test_over_tcp_it_can_be_the_agent_and_the_simulated_user(editor):
    command = [sys.executable, "acp_agent.py", "tcp"]
    with subprocess.Popen(command, cwd=editor.path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            port = {"PORT": server.stdout.readline().decode().strip()}
            editor.write("editor.yaml", '{protocol: acp, connection: {transport: tcp, port: "${PORT}"}}')
            simulate = {"persona": {"description": "A buyer"}, "goal": {"objective": "Buy"}}
            editor.cases({"simulate": simulate, "expect": {"equals": "turn 2: line 2"}})
            recorded = editor.record("--simulator-model", "editor.yaml", env=port)
            editor.write("other.yaml", "cases: [{id: raises, input: raise, expect: {not_contains: x}}]")
            assert "no quota" in editor.live("other.yaml", env=port).case["reason"]
        finally:
            server.kill()
    assert (recorded.code, recorded.trial["ending"]) == (0, "goal")
    assert editor.replay().statuses == {"c0": "passed"}
