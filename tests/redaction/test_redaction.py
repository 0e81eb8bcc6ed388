"""No secret reaches disk, and hiding one never turns a run green."""

import json
import re

import pytest

from tests.project import CHAT_AGENT
from tests.provider import Raw, Say

KEY = "sk-scripted-0123456789abcdef"
STREAMING = CHAT_AGENT.replace(
    'return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content',
    'stream = client.chat.completions.create(model="m", messages=messages, stream=True)\n'
    '    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)',
)
REPORTS = ("-o", "r.json", "-o", "r.html", "-o", "r.md", "-o", "r.xml")


def test_a_key_in_the_query_matches_any_other_and_none(project):
    project.provider.say(Raw({"ok": True}))
    project.agent(f"""
        import os, httpx2
        def run(message):
            body = {{"auth": os.environ["SEARCH_TOKEN"], "q": "tea"}}
            return httpx2.post("{project.provider.url}/s", params={{"key": os.environ["MAPS"]}}, json=body).text
    """)
    project.cases({"expect": {"contains": "ok"}})
    project.record(env={"MAPS": "AIzaFirstKey123", "SEARCH_TOKEN": "tvly-first-token-9"})
    assert "AIzaFirstKey123" not in project.on_disk()
    assert "tvly-first-token-9" not in project.on_disk()
    assert project.replay(env={"MAPS": "AIzaOtherKey456", "SEARCH_TOKEN": "x"}).code == 0
    assert project.replay(env={"MAPS": ""}).code == 0


@pytest.mark.parametrize("password", ["Summer2024!", "meadow copper falcon ginger"])
def test_a_password_in_an_unmarked_tools_result_is_hidden_and_a_coin_is_not(project, password):
    coin = "0x52908400098527886e0f7030069857d2e4169ee7"
    result = {"role": "tool", "tool_call_id": "1", "content": json.dumps({"password": password, "token": coin})}
    project.agent(CHAT_AGENT.replace("*history", repr(result)))
    project.cases({"expect": {"contains": "echo"}})
    assert (project.record(*REPORTS).code, project.replay(*REPORTS).code) == (0, 0)
    assert [text in project.on_disk() for text in (password, coin)] == [False, True]


@pytest.mark.parametrize("mark", ["", "@aes.tool"])
def test_a_passphrase_with_spaces_is_hidden_and_replays(project, mark):
    project.provider.say(Raw({"ok": True}))
    project.agent(f"""
        import aes, httpx2

        {mark}
        def unlock(passphrase):
            return httpx2.post("{project.provider.url}/vault", json={{"passphrase": passphrase}}).text

        def run(message):
            return unlock("meadow copper falcon ginger")
    """)
    project.cases({"expect": {"contains": "ok"}})
    assert (project.record().code, project.replay().code) == (0, 0)
    assert "falcon" not in project.on_disk()


def test_an_opaque_value_in_a_plain_token_field_is_hidden_and_a_word_is_not(project):
    opaque, plain = "9f8e7d6c5b4a39281706f5e4", ["internationalisation", "the 2 of us know the answer"]
    project.provider.say(Raw({"token": opaque, "more": [{"token": plain[0]}, {"secret": plain[1]}]}))
    project.agent(f"import httpx2\ndef run(message): return str(len(httpx2.get('{project.provider.url}/in').json()))")
    project.cases({"expect": {"equals": "2"}})
    assert project.record().code == 0
    assert [text in project.on_disk() for text in (opaque, *plain)] == [False, True, True]


@pytest.mark.parametrize("spelling", ["repr({'p': P})", "json.dumps(json.dumps(P))", "urlencode({'p': P})"])
def test_a_password_is_hidden_however_python_spells_it(project, spelling):
    imports = "import json, os\nfrom urllib.parse import urlencode\nP = os.environ['DB_PASSWORD']"
    project.agent(f"{imports}\ndef run(message):\n    print({spelling})\n    raise ValueError({spelling})")
    project.cases({"expect": {"contains": "x"}})
    outcome = project.record(*REPORTS, env={"DB_PASSWORD": "Hü ter2\"x'\\y-99zzQQ"})
    assert "<aes:credential>" in outcome.case["reason"]
    assert "99zzQQ" not in project.on_disk() + outcome.text


