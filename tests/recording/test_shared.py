"""`shared.json` loses no call."""

import threading

import pytest

from tests.project import CHAT_AGENT
from tests.provider import Raw

ECHO = {"expect": {"contains": "echo"}}


def test_a_call_that_is_gained_at_import_is_saved_although_every_case_is_fresh(project, provider):
    provider.script = lambda seen: Raw({"n": len(provider.seen)}) if "flags" in seen.path else "echo"
    project.agent()
    project.cases(ECHO)
    project.record()
    project.agent(f"import httpx2\nhttpx2.get('{provider.url}/flags')" + CHAT_AGENT)
    assert (project.record().code, project.replay().code) == (0, 0)
    saved = project.read("recordings/shared.json")
    project.record()
    assert project.read("recordings/shared.json") == saved


@pytest.mark.parametrize(
    ("flags", "plan"),
    [
        (["--all"], "new"),
        (["--refresh", "cases"], "new"),
        (["--all", "--workers", 2], "new"),
        (["--all", "-k", "c0"], "old"),
        ([], "old"),
    ],
)
def test_a_model_call_at_import_is_made_afresh_where_every_case_is(project, provider, flags, plan):
    project.agent(CHAT_AGENT + "SYSTEM = run('plan', [])")
    project.settings("plugins = ['agent']" if flags == ["--all"] else "")
    project.cases(ECHO, ECHO)
    provider.script = lambda seen: "old plan" if seen.last == "plan" else "echo"
    project.record()
    provider.script = lambda seen: f"new plan {len(provider.seen)}" if seen.last == "plan" else "echo"
    assert (project.record(*flags).code, project.replay().code) == (0, 0)
    assert all(f"{plan} plan" in project.read(f"recordings/suite/{case}.json") for case in ("c0", "c1"))


@pytest.mark.parametrize("flag", ["--all", "--refresh"])
def test_a_new_answer_at_import_costs_no_recording_where_a_case_is_not_recorded(project, provider, flag):
    project.agent(CHAT_AGENT + "SYSTEM = run('plan', [])")
    project.cases(ECHO, ECHO)
    project.record()
    provider.script = lambda seen: Raw({"error": {"message": "no"}}, 401) if seen.last == "hi 1" else "echo anew"
    failed = project.record(flag)
    assert failed.code == 1
    assert "The old recordings are back in place" in failed.err
    assert project.replay().statuses == {"c0": "passed", "c1": "passed"}


def test_two_recordings_at_once_each_keep_their_shared_request(project, provider):
    both_have_begun = threading.Barrier(2)

    def script(seen):
        both_have_begun.wait(100)
        return Raw({"ok": True})

    provider.script = script
    project.agent(f"import httpx2\ndef run(message): return httpx2.get('{provider.url}/token/' + message).text")
    project.settings("shared_requests = ['*/token/*']\nredact = ['cust_[0-9]']")
    project.cases(*({"input": f"cust_{n}", "expect": {"contains": "ok"}} for n in range(2)))
    recordings = [project.start("record", "--no-verify", "-k", f"c{n}") for n in range(2)]
    for recording in recordings:
        recording.communicate(timeout=120)
    assert project.replay().statuses == {"c0": "passed", "c1": "passed"}


CACHING = """
import functools, os, httpx2

@functools.cache
def token():
    return httpx2.post(os.environ["SHOP_URL"] + "/oauth/token", data={"scope": "orders"}).json()["access_token"]

is_up = None

def run(message):
    global is_up
    if is_up is None:
        is_up = httpx2.get(os.environ["SHOP_URL"] + "/health").status_code == 200
    headers = {"Authorization": f"Bearer {token()}"}
    return is_up and httpx2.get(os.environ["SHOP_URL"] + "/orders/" + message, headers=headers).text
"""


def test_calls_that_a_process_makes_once_need_no_setting(project, provider):
    def script(seen):
        is_known = "/orders" not in seen.path or seen.headers["authorization"] == "Bearer scripted-0123456789"
        return Raw(
            {"access_token": "scripted-0123456789"} if "token" in seen.path else {"ok": 1}, 200 if is_known else 401
        )

    provider.script = script
    project.agent(CACHING)
    project.cases(*({"input": str(n), "expect": {"contains": "ok"}} for n in range(12)))
    here = {"SHOP_URL": provider.url}
    recorded = project.record(env=here)
    assert recorded.code == 0, [case["reason"] for case in recorded.json["cases"]]
    assert "scripted-0123456789" not in project.on_disk()
    for chosen in ("suite", "c0", "c11"):
        assert project.replay("-k", chosen, env={"SHOP_URL": "http://127.0.0.1:9"}).code == 0

    project.edit("cases/suite.yaml", "'11'", "'99'")  # Its live trial follows replays, and needs a real token.
    assert project.record(env=here).code == 0
    project.edit("agent.py", '"orders"', '"admin"')
    assert set(project.replay(env=here).statuses.values()) == {"stale"}


def test_an_action_that_a_second_run_skips_is_not_taken_for_a_cached_call(project, provider):
    provider.script = lambda seen: Raw({"ok": 1})
    project.agent(f"""
        import functools, httpx2
        run = functools.cache(lambda message: httpx2.post("{provider.url}/refunds").text)
    """)
    project.cases({"expect": {"contains": "ok"}})
    assert "is no longer made" in project.record().case["reason"]


def test_a_damaged_shared_file_stops_replay_and_is_written_anew(project):
    project.agent(CHAT_AGENT + "SYSTEM = run('plan', [])")
    project.cases(ECHO)
    project.record()
    project.write("recordings/shared.json", '{"format": 3, "takes": [')
    refused = project.replay()
    assert (refused.code, "shared.json is cut short" in refused.err) == (2, True)
    assert (project.record().code, project.replay().code) == (0, 0)
