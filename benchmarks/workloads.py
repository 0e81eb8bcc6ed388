"""The same work, written for aes and for each peer."""

from benchmarks.measure import write


def suite(cases):
    lines = (
        f"  - id: case-{n}\n    input: question {n}\n    expect:\n      contains: question {n}\n" for n in range(cases)
    )
    return {"aes.toml": 'agent = "agent:run"\n', "cases/suite.yaml": "cases:\n" + "".join(lines)}


def with_agent(folder, cases, source):
    return write(folder, suite(cases) | {"agent.py": source})


def echo(folder, cases):
    with_agent(folder, cases, "def run(message):\n    return f'echo: {message}'\n")
    return write(folder, {"test_echo.py": ECHO_PYTEST.format(cases=cases), "evals.py": ECHO_EVALS.format(cases=cases)})


ECHO_PYTEST = """
import pytest
from agent import run

@pytest.mark.parametrize("message", [f"question {{n}}" for n in range({cases})])
def test_echo(message):
    assert message in run(message)
"""
ECHO_EVALS = """
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Contains
from agent import run

cases = [Case(name=str(n), inputs=f"question {{n}}", evaluators=[Contains(f"question {{n}}")]) for n in range({cases})]
report = Dataset(name="echo", cases=cases).evaluate_sync(run, progress=False, max_concurrency=8)
assert report.averages().assertions == 1
"""

LOOP = """
import json

SYSTEM = "You answer questions about orders. Use the tools, and be brief. " * 8
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOLS = [{"type": "function", "function": {"name": name, "description": f"{name} an order", "parameters": PARAMETERS}}
         for name in ("find", "track")]

def converse(client, message):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": message}]
    for _ in range(2):
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS).choices[0].message
        call = reply.tool_calls[0]
        messages.append({"role": "assistant", "tool_calls": [call.model_dump()]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.loads(call.function.arguments)["query"]})
    stream = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)
"""
THREE_CALLS = """
from openai import OpenAI
from loop import converse

client = OpenAI()

def run(message):
    return converse(client, message)
"""
FLOOR = """
import json, sys
import httpx2
from openai import OpenAI
from loop import converse

replies = iter(json.load(open("replies.json")))

def answer(request):
    kind, chunks = next(replies)
    return httpx2.Response(200, headers={"content-type": kind}, content=(chunk.encode() for chunk in chunks))

client = OpenAI(http_client=httpx2.Client(transport=httpx2.MockTransport(answer)))
for n in range(int(sys.argv[1])):
    assert f"question {n}" in converse(client, f"question {n}")
"""
CASSETTES = """
import os
import pytest
import {library}
from agent import run

@pytest.mark.parametrize("n", range({cases}))
def test_case(n):
    with {library}.use_cassette(f"{library}_cassettes/{{n}}.yaml", record_mode=os.environ.get("RECORD_MODE", "none")):
        assert f"question {{n}}" in run(f"question {{n}}")
"""
ASYNC_FLOOR = """
import asyncio, json, sys
import httpx2
from openai import AsyncOpenAI
from loop import converse

replies = iter(json.load(open("replies.json")))

async def stream(chunks):
    for chunk in chunks:
        yield chunk.encode()

def answer(request):
    kind, chunks = next(replies)
    return httpx2.Response(200, headers={"content-type": kind}, content=stream(chunks))

async def main():
    client = AsyncOpenAI(http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(answer)))
    for n in range(int(sys.argv[1])):
        assert f"question {n}" in await converse(client, f"question {n}")

asyncio.run(main())
"""


def as_async(folder):
    """Make the agent of `three_calls` and its floor `async`. Their requests stay the same."""
    loop = LOOP.replace("def converse", "async def converse").replace("stream = client", "stream = await client")
    loop = loop.replace("reply = client", "reply = (await client").replace("TOOLS).choices", "TOOLS)).choices")
    loop = loop.replace("join(chunk", "join([chunk").replace("for chunk in stream)", "async for chunk in stream])")
    agent = THREE_CALLS.replace("OpenAI", "AsyncOpenAI").replace("def run", "async def run")
    write(folder, {"loop.py": loop, "agent.py": agent.replace("return ", "return await "), "floor.py": ASYNC_FLOOR})


def three_calls(folder, cases):
    with_agent(folder, cases, THREE_CALLS)
    peers = {f"test_{name}.py": CASSETTES.format(library=name, cases=cases) for name in ("cassetter", "vcr")}
    return write(folder, peers | {"loop.py": LOOP, "floor.py": FLOOR})
