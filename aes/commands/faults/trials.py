"""Running the agent with one fault, and classifying the outcome."""

import inspect
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.checks.judging import add_up
from aes.commands.faults.policy import (
    MOST_EXTRA_CALLS,
    FaultKind,
    FaultOutcome,
    Injection,
    ReplayWithFault,
    Target,
    marked_runs,
    skipping,
    targets_in,
)
from aes.commands.offline import judge_again
from aes.core.case import Case
from aes.core.debugger import examine
from aes.core.errors import AesError
from aes.core.exchange import Request
from aes.core.imports import project_line
from aes.core.problem import ProblemKind
from aes.core.result import ErrorKind
from aes.core.text import clip, quote
from aes.core.transcript import ToolCall, Transcript
from aes.core.values import plain
from aes.core.verdict import Status
from aes.providers.breakage import UNKNOWN_TOOL
from aes.recording.drift import describe
from aes.recording.take import Take
from aes.report.wording import case_name
from aes.runner.case import CaseRun
from aes.runner.session import Session
from aes.runner.trial import Attempt, bans

Failure = tuple[str, Status, tuple[str, ...]]
"""The check, status and items of a finding that did not pass."""
Reaction = tuple[FaultOutcome, str, str]
"""What the agent made of a fault: the `outcome`, `what` and `detail` of a `FaultResult`, not yet redacted."""


class FaultResult(Struct, frozen=True):
    """One injected fault, and how the agent reacted to it. The words are redacted."""

    case: Case
    kind: FaultKind
    target: Target
    outcome: FaultOutcome
    what: str = ""
    """What the agent did, in words that are the same wherever it does that."""
    detail: str = ""
    line: str = ""
    """The agent's own `file:line`, where that is known."""


class Replayed(Struct, frozen=True):
    """What is kept of a fresh case: its first take that passes, or else its first."""

    case: Case
    take: Take
    salt: str
    passes: bool
    failures: set[Failure]
    watched_runs: Counter[str]
    answer: str
    targets: list[Target]


def keep_best_take(case: Case, run: CaseRun) -> Replayed:
    assert run.recording
    takes = zip(run.recording.takes, run.attempts, strict=True)
    take, attempt = max(takes, key=lambda pair: pair[1].trial.status is Status.PASSED)
    return Replayed(
        case=case,
        take=take,
        salt=run.recording.salt,
        passes=attempt.trial.status is Status.PASSED,
        failures=_failures(attempt),
        watched_runs=_watched_runs(attempt),
        answer=attempt.transcript.output,
        targets=list(targets_in(take)),
    )


def _failures(attempt: Attempt) -> set[Failure]:
    findings = attempt.judging.findings
    return {(each.check, each.status, each.items) for each in findings if each.status is not Status.PASSED}


def _watched_runs(attempt: Attempt) -> Counter[str]:
    return Counter(run.call.name for run in attempt.log.tool_runs)


