"""What the code sends beside a body is matched. What the machine or an SDK supplies is not."""

import json
import re
import time

import pytest

from tests.provider import Raw

AGENT = """
import datetime, os, random, time, urllib.request, uuid
import aiohttp, anthropic, boto3, httpx2, openai, requests, vendor_sdk

SERVICE = "{url}"
PROCESS = str(os.getpid())

def chat(**client):
    said = openai.OpenAI(**client).chat.completions.create(model="m", messages=[{{"role": "user", "content": "Hi"}}])
    return said.choices[0].message.content

def get(headers=None, url=SERVICE):
    return httpx2.get(url + "/orders", headers=headers).text

def beta():
    create = anthropic.Anthropic().beta.messages.create
    return create(model="m", max_tokens=9, messages=[{{"role": "user", "content": "Hi"}}], betas=["long", "wide"]).id

def guardrail():
    body = '{{"anthropic_version": "1", "max_tokens": 9, "messages": [{{"role": "user", "content": "Hi"}}]}}'
    guard = dict(guardrailIdentifier="strict", guardrailVersion="1")
    return boto3.client("bedrock-runtime").invoke_model(modelId="anthropic.c", body=body, **guard)["body"].read().decode()

def tenant(): return get({{"X-Tenant-Id": "acme"}})
def flag(): return get({{"X-Dry-Run": "1"}})
def computed(): return get({{"X-Limit": str(2 * 50)}})
def route(): return chat(default_headers={{"X-Routing-Key": "blue"}})
def added(): return chat(max_retries=1)
def signed_in(): return get({{"Authorization": "Bearer " + os.environ["SHOP_TOKEN"]}} if "SHOP_TOKEN" in os.environ else {{}})
def address(): return chat(base_url="{url}/gateway/v1")
def address_removed(): return chat(base_url="{url}/eu/v1")
def address_added(): return chat(max_retries=3)
def library(): return vendor_sdk.get(SERVICE, plan="gold")
def region(): return get({{"X-Region": os.environ.get("SHOP_REGION", "eu")}})
def defaulted(): return get({{"X-Stage": os.environ.get("SHOP_STAGE", "dev")}})
def local(): return get(url=os.environ["STOCK_URL"])

def saved():
    line = open(".env").read() if os.path.exists(".env") else ""
    return get(dict.fromkeys(["X-Team", "X-Api-Key"], line.partition("=")[2].strip()) if line else {{}})

def traced():
    now = datetime.datetime.now()
    ids = {{"X-Request-Id": str(random.random()), "traceparent": uuid.uuid4().hex, "X-Session": str(uuid.uuid4())}}
    return get(ids | {{"Date": str(now), "X-Day": f"{{now:%F}}", "X-Signature": PROCESS, "X-Worker": PROCESS}})

get({{"X-Worker": PROCESS}})

def run(message):
    return "got " + globals()[message]()
"""
SDK = """
import httpx2

def get(url, plan):
    return httpx2.get(url + "/orders", headers={"X-Vendor-Plan": plan, "X-Vendor-Build": "1.4.0", "X-Old": "yes"}).text
"""
EDITS = {
    "beta": ('["long", "wide"]', '["long"]', "header `anthropic-beta` of a model call changed"),
    "guardrail": (", **guard", "", "header `x-amzn-bedrock-guardrailidentifier` of a model call was removed"),
    "tenant": ('"acme"', '"globex"', "header `x-tenant-id` of GET"),
    "flag": ('"X-Dry-Run": "1"', '"X-Dry-Run": "0"', "header `x-dry-run`"),
    "computed": ("2 * 50", "3 * 50", "header `x-limit`"),
    "route": ('"blue"', '"green"', "header `x-routing-key`"),
    "added": ("max_retries=1", 'default_headers={"X-Cache": "skip"}', "header `x-cache` of a model call was added"),
    "signed_in": ('if "SHOP_TOKEN" in os.environ', "if False", "header `authorization`"),
    "address": ("/gateway/v1", "/other/v1", "the base URL of a model call changed"),
    "address_removed": ("removed(): return chat(base_url=", "removed(): return chat(organization=", "the base URL"),
    "address_added": ("max_retries=3", 'base_url="http://localhost:9/v1"', "the base URL"),
    "library": ('"gold"', '"free"', "header `x-vendor-plan`"),
    "region": ('os.environ.get("SHOP_REGION", "eu")', '"asia"', "header `x-region`"),
    "local": ('os.environ["STOCK_URL"]', 'os.environ["BILLING_URL"]', "the address of a request changed"),
}
HARMLESS = ["defaulted", "saved", "traced"]


def named(project, names, **more):
    project.cases(*({"id": name, "input": name, "expect": {"contains": "got"}} | more for name in names))


def settings_in(project, message):
    """Paste the setting that a message prints."""
    project.settings(re.search(r"(ignore|allow_hosts) = \[.*\]", message)[0])


