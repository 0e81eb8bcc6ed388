"""The agent makes the calls that each case's `context` spells out."""

import json

import pytest

from tests.provider import Raw, Say

AGENT = """
import json, os, urllib.request

def run(message, context, history):
    for path, body in context[len(history) // 2]:
        url = os.environ["OPENAI_BASE_URL"] + path
        reply = json.load(urllib.request.urlopen(url, json.dumps({"model": "m"} | body).encode()))
    return "Answer."
"""
SYSTEM = "You answer questions about orders, and you are brief."
ANSWER = {"role": "assistant", "content": "Answer."}
FUNCTION = {"name": "find", "arguments": "{}"}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "A long result."}
MARK = {"cache_control": {"type": "ephemeral"}}


def user(text):
    return {"role": "user", "content": text}


ONE = user("one")
TWO = user("two")


def chat(*messages, system=SYSTEM, tools=(), **more):
    offered = {"tools": [{"type": "function", "function": {"name": name}} for name in tools]} if tools else {}
    return ["/chat/completions", {"messages": [{"role": "system", "content": system}, *messages]} | offered | more]


def loop(*messages, tools=("find", "track"), **more):
    return chat(*messages, tools=tools, **more)


def claude(*messages, **more):
    return ["/messages", {"system": SYSTEM, "messages": list(messages)} | more]


def marked(text):
    return user([{"type": "text", "text": text} | MARK])


def responses(text, **more):
    return ["/responses", {"instructions": SYSTEM, "input": text} | more]


STABLE = {
    "one call": [[chat(ONE)]],
    "a tool loop": [[loop(ONE), loop(ONE, CALL, RESULT)], [loop(ONE, CALL, RESULT, ANSWER, TWO)]],
    "options that no cache reads": [[chat(ONE, user="a", temperature=0)], [chat(ONE, ANSWER, TWO, user="b")]],
    "a sub-agent": [[loop(ONE), chat(user("look"), system="You research."), loop(ONE, CALL, RESULT)]],
    "a router on the same words": [[chat(ONE, system="Name the topic."), chat(ONE)]],
    "a title from the history": [[loop(ONE), loop(ONE, CALL, RESULT), chat(ONE, ANSWER, user("Title?"), system="")]],
    "a hand-over": [[loop(ONE), loop(ONE, CALL, RESULT, system="You do refunds.", tools=["refund"])]],
    "one prompt for many inputs": [[chat(user("a")), chat(user("b")), chat(user("c"))]],
    "workers side by side": [
        [loop(user("a")), loop(user("b")), loop(user("a"), CALL, RESULT), loop(user("b"), CALL, RESULT)]
    ],
    "a side call on the same prefix": [
        [loop(ONE), loop(ONE, CALL, RESULT), loop(ONE, CALL, RESULT, user("Any risk?"))],
        [loop(ONE, CALL, RESULT, ANSWER, TWO)],
    ],
    "no memory": [[chat(ONE)], [chat(TWO)]],
    "a marker that moves": [[claude(marked("one"))], [claude(ONE, ANSWER, marked("two"))]],
    "a history that the provider holds": [[responses("one")], [responses("two", previous_response_id="resp_1")]],
}
BROKEN = {
    "a time": ("the system prompt", [[loop(ONE, system="At 10:01."), loop(ONE, CALL, RESULT, system="At 10:02.")]]),
    "a new context": ("the system prompt", [[chat(ONE, system="Lamps.")], [chat(ONE, ANSWER, TWO, system="Desks.")]]),
    "tools reordered": ("the tools", [[loop(ONE), loop(ONE, CALL, RESULT, tools=["track", "find"])]]),
    "a tool added": ("the tools", [[loop(ONE), loop(ONE, CALL, RESULT, tools=["find", "track", "pay"])]]),
    "tools before the system prompt": (
        "the tools",
        [[loop(ONE), loop(ONE, CALL, RESULT, system=f"{SYSTEM} 10:02", tools=["track", "find"])]],
    ),
    "tools withdrawn": ("the tools", [[loop(ONE), chat(ONE, CALL, RESULT)]]),
    "another model": ("the model", [[chat(ONE)], [chat(ONE, ANSWER, TWO, model="large")]]),
    "tool calls forgotten": ("the history", [[loop(ONE), loop(ONE, CALL, RESULT)], [loop(ONE, ANSWER, TWO)]]),
    "a result shortened": (
        "the history",
        [[loop(ONE), loop(ONE, CALL, RESULT)], [loop(ONE, CALL, RESULT | {"content": "…"}, ANSWER, TWO)]],
    ),
    "a window": ("the history", [[chat(ONE)], [chat(ANSWER, TWO)]]),
    "a summary": ("the history", [[chat(ONE)], [chat(user("So far: a greeting. Now: two"))]]),
    "a choice of tool": (
        "`tool_choice`",
        [[claude(ONE, tool_choice={"type": "any"})], [claude(ONE, ANSWER, TWO, tool_choice={"type": "auto"})]],
    ),
    "instructions beside a held history": (
        "the system prompt",
        [[responses("one")], [responses("two", previous_response_id="resp_1", instructions=f"{SYSTEM} 10:02")]],
    ),
}


