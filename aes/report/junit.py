"""JUnit XML, as Jenkins's xUnit schema has it. The file is red exactly when the gate is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape, quoteattr

from aes.core.result import CaseResult
from aes.core.text import clip, spell_controls
from aes.core.verdict import JUDGED, Status
from aes.report import wording
from aes.report.describe import decision, totals
from aes.report.report import Report

_LONGEST_ANSWER = 4000
_GATE_SUITE = """\
<testsuite name="aes gate" tests="1" failures="1" errors="0" skipped="0" time="0">
<testcase classname="aes gate" name="the run as a whole" time="0">{}</testcase>
</testsuite>
"""
_ANSWERS_ONLY = '<properties><property name="coverage" value="answers only"/></properties>\n'


def render(report: Report) -> Iterator[str]:
    """The file, one case at a time, so that memory stays flat."""
    run = report.run
    counts = _counts(report, run)
    del counts["skipped"]  # The schema allows it only on a suite.
    gate_suite = ""
    if report.gate.reasons and not report.gate.fatal:
        gate_suite = _GATE_SUITE.format(_element("failure", totals(report), type="gate", message=decision(report)))
        counts.update(tests=1, failures=1)
    yield '<?xml version="1.0" encoding="utf-8"?>\n'
    yield _start_tag("testsuites", name="aes", **counts, time=f"{run.info.seconds:.3f}") + f"\n{gate_suite}"
    suites = defaultdict(list)
    for case in run:
        suites[case.suite or "aes"].append(case)
    started = {"timestamp": run.info.started[:19]} if run.info.started else {}
    for name, cases in suites.items():
        yield _start_tag("testsuite", name=name, **_counts(report, cases), time=_time(cases), **started) + "\n"
        if any(case.answers_only for case in cases):
            yield _ANSWERS_ONLY
        for case in cases:
            inside = "".join(_case_elements(report, case))
            yield f"{_start_tag('testcase', classname=name, name=case.id, time=_time([case]))}{inside}</testcase>\n"
        yield "</testsuite>\n"
    yield "</testsuites>\n"


def _ending(report: Report, case: CaseResult) -> str:
    """The tag that says how a case ended, or none for a pass. A failure that the gate excuses is `skipped`."""
    if case.key in report.gate.fatal:
        return "error" if case.status is Status.ERROR else "failure"
    return "" if case.passed else "skipped"


def _counts(report: Report, cases: Sequence[CaseResult]) -> Counter[str]:
    endings = Counter(_ending(report, case) for case in cases)
    return Counter(tests=len(cases), failures=endings["failure"], errors=endings["error"], skipped=endings["skipped"])


def _case_elements(report: Report, case: CaseResult) -> Iterator[str]:
    if tag := _ending(report, case):
        kind = _kind_of_failure(report, case)
        lines = wording.explain(report, case)
        message = f"{kind}: {wording.one_line(case.reason or ' '.join(lines), 500)}"
        yield _element(tag, "\n".join(filter(None, [wording.case_place(case), *lines])), type=kind, message=message)
        if case.representative_trial and (answer := case.representative_trial.output):
            yield _element("system-out", clip(answer, _LONGEST_ANSWER))
    elif lines := wording.case_lines(case):
        yield _element("system-out", "\n".join(lines))
    if warnings := dict.fromkeys(text for trial in case.trials for text in trial.warnings):
        yield _element("system-err", "\n".join(warnings))


def _kind_of_failure(report: Report, case: CaseResult) -> str:
    for label in ["regressed"] if case.key in report.diff.regressions else report.labels_of(case):
        if case.status in JUDGED and label in ("regressed", "flaky", "known failure"):
            return label
    return "safety event" if case.passed else case.status


def _time(cases: Sequence[CaseResult]) -> str:
    return f"{sum(trial.seconds or 0 for case in cases for trial in case.trials):.3f}"


def _start_tag(tag: str, **attributes: object) -> str:
    """Return an XML start tag, with control characters spelled out, since XML cannot contain them."""
    written = "".join(f" {name}={quoteattr(spell_controls(str(value)))}" for name, value in attributes.items())
    return f"<{tag}{written}>"


def _element(tag: str, text: str, **attributes: str) -> str:
    # Jenkins and GitLab attach whatever file such a marker names.
    text = spell_controls(text).replace("[[ATTACHMENT|", "[[ATTACHMENT\\|")
    return f"{_start_tag(tag, **attributes)}{escape(text)}</{tag}>"
