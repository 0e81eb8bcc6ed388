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


def test_a_path_to_tool_calls_that_finds_nothing_is_a_blind_spot(project):
    project.provider.script = lambda seen: Raw({"text": "Done", "calls": [], "steps": None})
    paths = {"$.calls": False, "$.calls[*]": False, "steps": False, "$.call": True, "$.call[*]": True}
    for number, path in enumerate(paths):
        connection = f"{{url: '{project.provider.url}', answer: $.text, tool_calls: '{path}'}}"
        project.write(f"{number}.yaml", f"{{protocol: http, connection: {connection}}}")
    project.cases(*({"agent": f"{n}.yaml", "expect": {"tools": {"forbidden": ["refund"]}}} for n in range(len(paths))))
    outcome = project.record()
    warnings = [case["trials"][0].get("warnings", []) for case in outcome.json["cases"]]
    assert [any("has nothing at" in text for text in found) for found in warnings] == list(paths.values())
    expected = ["error" if finds_nothing else "passed" for finds_nothing in paths.values()]
    assert list(outcome.statuses.values()) == list(project.replay().statuses.values()) == expected


def test_an_edited_agent_file_makes_its_answers_stale_and_a_new_key_or_timeout_does_not(project):
    project.provider.script = lambda seen: Raw({"text": "Done", "draft": "Rude"})
    connection = f"{{url: '{project.provider.url}', answer: $.text, headers: {{X-Api-Key: first-0123456789}}}}"
    project.write("remote.yaml", f"{{protocol: http, timeout: 50, connection: {connection}}}")
    project.cases({"agent": "remote.yaml", "expect": {"not_contains": "rude"}})
    assert project.record().code == 0
    project.edit("remote.yaml", "first-", "second-")
    project.edit("remote.yaml", "timeout: 50", "timeout: 60")
    assert project.replay().code == 0
    project.edit("remote.yaml", "$.text", "$.draft")
    stale = project.replay().case
    assert (stale["status"], stale["reason"]) == ("stale", "the agent's file changed")
    assert project.record().case["status"] == "failed"


def test_a_missing_return_draws_a_warning_where_only_answers_are_recorded(project):
    project.agent("def run(message): pass")
    project.cases({"replay": "answers", "expect": {"not_contains": "sorry"}})
    assert "the agent returned None" in project.record().trial["reason"]
