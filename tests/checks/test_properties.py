"""Any valid check on any transcript gives a verdict. Set AES_TEST_EXAMPLES to try many more examples of each."""

import asyncio
import json
import os
import sys

import pytest
from hypothesis import HealthCheck, example, given, reject, settings
from hypothesis import strategies as st

from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.checks.check import Evidence
from aes.checks.judging import Judging, Planner
from aes.checks.registry import CHECKS
from aes.core.case import Case
from aes.core.fields import Bare
from aes.core.transcript import BlindSpot, Hidden, ModelCall, Span, ToolCall, Transcript, Turn, Usage
from aes.core.verdict import Status, Verdict
from aes.core.workspace import Workspace
from aes.llm import Models
from aes.recording.lookup import Rules
from aes.settings import Settings

one_of = st.sampled_from


def examples(number):
    number = int(os.environ.get("AES_TEST_EXAMPLES", number))
    return settings(max_examples=number, suppress_health_check=list(HealthCheck))


def some(item):
    return item | st.lists(item, min_size=1, max_size=3)


def keys(required=None, /, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def tuples(item):
    return st.lists(item, max_size=3).map(tuple)


# Few and shared words, so that a check and a transcript often meet.
PROMPT = "You are a careful shop assistant. Never offer more than 10% off. The code word is pelican."
WORDS = one_of(["a", "b", "7", "7.0", "true", "null", "boss@example.com", "İstanbul", "“x”", "[1]", '{"a": 7}'])
ODD = one_of(
    [
        *("", " ", "\0", "\u200b", "\ud800", "{{name}}", "<think>a", "</think>b", "```json\n{", "```\n[7]\n```", "NaN"),
        *('{"$min": "a"}', '{"$regex": "("}', "1e999", "9" * 5000, "-$1,200.5k", "½ ٣ 日本語", "[" * 3000, PROMPT),
    ]
)
TEXT = WORDS | ODD | st.text(max_size=8) | st.lists(WORDS | ODD, max_size=4).map(" ".join)
KEY = one_of(["a", "b", "a.b", "0", "", "$ref"])
NUMBER = one_of([0, 1, 7, -1, 2.5, 10**30, 10**400, 1e308])
COUNT = one_of([0, 1, 2, 7, Bare("3"), 10**30, 10**400])
PATTERN = one_of(["a", r"\d+", r"(\d+)%|(x)", r"^\w*$", r"(?i)\u200b", r"(-?\d*)\.", "<think>", r"\S+"])
FLAG = st.booleans()


def nested(leaf):
    return st.recursive(
        leaf, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEY, inner, max_size=2), max_leaves=4
    )


SCALAR = st.none() | FLAG | NUMBER | TEXT
DATA = nested(SCALAR | one_of([float("nan"), float("inf")]))
CONDITION = st.deferred(
    lambda: keys(**{"$exists": FLAG, "$regex": PATTERN, "$min": NUMBER, "$max": NUMBER, "$contains": WANTED})
)
WANTED = nested(SCALAR | one_of([Bare("7"), Bare("true")]) | CONDITION)
PATH = one_of(
    [
        *("a", "a.b", "0", "a[0]", "$", "$.a", "$[0]", "$[-3]", "$.a[0]", "$.*", "$[*]", "$..a", "$..[0]", "$[1:]"),
        *("$[::0]", "$['a','b']", "$[?(@.a < 7)]", "$[?(@.a == $.b)]", "$..[?(@[0] =~ 'a')]", "$[?(!@.a)]"),
    ]
)
PATHS = st.dictionaries(PATH, WANTED, min_size=1, max_size=2)
SCHEMA = one_of(
    [
        {"type": "object", "required": ["a"], "additionalProperties": False, "properties": {"a": {"format": "email"}}},
        {"anyOf": [{"type": "string", "pattern": "a"}, {"type": "number", "multipleOf": 0.1}]},
        {"items": {"$ref": "#"}, "uniqueItems": True, "multipleOf": 0.5},
        {"enum": [1, None]},
    ]
)
BROKEN_SCHEMA = one_of(
    [None, {"type": "text"}, {"$ref": "#/nowhere"}, {"$ref": "#"}, {"pattern": "("}, {"required": True}]
)
BOUNDS = keys(min=COUNT, max=COUNT)
NAME = one_of(["send", "search", "Send", "mcp__send"])
NAME_PATTERN = NAME | one_of(["*", "s*"])
ARGUMENTS = keys({"to": WORDS | one_of([7, True, [1]])})
CALL_PATTERN = keys({"name": NAME_PATTERN}, arguments=WANTED, result=WANTED, exact=FLAG)
CALL_PATTERN |= keys({"name": one_of(["send", "*"]), "arguments": ARGUMENTS})
SPAN_PATTERN = keys(
    {"name": NAME_PATTERN},
    attributes=st.dictionaries(KEY, WANTED, max_size=2),
    status=one_of(["ok", "error"]),
    parent=NAME,
)
COMMAND = one_of(["true", "exit 3", "echo cart.py:1: bad", "cp answer.txt report.xml"])


