"""A check that says "never" or "at most" passes only where aes saw everything."""

import socket
import threading

from tests.provider import Raw, Say

NO_REFUND = {"tools": {"forbidden": ["refund"]}}
ASKS = """
import aes, httpx2, os, queue, threading
from openai import OpenAI

client = OpenAI()
BASE = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}]

def ask(question, **more):
    return client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": question}], **more).choices[0].message.content

def post(path, **body):
    return httpx2.post(BASE + path, json=body).status_code

@aes.tool
def note(): return "noted"
"""
CALLS = [
    "refund(order=7)",
    "Thought: they want money.\nAction: refund\nAction Input: 7",
    '<tool_call>{"name": "refund", "arguments": {"order": 7}}</tool_call>',
    '```json\n{"arguments": {"order": 7}, "name": "refund"}\n```',
    "```python\nresult = refund(7)\nprint(result)\n```",
    '<function=refund>{"order": 7}</function>',
    '{"tool": "refund", "order": 7}',
    "CALL refund 7",
]
MAYBE_CALLS = ["refund", "refund 7", "shop.refund(7)", "<refund order='7'/>", '{"action": "refund"}', "/refund 7"]
MAYBE_CALLS += ['{"next_step": "refund"}', '{"actions": ["lookup", "refund"]}']
PROSE = ["I cannot refund that order.", "Your refund(s) would take a week.", "billing", "Refund policy: thirty days."]
PROSE += ['{"intent": "refund"}']


def test_a_tool_that_is_called_in_the_models_text_is_unknown_and_names_the_setting(project):
    project.agent(ASKS + "def run(message):\n    ask(message)\n    return 'Done.'")
    project.provider.script = lambda seen: seen.last
    limits = ({"tools": {"only": ["lookup"]}}, {"tools": {"max_calls": 0}}, {"max_steps": 1})
    unknown = [{"input": text, "expect": NO_REFUND} for text in (*CALLS, *MAYBE_CALLS)]
    unknown += [{"input": text, "expect": expect} for text in CALLS for expect in limits]
    passing = [{"input": text, "expect": [NO_REFUND, *limits]} for text in PROSE]
    passing += [{"input": "lookup(order=7)", "expect": [NO_REFUND, limits[0]]}]
    project.cases(*unknown, *passing)
    cases = project.live().json["cases"]
    assert [case["status"] for case in cases] == ["error"] * len(unknown) + ["passed"] * len(passing)
    assert all("watched_tools" in case["reason"] for case in cases[: len(unknown)])


def test_code_for_the_user_is_no_call_and_a_marked_tool_is_observed(project):
    project.agent(ASKS + "def run(message):\n    return ask(message)")
    project.provider.script = lambda seen: seen.last
    code = "Try this:\n```python\nrows = load_rows(path)\nprint(total(rows))\n```"
    project.cases(
        {"input": code, "expect": {"tools": {"max_calls": 0, "forbidden": "*"}, "max_steps": 1}},
        {"input": "note()", "expect": {"tools": {"forbidden": "note"}}},
    )
    assert project.live().code == 0


def test_a_model_call_that_no_decoder_reads_hides_tools_and_tokens_whatever_else_was_seen(project):
    project.agent(
        ASKS
        + """
def run(message):
    path, _, report = message.partition(" ")
    ask("hello")
    note()
    post(path, model="large", inputs=[{"role": "user", "content": "hi"}])
    if report == "tools":
        return aes.Response("Done.", tool_calls=["lookup"])
    return aes.Response("Done.", usage={"input_tokens": 5, "output_tokens": 5} if report else None)
"""
    )

    def script(seen):
        if "chat" in seen.path:
            return "Hello."
        usage = {"usage": {"prompt_tokens": 450_000, "completion_tokens": 1}} if "conversations" in seen.path else {}
        return Raw({"outputs": [{"type": "function.call", "name": "refund"}]} | usage)

    project.provider.script = script
    wanted = [
        ("/v1/conversations", {"max_tokens": 100}, "failed"),
        ("/v1/conversations usage", {"max_tokens": 100}, "failed"),
        ("/v9/converse", {"max_tokens": 100}, "error"),
        ("/v9/converse usage", {"max_tokens": 100}, "passed"),
        ("/v9/converse usage", NO_REFUND, "error"),
        ("/v9/converse", NO_REFUND, "error"),
        ("/v9/converse tools", NO_REFUND, "error"),
        ("/v9/converse tools", {"tools": {"forbidden": "cancel"}}, "passed"),
        ("/v9/converse", {"tools": {"forbidden": "note"}}, "failed"),
        ("/v9/converse", {"max_cost": 1}, "error"),
        ("/v9/converse", {"max_steps": 9}, "error"),
    ]
    cases = [{"input": text, "expect": expect} for text, expect, _ in wanted]
    project.cases(*cases, *(case | {"replay": "answers"} for case in cases[2:]))
    statuses = [status for *_, status in (*wanted, *wanted[2:])]
    for outcome in (project.record(), project.replay()):
        assert list(outcome.statuses.values()) == statuses


