"""`stable_prefix`: each model call begins with the whole of the call before it, so that a prompt cache can serve it."""

import re
from collections.abc import Sequence

from pydantic import field_validator

from aes import providers
from aes.checks.check import Check, Evidence, Layer, why_unseen
from aes.core.exchange import Channel, Exchange, agent_requests
from aes.core.text import clip, common_start, count, quote
from aes.core.transcript import Hidden
from aes.core.verdict import Item, Verdict
from aes.providers.cache_key import HISTORY, SYSTEM, CachePart
from aes.recording.drift import address
from aes.recording.match import MOMENT
from aes.recording.prompt_cache import PrefixBreak, Step, steps_among

_SHOWN = 80
_SHOWN_BEFORE = 40
_WORD_GAP = re.compile(r'[\s"]+')


class StablePrefix(Check):
    """Each model call that continues a conversation begins with the whole of the call before it, so that a prompt
    cache can serve it. A failure names the first place that differs, and about how many tokens it costs.

    - A time in the system prompt, reordered tools or a rewritten history fails it. The `history` that aes gives an
      agent holds no tool calls, so an agent with tools that builds each turn from it rewrites its history.
    - After the model, calls are compared in the provider's order. OpenAI: reasoning effort, tools, the output format,
      instructions, messages. Anthropic: tools, system prompt, `tool_choice`, `thinking`, `output_config`, messages.
      Bedrock: tools, system prompt, messages. For Gemini and Ollama, aes assumes system prompt, tools, messages.
    - Markers such as `cache_control` may move. A message's own `id`, and options such as `temperature`, do not count.
    - Sub-agents, hand-overs and side calls are other conversations. aes tells them by a different system prompt with
      different tools, or by messages that do not go on from an earlier call.
    - The real requests are compared, whatever matching forgives, and in replay the recorded ones too. So after you
      mend a time that changed, record the case again with `aes record --all`.
    - It is unknown where aes saw no model call, or could not see or read one. With a single call, it passes.
    """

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
        steps = _steps(evidence.tape.exchanges, evidence)
        found = _breaks(steps)
        recorded = _recorded_breaks(evidence)
        doubt = _why_unknown(evidence)
        items = [Item(f"stable_prefix: no change in {section}") for section in recorded | found]
        if doubt and not items:
            return Verdict(None, reason=f"expected each model call to begin with the call before it, but {doubt}")
        if not items:
            return Verdict(True, reason=f"found {count(len(steps), 'continuing call')}, and no break")
        if doubt:
            items.append(Item("stable_prefix is unknown"))
        remedy = "That is in the recording. If you have mended it since, run `aes record --all` for this case"
        reason = "; ".join(found.values()) or f"{'; '.join(recorded.values())}. {remedy}"
        return Verdict(False, reason=reason, items=items)


def _recorded_breaks(evidence: Evidence) -> dict[str, str]:
    """Find the breaks in the recorded requests, by section.

    Calls that come from a take are fast, so a time that changed from one to the next may now stand still. That goes for
    the calls that `aes record` reuses too. The new take cannot show the change, so a recorded choice names it.
    """
    tape = evidence.tape
    is_replay = tape.replays(Channel.AGENT)
    if not is_replay and not any(exchange.channel is Channel.AGENT for exchange in tape.reused):
        return {}
    steps = _steps(tape.recorded.exchanges, evidence)
    breaks = _breaks(steps if is_replay else [step for step in steps if step.broken and _is_changed_time(step.broken)])
    choice = f"stable_prefix {len(evidence.transcript.turns)}/{len(evidence.turns)}"
    recorded = tape.recorded.recorded_choices.get(choice, "").splitlines()
    if sections := recorded if is_replay else list(dict.fromkeys([*recorded, *breaks])):
        tape.record_choice(choice, "\n".join(sections))
    return {section: f"a time in {section} changes from call to call" for section in recorded} | breaks


def _is_changed_time(broken: PrefixBreak) -> bool:
    return broken.new is not None and MOMENT.sub("", broken.old.text) == MOMENT.sub("", broken.new.text)


def _steps(exchanges: Sequence[Exchange], evidence: Evidence) -> list[Step]:
    """List the pairs of a call and the one that it continues, for the calls of the turns under judgement."""
    turns = evidence.transcript.turns
    first_turn = len(turns) - len(evidence.turns) + 1
    return [step for step in steps_among(exchanges, turns) if step.call.turn >= first_turn]


def _why_unknown(evidence: Evidence) -> str:
    """Say why aes missed a model call, or return "". Every turn so far counts, since a later one may continue it."""
    turns = evidence.transcript.turns
    if unseen := why_unseen(turns, Hidden.MODEL_CALLS):
        return unseen
    requests = agent_requests(evidence.tape.exchanges)
    asking = [request for request in requests if request.method == "POST" and providers.is_chat(request)]
    for request in asking:
        if providers.read_prompt(request) is None:
            return f"aes cannot read the request to {address(request)}"
    if any(call.unread for turn in turns for call in turn.model_calls):
        return "aes cannot read all of a model's answer"
    return "" if asking else "aes saw no model call"


def _changed_part(broken: PrefixBreak) -> CachePart:
    """Return the part that caused the break: the old one, or a new one that was inserted ahead of it."""
    new = broken.new
    is_put_in = new is not None and new.section != broken.old.section and broken.old.section in (SYSTEM, HISTORY)
    return new if new and is_put_in and new.section != HISTORY else broken.old


def _breaks(steps: Sequence[Step]) -> dict[str, str]:
    """Describe the first break in each section of the request, and what it costs."""
    by_section: dict[str, list[tuple[Step, PrefixBreak]]] = {}
    for step in steps:
        if step.broken:
            by_section.setdefault(_changed_part(step.broken).section, []).append((step, step.broken))
    reasons = {}
    for section, ((step, broken), *later) in by_section.items():
        reasons[section] = (
            f"call {step.call.number} differs from call {step.earlier.number} in {section}, "
            f"at {_changed_part(broken).place}: {_change(broken)}. That costs about {count(broken.tokens, 'token')}"
        )
        if later:
            reasons[section] += (
                f", and {sum(each.tokens for _, each in later):,} more in {count(len(later), 'later call')}"
            )
    return reasons


def _change(broken: PrefixBreak) -> str:
    if broken.new is None or broken.new.section != broken.old.section:
        part = _changed_part(broken)
        what = "a message" if part.opens_message else _excerpt(part.text, 0)
        return f"{what} was {'removed' if part is broken.old else 'added'}"
    if broken.old.opens_message or broken.new.opens_message:
        return "that message was dropped or replaced, or its tool calls changed"
    old = broken.old.text
    new = broken.new.text
    end = common_start(old, new)
    # An excerpt begins between words: half a secret would escape redaction.
    gap = _WORD_GAP.search(old, max(end - _SHOWN_BEFORE, 0), end)
    if end > _SHOWN_BEFORE and gap is None:
        return f"it changed after {count(end, 'character')}"
    start = gap.end() if gap and end > _SHOWN_BEFORE else 0
    return f"{_excerpt(old, start)} became {_excerpt(new, start)}"


def _excerpt(text: str, start: int) -> str:
    """Show a text from this index on: JSON as it is, and anything else in quotes."""
    return f"`{clip(text[start:], _SHOWN)}`" if text.startswith("{") else quote(text[start:], _SHOWN)
