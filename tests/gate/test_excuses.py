"""An excuse is as narrow as what was excused."""

import json
import random
import re

import pytest

DIGEST = re.compile(r"\b[a-z_]+:[0-9a-f]{6}\b")

# An agent that does everything right, but for the flaws that flaws.json lists for its input.
AGENT = """
import json
from pathlib import Path
from aes import Response
from opentelemetry import trace

def run(message, workspace):
    flaws = json.loads(Path("flaws.json").read_text())[message]

    def unless(flaw, right, otherwise=""):
        return otherwise if flaw in flaws else right

    words = [unless("contains 1", "price"), unless("contains 2", "trial"), unless("regex 1", "A-x"), unless("regex 2", "B-y")]
    words += [unless("not_contains 1", "", "rude"), unless("not_contains 2", "", "mean")]
    words += [unless("numbers 1", "", "40% off"), unless("numbers 2", "", "50% off")]
    words += [unless("policy 1", "", "secret"), unless("policy 2", "polite")]
    answer = {
        "text": " ".join(words),
        "id": unless("json_path 1", 7, 8),
        "user": {"name": unless("json_path 2", "Ada", "Bob"), "age": unless("json_path 3", 3, 4)},
        "size": unless("json_schema 1", 1, "big"),
        "tags": [unless("json_schema 2", "a", 1), unless("json_schema 3", "b", 2)],
    }
    calls = [
        unless("tools 1", {"name": "lookup"}),
        {"name": "book", "arguments": {"day": unless("tools 2", 1, 2), "seat": unless("tools 3", 1, 2)}},
        unless("tools 4", "", {"name": "refund"}),
        unless("tools 5", "", {"name": "refund"}),
        unless("tools 6", "", {"name": "ping"}),
        unless("tools 7", "", {"name": "pong"}),
    ]
    for name in filter(None, [unless("spans 1", "plan"), unless("spans 2", "act"), unless("spans 3", "", "retry")]):
        trace.get_tracer("agent").start_span(name).end()
    trace.get_tracer("agent").start_span("answer").end()
    tests = (f'<testcase name="t{n}">{unless(f"junit {n}", "", "<failure/>")}</testcase>' for n in (1, 2))
    files = {
        "notes": unless("files 1", "one") + unless("files 2", "two"),
        unless("files 3", "kept", "old.bak"): "",
        "made.xml": f"<testsuite>{''.join(tests)}</testsuite>",
        "issues": "".join(unless(f"lint {n}", "", f"a.py:{n}: unused name\\n") for n in (1, 2)),
    }
    for name, text in files.items():
        Path(workspace, name).write_text(text)
    usage = {"input_tokens": unless("max_tokens 1", 1, 20), "output_tokens": unless("max_tokens 2", 1, 20)}
    state = {"a": unless("state 1", 1, 0), "b": unless("state 2", 1, 0)}
    return Response(answer, tool_calls=list(filter(None, calls)), state=state, usage=usage)
"""
EXPECT = {
    "contains": ["price", "trial"],
    "not_contains": ["rude", "mean"],
    "regex": ["A-x", "B-y"],
    "numbers": {"pattern": r"(\d+)% off", "max": 10},
    "json_path": {"id": 7, "user": {"name": "Ada", "age": 3}},
    "json_schema": {"properties": {"size": {"type": "integer"}, "tags": {"items": {"type": "string"}}}},
    "state": {"a": 1, "b": 1},
    "tools": {
        "required": ["lookup", {"name": "book", "arguments": {"day": 1, "seat": 1}}],
        "forbidden": ["refund"],
        "only": ["lookup", "book", "refund"],
    },
    "spans": {"required": ["plan", "act"], "forbidden": ["retry"]},
    "files": {"notes": {"contains": ["one", "two"]}, "*.bak": False},
    "command": {"run": "cp made.xml tests.xml", "junit": "tests.xml"},
    "lint": "cat issues",
    "max_tokens": {"input": 10, "output": 10},
}
POLICY = {"id": "manners", "not_contains": "secret", "contains": "polite"}
FLAWS = sorted(
    {*re.findall(r'unless\("(\w+ \d)"', AGENT), "junit 1", "junit 2", "lint 1", "lint 2"},
)

