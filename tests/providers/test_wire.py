"""Real providers' traffic, served on loopback to the real clients."""

import base64
import json
import re
from urllib.parse import urlsplit

import pytest

from aes import providers
from aes.providers.calls import price
from tests.project import public_data
from tests.provider import Raw
from tests.providers.traffic import decode, exchange

SCENARIOS = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))["exchanges"]
    for path in sorted(public_data("data/wire").glob("*.json"))
}
RATE_LIMITED = [name for name, exchanges in SCENARIOS.items() if exchanges[-1]["status"] == 429]

AGENT = """
import json
import re, os, pathlib
import anthropic, httpx, openai

URL = os.environ["ANTHROPIC_BASE_URL"]
REQUESTS = json.loads(pathlib.Path("requests.json").read_text())
gpt, claude, plain = openai.OpenAI(max_retries=0), anthropic.Anthropic(max_retries=0), httpx.Client()

def ask(name, number, path, body):
    headers = {"x-exchange": f"{name} {number}"}
    if name.startswith("gemini"):
        return plain.post(URL + path, json=body, headers=headers).text
    create, needed = {
        "openai-chat": (gpt.chat.completions.create, ("model", "messages")),
        "openai-responses": (gpt.responses.create, ("model",)),
        "openai-embeddings": (gpt.embeddings.create, ("model", "input")),
        "anthropic-messages": (claude.beta.messages.create, ("model", "messages", "max_tokens")),
    }[name.split("--")[0]]
    named = {key: body[key] for key in (*needed, "stream") if key in body}
    seen = []
    try:
        answer = create(**named, extra_body=body, extra_headers=headers, timeout=60)
        for part in answer if body.get("stream") else [answer]:
            seen.append(part.to_json(indent=None, warnings=False))
    except (openai.APIError, anthropic.APIError) as error:
        seen.append(f"{type(error).__name__}: {error}")
    return "\\n".join(seen)

def run(name):
    return [ask(name, number, *request) for number, request in enumerate(REQUESTS[name])]
"""


def serve(seen):
    name, number = seen.headers["x-exchange"].split()
    recorded = SCENARIOS[name][int(number)]
    headers = {"content-type": recorded["content_type"], "retry-after-ms": "1"}
    if "body_gzip_b64" in recorded:
        headers["content-encoding"] = "gzip"
        return Raw(base64.b64decode(recorded["body_gzip_b64"]), recorded["status"], headers)
    return Raw(recorded["body"], recorded["status"], headers)


def tokens(name, exchange):
    """The provider's own counts, brought to aes's meaning of input and output."""
    expected = exchange["expected"]
    given, output = expected["input_tokens"], expected["output_tokens"]
    if given is None:
        return None, None
    if name.startswith("anthropic"):
        given += expected.get("cache_read_tokens", 0) + expected.get("cache_write_tokens", 0)
    if name == "openai-chat--compat-tool-call-without-id":  # Its reasoning shows only in the total.
        return given, json.loads(exchange["body"])["usage"]["total_tokens"] - given
    return given, (output or 0) + (expected.get("thinking_tokens") or 0)


def named(calls):
    return [{"name": call["name"], "arguments": call["arguments"]} for call in calls if not call.get("by_provider")]


def test_every_exchange_records_and_replays_the_same_in_the_client(project):
    paths = {name: [(urlsplit(e["url"]).path, e["request"]) for e in each] for name, each in SCENARIOS.items()}
    project.write("requests.json", json.dumps(paths))
    project.agent(AGENT)
    project.cases(*({"id": name, "input": name, "expect": {"regex": "."}} for name in SCENARIOS))
    project.provider.script = serve
    unanswered = [name for name, status in project.live().statuses.items() if status != "passed"]
    assert unanswered == [name for name, each in SCENARIOS.items() if each[-1]["expected"].get("error")]
    project.settings('expected_errors = ["400 *", "404 *", "200 */chat/completions"]')
    recorded, replayed = project.record(), project.replay()
    assert recorded.statuses == {name: "error" if name in RATE_LIMITED else "passed" for name in SCENARIOS}
    assert replayed.statuses == {name: "stale" if name in RATE_LIMITED else "passed" for name in SCENARIOS}
    for live, again in zip(recorded.json["cases"], replayed.json["cases"], strict=True):
        name, trial = live["id"], again["trials"][0]
        if name in RATE_LIMITED:
            assert "429" in live["reason"]
            continue
        expected = [each["expected"] for each in SCENARIOS[name]]
        assert trial["output"] == live["trials"][0]["output"], name
        assert named(trial["tool_calls"]) == [call for each in expected for call in each["tool_calls"]], name
        if error := expected[-1].get("error"):
            assert f"{error}: " in str(trial["output"]), name
        else:
            totals = tuple(map(sum, zip(*(tokens(name, each) for each in SCENARIOS[name]), strict=True)))
            assert (trial["usage"]["input_tokens"], trial["usage"]["output_tokens"]) == totals, name
        asked_before_the_end = sum(len(each["tool_calls"]) for each in expected[:-1])
        assert all(call["result"] is not None for call in trial["tool_calls"][:asked_before_the_end]), name


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_decodes_as_the_sdk_does(name):
    for each in SCENARIOS[name]:
        expected = each["expected"]
        call = decode(each["url"], each["request"], each["body"], each["content_type"], each["status"])
        assert call.text == expected["text"]
        asked = [{"name": c.name, "arguments": c.arguments} for c in call.tool_calls if not c.by_provider]
        assert asked == expected["tool_calls"]
        assert not call.unread
        assert (call.usage.input_tokens, call.usage.output_tokens) == tokens(name, each)
        assert call.usage.cache_read_tokens == (expected.get("cache_read_tokens") or 0)
        assert call.refusal == expected.get("refusal", "")
        assert (bool(call.error), call.transient) == ("error" in expected, False)
        if not call.error:
            assert call.stop_reason == (expected.get("stop_reason") or "")
            assert providers.read_prompt(exchange(each["url"], each["request"], "").request).model
        if (("thinking" in name and "redacted" not in name) or "compat-reasoning" in name) and call.tool_calls:
            assert call.reasoning
        if "compat" not in name and not call.error:
            assert price(call.model, call.usage, each["url"]) > 0


@pytest.mark.parametrize("name", [name for name in SCENARIOS if "stream" in name])
def test_a_stream_decodes_the_same_whatever_its_line_ends_and_label(name):
    for each in SCENARIOS[name]:
        url, request, body = each["url"], each["request"], each["body"].replace("\r\n", "\n")
        whole = decode(url, request, body, each["content_type"])
        assert decode(url, request, body.replace("\n", "\r\n"), each["content_type"]) == whole
        assert decode(url, request, "\ufeff" + body.rstrip(), "text/plain") == whole


@pytest.mark.parametrize("name", [n for n in SCENARIOS if "stream" in n and SCENARIOS[n][0]["expected"]["tool_calls"]])
def test_a_stream_that_stops_anywhere_keeps_the_calls_begun(name):
    each = SCENARIOS[name][0]
    tool = each["expected"]["tool_calls"][0]["name"]
    events = each["body"].replace("\r\n", "\n").split("\n\n")
    # The first events of a Responses stream repeat the tools on offer.
    first = next(
        n for n, event in enumerate(events) if re.search(f'"name": ?"{tool}"', event) and '"tools"' not in event
    )
    for last in range(first, len(events)):
        cut = "\n\n".join([*events[: last + 1], 'data: {"ty'])
        calls = decode(each["url"], each["request"], cut, each["content_type"]).tool_calls
        assert next(call.name for call in calls if not call.by_provider) == tool