def answer(seen):
    if seen.path.endswith("/responses"):
        said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Answer."}]}
        return Raw({"id": "resp_1", "status": "completed", "output": [said]})
    if seen.path.endswith("/completions") and "messages" not in seen.body:
        return Raw({"choices": [{"text": "Answer."}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}})
    if "risk" in str(seen.last):
        return "None."
    asks = "tools" in seen.body and len(seen.body["messages"]) == 2
    return Say(calls=[("find", {})]) if asks else "Answer."


def write(project, ways, expect=None):
    project.agent(AGENT)
    project.provider.script = answer
    project.cases(
        *(
            {
                "id": name,
                "context": json.loads(json.dumps(turns)),
                "turns": [{"user": said} for said in ("one", "two")[: len(turns)]],
                "expect": expect or {"stable_prefix": True},
            }
            for name, turns in ways.items()
        )
    )


def test_other_conversations_and_what_no_cache_reads_are_no_fault(project):
    write(project, STABLE)
    for outcome in (project.record("--no-verify"), project.replay()):
        assert {case["id"]: case["reason"] for case in outcome.json["cases"] if case["status"] != "passed"} == {}


def test_a_break_is_named_by_its_first_place_live_and_in_replay(project):
    write(project, {name: turns for name, (_, turns) in BROKEN.items()})
    for outcome in (project.record("--no-verify"), project.replay()):
        items = {case["id"]: case["trials"][0]["verdicts"][0].get("items") for case in outcome.json["cases"]}
        assert items == {name: [f"stable_prefix: no change in {place}"] for name, (place, _) in BROKEN.items()}
        assert "call 2 differs from call 1 in the system prompt, at messages[0]" in outcome.case["reason"]
        assert '"At 10:01." became "At 10:02.". That costs about ' in outcome.case["reason"]


def test_a_request_that_aes_cannot_read_makes_it_unknown(project):
    write(project, {"unread": [[chat(ONE), ["/completions", {"prompt": "one"}]]], "no call": [[]]})
    verdicts = [case["trials"][0]["verdicts"][0]["status"] for case in project.live().json["cases"]]
    assert verdicts == ["unknown", "unknown"]


def test_a_model_call_that_is_not_observed_makes_it_unknown(project):
    project.settings('shared_requests = ["*/messages"]')
    write(project, {"hidden": [[chat(ONE), claude(ONE)]]})
    (verdict,) = project.live().trial["verdicts"]
    assert (verdict["status"], "shared_requests" in verdict["reason"]) == ("unknown", True)


CLOCK_AGENT = """
import os, time
from openai import OpenAI

STARTED = time.time()

def run(message, history):
    now = time.strftime("%H:%M:%S", time.localtime(STARTED + len(history) * int(os.environ["TICK"])))
    messages = [{"role": "system", "content": f"It is {now}."}, *history, {"role": "user", "content": message}]
    return OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content
"""


@pytest.mark.parametrize(("recorded", "replayed"), [("1", "0"), ("0", "1")])
def test_a_time_that_matching_forgives_still_breaks_the_prefix(project, recorded, replayed):
    project.agent(CLOCK_AGENT)
    project.cases({"turns": [{"user": "one"}, {"user": "two"}], "expect": {"stable_prefix": True}})
    project.record("--no-verify", env={"TICK": recorded})
    assert project.replay(env={"TICK": replayed}).statuses == {"c0": "failed"}


def test_calls_that_record_reuses_do_not_hide_a_time_that_changes(project):
    project.agent(CLOCK_AGENT)
    project.cases({"turns": [{"user": "one"}, {"user": "two"}], "expect": {"stable_prefix": True}})
    project.record("--no-verify", env={"TICK": "1"})
    project.edit("cases/suite.yaml", "user: two", "user: three")
    assert project.record(env={"TICK": "0"}).case["spending"]["reused"] == 1
    assert project.replay(env={"TICK": "0"}).statuses == {"c0": "failed"}
    project.record("--all", env={"TICK": "0"})
    assert project.replay(env={"TICK": "0"}).statuses == {"c0": "passed"}


def test_a_diff_notes_a_fall_of_the_reusable_share_without_the_check(project):
    project.agent(CLOCK_AGENT)
    project.cases({"turns": [{"user": "one"}, {"user": "two"}], "expect": {"contains": "two"}})
    project.live("--label", "before", env={"TICK": "0"})
    project.live("--label", "after", env={"TICK": "1"})
    assert "the reusable share of repeated input fell from 100% to" in project.aes("diff", "before", "after").out
    assert "reusable" not in project.aes("diff", "after", "before").out
