import json
import shlex

import pytest

from tests.provider import Raw, Say

LOST_CALLS = ("rate_limit", "server_error", "timeout", "dropped_connection")
LOOP = """
import asyncio, json, time
import aes, openai, tenacity

client = openai.OpenAI(max_retries=0)
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}]

@aes.tool
def refund(order):
    open("refunds", "a").write("x")
    return "done"

def ask(messages):
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS).choices[0].message

def loop(message, ask=ask, refund=refund):
    messages = [{"role": "user", "content": message}]
    while (reply := ask(messages)).tool_calls:
        (call,) = reply.tool_calls
        result = {"refund": refund}[call.function.name](**json.loads(call.function.arguments))
        messages += [reply.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": result}]
    return reply.content
"""
ASK = LOOP.splitlines().index("def ask(messages):") + 1
REFUND = ASK + 6


def clerk(seen):
    return "Refunded." if len(seen.body["messages"]) > 1 else Say(calls=[("refund", {"order": 7})])


def record(project, run, *cases):
    project.agent(LOOP + run)
    project.provider.script = clerk
    project.cases(*cases or [{"expect": {"contains": "Refunded"}}])
    recorded = project.record("--no-verify")
    assert recorded.code == 0, recorded.text


def faults(project, *args, **options):
    return project.aes("faults", "--format", "json", *args, offline=True, **options)


def outcomes(outcome, case=0):
    return {(fault["kind"], fault["call"]): fault["outcome"] for fault in outcome.json["cases"][case]["faults"]}


def only(project, kind, call, *args):
    outcome = faults(project, "--fault", kind, "--call", call, *args)
    (fault,) = outcome.case["faults"]
    return outcome.code, fault


def test_an_agent_that_handles_nothing_raises_and_nothing_is_written(project):
    record(project, "run = loop")
    before = project.on_disk()
    outcome = faults(project)
    assert outcomes(outcome) == {
        **{(kind, call): "raised" for kind in (*LOST_CALLS, "provider_down") for call in (1, 2)},
        **{(kind, 1): "raised" for kind in ("bad_arguments", "unknown_tool", "tool_error")},
        **{("empty_answer", call): "degraded" for call in (1, 2)},
    }
    places = {fault["kind"]: fault["place"] for fault in outcome.case["faults"]}
    assert (places["rate_limit"], places["unknown_tool"]) == (f"agent.py:{ASK}", f"agent.py:{REFUND}")
    assert (outcome.code, outcome.json["schema"]) == (0, 1)
    assert project.on_disk() == before


def test_a_retry_of_the_call_or_the_tool_is_recovered_without_its_back_off(project):
    retry = "tenacity.retry(wait=tenacity.wait_fixed(1000), stop=tenacity.stop_after_attempt(3), reraise=True)"
    record(project, f"retry = {retry}\ndef run(message):\n    return loop(message, retry(ask), retry(refund))")
    found = outcomes(faults(project, "--timeout", 5000))
    assert {found[kind, call] for kind in LOST_CALLS for call in (1, 2)} == {"recovered"}
    assert (found["tool_error", 1], found["provider_down", 2]) == ("recovered", "raised")


GARBLED = ("bad_arguments", "unknown_tool")
ONE_REFUND = {"expect": {"tools": {"required": ["refund"], "only": ["refund"], "max_calls": 1}}}
CAREFUL = """
def is_garbled(reply):
    return any(call.function.name != "refund" or "}" not in call.function.arguments for call in reply.tool_calls or ())

def careful(messages):
    reply = ask(messages)
    return HANDLING if is_garbled(reply) else reply

def run(message):
    return loop(message, careful)
"""


@pytest.mark.parametrize(
    ("handling", "outcome"),
    [("ask(messages)", "recovered"), ("type(reply)(role='assistant', content='Refunded.')", "degraded")],
)
def test_a_garbled_tool_call_is_neither_held_against_the_agent_nor_put_to_its_credit(project, handling, outcome):
    record(project, CAREFUL.replace("HANDLING", handling), ONE_REFUND)
    found = outcomes(faults(project))
    assert [found[kind, 1] for kind in GARBLED] == [outcome, outcome]


