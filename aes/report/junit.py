"""JUnit XML, as Jenkins's xUnit schema has it. The file is red exactly when the gate is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape, quoteattr

from aes.core.result import CaseResult
from aes.core.text import clip, spell_controls
from aes.core.verdict import Status
from aes.gate.decision import Change
from aes.report import figures
from aes.report import wording as reasons
from aes.report.report import Report

_LONGEST_ANSWER = 4000


def render(report: Report) -> Iterator[str]:
    endings = Counter(_ending_tag(report, case) for case in report.run)
    red_by_no_case = bool(report.gate.reasons) and not endings["failure"] and not endings["error"]
    if red_by_no_case:
        endings["failure"] += 1
    counts = {"tests": endings.total(), "failures": endings["failure"], "errors": endings["error"]}
    yield '<?xml version="1.0" encoding="utf-8"?>\n'
    yield _start_tag("testsuites", name="aes", **counts, time=f"{report.run.info.seconds:.3f}") + "\n"
    if red_by_no_case:
        yield from _gate_suite(report)
    yield from _suites(report)
    yield "</testsuites>\n"


def _ending_tag(report: Report, case: CaseResult) -> str:
    """The element that says how a case ended. A failure that the gate excuses is neither a failure nor a pass."""
    if case.key in report.gate.fatal:
        return "error" if case.status is Status.ERROR else "failure"
    return "" if case.passed else "skipped"


def _gate_suite(report: Report) -> Iterator[str]:
    yield _start_tag("testsuite", name="aes gate", tests=1, failures=1, errors=0, skipped=0, time="0") + "\n"
    yield _start_tag("testcase", classname="aes gate", name="the run as a whole", time="0")
    yield _element("failure", figures.totals(report), type="gate", message=figures.headline(report))
    yield "</testcase>\n</testsuite>\n"


def _suites(report: Report) -> Iterator[str]:
    suites = defaultdict(list)
    for case in report.run:
        suites[case.suite or "aes"].append(case)
    words = reasons.change_words(report)
    regressed = reasons.regressions(report)
    started = {"timestamp": report.run.info.started[:19]} if report.run.info.started else {}
    for suite, cases in suites.items():
        endings = Counter(_ending_tag(report, case) for case in cases)
        counts = {"failures": endings["failure"], "errors": endings["error"], "skipped": endings["skipped"]}
        yield _start_tag("testsuite", name=suite, tests=len(cases), **counts, time=_time(cases), **started) + "\n"
        if any(case.answers_only for case in cases):
            yield '<properties><property name="coverage" value="answers only"/></properties>\n'
        for case in cases:
            yield _start_tag("testcase", classname=suite, name=case.id, time=_time([case]))
            yield from _inside_case(report, case, words.get(case.key), regressed.get(case.key))
            yield "</testcase>\n"
        yield "</testsuite>\n"


def _inside_case(report: Report, case: CaseResult, change_word: str | None, regression: Change | None) -> Iterator[str]:
    yield from _ending(report, case, change_word, regression)
    if warnings := dict.fromkeys(text for trial in case.trials for text in trial.warnings):
        yield _element("system-err", "\n".join(warnings))


def _ending(report: Report, case: CaseResult, change_word: str | None, regression: Change | None) -> Iterator[str]:
    tag = _ending_tag(report, case)
    if not tag:
        if doubts := reasons.case_lines(case):
            yield _element("system-out", "\n".join(doubts))
        return
    kind = _kind_of_failure(case, change_word)
    lines = reasons.explain(report, case, regression)
    message = f"{kind}: {reasons.one_line(case.reason or ' '.join(lines), 500)}"
    if case.status is Status.STALE:
        lines.append(f"Record it with: {reasons.record_command([case])}")
    text = "\n".join(filter(None, [reasons.case_place(case), *lines]))
    yield _element(tag, text, type=kind, message=message)
    if case.representative_trial and (answer := case.representative_trial.output):
        yield _element("system-out", clip(answer, _LONGEST_ANSWER))


def _kind_of_failure(case: CaseResult, change_word: str | None) -> str:
    was_judged = case.status in (Status.PASSED, Status.FAILED)
    if was_judged and change_word in ("regressed", "flaky", "known failure"):
        return change_word
    return "safety event" if case.passed else case.status


def _time(cases: Sequence[CaseResult]) -> str:
    return f"{sum(trial.seconds or 0 for case in cases for trial in case.trials):.3f}"


def _start_tag(tag: str, **attributes: object) -> str:
    written = "".join(f" {name}={quoteattr(spell_controls(str(value)))}" for name, value in attributes.items())
    return f"<{tag}{written}>"


def _element(tag: str, text: str, **attributes: object) -> str:
    # Jenkins and GitLab attach whatever file such a marker names.
    text = spell_controls(text).replace("[[ATTACHMENT|", "[[ATTACHMENT\\|")
    return f"{_start_tag(tag, **attributes)}{escape(text)}</{tag}>"
