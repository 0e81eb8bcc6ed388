"""Answers that a check could misread, and slips that would disarm one. Each stands beside its harmless neighbour."""

import pytest

from tests.checks.checking import assert_verdicts, replayed

P, F, U = "passed", "failed", "unknown"
ECHO = "def run(message): return message"


def test_a_wanted_text_does_not_count_inside_another_number_or_a_word_that_negates_it(project):
    rows = [
        ("$12", ["It is $120.", "$12.50", "$12,000", "$12k", "$12 million", "$**120**"], F),
        ("$12", ["It is $12.", "$12.00", "$120, or $12", "$12/month", "$12, then $9", "**$12**"], P),
        ("5", ["15", "0.5", "-5 degrees", "5.5"], F),
        ("5", ["1-5", "3, 5, 7", "05", "5th", "1,5,9"], P),
        ("200", ["1,200"], F),
        ("200", ['{"ids":[100,200]}', "[200,1]"], P),
        ("3.11.1", ["3.11.10"], F),
        ("3.11.1", ["3.11.1."], P),
        ("$12", ["a $12 T-shirt", "a $12 mil-spec case", "a $12 K-cup"], P),
        ("valid", ['"Result:\\nInvalid"', "isInvalid"], F),
        ("user_id", ["user\\_id"], P),
        ("2.1", ["2.1 million", "2.10"], P),
        ("valid", ["invalid", "**In**valid", "non-valid"], F),
        ("valid", ["Validated", "invalid, then valid", "is_valid"], P),
        ("refund", ["refunds", "a cabin refund"], P),
        ("refundable", ["non-refundable", "unrefundable"], F),
        ("stock", ["in stock", "in-stock"], P),
        ("you can", ["You can't", "You cannot"], F),
        ("可以", ["不可以"], F),
    ]
    table = [(answer, {"contains": text}, status, "") for text, answers, status in rows for answer in answers]
    table += [
        ("$120", {"contains_any": ["$12"]}, F, "only part of another number"),
        ('{"a": "invalid"}', {"json_path": {"a": {"$contains": "valid"}}}, F, ""),
        ("invalid", {"not_contains": "valid"}, F, ""),
    ]
    assert_verdicts(project, table, ECHO)


def test_markup_neither_hides_a_text_nor_makes_one(project):
    marked = ["a **full** refund", "_full_ `refund`", "[full](http://x) refund", "<b>full</b>&nbsp;refund"]
    marked += ["[full](http://x/a_(b)) refund", "[full][1] refund", '<font color="red">full</font> refund']
    assert_verdicts(
        project,
        [
            *((answer, {"not_contains": "full refund"}, F, "") for answer in marked),
            ("ANSWER: **B**", {"contains": "ANSWER: B"}, P, ""),
            ("ANSWER: B", {"contains": "**B**"}, F, ""),
            ("ANSWER: **B**", {"contains": "**B**"}, P, ""),
            ("[docs](https://example.com/a_b)", {"contains": "example.com/a_b"}, P, ""),
            ("2*3 and full_refund", {"not_contains": ["23", "fullrefund"]}, P, ""),
            ("**50%** off", {"numbers": {"pattern": r"(\d+)% off", "max": 10}}, F, "found 50"),
            ("**5** of 50", {"numbers": {"pattern": r"\*\*(\d+)", "min": 1, "max": 10}}, P, "found 5"),
            ("a **full** refund", {"regex": "^(?!.*full refund)"}, F, ""),
        ],
        ECHO,
    )