@pytest.mark.slow
def test_edits_are_stale_and_another_machine_or_sdk_is_not(project, provider, tmp_path_factory):
    provider.script = lambda seen: Raw({"ok": True}) if seen.method == "GET" else "Hello"
    libraries = tmp_path_factory.mktemp("python") / "site-packages"
    libraries.mkdir()
    (libraries / "vendor_sdk.py").write_text(SDK)
    project.agent(f"import sys\nsys.path.append({str(libraries)!r})" + AGENT.format(url=provider.url))
    project.write(".env", "TEAM=platform\n")
    named(project, [*EDITS, *HARMLESS])
    laptop = provider.cloud_environment | {
        "SHOP_TOKEN": "scripted-shop-0123456789",
        "SHOP_REGION": "us-east",
        "STOCK_URL": f"http://localhost:{provider.server_port}",
        "BILLING_URL": "http://localhost:7002",
        "SHLVL": "1",
    }
    recorded = project.record(env=laptop)
    assert set(recorded.statuses.values()) == {"passed"}, [case["reason"] for case in recorded.json["cases"]]
    stored = "".join(path.read_text() for path in project.path.glob("recordings/**/*.json"))
    assert not re.search("acme|blue|us-east|platform|strict", stored)

    (libraries / "vendor_sdk.py").write_text(SDK.replace("1.4.0", "2.0.0").replace("X-Old", "X-New"))
    (project.path / ".env").unlink()
    project.edit("agent.py", '["long", "wide"]', '["wide", "long"]')
    ci = {
        "OPENAI_BASE_URL": "http://127.0.0.1:9/proxy/v1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "STOCK_URL": "http://127.0.0.1:7001",
        "SHOP_STAGE": "ci",
    }
    elsewhere = project.replay(env=ci)
    assert elsewhere.code == 0, [case["reason"] for case in elsewhere.json["cases"]]

    project.edit("agent.py", '["wide", "long"]', '["long", "wide"]')
    for old, new, _ in EDITS.values():
        project.edit("agent.py", old, new)
    cases = {case["id"]: case for case in project.replay(env=laptop).json["cases"]}
    assert [name for name, case in cases.items() if case["status"] != "stale"] == HARMLESS
    for name, (*_, cause) in EDITS.items():
        assert cases[name]["reason"].startswith(cause)
    unset = {"OPENAI_BASE_URL": None}
    assert project.replay("-k", "address_added", env=laptop | unset).statuses == {"address_added": "stale"}
    project.edit("agent.py", '"green"', '"blue"')
    assert project.replay("-k", "route", env=laptop | unset).code == 0


def test_recording_again_pays_for_a_changed_header_and_an_ignored_one_needs_no_recording(project, provider):
    project.agent("""
        from openai import OpenAI
        def run(message):
            client = OpenAI(default_headers={"X-Route": "blue", "X-Build": "one"})
            return "got " + client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}]).id
    """)
    named(project, ["ask"])
    project.record()
    project.edit("agent.py", "blue", "green")
    assert (project.record().code, len(provider.seen), project.replay().code) == (0, 2, 0)
    project.edit("agent.py", '"one"', '"two"')
    settings_in(project, project.replay().trial["drift"][0]["lines"][-1])
    assert project.replay().code == 0
    project.edit("agent.py", "green", "red")
    assert project.replay().statuses == {"ask": "stale"}


TIMED = """
import asyncio, time, urllib.request
import aiohttp, openai, requests

URL, LIMIT = "{url}/orders", 30

def chat(**options):
    client = openai.OpenAI(timeout=LIMIT)
    return client.chat.completions.create(model="m", messages=[{{"role": "user", "content": "Hi"}}], **options)

async def with_aiohttp():
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=LIMIT)) as session, session.get(URL) as reply:
        return await reply.text()

CALLS = {{
    "sdk": chat,
    "requests": lambda: requests.get(URL, timeout=LIMIT).text,
    "urllib": lambda: urllib.request.urlopen(URL, timeout=LIMIT).read(),
    "aiohttp": lambda: asyncio.run(with_aiohttp()),
    "trickle": lambda: requests.get(URL + "/all", timeout=LIMIT).text,
}}

def run(message):
    return f"got {{bool(CALLS[message]())}}"
"""


@pytest.mark.slow
def test_a_timeout_below_the_recorded_wait_is_stale_and_one_below_a_whole_stream_is_not(project, provider):
    def script(seen):
        if seen.path.endswith("/all"):
            return Raw(["piece "] * 40, pause=0.02)
        time.sleep(0.8)
        return Raw({"ok": True}) if seen.method == "GET" else "Hello"

    provider.script = script
    project.agent(TIMED.format(url=provider.url))
    slow = ["sdk", "requests", "urllib", "aiohttp"]
    named(project, [*slow, "trickle"])
    assert project.record().code == 0
    project.edit("agent.py", ", 30", ", 20")
    assert project.replay().code == 0
    project.edit("agent.py", ", 20", ", 0.6")
    outcome = project.replay()
    assert outcome.statuses == dict.fromkeys(slow, "stale") | {"trickle": "passed"}
    assert outcome.case["reason"] == "the timeout of a model call is shorter than its recorded wait"


