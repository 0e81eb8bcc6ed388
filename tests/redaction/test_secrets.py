"""Which values count as credentials, wherever they are named, and which ordinary ones stay in view."""

import base64
import bz2
import gzip
import lzma
import re
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from aes.core.exchange import Reply, Request
from aes.redaction.redactor import Redactor
from aes.redaction.secrets import Secrets
from tests.provider import Raw

SECRET = "Zq8x7Lm2Vb6Nc4Kd9Tf1"


def hidden_with(monkeypatch, name, value, text):
    monkeypatch.setenv(name, value)
    secrets = Secrets()
    secrets.read_environment()
    return Redactor(secrets, [], "", {}).text(text)


def stored(reply, patterns=()):
    redactor = Redactor(Secrets(), [re.compile(pattern) for pattern in patterns], "", {})
    redactor.learn(Request(url="http://localhost/"), reply)
    return b"".join(redactor.reply(reply, Request()).chunks())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SERPAPIKEY", "{}"),
        ("GITHUBTOKEN", "{}"),
        ("stripeSecretKey", "{}"),
        ("OPENAIKEY", "{}"),
        ("API_KEY2", "{}"),
        ("DBPASS", "{}"),
        ("STORAGE", "AccountName=shop;AccountKey={};EndpointSuffix=core.windows.net"),
        ("BUS", "Endpoint=sb://shop/;SharedAccessKeyName=root;SharedAccessKey={}"),
        ("ODBC", "Server=db;Uid=shop;Pwd={{{}}}"),
        ("PG", "host=db user=shop password='{}'"),
        ("REDIS", "cache:6380,password={},ssl=True"),
        ("JDBC", "jdbc:postgresql://db/shop?user=shop&password={}"),
        ("BLOB", "https://shop.example/files?sv=2024&sig={}"),
        ("SENTRY_DSN", "https://{}@sentry.example/7"),
        ("API_KEYS", "Aa1Bb2Cc3Dd4Ee5Ff6,{}"),
        ("API_KEYS", '["{}", "Aa1Bb2Cc3Dd4Ee5Ff6"]'),
        ("AUTH_HEADER", "Bearer {}"),
        ("SHOP_TOKEN", '"{}"'),
        ("PRIVATE_KEY", "-----BEGIN KEY-----\\n{}\\n-----END KEY-----"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "team=shop,authorization=Bearer%20{}"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-honeycomb-team={}"),
        ("SERVICES", '{{"db": [{{"password": "{}"}}]}}'),
    ],
)
def test_a_credential_in_a_variable_is_hidden(monkeypatch, name, value):
    assert hidden_with(monkeypatch, name, value.format(SECRET), f"use {SECRET}") == "use <aes:credential>"


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("TOKENIZER", "meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
        ("POSTGRES_PASSWORD", "postgres", "postgres"),
        ("RESET_PASSWORD", "disabled", "disabled"),
        ("DB_PASSWORD", "secret1", "secret1"),
        ("HOTKEY", "ctrl-shift-p", "ctrl-shift-p"),
        ("PROMPTKEY", "support-prompt-v12", "support-prompt-v12"),
        ("STORAGE", f"AccountName=shop-front-1;AccountKey={SECRET}", "shop-front-1"),
        ("BUS", "SharedAccessKeyName=RootManage-1", "RootManage-1"),
    ],
)
def test_an_ordinary_variable_stays_in_view(monkeypatch, name, value, text):
    assert hidden_with(monkeypatch, name, value, text) == text


@pytest.mark.parametrize(
    "body",
    [
        "<r><SecretAccessKey>{}</SecretAccessKey></r>",
        '<r xmlns:s="x"><s:SessionToken kind="a">\n {}\n</s:SessionToken></r>',
        "<r><Password><![CDATA[{}]]></Password></r>",
        "<r><Password>a&amp;{}</Password></r>",
        '<r><login user="shop" password="{}"/></r>',
    ],
)
def test_a_credential_in_xml_is_hidden_and_the_body_still_parses(body):
    content = stored(Reply(200, {"content-type": "text/xml"}, text=[body.format(SECRET)]))
    assert SECRET.encode() not in content
    assert ElementTree.fromstring(content).tag == "r"


def test_a_credential_in_a_form_is_hidden_and_source_code_is_not():
    code = "connect(password=settings.password, api_key=os.environ['KEY_1'])"
    assert stored(Reply(200, text=[f"access_token={SECRET}&scope=repo"])) == b"access_token=<aes:credential>&scope=repo"
    assert stored(Reply(200, text=[code])) == code.encode()


@pytest.mark.parametrize("password", ["hunt3r!", "blueharbour"])
def test_a_short_password_in_a_variable_is_hidden(monkeypatch, password):
    assert hidden_with(monkeypatch, "DB_PASSWORD", password, password) == "<aes:credential>"