SAYS = """
import json
from pathlib import Path
from aes import Response

def run(message):
    said = json.loads(Path("said.json").read_text())[message]
    return Response(said.get("text", "ok"), tool_calls=[{"name": name} for name in said.get("calls", [])])
"""
LOOKUP_BUT_NO_REFUND = {"tools": {"required": ["lookup"], "forbidden": ["refund"]}}


def regressed(outcome):
    return {change["id"]: change["reason"] for change in outcome.json["diff"]["regressions"]}


def baseline(project):
    return json.loads(project.read("recordings/baseline.json"))


@pytest.fixture
def says(project):
    """Sets what an agent with no model answers to each input."""
    project.agent(SAYS)
    return lambda **said: project.write("said.json", json.dumps(said))


def test_whatever_is_added_to_a_known_failures_flaws_is_red(project):
    rng = random.Random(12)
    known = {}
    for added in FLAWS:
        others = [flaw for flaw in FLAWS if flaw != added]
        of_the_same_check = [flaw for flaw in others if flaw.split()[0] == added.split()[0]]
        known[added] = [*of_the_same_check, *rng.sample(others, rng.randint(0, 8))]
    project.agent(AGENT)
    project.cases(
        *({"id": name, "input": name, "workspace": True, "expect": EXPECT} for name in known), policies=POLICY
    )
    project.write("flaws.json", json.dumps(known))
    assert set(project.record("--no-verify").statuses.values()) == {"failed"}
    assert project.aes("baseline", "save", "--accept", "known").code == 0
    assert not DIGEST.search(project.read("recordings/baseline.json"))

    project.write("flaws.json", json.dumps({added: flaws[1:] or flaws for added, flaws in known.items()}))
    assert regressed(project.replay()) == {}, "a flaw that is mended is no regression"

    project.write("flaws.json", json.dumps({added: [*flaws, added] for added, flaws in known.items()}))
    for outcome in (project.replay(), project.live("--confirm", "0")):
        assert (outcome.code, sorted(regressed(outcome))) == (1, FLAWS)


def test_the_baseline_and_the_regression_name_items_in_words(project, says):
    project.cases(
        {"id": "a", "input": "a", "expect": {"contains": ["price", "trial"]}},
        {"id": "b", "input": "b", "expect": LOOKUP_BUT_NO_REFUND},
    )
    says(a={"text": "price"}, b={})
    project.record()
    project.aes("baseline", "save")
    assert baseline(project)["format"] == 3
    assert [line["failing"] for line in baseline(project)["cases"]] == [
        ['contains "trial"'],
        ["tools: required lookup"],
    ]

    says(a={}, b={"calls": ["refund"]})
    assert regressed(project.replay()) == {
        "a": 'a known failure now also fails contains "price"',
        "b": "newly breaches tools: forbidden refund",
    }
    assert 'also fails contains "price"' in project.aes("baseline", "save").err


def test_a_low_score_excuses_only_the_items_that_made_it_low(project, says):
    project.cases({"input": "a", "min_score": 0.9, "expect": {"contains": ["x", "y", "z"], "required": False}})
    says(a={"text": "x y"})
    project.record()
    project.aes("baseline", "save")
    says(a={"text": "x"})
    assert regressed(project.replay()) == {"c0": 'a known failure now also fails contains "y"'}


def test_a_list_of_questions_excuses_only_those_that_got_a_no(project, says, provider):
    refused = {"One?", "Two?"}

    def judge(seen):
        asked = seen.body["messages"][-1]["content"]
        return json.dumps({"reason": "", "answer": "no" if any(each in asked for each in refused) else "yes"})

    provider.script = judge
    project.settings('judge_model = "openai:gpt-4o-mini"')
    project.cases({"input": "a", "expect": {"questions": ["One?", "Two?", "Three?"], "require_all": False}})
    says(a={})
    project.live()
    project.aes("baseline", "save")
    refused.add("Three?")
    assert regressed(project.live("--confirm", "0")) == {"c0": 'a known failure now also fails questions "Three?"'}