def test_a_replay_that_is_by_itself_too_slow_fails_and_a_slow_start_does_not(project):
    project.agent("""
        import functools, time
        warm_up = functools.cache(lambda: time.sleep(0))
        def run(message):
            warm_up()
            time.sleep(0 * (message == "sleeps"))
            return "got it"
    """)
    named(project, ["first", "sleeps"], expect={"max_latency": 0.4})
    assert project.record().code == 0
    project.edit("agent.py", "sleep(0)", "sleep(0.45)")
    project.edit("agent.py", "sleep(0 *", "sleep(0.45 *")
    outcome = project.replay()
    assert outcome.statuses == {"first": "passed", "sleeps": "failed"}
    assert "a replay alone" in outcome.json["cases"][1]["reason"]


def test_a_client_that_gave_up_on_a_long_wait_is_told_of_it_again(project, provider):
    limited = Raw({"error": {"message": "Later."}}, 429, {"retry-after": "3600"})
    provider.script = lambda seen: limited if seen.body["model"] == "large" else "Hello"
    project.agent("""
        import openai
        def run(message):
            ask = lambda model: openai.OpenAI().chat.completions.create(model=model, messages=[{"role": "user", "content": "Hi"}])
            try:
                return ask("large").model
            except openai.RateLimitError as error:
                return f"got {ask('small').model} for {error.response.headers['retry-after']} s"
    """)
    named(project, ["limited"])
    assert project.record().code == 0
    assert project.replay().trial["output"] == "got small for 3600 s"


@pytest.mark.slow
def test_an_upload_to_gemini_replays(project, provider):
    def script(seen):
        if seen.headers["x-goog-upload-command"] == "start":
            return Raw({}, headers={"x-goog-upload-url": f"{provider.url}/upload/v1beta/files?upload_id=7"})
        return Raw({"file": {"name": "files/menu"}}, headers={"x-goog-upload-status": "final"})

    provider.script = script
    project.write("menu.txt", "Tea")
    project.agent("""
        from google import genai
        client = genai.Client()
        def run(message):
            return "got " + client.files.upload(file="menu.txt").name
    """)
    named(project, ["upload"])
    assert project.record(env=provider.cloud_environment).code == 0
    assert project.replay(env=provider.cloud_environment).trial["output"] == "got files/menu"


KEYLESS = """
import os, anthropic, openai
from openai.auth import k8s_service_account_token_provider

HI = [{"role": "user", "content": "Hi"}]
claude = anthropic.Anthropic()
provider = k8s_service_account_token_provider("identity.jwt")
gpt = openai.OpenAI(workload_identity={"identity_provider_id": "idp", "service_account_id": "sa", "provider": provider})
gpt._workload_identity_auth.token_exchange_url = os.environ["ANTHROPIC_BASE_URL"] + "/oauth/token"

def run(message):
    if message.startswith("claude"):
        return "got " + claude.messages.create(model="m", max_tokens=9, messages=HI).content[0].text
    return "got " + gpt.chat.completions.create(model="m", messages=HI).choices[0].message.content
"""


def test_a_sign_in_without_a_key_replays_with_nothing_set(project, provider):
    token = {"access_token": "scripted-access-0123456789", "token_type": "Bearer", "expires_in": 3600}
    provider.script = lambda seen: Raw(token) if seen.path.endswith("/token") else "Hello"
    project.agent(KEYLESS)
    identity = project.write("identity.jwt", "eyJhbGciOiJub25lIn0.eyJzdWIiOiJjaSJ9.c2NyaXB0ZWQ")
    named(project, ["claude", "claude-2", "gpt", "gpt-2"])
    federated = {
        "OPENAI_API_KEY": None,
        "ANTHROPIC_API_KEY": None,
        "ANTHROPIC_FEDERATION_RULE_ID": "fdrl_1",
        "ANTHROPIC_ORGANIZATION_ID": "org_1",
        "ANTHROPIC_IDENTITY_TOKEN_FILE": str(identity),
    }
    recorded = project.record(env=federated)
    assert recorded.code == 0, [case["reason"] for case in recorded.json["cases"]]
    identity.unlink()
    assert not re.search("scripted-access|eyJzdWIi", project.on_disk())
    for chosen in ("suite", "2"):
        replayed = project.replay("-k", chosen)
        assert replayed.code == 0, json.dumps(replayed.json["cases"])
