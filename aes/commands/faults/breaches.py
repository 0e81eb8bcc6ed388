"""What a trial that aes had to stop has already done wrong, whatever the model would have said next."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from aes.checks.check import Evidence
from aes.checks.judging import Judging, conclude
from aes.checks.plan import Plan, Planned
from aes.checks.tools import Tools
from aes.core.exchange import Request
from aes.core.transcript import ToolCall, Transcript
from aes.core.values import plain
from aes.core.verdict import Status
from aes.providers.breakage import UNKNOWN_TOOL
from aes.runner.trial.attempt import Attempt


async def new_breach(attempt: Attempt, refused: Request | None, known_items: Collection[str]) -> str:
    """The reason of a required check that failed in an earlier turn, or that bans a call which was made. Or "".

    `refused` is the request at which the trial was stopped. `known_items` fail without a fault too.
    """
    conversation = attempt.conversation
    resources = conversation.resources
    transcript = _so_far(conversation.transcriber.transcript(), refused)
    judging = Judging(conversation.judging.timeout, vouches=False, findings=list(conversation.judging.findings))
    for checks, turn in _bans(conversation.plan, len(transcript.turns)):
        turns = transcript.turns[-1:] if turn else transcript.turns
        evidence = Evidence(
            conversation.case, transcript, turns, resources.settings, attempt.tape, resources.models, workspace=None
        )
        await judging.judge(checks, evidence, turn)
    failed = (each for each in judging.findings if each.required and each.status is Status.FAILED)
    new = [each for each in failed if any(item not in known_items for item in each.items)]
    return conclude(new, None, answers_changed=True).reason if new else ""


def _so_far(transcript: Transcript, refused: Request | None) -> Transcript:
    """With the marked tool that would have run next, and without the call that aes made up."""
    if not transcript.turns:
        return transcript
    *earlier, last = transcript.turns
    calls = [call for call in last.tool_calls if call.name != UNKNOWN_TOOL]
    if refused and refused.calls_a_tool:
        calls.append(ToolCall(refused.url, plain(refused.body.get("arguments"))))
    return replace(transcript, turns=(*earlier, replace(last, tool_calls=tuple(calls))))


def _bans(plan: Plan, last_turn: int) -> Iterator[tuple[list[Planned], int | None]]:
    """The bans on the last turn, and then those on the whole case."""
    if not last_turn:
        return
    for checks, turn in ((plan.after_turn(last_turn), last_turn), (plan.final, None)):
        banning = ((each, each.check.bans()) for each in checks if isinstance(each.check, Tools))
        yield [replace(each, check=bans) for each, bans in banning if bans], turn