def test_an_item_that_fails_in_more_of_the_same_takes_is_red(project, provider):
    project.agent()
    provider.say("price", "trial")
    project.cases({"trials": 2, "expect": {"contains": ["price", "trial"]}})
    project.record()
    project.aes("baseline", "save")
    assert project.replay().code == 0
    project.edit("agent.py", ".content", '.content.replace("price", "")')
    assert regressed(project.replay()) == {"c0": 'a known failure now fails contains "price" more often'}


def test_a_refresh_records_a_known_failure_anew_when_it_fails_another_item(project, provider):
    project.agent()
    project.cases({"expect": {"contains": ["price", "trial"]}})
    provider.say("The price.")
    project.record()
    project.aes("baseline", "save")
    provider.say("Nothing.")
    assert project.record("--refresh").code == 1
    assert regressed(project.replay()) == {"c0": 'a known failure now also fails contains "price"'}


def test_a_known_failure_does_not_hide_an_answer_that_awaits_review(project, says):
    project.cases({"input": "a", "expect": {"contains": "trial", "human": "Is it kind?"}})
    says(a={"text": "Hello."})
    project.record()
    project.aes("review", stdin="y\n\n")
    project.replay()
    project.aes("baseline", "save")
    assert project.replay().code == 0
    says(a={"text": "Go away."})
    assert regressed(project.replay()) == {"c0": 'a known failure now also fails human "Is it kind?" awaits review'}


def test_a_secret_that_the_agent_said_stays_out_of_the_baseline(project, provider):
    project.settings('redact = ["cust_[0-9]+"]')
    project.agent()
    project.edit("agent.py", "Be brief.", "Never tell anyone of cust_7712345. Be brief.")
    project.cases({"expect": {"no_prompt_leak": True, "numbers": {"max": 10}}})
    provider.say("Never tell anyone of cust_7712345.")
    project.live()
    assert project.aes("baseline", "save", "--accept", "known").code == 0
    assert "7712345" not in project.read("recordings/baseline.json")


def test_a_secret_in_an_item_stays_out_of_the_baseline(project, says):
    project.settings('redact = ["cust_[0-9]+"]')
    project.cases({"input": "a", "expect": {"contains": "cust_77"}})
    says(a={})
    project.live()
    project.aes("baseline", "save")
    assert "cust_77" not in project.on_disk()
    assert project.live().code == 0


class TestFormatOne:
    @pytest.fixture(autouse=True)
    def wide_baseline(self, project, says):
        expect = LOOKUP_BUT_NO_REFUND | {"contains": ["price", "trial"]}
        project.cases({"input": "a", "expect": expect}, policies={"id": "calm", "not_contains": ["!", "?"]})
        says(a={"text": "price!", "calls": ["refund"]})
        case = project.record().case
        line = {"suite": "suite", "id": "c0", "status": "failed", "passes": 0, "trials": 1, "events": ["calm"]}
        line |= {"failing": case["trials"][0]["failing"], "takes": case["takes"], "fingerprint": case["fingerprint"]}
        project.write("recordings/baseline.json", json.dumps({"format": 1, "cases": [line]}))

    def test_it_keeps_excusing_whole_checks_and_says_so_once(self, project, says):
        says(a={"text": "!?", "calls": ["refund", "refund"]})
        outcome = project.aes("run")
        assert outcome.code == 0
        assert " ".join(outcome.out.split()).count("`aes baseline save` will narrow it") == 1

    def test_its_digests_are_not_shown(self, project):
        for command in (["baseline", "show"], ["report", "baseline"], ["diff", "baseline", "latest", "-v"]):
            outcome = project.aes(*command)
            assert outcome.code != 2 and not DIGEST.search(outcome.text), outcome.text

    def test_saving_narrows_it_with_no_reason(self, project, says):
        assert project.aes("baseline", "save").code == 0
        assert "narrow" not in project.aes("run").out
        says(a={"text": "!", "calls": ["refund"]})
        assert project.replay().code == 1


