"""What a replay keeps in memory, as the agent finds it when it looks."""

import json

import pytest

AGENT = """
import gc, json, os, {library}
from aes.recording.take import Take

gc.set_threshold(10**9)
gc.set_threshold = lambda *thresholds: None  # Nothing is freed because the collector happens to run.

def run(message):
    for _ in range({calls}):
        body = {{"model": "gpt-4o-mini", "messages": [{{"role": "user", "content": message * {times}}}]}}
        {library}.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)
    takes = sum(type(each) is Take and bool(each.exchanges) for each in gc.get_objects())
    responses = sum(type(each) is {library}.Response for each in gc.get_objects())
    return json.dumps({{"takes": takes, "responses": responses}})
"""


def found_by_the_agent(project, cases, **agent):
    project.agent(AGENT.format(**agent))
    project.cases(*({"input": "x", "expect": {"contains": "takes"}} for _ in range(cases)))
    project.record("--no-verify")
    report = project.replay("--concurrency", 1).json
    return [json.loads(case["trials"][0]["output"]) for case in report["cases"]]


@pytest.mark.parametrize("library", ["httpx", "httpx2", "requests"])
def test_a_replay_holds_only_the_recording_that_it_is_running(project, library):
    found = found_by_the_agent(project, 3, library=library, calls=1, times=1)
    assert [each["takes"] for each in found] == [1, 1, 1]


def test_large_requests_do_not_gather(project, provider):
    provider.say("Noted.")
    (found,) = found_by_the_agent(project, 1, library="httpx", calls=10, times=1_000_000)
    assert found["responses"] < 10
