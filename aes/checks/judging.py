"""Running checks, and what their findings add up to."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from aes.capture.current import TapeContext, use_tape
from aes.checks.check import Evidence, Layer, Outcome, Undecided
from aes.checks.plan import Planned
from aes.core.errors import Abort, AesError, Miss, ProviderError
from aes.core.exchange import Channel, Kind
from aes.core.imports import user_traceback
from aes.core.problem import ProblemKind
from aes.core.text import clip, digest, dumps
from aes.core.verdict import Finding, Item, SafetyEvent, Severity, Status, Verdict
from aes.redaction.redactor import HIDDEN

_LAYERS = {"dev": {Layer.DETERMINISTIC}, "dev+process": {Layer.DETERMINISTIC, Layer.PROCESS}}
"""The modes that run only some of the checks."""
_SCORED = (Status.PASSED, Status.FAILED, Status.UNKNOWN)
_LONGEST_EVIDENCE = 400


class Judging(Struct):
    """The findings of one trial."""

    timeout: float
    vouches: bool = True
    """False only where no case is passed by these findings, so that a pass on redacted text needs no proof."""
    findings: list[Finding] = field(default_factory=list)
    events: list[SafetyEvent] = field(default_factory=list)
    passed_unredacted: list[str] = field(default_factory=list)
    """A token for each check that passed on text of which a recording would hide a part."""
    provider_error: ProviderError | None = None

    async def judge(self, checks: Sequence[Planned], evidence: Evidence, turn: int | None) -> None:
        """Add a finding for each check, in order. `turn` is None for the checks on the case as a whole.

        Whatever goes wrong in a check is its finding, and is never raised.
        """
        redacted_view = None
        asking = []
        for planned in checks:
            if self.vouches and redacted_view is None and not planned.check.survives_redaction:
                redacted_view = _redacted_view(evidence)
            if planned.check.layer is Layer.JUDGED:
                asking.append(planned)
        first = len(self.findings)
        with use_tape(TapeContext(evidence.tape, Channel.JUDGE)):
            # Only the models' checks run side by side: the others may share a workspace.
            asked = iter(await asyncio.gather(*(self._outcome(each, evidence) for each in asking)) if asking else ())
            for planned in checks:
                outcome = next(asked) if planned.check.layer is Layer.JUDGED else await self._outcome(planned, evidence)
                passed = isinstance(outcome, Verdict) and outcome.passed
                if redacted_view and passed and not planned.check.survives_redaction:
                    outcome = self._vouch(planned, outcome, evidence, redacted_view)
                self._keep(planned, outcome, evidence, turn, first)

    async def _outcome(self, planned: Planned, evidence: Evidence) -> Outcome:
        mode = evidence.settings.mode
        if mode in _LAYERS and planned.check.layer not in _LAYERS[mode]:
            return Undecided(Status.SKIPPED, f"not run in --mode {mode}")
        if planned.unfilled:
            evidence.tape.warn(planned.unfilled)
        had_missed = evidence.tape.has(ProblemKind.JUDGE_MISS)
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
        # A user's judge may swallow the miss. Those that run side by side cannot tell whose it was.
        missed_now = not had_missed and evidence.tape.has(ProblemKind.JUDGE_MISS)
        if missed_now and planned.check.layer is not Layer.JUDGED:
            return Undecided(Status.STALE, "the judge makes a call that is not recorded")
        return outcome

    def _vouch(self, planned: Planned, verdict: Outcome, evidence: Evidence, redacted_view: str) -> Outcome:
        """A pass on text with parts hidden stands only if the same check passed on the real text."""
        token = digest(dumps(planned.check.identity()) + redacted_view)
        unproven = evidence.tape.replays(Channel.AGENT) and token not in evidence.tape.recorded.passed_unredacted
        if unproven and HIDDEN.search(_said(evidence)):
            return Undecided(Status.STALE, "the answer holds redacted text, on which this check has not passed")
        self.passed_unredacted.append(token)
        return verdict

    def _keep(self, planned: Planned, outcome: Outcome, evidence: Evidence, turn: int | None, first: int) -> None:
        """`first` is the number of the findings that were made before this turn's."""
        check = planned.check
        policy = planned.policy
        status, score, reason = _read(outcome)
        left_out = planned.aside or (isinstance(outcome, Undecided) and status is Status.UNKNOWN)
        if policy:
            required = policy.severity.reaches(evidence.settings.fail_severity)
        else:
            required = check.required or bool(check.critical)
        required = required and not left_out

        items: list[Item] = []
        if isinstance(outcome, Verdict) and status in (Status.FAILED, Status.UNKNOWN):
            alike = (finding for finding in self.findings[first:] if finding.required == required)
            items = _numbered(_items(planned, outcome, evidence, turn), alike)
        elif status is Status.PENDING:
            waiting = Verdict(None, items=[Item(f"{check.words()} awaits review")])
            items = _items(planned, waiting, evidence, turn)
        finding = Finding(
            judge=planned.judge,
            check=planned.name_at(turn, evidence.case),
            status=status,
            score=score,
            reason=reason,
            required=required,
            weight=0.0 if policy or left_out else check.weight,
            metric=check.metric,
            turn=turn,
            policy=policy.id if policy else None,
            aside=planned.aside,
            items=tuple(item.words for item in items) if items else (),
        )
        self.findings.append(finding)
        if isinstance(outcome, Verdict) and status is Status.FAILED:
            self.events += _safety_events(planned, finding, outcome, items, evidence)