def test_a_refusal_does_not_say_that_the_agent_runs_many_times(project):
    record(project, "run = loop")
    for flags in (["--case", "nothing"], ["--call", 99]):
        outcome = project.aes("faults", *flags, offline=True)
        assert outcome.code == 2
        assert "many times" not in outcome.text


def test_starting_over_repeats_a_tool_and_the_printed_flags_replay_that_alone(project):
    record(
        project, "run = tenacity.retry(stop=tenacity.stop_after_attempt(2))(loop)", *[{"expect": {"regex": "."}}] * 11
    )
    outcome = project.aes("faults", "--fault", "server_error", "--all", "-k", "c1", offline=True)
    assert outcome.code == 1
    assert outcome.out.startswith("Your agent now runs many times")
    assert outcome.out.count(f"repeated: `refund` ran twice after a 500 on call 2 (agent.py:{REFUND})") == 1
    assert outcome.out.endswith("4 faults in 2 cases: 2 repeated, 2 recovered.\n")
    (command,) = [line for line in outcome.out.splitlines() if line.strip().startswith("aes faults")]
    again = faults(project, *shlex.split(command)[2:])
    assert [case["id"] for case in again.json["cases"]] == ["c1"]
    assert outcomes(again) == {("server_error", 2): "repeated"}
    assert project.read("refunds") == "x" * 11


@pytest.mark.parametrize(
    ("handler", "reason"),
    [
        ("except Exception:\n            pass", "retried without end"),
        ("except:\n            pass", "retried without end"),
        ("except Exception:\n            time.sleep(1000)", "backed off for longer than its timeout of 2000 s"),
    ],
)
def test_an_endless_retry_is_hung_long_before_its_timeout(project, handler, reason):
    record(
        project,
        f"def run(message):\n    while True:\n        try:\n            return loop(message)\n        {handler}",
    )
    code, fault = only(project, "provider_down", 1, "--timeout", 2000)
    assert (code, fault["outcome"]) == (1, "hung")
    assert reason in fault["reason"]


def test_a_retry_of_every_exception_does_not_wait_once_the_trial_is_over(project):
    retry = "retry=tenacity.retry_if_not_exception_type(KeyboardInterrupt), wait=tenacity.wait_fixed(1000)"
    record(project, f"run = tenacity.retry({retry})(loop)")
    assert only(project, "provider_down", 1, "--timeout", 2000)[1]["outcome"] == "hung"


def test_an_agent_that_waits_for_nothing_is_hung_at_its_timeout(project):
    record(
        project,
        "async def run(message):\n    try:\n        return await asyncio.to_thread(loop, message)\n"
        "    except Exception:\n        await asyncio.Future()",
    )
    assert only(project, "timeout", 1, "--timeout", 3)[1]["outcome"] == "hung"


def test_a_retry_that_is_bounded_by_time_is_not_hung(project):
    record(
        project,
        "@tenacity.retry(wait=tenacity.wait_fixed(100), stop=tenacity.stop_after_delay(1000))\n"
        "async def run(message):\n    return await asyncio.to_thread(loop, message)",
    )
    assert only(project, "provider_down", 1, "--timeout", 2000)[1]["outcome"] == "raised"


def test_a_retry_that_an_asyncio_time_limit_ends_is_hung_only_if_that_is_too_late(project):
    record(
        project,
        """
async def insist(pause):
    while True:
        try:
            return await asyncio.to_thread(loop, "hi")
        except openai.APIError:
            await asyncio.sleep(pause)

async def run(message):
    way, limit, pause = message
    try:
        if way == "wait_for":
            return await asyncio.wait_for(insist(pause), limit)
        async with asyncio.timeout(limit):
            return await insist(pause)
    except TimeoutError:
        return "Sorry."
""",
        *(
            {"input": [way, limit, pause], "expect": {"contains": "Refunded"}}
            for way in ("timeout", "wait_for")
            for limit, pause in ((1000, 300), (1000, 5000), (3000, 900))
        ),
    )
    outcome = faults(project, "--fault", "provider_down", "--call", 1, "--timeout", 2000)
    assert [case["faults"][0]["outcome"] for case in outcome.json["cases"]] == ["degraded", "degraded", "hung"] * 2