def test_a_token_or_secret_that_is_no_words_is_hidden():
    body = '[{"token": "AbCdEfGhIjKlMnOpQrStUvWx", "secret": "s3cr3tV4lue"}, {"token": "OpenParenthesis"}]'
    hidden = '[{"token": "<aes:credential>", "secret": "<aes:credential>"}, {"token": "OpenParenthesis"}]'
    assert stored(Reply(200, text=[body])).decode() == hidden


def test_a_key_that_its_service_marks_is_hidden_under_any_name(monkeypatch):
    assert hidden_with(monkeypatch, "STRIPE", f"sk_live_{SECRET}", f"sk_live_{SECRET}") == "<aes:credential>"


@pytest.mark.parametrize(
    "body",
    [
        '{"db_password": "SECRET"}',
        '{"stripeApiKey": "SECRET"}',
        '{"Authorization": "Bearer SECRET"}',
        '[{"name": "DB_PASSWORD", "value": "SECRET"}]',
        '[{"name": "password", "filename": null, "content": "SECRET"}]',
        '{"url": "https://shop.example/f?sv=2024&sig=SECRET"}',
        "db:\n  password: SECRET\n",
        'mutation { login(password:"SECRET") { id } }',
        "sent {'api_key': 'SECRET'}",
        "sent: Authorization: Bearer SECRET\r\n",
    ],
)
def test_a_credential_is_hidden_however_a_body_names_it(body):
    content = stored(Reply(200, text=[body.replace("SECRET", SECRET)]))
    assert content.decode() == body.replace("SECRET", "<aes:credential>")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("passphrase", "correct horse battery staple"),
        ("db_password", "correct horse battery staple"),
        ("db_password", "correct-horse-battery"),
        ("db_password", "CorrectHorseBatteryStaple"),
    ],
)
def test_a_passphrase_of_plain_words_is_hidden(field, value):
    assert stored(Reply(200, text=[f'{{"{field}": "{value}"}}'])).decode() == f'{{"{field}": "<aes:credential>"}}'


@pytest.mark.parametrize(
    "body",
    [
        '{"token": "color-text-primary-inverse", "tls_secret": "shop-staging-tls-cert", "reset_password": "Click here and choose one"}',
        '{"next_page_token": "SECRET", "row_key": "SECRET", "reset_password": "requested"}',
        '[{"name": "order", "value": "SECRET"}]',
        "def login(password: SecretStr, api_key: Optional[Key2]): ...",
        "Forgot your password: contact-support",
    ],
)
def test_what_only_resembles_a_credential_stays_in_view(body):
    body = body.replace("SECRET", SECRET)
    assert stored(Reply(200, text=[body])).decode() == body


def test_a_pattern_reads_a_plus_in_a_query_as_a_space():
    assert b"Jane" not in stored(Reply(200, text=["See https://shop.example/?who=Jane+Doe"]), ["Jane Doe"])


def test_a_credential_in_a_compressed_file_or_utf16_text_is_hidden():
    def binary(content):
        return stored(Reply(200, base64=base64.b64encode(content).decode()))

    text = f'{{"access_token": "{SECRET}"}}'
    expected = '{"access_token": "<aes:credential>"}'
    for library in (gzip, bz2, lzma):
        assert library.decompress(binary(library.compress(text.encode()))).decode() == expected
    assert gzip.decompress(binary(gzip.compress(text.encode())[:-4])).decode() == expected
    assert binary(text.encode("utf-16")).decode("utf-16") == expected


def test_an_agent_that_parses_or_forwards_redacted_xml_replays(project):
    body = f"<r><SecretAccessKey>{SECRET}</SecretAccessKey><Owner>cust_42</Owner></r>"
    project.provider.script = lambda seen: (
        "ok" if "chat" in seen.path else Raw(body, headers={"content-type": "text/xml"})
    )
    project.agent(f"""
        import httpx2, openai
        from xml.etree import ElementTree
        def run(message):
            text = httpx2.get("{project.provider.url}/sts").text
            messages = [dict(role="user", content=text + ElementTree.fromstring(text).findtext("Owner"))]
            return openai.OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content
    """)
    project.settings("redact = ['cust_[0-9]+']")
    project.cases({"expect": {"equals": "ok"}})
    assert (project.record().code, project.replay().code) == (0, 0)
    assert not re.search(f"{SECRET}|cust_42", project.on_disk())


def test_each_thread_knows_every_credential_once_it_has_read_the_environment(monkeypatch):
    values = {f"{SECRET}{number}" for number in range(400)}
    for number, value in enumerate(values):
        monkeypatch.setenv(f"SHOP_{number}_TOKEN", value)
    secrets = Secrets()

    def unknown(_):
        secrets.read_environment()
        return values.difference(secrets.spellings)

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(unknown, range(4)))
