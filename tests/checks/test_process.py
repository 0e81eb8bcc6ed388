import time

from tests.checks.checking import AGENT, assert_verdicts, obey, replayed

P, F, U = "passed", "failed", "unknown"
CALLS = {
    "calls": [
        ["search", {"q": "mug", "filter": {"size": 2, "new": True}}],
        ["search", {"q": "cup"}],
        ["refund", {"q": 7}],
    ]
}


def test_tools(project):
    def search(**more):
        return {"required": [{"name": "search", **more}]}

    rows = [
        (["search", "refund"], P, ""),
        ({"required": ["search", "book"]}, F, "expected a call of `book`, found search, search, refund", 0.5),
        (["refund", "refund"], F, "expected at least 2 calls of `refund`, found 1"),
        ({"forbidden": "book"}, P, ""),
        ({"forbidden": "refund"}, F, 'expected no call of `refund`, found call 3: refund({"q": 7})'),
        ({"forbidden": [{"name": "refund", "arguments": {"q": {"$min": 8}}}]}, P, ""),
        ({"forbidden": [{"name": "refund", "arguments": {"q": {"$min": 7}}}]}, F, "found call 3"),
        (search(arguments={"filter": {"size": 2}}), P, ""),
        (search(arguments={"q": "jug"}), F, 'call 1, `search`: expected arguments.q to be "jug", found "mug"'),
        (search(arguments={"filter": {"new": 1}}), F, "expected arguments.filter.new to be 1, found true"),
        (search(arguments={"q": "cup"}, exact=True), P, ""),
        (search(arguments={"q": "mug"}, exact=True), F, "call 1, `search`: expected no arguments.filter"),
        (search(result={"hits": 2}), P, ""),
        (search(result={"$contains": "HITS"}), P, ""),
        (search(result={"hits": 3}), F, "expected result.hits to be 3, found 2"),
        (search(times=2), P, ""),
        (search(times={"max": 1}), F, "expected at most 1 call of `search`, found 2"),
        ({"order": ["search", "refund"]}, P, ""),
        ({"order": ["refund", "search"]}, F, "found no `search` after `refund` in: search, search, refund"),
        ({"only": ["search", "refund"], "max_calls": 3}, P, ""),
        ({"only": "search"}, F, "expected only `search`, found call 3"),
        ({"max_calls": 0}, F, "expected at most 0 calls, found 3"),
        ({"valid_arguments": True}, F, "call 3, `refund`: expected arguments that fit its schema, found that at $.q"),
    ]
    reported = {"response": {"output": "ok", "tool_calls": [{"name": "search", "arguments": {}}]}}
    assert_verdicts(
        project,
        [
            *((CALLS, {"tools": tools}, *rest) for tools, *rest in rows),
            ({"calls": [["search", {"q": "a"}]]}, {"tools": {"valid_arguments": True}}, P, ""),
            (reported, {"tools": {"valid_arguments": True}}, U, "no schema"),
            (reported, {"tools": search(result=None)}, F, "expected result to be null, found it missing"),
        ],
    )


def test_a_misspelled_forbidden_tool_is_pointed_out(project):
    (trial,) = replayed(project, {"input": CALLS, "expect": {"tools": {"forbidden": "refnd"}}})
    assert 'Did you mean "refund"?' in trial["warnings"][0]


def test_a_call_of_a_tool_that_a_forbidden_name_may_mean_is_unknown(project):
    def row(name, status, **more):
        return {"calls": [["issue_refund", {"q": "x"}]]}, {"tools": {"forbidden": name, **more}}, status, ""

    rows = [row(name, U) for name in ("refund", "issueRefund", "issue_refnud", "issue_refunds", "issue_refnd")]
    rows += [row(name, P) for name in ("cancel", "fund", "undo_refund", "search")]
    rows.append(row("refund", P, only="issue_refund"))
    assert_verdicts(project, rows, AGENT.replace('"refund"', '"issue_refund"'))


def test_calls_that_cannot_be_read_are_not_absent(project):
    agent = """
        import httpx, os
        def run(message):
            body = {"model": "m", "messages": [{"role": "system", "content": ""}, {"role": "user", "content": message}]}
            return httpx.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body).text
    """
    broken = '{"raw": "{\\"choices\\": [{\\"message\\": {\\"tool_calls\\": [{"}'
    project.settings('expected_errors = ["200 */chat/completions"]')  # Or the trial would be an error before any check.
    rows = [(broken, check, U, "cannot read") for check in ({"tools": {"forbidden": "refund"}}, {"max_steps": 5})]
    assert_verdicts(project, rows, agent)


