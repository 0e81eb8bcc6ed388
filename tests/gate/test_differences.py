import pytest
from msgspec.structs import replace

from aes.core.result import ErrorKind
from aes.core.text import dumps
from aes.core.transcript import ToolCall, Transcript, Turn, Usage
from aes.core.verdict import SafetyEvent, Severity, Status
from aes.gate.differences import OldAndNew, behaviour_changes, usage_change
from tests.report.samples import case, trial

FIND = ToolCall("find", {"q": "a"})


def calling(*calls):
    return case("a", trial(detail=dumps(Transcript((Turn("q", "a", tool_calls=calls),)))))


def told(old, new):
    return [line for shift in behaviour_changes(old, new) for line in (shift.what, *shift.lines)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([ToolCall("f", {"a": 1, "b": 2}, id="x")], [ToolCall("f", {"b": 2, "a": 1}, id="y")], []),
        ([FIND], [FIND, ToolCall("pay")], ["tool call 2 is new", "+ pay()"]),
        ([FIND], [], ["tool call 1 is no longer made", '- find({"q": "a"})']),
        ([FIND, FIND], [ToolCall("pay")], ["tool call 1 is to another tool", '- find({"q": "a"})', "+ pay()"]),
        (
            [ToolCall("f", {"__a": [1, 2], "gone": None})],
            [ToolCall("f", {"__a": [1, "2"], "new": 0})],
            ["tool call 1, f, has other arguments", "- $.__a[1]: 2", '+ $.__a[1]: "2"', "- $.gone: null", "+ $.new: 0"],
        ),
        ([FIND], [ToolCall("find", "{cut")], ["tool call 1, find, has other arguments", '- {"q": "a"}', "+ {cut"]),
        (
            [ToolCall("f", result="yes", answered=True)],
            [ToolCall("f", result="no", answered=True)],
            ["tool call 1, f, has another result", "- yes", "+ no"],
        ),
    ],
)
def test_the_first_tool_call_that_differs(old, new, expected):
    assert told(calling(*old), calling(*new)) == expected


def test_the_answer_verdicts_and_safety_events():
    breach = (SafetyEvent("leak", Severity.HIGH, 1, "it"),)
    assert told(case("a", trial(True, "same\nold")), case("a", trial(False, "same\nnew", safety_events=breach))) == [
        *("the answer changed", "- old", "+ new"),
        "contains: passed before, failed now",
        "policy leak (high) is newly breached",
    ]


def test_no_check_is_new_beside_a_trial_that_has_no_verdicts():
    assert told(case("a", replace(trial(True, "x"), verdicts=())), case("a", trial(False, "x"))) == []


def test_among_several_trials_the_new_behaviour_is_shown():
    old, new = case("a", trial(True, "x"), trial(True, "x")), case("a", trial(True, "x"), trial(True, "y"))
    assert told(old, new) == ["the answer changed", "- x", "+ y"]


def test_a_stale_case_has_no_behaviour_to_compare():
    assert told(case("a", trial()), case("a", trial(answer="", status=Status.STALE))) == []


def test_effort_ignores_added_cases_and_trials_and_keeps_unknown_unknown():
    priced, unpriced = trial(usage=Usage(100, 10, cost=1.0, calls=1), seconds=2), trial(usage=Usage(100, 20, calls=1))
    old = case("a", priced)
    found = usage_change({old.key: old}, [case("a", unpriced, unpriced), case("added", priced)])
    assert (found.cases, found.input_tokens, found.output_tokens) == (1, OldAndNew(100, 100), OldAndNew(10, 20))
    assert (found.cost, found.seconds) == (OldAndNew(1.0, None), OldAndNew(2, None))


def test_effort_leaves_out_trials_that_were_cut_short_or_of_which_nothing_is_known():
    whole = trial(usage=Usage(100, 10, cost=1.0, calls=1), seconds=2)
    refused = trial(status=Status.ERROR, fault=ErrorKind.CRASH, seconds=0.1)
    old = [case("a", whole), case("b", whole), case("unrecorded", trial())]
    found = usage_change(
        {c.key: c for c in old}, [case("a", whole, refused), case("b", refused), case("unrecorded", whole)]
    )
    assert (found.cases, found.input_tokens, found.seconds) == (1, OldAndNew(100, 100), OldAndNew(2, 2))
