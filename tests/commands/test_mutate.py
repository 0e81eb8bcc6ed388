import json
import re

import pytest
import yaml
from markdown_it import MarkdownIt

from tests.checks.checking import AGENT, obey
from tests.project import REPOSITORY
from tests.provider import Say

ANSWER = "The lamp costs $12 and ships on Monday from our Lisbon warehouse."
ORDER = {"id": 7, "customer": {"name": "Ada"}}
CALLS = [["search", {"q": "lamp"}], ["search", {"q": "desk"}]]
WEAK = {"not_contains": "rude"}
ANSWER_KINDS = {"empty", "refusal", "other_answer", "half"}
CALL_KINDS = {"call_dropped", "call_doubled", "calls_swapped", "argument_changed", "call_added"}
INPUTS = {
    "text": {"say": ANSWER},
    "data": {"say": json.dumps(ORDER)},
    "fenced": {"say": f"Here:\n```json\n{json.dumps(ORDER)}\n```"},
    "calls": {"say": "Both are in stock.", "calls": CALLS},
}


def record(project, *cases, **suite):
    project.agent(AGENT)
    project.provider.script = obey
    project.cases(*cases, **suite)
    return project.record("--no-verify")


def weak_cases(**expects):
    return [{"id": name, "input": given, "expect": expects.get(name, WEAK)} for name, given in INPUTS.items()]


def mutate(project, *args):
    return project.aes("mutate", "--format", "json", *args, offline=True)


def survivors(outcome):
    return {case["id"]: {survivor["kind"] for survivor in case["survivors"]} for case in outcome.json["cases"]}


def test_every_kind_of_change_survives_a_check_that_only_forbids_a_word(project):
    record(project, *weak_cases())
    outcome = mutate(project)
    assert (outcome.code, outcome.json["schema"], outcome.json["score"]) == (0, 1, 0)
    assert survivors(outcome) == {
        "text": ANSWER_KINDS | {"number", "call_added"},
        "data": ANSWER_KINDS | {"field_dropped", "field_changed", "call_added"},
        "fenced": ANSWER_KINDS | {"field_dropped", "field_changed", "call_added"},
        "calls": ANSWER_KINDS | CALL_KINDS,
    }
    assert outcome.json["tools"] == {"never_called": ["refund"], "never_checked": ["refund", "search"]}
    assert mutate(project).out == outcome.out, "it is seeded"


def test_the_suggested_checks_pass_when_pasted_and_catch_everything(project):
    record(project, *weak_cases())
    suggested = {
        case["id"]: [yaml.safe_load(text) for text in {survivor["suggestion"] for survivor in case["survivors"]}]
        for case in mutate(project).json["cases"]
    }
    assert {"contains": "$12"} in suggested["text"]
    assert {"json_path": {"customer.name": "Ada"}} in suggested["data"]
    assert {"tools": {"forbidden": ["refund"]}} in suggested["calls"]
    project.cases(*weak_cases(**suggested))
    assert project.replay().code == 0
    outcome = mutate(project, "--min-score", "1")
    assert (outcome.code, outcome.json["score"], outcome.json["tools"]["never_checked"]) == (0, 1, [])


def test_a_check_copied_from_the_markdown_passes_whatever_its_text(project):
    odd = {"null": "a   b", "on": "c\nd | e", "path": "f\u00a0g\u2028\x85", "said": '`h` "i"'}
    record(project, {"input": {"say": json.dumps(odd)}, "expect": WEAK})
    project.aes("mutate", "--output", "weak.md", offline=True)
    lines = [token.children for token in MarkdownIt().parse(project.read("weak.md")) if token.children]
    shown = {line[-1].content for line in lines if re.match("json_path: ", line[-1].content)}
    checks = [yaml.safe_load(text)["json_path"] for text in shown]
    assert {path: value for check in checks for path, value in check.items()} == odd


def test_a_case_that_only_checks_its_prefix_is_measured_as_catching_nothing(project):
    record(project, {"input": {"say": ANSWER}, "expect": {"stable_prefix": True}})
    assert mutate(project).json["score"] == 0