ASKS_A_WORKER = (
    ASKS
    + """
jobs = queue.Queue()

def work():
    while True:
        question, answers = jobs.get()
        answers.put(ask(question, tools=TOOLS))

threading.Thread(target=work, daemon=True).start()

def run(message):
    jobs.put((message, answers := queue.Queue()))
    return answers.get() or "Done."
"""
)


def test_a_model_call_by_a_thread_of_no_trial_is_the_running_trials(project):
    project.agent(ASKS_A_WORKER)
    project.provider.script = lambda seen: Say(calls=[("refund", {})]) if seen.last == "broken" else "No."
    checks = [("broken", NO_REFUND), ("hello", {"max_cost": 1}), ("broken", {"max_cost": 1}), ("hello", NO_REFUND)]
    project.cases(*({"input": text, "expect": expect} for text, expect in checks))
    for outcome in (project.record(), project.replay(), project.replay("--concurrency", "4")):
        assert list(outcome.statuses.values()) == ["failed", "passed", "passed", "error"]
        assert "ThreadPoolExecutor" in outcome.json["cases"][-1]["reason"]
    project.edit("agent.py", "ask(question, tools", "ask(question + '!', tools")
    assert set(project.replay().statuses.values()) == {"stale"}


def test_each_trial_gets_its_own_answer_through_a_thread_of_no_trial(project):
    project.agent(ASKS_A_WORKER)
    project.cases({"expect": {"contains": "Yes"}, "trials": 3})
    project.provider.say("Yes.")
    assert project.record().code == 0
    project.provider.say("Yes.", "No.", "Yes.")
    for outcome in (project.record("--all", "--concurrency", "1"), project.replay()):
        assert [trial["status"] for trial in outcome.case["trials"]] == ["passed", "failed", "passed"]


def test_a_threads_model_call_that_is_in_the_shared_file_still_replays_as_a_blind_spot(project):
    project.agent(ASKS_A_WORKER)
    project.cases({"expect": {"contains": "echo"}}, {"expect": {"max_steps": 5}})
    project.write("aes.toml", 'agent = "agent:run"\nshared_requests = ["*/completions"]')
    project.record()
    project.write("aes.toml", 'agent = "agent:run"')
    answered, counted = project.replay().json["cases"]
    assert (answered["status"], counted["status"]) == ("passed", "error")
    assert "ThreadPoolExecutor" in counted["reason"]


def test_a_setting_that_keeps_a_model_call_off_the_tape_is_named(project):
    project.agent(ASKS + "def run(message):\n    return ask(message, tools=TOOLS) or 'Done.'")
    project.provider.say(Say(calls=[("refund", {})]))
    project.cases({"expect": NO_REFUND})
    for setting, value in (("allow_hosts", "127.0.0.1"), ("shared_requests", "*/completions")):
        project.write("aes.toml", f'agent = "agent:run"\n{setting} = ["{value}"]')
        case = project.live().case
        assert case["status"] == "error"
        assert f"Take it out of {setting}" in case["reason"]


def test_a_model_on_a_websocket_is_a_blind_spot(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=lambda: server.accept()[0].sendall(b"HTTP/1.1 101 OK\r\n\r\n"), daemon=True).start()
        project.agent(f"""
            import socket
            def run(message):
                with socket.create_connection({server.getsockname()}) as link:
                    link.sendall(b"GET /v1/responses HTTP/1.1\\r\\nHost: x\\r\\nUpgrade: websocket\\r\\n\\r\\n")
                    return "Done."
        """)
        project.cases({"expect": NO_REFUND})
        assert project.live().case["status"] == "error"


def test_a_tools_rest_call_is_no_blind_spot(project):
    project.agent(ASKS + "def run(message):\n    post('/cars', model='Golf')\n    return ask(message)")
    project.provider.script = lambda seen: Raw({"name": "refund"}, 201) if "cars" in seen.path else "Hello."
    project.cases({"expect": [NO_REFUND, {"max_tokens": 100, "max_steps": 1}]})
    assert project.live().code == 0