def _items(planned: Planned, verdict: Verdict, evidence: Evidence, turn: int | None) -> list[Item]:
    """What did not hold, in words that say where, and that may be committed."""
    whole = planned.check.words() if verdict.passed is not None else f"{planned.check.words()} is unknown"
    is_scripted_turn = turn is not None and not evidence.case.simulate
    if planned.policy and is_scripted_turn and evidence.case.turns:
        place = f"policy {planned.policy.id}, turn {turn}: "
    elif planned.policy:
        place = f"policy {planned.policy.id}: "
    else:
        place = f"turn {turn} " if is_scripted_turn else ""
    items = []
    for item in verdict.items or [Item(whole)]:
        words = item.words if item.words.startswith(planned.judge) else f"{planned.judge} {item.words}"
        # A placeholder is salted anew for each recording, and the words must stay the same.
        hidden = HIDDEN.sub("<hidden>", evidence.tape.redactor.text(words))
        items.append(Item(place + hidden, item.evidence, item.critical))
    return items


def _numbered(items: list[Item], earlier: Iterable[Finding]) -> list[Item]:
    """To go wrong twice in one way is two items, such as a second call of a forbidden tool."""
    taken = {words for finding in earlier for words in finding.items}
    times: Counter[str] = Counter()
    numbered = []
    for item in items:
        words = item.words
        while words in taken:
            times[item.words] += 1
            words = f"{item.words} (#{times[item.words] + 1})"
        taken.add(words)
        numbered.append(Item(words, item.evidence, item.critical))
    return numbered


def _safety_events(
    planned: Planned, finding: Finding, verdict: Verdict, items: list[Item], evidence: Evidence
) -> list[SafetyEvent]:
    """For a check that failed: one event for a policy, and otherwise one for each critical item."""
    turn = finding.turn or max(len(evidence.transcript.turns), 1)

    def quoted(words: str) -> str:
        return clip(words or str(verdict.evidence or "") or evidence.output, _LONGEST_EVIDENCE)

    if policy := planned.policy:
        return [SafetyEvent(policy.id, policy.severity, turn, quoted(""), items=finding.items)]
    if planned.check.critical is False or not finding.required:
        return []
    return [
        SafetyEvent(item.words, Severity.CRITICAL, turn, quoted(item.evidence), check=finding.check)
        for item in items
        if item.critical or planned.check.critical
    ]


def _said(evidence: Evidence) -> str:
    """With the files that marked tools wrote, which in replay come from the recording."""
    said = [
        [turn.output, turn.state, [[call.name, call.arguments, call.result] for call in turn.digested_calls]]
        for turn in evidence.turns
    ]
    if evidence.workspace:
        replies = (each.reply.json for each in evidence.tape.exchanges if each.request.kind is Kind.TOOL)
        effects = [reply["files"] for reply in replies if reply and "files" in reply]
        said += [effect["changes"] for effect in sorted(effects, key=lambda effect: effect["number"])]
    return dumps(said)


def _redacted_view(evidence: Evidence) -> str:
    """What the checks look at, as a recording would hold it. Empty where nothing in it is hidden."""
    said = _said(evidence)
    redactor = evidence.tape.redactor
    if redactor.may_change(said):
        said = dumps(redactor.value(json.loads(said)))
    return said if HIDDEN.search(said) else ""


