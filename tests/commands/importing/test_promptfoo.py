import json

import pytest
import yaml

ECHO = "def run(message):\n    return message\n"
SCHEMA = {"type": "object", "required": ["id"]}
MEANINGS = [
    # The assertion, an answer that promptfoo passes, and those that it fails.
    ({"type": "contains", "value": "Paris"}, "In Paris", "in paris"),
    ({"type": "contains", "value": 42}, "It is 42", "no"),
    ({"type": "icontains", "value": "Paris"}, "in PARIS", "Rome"),
    ({"type": "not-contains", "value": "Sorry, no"}, "sorry, no", "Sorry, no"),
    ({"type": "not-icontains", "value": "Sorry"}, "yes", "SORRY"),
    ({"type": "contains-all", "value": ["red", "Blue"]}, "Blue red", "blue red", "red"),
    ({"type": "icontains-all", "value": 'red, "a, b"'}, "RED A, B", "red a b"),
    ({"type": "contains-any", "value": ["red", "Blue"]}, "Blue", "blue"),
    ({"type": "not-icontains-any", "value": ["red", "Blue"]}, "green", "blue"),
    ({"type": "not-contains-all", "value": ["red", "Blue"]}, "red blue", "Blue\nred"),
    ({"type": "equals", "value": "no"}, "no", "No", "no way"),
    ({"type": "equals", "value": {"id": 7}}, '{"id": 7}', '{"id": 7, "x": 1}'),
    ({"type": "not-equals", "value": "a.b"}, "axb", "a.b"),
    ({"type": "regex", "value": r"^(?<n>\d+) Items"}, "3 Items", "3 items"),
    ({"type": "not-regex", "value": "a.c|^x"}, "a\nc x", "1\nabc", "xy"),
    ({"type": "starts-with", "value": "Yes."}, "Yes. It is", "Yes, it is", "Oh Yes."),
    ({"type": "not-starts-with", "value": "Yes"}, "Oh Yes", "Yes"),
    ({"type": "is-json"}, "[1]", "nope", "```json\n{}\n```"),
    ({"type": "is-json", "value": SCHEMA}, '{"id": 1}', "{}"),
    ({"type": "word-count", "value": {"max": 2}}, "one two", "one two three"),
]


def imported(project, config, *flags):
    project.agent(ECHO)
    project.write("pf/promptfooconfig.yaml", config if isinstance(config, str) else yaml.safe_dump(config))
    return project.aes("import", "pf/promptfooconfig.yaml", "--suite", "s", *flags)


def cases(project):
    return yaml.safe_load(project.read("cases/s.yaml"))["cases"]


def test_a_test_that_cannot_fail_is_pending_and_keeps_no_other_from_running(project):
    holds = {"type": "contains", "value": "hi"}
    tests = [{"assert": [holds | {"weight": 0}]}, {"assert": [holds]}]
    imported(project, {"prompts": ["hi"], "tests": tests})
    assert list(project.live().statuses.values()) == ["pending", "passed"]


def test_each_assertion_keeps_its_meaning_and_its_rule_for_letter_case(project):
    tests, expected = [], {}
    for number, (assertion, *answers) in enumerate(MEANINGS):
        for place, answer in enumerate(answers):
            tests.append({"description": f"t{number} {place}", "vars": {"say": answer}, "assert": [assertion]})
            expected[f"t{number}-{place}"] = "failed" if place else "passed"
    outcome = imported(project, {"prompts": ["{{say}}"], "tests": tests})
    assert outcome.code == 0 and "Left out" not in outcome.text, outcome.text
    assert project.live().statuses == expected


@pytest.mark.parametrize(
    "test",
    [
        {"assert": [{"type": "javascript", "value": "output.length > 99"}]},
        {"assert": [{"type": "contains", "value": "hi", "transform": "output.slice(9)"}]},
        {"assert": [{"type": "contains", "value": "{{ nowhere }}"}]},
        {"assert": [{"type": "assert-set", "threshold": 0.5, "assert": [{"type": "contains", "value": "x"}]}]},
        {"assert": [{"type": "similar", "value": "x"}], "threshold": 0.1},
        {"options": {"transform": "output.slice(9)"}},
        {"vars": {"more": "file://load.py"}},
    ],
)
def test_what_no_check_equals_is_named_and_leaves_its_case_pending(project, test):
    default = {"vars": {"say": "hi"}, "assert": [{"type": "contains", "value": "hi"}]}
    outcome = imported(project, {"prompts": ["{{say}}"], "defaultTest": default, "tests": [test]})
    assert "which leaves a case pending" in outcome.err
    run = project.live()
    assert (run.code, run.case["status"]) == (1, "pending")


