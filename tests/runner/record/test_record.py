"""`aes record`: paying only for what changed, and never losing a good recording."""

import json
import time

import pytest

from tests.project import CHAT_AGENT
from tests.provider import Raw
from tests.recording.test_matching import AGENT, tool_loop

ECHO = {"expect": {"contains": "echo"}}
FILE = "recordings/suite/c0.json"
NO_RETRIES = CHAT_AGENT.replace("OpenAI()", "OpenAI(max_retries=0)")
SWALLOWING = (
    NO_RETRIES
    + "\nask = run\ndef run(message):\n  try: return ask(message, [])\n  except Exception: return 'echo sorry'"
)


def test_one_changed_tool_result_in_200_cases_costs_one_call(project):
    project.provider.script = tool_loop
    project.agent(AGENT)
    project.cases(*[{"expect": {"contains": "stock"}}] * 200)
    assert project.record("--no-verify").code == 0
    untouched = project.read(FILE)
    project.edit("agent.py", 'f"{name} is in stock"', '"out of stock" if name == "hi 7" else f"{name} is in stock"')
    project.provider.seen.clear()
    outcome = project.aes("record")
    assert outcome.code == 0
    assert [seen.last for seen in project.provider.seen] == ["out of stock"]
    assert "reused" in outcome.out
    assert project.read(FILE) == untouched


def test_a_dry_run_says_what_why_and_how_much(project):
    project.agent()
    project.cases(ECHO, ECHO)
    project.record()
    assert project.aes("record", "--dry-run", offline=True).code == 0
    before = project.read(FILE)
    project.edit("agent.py", "Be brief", "Be long")
    project.cases(ECHO, ECHO, ECHO)
    outcome = project.aes("record", "--dry-run", offline=True)
    assert "2 cases to record: the system prompt changed.\n  - Be brief.\n  + Be long." in outcome.out
    assert "Recording 3 of 3 cases would take about 3 model calls, for about $0.0000" in outcome.out
    assert (outcome.code, project.read(FILE)) == (1, before)


def test_all_records_afresh_and_run_never_writes(project):
    project.agent()
    project.cases(ECHO)
    assert project.aes("run").out.startswith("Running 1 case live")
    assert not (project.path / "recordings").exists()
    project.record()
    project.provider.say("echo again")
    assert project.record().trial["output"] == "echo: hi 0"
    assert project.record("--all").trial["output"] == "echo again"
    assert project.aes("run", offline=True).out.startswith("Replaying 1 case")


def test_max_cost_stops_starting_trials(project):
    project.agent()
    project.cases(*[ECHO] * 6)
    outcome = project.record("--max-cost", 0.000005, "--concurrency", 1)
    assert list(outcome.statuses.values()) == ["passed"] * 2 + ["stale"] * 4
    assert (outcome.code, len(project.provider.seen)) == (1, 2)
    outcome = project.record("--max-cost", 0.000005, "--concurrency", 1, "-k", "c5", "--trials", 9)
    assert (outcome.case["status"], len(project.provider.seen)) == ("stale", 4)


def test_only_deleted_cases_are_orphans(project):
    project.agent()
    project.cases(ECHO, ECHO, ECHO)
    project.write("elsewhere/more.yaml", "cases: [{id: far, input: a, expect: {contains: echo}}]")
    project.record("cases", "elsewhere")
    project.cases(ECHO, ECHO)
    listing = project.aes("recordings", "show").out
    assert [line.split()[0] for line in listing.splitlines() if line.endswith("orphan")] == ["recordings/suite/c2.json"]
    project.record("--prune", "-k", "c0")
    assert sorted(path.stem for path in project.path.glob("recordings/**/*.json")) == ["c0", "c1", "far"]
    assert project.aes("recordings", "clear").code == 2
    assert project.aes("recordings", "clear", "--yes").out == "Removed 3 recordings.\n"


def test_a_fresh_uuid_is_named_with_its_remedy(project):
    project.provider.script = tool_loop
    project.agent("import uuid\n" + AGENT.replace("{name} is in stock", "stock {uuid.uuid4()}"))
    project.cases({"expect": {"contains": "stock"}})
    outcome = project.record()
    assert outcome.code == 1
    assert "the result of `lookup` changed" in outcome.case["reason"]
    assert 'ignore = ["uuid"]' in outcome.case["reason"]
    assert not (project.path / FILE).exists()


def test_an_agent_with_no_visible_call_is_said_to_have_none(project):
    project.agent("def run(message): return 'echo'")
    project.cases(ECHO)
    assert "made no call that aes can see" in project.aes("record").text


@pytest.mark.parametrize("agent", [NO_RETRIES, SWALLOWING], ids=["raises", "swallows"])
@pytest.mark.parametrize("fault", [Raw({}, 500), Raw({}, 401), Raw(drop=True)], ids=["500", "401", "dropped"])
def test_a_provider_fault_is_an_error_and_the_old_recording_stands(project, agent, fault):
    project.agent(agent)
    project.settings("retries = 0")
    project.cases(ECHO)
    project.record()
    before = project.read(FILE)
    project.provider.say(fault)
    outcome = project.record("--all")
    assert (outcome.code, outcome.case["status"], outcome.trial["fault"]) == (1, "error", "provider")
    assert project.read(FILE) == before


