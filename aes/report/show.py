"""One case in full, for `aes show`: each trial's transcript and verdicts."""

import difflib

from aes.data.result import CaseResult, Run, Trial
from aes.data.verdict import Finding
from aes.diff.behaviour import subject
from aes.errors import AesError
from aes.report import figures, reasons
from aes.report.screen import Screen, styled_status
from aes.report.steps import steps

_LABEL = 10
_MOST_NAMES = 10


def find_case(run: Run, name: str) -> CaseResult:
    found = [case for case in run if reasons.case_name(case.key) == name] or [case for case in run if case.id == name]
    if len(found) > 1:
        names = ", ".join(reasons.case_name(case.key) for case in found[:_MOST_NAMES])
        raise AesError(f'{len(found):,} cases have the id "{name}". Give one with its suite: {names}.')
    if not found:
        known = {reasons.case_name(case.key) if "/" in name else case.id for case in run}
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f'Did you mean "{close[0]}"?' if close else "List its cases with: aes report --verbose"
        raise AesError(f'run {run.info.label or run.info.id} has no case "{name}". {remedy}')
    return found[0]


def show_case(run: Run, case: CaseResult, *, verbose: bool = False) -> None:
    screen, info = Screen(), run.info
    title = reasons.one_line(reasons.case_name(case.key))
    screen.line((f"{title} ", "bold"), styled_status(case.status), (f"  {reasons.case_place(case)}".rstrip(), "dim"))
    screen.line((f"run {info.id}{f' ({info.label})' if info.label else ''}, {info.source}, {info.started}", "dim"))
    if reasons.was_tried_again(case):
        screen.line(reasons.trials_passed(case))
    if not case.trials and case.reason:
        screen.line(case.reason, indent=2)
    for number, trial in enumerate(case.trials, 1):
        if len(case.trials) > 1:
            screen.line()
            screen.line((f"Trial {number} of {len(case.trials)} ", "bold"), styled_status(trial.status))
        _trial(screen, trial, verbose)
    screen.flush()


def _say(screen: Screen, label: str, text: str, style: str = "") -> None:
    first, _, rest = text.rstrip("\n").partition("\n")
    screen.line((f"{label:{_LABEL}}", "cyan"), (first.removesuffix("\r"), style))
    if rest:
        screen.line((rest, style), indent=_LABEL)


def _trial(screen: Screen, trial: Trial, verbose: bool) -> None:
    transcript = trial.transcript
    for prompt in transcript.system_prompts if verbose else ():
        screen.line()
        _say(screen, "system", prompt, "dim")
    for turn in transcript.turns:
        screen.line()
        for kind, text in steps(turn):
            _say(screen, kind, text, "" if kind in ("user", "tool", "agent") else "dim")
    if trial.verdicts:
        screen.line()
    for finding in trial.verdicts:
        _verdict(screen, finding)
    for event in trial.safety_events:
        _say(screen, "safety", f"{event.severity}: {event.type} in turn {event.turn}: {event.evidence}", "red")
    if trouble := reasons.beyond_verdicts(trial):
        screen.line()
        screen.line(styled_status(trial.status))
        screen.details(trouble, 2)
    for label, text in (("printed", transcript.printed), *(("warning", text) for text in trial.warnings)):
        if text:
            screen.line()
            _say(screen, label, text)
    if facts := figures.trial_facts(trial):
        screen.line()
        screen.line(("; ".join(facts), "dim"))


def _verdict(screen: Screen, finding: Finding) -> None:
    first, _, rest = finding.reason.partition("\n")
    screen.line(
        styled_status(finding.status, _LABEL),
        f"{subject(finding)}{reasons.verdict_note(finding)}: {first}".removesuffix(": "),
    )
    if rest:
        screen.line(rest, indent=_LABEL)
