"""Credentials are known by their form wherever they are, and none becomes a wildcard.

The made-up keys are joined from pieces, so that no scanner takes this file for a leak.
"""

import base64
import io
import json
import random
import re
import zipfile
import zlib

import pytest

from aes.core.exchange import Exchange, Reply, Request
from aes.core.text import digest
from aes.redaction.redactor import Redactor
from aes.redaction.secrets import Secrets
from tests.project import CHAT_AGENT
from tests.provider import Raw

BODY = "Zq8x7Lm2Vb6Nc4Kd9Tf1" + "Hs3Jw5Py0Ra2Ue4G"
STRIPE = "sk_" + f"live_{BODY}"
BOT = f"7123456789:{BODY[:35]}"
REPORTS = ("-o", "r.json", "-o", "r.html", "-o", "r.md", "-o", "r.xml")


def redactor(*known):
    secrets = Secrets()
    secrets.add(*known)
    return Redactor(secrets, [], "", {})


def encoded(text):
    return base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    "text",
    [
        *(f"use\n{prefix}{BODY}." for prefix in ("sk_live_", "sk-proj-", "sk-ant-api03-", "ghp_", "xoxb-1-", "AIza")),
        *(f"({prefix}{BODY})" for prefix in ("github_pat_", "glpat-", "hf_", "npm_", "shpat_", "tvly-", "whsec_")),
        "id AKIA" + BODY[:16].upper(),
        f"https://chat.example/bot{BOT}/getMe",
        "https://hooks.slack" + f".com/services/T1/B2/{BODY}",
        "eyJ" + f"hbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{BODY}",
        "-----BEGIN RSA PRIVATE " + f"KEY-----\n{BODY}\n{BODY}\n-----END RSA PRIVATE KEY-----",
        f"DEBUG=1\nSHOP_TOKEN={BODY}\n",
        f"aws_secret_access_key = {BODY}",
        f"Authorization: Bearer {BODY}",
        f"https://shop.example/a?x=1&api_token={BODY}",
        f"https://shop.example/a?apikey={BODY[:10]}",
        f"https://shop.example/a#access_token={BODY}&state=1",
        f'<a href="https://shop.example/f?a=1&amp;X-Amz-Security-Token={BODY}%2B1">',
        json.dumps({"client_secret": {"value": BODY}}),
        f"postgres://app:{BODY[:4]}@db",
        f'export DB_PASSWORD="{BODY[:5]}"',
    ],
)
def test_a_key_is_hidden_by_its_form(text):
    assert redactor().may_change(json.dumps({"output": text}))
    hidden = redactor().text(text)
    assert ("<aes:credential>" in hidden, BODY[:4].lower() in hidden.lower()) == (True, False)
    assert redactor().text(hidden) == hidden