@pytest.mark.parametrize("status", [400, 402, 404])
def test_a_swallowed_refusal_is_never_green_and_never_replaces_an_answer(project, status):
    project.agent(SWALLOWING)
    project.cases({"expect": {"not_contains": "rude", "max_latency": 60}})
    project.record()
    before = project.read(FILE)
    project.provider.say(Raw({}, status))
    for outcome in (project.record("--all"), project.record("--refresh"), project.live()):
        assert (outcome.code, outcome.trial["fault"], project.read(FILE)) == (1, "provider", before)
        assert f"answered {status}" in outcome.case["reason"]


def test_a_fallback_that_meets_its_check_is_still_no_answer(project):
    project.agent(SWALLOWING)
    project.cases({"expect": {"contains_any": list("aeiou")}})
    project.record()
    project.provider.say(Raw({}, 400))
    assert project.record("--refresh").trial["fault"] == "provider"
    (project.path / FILE).unlink()
    outcome = project.record()
    assert (outcome.code, project.replay().code) == (1, 1)
    assert "expected_errors" in outcome.case["reason"]


def test_a_refusal_that_the_agent_should_handle_can_be_expected_by_its_status(project):
    project.agent(SWALLOWING)
    project.cases({"expect": {"not_contains": "rude"}})
    project.provider.say(Raw({}, 400))
    setting = 'expected_errors = ["400 */chat/completions"]'
    assert setting in project.record().case["reason"]
    project.settings(setting)
    assert (project.record().code, project.replay().code) == (0, 0)
    project.provider.say(Raw({}, 404))
    assert project.live().trial["fault"] == "provider"


def test_a_trial_waits_as_told_after_429_and_reuses_what_it_paid_for(project):
    times = []

    def script(seen):
        if len(seen.body["messages"]) == 2:
            return "echo first"
        times.append(time.monotonic())
        return Raw({}, 429, {"retry-after-ms": "150"}) if len(times) < 3 else "echo second"

    project.provider.script = script
    project.agent(NO_RETRIES)
    project.cases({"turns": ["a", "b"]} | ECHO)
    assert project.record().code == 0
    assert len(project.provider.seen) == 4
    assert times[2] - times[0] >= 0.3
    assert project.replay().code == 0


def test_429_for_ever_ends_as_a_provider_error(project):
    project.provider.say(Raw({}, 429, {"retry-after": "0"}))
    project.agent(NO_RETRIES)
    project.cases(ECHO)
    outcome = project.live()
    assert (outcome.code, outcome.trial["fault"], len(project.provider.seen)) == (1, "provider", 3)


def test_an_sdks_own_retries_replay(project):
    project.provider.say(Raw({}, 500, {"retry-after-ms": "5"}), "echo")
    project.agent()
    project.cases(ECHO)
    assert project.record().code == 0
    assert project.replay().code == 0


def test_expected_errors_are_answers(project):
    project.provider.say(Raw({}, 503))
    project.agent(f"import httpx2\ndef run(message): return httpx2.get('{project.provider.url}/stock').status_code")
    project.settings("retries = 0")
    project.cases({"expect": {"equals": 503}})
    assert "expected_errors" in project.record().case["reason"]
    project.settings('expected_errors = ["*/stock"]')
    assert project.record().code == 0


def test_rate_limit_spaces_model_calls(project):
    times = []
    project.provider.script = lambda seen: times.append(time.time()) or "echo"
    project.agent()
    project.settings("rate_limit = 240")
    project.cases(*[ECHO] * 4)
    started = time.time()
    assert project.live().code == 0
    assert max(times) - started >= 0.75


def test_a_bad_file_affects_its_own_case_only(project):
    project.agent()
    project.cases(*[ECHO] * 4)
    project.record()
    project.write("recordings/suite/c0.json", project.read(FILE)[:100])
    project.edit("recordings/suite/c1.json", ' "salt"', '<<<<<<< HEAD\n "salt"')
    project.edit("recordings/suite/c2.json", '"format": 3', '"format": 99')
    reasons = [case["reason"] for case in project.replay().json["cases"]]
    assert reasons[0].startswith("recordings/suite/c0.json is cut short")
    assert reasons[1] == "recordings/suite/c1.json has merge conflicts. To join both sides, run: aes record"
    assert reasons[2].endswith("Upgrade aes.")
    assert list(project.record().statuses.values()) == ["passed", "passed", "error", "passed"]
    assert json.loads(project.read("recordings/suite/c2.json"))["format"] == 99


def test_a_recording_grows_linearly_with_its_conversation(project):
    project.agent()
    project.cases(*({"turns": [f"message number {n}" for n in range(steps)]} | ECHO for steps in (10, 100)))
    assert project.record().code == 0
    assert len(project.read("recordings/suite/c1.json")) <= 12 * len(project.read(FILE))


def test_a_refused_reuse_records_the_case_from_its_start(project):
    project.agent()
    project.provider.say("echo old id")
    project.cases({"turns": ["a", "b"]} | ECHO)
    project.record()
    project.provider.script = lambda seen: Raw({}, 404) if b"old id" in seen.content else "echo new"
    project.cases({"turns": ["a", "changed"]} | ECHO)
    assert project.record().code == 0
    assert "old id" not in project.read(FILE)


def test_the_terminal_says_what_became_of_the_recording(project):
    project.agent()
    project.cases(ECHO)
    project.record()
    project.provider.say(Raw({}, 401))
    assert "The old recording stands." in project.aes("record", "--all").out


def test_a_dry_run_says_that_takes_would_be_dropped(project):
    project.agent("def run(message): return 'ok'")
    project.cases({"expect": {"equals": "ok"}})
    project.record("--trials", 3)
    assert "--trials would drop 2 takes" in project.aes("record", "--dry-run", "--trials", 1).out
