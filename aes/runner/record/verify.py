"""Explaining why a new take did not pass its check replay."""

from collections.abc import Sequence

from aes.core.case import Case
from aes.core.exchange import Kind
from aes.core.problem import ProblemKind
from aes.core.text import dumps
from aes.core.verdict import Status
from aes.recording.drift import advise, leaked_case
from aes.recording.match import NearMiss
from aes.redaction.redactor import HIDDEN
from aes.runner.resources import Resources
from aes.runner.trial import Attempt

_MARKED = (
    "A tool that is marked gives back only its result or exception, and what it did to the workspace: "
    "not a change to its arguments, nor a library's object that the exception holds."
)
_MARK_IT = "Mark the tool that varies with @aes.tool, or list it in recorded_tools."
_STOP_CACHING = "If the agent caches that call, turn the cache off under aes, or list its URL in shared_requests."
_SHARED_AGENT = (
    "The agent object is shared between trials, and keeps its history. Make a new agent, or a new thread or "
    "session id for its memory, in each trial, and take earlier turns from the `history` parameter."
)


def why_it_cannot_replay(
    resources: Resources, case: Case, live: Attempt, replay: Attempt, lenient: Attempt | None
) -> str:
    """Say why a take must not be saved. Return "" where its replay came to the verdicts that the live trial had.

    `lenient` is a further replay with the policy `LenientReplay`, for a take whose replay missed.
    """
    trial = replay.trial
    exchanges = replay.log.recorded.exchanges
    hidden = HIDDEN.search(dumps([exchange.reply for exchange in exchanges]))
    also = f" The recording hides {hidden[0]}: narrow `redact`, or keep secrets out of answers." if hidden else ""
    if any(exchange.request.kind is Kind.TOOL for exchange in exchanges):
        also += f"\n{_MARKED}"
    if misses := (lenient and lenient.log.near_misses) or replay.log.near_misses:
        return _what_varies(resources, case, misses, live) + also
    if trial.drift:
        lines = "".join(f"\n  {line}" for line in trial.drift[0].lines)
        advice = _MARK_IT if replay.log.first(ProblemKind.MISS) else _STOP_CACHING
        return f"on a second run {trial.drift[0].cause}.{lines}\n{advice}{also}"
    if trial.fault and trial.fault is not live.trial.fault:
        return f"on a second run {trial.reason}\nMark tools that cannot run twice with @aes.tool.{also}"
    for was, now in zip(live.trial.verdicts, trial.verdicts, strict=False):
        if (was.judge, was.status) != (now.judge, now.status) and was.status is not Status.ERROR:
            advice = "" if hidden else " Mark what varies between runs, such as chance or a clock, with @aes.tool."
            change = f"{was.judge} {was.status} live but {now.status} in replay"
            return f"{change} ({now.reason or was.reason}).{advice}{also}"
    return ""


def _what_varies(resources: Resources, case: Case, misses: Sequence[NearMiss], live: Attempt) -> str:
    leaked = leaked_case(misses, case, resources.agents.openings)
    if leaked is None:
        return live.log.redactor.text(advise(misses, resources.settings))
    origin = "an earlier trial of this case" if leaked == case.key else f"the case {'/'.join(leaked)}"
    return f"its requests hold messages of {origin}.\n{_SHARED_AGENT}"