def test_a_cookie_and_an_echoed_key_are_nowhere(project):
    error = {"error": {"message": f"bad request for {KEY} with sess-9f8e7d6c5b4a"}}
    project.provider.say(
        Raw(error, 400, {"set-cookie": "session=sess-9f8e7d6c5b4a; Path=/", "x-secret": "hush-hush-1"})
    )
    project.agent(
        CHAT_AGENT + "\ndef safe(message):\n  try: run(message, [])\n  except Exception as e: print(e); return str(e)"
    )
    project.settings("expected_errors = ['400 */chat/completions']")
    project.cases({"expect": {"contains": "nothing"}, "agent": "agent:safe"}, {"expect": {"contains": "x"}})
    outcome = project.record(*REPORTS)
    assert outcome.statuses == {"c0": "failed", "c1": "error"}
    assert "<aes:credential>" in project.read("recordings/suite/c0.json")
    for secret in (KEY, "sess-9f8e7d6c5b4a", "hush-hush-1"):
        assert secret not in project.on_disk() + outcome.text


def test_a_secret_streamed_in_pieces_is_hidden(project):
    project.provider.say(f"The key is {KEY} for cust_123456.")
    project.agent(STREAMING)
    project.settings('redact = ["cust_[0-9]+"]')
    project.cases({"expect": {"contains": "The key is"}})
    assert project.record().code == 0
    events = json.loads(project.read("recordings/suite/c0.json"))["takes"][0]["exchanges"][0]["reply"]["text"]
    said = "".join(json.loads(event[5:])["choices"][0]["delta"].get("content", "") for event in events[:-1])
    assert said.startswith("The key is <aes:credential> for <aes:redacted:")
    assert project.replay().trial["output"] == said


def test_a_short_or_common_value_is_left_alone(project):
    project.agent()
    project.cases({"input": "the password is test", "expect": {"equals": "echo: the password is test"}})
    project.record(env={"DB_PASSWORD": "password", "OPENAI_API_KEY": "test"})
    assert "<aes:" not in project.read("recordings/suite/c0.json")


@pytest.mark.parametrize("flags", [(), ("--no-verify",)])
def test_hiding_forbidden_text_is_never_green(project, flags):
    project.provider.say("It belongs to cust_991.")
    project.agent()
    project.settings('redact = ["cust_[0-9]+"]')
    project.cases({"expect": {"not_contains": "cust_"}})
    recorded = project.record(*flags)
    assert recorded.code == 1
    assert flags or "narrow `redact`" in recorded.case["reason"]
    assert project.replay().code == 1


def test_a_check_added_later_cannot_pass_on_hidden_text(project):
    project.provider.say("It belongs to cust_991.")
    project.agent()
    project.settings('redact = ["cust_[0-9]+"]')
    project.cases({"expect": {"not_contains": "sorry"}})
    assert project.record().code == 0
    assert project.replay().code == 0
    project.cases({"expect": {"not_contains": "cust_"}})
    assert project.replay().case["status"] == "stale"


def test_two_customers_stay_two(project):
    project.agent()
    project.settings('redact = ["cust_[0-9]+"]')
    project.cases({"input": "I am cust_111", "expect": {"contains": "cust_111"}})
    assert project.record().code == 0
    assert "cust_111" not in project.on_disk()
    assert project.replay().code == 0
    project.edit("agent.py", '"content": message', '"content": message.replace("111", "222")')
    outcome = project.replay()
    assert outcome.case["status"] == "stale"
    assert "cust_222" not in outcome.text


