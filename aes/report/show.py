"""One case in full, for `aes show`: each trial's transcript and verdicts."""

import difflib

from aes.core.errors import AesError
from aes.core.result import CaseResult, Run, Trial
from aes.core.transcript import Transcript
from aes.core.verdict import Finding
from aes.report import figures, steps
from aes.report import wording as reasons
from aes.report.screen import Screen, styled_status
from aes.report.steps import Step

_LABEL_WIDTH = 10
_MOST_NAMES = 10
_STYLES = {"user": "", "tool": "", "agent": "", "model": "", "blind spot": "yellow"}
_NO_REQUESTS = "This trial has no request to show: aes saw no model call, or an older aes stored the run."


def find_case(run: Run, name: str) -> CaseResult:
    """The one case with this `suite/id`, or else this id. Raises `AesError` if there is none, or several."""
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


def show_case(run: Run, case: CaseResult, *, verbose: bool = False, requests: bool = False) -> None:
    """`verbose` adds the system prompts, and `requests` each model call with what it was sent."""
    screen = Screen()
    info = run.info
    name = reasons.one_line(reasons.case_name(case.key))
    label = f" ({info.label})" if info.label else ""
    screen.line((f"{name} ", "bold"), styled_status(case.status), (f"  {reasons.case_place(case)}".rstrip(), "dim"))
    screen.line((f"run {info.id}{label}, {info.source}, {info.started}", "dim"))
    if reasons.was_tried_again(case):
        screen.line(reasons.trials_passed(case))
    if not case.trials and case.reason:
        screen.line(case.reason, indent=2)
    for number, trial in enumerate(case.trials, 1):
        if len(case.trials) > 1:
            screen.line()
            screen.line((f"Trial {number} of {len(case.trials)} ", "bold"), styled_status(trial.status))
        transcript = trial.transcript
        _conversation(screen, transcript, verbose, requests)
        _outcome(screen, trial, transcript)
    screen.flush()


def _conversation(screen: Screen, transcript: Transcript, verbose: bool, requests: bool) -> None:
    if requests and not steps.has_requests(transcript):
        screen.line()
        screen.line((_NO_REQUESTS, "yellow"))
    prompts_are_in_requests = requests and steps.has_requests(transcript)
    if (verbose or requests) and not prompts_are_in_requests:
        for prompt in transcript.system_prompts:
            screen.line()
            _step(screen, Step("system", prompt))
    for index, step in enumerate(steps.conversation(transcript)):
        if step.kind == "turn" or not index:
            screen.line()
        if step.kind == "turn":
            screen.line((step.title, "bold"))
        elif step.kind != "call":
            _step(screen, step)
        elif requests:
            _labelled(screen, step.title, ", ".join(step.facts), "dim")
            for part in step.request:
                _step(screen, part, indent=_LABEL_WIDTH)


def _outcome(screen: Screen, trial: Trial, transcript: Transcript) -> None:
    if trial.verdicts:
        screen.line()
    for finding in trial.verdicts:
        _verdict(screen, finding)
    for event in trial.safety_events:
        _labelled(screen, "safety", f"{event.severity}: {event.type} in turn {event.turn}: {event.evidence}", "red")
    if lines := reasons.beyond_verdicts(trial):
        screen.line()
        screen.line(styled_status(trial.status))
        screen.details(lines, indent=2)
    for step in steps.afterwards(trial, transcript):
        screen.line()
        _labelled(screen, step.kind, step.text)
    if facts := figures.trial_facts(trial):
        screen.line()
        screen.line(("; ".join(facts), "dim"))


def _step(screen: Screen, step: Step, indent: int = 0) -> None:
    text = step.text
    if step.kind == "tool":
        text = f"{step.title}({text})"
    elif step.title:
        text = f"{step.title}: {text}"
    if step.facts:
        text += f"  ({', '.join(step.facts)})"
    _labelled(screen, step.kind, text, _STYLES.get(step.kind, "dim"), indent)


def _labelled(screen: Screen, label: str, text: str, style: str = "", indent: int = 0) -> None:
    first, _, rest = text.rstrip("\n").partition("\n")
    screen.line((f"{label} ".ljust(_LABEL_WIDTH), "cyan"), (first.removesuffix("\r"), style), indent=indent)
    if rest:
        screen.line((rest, style), indent=indent + _LABEL_WIDTH)


def _verdict(screen: Screen, finding: Finding) -> None:
    step = steps.verdict_step(finding)
    first, _, rest = step.text.partition("\n")
    screen.line(styled_status(finding.status, _LABEL_WIDTH), f"{step.title}: {first}" if first else step.title)
    if rest:
        screen.line(rest, indent=_LABEL_WIDTH)
    if len(step.items) > 1:  # The reason tells of the only one.
        for item in step.items:
            screen.line((f"not met: {item}", "dim"), indent=_LABEL_WIDTH)