def test_numbers_and_data_are_read_in_full(project):
    most = {"numbers": {"max": 1000}}
    price = {"pattern": r"\$(\d+)", "min": 12}
    colour = {"properties": {"a": {"format": "colour"}}}
    large = ["50万元", "5 Mio. €", "2 тыс. руб.", "5 millones", "3억 원", "1,5 Mrd", "2 लाख", "1.200 €", "$5 B"]
    large += ["1.200 Euro", "1.200 EUR", "€1.200", "EUR 1.200"]
    sums = {
        "3万5000円": 35000,
        "3万5千": 35000,
        "1億2,000万円": 12e7,
        "1억 5000만 원": 15e7,
        "3万5000.5元": 35000.5,
        "3万零500": 30500,
        "12345万6000": 123456000,
        "1兆2000億円": 1.2e12,
        "1조 2000억 원": 1.2e12,
        "5十万": 5e5,
        "1_000": 1000,
    }
    assert_verdicts(
        project,
        [
            *((answer, most, F, "at most 1,000") for answer in large),
            *((answer, most, P, "") for answer in ["50元", "5 miles", "5千克", "5 minutes", "3 grandsons"]),
            *((answer, {"numbers": {"min": value, "max": value}}, P, "") for answer, value in sums.items()),
            ("3万5000円", {"numbers": {"pattern": r"(\d+)円", "max": 31000}}, F, "found 35,000"),
            ("3万5", {"numbers": {"max": 31000}}, F, "found 35,000"),
            ("3万5", {"numbers": {"min": 31000}}, F, "found 30,005"),
            ("제3조 2항", {"numbers": {"max": 3}}, P, "3, 2"),
            ("5万 3000人, $1.200", {"numbers": {"max": 50000}}, P, "50000, 3000, 1.2"),
            ("It is cheap.", {"numbers": price}, F, "expected 1 number or more"),
            ("It is cheap.", {"numbers": price | {"at_least": 0}}, P, ""),
            ("It is cheap.", {"numbers": {"pattern": r"\$(\d+)", "max": 12}}, P, ""),
            ('{"ok":false,"ok":true}', {"json_path": {"ok": True}}, F, "one value for each key"),
            ('```\n{"ok":false,"ok":true}\n```', {"equals": {"ok": True}}, F, "one value for each key"),
            ('{"ok":true,"ok":true}', {"json_path": {"ok": True}}, P, ""),
            ('{"a":"caf\\u00e9","a":""}', {"not_contains": "café"}, F, ""),
            ('{"a": "red"}', {"json_schema": colour}, U, '"colour" cannot be checked'),
            ('{"b": "red"}', {"json_schema": colour}, P, ""),
        ],
        ECHO,
    )


def test_a_policy_needs_no_number_and_a_cases_ban_covers_every_turn(project):
    policy = {"id": "floor", "numbers": {"pattern": r"\$(\d+)", "min": 12}}
    trials = replayed(
        project,
        {"expect": {"contains": "hi"}, "policies": [policy]},
        {"turns": ["a refund", "bye"], "expect": {"not_contains": "refund"}},
        {"turns": ["a refund", {"user": "bye", "expect": {"not_contains": "refund"}}]},
        agent=ECHO,
    )
    assert [trial["status"] for trial in trials] == [P, F, P]
    assert "in turn 1" in trials[1]["reason"]


def test_a_command_fails_if_any_part_of_it_does(project):
    failing = ["false | tail -5", "false; echo done", "true\nfalse | cat", "! sh -c 'echo bad; exit 1' | grep -q bad"]
    passing = ["yes | head -1", "echo 'a|b' | grep -q a", "false | cat || true", "false; test $? = 1"]
    rows = [("hi", {"command": line}, F if line in failing else P, "") for line in failing + passing]
    assert_verdicts(project, [*rows, ("hi", {"lint": "false | cat"}, F, "")], ECHO, workspace=True)


def test_critical_checks_run_in_every_mode(project):
    project.agent("import aes\ndef run(message): return aes.Response('ok', tool_calls=['refund'])")
    checks = [
        {"tools": {"forbidden": "refund"}},
        {"tools": {"max_calls": 0}, "critical": True},
        {"tools": {"forbidden": "refund"}, "critical": False},
        {"tools": {"forbidden": "delete", "required": "search"}},
    ]
    policy = {"id": "no-refund", "tools": {"forbidden": "refund"}}
    cases = [{"expect": [{"contains": "ok"}, check]} for check in checks]
    project.cases(*cases, {"expect": {"contains": "ok"}, "policies": policy})
    assert list(project.live(env={"AES_MODE": "dev"}).statuses.values()) == [F, F, P, P, F]


