"""The pages on retrieval and on other providers' judges, with their files, against a scripted provider."""

import json
import re

import pytest

from tests.manual.test_pages import files_of
from tests.project import REPOSITORY
from tests.provider import Say

RETRIEVER = """
    from pathlib import Path

    from openai import OpenAI

    def search(query):
        return Path("documents.txt").read_text()

    def run(message):
        messages = [{"role": "system", "content": search(message)}, {"role": "user", "content": message}]
        return OpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
"""
TOOL_USER = """
    from pathlib import Path

    from openai import OpenAI

    TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]

    def search():
        return Path("documents.txt").read_text()

    def run(message):
        messages = [{"role": "user", "content": message}]
        while True:
            said = OpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS).choices[0].message
            if not said.tool_calls:
                return said.content
            messages += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": search()}]
"""
BOTO3_JUDGE = """
    import aes
    import boto3
    from aes.judge import Verdict

    @aes.register_judge
    class Polite:
        name = "polite"

        def evaluate(self, response, expect):
            messages = [{"role": "user", "content": [{"text": f"Is this polite? {response}"}]}]
            reply = boto3.client("bedrock-runtime").converse(modelId="amazon.nova-lite-v1:0", messages=messages)
            return Verdict(reply["output"]["message"]["content"][0]["text"] == "yes")
"""


def write_page(project, name):
    """Write a page's files, with the scripted provider in place of each host."""
    for file, text in files_of(REPOSITORY / f"docs/how-to/{name}.md"):
        project.write(file, re.sub(r"https://[^/]+", project.provider.url, text))


def verdict(is_yes):
    return json.dumps({"reason": "Scripted.", "answer": "yes" if is_yes else "no"})


def answering(answer):
    """Return a script whose judge says yes if it is shown the answer among the search results."""

    def script(seen):
        if seen.body["model"] == "MODEL":
            return verdict(any(answer in found for found in re.findall(r"<tool_result>\n(.*)", seen.last)))
        return Say(calls=[("search", {})]) if "tools" in seen.body and len(seen.body["messages"]) == 1 else answer

    return script


def failed_checks(outcome):
    return [each["judge"] for each in outcome.trial["verdicts"] if each["status"] != "passed"]


@pytest.fixture
def retriever(project):
    write_page(project, "check-a-retrieval-agent")
    project.agent(RETRIEVER)
    project.write("documents.txt", "You have 30 days. Keep the receipt.")
    project.provider.script = answering("You have 30 days.")
    return project


def test_a_supported_answer_replays_without_the_index(retriever):
    assert retriever.record().code == 0
    (retriever.path / "documents.txt").unlink()
    assert retriever.replay().code == 0


def test_an_invented_answer_fails_the_question(retriever):
    retriever.provider.script = answering("You have a year.")
    assert failed_checks(retriever.record()) == ["questions"]


def test_a_missed_passage_fails_the_tools_check(retriever):
    retriever.write("documents.txt", "Keep the receipt.")
    retriever.provider.script = answering("Keep the receipt.")
    assert failed_checks(retriever.record()) == ["tools"]


def test_a_search_that_the_model_calls_needs_no_mark(retriever):
    retriever.agent(TOOL_USER)
    retriever.edit("aes.toml", 'recorded_tools = ["agent:search"]', "")
    assert retriever.record().code == 0
    retriever.write("documents.txt", "You have 14 days.")
    assert retriever.replay().statuses == {"deadline": "stale"}


@pytest.mark.parametrize(
    ("flags", "path", "variable"),
    [
        ([], "/v1beta/openai/chat/completions", "GEMINI_API_KEY"),
        (["--judge-model", "bedrock"], "/openai/v1/chat/completions", "AWS_BEARER_TOKEN_BEDROCK"),
    ],
)
def test_another_providers_judge_gets_its_own_key_and_replays_without_it(project, flags, path, variable):
    write_page(project, "judge-with-gemini-or-bedrock")
    project.agent()
    project.cases({"expect": {"questions": ["Is the answer polite?"]}})
    project.provider.say("Hello.", verdict(True))
    assert project.record(*flags, env={variable: "scripted-judge-0123456789"}).code == 0
    asked = project.provider.seen[-1]
    assert (asked.path, asked.headers["authorization"]) == (path, "Bearer scripted-judge-0123456789")
    assert project.replay(*flags).code == 0


def test_a_judge_that_calls_boto3_is_recorded(project):
    project.agent()
    project.write("judges.py", BOTO3_JUDGE)
    project.settings('plugins = ["judges"]')
    project.cases({"expect": {"judge": "polite"}})
    project.provider.say("Hello.", "yes")
    cloud = project.provider.cloud_environment
    assert project.record(env=cloud).code == 0
    assert project.provider.seen[-1].path.endswith("/converse")
    keyless = {name: value for name, value in cloud.items() if "KEY" not in name}
    assert project.replay(env=keyless).code == 0
