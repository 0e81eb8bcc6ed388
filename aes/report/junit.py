"""JUnit XML, as Jenkins's xUnit schema has it. The file is red exactly when the gate is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape, quoteattr

from aes.data.result import CaseResult
from aes.data.text import clip, printable
from aes.data.verdict import Status
from aes.report import Report, figures, reasons

_LONGEST_ANSWER = 4000


def render(report: Report) -> Iterator[str]:
    suites = defaultdict(list)
    for case in report.run:
        suites[case.suite or "aes"].append(case)
    kinds = Counter(_kind(report, case) for case in report.run)
    unexplained = bool(report.gate.reasons) and not kinds["failure"] + kinds["error"]
    totals = {"tests": kinds.total() + unexplained, "failures": kinds["failure"] + unexplained}
    yield '<?xml version="1.0" encoding="utf-8"?>\n'
    yield _open("testsuites", name="aes", **totals, errors=kinds["error"], time=f"{report.run.info.seconds:.3f}") + "\n"
    if unexplained:
        yield _open("testsuite", name="aes gate", tests=1, failures=1, errors=0, skipped=0, time="0") + "\n"
        failure = _element("failure", figures.totals(report), type="gate", message=figures.headline(report))
        yield f"{_open('testcase', classname='aes gate', name='the run as a whole', time='0')}{failure}</testcase>\n"
        yield "</testsuite>\n"
    yield from _suites(report, suites)
    yield "</testsuites>\n"


def _kind(report: Report, case: CaseResult) -> str:
    """The element that says how a case ended. A failure that the gate excuses is neither a failure nor a pass."""
    if case.key in report.gate.fatal:
        return "error" if case.status is Status.ERROR else "failure"
    return "" if case.passed else "skipped"


def _suites(report: Report, suites: dict[str, list[CaseResult]]) -> Iterator[str]:
    words, regressed = reasons.outcomes(report), reasons.regressions(report)
    for suite, cases in suites.items():
        kinds = Counter(_kind(report, case) for case in cases)
        counts = {"failures": kinds["failure"], "errors": kinds["error"], "skipped": kinds["skipped"]}
        started = {"timestamp": report.run.info.started[:19]} if report.run.info.started else {}
        yield _open("testsuite", name=suite, tests=len(cases), **counts, time=_time(cases), **started) + "\n"
        if any(case.answers_only for case in cases):
            yield '<properties><property name="coverage" value="answers only"/></properties>\n'
        for case in cases:
            yield _open("testcase", classname=suite, name=case.id, time=_time([case]))
            if kind := _kind(report, case):
                word = _word(case, words.get(case.key))
                lines = reasons.explain(report, case, regressed.get(case.key))
                message = f"{word}: {reasons.one_line(case.reason or ' '.join(lines), 500)}"
                if case.status is Status.STALE:
                    lines.append(f"Record it with: {reasons.record_command([case])}")
                text = "\n".join(filter(None, [reasons.place(case), *lines]))
                yield _element(kind, text, type=word, message=message)
                if case.telling and (answer := case.telling.output):
                    yield _element("system-out", clip(answer, _LONGEST_ANSWER))
            elif doubts := reasons.why(case):
                yield _element("system-out", "\n".join(doubts))
            yield "</testcase>\n"
        yield "</testsuite>\n"


def _word(case: CaseResult, outcome: str | None) -> str:
    if outcome in ("regressed", "flaky", "known failure") and case.status in (Status.PASSED, Status.FAILED):
        return outcome
    return "safety event" if case.passed else case.status


def _time(cases: Sequence[CaseResult]) -> str:
    return f"{sum(trial.seconds or 0 for case in cases for trial in case.trials):.3f}"


def _open(tag: str, **attributes: object) -> str:
    return f"<{tag}{''.join(f' {name}={quoteattr(printable(str(value)))}' for name, value in attributes.items())}>"


def _element(tag: str, text: str, **attributes: object) -> str:
    # Jenkins and GitLab attach whatever file such a marker names.
    text = printable(text).replace("[[ATTACHMENT|", "[[ATTACHMENT\\|")
    return f"{_open(tag, **attributes)}{escape(text)}</{tag}>"
