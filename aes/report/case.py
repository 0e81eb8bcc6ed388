"""One case in full, for `aes show`: each trial's transcript and verdicts."""

import difflib

from aes.data.result import CaseResult, Run, Trial
from aes.data.text import as_text
from aes.data.transcript import Turn
from aes.data.verdict import Finding, Status
from aes.diff.behaviour import subject
from aes.errors import AesError
from aes.report import figures, notices
from aes.report.screen import STATUS_STYLES, Screen

_LABEL = 10
_MOST_NAMES = 10


def find_case(run: Run, name: str) -> CaseResult:
    found = [case for case in run if notices.name(case.key) == name] or [case for case in run if case.id == name]
    if len(found) > 1:
        names = ", ".join(notices.name(case.key) for case in found[:_MOST_NAMES])
        raise AesError(f'{len(found):,} cases have the id "{name}". Give one with its suite: {names}.')
    if not found:
        close = difflib.get_close_matches(name, {notices.name(c.key) if "/" in name else c.id for c in run}, n=1)
        remedy = f'Did you mean "{close[0]}"?' if close else "List its cases with: aes report --verbose"
        raise AesError(f'run {run.info.label or run.info.id} has no case "{name}". {remedy}')
    return found[0]


def show_case(run: Run, case: CaseResult, *, verbose: bool = False) -> None:
    screen, info = Screen(), run.info
    title = notices.one_line(notices.name(case.key))
    screen.line((f"{title} ", "bold"), _status(case.status), (f"  {notices.place(case)}".rstrip(), "dim"))
    screen.line((f"run {info.id}{f' ({info.label})' if info.label else ''}, {info.source}, {info.started}", "dim"))
    if len(case.trials) > 1 or (case.confirmation and case.confirmation.trials):
        screen.line(notices.tally(case))
    if not case.trials and case.reason:
        screen.line(case.reason, indent=2)
    for number, trial in enumerate(case.trials, 1):
        if len(case.trials) > 1:
            screen.line()
            screen.line((f"Trial {number} of {len(case.trials)} ", "bold"), _status(trial.status))
        _trial(screen, trial, verbose)
    screen.flush()


def _status(status: Status, width: int = 0) -> tuple[str, str]:
    return f"{status:{width or len(status)}}", STATUS_STYLES.get(status, "yellow")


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
        _turn(screen, turn)
    if trial.verdicts:
        screen.line()
    for finding in trial.verdicts:
        _verdict(screen, finding)
    for event in trial.safety_events:
        _say(screen, "safety", f"{event.severity}: {event.type} in turn {event.turn}: {event.evidence}", "red")
    if trial.drift or trial.fault or (trial.reason and not trial.verdicts) or "min_score" in trial.failing:
        screen.line()
        screen.line(_status(trial.status))
        screen.details(notices.trial_lines(trial), 2)
    for label, text in (("printed", transcript.printed), *(("warning", text) for text in trial.warnings)):
        if text:
            screen.line()
            _say(screen, label, text)
    if facts := figures.trial_facts(trial):
        screen.line()
        screen.line(("; ".join(facts), "dim"))


def _turn(screen: Screen, turn: Turn) -> None:
    _say(screen, "user", as_text(turn.input))
    for thought in dict.fromkeys([*turn.reasoning, *(call.reasoning for call in turn.model_calls)]):
        if thought:
            _say(screen, "reasoning", thought, "dim")
    for call in turn.tool_calls:
        _say(screen, "tool", f"{call.name}({'' if call.arguments in (None, {}) else as_text(call.arguments)})")
        if call.answered or call.result is not None:
            _say(screen, "result", as_text(call.result), "dim")
    for answer in turn.model_calls:
        for label, text in (("refusal", answer.refusal), ("provider", answer.error)):
            if text:
                _say(screen, label, text, "yellow")
    _say(screen, "agent", turn.text)
    if turn.state is not None:
        _say(screen, "state", as_text(turn.state), "dim")


def _verdict(screen: Screen, finding: Finding) -> None:
    note = " (not counted)" if finding.aside else "" if finding.required else " (not required)"
    partly = f" {figures.score(finding.score)}" if finding.score not in (None, 0, 1) else ""
    first, _, rest = finding.reason.partition("\n")
    screen.line(_status(finding.status, _LABEL), f"{subject(finding)}{partly}{note}: {first}".removesuffix(": "))
    if rest:
        screen.line(rest, indent=_LABEL)