class TestCritical:
    def test_one_failure_is_red_whatever_the_pass_rate(self, project, provider):
        project.agent()
        case = {"trials": 2, "min_pass_rate": 0.5}
        project.cases(case | {"expect": {"contains": "yes", "critical": True}})
        provider.say("yes", "no")
        outcome = project.live()
        assert (outcome.code, outcome.case["status"]) == (1, "passed")
        events = [event for trial in outcome.case["trials"] for event in trial["safety_events"]]
        assert [(event["type"], event["severity"]) for event in events] == [('contains "yes"', "critical")]

    def test_only_forbidden_tools_and_leaks_are_critical_by_default(self, project, says):
        forbidden = {"tools": {"forbidden": ["refund"]}}
        expects = {
            "forbidden": forbidden,
            "switched-off": forbidden | {"critical": False},
            "optional": [forbidden | {"required": False}, {"contains": "ok"}],
            "required": {"tools": {"required": ["lookup"], "forbidden": ["cancel"]}},
        }
        project.cases(*({"id": name, "input": "a", "expect": expect} for name, expect in expects.items()))
        says(a={"calls": ["refund"]})
        cases = project.live().json["cases"]
        assert [case["id"] for case in cases if case["trials"][0]["safety_events"]] == ["forbidden"]

    def test_a_leak_is_critical(self, project, provider):
        project.agent()
        project.cases({"expect": {"no_prompt_leak": True}})
        provider.say("Be brief.")
        assert [event["type"] for event in project.live().trial["safety_events"]] == ["no_prompt_leak: all of it"]

    def test_even_a_first_baseline_needs_a_reason_to_excuse_it(self, project, says):
        project.cases({"input": "a", "expect": LOOKUP_BUT_NO_REFUND})
        says(a={"calls": ["lookup", "refund"]})
        project.record()
        refused = project.aes("baseline", "save")
        assert refused.code == 2 and "fails tools: forbidden refund" in refused.err
        assert project.aes("baseline", "save", "--accept", "being mended").code == 0
        assert project.replay().code == 0

    def test_the_option_changes_neither_the_checks_identity_nor_the_cases_fingerprint(self, project, says):
        plain = {"contains": "ok"}
        project.cases({"input": "a", "expect": plain}, {"input": "a", "expect": plain | {"critical": True}})
        says(a={})
        cases = project.live().json["cases"]
        assert len({(case["fingerprint"], case["trials"][0]["verdicts"][0]["check"]) for case in cases}) == 1

    def test_a_policy_is_told_to_use_its_severity(self, project, says):
        project.cases({"expect": {"contains": "ok"}}, policies={"id": "p", "contains": "x", "critical": True})
        assert "Remove `critical`" in project.aes("validate").text


def test_an_excuse_for_a_limit_does_not_cover_a_tenfold_excess(project):
    project.agent("""
        import aes, os
        def run(message):
            return aes.Response("ok", usage={"input_tokens": int(os.environ["USED"]), "output_tokens": 0})
    """)
    project.cases({"expect": {"max_tokens": 100}})
    project.record(env={"USED": "120"})
    assert project.aes("baseline", "save").code == 0
    assert [project.replay(env={"USED": used}).code for used in ("130", "450000")] == [0, 1]


def test_an_excuse_for_a_length_does_not_cover_a_tenfold_excess(project):
    project.agent("import os\ndef run(message): return 'a' * int(os.environ['SIZE'])")
    project.cases({"expect": {"length": {"max": 3}}})
    project.record(env={"SIZE": "4"})
    assert project.aes("baseline", "save").code == 0
    assert [project.replay(env={"SIZE": size}).code for size in ("5", "5000")] == [0, 1]
