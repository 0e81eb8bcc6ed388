"""The check replay of a new take, before it is saved."""

from aes.data.case import Case
from aes.data.exchange import Kind
from aes.data.result import Trial
from aes.data.text import as_text, dumps
from aes.data.verdict import Status
from aes.judge.plan import Plan
from aes.redaction.redactor import HIDDEN
from aes.replay.drift import json_path
from aes.replay.ignore import remedy
from aes.replay.take import Take
from aes.runner.trial.attempt import Attempt, run_trial
from aes.runner.trial.harness import Harness

_MARKED = (
    "A tool that is marked gives back only its result or exception: not a change to its arguments, "
    "nor a library's object that the exception holds."
)


async def why_it_cannot_replay(harness: Harness, case: Case, plan: Plan, live: Attempt, take: Take, salt: str) -> str:
    """Empty where the take replays to the verdicts that the live trial had."""
    again = await run_trial(harness, case, plan, take, (), salt)
    trial, hidden = again.trial, HIDDEN.search(dumps([exchange.reply for exchange in take.exchanges]))
    also = f" The recording hides {hidden[0]}: narrow `redact`, or keep secrets out of answers." if hidden else ""
    if any(exchange.request.kind is Kind.TOOL for exchange in take.exchanges):
        also += f"\n{_MARKED}"
    if trial.drift:
        lines = "".join(f"\n  {line}" for line in trial.drift[0].lines)
        advice = "Mark the tool that varies with @aes.tool, or list it in recorded_tools"
        if not again.tape.misses:
            advice = "If the agent caches that call, turn the cache off under aes, or list its URL in shared_requests"
        if (found := again.tape.volatile) and found.path[0] in ("body", "query", "to"):
            entry = remedy(as_text(str(found.old)), as_text(str(found.new)), json_path(found.path[1:]))
            if entry in ("$.sha256", "$.bytes"):  # They stand for every binary body.
                advice += ", or list that service in allow_hosts"
            elif entry != "$":
                advice += f', or set ignore = ["{entry}"]'
        return f"on a second run {trial.drift[0].cause}.{lines}\n{advice}.{also}"
    if trial.fault and trial.fault is not live.trial.fault:
        return f"on a second run {trial.reason}\nMark tools that cannot run twice with @aes.tool.{also}"
    for was, now in zip(_verdicts(live.trial), _verdicts(trial), strict=False):
        if was[:2] != now[:2] and was[1] is not Status.ERROR:
            advice = "" if hidden else " Mark what varies between runs, such as chance or a clock, with @aes.tool."
            return f"{was[0]} {was[1]} live but {now[1]} in replay ({now[2] or was[2]}).{advice}{also}"
    return ""


def _verdicts(trial: Trial) -> list[tuple[str, Status, str]]:
    return [(finding.judge, finding.status, finding.reason) for finding in trial.verdicts]