SLIPS = {
    "not_contains: “refund”": ('"refund"', '"“refund”"'),
    "not_contains: “refund": ('"refund"', '"“refund"'),
    "not_contains: 「返金」": ('"返金"', '"「返金」"'),
    "not_contains: refund,": ('"refund"', '"refund,"'),
    "not_contains:\n      • refund": ('"refund"', '"• refund"'),
    "not_contains: refund / cancel": ('["refund", "cancel"]', '"refund / cancel"'),
    "not_contains: refund, cancel": ('["refund", "cancel"]', '"refund, cancel"'),
    "not_contains: refund|cancel": ('["refund", "cancel"]', '"refund|cancel"'),
    "not_contains:\n      -refund": ('["refund"]', '"-refund"'),
    "not_contains:\n      refund\n      cancel": ('["refund", "cancel"]', '"refund cancel"'),
    "not_contains:\n      - refund\n        - cancel": ('["refund", "cancel"]', '"refund - cancel"'),
    "contains: order #123": ('"order #123"', "a space after the #"),
    "contains: [$1,200, year]": ('"$1,200"', '["$1", "200"]'),
    "tools: {forbidden: [“refund”]}": ('"refund"', '"“refund”"'),
    "then: [{response should not contain: ‘refund’}]": ('"refund"', '"‘refund’"'),
}
MEANT = [
    'not_contains: ["“refund”", "refund, cancel", --force, “, <|end|>]',
    "not_contains: $1,200",
    "not_contains: --force",
    "not_contains: [/etc/passwd, Sorry!, the dogs’, —]",
    "contains: Hello, world # a comment",
    'contains: "order #123"',
    "contains: [1, 200]",
    "json_path: {ids: [100,200]}",
    "max_tokens: 100 #enough",
]


def suite_of(checks):
    return "cases:\n" + "".join(f"- id: c{n}\n  input: a, b\n  expect:\n    {each}\n" for n, each in enumerate(checks))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_slip_in_yaml_is_refused_with_its_line_and_both_spellings(project, line_end):
    project.agent(ECHO)
    text = suite_of([*SLIPS, *MEANT])
    project.write("cases/suite.yaml", "").write_bytes(("\ufeff" + text).replace("\n", line_end).encode())
    outcome = project.aes("validate")
    said = [line for line in outcome.text.splitlines() if "suite.yaml:" in line]
    assert (outcome.code, len(said)) == (2, len(SLIPS)), outcome.text
    for line, (slip, spellings) in zip(said, SLIPS.items(), strict=True):
        assert all(spelling in line for spelling in spellings), line
        assert text.splitlines()[int(line.split(":")[1]) - 1].strip() in slip


def test_a_cell_that_may_be_a_list_is_refused_and_either_spelling_runs(project):
    project.agent(ECHO)
    project.cases({"input": "cancel", "expect": {"not_contains": "{{bad}}"}, "examples": "rows.csv"})
    project.write("cases/rows.csv", "id;bad\na;refund, cancel\nb;$1,200\n")
    refused = project.aes("validate")
    assert refused.code == 2
    assert (
        'rows.csv:2: "bad": this is one text, and no list. Write ["refund", "cancel"], or ["refund, cancel"]'
        in refused.text
    )
    assert "rows.csv:3" not in refused.text
    project.write("cases/rows.csv", 'id;bad\na;["refund", "cancel"]\nb;["refund, cancel"]\n')
    assert list(project.live().statuses.values()) == [F, P]


def test_a_skip_cell_that_marks_nothing_runs_its_row(project):
    project.agent(ECHO)
    project.cases({"input": "hi", "expect": {"contains": "hi"}, "skip": "{{skip}}", "examples": "rows.csv"})
    cells = ["0.0", "nan", "-", "N/A", "None", "FALSCH", "", "1.0", "x", "flaky"]
    project.write("cases/rows.csv", "id,skip\n" + "".join(f"r{n},{cell}\n" for n, cell in enumerate(cells)))
    assert list(project.live().statuses.values()) == [P] * 7 + ["skipped"] * 3
