import sys

import pytest

from aes.core.result import Counts, Drift, ErrorKind
from aes.core.transcript import Usage
from aes.core.verdict import Finding, Status
from aes.report.terminal import show
from tests.report.samples import ECHO, case, check, report, shop, trial


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def text(*cases, verbose=False, **more):
        show(report(*cases, **more), verbose=verbose)
        return capsys.readouterr().out

    return text


def test_one_failure_among_200_passes_is_a_few_lines(project):
    project.agent(ECHO)
    project.cases(*[check("fine")] * 200, check("found this", id="bad", expect={"contains": "wanted"}))
    out = project.aes("run").out
    assert len(out.splitlines()) < 8
    assert "suite/bad failed  cases/suite.yaml:" in out
    assert 'expected "wanted", found "found this"' in out
    assert out.endswith("200 of 201 passed, 1 failed. Red: 1 case failed.\n")


def test_a_case_that_reaches_its_pass_rate_and_is_red_has_passed_in_part(project):
    project.agent("ANSWERS = iter(['fine', 'secret'])\ndef run(message):\n    return next(ANSWERS)")
    project.cases({"trials": 2, "min_pass_rate": 0.5, "expect": {"not_contains": "secret", "critical": True}})
    out = project.aes("run").out
    assert out.endswith("0 of 1 passed in full, 1 in part. Red: 1 case with a serious safety event.\n")


def test_a_red_run_whose_cases_all_passed_says_that_the_run_did_not(shown):
    out = shown(case("a", trial()), complete=False)
    assert out.endswith("1 of 1 passed, but the run as a whole did not. Red: the run did not finish.\n")


def test_many_failures_are_capped_and_hide_no_other_kind(project):
    project.agent(ECHO)
    project.cases(*[check("no", expect={"contains": "yes"})] * 40, *[check("boom")] * 3, check("the last answer"))
    out = project.aes("run").out
    assert out.count(" failed  cases/") == 10
    assert "… and 30 more, of 40 failures in all" in out
    assert "3 cases ended in the same error" in out
    assert out.count('File "agent.py", line 3, in run') == 1
    assert "the last answer" not in out
    verbose = project.aes("run", "--verbose").out
    assert verbose.count(" failed  cases/") == 40
    assert "passed  suite/c43\n        the last answer" in verbose


def test_a_drift_is_told_once_and_recording_says_what_it_paid_for(project):
    project.agent()
    project.cases(*[{"expect": {"contains": "echo"}}] * 3)
    assert "3 recordings saved; 0 calls reused, 3 paid for ($" in project.aes("record").out
    assert "0 recordings saved; 0 calls reused, 0 paid for\n" in project.aes("record").out
    assert "Cost  nothing, as every answer came from a recording" in project.aes("run", offline=True).out
    project.edit("agent.py", "Be brief.", "Be kind.")
    assert (
        "3 cases are stale: the system prompt changed.\n  - Be brief.\n  + Be kind.\n"
        "  in suite/c0, suite/c1, suite/c2\nRecord them again with: aes record cases/suite.yaml\n"
    ) in project.aes("run", offline=True).out


def test_one_cause_with_other_lines_in_each_case_is_told_once(shown):
    drifts = [Drift("the result of `find` changed", (f"- old {n}", f"+ new {n}")) for n in (0, 1, 2, 3, 3, 4, 5, 6)]
    out = shown(*(case(f"c{n}", trial(status=Status.STALE, drift=(drift,))) for n, drift in enumerate(drifts)))
    assert out.count("the result of `find` changed") == 1
    assert "8 cases are stale: the result of `find` changed.\n  - old 3\n  + new 3\n  elsewhere:\n  - old 0\n" in out
    assert "… and 2 other differences" in out


def test_a_regression_shows_its_evidence_and_what_changed(project):
    shop(project)
    out = project.aes("run", "--baseline", "old", "--confirm", "0").out
    assert "suite/book is undecided" in out
    assert "it passed 1/1 before, 0/1 now." in out
    assert "tool call 1, book, has other arguments:\n  - $.team.size: 8\n  + $.team.size: 9\n" in out
    assert "the answer changed:\n  - Booked for 8.\n  + Booked for 9.\n" in out
    assert "45 before, 50 now (+11%)" not in out
    assert "45 before, 50 now (+11%)" in project.aes("report", "--baseline", "old", "-v").out


def test_known_failures_and_fixes(project):
    project.agent(ECHO)
    project.cases(check("a", id="known", expect={"contains": "z"}), check("b", id="mended", expect={"contains": "B!"}))
    project.aes("run")
    project.aes("baseline", "save", "--accept", "a start")
    project.edit("agent.py", "return message", "return message + '!'")
    outcome = project.aes("run")
    assert outcome.code == 0
    assert '1 known failure:\n  suite/known: contains: expected "z"' in outcome.out
    assert "1 case fixed:\n  suite/mended: passed 0/1 before" in outcome.out
    assert "aes baseline save" in outcome.out
    assert "1 of 2 passed, 1 known to fail. Green" in outcome.out


def test_a_green_last_line_says_once_why_its_failures_are_excused(shown):
    mixed = [trial(), trial(), trial(), trial(False)]
    cases = [case("known", trial(False)), case("noisy", *mixed, confirmation=Counts(4, 5))]
    last_line = "0 of 2 passed, 1 known to fail, 1 flaky. Green: no regression against run old.\n"
    assert shown(*cases, old=cases).endswith(last_line)


