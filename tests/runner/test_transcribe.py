import json

import pytest

from tests.provider import Say

LOOP = """
from openai import OpenAI

client = OpenAI()
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks. " * 300}}]

def ask(messages, **more):
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages, **more)

def run(message):
    messages = [{"role": "user", "content": "begin"}]
    for step in range(12):
        messages.append({"role": "user", "content": f"part {step} " + "word " * 100})
        sent = messages[-4:] if message == "window" else messages
        if message == "stamped":
            sent = [{"role": "user", "content": f"It is {step} o'clock."}, *messages]
        ask([{"role": "system", "content": "Rules. " * 300}, *sent], tools=TOOLS)
        if message == "helped":
            ask([{"role": "user", "content": f"side task {step}"}])
    return "done"
"""

ONE_CALL = """
from openai import OpenAI

def run(message):
    return OpenAI().chat.completions.create(model="gpt-4o-mini", **{}).choices[0].message.content
"""


def messages_sent(transcript):
    """Each call's messages in full, by following what the transcript refers to."""
    sent = []
    for call in (call for turn in transcript["turns"] for call in turn["model_calls"]):
        request = call["request"]
        whole = []
        for message in request["messages"]:
            whole += sent[request["continues"] - 1][slice(*message)] if isinstance(message, list) else [message]
        sent.append(whole)
    return sent


def test_every_request_can_be_rebuilt_and_no_text_is_kept_twice(project):
    project.agent(LOOP)
    project.provider.say("ok")
    project.cases(
        *({"input": shape, "expect": {"contains": "done"}} for shape in ("plain", "window", "stamped", "helped"))
    )
    transcripts = [case["trials"][0]["transcript"] for case in project.live("--concurrency", "1").json["cases"]]
    received = [[m for m in seen.body["messages"] if m["role"] != "system"] for seen in project.provider.seen]
    assert [messages for transcript in transcripts for messages in messages_sent(transcript)] == received
    for text in map(json.dumps, transcripts):
        assert [text.count(start) for start in ('"part 3 ', '"Rules. ', '"Looks. ')] == [1, 1, 1]


def test_an_image_is_a_note(project):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 8000}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look"}, image]},
        {"role": "tool", "tool_call_id": "a", "content": [image]},
    ]
    project.agent(ONE_CALL.format({"messages": messages}))
    project.provider.say("ok")
    project.cases({"expect": {"contains": "ok"}})
    outcome = project.live()
    user, tool = messages_sent(outcome.trial["transcript"])[0]
    assert user == {"role": "user", "content": "Look", "attachments": ["image"]}
    assert tool["content"][0]["image_url"]["url"] == "[image/png, 24 KB]"
    assert "QUJD" not in outcome.out


@pytest.mark.parametrize("command", ["live", "record"])
def test_a_request_is_redacted(project, command):
    server = {"type": "url", "url": "https://tools.example", "authorization_token": "tok-9f8e7d6c5b4a3210"}
    request = {
        "messages": [{"role": "user", "content": "card 4111-1111, key sk-scripted-0123456789abcdef"}],
        "tools": [{"type": "function", "function": {"name": "pay", "description": "As for\n4111-2222"}}],
        "extra_body": {"mcp_servers": [server], "user": "4111-3333"},
    }
    project.agent(ONE_CALL.format(request).replace("\\n", "\\\\n"))
    project.settings(r"redact = ['4111-\d+']")
    project.provider.say(Say("ok"))
    project.cases({"expect": {"contains": "ok"}})
    outcomes = [getattr(project, command)("-o", "r.html")]
    if command == "record":
        outcomes.append(project.replay("-o", "replayed.html"))
    for outcome in outcomes:
        assert "card <aes:redacted:" in outcome.out
        assert not [
            secret for secret in ("4111-", "sk-scripted", "tok-9f8e") if secret in outcome.out + project.on_disk()
        ]