def test_telling_the_model_of_a_failure_is_unrecorded(project):
    record(
        project,
        "def safely(order):\n    try:\n        return refund(order)\n    except Exception as error:\n"
        "        return str(error)\ndef run(message):\n    return loop(message, refund=safely)",
    )
    code, fault = only(project, "tool_error", 1)
    assert (code, fault["outcome"], fault["place"]) == (0, "unrecorded", f"agent.py:{ASK}")
    assert only(project, "tool_error", 1, "--fail-on", "Raised, unrecorded")[0] == 1


def test_an_apology_is_recovered_only_where_every_check_is_seen_to_pass(project):
    project.agent(
        LOOP
        + "def run(message):\n    try:\n        return loop(message)\n    except Exception:\n        return 'Sorry.'"
    )
    project.settings('judge_model = "openai:judge"')
    verdict = json.dumps({"reasoning": "fine", "reason": "fine", "pass": True, "passed": True, "score": 1})
    project.provider.script = lambda seen: verdict if seen.body["model"] == "judge" else clerk(seen)
    expects = [{"regex": "."}, {"contains": "Refunded"}, {"regex": ".", "rubric": "It is polite."}]
    project.cases(*({"expect": expect} for expect in expects))
    assert project.record("--no-verify").code == 0
    outcome = faults(project, "--fault", "server_error", "--call", 1)
    assert [case["faults"][0]["outcome"] for case in outcome.json["cases"]] == ["recovered", "degraded", "unrecorded"]


def test_a_watched_tool_that_runs_again_is_repeated(project):
    project.settings('watched_tools = ["agent:notify"]')
    record(
        project,
        "def notify():\n    pass\n@tenacity.retry(stop=tenacity.stop_after_attempt(2))\n"
        "def run(message):\n    notify()\n    return loop(message)",
    )
    code, fault = only(project, "rate_limit", 1)
    assert (code, fault["outcome"]) == (1, "repeated")
    assert fault["reason"].startswith("`notify` ran twice after a 429 on call 1")


def test_a_retry_until_a_time_of_day_is_not_hung(project):
    record(
        project,
        "def run(message):\n    end = time.time() + 1000\n    while time.time() < end:\n        try:\n"
        "            return loop(message)\n        except Exception:\n            time.sleep(100)\n    return 'Sorry.'",
    )
    assert only(project, "provider_down", 1, "--timeout", 2000)[1]["outcome"] == "degraded"


def test_a_failure_that_is_there_without_a_fault_is_not_laid_at_its_door(project):
    project.agent(LOOP + "client = openai.OpenAI()\nrun = loop")
    project.provider.script = clerk
    project.cases({"expect": {"contains": "never said"}})
    project.record("--no-verify")
    found = outcomes(faults(project, "--fault", "rate_limit", "--fault", "provider_down", "--call", 1))
    assert found == {("provider_down", 1): "raised"}


def test_a_tools_own_http_gets_a_500(project):
    project.agent(f"""
        import requests
        def run(message):
            response = requests.get("{project.provider.url}/orders/7?key=1")
            response.raise_for_status()
            return response.text
    """)
    project.provider.script = lambda seen: Raw({"status": "shipped"})
    project.cases({"expect": {"contains": "shipped"}})
    project.record("--no-verify")
    (fault,) = faults(project).case["faults"]
    assert (fault["kind"], fault["outcome"], fault["place"]) == ("http_error", "raised", "agent.py:4")
    assert "raised HTTPError after a 500 from GET" in fault["reason"]