def test_a_threshold_counts_whole_assertions_by_their_weights(project):
    asserts = [{"type": "contains-all", "value": ["a1", "b1"], "weight": 3}, {"type": "contains", "value": "c1"}]
    tests = [{"description": say, "vars": {"say": say}} for say in ("a1 b1", "a1 c1")]
    imported(project, {"prompts": "{{say}}", "defaultTest": {"threshold": 0.6, "assert": asserts}, "tests": tests})
    assert project.live().statuses == {"a1-b1": "passed", "a1-c1": "failed"}


def test_tests_come_from_files_scenarios_and_lists_of_values(project):
    project.write("pf/prompt.txt", "{{ userName }} in {{city}}{% if urgent %}!{% endif %}\n---\nAnother\n")
    project.write("pf/city.txt", "Oslo\n")
    project.write("pf/more/a.yaml", "- vars: ../vars.yaml\n  assert: [{type: icontains, value: '{{ userName }}'}]\n")
    project.write("pf/vars.yaml", "userName: no\nurgent: true\n")
    project.write("pf/b.jsonl", json.dumps({"vars": {"userName": "Lin"}}))
    table = (
        '\ufeffuserName;__expected;__expected2;__metadata:team\r\nAda;Ada in Oslo;"not-icontains: x, y";core\r\n\r\n'
    )
    (project.path / "pf/c.csv").write_bytes(table.encode())
    config = """
        prompts: [file://prompt.txt]
        defaultTest:
          vars: {city: file://city.txt, urgent: false}
          assert: [$ref: '#/assertionTemplates/place']
        assertionTemplates:
          place: {type: contains, value: " in {{city}}", metric: place}
        tests: [file://more/*.yaml, b.jsonl, file://c.csv, {vars: {userName: [Bo, Cy]}}]
        scenarios:
          - config: [{vars: {city: Lima}}]
            tests: [{vars: {userName: Di}}]
    """
    outcome = imported(project, config)
    assert "every prompt but the first" in outcome.err
    written = cases(project)
    asked = ["no in Oslo!", "Lin in Oslo", "Ada in Oslo", "Bo in Oslo", "Cy in Oslo", "Di in Lima"]
    assert [case["input"] for case in written] == asked
    assert written[2]["metadata"] == {"team": "core"}
    assert written[2]["expect"][1:] == [{"equals": "Ada in Oslo"}, {"not_contains": ["x, y"], "case_sensitive": False}]
    assert list(project.live().statuses.values()) == ["passed"] * 6


def test_budgets_judges_and_tools_become_their_checks(project):
    asserts = [
        {"type": "latency", "threshold": 500},
        {"type": "cost", "threshold": 0.01},
        {"type": "llm-rubric", "value": "Is kind to {{name}}", "threshold": 0.9},
        {"type": "factuality", "value": "It is Oslo"},
        {"type": "not-trajectory:tool-used", "value": "refund"},
        {"type": "trajectory:tool-sequence", "value": {"mode": "exact", "steps": ["a", "b"]}},
    ]
    imported(project, {"prompts": ["file://prompt.py:make"], "tests": [{"vars": {"name": "Ada"}, "assert": asserts}]})
    [case] = cases(project)
    assert case["input"] == "Ada"
    assert case["expect"] == [
        {"max_latency": "500ms"},
        {"max_cost": 0.01},
        {"rubric": "Is kind to Ada", "threshold": 0.9},
        {"reference": "It is Oslo"},
        {"tools": {"forbidden": ["refund"]}},
        {"tools": {"order": ["a", "b"], "max_calls": 2}},
    ]


@pytest.mark.parametrize(
    ("tests", "said"),
    [
        (["file://make.py:tests", {"vars": {"a": 1}}], "make.py:tests, which aes cannot read"),
        ("file://gone.csv", "gone.csv"),
        ([{"assert": ["contains"]}, 7], "no promptfoo config that aes can read"),
    ],
)
def test_tests_that_cannot_be_read_stop_the_import(project, tests, said):
    outcome = imported(project, {"prompts": ["x"], "tests": tests})
    assert outcome.code == 2 and said in outcome.err, outcome.text
    assert not (project.path / "cases").exists()