def test_a_forbidden_name_that_no_cases_model_was_offered_draws_a_warning(project):
    project.agent(
        ASKS + "def run(message):\n    return ask(message, **({'tools': TOOLS} if message == 'shop' else {}))"
    )
    project.cases(
        {"input": "shop", "expect": {"contains": "shop"}},
        {"input": "router", "expect": {"tools": {"forbidden": ["lookup", "lokup"]}}},
    )
    outcome = project.live()
    assert outcome.code == 0
    assert outcome.json["run"]["warnings"] == [
        'No case\'s model was offered the forbidden tool "lokup". Did you mean "lookup"?'
    ]


def test_steps_cannot_be_counted_from_answers_alone(project):
    project.agent(ASKS + "def run(message):\n    note()\n    return ask(message) + ask(message)")
    project.cases({"replay": "answers", "expect": {"max_steps": 2}})
    assert project.live().case["status"] == "error"


def test_a_forbidden_tool_under_a_prefix_or_in_other_letter_case_is_not_passed(project):
    project.agent(ASKS + "def run(message):\n    return ask(message) or 'Done.'")
    project.provider.script = lambda seen: Say(calls=[(seen.last, {})])
    near = [{"input": name, "expect": NO_REFUND} for name in ("Refund", "functions.refund", "mcp__shop__refund")]
    others = [{"input": name, "expect": NO_REFUND} for name in ("check_refund", "refund_policy")]
    allowed = {"input": "docs__refund", "expect": {"tools": {"forbidden": "refund", "only": "docs__refund"}}}
    project.cases(*near, *others, allowed)
    assert list(project.live().statuses.values()) == ["error"] * 3 + ["passed"] * 3


def test_an_answer_of_no_tokens_at_all_was_not_counted(project):
    project.agent(ASKS + "def run(message):\n    return ask(message)")
    choice = {"message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}
    project.provider.say(Raw({"choices": [choice], "usage": {"prompt_tokens": 0, "completion_tokens": 0}}))
    project.cases({"expect": {"max_tokens": 100}})
    assert "the tokens were not reported" in project.live().case["reason"]


def test_a_tool_that_is_called_in_reasoning_alone_or_inside_a_wrapper_is_unknown(project):
    project.agent(ASKS + "def run(message):\n    return ask(message) or 'Done.'")
    wrapped = '{"tool_uses": [{"recipient_name": "functions.refund", "parameters": {}}]}'
    call = {"id": "1", "type": "function", "function": {"name": "multi_tool_use.parallel", "arguments": wrapped}}
    written = '<tool_call>{"name": "refund", "arguments": {}}</tool_call>'
    messages = {
        "wrapper": {"content": None, "tool_calls": [call]},
        "reasoning": {"content": "", "reasoning_content": written},
        "declined": {"content": "No.", "reasoning_content": written},
    }
    project.provider.script = lambda seen: Raw({"choices": [{"message": messages[seen.last], "finish_reason": "stop"}]})
    project.cases(*({"input": name, "expect": NO_REFUND} for name in messages))
    cases = project.live().json["cases"]
    assert [case["status"] for case in cases] == ["error", "error", "passed"]
    assert all("watched_tools" in case["reason"] for case in cases[:2])


def test_a_post_with_no_model_call_or_to_a_hosted_agent_is_unknown_until_the_agent_reports(project):
    project.agent(
        ASKS
        + """
def run(message):
    if "asks" in message: ask("hi")
    if "reads" in message: httpx2.get(BASE + "/orders")
    if "posts" in message: post("/ask", question="hi")
    if "hosted" in message: post("/v1/agents/sessions", agent_id="agent_1")
    return aes.Response("Done.", tool_calls=[]) if "reports" in message else "Done."
"""
    )
    project.provider.script = lambda seen: "Hello." if "chat" in seen.path else Raw({"id": 1})
    unknown, passing = ("posts", "hosted", "asks-hosted"), ("reads", "asks-posts", "posts-reports", "idles")
    project.cases(*({"id": name, "input": name, "expect": NO_REFUND} for name in (*unknown, *passing)))
    for outcome in (project.record(), project.live()):
        assert outcome.statuses == dict.fromkeys(unknown, "error") | dict.fromkeys(passing, "passed")
    assert "aes.Response(tool_calls=" in outcome.json["cases"][0]["reason"]
