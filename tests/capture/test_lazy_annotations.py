"""Annotations that name a type which is imported only for type checkers. Python 3.14 needs no quotes around them."""

import sys

from tests.provider import Say

FUTURE = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
SOURCE = """
from typing import TYPE_CHECKING
import aes
from aes import sentence
from aes.judge import Verdict
from openai import OpenAI

if TYPE_CHECKING:
    from nowhere import Thing

def store(context: Thing) -> Thing:
    return "stored"

@aes.tool
def marked(order: Thing) -> Thing:
    return "paid"

def named(order: Thing, count: int = 1) -> Thing:
    return "found"

def plain(order: Thing) -> Thing:
    return "seen"

@sentence("the answer should be whole")
def whole(response: Thing, args: Thing) -> Verdict:
    return Verdict(response == "stored paid found seen")

def run(message: Thing, store: Thing) -> Thing:
    tool = {"type": "function", "function": {"name": "plain", "parameters": {"properties": {"order": {}}}}}
    OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": message}], tools=[tool])
    return " ".join([store, marked(1), named(2), plain(3)])

class Agent:
    def __init__(self, store: Thing) -> None:
        self.store = store

    def __call__(self, message: Thing) -> Thing:
        return run(message, self.store)
"""


def test_agents_tools_fixtures_and_judges_may_be_annotated_with_them(project):
    project.agent(FUTURE + SOURCE)
    project.write("model.yaml", "protocol: model\nconnection: {model: 'openai:m', tools: ['agent:named']}\n")
    project.settings('plugins = ["agent"]\nfixtures = ["agent:store"]\nrecorded_tools = ["agent:named"]')
    project.provider.script = lambda seen: "found" if seen.last == "found" else Say(calls=[("named", {"order": 1})])
    whole = {"then": ["the answer should be whole"]}
    project.cases(
        {"expect": whole},
        {"expect": whole, "agent": "agent:Agent"},
        {"expect": {"equals": "found"}, "agent": "model.yaml"},
    )
    for outcome in (project.record(), project.replay()):
        assert outcome.code == 0, outcome.text