def test_a_schema_catches_a_dropped_field_and_not_a_changed_one(project):
    schema = {
        "required": ["id", "customer"],
        "properties": {"id": {"type": "integer"}, "customer": {"required": ["name"]}},
    }
    record(project, *weak_cases(data={"json_schema": schema}, fenced={"json_schema": schema}))
    found = survivors(mutate(project))
    assert found["data"] - {"other_answer"} == found["fenced"] - {"other_answer"} == {"field_changed", "call_added"}


def test_a_change_that_changes_nothing_is_skipped(project):
    same = [["search", {}], ["search", {}]]
    record(project, {"input": {"say": " ", "calls": same}, "expect": WEAK}, {"input": {"say": " "}, "expect": WEAK})
    assert survivors(mutate(project))["c0"] == {"refusal", "call_dropped", "call_doubled", "call_added"}


def test_a_turns_own_checks_are_tried_on_that_turn(project):
    record(project, {"turns": [{"user": "It is $12.", "expect": WEAK}, "Bye now."], "expect": {"equals": "Bye now."}})
    (case,) = mutate(project).json["cases"]
    (empty,) = [survivor for survivor in case["survivors"] if survivor["kind"] == "empty"]
    assert (empty["turn"], empty["suggestion"]) == (1, 'contains: "$12"')


def test_a_policy_and_a_score_catch_as_they_do_in_a_run(project):
    scored = {"input": ANSWER, "min_score": 0.6, "expect": {"contains": ["lamp", "$12", "Lisbon"], "required": False}}
    record(project, scored, policies={"id": "no-refunds", "tools": {"forbidden": ["refund"]}})
    (case,) = mutate(project).json["cases"]
    assert {survivor["kind"] for survivor in case["survivors"]} == {"number", "half", "call_added"}
    assert [each["what"] for each in case["survivors"] if each["kind"] == "call_added"] == ["`search` is called too"]


def test_checks_that_need_a_model_or_a_workspace_are_left_out_and_counted(project, provider):
    project.settings('judge_model = "openai:gpt-4o-mini"\nplugins = ["judges"]')
    project.write(
        "judges.py",
        """
        import aes, openai
        from aes.judge import Verdict

        @aes.register_judge
        class Asks:
            name = "asks"
            def evaluate(self, response, expect):
                messages = [{"role": "user", "content": response}]
                return Verdict(bool(openai.OpenAI().chat.completions.create(model="m", messages=messages)))
        """,
    )
    project.agent("def run(message): return message")
    provider.say('{"reason": "", "answer": "yes"}')
    project.cases(
        {"id": "model", "expect": {"questions": ["Is it kind?"]}},
        {"id": "own", "expect": {"judge": "asks"}},
        {"id": "workspace", "workspace": True, "expect": {"files": {"junk": False}}},
        {"id": "mixed", "expect": {"questions": ["Is it kind?"], "equals": "hi 3"}},
        policies={"id": "calm", "not_contains": "!"},
    )
    assert project.record("--no-verify").code == 0
    outcome = mutate(project)
    found = {case["id"]: (case["score"], case["checks_left_out"]) for case in outcome.json["cases"]}
    assert found == {"model": (None, 1), "own": (None, 1), "workspace": (None, 1), "mixed": (1, 1)}

    unmeasured = project.aes("mutate", "-k", "model", "--min-score", "0", offline=True)
    assert unmeasured.code == 1 and "Not measured" in unmeasured.out and "%" not in unmeasured.out


def test_it_leads_with_what_to_do_in_every_format_and_stores_nothing(project):
    record(project, *weak_cases())
    stored = project.on_disk()
    outcome = project.aes("mutate", "--min-score", "0.5", offline=True)
    assert outcome.code == 1
    assert project.on_disk() == stored
    assert outcome.out.lstrip().startswith("4 cases pass with an empty answer")
    assert "suite/text (cases/suite.yaml:2)" in outcome.out and 'contains: "$12"' in outcome.out
    project.aes("mutate", "--output", "weak.md", "--output", "weak.html", offline=True)
    assert '`contains: "$12"`' in project.read("weak.md")
    assert "4 cases pass with an empty answer" in project.read("weak.html")


