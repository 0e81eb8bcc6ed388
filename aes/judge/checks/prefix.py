"""`stable_prefix`: each model call begins with the whole of the call before it, so that a prompt cache can serve it."""

import re
from collections.abc import Sequence

from pydantic import field_validator

from aes import providers
from aes.data.exchange import Channel, Exchange
from aes.data.text import common_start, count, quote
from aes.data.transcript import Hidden
from aes.data.verdict import Item, Verdict
from aes.judge.check import Check, Evidence, Layer
from aes.judge.sight import hiding, unknown
from aes.providers.cache_key import HISTORY, SYSTEM, CachePart
from aes.replay.drift import address
from aes.replay.prefix import PrefixBreak, Step, steps_among

_EXPECTED = "each model call to begin with the call before it"
_SHOWN = 60
_LAST_WORDS = re.compile(r'(?:[^\s"]+ ){0,2}[^\s"]*\Z')


class StablePrefix(Check):
    layer = Layer.PROCESS
    survives_redaction = True

    stable_prefix: bool

    @field_validator("stable_prefix")
    @classmethod
    def _can_fail(cls, value: bool) -> bool:
        if not value:
            raise ValueError("`false` checks nothing. Write `true`, or leave the check out")
        return value

    def evaluate(self, evidence: Evidence) -> Verdict:
        tape = evidence.tape
        steps = _steps(tape.exchanges, evidence)
        # A replay is fast, so a time that changed from call to call when it was recorded may now stand still.
        recorded = _steps(tape.recorded.exchanges, evidence) if tape.replays(Channel.AGENT) else []
        doubt = _doubt(evidence)
        breaks = [(step, step.broken) for step in (*recorded, *steps) if step.broken]
        if not breaks:
            return doubt or Verdict(True, reason=f"found {count(len(steps), 'continuing call')}, and no break")

        is_broken_now = any(step.broken for step in steps)
        reason = _reason(steps if is_broken_now else recorded)
        if not is_broken_now:
            reason += ". That is in the recording: if you have mended it since, run `aes record --all` for this case"
        sections = dict.fromkeys(_section(broken) for _, broken in breaks)
        items = [Item(f"stable_prefix: no change in {section}") for section in sections]
        return Verdict(False, reason=reason, items=[*items, Item("stable_prefix is unknown")] if doubt else items)


def _steps(exchanges: Sequence[Exchange], evidence: Evidence) -> list[Step]:
    """Those that end in a turn under judgement."""
    turns = evidence.transcript.turns
    first_turn = len(turns) - len(evidence.turns) + 1
    return [step for step in steps_among(exchanges, turns) if step.call.exchange.turn >= first_turn]


def _doubt(evidence: Evidence) -> Verdict | None:
    """Why finding no break is no pass. A call of this turn may continue one of any earlier turn."""
    turns = evidence.transcript.turns
    if spot := hiding(turns, Hidden.MODEL_CALLS):
        return unknown(_EXPECTED, spot)
    requests = [each.request for each in evidence.tape.exchanges if each.channel is Channel.AGENT]
    asking = [request for request in requests if request.method == "POST" and providers.converses(request)]
    if unread := next((request for request in asking if providers.read_prompt(request) is None), None):
        return Verdict(None, reason=f"expected {_EXPECTED}, but aes cannot read the request to {address(unread)}")
    if any(call.unread for turn in turns for call in turn.model_calls):
        return Verdict(None, reason=f"expected {_EXPECTED}, but aes cannot read all of a model's answer")
    return None if asking else Verdict(None, reason=f"expected {_EXPECTED}, but aes saw no model call")


def _changed_part(broken: PrefixBreak) -> CachePart:
    """Where something is put in ahead of the old part, that is the change."""
    new = broken.new
    is_put_in = new is not None and new.section != broken.old.section and broken.old.section in (SYSTEM, HISTORY)
    return new if new and is_put_in and new.section != HISTORY else broken.old


def _section(broken: PrefixBreak) -> str:
    return _changed_part(broken).section


def _reason(steps: Sequence[Step]) -> str:
    (step, broken), *later = [(step, step.broken) for step in steps if step.broken]
    part = _changed_part(broken)
    old = broken.old.text
    new = broken.new.text if broken.new else ""
    if broken.new and broken.new.section == broken.old.section:
        # An excerpt begins between words: half a secret would escape redaction.
        start = len(_LAST_WORDS.sub("", old[: common_start(old, new)], count=1))
        change = f"{quote(old[start:], _SHOWN)} became {quote(new[start:], _SHOWN)}"
    else:
        change = f"{quote(part.text, _SHOWN)} was {'removed' if part is broken.old else 'added'}"
    reason = (
        f"call {step.call.number} differs from call {step.earlier.number} in {part.section}, at {part.place}: "
        f"{change}. That costs about {count(broken.tokens, 'token')}"
    )
    if later:
        reason += f", and {count(len(later), 'later break')} about {sum(each.tokens for _, each in later):,} more"
    return reason
