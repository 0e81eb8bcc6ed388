"""Recording a call that is not HTTP: a judge's question, or a turn of an agent whose answers alone are recorded."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aes.capture.current import TapeContext, use_tape
from aes.core.exchange import Exchange, Kind, Reply, Request


async def taped(context: TapeContext, request: Request, live: Callable[[], Awaitable[Any]]) -> Exchange:
    """Return the answered exchange. `live` makes the real call and returns JSON; nothing inside it is recorded.

    Raises `Miss` or `Abort` where the tape refuses the call, and whatever `live` raises.
    """
    tape = context.tape
    exchange, answered = tape.play(context.channel, request)
    is_paid_question = not answered and request.kind is Kind.MODEL
    await asyncio.sleep(tape.wait_for_turn() if is_paid_question else 0)
    if answered:
        return exchange
    started = time.monotonic()
    try:
        with use_tape(None):
            exchange.reply = Reply(json=await live())
    except BaseException:
        tape.withdraw(exchange)
        raise
    exchange.seconds = round(time.monotonic() - started, 3)
    return exchange
