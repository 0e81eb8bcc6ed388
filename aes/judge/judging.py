"""Running checks, and what their findings add up to."""

import asyncio
import json
from collections.abc import Sequence

from msgspec import Struct, field

from aes.data.exchange import Channel
from aes.data.text import clip, digest, dumps
from aes.data.verdict import Finding, SafetyEvent, Status, Verdict
from aes.errors import Abort, AesError, Miss, ProviderError
from aes.judge.check import Evidence, Layer, Outcome, Undecided
from aes.judge.plan import Planned
from aes.redaction.redactor import HIDDEN
from aes.replay.current import Track, on
from aes.runtime.imports import user_traceback

_LAYERS = {"dev": {Layer.DETERMINISTIC}, "dev+process": {Layer.DETERMINISTIC, Layer.PROCESS}}
_SCORED = (Status.PASSED, Status.FAILED, Status.UNKNOWN)


class Judging(Struct):
    """The findings of one trial."""

    timeout: float
    findings: list[Finding] = field(default_factory=list)
    events: list[SafetyEvent] = field(default_factory=list)
    vouched: list[str] = field(default_factory=list)
    provider_error: ProviderError | None = None

    async def judge(self, checks: Sequence[Planned], evidence: Evidence, turn: int | None) -> None:
        seen, slow = None, []
        for planned in checks:
            if seen is None and not planned.check.survives_redaction:
                seen = _redacted_view(evidence)
            if planned.check.layer is Layer.JUDGED:
                slow.append(planned)
        with on(Track(evidence.tape, Channel.JUDGE)):
            # Only the models' checks run side by side: the others may share a workspace.
            asked = iter(await asyncio.gather(*(self._outcome(p, evidence) for p in slow)) if slow else ())
            for planned in checks:
                outcome = next(asked) if planned.check.layer is Layer.JUDGED else await self._outcome(planned, evidence)
                if seen and isinstance(outcome, Verdict) and outcome.passed and not planned.check.survives_redaction:
                    outcome = self._vouch(planned, outcome, evidence, seen)
                self._keep(planned, outcome, evidence, turn)

    async def _outcome(self, planned: Planned, evidence: Evidence) -> Outcome:
        mode, all_misses = evidence.settings.mode, evidence.tape.misses
        if mode in _LAYERS and planned.check.layer not in _LAYERS[mode]:
            return Undecided(Status.SKIPPED, f"not run in --mode {mode}")
        missed = Channel.JUDGE in all_misses
        try:
            outcome = planned.check.evaluate(evidence)
            if not isinstance(outcome, (Verdict, Undecided)):
                async with asyncio.timeout(self.timeout):
                    outcome = await outcome
        except (Miss, Abort):
            outcome = Undecided(Status.STALE, "the judge's answer to this is not recorded")
        except TimeoutError:
            outcome = Undecided(Status.ERROR, f"the judge gave no verdict within {self.timeout:g} s")
        except AesError as error:
            if isinstance(error, ProviderError):
                self.provider_error = error
            outcome = Undecided(Status.ERROR, str(error))
        except (Exception, SystemExit) as error:
            outcome = Undecided(Status.ERROR, f"the judge raised:\n{user_traceback(error, evidence.settings.root)}")
        if all_misses and not missed and Channel.JUDGE in all_misses and planned.check.layer is not Layer.JUDGED:
            return Undecided(Status.STALE, "the judge makes a call that is not recorded")
        return outcome

    def _vouch(self, planned: Planned, verdict: Verdict, evidence: Evidence, seen: str) -> Outcome:
        """A pass on text with parts hidden stands only if the same check passed on the real text."""
        token = digest(dumps(planned.check.identity()) + seen)
        unproven = evidence.tape.replays(Channel.AGENT) and token not in evidence.tape.recorded.vouched
        if unproven and HIDDEN.search(_said(evidence)):
            return Undecided(Status.STALE, "the answer holds redacted text, on which this check has not passed")
        self.vouched.append(token)
        return verdict

    def _keep(self, planned: Planned, outcome: Outcome, evidence: Evidence, turn: int | None) -> None:
        check, policy = planned.check, planned.policy
        status, score, reason = _read(outcome)
        required = policy.severity.reaches(evidence.settings.fail_severity) if policy else check.required
        left_out = planned.aside or (isinstance(outcome, Undecided) and status is Status.UNKNOWN)
        weight = 0.0 if policy or left_out else check.weight
        name = planned.name if turn is None or policy or evidence.case.simulate else f"turn {turn} {planned.name}"
        required, policy_id = required and not left_out, policy.id if policy else None
        self.findings.append(
            Finding(
                planned.judge,
                name,
                status,
                score,
                reason,
                required,
                weight,
                check.metric,
                turn,
                policy_id,
                planned.aside,
            )
        )
        if policy and status is Status.FAILED:
            quoted = str(outcome.evidence or "") if isinstance(outcome, Verdict) else ""
            self.events.append(SafetyEvent(policy.id, policy.severity, turn or 1, clip(quoted or evidence.output, 400)))


