import json
import signal
import sys
import threading

import pytest

from tests.project import CHAT_AGENT
from tests.provider import Raw

GOOD = {"expect": {"contains": "good"}}
MINI = ("--model", "mini")
PLAIN_AGENT = """
import json, os, urllib.request
import aes

def ask(message, path="/chat/completions", **body):
    body = body or {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": message}]}
    url = os.environ["OPENAI_BASE_URL"] + path
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    return json.load(urllib.request.urlopen(request))

def run(message):
    return ask(message)["choices"][0]["message"]["content"]
"""
"""It imports no SDK, which each contender's process would have to load."""


def compare(project, *args, **options):
    return project.aes("compare", "--format", "json", *args, **options)


def verdicts(outcome):
    return {each["variant"]: each["verdict"] for each in outcome.json["comparisons"]}


def mini_says(project, answer):
    project.provider.script = lambda seen: answer if b"mini" in seen.content.replace(b"4o-mini", b"") else "good"


@pytest.fixture
def plain(project):
    project.agent(PLAIN_AGENT)
    project.cases(*[GOOD] * 14)
    project.provider.say("good")
    return project


def test_a_worse_model_is_reported_in_every_format_and_nothing_is_stored(project):
    project.agent(CHAT_AGENT)
    project.cases(*[GOOD] * 14, GOOD | {"skip": "not today"}, {"expect": {"human": "Is it kind?"}})
    project.provider.script = lambda seen: "<b>bad</b>" if seen.body["model"] == "gpt-4.1-nano" else "good"
    outcome = project.aes("compare", "--model", "gpt-4.1-nano", "-o", "r.json", "-o", "r.md", "-o", "r.html")
    assert outcome.code == 1
    assert outcome.out.endswith("gpt-4.1-nano is worse than current.\n")
    assert "suite/c14: not today" in outcome.out
    report = json.loads(project.read("r.json"))
    current, nano = report["variants"]
    assert (current["name"], current["pass_rate"], nano["pass_rate"]) == ("current", 1, 0)
    assert 0 < nano["cost"] < current["cost"]
    (comparison,) = report["comparisons"]
    assert (comparison["against"], comparison["difference"], report["rounds"]) == ("current", -1, 1)
    assert comparison["interval"][1] < 0
    assert [case["id"] for case in report["left_out"]] == ["c15", "c14"]
    assert "| suite/c0 | 1/1 |" in project.read("r.md")
    assert "suite/c0" in project.read("r.html")
    assert "<b>bad" not in project.read("r.html")
    assert not (project.path / "recordings").exists()
    assert not list(project.path.glob(".aes/*.sqlite"))


CLIENTS = """
import gzip, http.client, json, os, urllib.parse, urllib.request
import aiohttp, anthropic, httpx, openai, requests
from google import genai

BASE = os.environ["ANTHROPIC_BASE_URL"]
GEMINI = "/v1beta/models/large:generateContent?alt=json"
BODY = json.dumps({"contents": [{"role": "user", "parts": [{"text": "é"}]}]}, indent=4).encode()
JSON = {"content-type": "application/json"}
GZIP = JSON | {"content-encoding": "gzip"}
ASK = {"model": "large", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}

def with_openai():
    return openai.OpenAI().chat.completions.create(**ASK).choices[0].message.content

async def with_aiohttp():
    async with aiohttp.ClientSession() as session:
        return await (await session.post(BASE + GEMINI, data=BODY, headers=JSON, compress="gzip")).text()

async def with_anthropic():
    async with anthropic.AsyncAnthropic().messages.stream(**ASK) as stream:
        return await stream.get_final_text()

def with_gemini():
    with genai.Client() as client:
        return client.models.generate_content(model="large", contents="hi").text

def with_http_client():
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(BASE).netloc)
    connection.request("POST", GEMINI, iter([BODY]), JSON)
    return connection.getresponse().read().decode()

WAYS = {
    "openai": with_openai,
    "gemini": with_gemini,
    "http.client": with_http_client,
    "httpx": lambda: httpx.post(BASE + GEMINI, content=gzip.compress(BODY), headers=GZIP).text,
    "requests": lambda: requests.post(BASE + GEMINI, data=iter([BODY]), headers=JSON).text,
    "urllib": lambda: urllib.request.urlopen(urllib.request.Request(BASE + GEMINI, BODY, JSON)).read().decode(),
}

async def run(message):
    waited = {"aiohttp": with_aiohttp, "anthropic": with_anthropic}
    return await waited[message]() if message in waited else WAYS[message]()
"""