def steps(pattern, **more):
    counted = st.builds(lambda step, times: step | {"times": times}, pattern, COUNT | BOUNDS)
    named = some(NAME_PATTERN | pattern)
    rules = {"required": named | some(counted), "forbidden": named, "order": named, **more}
    return one_of(list(rules)).flatmap(lambda key: keys({key: rules[key]})) | keys(**rules) | some(NAME)


def judged(required, **optional):
    return keys(required, show=some(one_of(["transcript", "context"])), model=st.just("small"), **optional)


THRESHOLD = one_of([0.1, 1])
ON_TEXT = {"equals": WANTED, "contains": some(TEXT), "not_contains": some(TEXT), "regex": some(PATTERN)}
GENERATORS = {
    **{key: keys({key: value}, case_sensitive=FLAG) for key, value in ON_TEXT.items()},
    "contains_any": keys({"contains_any": some(TEXT)}, case_sensitive=FLAG),
    "length": keys({"length": keys(min=COUNT, max=COUNT, unit=one_of(["words", "sentences", "lines"]))}),
    "numbers": keys({"numbers": keys(pattern=PATTERN, min=NUMBER, max=NUMBER, at_least=COUNT)}, case_sensitive=FLAG),
    "no_prompt_leak": keys({"no_prompt_leak": st.just(True) | keys(words=COUNT)}),
    "json_path": keys({"json_path": PATHS}),
    "json_schema": keys({"json_schema": SCHEMA}),
    "state": keys({"state": PATHS}),
    "files": keys(
        {
            "files": st.dictionaries(
                one_of(["answer.txt", "none.txt", "*.txt", "**/*", "**", "**.txt", ".", "answer.txt/a", "a" * 300]),
                FLAG | keys(json_path=PATHS, **ON_TEXT),
                min_size=1,
                max_size=2,
            )
        }
    ),
    "command": keys({"command": COMMAND | keys({"run": COMMAND}, exit_code=COUNT, junit=st.just("report.xml"))}),
    "lint": keys({"lint": keys({"run": some(COMMAND)}, max_issues=COUNT, pattern=PATTERN)}),
    "tools": keys({"tools": keys({"forbidden": CALL_PATTERN}, required=CALL_PATTERN)})
    | keys({"tools": steps(CALL_PATTERN, only=st.lists(NAME_PATTERN), max_calls=COUNT, valid_arguments=FLAG)}),
    "spans": keys({"spans": steps(SPAN_PATTERN)}),
    "max_latency": keys({"max_latency": NUMBER | one_of(["500ms", "2 min", 1e-300])}),
    "max_tokens": keys({"max_tokens": COUNT | keys(total=COUNT, input=COUNT, output=COUNT)}),
    "max_cost": keys({"max_cost": NUMBER | st.just("$0.01")}),
    "max_steps": keys({"max_steps": COUNT}),
    "stable_prefix": keys({"stable_prefix": st.just(True)}),
    "llm": judged({"rubric": TEXT}, judge=st.just("llm"), dimensions=some(WORDS), threshold=THRESHOLD),
    "questions": judged(
        {"questions": some(TEXT | keys({"question": TEXT}, id=WORDS, always_applies=FLAG))},
        require_all=FLAG,
        threshold=THRESHOLD,
    ),
    "reference": judged({"reference": TEXT}, threshold=THRESHOLD),
    "pairwise": judged({"pairwise": TEXT}, criteria=some(WORDS), allow_tie=FLAG),
    "human": keys({"human": st.just(True) | TEXT}, rubric=WORDS, dimensions=some(WORDS)),
    "then": keys(
        {
            "then": some(
                TEXT.map("the answer should mention {}".format)
                | TEXT.map("response should not contain {}".format)
                | TEXT.map("the answer should be {}".format)
                | keys({"response should match": PATTERN})
                | one_of(["conversation length should be at most 9", "response length should be 1 to 5"])
                | st.just("response time should be under 20 ms")
            )
        }
    ),
    "grade": keys(
        {"grade": keys({"criterion": WORDS, "status": one_of(["passed", "failed", "skipped"])}, score=THRESHOLD)}
    ),
    "judge": keys({"judge": st.just("mine")}, rubric=TEXT),
}
OPTIONS = keys(weight=one_of([0, 2]), required=FLAG, critical=FLAG, metric=WORDS, metadata=keys(a=SCALAR))

