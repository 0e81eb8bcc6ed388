"""The real clients of Bedrock, Ollama, Gemini and Azure, recorded on loopback and replayed with no set-up."""

import importlib
import json

import msgspec
import pytest

from aes.core.transcript import Turn
from tests.provider import Raw, Say

AGENT = """
import json, os, pathlib
import boto3, ollama, openai
from google import genai

bedrock = boto3.client("bedrock-runtime")
gemini = genai.Client()
QUESTION = "Refund order 7."
MESSAGES = [{"role": "user", "content": QUESTION}]
CONVERSE = {"modelId": "eu.amazon.nova-pro-v1:0", "messages": [{"role": "user", "content": [{"text": QUESTION}]}]}
CLAUDE = {"modelId": "anthropic.claude", "body": json.dumps({"anthropic_version": "v", "messages": MESSAGES})}

def converse():
    return bedrock.converse(**CONVERSE)["output"]["message"]["content"][0]["text"]

def converse_stream():
    events = bedrock.converse_stream(**CONVERSE)["stream"]
    return "".join(event.get("contentBlockDelta", {}).get("delta", {}).get("text", "") for event in events)

def invoke():
    return json.load(bedrock.invoke_model(**CLAUDE)["body"])["content"][0]["text"]

def invoke_stream():
    events = bedrock.invoke_model_with_response_stream(**CLAUDE)["body"]
    return "".join(json.loads(event["chunk"]["bytes"]).get("delta", {}).get("text", "") for event in events)

def ollama_chat():
    ollama.embed("small", "order 7")
    return ollama.chat("m", MESSAGES).message.content

def ollama_stream():
    return "".join(part.message.content for part in ollama.chat("m", MESSAGES, stream=True))

def interaction():
    return gemini.interactions.create(model="m", input=QUESTION).steps[0].content[0].text

def interaction_stream():
    events = gemini.interactions.create(model="m", input=QUESTION, stream=True)
    return "".join(getattr(event.delta, "text", "") for event in events if event.event_type == "step.delta")

def vertex():
    client = genai.Client(vertexai=True, location="global", project="shop")
    return client.models.generate_content(model="m", contents=QUESTION).candidates[0].content.parts[0].text

def azure():
    return openai.AzureOpenAI().chat.completions.create(model="d", messages=MESSAGES).choices[0].message.content

def run(way):
    text = globals()[way]()
    return text + " It exists." if pathlib.Path(text.split()[-1]).exists() else text
"""
WAYS = [
    *("converse", "converse_stream", "invoke", "invoke_stream", "ollama_chat", "ollama_stream"),
    *("interaction", "interaction_stream", "vertex", "azure"),
]


@pytest.fixture
def clouds(project):
    """The variables for recording, and those for a machine with nothing set up. Neither leads off loopback."""
    for sdk in ("boto3", "ollama", "google.genai"):
        importlib.import_module(sdk)
    url = project.provider.url
    user = dict.fromkeys(("client_id", "client_secret", "refresh_token", "token"), "scripted-google-0123456789")
    sign_in = project.write(
        "user.toml", json.dumps(user | {"type": "authorized_user", "expiry": "2100-01-01T00:00:00Z"})
    )
    set_up = project.provider.cloud_environment | {
        "GOOGLE_APPLICATION_CREDENTIALS": str(sign_in),
        "AZURE_OPENAI_ENDPOINT": url,
        "AZURE_OPENAI_API_KEY": "scripted-azure-0123456789",
        "OPENAI_API_VERSION": "2025-04-01-preview",
    }
    backstops = {
        "HOME": str(project.path / "home"),
        "HTTPS_PROXY": url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": url,
        "GCE_METADATA_HOST": url.removeprefix("http://"),
        "GCE_METADATA_IP": url.removeprefix("http://"),
    }
    bare = {name: value if name.endswith("_URL") else None for name, value in set_up.items()}
    # The module's own client read its host when the test imported it.
    project.agent(AGENT.replace("gemini = ", "ollama = ollama.Client()\ngemini = ", 1))
    answer = Say(f"Call 555-0142 about {project.path}/aes.toml", [("refund", {"order": 7})])
    project.provider.script = lambda seen: Raw({"embeddings": [[0.5]]}) if "embed" in seen.path else answer
    return set_up | backstops, bare | backstops


def test_each_client_replays_with_no_set_up_and_its_tool_calls_are_seen(project, clouds):
    set_up, bare = clouds
    project.settings(r"redact = ['555-\d{4}']")
    wanted = {"contains": "It exists.", "tools": {"required": [{"name": "refund", "arguments": {"order": 7}}]}}
    project.cases(*({"id": way, "input": way, "expect": wanted} for way in WAYS))
    assert project.record(env=set_up).statuses == dict.fromkeys(WAYS, "passed")
    assert "0123456789" not in project.on_disk()
    replayed = project.replay(env=bare)
    assert replayed.statuses == dict.fromkeys(WAYS, "passed")
    assert ["<aes:redacted:" in case["trials"][0]["output"] for case in replayed.json["cases"]] == [True] * len(WAYS)


def test_an_edited_prompt_is_stale_in_the_users_words(project, clouds):
    set_up, bare = clouds
    project.cases(*({"id": way, "input": way, "expect": {"contains": "Call"}} for way in WAYS))
    assert project.record(env=set_up).code == 0
    project.edit("agent.py", "Refund order 7.", "Refund order 8.")
    reasons = {case["id"]: (case["status"], case["reason"]) for case in project.replay(env=bare).json["cases"]}
    assert reasons == dict.fromkeys(WAYS, ("stale", "the user's message changed"))


def test_a_take_from_before_the_decoders_replays_with_its_calls_seen_but_in_no_digest(project, clouds):
    set_up, _ = clouds
    ways = ["converse", "converse_stream", "invoke_stream", "ollama_stream", "interaction"]
    project.cases(*({"id": way, "input": way, "expect": {"tools": {"required": "refund"}}} for way in ways))
    assert project.record(env=set_up).code == 0
    for way in ways:
        recording = json.loads(project.read(f"recordings/suite/{way}.json"))
        (take,) = recording["takes"]
        del recording["environment"], recording["seal"]
        take["exchanges"][0]["request"]["api"] = "other" if way == "interaction" else ""
        project.write(f"recordings/suite/{way}.json", json.dumps(recording))
    replayed = project.replay(env=set_up)
    assert replayed.statuses == dict.fromkeys(ways, "passed")
    turns = [case["trials"][0]["transcript"]["turns"][0] for case in replayed.json["cases"]]
    assert [msgspec.convert(turn, Turn).digested_calls for turn in turns] == [[]] * len(ways)