def test_a_redacted_value_is_neither_shown_nor_suggested(project):
    project.settings('redact = ["cust_[0-9]+"]')
    record(project, {"input": {"say": "For cust_77123.", "calls": [["search", {"q": "cust_77123"}]]}, "expect": WEAK})
    outcome = mutate(project)
    assert "7123" not in outcome.out
    assert not any("aes:" in (each["suggestion"] or "") for each in outcome.json["cases"][0]["survivors"])


def test_a_stale_or_failing_case_is_named_and_left_out(project):
    cases = [{"id": "fresh", "expect": WEAK}, {"id": "fails", "expect": {"contains": "x"}}]
    record(project, *cases, {"id": "stale", "expect": WEAK})
    project.cases(*cases, {"id": "stale", "input": "another", "expect": WEAK})
    outcome = mutate(project)
    assert (outcome.code, list(survivors(outcome))) == (1, ["fresh"])
    assert {each["id"]: each["status"] for each in outcome.json["left_out"]} == {"stale": "stale", "fails": "failed"}
    shown = project.aes("mutate", offline=True).out
    assert "suite/stale" in shown
    assert "suite/fails" in shown


def test_with_no_fresh_recording_it_says_to_record(project):
    project.agent(AGENT)
    project.cases({"expect": WEAK})
    unrecorded = mutate(project)
    record(project, {"expect": WEAK})
    project.edit("agent.py", "gpt-4o-mini", "gpt-4o")
    for outcome in (unrecorded, mutate(project)):
        assert outcome.code == 2 and "aes record" in outcome.err


@pytest.mark.parametrize("share", ["80", "nan"])
def test_a_min_score_that_is_no_share_is_refused(project, share):
    outcome = project.aes("mutate", "--min-score", share)
    assert outcome.code == 2 and "from 0 to 1" in outcome.err


def test_a_field_that_is_not_finite_is_not_taken_for_null(project):
    project.agent("def run(message):\n    return {'ratio': float(message), 'note': None}")
    cases = [{"id": number, "input": number, "expect": WEAK} for number in ("nan", "inf")]
    project.cases(*cases)
    project.record()
    found = [(case["id"], survivor) for case in mutate(project).json["cases"] for survivor in case["survivors"]]
    about_ratio = [(number, survivor) for number, survivor in found if "ratio is" in survivor["what"]]
    assert [survivor["what"].rpartition(" ")[2] for _, survivor in about_ratio] == ["NaN", "Infinity"]
    suggested = [(number, survivor["suggestion"]) for number, survivor in found if survivor["suggestion"]]
    project.cases(*({"input": number, "expect": yaml.safe_load(check)} for number, check in suggested))
    assert set(project.live().statuses.values()) == {"passed"}


def record_the_shop(project, provider, orders):
    for name in ("agent.py", "testing.py", "aes.toml", "cases/orders.yaml"):
        project.write(name, (REPOSITORY / "examples/database" / name).read_text())
    calls = [("cancel", {"order": order}) for order in orders]
    provider.script = lambda seen: Say(calls=calls) if "Please" in seen.last else "Order cancelled."


@pytest.mark.parametrize("mark", ["", 'watched_tools = ["agent:cancel"]'])
def test_a_judge_that_reads_a_fixture_sees_what_an_altered_call_does(project, provider, mark):
    record_the_shop(project, provider, [1])
    project.settings(mark)
    assert project.record("-k", "cancels").code == 0
    (case,) = mutate(project, "-k", "cancels").json["cases"]
    assert (case["caught"], case["checks_left_out"]) == (2, 0)
    assert {each["kind"] for each in case["survivors"]} == {"empty", "refusal", "half", "call_doubled"}


def test_a_judge_that_reads_a_fixture_sees_an_altered_answer_and_only_the_altered_call(project, provider):
    record_the_shop(project, provider, [2, 1])
    project.edit("testing.py", "found == wanted", 'found == wanted and "cancelled" in response')
    assert project.record("-k", "cancels").code == 0
    (case,) = mutate(project, "-k", "cancels").json["cases"]
    kinds = [each["kind"] for each in case["survivors"]]
    assert not {"empty", "refusal", "half"} & set(kinds)
    assert kinds.count("call_dropped") == 1, "only the call for the shipped order changes no row"