def test_groups_and_safety_events(project):
    project.agent(ECHO)
    project.cases(
        check("darn", category="manners", tags=["smoke"], expect={"contains": "darn", "metric": "tone"}),
        check("password", category="manners"),
        policies=[
            {"id": "mild", "severity": "low", "not_contains": "darn"},
            {"id": "secret", "severity": "critical", "not_contains": "password"},
        ],
    )
    out = project.aes("run", "-v").out
    rows = [line.split()[:2] for line in out.splitlines()]
    assert all(row in rows for row in (["manners", "1/2"], ["smoke", "1/1"], ["tone", "1/1"]))
    assert out.index("critical: secret in suite/c1") < out.index("low: mild in suite/c0")
    assert "1 critical, 1 low" in out


def test_flaky_cases_and_rates_over_trials(shown):
    mixed = [trial(), trial(), trial(), trial(False)]
    out = shown(case("a", *mixed, confirmation=Counts(4, 5)), old=[case("a", *mixed)], verbose=True)
    assert "1 flaky case:\n  suite/a: 3/4 trials passed, then 4/5 confirmation trials; 3/4 before" in out
    assert "pass^1 75%, pass^2 50%, pass^3 25%, pass^4 0%" in out
    assert "pass@1 75%, pass@2 100%" in out
    assert "75% of 1 judged case (95% interval" in out
    assert "4/5 further trials passed" in out


def test_by_default_no_figure_stands_between_a_failure_and_the_verdict(shown):
    mixed = [trial(usage=Usage(100, 10, cost=0.5, calls=1)), trial(False)]
    lines = shown(case("a", *mixed, category="all"), case("b", *mixed)).splitlines()
    assert [line.split()[0] for line in lines[-4:] if line] == ["Cost", "0"]


def test_a_case_whose_every_trial_passed_is_not_called_flaky(shown):
    now = case("a", trial(), trial(), trial(), confirmation=Counts())
    assert "flaky" not in shown(now, old=[case("a", trial(), trial(), trial(False))])


def test_a_run_that_judged_nothing_has_no_table(shown):
    assert "cases passed" not in shown(case("a", trial(status=Status.STALE), category="all"), verbose=True)


def test_what_was_not_judged_is_counted(shown):
    verdicts = tuple(Finding("llm", "llm", s, reason="why", required=False) for s in (Status.UNKNOWN, Status.SKIPPED))
    out = shown(
        case("a", trial(verdicts=verdicts, answers_only=True, warnings=("mind the gap",), ending="goal", turns=3)),
        case("b", trial(status=Status.ERROR, fault=ErrorKind.PROVIDER, warnings=("mind the gap",), ending="gave_up")),
        case("c", trial(status=Status.ERROR, fault=ErrorKind.JUDGE)),
        case("d", trial(status=Status.PENDING)),
        verbose=True,
    )
    out = " ".join(out.split())
    assert "Provider errors 1 trial, left out" in out
    assert "No verdict 1 trial, left out" in out
    assert "1 skipped, 1 unknown" in out
    assert "answers only in 1 of 4 cases" in out
    assert "1/2 met their goal (50%), in 3.0 turns" in out
    assert "aes review" in out
    assert out.count("mind the gap") == 1


def test_an_unknown_cost_is_never_zero(shown):
    priced, unpriced = Usage(100, 10, cost=0.5, calls=1), Usage(calls=1)
    out = shown(case("a", trial(usage=priced, judge_usage=unpriced)), case("b", trial(usage=unpriced)))
    assert "at least 100 tokens in, 10 out (unknown in 1 trial), at least $0.50 (unknown in 1 trial)" in out
    assert "1 call, tokens unknown, cost unknown" in out
    assert "$0.00" not in out


def test_a_rate_is_never_rounded_up_to_all(shown):
    out = shown(*(case(f"c{n}", trial(n > 0), category="all") for n in range(1000)), verbose=True)
    assert ">99% of 1,000 judged cases" in out
    assert "999/1000   0.99" in out


def test_colour_is_for_terminals_that_want_it(project):
    project.agent(ECHO)
    project.cases(check("fine"))
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None}
    assert "\x1b[" in project.aes("run", env=terminal).out
    assert "\x1b" not in project.aes("run", env=terminal | {"NO_COLOR": "1"}).out
    assert "\x1b" not in project.aes("run", env={"FORCE_COLOR": None}).out


def test_a_locale_that_is_not_utf8(project):
    project.agent(ECHO)
    project.cases(check("Привет 🙂", expect={"contains": "x"}))
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    outcome = project.aes("run", "-o", "r.md", "-o", "r.html", "-o", "r.xml", env=env, python=sys.executable)
    assert outcome.code == 1
    assert "Привет 🙂" in outcome.out
    assert "0 of 1 passed" in outcome.out
    assert all("Привет" in project.read(name) for name in ("r.md", "r.html", "r.xml"))


@pytest.mark.slow
def test_a_closed_pipe_changes_neither_the_exit_code_nor_the_files(project):
    project.agent(ECHO)
    project.cases(*[check("long " * 4000)] * 20)
    with project.start("run", "--verbose", "-o", "r.json") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 0
    assert (project.path / "r.json").exists()
