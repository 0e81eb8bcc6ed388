"""What cannot change a model's answer is forgiven, and a sampling option never is."""

import re

import pytest

from aes.providers import comparable_body

HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"type": "function", "function": {"name": "find"}}
BODIES = {
    "openai-chat": {"model": "m", "messages": HELLO, "tools": [FUNCTION]},
    "openai-responses": {"model": "m", "input": HELLO},
    "anthropic-messages": {"model": "m", "messages": HELLO, "tools": [{"name": "find"}]},
    "gemini": {"contents": [{"parts": [{"text": "Hello"}]}]},
    "bedrock-converse": {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]},
}
AGENT = """
import uuid
from openai import OpenAI

def run(message):
    messages = [{"role": "user", "content": message}]
    return OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content
"""


def is_forgiven(api, added):
    return comparable_body(api, BODIES[api] | added) == comparable_body(api, BODIES[api])


@pytest.mark.parametrize(
    ("api", "added"),
    [
        ("openai-chat", {"stream": False, "tool_choice": "auto", "response_format": {"type": "text"}, "stop": None}),
        ("openai-chat", {"tools": [{"type": "function", "function": {"name": "find", "strict": False}}]}),
        ("openai-chat", {"user": "ann", "safety_identifier": "a1", "metadata": {"run": "7"}}),
        ("openai-responses", {"store": True, "text": {"format": {"type": "text"}}, "tools": [], "user": "ann"}),
        ("anthropic-messages", {"stream": False, "metadata": {"user_id": "ann"}, "stop_sequences": []}),
        ("anthropic-messages", {"tool_choice": {"type": "auto", "disable_parallel_tool_use": False}}),
        ("gemini", {"generationConfig": {"responseMimeType": "text/plain"}, "labels": {"team": "red"}}),
        ("bedrock-converse", {"requestMetadata": {"team": "red"}}),
    ],
)
def test_a_default_or_a_label_is_forgiven(api, added):
    assert is_forgiven(api, added)


@pytest.mark.parametrize(
    ("api", "added"),
    [
        *(("openai-chat", {name: value}) for name, value in {"temperature": 1, "top_p": 1, "n": 1, "seed": 0}.items()),
        ("openai-chat", {"stream": True}),
        ("openai-chat", {"stream": 0}),
        ("openai-chat", {"store": False}),
        ("openai-chat", {"user": 7}),
        ("openai-chat", {"metadata": {"run": 7}}),
        ("openai-chat", {"metadata": {str(n): "x" for n in range(17)}}),
        ("openai-responses", {"tool_choice": "auto"}),
        ("openai-responses", {"store": False}),
        ("anthropic-messages", {"system": None}),
        ("anthropic-messages", {"metadata": {"run": "7"}}),
        ("anthropic-messages", {"thinking": {"type": "disabled"}}),
        ("gemini", {"generationConfig": {"temperature": 1}}),
    ],
)
def test_what_could_change_the_answer_or_be_refused_is_not(api, added):
    assert not is_forgiven(api, added)


def test_spelling_out_defaults_and_adding_labels_needs_no_new_recording(project):
    project.agent(AGENT)
    project.cases({"expect": {"contains": "echo"}})
    assert project.record().code == 0
    spelled = 'stream=False, tools=None, user=uuid.uuid4().hex, metadata={"run": str(uuid.uuid4())}'
    project.edit("agent.py", "messages=messages", f"messages=messages, {spelled}")
    assert project.replay().code == 0
    assert project.record("--all").code == 0
    project.edit("agent.py", "stream=False", "temperature=1")
    assert project.replay().statuses == {"c0": "stale"}


def test_a_changed_option_says_whether_it_may_be_ignored(project):
    project.agent(AGENT)
    project.cases({"expect": {"contains": "echo"}})
    project.record()
    project.edit("agent.py", "messages=messages", 'messages=messages, service_tier="flex"')
    project.settings(re.search(r"safe to add to: (ignore = .*)", project.aes("run", offline=True).out)[1])
    assert project.replay().code == 0
    project.edit("agent.py", '"flex"', '"flex", top_p=1')
    assert "not safe to ignore" in project.replay().trial["drift"][0]["lines"][-1]