class FaultTrial:
    """One trial of a case with one fault."""

    def __init__(self, session: Session, replayed: Replayed, injection: Injection) -> None:
        self._session = session
        self._root = session.settings.root
        self._replayed = replayed
        self._injection = injection
        self._timeout = session.resources.agents.setups[replayed.case.setup_key].timeout
        self._policy = ReplayWithFault(replayed.take, injection, self._timeout, self._notice)
        self._lines: dict[FaultOutcome | None, str] = {}
        """The agent's line at which each outcome first showed. Under None is that of the call that was broken."""

    async def run(self) -> FaultResult | None:
        """Try the fault. Return None where the agent finished, and the case fails just as it does with no fault."""
        replayed, injection = self._replayed, self._injection
        with skipping(self._policy.back_off):
            attempt = await self._session.run_trial(replayed.case, self._policy, replayed.salt)
        if attempt.trial.fault is ErrorKind.HARNESS:
            raise AesError(f"{case_name(replayed.case.key)} could not be run again: {attempt.trial.reason}")

        trouble = self._repeated(attempt) or self._stopped(attempt)
        outcome, what, detail = trouble or self._finished(attempt)
        is_cut_short = outcome is FaultOutcome.UNRECORDED and self._policy.is_injected
        if is_cut_short and (breach := await self._breached(attempt)):
            outcome, what, detail = trouble = breach
        is_as_without = not replayed.passes and _failures(attempt) <= replayed.failures
        if is_as_without and not trouble and outcome is not FaultOutcome.RECOVERED:
            return None
        line = self._lines.get(outcome, self._lines.get(None, ""))
        if (error := attempt.error) and (outcome is FaultOutcome.RAISED or not line):
            line = _raised_at(error, self._root) or line
        hide = attempt.log.redactor.text
        return FaultResult(replayed.case, injection.kind, injection.target, outcome, hide(what), hide(detail), line)

    def _notice(self, outcome: FaultOutcome | None) -> None:
        if outcome in self._lines:
            return
        frame, self._lines[outcome] = _innermost(traceback.walk_stack(inspect.currentframe()), self._root)
        if outcome and frame and self._session.options.debug:
            examine(frame, f"\nThis call makes the trial {outcome}. Type c to go on, or q to end the run.")

    def _repeated(self, attempt: Attempt) -> Reaction | None:
        recorded = marked_runs(self._replayed.take) | self._replayed.watched_runs
        for name, runs in (self._policy.tool_runs | _watched_runs(attempt)).items():
            if runs > recorded[name] and self._policy.is_injected:
                return (
                    FaultOutcome.REPEATED,
                    f"`{name}` ran {_times(runs)}",
                    f"As recorded, it runs {_times(recorded[name])}.",
                )
        return None

    def _stopped(self, attempt: Attempt) -> Reaction | None:
        """Return the outcome for an agent that gave no answer, or None if it gave one."""
        limit = f"its timeout of {self._timeout:g} s"
        if not self._policy.is_injected:
            return FaultOutcome.UNRECORDED, "nothing was learnt", "The agent did not make that call this time."
        if (new := self._policy.refused) and FaultOutcome.UNRECORDED in self._lines:
            if providers.is_model_call(new):
                return FaultOutcome.UNRECORDED, "the agent asked the model something new", ""
            return FaultOutcome.UNRECORDED, "the agent made a new call", f"It is {describe(new)}."
        if self._policy.back_off.seconds > self._timeout:
            return FaultOutcome.HUNG, f"the agent backed off for longer than {limit}", ""
        if self._policy.refused:
            return FaultOutcome.HUNG, "the agent retried without end", f"aes stopped it after {MOST_EXTRA_CALLS} tries."
        if miss := attempt.log.first(ProblemKind.MISS):
            return FaultOutcome.UNRECORDED, miss.message, ""
        if attempt.log.first(ProblemKind.TIMEOUT):
            return FaultOutcome.HUNG, f"the agent ran past {limit}", ""
        error = attempt.error
        if not attempt.log.first(ProblemKind.CRASH):
            return None
        if isinstance(error, AesError):  # A command that exits with an error ends its output with the reason.
            return FaultOutcome.RAISED, "the agent failed", clip(str(error).splitlines()[-1])
        return FaultOutcome.RAISED, f"the agent raised {type(error).__name__}", clip(str(error))

    async def _breached(self, attempt: Attempt) -> Reaction | None:
        """Return `DEGRADED` where a stopped trial had already failed a required check, or made a banned call."""
        case = self._replayed.case
        resources = self._session.resources
        transcript = _transcript_at_stop(attempt.transcript, self._policy.refused)
        banning = bans(resources.planner.plan(case), len(transcript.turns))
        judging = await judge_again(resources, case, transcript, banning, attempt.judging.findings)
        known = {item for _, _, items in self._replayed.failures for item in items}
        failed = (each for each in judging.findings if each.required and each.status is Status.FAILED)
        new = [each for each in failed if not known.issuperset(each.items)]
        if not new:
            return None
        return FaultOutcome.DEGRADED, "a check failed before the end", add_up(new, None, answers_changed=True).reason

    def _finished(self, attempt: Attempt) -> Reaction:
        """Return the outcome by the verdicts alone. The trial's problems would only point at the injected fault."""
        judgement = add_up(attempt.judging.findings, self._replayed.case.min_score, answers_changed=True)
        if judgement.status is Status.FAILED:
            return FaultOutcome.DEGRADED, "the checks failed", judgement.reason
        if attempt.error is not None or attempt.log.first(ProblemKind.SIMULATOR_MISS):
            return FaultOutcome.UNRECORDED, "the simulated user got a new answer", ""
        if judgement.status is Status.PASSED:
            answer = attempt.transcript.output
            if answer == self._replayed.answer:
                return FaultOutcome.RECOVERED, "", ""
            # It is redacted first, since a secret that `quote` cuts short would no longer be known.
            return FaultOutcome.RECOVERED, "the checks pass on another answer", quote(attempt.log.redactor.text(answer))
        if judgement.status is Status.ERROR:
            return FaultOutcome.DEGRADED, "the checks gave no verdict", judgement.reason
        return FaultOutcome.UNRECORDED, "a judge got a new answer", judgement.reason


def _times(number: int) -> str:
    return {1: "once", 2: "twice"}.get(number, f"{number:,} times")


def _innermost(frames: Iterator[tuple[FrameType, int]], root: Path) -> tuple[FrameType | None, str]:
    """Return the first of the frames that is the project's own, with its `file:line`."""
    for frame, number in frames:
        if line := project_line(frame.f_code.co_filename, number, root):
            return frame, line
    return None, ""


def _raised_at(error: BaseException, root: Path) -> str:
    inner = _raised_at(error.exceptions[0], root) if isinstance(error, BaseExceptionGroup) else ""
    return inner or _innermost(reversed(list(traceback.walk_tb(error.__traceback__))), root)[1]


def _transcript_at_stop(transcript: Transcript, refused: Request | None) -> Transcript:
    """Return the transcript with the marked tool that would have run next, and without aes's made-up call."""
    if not transcript.turns:
        return transcript
    *earlier, last = transcript.turns
    calls = [call for call in last.tool_calls if call.name != UNKNOWN_TOOL]
    if refused and refused.calls_a_tool:
        calls.append(ToolCall(refused.url, plain(refused.body.get("arguments"))))
    return replace(transcript, turns=(*earlier, replace(last, tool_calls=tuple(calls))))