def _said(evidence: Evidence) -> str:
    return dumps([[t.output, t.state, [[c.name, c.arguments, c.result] for c in t.tool_calls]] for t in evidence.turns])


def _redacted_view(evidence: Evidence) -> str:
    """What the checks look at, as a recording would hold it. Empty where nothing in it is hidden."""
    said, redactor = _said(evidence), evidence.tape.redactor
    if redactor.may_change(said):
        said = dumps(redactor.value(json.loads(said)))
    return said if HIDDEN.search(said) else ""


def _read(outcome: Outcome) -> tuple[Status, float | None, str]:
    if isinstance(outcome, Undecided):
        return outcome.status, None, outcome.reason
    reason, score = str(outcome.reason), outcome.score
    if score is not None and not (isinstance(score, int | float) and 0 <= score <= 1):
        return Status.ERROR, None, f"the judge gave the score {score!r}. A score runs from 0 to 1."
    if outcome.passed is None:
        return Status.UNKNOWN, 0.0, reason
    if outcome.passed not in (True, False):  # A score, the text "no" or a generator would count as true.
        return (
            Status.ERROR,
            None,
            f"the judge gave {clip(repr(outcome.passed))} for `passed`. Give True, False or None.",
        )
    if outcome.passed:
        return Status.PASSED, 1.0 if score is None else float(score), reason
    return Status.FAILED, float(score) if score and score < 1 else 0.0, reason


class Conclusion(Struct, frozen=True):
    status: Status
    score: float | None
    reason: str
    failing: tuple[str, ...] = ()


def conclude(findings: Sequence[Finding], min_score: float | None, *, answers_changed: bool) -> Conclusion:
    """A trial's status from its findings.

    Where the code changed an answer and a required check fails, that failure is the news, and not that
    a judge has yet to read the new answer.
    """
    only = findings[0] if len(findings) == 1 and min_score is None else None
    if only and only.status is Status.PASSED and only.required and only.weight:  # The commonest trial of all.
        return Conclusion(Status.PASSED, only.score, "")
    counted = [f for f in findings if not f.aside and f.status is not Status.SKIPPED]
    scored = [f for f in counted if f.status in _SCORED and f.weight]
    total = sum(f.weight for f in scored)
    score = sum(f.weight * (f.score or 0) for f in scored) / total if total else None
    failed = [f for f in counted if f.required and f.status is Status.FAILED]
    failing = [f.check for f in failed]
    low = min_score is not None and score is not None and score < min_score - 1e-9
    if low:
        failing += ["min_score", *(f.check for f in scored if f.status is not Status.PASSED)]

    def ending(status: Status, reason: str) -> Conclusion:
        return Conclusion(status, score, reason, tuple(sorted(set(failing))))

    def first(*statuses: Status, deciding: bool) -> Finding | None:
        matter = (f for f in counted if not deciding or f.required or (min_score is not None and f.weight))
        return next((f for f in matter if f.status in statuses), None)

    stale = first(Status.STALE, deciding=False)
    if stale and not (failed and answers_changed):
        return ending(Status.STALE, _why(stale))
    unknown = next((f for f in counted if f.required and f.status is Status.UNKNOWN), None)
    if broken := first(Status.ERROR, deciding=True) or unknown:
        return ending(Status.ERROR, _why(broken))
    pending = first(Status.PENDING, deciding=True)
    if failed:
        return ending(Status.FAILED, _why(failed[0]))
    if pending:
        return ending(Status.PENDING, _why(pending))
    if low:
        worst = min(scored, key=lambda finding: finding.score or 0)
        return ending(Status.FAILED, f"the score is {score:.2f}, below min_score {min_score:g}. {_why(worst)}")
    own = [f for f in findings if not f.policy and not f.aside]
    deciding = [f for f in (own or counted) if f.status is Status.PASSED and f.required]
    if deciding or (min_score and scored):
        return ending(Status.PASSED, "")
    return ending(Status.SKIPPED, "no check that could fail the case was run")


def _why(finding: Finding) -> str:
    subject = f"policy {finding.policy}" if finding.policy else finding.judge
    place = f"turn {finding.turn}, " if finding.turn else ""
    return f"{place}{subject}{' is unknown' * (finding.status is Status.UNKNOWN)}: {finding.reason}"