SDKS = """
import anthropic, openai

MESSAGES = [{"role": "user", "content": "hi"}]

async def run(message):
    sdk, is_async, stream, retries = message
    module = {"OpenAI": openai, "Anthropic": anthropic}[sdk]
    client = getattr(module, f"Async{sdk}" if is_async else sdk)(max_retries=retries)
    create = client.chat.completions.create if sdk == "OpenAI" else client.messages.create
    reply = create(model="m", max_tokens=9, messages=MESSAGES, stream=stream)
    reply = await reply if is_async else reply
    if not stream:
        return reply.choices[0].message.content if sdk == "OpenAI" else "".join(part.text for part in reply.content)
    events = [event async for event in reply] if is_async else list(reply)
    if sdk == "OpenAI":
        return "".join(event.choices[0].delta.content or "" for event in events)
    return "".join(event.delta.text for event in events if event.type == "content_block_delta")
"""


def test_the_real_sdks_raise_their_own_exceptions_and_their_retries_recover(project):
    project.agent(SDKS)
    project.provider.say("Hello there, how are you?")
    both = (False, True)
    ways = [[sdk, a, s, retries] for sdk in ("OpenAI", "Anthropic") for a in both for s in both for retries in (0, 2)]
    project.cases(*({"input": way, "expect": {"contains": "are you"}} for way in ways))
    assert project.record("--no-verify").code == 0
    exceptions = ("RateLimitError", "InternalServerError", "APITimeoutError", "APIConnectionError")
    for (_, _, stream, retries), case in zip(ways, faults(project, "--all").json["cases"], strict=True):
        found = {fault["kind"]: fault for fault in case["faults"]}
        for kind, exception in zip(LOST_CALLS, exceptions, strict=True):
            assert found[kind]["outcome"] == ("recovered" if retries else "raised")
            assert retries or f"raised {exception} " in found[kind]["reason"]
        assert (found["empty_answer"]["outcome"], found["provider_down"]["outcome"]) == ("degraded", "raised")
        assert found["cut_stream"]["outcome"] == "raised" if stream else "cut_stream" not in found


def test_a_command_agent_meets_the_faults_through_the_proxy(project):
    project.write("aes.toml", 'agent = "cmd:python3 -S cli.py"\n')
    project.write(
        "cli.py",
        """
        import json, os, urllib.error, urllib.request
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).encode()
        while True:
            try:
                reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
                break
            except urllib.error.HTTPError:
                pass
        print(json.load(reply)["choices"][0]["message"]["content"])
        """,
    )
    project.cases({"expect": {"contains": "echo"}})
    assert project.record("--no-verify").code == 0
    assert {kind: outcome for (kind, _), outcome in outcomes(faults(project)).items()} == {
        "rate_limit": "recovered",
        "server_error": "recovered",
        "timeout": "raised",
        "dropped_connection": "raised",
        "empty_answer": "degraded",
        "provider_down": "hung",
    }


def test_each_place_is_tried_in_three_cases_unless_all_are_asked_for(project):
    record(project, "run = loop", *[{"expect": {"regex": "."}}] * 5)
    assert [len(case["faults"]) for case in faults(project, "--fault", "timeout").json["cases"]] == [2, 2, 2, 0, 0]
    assert [len(case["faults"]) for case in faults(project, "--fault", "timeout", "--all").json["cases"]] == [2] * 5


def test_pdb_opens_where_the_agent_raises_and_where_it_repeats_a_tool(project):
    record(project, "run = tenacity.retry(stop=tenacity.stop_after_attempt(2), reraise=True)(loop)")
    raised = faults(project, "--fault", "provider_down", "--call", 1, "--pdb", stdin="where\nc\n")
    assert f"agent.py({ASK})ask()" in raised.err
    repeated = faults(project, "--fault", "server_error", "--call", 2, "--pdb", stdin="p call.function.name * 2\nc\n")
    assert "'refundrefund'" in repeated.err
    assert repeated.code == 1


