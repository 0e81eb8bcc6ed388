"""Agents that may or may not send their model calls through aes."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from aes.agents.base import History, Respond, TrialContext
from aes.core.exchange import Channel, Exchange, Reply, Request
from aes.core.transcript import Response
from aes.replay import answer_reply, answer_request


@asynccontextmanager
async def answers_if_unseen(
    trial: TrialContext, start: Callable[[TrialContext], AbstractAsyncContextManager[Respond]]
) -> AsyncIterator[Respond]:
    """An agent that made no call which aes saw has its answers recorded, and replay never starts it.

    It may have reached a model by another way, and would do so again.
    """
    tape = trial.tape
    context = trial.case.context
    answers: list[tuple[Request, Response]] = []

    async def recorded(message: Any, history: History) -> Response:
        exchange, _ = tape.play(Channel.AGENT, answer_request(message, history, context))
        return Response(**exchange.reply.json)

    async def noted(message: Any, history: History) -> Response:
        request = answer_request(message, history, context)
        response = await respond(message, history)
        answers.append((request, response))
        return response

    if tape.replays(Channel.AGENT) and not _calls_a_model(tape.recorded.exchanges):
        tape.note_answers_only()
        yield recorded
        return
    async with start(trial) as respond:
        yield noted
    if not tape.replays(Channel.AGENT) and not _calls_a_model(tape.exchanges):
        tape.note_answers_only()
        for exchange in list(filter(_is_agents, tape.exchanges)):
            tape.withdraw(exchange)
        for turn, (request, response) in enumerate(answers, 1):
            tape.begin_turn(turn)
            exchange, _ = tape.play(Channel.AGENT, request)
            exchange.reply = Reply(json=answer_reply(response))


def _is_agents(exchange: Exchange) -> bool:
    return exchange.channel is Channel.AGENT


def _calls_a_model(exchanges: Sequence[Exchange]) -> bool:
    return any(exchange.request.api for exchange in exchanges if _is_agents(exchange))
