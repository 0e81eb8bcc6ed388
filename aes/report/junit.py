"""JUnit XML, as Jenkins's xUnit schema has it. The file is red exactly when the gate is."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from aes.core.result import CaseResult
from aes.core.text import clip, spell_controls
from aes.core.verdict import Status
from aes.report import wording
from aes.report.describe import decision, totals
from aes.report.report import Report, was_judged

_LONGEST_ANSWER = 4000


def render(report: Report) -> list[str]:
    info = report.run.info
    root = Element("testsuites", name="aes", time=f"{info.seconds:.3f}")
    suites = defaultdict(list)
    for case in report.run:
        suites[case.suite or "aes"].append(case)
    if report.gate.reasons and not any(case.key in report.gate.fatal for case in report.run):
        suite = _add(root, "testsuite", name="aes gate", time="0")
        test = _add(suite, "testcase", classname="aes gate", name="the run as a whole", time="0")
        _add(test, "failure", totals(report), type="gate", message=decision(report))
    started = {"timestamp": info.started[:19]} if info.started else {}
    for name, cases in suites.items():
        suite = _add(root, "testsuite", name=name, time=_time(cases), **started)
        if any(case.answers_only for case in cases):
            _add(_add(suite, "properties"), "property", name="coverage", value="answers only")
        for case in cases:
            _fill(_add(suite, "testcase", classname=name, name=case.id, time=_time([case])), report, case)
    counted = {"tests": "testcase", "failures": "failure", "errors": "error"}
    _count(root, **counted)
    for suite in root:
        _count(suite, **counted, skipped="skipped")
    indent(root)
    return ['<?xml version="1.0" encoding="utf-8"?>\n', tostring(root, "unicode"), "\n"]


def _fill(test: Element, report: Report, case: CaseResult) -> None:
    """Say in a case's element how it ended. A failure that the gate excuses is neither a failure nor a pass."""
    if case.key in report.gate.fatal:
        _add_problem(test, "error" if case.status is Status.ERROR else "failure", report, case)
    elif not case.passed:
        _add_problem(test, "skipped", report, case)
    elif lines := wording.case_lines(case):
        _add(test, "system-out", "\n".join(lines))
    if warnings := dict.fromkeys(text for trial in case.trials for text in trial.warnings):
        _add(test, "system-err", "\n".join(warnings))


def _add_problem(test: Element, tag: str, report: Report, case: CaseResult) -> None:
    labels = report.labels_of(case)
    kind = "safety event" if case.passed else case.status
    if was_judged(case) and labels and labels[0] in ("regressed", "flaky", "known failure"):
        kind = labels[0]
    lines = wording.explain(report, case)
    message = f"{kind}: {wording.one_line(case.reason or ' '.join(lines), 500)}"
    if case.status is Status.STALE:
        lines.append(f"Record it with: {wording.record_command([case])}")
    _add(test, tag, "\n".join(filter(None, [wording.case_place(case), *lines])), type=kind, message=message)
    if case.representative_trial and (answer := case.representative_trial.output):
        _add(test, "system-out", clip(answer, _LONGEST_ANSWER))


def _time(cases: Sequence[CaseResult]) -> str:
    return f"{sum(trial.seconds or 0 for case in cases for trial in case.trials):.3f}"


def _count(parent: Element, **tags: str) -> None:
    """Set each named attribute to the number of elements with that tag."""
    parent.attrib |= {name: str(len(parent.findall(f".//{tag}"))) for name, tag in tags.items()}


def _add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    """Add a child. XML cannot hold control characters, so they are spelled out."""
    child = SubElement(parent, tag, {name: spell_controls(str(value)) for name, value in attributes.items()})
    # Jenkins and GitLab attach whatever file such a marker names.
    child.text = spell_controls(text).replace("[[ATTACHMENT|", "[[ATTACHMENT\\|")
    return child