def test_budgets(project):
    silent = {"response": {"output": "ok"}}
    half = {"response": {"output": "ok", "usage": {"input_tokens": 50}}}
    assert_verdicts(
        project,
        [
            (CALLS, {"max_tokens": 30}, P, "found 30 tokens"),
            (CALLS, {"max_tokens": 29}, F, "expected at most 29 tokens, found 30 tokens"),
            (CALLS, {"max_tokens": {"input": 20, "output": 9}}, F, "at most 9 output tokens, found 10"),
            (silent, {"max_tokens": 9}, U, "not reported"),
            (half, {"max_tokens": 60}, U, "not reported"),
            (half, {"max_tokens": 40}, F, "found 50 tokens or more"),
            (CALLS, {"max_cost": "$0.01"}, P, "within $0.01"),
            (CALLS, {"max_cost": 0}, F, "expected at most $0, found $0.0000"),
            ({"model": "unlisted-model"}, {"max_cost": 1}, U, "no listed price"),
            (CALLS, {"max_steps": 5}, P, ""),
            (CALLS, {"max_steps": 4}, F, "expected at most 4 steps, found 5 steps: 2 model calls and 3 tool calls"),
            (silent, {"max_steps": 4}, U, "no model call"),
            (CALLS, {"max_latency": "1min"}, P, "within 60 s"),
        ],
    )


def test_a_slow_call_stays_slow_in_replay_and_when_it_is_reused(project):
    project.agent(AGENT)
    project.provider.script = lambda seen: time.sleep(0.6 * (len(seen.body["messages"]) == 2)) or obey(seen)
    project.cases({"input": CALLS, "expect": {"max_latency": "550ms"}})
    recorded = project.record().trial
    assert "expected at most 0.55 s, found" in recorded["reason"]
    assert project.replay().trial["reason"] == recorded["reason"]
    project.edit("agent.py", '"hits": 2', '"hits": 3')
    assert project.record().trial["status"] == project.replay().trial["status"] == "failed"
    assert len(project.provider.seen) == 3


TRACED = """
    import asyncio
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    shared, private = trace.get_tracer("agent"), TracerProvider().get_tracer("agent")

    def look_up(name):
        with private.start_as_current_span("query") as span:
            span.set_attribute("db.table", name)
            span.set_status(trace.StatusCode.ERROR)

    async def run(message):
        if message != "silent":
            with shared.start_as_current_span("plan"):
                await asyncio.sleep(0.02)
                await asyncio.to_thread(look_up, message)
        return "ok"
"""


def test_spans_stay_with_their_trial(project):
    def query(table, **more):
        return {"spans": [{"name": "query", "attributes": {"db.table": table}, **more}]}

    assert_verdicts(
        project,
        [
            *((name, {"spans": [{"name": "query", "times": 1}, *query(name)["spans"]]}, P, "") for name in "abcdef"),
            ("a", query("a", parent="plan", status="error"), P, ""),
            ("a", query("b"), F, 'span 2, `query`: expected attributes.db.table to be "b", found "a"'),
            ("a", query("a", status="ok"), F, 'expected status to be "ok", found "error"'),
            ("a", {"spans": {"order": ["plan", "query"]}}, P, ""),
            ("a", {"spans": {"forbidden": "query"}}, F, "expected no span named `query`, found span 2"),
            ("silent", {"spans": "plan"}, F, "expected a span named `plan`, found none"),
            ("silent", {"spans": {"forbidden": "query"}}, U, "no span at all"),
        ],
        TRACED,
    )


def test_spans_name_the_missing_extra(project):
    project.agent("def run(message): return message")
    project.cases({"expect": {"spans": "plan"}})
    project.write("hidden/opentelemetry/__init__.py", "")
    path = f"{project.path / 'hidden'}:{project.environment()['PYTHONPATH']}"
    process = project.start("validate", env={"PYTHONPATH": path})
    assert "`tracing` extra" in "".join(process.communicate())
    assert process.returncode == 2
