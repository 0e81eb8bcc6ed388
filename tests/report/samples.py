"""Agents and results that the tests of several formats share."""

import json

from aes.core.result import CaseResult, Run, RunInfo, Source, Trial
from aes.core.text import dumps
from aes.core.transcript import Transcript, Turn
from aes.core.verdict import Finding, Status
from aes.gate.baseline import from_run
from aes.gate.decision import decide
from aes.report import Report
from aes.report.document import Bullets, Cell, Code, Document, Grid, Heading, Level, Paragraph, Table
from tests.provider import Say

ECHO = """
def run(message):
    if message.startswith("boom"):
        raise ValueError("out of cheese")
    return message
"""

SHOP = """
from aes import Response

SIZE = 8

def run(message):
    print("looking it up")
    if message == "hello":
        return Response("Hello.", usage={"input_tokens": 10, "output_tokens": 5, "cost": 0.25})
    call = {"name": "book", "arguments": {"team": {"size": SIZE}, "day": "Monday"}, "result": "booked"}
    usage = {"input_tokens": SIZE * 10, "output_tokens": 5, "cost": 0.25}
    return Response(f"Booked for {SIZE}.", tool_calls=[call], usage=usage)
"""

SUPPORT = """
import json
from openai import OpenAI

client = OpenAI()
SYSTEM = "You help with orders."
LOOKUP = {"name": "lookup", "description": "Finds an order.", "parameters": {"type": "object"}}

def run(message, history):
    messages = [{"role": "system", "content": SYSTEM}, *history, {"role": "user", "content": message}]
    while True:
        tools = [{"type": "function", "function": LOOKUP}]
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=tools, temperature=0)
        said = reply.choices[0].message
        if not said.tool_calls:
            return said.content
        order = {"status": "shipped", "items": [{"sku": f"A{n}", "id": 2**60 + n} for n in range(6)]}
        messages += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": json.dumps(order)}]
"""

ACTIVE = (
    "[bold red]rich[/] [/nothing] :smile: \x1b[31mred\x1b]0;title\x07 \x00\x08\x9b \u202e Привет 🙂\r"
    "\n::error::planted\n  ::stop-commands::x\n##[error]planted\n"
    "</script><script>window.planted = 1</script><!-- <img src=x onerror='window.planted = 1'> ]]> &amp;\n"
    "```\n# planted\n````\n"
    "| a \\| b | ![image](planted.png) [link](planted.html) **strong** @someone #12 `tick {{ 7*7 }}"
)

COMPARISON = Document(
    "aes compare",
    "mini is worse than current.",
    Level.BAD,
    [
        Table(["variant", "pass rate", "verdict"], [["current", "90%", ""], ["mini", "8%", Cell("worse", Level.BAD)]]),
        Heading("1 critical failure", Level.BAD),
        Bullets(["suite/refund: `refund` was called"]),
        Paragraph("See it with:"),
        Code("aes show suite/refund", "sh"),
        Heading("The cases that differ most"),
        Grid(
            ["case", "current", "mini"],
            [
                ["suite/refund", Cell("3/3", Level.GOOD), Cell("0/3", Level.BAD, "It paid twice.")],
                ["suite/greet", Cell("3/3", Level.GOOD), "-"],
            ],
            unchanged_rows=[["suite/same", Cell("3/3", Level.GOOD), Cell("3/3", Level.GOOD)]],
        ),
    ],
)


def check(word, **case):
    return {"input": word, "expect": {"contains": word}} | case


def shop(project):
    """A run labelled `old`, and then a change to the agent that breaks one of its two cases."""
    project.agent(SHOP)
    project.cases(check("hello", id="greet"), check("for 8", id="book", category="sales"))
    assert project.aes("run", "--label", "old").code == 0
    project.edit("agent.py", "SIZE = 8", "SIZE = 9")


def support(project, *more_cases):
    """A recorded agent, whose model says something and calls a tool before it answers."""
    project.agent(SUPPORT)
    project.provider.script = support_model
    expect = {"contains": "shipped", "tools": {"required": ["lookup"]}}
    project.cases({"id": "order", "input": "Where is order 7?", "expect": expect}, *more_cases)
    return project.record()


def support_model(seen):
    if "You play a user" in seen.body["messages"][0]["content"]:
        status = "goal" if len(seen.body["messages"]) > 6 else "continue"
        return json.dumps({"status": status, "message": f"Question {len(seen.body['messages']) // 2}"})
    if seen.body["messages"][-1]["role"] == "tool":
        return "It has shipped."
    return Say("Let me look.", [("lookup", {"order": 7})])


def trial(passed=True, answer="an answer", **more):
    status, reason = (Status.PASSED, "") if passed else (Status.FAILED, f"expected more, found {answer}")
    fields = {
        "status": status,
        "source": Source.LIVE,
        "score": float(passed),
        "reason": reason and f"contains: {reason}",
        "verdicts": (Finding("contains", "contains", status, float(passed), reason),),
        "detail": dumps(Transcript((Turn("a question", answer),))),
        "behaviour": answer,
    }
    return Trial(**fields | more)


def case(id, *trials, **more):
    worst = next((each for each in trials if each.status is not Status.PASSED), trials[0])
    return CaseResult(
        "suite", id, worst.status, worst.score, worst.reason, trials, **{"file": "cases/suite.yaml"} | more
    )


def report(*cases, old=None, complete=True, **more):
    run = Run(RunInfo("new", complete=complete), cases)
    before = old and Run(RunInfo("old"), old)
    return Report(run, decide(run, before and from_run(before)), lambda: before, **more)