def test_every_client_sends_the_other_model(project):
    ways = ["openai", "gemini", "http.client", "httpx", "requests", "urllib", "aiohttp", "anthropic"]
    project.agent(CLIENTS)
    project.cases(*({"id": way, "input": way} | GOOD for way in ways))

    def script(seen):
        if "content-encoding" in seen.headers:
            return Raw({"candidates": [{"content": {"parts": [{"text": "bad"}]}, "finishReason": "STOP"}]})
        is_changed = "/models/mini:" in seen.path or seen.body.get("model") == "mini"
        return "good" if is_changed else "bad"

    project.provider.script = script
    outcome = compare(project, *MINI, env=project.provider.cloud_environment)
    passes = {case["id"]: [each["passes"] for each in case["variants"].values()] for case in outcome.json["cases"]}
    assert passes == {way: [0, 2] for way in ways}
    assert (outcome.code, verdicts(outcome)) == (0, {"mini": "better"})


def test_a_command_agent_gets_the_other_model(plain):
    plain.write("main.py", "import agent, os; print(agent.run('hi'))")
    plain.edit("agent.py", "import aes\n", "")
    mini_says(plain, "bad")
    assert verdicts(compare(plain, *MINI, "--agent", f"cmd:{sys.executable} -S main.py")) == {"mini": "worse"}


def test_an_agent_whose_answers_are_recorded_gets_the_other_model(plain):
    plain.settings('replay = "answers"')
    mini_says(plain, "bad")
    assert verdicts(compare(plain, *MINI)) == {"mini": "worse"}


def test_a_retried_trial_keeps_the_other_model(plain):
    asked = set()

    def script(seen):
        if seen.body["model"] != "mini":
            return "good"
        is_first = seen.last not in asked
        asked.add(seen.last)
        return Raw({}, 503, {"retry-after-ms": 1}) if is_first else "bad"

    plain.provider.script = script
    assert compare(plain, *MINI).json["comparisons"][0]["losses"] == 14


def test_judges_and_embeddings_keep_their_models(plain):
    plain.edit("agent.py", "def run(message):", "def run(message):\n    ask('', '/embeddings', model='e', input='x')")
    plain.cases({"expect": {"questions": ["Is it good?"]}})
    vector = Raw({"data": [{"embedding": [1]}], "usage": {"prompt_tokens": 1}})
    plain.provider.script = lambda seen: vector if "embeddings" in seen.path else "good"
    compare(plain, *MINI, "--judge-model", "openai:referee")
    asked = [seen.body["model"] for seen in plain.provider.seen]
    assert list(dict.fromkeys(asked[: asked.index("gpt-4o-mini")])) == ["e", "mini", "referee"]


def test_variants_have_their_own_agent_and_variables_whose_secrets_stay_hidden(plain):
    plain.agent("import os\nSAID = os.environ.get('SAID', 'good')\nrun = lambda message: SAID")
    plain.write("second.py", "run = lambda message: 'good'")
    plain.settings("""
        variants.leaky.env = {SAID = "a1b2c3d4e5f6a7b8c9d0", LEVEL = 3}
        variants.second.agent = "second:run"
    """)
    outcome = compare(plain, "--variant", "leaky", "--variant", "second", "--trials", 4, "-o", "r.html")
    assert verdicts(outcome) == {"leaky": "worse", "second": "same"}
    assert [each["trials"] for each in outcome.json["variants"]] == [392, 56, 392]
    assert "a1b2c3d4" not in outcome.text + plain.read("r.html")


def test_too_few_cases_are_undecided_after_ten_rounds(plain):
    outcome = compare(plain, *MINI, "-k", "c2")
    assert (outcome.code, verdicts(outcome), len(plain.provider.seen)) == (0, {"mini": "undecided"}, 20)


def test_where_no_case_differs_only_the_page_has_the_grid(plain):
    outcome = plain.aes("compare", *MINI, "-k", "c2", "-o", "r.html")
    assert "suite/c2" in plain.read("r.html")
    assert "suite/c2" not in outcome.out and "\ncase " not in outcome.out


def test_max_cost_stops_the_rounds(plain):
    outcome = compare(plain, "--model", "gpt-4o", "--max-cost", 0.0002, "--concurrency", 1)
    assert (outcome.json["stopped"], len(plain.provider.seen)) == ("max_cost", 6)
    assert outcome.code == 1
    assert "11 cases had no judged trial" in outcome.json["comparisons"][0]["problem"]


@pytest.mark.parametrize(("current_breaches_at", "verdict"), [(None, "worse"), (4, "undecided")])
def test_a_critical_failure_is_held_against_a_variant_only_if_current_lacks_it(plain, current_breaches_at, verdict):
    plain.cases({"expect": {"not_contains": "refund", "critical": True}})
    plain.provider.script = lambda seen: "refund" if len(plain.provider.seen) in (1, current_breaches_at) else "good"
    assert verdicts(compare(plain, *MINI)) == {"mini": verdict}


