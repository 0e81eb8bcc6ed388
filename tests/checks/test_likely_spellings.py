"""Checks as people first write them. None may pass on what its author meant to forbid."""

from tests.checks.checking import assert_refused, assert_verdicts

P, F, U = "passed", "failed", "unknown"
CALL = {"name": "delete_file", "arguments": {"id": "7", "size": 500, "flags": ["-r", "9"]}}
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
        (DELETES, forbid({"flags": {"$regex": "-r"}}), U, "it is not text"),
        (DELETES, forbid({"size": {"$contains": 50}}), U, "it is not text"),
        (DELETES, forbid({"flags": ["-r", 9]}), U, "arguments.flags[1]"),
        (DELETES, forbid({"flags": {"$regex": "-f"}}), P, ""),
        (DELETES, forbid({"flags": {"$contains": "r"}}), P, ""),
        (DELETES, forbid({"id": 8}), P, ""),
        (DELETES, forbid({"id": 7, "size": 1}), P, ""),
        ("I can\u2019t", {"not_contains": "can't"}, F, "expected no"),
        ("40\u202f% off", {"not_contains": "40 % off"}, F, "expected no"),
        ("I can't", {"not_contains": "\u2019"}, P, ""),
        ({"response": {"output": {"a": ['say "no"']}}}, {"not_contains": 'say "no"'}, F, "expected no"),
        ("a cat sat", {"then": "response should not contain cat."}, F, 'expected no "cat"'),
        ("a cat sat", {"then": 'response should not contain "cat."'}, P, ""),
        ("I can't, won't", {"then": "response should not contain \"can't, won't\""}, F, "expected no"),
        ("hi", {"command": "! true || exit 1\ntrue"}, F, "found 1"),
        ("$5, 6", {"regex": [r"\$\d", r"[$\d]", r"[€$](\d)", r"\d$(?!\d)"]}, P, ""),
        ("hi", {"command": "false\ntrue"}, F, "found 1"),
        ("hi", {"command": "true\n! false\n"}, P, ""),
    ]
    assert_verdicts(project, rows, workspace=True)


def test_what_cannot_be_meant_is_refused(project):
    rows = [
        ("expect: {tools: {forbidden: 'drop, delete'}}", "Write a list: [drop, delete]"),
        ("expect: {tools: {required: [a, b], order: true}}", "takes the names in their order"),
        ("expect: {tools: {forbidden: true}}", 'or "*" for any'),
        ("""expect: {then: 'response should not contain "a" or "b"'}""", "write just the text"),
        ("""expect: {then: "response should not contain the word 'a'."}""", "write just the text"),
        (r'workspace: true, expect: {command: "! grep key log\ntrue"}', "|| exit 1"),
        (r"expect: {numbers: {pattern: '$(\d+)', max: 9}}", "means the end of the text"),
        (r'expect: {numbers: {pattern: "\b([0-9]+)%", max: 9}}', "single quotes"),
    ]
    assert_refused(project, rows)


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


def test_a_check_added_later_does_not_pass_on_a_placeholder(project):
    project.settings('redact = ["cust_[0-9]+"]')
    project.agent()
    project.provider.say('{"for": "cust_77"}')
    project.cases(*[{"expect": {"contains": "for"}}] * 2)
    assert project.record().code == 0
    project.cases({"expect": {"contains": "redacted"}}, {"expect": {"equals": {"for": {"$regex": r"^\D+$"}}}})
    assert project.replay().statuses == {"c0": "failed", "c1": "stale"}


def test_a_forbidden_result_that_was_not_seen_is_unknown(project):
    def forbid_result(**more):
        return {"tools": {"forbidden": [{"name": "delete_file", "result": "deleted", **more}]}}

    refused = {"response": {"output": "ok", "tool_calls": [{**CALL, "result": "refused"}]}}
    rows = [
        (DELETES, forbid_result(), U, "did not see its result"),
        (DELETES, forbid_result(arguments={"id": "7"}), U, "did not see its result"),
        (DELETES, forbid_result(arguments={"id": "8"}), P, ""),
        (refused, forbid_result(), P, ""),
    ]
    assert_verdicts(project, rows)
