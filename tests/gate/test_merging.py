"""Seeded properties of joining two baselines, as the gate sees them."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from aes.core.result import CaseResult, Counts, Run, RunInfo, Source, Trial
from aes.core.verdict import SafetyEvent, Severity, Status
from aes.gate.baseline import Baseline, entry_of, join_lines, stricter_entry
from aes.gate.decision import decide

KEY = ("suite", "case")


@st.composite
def results(draw):
    trials = []
    for failing in draw(st.lists(st.sampled_from([(), (), ("a",), ("b",), ("a", "b")]), min_size=1, max_size=3)):
        status = Status.FAILED if failing else Status.PASSED
        policies = draw(st.sampled_from([(), (), (), ("rude",), ("leaks",)]))
        events = tuple(SafetyEvent(policy, Severity.HIGH, 1, "") for policy in policies)
        trials.append(Trial(status, Source.REPLAY, failing=failing, safety_events=events))
    status = Status.FAILED if any(trial.failing for trial in trials) else Status.PASSED
    confirmation = draw(st.sampled_from([None, Counts(), Counts(9, 10), Counts(1, 10)]))
    takes = draw(st.sampled_from(["x", "y"]))
    return CaseResult(*KEY, status, trials=tuple(trials), takes=takes, confirmation=confirmation)


LINES = st.just({}) | results().map(lambda result: {KEY: entry_of(result)})


def is_green(lines, result):
    return not decide(Run(RunInfo("run"), [result]), Baseline("the baseline", lines)).exit_code


@given(LINES, LINES, LINES, st.lists(results(), min_size=5, max_size=5))
def test_a_merge_is_green_only_where_one_of_its_sides_is(ours, theirs, base, runs):
    joined, _ = join_lines(ours, theirs, base, stricter_entry)
    for result in runs:
        assert not is_green(joined, result) or is_green(ours, result) or is_green(theirs, result)


@given(results().map(entry_of), results().map(entry_of))
def test_a_line_that_both_changed_excuses_only_what_both_do(ours, theirs):
    joined = stricter_entry(ours, theirs)
    assert set(joined.failing) == set(ours.failing) & set(theirs.failing)
    assert set(joined.events) == set(ours.events) & set(theirs.events)
    assert joined.sample.rate == max(ours.sample.rate, theirs.sample.rate)


@given(results().map(entry_of))
def test_a_change_that_one_side_alone_made_stands(base):
    for changed in ({}, {KEY: replace(base, accepted="Known.", failing=("c",))}):
        assert join_lines({KEY: base}, changed, {KEY: base}, stricter_entry) == (changed, [])
        assert join_lines(changed, {KEY: base}, {KEY: base}, stricter_entry) == (changed, [])