@pytest.mark.parametrize(
    "text",
    [
        f"call_{BODY} toolu_01{BODY} chatcmpl-{BODY} resp_{digest('a', 48)} pk_live_{BODY}",
        f"commit {digest('a', 40)}, order 550e8400-e29b-41d4-a716-446655440000, token: 0x{digest('b', 40)}",
        "sk-learn-is-a-library-for-models, hf_hub_download_with_retries, task-force-on-internationalisation",
        f"next_page_token={BODY} https://shop.example/kv?key=user-profile&page_token={BODY}",
        "postgres://user:password@db redis://:${PASSWORD}@cache http://localhost:8080/a@b",
        "SONAR_PROJECT_KEY=acme-support\nDB_PASSWORD=<yours>\nconnect(api_key=config.openai_v2_key)",
        "PASSWORD=os.getenv('PASSWORD')",
        encoded("An ordinary letter, which holds no key at all."),
        *(
            encode(random.Random(1).randbytes(300_000)).decode()
            for encode in (base64.b64encode, base64.urlsafe_b64encode)
        ),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_key_stays(text):
    assert redactor().text(text) == text


@pytest.mark.parametrize("before", ["", "a", "me:"])
def test_a_known_secret_is_hidden_in_base64_that_still_decodes(before):
    text = f"Basic {encoded(f'{before}{BODY}!')}"
    assert redactor(BODY).may_change(json.dumps(text))
    assert redactor(BODY).text(text) == f"Basic {encoded(f'{before}<aes:credential>!')}"


def test_each_of_many_alike_secrets_is_found_at_any_offset():
    tokens = [f"session-token-{number:06}-of-the-shop" for number in range(300)]
    known = redactor(*tokens)
    assert {known.text("x" * (at % 9) + token).lstrip("x") for at, token in enumerate(tokens)} == {"<aes:credential>"}


def test_a_key_in_a_zip_file_or_a_pdf_is_hidden():
    def stored(content):
        reply = Reply(200, base64=base64.b64encode(content).decode())
        return base64.b64decode(redactor().reply(reply, Request()).base64)

    def zipped(text):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("notes.txt", text)
        return file.getvalue()

    def pdf(text):
        return b"%PDF-1.4\n1 0 obj\nstream\n" + zlib.compress(f"BT ({text}) Tj ET".encode()) + b"\nendstream\n"

    assert zipfile.ZipFile(io.BytesIO(stored(zipped(STRIPE)))).read("notes.txt") == b"<aes:credential>"
    hidden = stored(pdf(STRIPE))
    assert zlib.decompressobj().decompress(hidden.partition(b"stream\n")[2]) == b"BT (<aes:credential>) Tj ET"
    assert len(hidden) == len(pdf(STRIPE))
    for content in (zipped("Tea"), pdf("Tea")):
        assert stored(content) == content


def test_a_digest_fits_many_guesses_and_still_tells_values_apart_in_any_order():
    pattern = [re.compile(r"\d{3}-\d\d-\d{4}")]
    numbers = [f"123-45-{number:04}" for number in range(400)]
    recording = Redactor(None, pattern, "salt", {})
    placeholders = {number: recording.text(number) for number in numbers}
    assert len(set(placeholders.values())) == len(numbers)
    assert re.fullmatch("<aes:redacted:[a-p]{3}>", placeholders[numbers[0]])
    replay = Redactor(None, pattern, "salt", {}, recording.choices())
    assert {number: replay.text(number) for number in reversed(numbers)} == placeholders


def test_a_key_that_a_later_call_labels_is_hidden_in_an_earlier_one():
    calls = [Exchange(request=Request(body=text, api="openai-chat")) for text in (BODY, f"SHOP_TOKEN={BODY}")]
    assert BODY not in str(redactor().exchanges(calls))


def test_keys_from_files_are_nowhere_and_replay_with_other_keys_or_none(project):
    project.provider.script = lambda seen: f"echo: {seen.last}" if "chat" in seen.path else Raw({"ok": True})
    project.write("keys.toml", f"{STRIPE}\n{BOT}\npostgres://app:blueharbour@db")
    project.agent(f"""
        import base64, httpx2, openai, os
        def run(message):
            text = open("keys.toml").read()
            httpx2.post("{project.provider.url}/bot" + text.split()[1] + "/send", json=dict(k=os.environ["MAPS_KEY"]))
            messages = [dict(role="user", content=text + " " + base64.b64encode(os.environb[b"MAPS_KEY"]).decode())]
            return openai.OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content
    """)
    project.cases({"expect": {"contains": "echo", "not_contains": "sorry"}})
    recorded = project.record(*REPORTS, env={"MAPS_KEY": BODY[::-1]})
    assert recorded.code == 0, recorded.text
    replayed = project.replay(*REPORTS)
    assert replayed.code == 0, replayed.text
    leaks = "|".join([BODY[:8], "blueharbour", BODY[::-1], encoded(BODY[::-1])])
    assert not re.findall(leaks, project.on_disk() + recorded.text + replayed.text)
    project.write("keys.toml", f"{STRIPE.upper().lower()}\nfake-token\npostgres://app:postgres@db")
    assert project.replay().code == 0
    project.write("keys.toml", f"nothing\n{BOT}\npostgres://app:blueharbour@db")
    assert project.replay().case["status"] == "stale"


@pytest.mark.parametrize("variable", ["SONAR_PROJECT_KEY", "SONAR_TOKEN"])
def test_an_ordinary_value_in_a_secrets_variable_is_no_wildcard(project, variable):
    project.provider.say("It is in acme-support.")
    project.agent(CHAT_AGENT.replace("Be brief.", "File it in acme-support now."))
    project.cases({"expect": {"contains": "acme-support", "not_contains": "sorry"}})
    recorded = project.record(env={variable: "acme-support"})
    assert recorded.code == 0, recorded.text
    assert ("acme-support" in project.read("recordings/suite/c0.json")) == variable.endswith("KEY")
    assert project.replay().code == 0
    project.edit("agent.py", "acme-support", "public-board")
    outcome = project.replay()
    assert (outcome.case["status"], "public-board" in outcome.out) == ("stale", True)


def test_a_key_in_a_case_comes_back_in_replay(project):
    project.agent()
    project.cases({"input": f"Is {STRIPE} valid?", "expect": {"contains": STRIPE}})
    assert (project.record().code, project.replay().code) == (0, 0)
    assert BODY not in project.on_disk()


def test_a_key_in_a_reported_call_or_an_imported_chat_is_nowhere(project):
    call = {"name": "fetch", "arguments": {"url": f"https://shop.example/?apikey={BODY}"}}
    project.agent(f"import aes\ndef run(message): return aes.Response('ok', tool_calls=[{call}])")
    project.cases({"expect": {"contains": "ok"}})
    outcome = project.record(*REPORTS)
    log = project.write("log.jsonl", json.dumps({"input": f"Use {STRIPE}", "output": "Done", "ideal": STRIPE}))
    assert (outcome.code, project.aes("import", "log.jsonl").code) == (0, 0)
    log.unlink()
    assert BODY not in project.on_disk() + outcome.text + project.read("cases/log.yaml")


def test_a_redacted_value_in_a_row_is_in_no_id_and_no_file_name(project):
    project.agent("def run(message): return 'ok'")
    project.settings(r"redact = ['\d{3}-\d\d-\d{4}']")
    rows = [{"who": "123-45-6789"}, {"who": "123-45-6780"}, {"who": "Ann"}, {"who": STRIPE}]
    case = {"input": "{{who}}", "examples": rows, "expect": {"contains": "ok"}}
    project.cases(case, case | {"id": "for-{{who}}"})
    outcome = project.record()
    assert (outcome.code, len(outcome.statuses), "c0[Ann]" in outcome.statuses) == (0, 8, True)
    assert not re.findall(f"45-678|{BODY[:8]}", outcome.text + project.on_disk() + str(list(project.path.rglob("*"))))


def test_a_token_of_no_known_form_that_the_agent_reads_from_dotenv_is_nowhere(project):
    project.provider.say(Raw({"ok": True}))
    project.write(".env", f'REGION=europe-west-1\nexport BOT_TOKEN="{BODY}" # ours\n')
    project.agent(f"""
        import httpx2, pathlib
        token = pathlib.Path(".env").read_text().split('"')[1]
        def run(message): return httpx2.get("{project.provider.url}/europe-west-1/" + token).text
    """)
    project.cases({"expect": {"contains": "ok"}})
    assert project.record().code == 0
    project.write(".env", 'BOT_TOKEN="dummy"')
    assert project.replay().code == 0
    assert (BODY in project.on_disk(), "europe-west-1" in project.on_disk()) == (False, True)
