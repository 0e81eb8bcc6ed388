"""`shared.json` loses no call."""

import threading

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