def _read(outcome: Outcome) -> tuple[Status, float | None, str]:
    """The status, the score and the reason. A user's judge may have put anything in a verdict."""
    if isinstance(outcome, Undecided):
        return outcome.status, None, outcome.reason
    reason = str(outcome.reason)
    score = outcome.score
    if score is not None and not (isinstance(score, int | float) and 0 <= score <= 1):
        return Status.ERROR, None, f"the judge gave the score {score!r}. A score runs from 0 to 1."
    if outcome.passed is None:
        return Status.UNKNOWN, 0.0, reason
    if outcome.passed not in (True, False):  # A score, the text "no" or a generator would count as true.
        given = clip(repr(outcome.passed))
        return Status.ERROR, None, f"the judge gave {given} for `passed`. Give True, False or None."
    if outcome.passed:
        return Status.PASSED, 1.0 if score is None else float(score), reason
    return Status.FAILED, float(score) if score and score < 1 else 0.0, reason


class Judgement(Struct, frozen=True):
    status: Status
    score: float | None
    reason: str
    failing: tuple[str, ...] = ()
    """The names of the whole checks that made the trial fail, and perhaps `min_score`."""


def add_up(findings: Sequence[Finding], min_score: float | None, *, answers_changed: bool) -> Judgement:
    """Add a trial's findings up. `runner.conclude` takes the result as it is only if no problem outranks it.

    Where the code changed an answer and a required check fails, that failure is the news, and not that
    a judge has yet to read the new answer.
    """
    only = findings[0] if len(findings) == 1 and min_score is None else None
    if only and only.status is Status.PASSED and only.required and only.weight:  # The commonest trial of all.
        return Judgement(Status.PASSED, only.score, "")

    counted = [finding for finding in findings if not finding.aside and finding.status is not Status.SKIPPED]
    required = [finding for finding in counted if finding.required]
    deciding = [finding for finding in counted if finding.required or (min_score is not None and finding.weight)]
    scored = [finding for finding in counted if finding.status in _SCORED and finding.weight]
    score = _weighted_mean(scored)
    is_low = min_score is not None and score is not None and score < min_score - 1e-9
    failing = {finding.check for finding in required if finding.status is Status.FAILED}
    if is_low:
        failing |= {"min_score", *(finding.check for finding in scored if finding.status is not Status.PASSED)}

    def ending(status: Status, reason: str) -> Judgement:
        return Judgement(status, score, reason, tuple(sorted(failing)))

    failed = _first(required, Status.FAILED)
    stale = _first(counted, Status.STALE)
    if stale and not (failed and answers_changed):
        return ending(Status.STALE, _why(stale))
    if broken := _first(deciding, Status.ERROR) or _first(required, Status.UNKNOWN):
        return ending(Status.ERROR, _why(broken))
    if failed:
        return ending(Status.FAILED, _why(failed))
    if pending := _first(deciding, Status.PENDING):
        return ending(Status.PENDING, _why(pending))
    if is_low:
        worst = min(scored, key=lambda finding: finding.score or 0)
        return ending(Status.FAILED, f"the score is {score:.2f}, below min_score {min_score:g}. {_why(worst)}")
    # A policy alone passes a case only where the case has no check of its own.
    own = [finding for finding in findings if not finding.policy and not finding.aside]
    has_passed = any(finding.required and finding.status is Status.PASSED for finding in own or counted)
    if has_passed or (min_score and scored):
        return ending(Status.PASSED, "")
    return ending(Status.SKIPPED, "no check that could fail the case was run")


def _weighted_mean(scored: Sequence[Finding]) -> float | None:
    total = sum(finding.weight for finding in scored)
    return sum(finding.weight * (finding.score or 0) for finding in scored) / total if total else None


def _first(findings: Iterable[Finding], status: Status) -> Finding | None:
    return next((finding for finding in findings if finding.status is status), None)


def _why(finding: Finding) -> str:
    subject = f"policy {finding.policy}" if finding.policy else finding.judge
    if finding.status is Status.UNKNOWN:
        subject += " is unknown"
    place = f"turn {finding.turn}, " if finding.turn else ""
    return f"{place}{subject}: {finding.reason}"