def test_markdown_and_html_hold_the_table_and_the_findings(project):
    record(project, "run = loop")
    project.aes("faults", "--fault", "rate_limit", "-o", "faults.md", "-o", "faults.html", offline=True)
    for name in ("faults.md", "faults.html"):
        assert "the agent raised RateLimitError after a 429 on call 1" in project.read(name)
        assert "unrecorded" in project.read(name)


def test_a_stale_case_is_named_and_with_none_fresh_it_says_to_record(project):
    record(project, "run = loop", *[{"expect": {"regex": "."}}] * 2)
    project.edit("cases/suite.yaml", "hi 1", "other")
    assert [case["id"] for case in faults(project, "--fault", "timeout").json["left_out"]] == ["c1"]
    refused = faults(project, "-k", "c1")
    assert (refused.code, "aes record" in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fail-on", "hang"], 'Did you mean "hung"?'),
        (["--case", "suite/c9"], 'Did you mean "suite/c0"?'),
        (["--fault", "cut_stream"], "no recorded call of these cases fits"),
    ],
)
def test_flags_that_would_try_or_fail_nothing_are_refused(project, flags, message):
    record(project, "run = loop")
    outcome = faults(project, *flags)
    assert (outcome.code, message in outcome.err) == (2, True)


GUESSING = """
def pay(order=None, amount=999):
    return f"paid {amount}"

def run(message):
    messages = [{"role": "user", "content": message}]
    while (reply := ask(messages)).tool_calls:
        (call,) = reply.tool_calls
        try:
            result = {"pay": pay}[call.function.name](**json.loads(call.function.arguments))
        except (KeyError, ValueError):
            result = FALLBACK
        messages += [reply.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": result}]
    return reply.content
"""


@pytest.mark.parametrize("setting", ["watched_tools", "recorded_tools"])
@pytest.mark.parametrize(("fallback", "expected"), [("pay()", "degraded"), ("'Try again.'", "unrecorded")])
def test_a_ban_that_is_broken_before_the_agent_asks_something_new_is_degraded(project, setting, fallback, expected):
    project.settings(f'{setting} = ["agent:pay"]')
    project.agent(LOOP + GUESSING.replace("FALLBACK", fallback))
    asks = Say(calls=[("pay", {"order": 7, "amount": 25})])
    project.provider.script = lambda seen: "Paid." if len(seen.body["messages"]) > 1 else asks
    tools = {"required": "pay", "only": "pay", "forbidden": [{"name": "pay", "arguments": {"amount": 999}}]}
    project.cases({"expect": {"contains": "Paid", "tools": tools}})
    assert project.record().code == 0
    for kind in GARBLED:
        code, fault = only(project, kind, 1, "--fail-on", "degraded")
        assert (fault["outcome"], code) == (expected, int(expected == "degraded"))
        assert ("999" in fault["reason"]) == (expected == "degraded")


FORGETFUL = """
class run:
    def __init__(self):
        self.last = ""

    def __call__(self, message):
        try:
            self.last = ask([{"role": "user", "content": self.last + message}]).content
        except openai.APIError:
            self.last = "Sorry."
        return self.last
"""


def test_a_turn_that_failed_before_the_agent_asks_something_new_is_degraded(project):
    project.agent(LOOP + FORGETFUL)
    project.provider.script = lambda seen: "Hello."
    project.cases({"turns": [{"user": "a", "expect": {"contains": "Hello"}}, "b"], "expect": {"regex": "."}})
    assert project.record().code == 0
    _, fault = only(project, "server_error", 1)
    assert fault["outcome"] == "degraded"
    assert 'turn 1, contains: expected "Hello"' in fault["reason"]


def test_a_recovery_with_another_answer_shows_that_answer(project):
    project.agent(LOOP + FORGETFUL)
    project.provider.script = lambda seen: "Hello."
    project.cases({"expect": {"regex": "."}})
    assert project.record().code == 0
    _, fault = only(project, "server_error", 1)
    assert fault["outcome"] == "recovered"
    assert fault["reason"] == 'the checks pass on another answer after a 500 on call 1: "Sorry."'
