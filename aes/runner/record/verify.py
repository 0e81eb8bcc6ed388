"""What the check replay of a new take shows, before that is saved."""

from aes.data.exchange import Kind
from aes.data.text import as_text, dumps
from aes.data.verdict import Status
from aes.redaction.redactor import HIDDEN
from aes.replay.drift import json_path
from aes.replay.ignore import remedy
from aes.replay.tape import Tape
from aes.runner.trial.attempt import Attempt

_MARKED = (
    "A tool that is marked gives back only its result or exception: not a change to its arguments, "
    "nor a library's object that the exception holds."
)


def why_it_cannot_replay(live: Attempt, replay: Attempt) -> str:
    """Empty where the replay came to the verdicts that the live trial had."""
    trial = replay.trial
    exchanges = replay.tape.recorded.exchanges
    hidden = HIDDEN.search(dumps([exchange.reply for exchange in exchanges]))
    also = f" The recording hides {hidden[0]}: narrow `redact`, or keep secrets out of answers." if hidden else ""
    if any(exchange.request.kind is Kind.TOOL for exchange in exchanges):
        also += f"\n{_MARKED}"
    if trial.drift:
        lines = "".join(f"\n  {line}" for line in trial.drift[0].lines)
        return f"on a second run {trial.drift[0].cause}.{lines}\n{_advice_on_drift(replay.tape)}.{also}"
    if trial.fault and trial.fault is not live.trial.fault:
        return f"on a second run {trial.reason}\nMark tools that cannot run twice with @aes.tool.{also}"
    for was, now in zip(live.trial.verdicts, trial.verdicts, strict=False):
        if (was.judge, was.status) != (now.judge, now.status) and was.status is not Status.ERROR:
            advice = "" if hidden else " Mark what varies between runs, such as chance or a clock, with @aes.tool."
            change = f"{was.judge} {was.status} live but {now.status} in replay"
            return f"{change} ({now.reason or was.reason}).{advice}{also}"
    return ""


def _advice_on_drift(tape: Tape) -> str:
    advice = "Mark the tool that varies with @aes.tool, or list it in recorded_tools"
    if not tape.misses:
        advice = "If the agent caches that call, turn the cache off under aes, or list its URL in shared_requests"
    found = tape.first_difference
    if not found or found.path[0] not in ("body", "query", "to"):
        return advice
    entry = remedy(as_text(str(found.old)), as_text(str(found.new)), json_path(found.path[1:]))
    if entry in ("$.sha256", "$.bytes"):  # They stand for every binary body.
        return f"{advice}, or list that service in allow_hosts"
    return advice if entry == "$" else f'{advice}, or set ignore = ["{entry}"]'
