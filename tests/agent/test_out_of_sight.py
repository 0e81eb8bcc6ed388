"""Checks that forbid something must not pass because there was nothing to look at."""

from tests.provider import Raw


def test_an_agent_that_reports_no_tool_calls_may_have_made_some(project):
    project.provider.script = lambda seen: Raw({"calls": []})
    project.write("silent.yaml", f"{{protocol: http, connection: {{url: '{project.provider.url}'}}}}")
    project.write(
        "open.yaml", f"{{protocol: http, connection: {{url: '{project.provider.url}', tool_calls: $.calls}}}}"
    )
    expect = {"tools": {"forbidden": "refund"}}
    project.cases(*({"id": name, "agent": f"{name}.yaml", "expect": expect} for name in ("silent", "open")))
    for outcome in (project.record(), project.replay()):
        assert outcome.statuses == {"silent": "error", "open": "passed"}, outcome.text
        assert "does not report its tool calls" in outcome.case["reason"]


def test_a_returned_exception_is_no_answer(project):
    project.agent("def run(message): return ValueError('boom')")
    project.cases({"expect": {"not_contains": "sorry"}})
    case = project.live().case
    assert case["status"] == "error"
    assert "ValueError('boom')" in case["reason"]