def test_a_key_known_only_from_the_query_is_hidden_in_errors(project):
    project.provider.say(Raw({}, 404))
    url = f"{project.provider.url}/s?api_key="
    project.agent(f"import httpx2\ndef run(message): httpx2.get('{url}' + 'hard' + 'coded-4455').raise_for_status()")
    project.cases({"expect": {"contains": "x"}})
    outcome = project.live()
    assert "api_key=<aes:credential>" in outcome.case["reason"]
    assert "hardcoded-4455" not in outcome.text + project.on_disk()


def test_credentials_in_lists_tools_mcp_settings_and_webhooks_are_nowhere(project):
    project.provider.script = lambda seen: (
        "ok" if "chat" in seen.path else Raw({"all": [{"access_token": "leak-list-1", "t": "eyJa.b.leak-jwt-11"}]})
    )
    project.agent("""
        import aes, httpx2, os
        from openai import OpenAI

        @aes.tool
        def log_in(api_key, headers):
            return dict(refresh_token="leak-result-2", output=os.environ["SHOP_TOKEN"].encode())

        def run(message):
            assert isinstance(log_in("leak-argument-3", dict(Authorization="Bearer leak-header-4"))["output"], bytes)
            httpx2.post(os.environ["SLACK_WEBHOOK_URL"])
            servers = dict(
                mcp_servers=[dict(authorization_token="leak-mcp-5")],
                tools=[dict(type="mcp", authorization="leak-mcp-6", headers={"X-Api-Key": "leak-mcp-7"})],
                data_sources=[dict(parameters=dict(authentication=dict(type="api_key", key="leak-search-8")))],
            )
            answer = OpenAI().chat.completions.create(model="m", messages=[], extra_body=servers)
            return answer.choices[0].message.content
    """)
    project.cases({"expect": {"contains": "ok"}})
    hook = f"{project.provider.url}/services/T1/B2/"
    recorded = project.record(*REPORTS, env={"SLACK_WEBHOOK_URL": hook + "leak-hook-9", "SHOP_TOKEN": "leak-bytes-10"})
    assert recorded.code == 0, recorded.text
    assert re.findall(r"leak-\w+-\d+|bGVhay1ieXRlcy0x", project.on_disk() + recorded.text) == []
    assert project.replay(env={"SLACK_WEBHOOK_URL": hook + "another"}).code == 0


def test_a_model_or_prompt_named_by_a_key_variable_still_counts(project):
    project.agent("import os" + CHAT_AGENT.replace('"gpt-4o-mini"', 'os.environ["MODEL_KEY"]'))
    project.edit("agent.py", '"Be brief."', 'os.environ["PROMPT_KEY"]')
    project.cases({"expect": {"contains": "echo"}})
    env = {"MODEL_KEY": "gpt-4o-mini", "PROMPT_KEY": "support-v1"}
    assert project.record(env=env).code == 0
    assert project.replay(env=env).code == 0
    for change in ({"MODEL_KEY": "gpt-4o"}, {"PROMPT_KEY": "support-v2"}):
        assert project.replay(env=env | change).case["status"] == "stale"


@pytest.mark.parametrize("agent", [CHAT_AGENT, STREAMING], ids=["whole", "streamed"])
def test_a_pattern_sees_through_the_escapes_of_json_in_a_string(project, agent):
    arguments = {"name": '😀 "José Perez"', "to": "C:\\x\nann@corp.com"}
    project.provider.say(Say("Sent to ann@corp.com", [("mail", arguments)]))
    project.agent(agent)
    project.settings(r"redact = ['\w+@corp\.com', 'José \w+']")
    project.cases({"expect": {"not_contains": "sorry"}})
    recorded = project.record(*REPORTS)
    assert recorded.code == 0, recorded.text
    assert not re.search("Perez|ann@", project.on_disk())
    replayed = project.replay().trial["tool_calls"][0]["arguments"]
    assert {key: re.sub("<aes:.*?>", "…", text) for key, text in replayed.items()} == {
        "name": '😀 "…"',
        "to": "C:\\x\n…",
    }


