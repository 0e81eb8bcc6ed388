"""Well-formed responses whose values have the wrong type."""

import pytest

from tests.providers.traffic import decode

CHAT = "/v1/chat/completions", {"model": "m", "messages": []}


@pytest.mark.parametrize(("sent", "read"), [(-1, None), (1.5, None), (True, None), (7.0, 7), (7, 7)])
def test_a_count_that_is_no_count_was_not_reported(sent, read):
    usage = {"prompt_tokens": sent, "completion_tokens": 2}
    call = decode(*CHAT, {"choices": [{"message": {"content": "hi"}}], "usage": usage})
    assert (call.text, call.usage.output_tokens, repr(call.usage.input_tokens)) == ("hi", 2, repr(read))


def test_a_name_or_an_answer_that_is_not_text_is_unreadable():
    message = {"tool_calls": [{"id": "1", "type": "function", "function": {"name": 1, "arguments": "{}"}}]}
    assert decode(*CHAT, {"choices": [{"message": message}]}).unread
    assert decode(*CHAT, {"choices": [{"message": {"content": 1.5}}]}).unread


def test_an_id_or_a_model_that_is_not_text_becomes_text():
    message = {"tool_calls": [{"id": 7, "type": "function", "function": {"name": "f", "arguments": "{}"}}]}
    call = decode(*CHAT, {"model": 4, "choices": [{"message": message}]})
    assert (call.model, call.tool_calls[0].id) == ("4", "7")


def test_an_agent_that_reports_odd_values_is_told_so(project):
    project.agent("""
        from aes import Response
        def run(message):
            odd = {"metadata": [1], "usage": {"cost": float("inf")}}
            return Response("ok", **{message: odd[message]}) if message in odd else None
    """)
    project.cases(*({"input": name, "expect": {"not_contains": "x"}} for name in ("metadata", "usage", "nothing")))
    metadata, usage, nothing = project.live("-o", "report.html").json["cases"]
    assert "Response.metadata is a mapping" in metadata["reason"]
    assert "Response.usage holds numbers" in usage["reason"]
    assert "returned None" in nothing["reason"]


def test_a_reported_call_whose_function_is_no_object_is_read_by_its_own_name(project):
    project.agent("""
        from aes import Response
        def run(message):
            calls = {"named": {"name": "refund", "function": None}, "nameless": {"function": "refund"}}
            return Response("ok", tool_calls=[calls[message]])
    """)
    project.cases(*({"input": name, "expect": {"tools": {"required": ["refund"]}}} for name in ("named", "nameless")))
    named, nameless = project.live().json["cases"]
    assert named["status"] == "passed"
    assert "each of Response.tool_calls needs a name" in nameless["reason"]
