"""DSPy's own socket transport, and its cache."""

import socket
import subprocess

import pytest

from tests.frameworks.test_recipes import QUIET
from tests.project import REPOSITORY

pytestmark = pytest.mark.frameworks

AGENT = """
import asyncio, os
import dspy

lm = dspy.LM("openai/gpt-4o-mini", model_type="chat", api_base=os.environ["OPENAI_BASE_URL"])
dspy.configure(lm=lm, adapter=dspy.JSONAdapter())
predict = dspy.Predict("question -> answer")

def blocking(message):
    return predict(question=message).answer

async def awaiting(message):
    return (await predict.acall(question=message)).answer

async def streaming(message):
    return [piece async for piece in dspy.streamify(predict)(question=message)][-1].answer
"""
WAYS = ("blocking", "awaiting", "streaming")


def test_every_way_to_call_is_recorded_though_the_disk_cache_has_the_answer(project, provider, tmp_path_factory):
    python = REPOSITORY / ".venvs" / "with_dspy" / "bin" / "python"
    if not python.exists() or any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()):
        pytest.skip("needs its own environment, and a network of loopback alone: run `make test-frameworks`")
    env = QUIET | {"HOME": str(tmp_path_factory.mktemp("home"))}
    project.agent(AGENT)
    provider.say('{"answer": "Paris"}')
    warming = [python, "-c", "import agent; agent.blocking('Where?')"]
    for _ in range(2):
        subprocess.run(warming, cwd=project.path, env=project.environment(env=env), check=True)
    assert len(provider.seen) == 1

    project.cases(*({"agent": f"agent:{way}", "input": "Where?", "expect": {"equals": "Paris"}} for way in WAYS))
    for command in (project.record, project.replay):
        cases = command("--timeout", "200", python=python, env=env).json["cases"]
        assert [case["status"] for case in cases] == ["passed"] * 3, [case["reason"] for case in cases]
        assert [case["trials"][0]["usage"]["input_tokens"] for case in cases] == [10] * 3
    assert sorted(bool(seen.body.get("stream")) for seen in provider.seen[1:]) == [False, False, True]