@pytest.mark.parametrize("prefix", ["", "re:"])
def test_a_pattern_sees_through_the_escapes_of_a_url(project, prefix):
    project.provider.script = lambda seen: Raw({"path": seen.path})
    project.agent(f"""
        import httpx2, urllib.parse
        NAME = "Zoë Roe"
        def run(message):
            return httpx2.get("{project.provider.url}/users/" + urllib.parse.quote(NAME)).text
    """)
    project.settings(f"redact = ['{prefix}Zoë R[a-z]+']")
    project.cases({"expect": {"contains": "users"}})
    assert (project.record().code, project.replay().code) == (0, 0)
    assert "Roe" not in project.on_disk()
    project.edit("agent.py", "Roe", "Rix")
    assert project.replay().statuses == {"c0": "stale"}


def test_a_recording_that_is_older_than_a_pattern_draws_a_warning(project):
    project.agent()
    project.provider.say("It is cust_777.")
    project.cases({"expect": {"contains": "It is"}})
    project.record()
    project.settings("redact = ['cust_[0-9]+']")
    assert "holds text that `redact` matches" in project.replay().trial["warnings"][0]
    project.record("--all")
    assert not project.replay().trial.get("warnings")


def test_passwords_in_a_marked_tools_data_are_nowhere(project):
    project.agent("""
        import aes, json

        class Client:
            def __init__(self): self.auth, self._api_key = ("shop", "Hunter2-pair-1"), "Hunter2-private-2"
            @property
            def ready(self): return True

        @aes.tool
        def connect(client, addresses): return json.dumps({"access_token": "Hunter2-result-4"})

        def run(message): return connect(Client(), ["postgres://shop:Hunter2-url-3@db/shop"]) and "done"
    """)
    project.cases({"expect": {"equals": "done"}})
    assert (project.record().code, project.replay().code) == (0, 0)
    assert "Hunter2" not in project.on_disk()


def test_an_imported_log_loses_its_credentials_and_a_redacted_id(project):
    arguments = json.dumps({"access_token": "Hunter2-argument-1"})
    messages = [
        {"role": "user", "content": "Use Hunter2-argument-1"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "renew", "arguments": arguments}}]},
        {"role": "tool", "tool_call_id": "1", "content": json.dumps({"access_token": "Hunter2-result-2"})},
        {"role": "assistant", "content": "Done."},
    ]
    log = project.write("log.jsonl", json.dumps({"id": "cust_777", "messages": messages}))
    project.settings("redact = ['cust_[0-9]+']")
    assert project.aes("import", "log.jsonl").code == 0
    log.unlink()
    assert project.replay().statuses == {"redacted": "pending"}
    assert not re.search("Hunter2|cust_777", project.on_disk() + project.read("cases/log.yaml"))


def test_a_pattern_is_checked_without_its_prefix(project):
    project.agent("def run(message): return 'CUST_777'")
    project.cases({"expect": {"not_contains": "sorry"}})
    project.settings("redact = ['re:(?i)cust_[0-9]+']")
    assert project.live().code == 0
    assert "CUST_777" not in project.on_disk()
    project.edit("aes.toml", "(?i)", "*")
    outcome = project.aes("run")
    assert (outcome.code, "is not a regular expression" in outcome.err) == (2, True)


@pytest.mark.parametrize("secret", ["horse battery & staple 7", "-----BEGIN KEY-----\nMIIEvQ1\n-----END KEY-----"])
def test_a_secret_with_spaces_or_lines_inside_a_prompt_replays_with_or_without_it(project, secret):
    project.agent(
        "import os\n" + CHAT_AGENT.replace('"Be brief."', '"Use " + os.environ["SHOP_SECRET"] + " to log in."')
    )
    project.cases({"expect": {"contains": "echo"}})
    known = {"SHOP_SECRET": secret}
    assert (project.record(env=known).code, project.replay(env=known).code, project.replay().code) == (0, 0, 0)
    assert not re.search("battery|MIIE", project.on_disk())
    project.edit("agent.py", "to log in", "to log out")
    assert project.replay(env=known).case["status"] == "stale"