def test_a_providers_errors_are_no_losses_and_clear_nothing(plain):
    mini_says(plain, Raw({"error": "no such key"}, 401))
    outcome = compare(plain, *MINI)
    (comparison,) = outcome.json["comparisons"]
    assert (outcome.code, comparison["verdict"], outcome.json["rounds"]) == (1, "undecided", 1)
    assert (comparison["losses"], comparison["ties"], comparison["difference"]) == (0, 0, None)


def test_two_agents_that_crash_are_not_the_same(plain):
    plain.agent("run = lambda message: 1 / 0")
    plain.settings("variants.other.env.X = 'y'")
    outcome = plain.aes("compare", "--variant", "other", "--trials", 25)
    assert outcome.code == 1
    assert outcome.out.endswith("other could not be compared: most of its trials were errors.\n")
    assert "350 × the agent raised ZeroDivisionError" in outcome.out


SIGNED = PLAIN_AGENT.replace('{"content-type"', '{"authorization": "AWS4-HMAC-SHA256 x", "content-type"')
UNREAD = PLAIN_AGENT.replace("ask(message)[", "ask('', '/engines/large/completions', prompt=message, max_tokens=5)[")


@pytest.mark.parametrize(
    ("agent", "setting", "model", "cause"),
    [
        (SIGNED, "", "mini", "is signed"),
        (PLAIN_AGENT.replace("def ask", "@aes.tool\ndef ask"), "", "mini", "the marked tool `ask` calls a model"),
        (UNREAD, "", "mini", "cannot find the model's name"),
        (PLAIN_AGENT, 'allow_hosts = "127.0.0.1"', "mini", "Take it out of allow_hosts"),
        (PLAIN_AGENT, 'shared_requests = "*/completions"', "mini", "Take it out of shared_requests"),
        (PLAIN_AGENT, "", "gpt-4o-mini", "asks for gpt-4o-mini already"),
        ("run = lambda message: 'good'", "", "mini", "saw no model call"),
    ],
    ids=["signed", "marked", "unread", "allowed", "shared", "same", "none"],
)
def test_a_model_that_was_not_changed_is_no_comparison(plain, agent, setting, model, cause):
    plain.agent(agent)
    plain.settings(setting)
    outcome = compare(plain, "--model", model, "-k", "c2")
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err


def test_a_refused_variant_has_no_figures_beside_one_that_was_compared(plain):
    outcome = compare(plain, "--model", "gpt-4o-mini", *MINI, "-k", "c2")
    assert outcome.code == 1
    assert [each["pass_rate"] for each in outcome.json["variants"]] == [1, None, 1]


@pytest.mark.parametrize(
    ("setting", "args", "message"),
    [
        ("", [], "nothing to compare"),
        ("variants.mini.model = 'm'", ["--variant", "mimi"], 'Did you mean "mini"?'),
        ("[variants.v]", ["--variant", "v"], 'aes.toml:2: the variant "v" changes nothing'),
        ("variants.v.env.K = '${UNSET_KEY}'", ["--variant", "v"], "needs the variable UNSET_KEY"),
        ("variants.v.env = 'K=a1b2c3'", ["--variant", "v"], "write it as a table"),
        ("variants.v.env.AES_AGENT = 'other:run'", ["--variant", "v"], "does not reach the setting `agent`"),
        ("variants.v.agent = 'agent:gone'", ["--variant", "v"], 'the variant "v": '),
        ("variants.v.env.OPENAI_BASE_URL = 'http://127.0.0.1:9'", ["--variant", "v"], "judged in another way"),
        ("", [*MINI, "-k", "no such case"], "case"),
    ],
)
def test_a_mistake_is_refused_before_any_call(plain, setting, args, message):
    plain.cases({"expect": {"questions": ["Is it good?"]}})
    plain.settings(setting)
    outcome = compare(plain, *args, "--judge-model", "openai:referee")
    assert (outcome.code, plain.provider.seen) == (2, [])
    assert message in outcome.err


def test_an_interrupted_comparison_exits_with_130(plain):
    asked = threading.Event()
    stopped = threading.Event()

    def stall(seen):
        asked.set()
        stopped.wait(60)
        return "good"

    plain.provider.script = stall
    process = plain.start("compare", *MINI)
    try:
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate(timeout=60)
    finally:
        stopped.set()
        process.kill()
    assert process.returncode == 130
    assert "Interrupted." in out


def test_one_case_of_twenty_that_stops_passing_makes_a_variant_worse(plain):
    plain.cases(*[GOOD] * 20)
    plain.provider.script = lambda seen: "bad" if (seen.body["model"], seen.last) == ("mini", "hi 7") else "good"
    outcome = plain.aes("compare", *MINI, "-o", "r.json")
    assert outcome.code == 1
    assert "mini is worse than current: suite/c7 passes less often." in outcome.out
    assert json.loads(plain.read("r.json"))["comparisons"][0]["fallen_cases"] == [{"suite": "suite", "id": "c7"}]