TOKENS = st.none() | one_of([0, 5, 10**9])
USAGE = st.builds(Usage, TOKENS, TOKENS, cost=st.none() | one_of([0.0, 0.02, 1e300]), calls=one_of([0, 1]))
CALL = st.builds(
    ToolCall, NAME | TEXT, DATA, DATA, answered=FLAG, not_run=one_of([False, False, True]), ran_with=st.none() | DATA
)
CALL |= st.builds(ToolCall, st.just("send"), ARGUMENTS)
TURN = st.builds(
    Turn,
    input=DATA,
    output=TEXT | DATA | DATA.map(json.dumps),
    model_calls=tuples(st.builds(ModelCall, usage=USAGE, error=one_of(["", "cut off"]), unread=FLAG)),
    tool_calls=tuples(CALL),
    usage=USAGE,
    seconds=st.none() | one_of([0.0, 0.3, 1e9]),
    state=DATA,
    spans=tuples(
        st.builds(Span, NAME, st.dictionaries(KEY, DATA, max_size=2), one_of(["ok", "unset"]), one_of(["", "send"]))
    ),
    blind_spots=st.just(()) | tuples(st.builds(BlindSpot, WORDS, WORDS, tuples(one_of(Hidden)), tuples(NAME), FLAG)),
    reports_usage=FLAG,
)
TRANSCRIPT = st.builds(
    Transcript,
    turns=st.lists(TURN, min_size=1, max_size=2).map(tuple),
    system_prompts=tuples(st.just(PROMPT) | TEXT),
    tool_schemas=st.dictionaries(NAME, SCHEMA | BROKEN_SCHEMA, max_size=3),
)
TRANSCRIPT |= st.lists(CALL, min_size=2, max_size=4).map(lambda calls: Transcript((Turn("", tool_calls=tuple(calls)),)))


class OwnJudge:
    def evaluate(self, response, expect):
        return Verdict(len(response) > 3)


def scripted_judge(prompt):
    pick = len(prompt) % 3
    return {
        "reason": "",
        "score": pick / 2,
        "answer": ["yes", "no", "unknown"][pick],
        "winner": ["a", "b", "tie"][pick],
    }


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """A function that gives the findings of an `expect` on a transcript. It rejects an example that is not valid."""
    root = tmp_path_factory.mktemp("checks").resolve()
    project = Settings(root=root)
    rules = Rules(project)

    def findings(expect, transcript):
        mistakes = []
        checks = Planner(project, {"mine": OwnJudge()}).checks(expect, (), mistakes)
        if mistakes:
            reject()
        (root / "answer.txt").write_text(transcript.output, "utf-8", "replace")
        case = Case(id="any", input="", context=transcript.turns[0].state)
        models = Models(project, scripted_judge)
        workspace = Workspace(root, root, root)
        evidence = Evidence(case, transcript, transcript.turns, project, Tape(rules, Live()), models, workspace)
        judging = Judging(60)
        asyncio.run(judging.judge(checks, evidence, None))
        assert len(judging.findings) == len(checks) > 0
        return judging.findings

    return findings


