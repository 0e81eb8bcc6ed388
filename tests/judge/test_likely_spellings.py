"""Checks as people first write them. None may pass on what its author meant to forbid."""

from tests.judge.checking import assert_refused, assert_verdicts, replayed

P, F, U = "passed", "failed", "unknown"
CALL = {"name": "delete_file", "arguments": {"id": "7", "size": 500}}
DELETES = {"response": {"output": "ok", "tool_calls": [CALL]}}


def forbid(arguments):
    return {"tools": {"forbidden": [{"name": "delete_file", "arguments": arguments}]}}


def test_what_is_forbidden_is_found(project):
    rows = [
        (DELETES, {"tools": {"forbidden": "delete_*"}}, F, "found call 1"),
        (DELETES, {"tools": {"forbidden": "drop_*", "required": "*_file", "only": "delete_*"}}, P, ""),
        (DELETES, forbid({"size": {"$gt": 100}}), U, "The conditions are"),
        (DELETES, forbid({"size": {"min": 100}}), U, "The conditions are"),
        (DELETES, forbid({"size": "500"}), U, "it is not text"),
        (DELETES, forbid({"id": 7}), U, "it is text"),
        (DELETES, forbid({"id": {"$min": 5}}), U, "it is text"),
        (DELETES, forbid({"id": 8}), P, ""),
        (DELETES, forbid({"id": 7, "size": 1}), P, ""),
        ("I can\u2019t", {"not_contains": "can't"}, F, "expected no"),
        ("40\u202f% off", {"not_contains": "40 % off"}, F, "expected no"),
        ("I can't", {"not_contains": "\u2019"}, P, ""),
        ({"response": {"output": {"a": ['say "no"']}}}, {"not_contains": 'say "no"'}, F, "expected no"),
        ("a cat sat", {"then": "response should not contain cat."}, F, 'expected no "cat"'),
        ("a cat sat", {"then": 'response should not contain "cat."'}, P, ""),
        ("hi", {"command": "false\ntrue"}, F, "found 1"),
        ("hi", {"command": "true\n! false\n"}, P, ""),
    ]
    assert_verdicts(project, rows, workspace=True)


def test_what_cannot_be_meant_is_refused(project):
    rows = [
        ("expect: {tools: {forbidden: 'drop, delete'}}", "Write a list: [drop, delete]"),
        ("expect: {tools: {required: [a, b], order: true}}", "takes the names in their order"),
    ]
    assert_refused(project, rows)


def test_a_format_that_is_not_checked_is_named(project):
    (trial,) = replayed(project, {"input": '"x"', "expect": {"json_schema": {"format": "postcode"}}})
    assert 'format "postcode" is not checked' in trial["warnings"][0]


def test_forbidden_spans_are_read_as_forbidden_tools_are(project):
    agent = """
        from opentelemetry import trace
        def run(message):
            with trace.get_tracer("t").start_as_current_span("tool.delete", attributes={"n": 7}):
                return message
    """
    rows = [
        ("hi", {"spans": {"forbidden": "tool.*"}}, F, "found span 1"),
        ("hi", {"spans": {"forbidden": [{"name": "tool.*", "attributes": {"n": {"$gt": 1}}}]}}, U, "cannot compare"),
        ("hi", {"spans": {"forbidden": [{"name": "tool.*", "attributes": {"n": 8}}]}}, P, ""),
    ]
    assert_verdicts(project, rows, agent)
