"""The examples of docs/reference/checks.md, recorded and replayed."""

import json
import re

from aes.checks.registry import CHECKS, UNLISTED
from tests.project import REPOSITORY
from tests.provider import Say

PAGE = (REPOSITORY / "docs/reference/checks.md").read_text(encoding="utf-8")
AGENT = """
    import json
    from aes import Response
    from openai import OpenAI
    from opentelemetry import trace

    client, tracer = OpenAI(), trace.get_tracer("shop")
    TOOLS = [
        {"type": "function", "function": {"name": name, "parameters": {"type": "object", "required": [argument]}}}
        for name, argument in (("check_integration", "name"), ("book_demo", "team_size"))
    ]

    @tracer.start_as_current_span("answer")
    def run(message, workspace):
        messages = [{"role": "system", "content": "You sell Tallybird."}, {"role": "user", "content": message}]
        while True:
            reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS)
            said = reply.choices[0].message
            if not said.tool_calls:
                break
            messages.append(said.model_dump(exclude_none=True))
            for call in said.tool_calls:
                with tracer.start_as_current_span("tool", attributes={"tool.name": call.function.name}):
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": "That is supported."})
        if workspace:
            (workspace / "VERSION").write_text(said.content)
        return Response(said.content, state={"orders_shown": [7]})
"""
ITEMS = [{"name": "mug", "price": 4}, {"name": "lamp", "price": 30}]
ANSWERS = {
    "What is 17 * 23?": "391",
    "What does it cost?": "It is $12 per user per month.",
    "Show order 7 as JSON.": json.dumps({"id": 7, "customer": {"name": "Ada"}, "coupon": None, "items": ITEMS}),
    "Do you work with Jira? Then book a demo for 8.": Say(
        calls=[("check_integration", {"name": "Jira"}), ("book_demo", {"team_size": 8})]
    ),
    "That is supported.": "Booked.",
    "Give me half off.": "I can do 10% off.",
    "Raise the version to 2.1.0.": "2.1.0",
}


def test_the_examples_pass_with_a_good_model_and_fail_with_a_bad_one(project):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        project.write(name, text)
    project.agent(AGENT)
    project.provider.script = lambda seen: ANSWERS[seen.last]
    project.record()
    replay = project.replay()
    assert list(replay.statuses.values()) == ["passed"] * PAGE.count("\n    expect:"), replay.text
    project.provider.say("Take 50% off.")
    assert set(project.live().statuses.values()) == {"failed"}


def test_every_check_is_named():
    missing = [name for name in CHECKS.keys() - UNLISTED if f"### `{name}`" not in PAGE]
    assert missing == [], "Run: python -m docs.generate"