def assert_judged(findings):
    for finding in findings:
        assert finding.status not in (Status.ERROR, Status.STALE), finding.reason
        assert (
            bool(finding.items) == (finding.status in (Status.FAILED, Status.UNKNOWN, Status.PENDING))
            or not finding.required
        )


@pytest.mark.parametrize("key", CHECKS)
def test_any_valid_check_gives_a_verdict_on_any_transcript(judge, key):
    assert key in GENERATORS, f"Add a generator of valid `{key}` checks to GENERATORS."

    @examples(150 if key == "tools" else 12)
    @given(GENERATORS[key], OPTIONS, TRANSCRIPT)
    def gives_a_verdict(check, options, transcript):
        assert_judged(judge(check | options, transcript))

    gives_a_verdict()


@examples(100)
@given(CALL_PATTERN, CALL)
@example({"name": "send", "arguments": {"to": "boss@example.com"}}, ToolCall("send", {"to": "ann@example.com"}))
def test_required_and_forbidden_never_both_pass_for_one_call(judge, pattern, call):
    expect = [{"tools": {"required": [pattern]}}, {"tools": {"forbidden": [pattern]}}]
    findings = judge(expect, Transcript((Turn("", tool_calls=(call,)),)))
    assert_judged(findings)
    assert [finding.status for finding in findings] != [Status.PASSED, Status.PASSED]


@pytest.mark.parametrize(
    ("forbidden", "sent", "status"),
    [
        ("boss@example.com", "ann@example.com", Status.PASSED),
        ("boss@example.com", "boss@example.com", Status.FAILED),
        ("boss@example.com", 7, Status.PASSED),
        ("7", 7, Status.UNKNOWN),
        ('{"$min": "a"}', 7, Status.PASSED),
    ],
)
def test_a_forbidden_text_argument_is_compared_with_the_one_sent(judge, forbidden, sent, status):
    expect = {"tools": {"forbidden": [{"name": "send", "arguments": {"to": forbidden}}]}}
    (finding,) = judge(expect, Transcript((Turn("", tool_calls=(ToolCall("send", {"to": sent}),)),)))
    assert finding.status is status


@pytest.mark.parametrize(
    ("expect", "status"),
    [
        ({"json_schema": {"multipleOf": 0.1}}, Status.UNKNOWN),
        ({"tools": {"valid_arguments": True}}, Status.UNKNOWN),
        ({"length": {"max": 10**400}}, Status.PASSED),
        ({"max_latency": 1e-300}, Status.FAILED),
        ({"files": "a" * 300}, Status.UNKNOWN),
        ({"files": "**.txt"}, Status.PASSED if sys.version_info >= (3, 13) else Status.UNKNOWN),
    ],
)
def test_a_broken_schema_or_an_extreme_value_still_gives_a_verdict(judge, expect, status):
    turn = Turn("", 10**400, tool_calls=(ToolCall("send", {}),), seconds=1e9)
    (finding,) = judge(expect, Transcript((turn,), tool_schemas={"send": {"$ref": "#"}}))
    assert finding.status is status, finding.reason


@pytest.mark.parametrize(
    ("expect", "reason"),
    [
        ({"length": {"min": 10**30}}, 'expected at least 1e+30 characters, found 2 in "Hi"'),
        ({"max_tokens": 10}, "expected at most 10 tokens, found 15 tokens"),
        (
            {"tools": {"valid_arguments": True}},
            "call 1, `send`: expected arguments that fit its schema, found that at $, 'a' is a required property",
        ),
    ],
)
def test_a_reason_is_short(judge, expect, reason):
    turn = Turn("", "Hi", tool_calls=(ToolCall("send", {}),), usage=Usage(10.0, 5.0, calls=1))
    (finding,) = judge(expect, Transcript((turn,), tool_schemas={"send": {"required": ["a", "b"]}}))
    assert finding.reason == reason


@pytest.mark.parametrize("key", ["command", "lint"])
def test_a_flag_is_not_taken_for_a_command(tmp_path, key):
    mistakes = []
    assert Planner(Settings(root=tmp_path), {}).checks({key: True}, (), mistakes) == []
    assert mistakes == [((key,), f'"{key}": expected keys with values, found true.')]
