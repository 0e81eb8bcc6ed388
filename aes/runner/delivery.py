"""Handing results from the tasks that produce them to the one loop that reads them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping
from typing import Any

from aes.data.result import CaseResult, Key
from aes.data.verdict import Status
from aes.runner.results import with_late_call

Deliver = Callable[[CaseResult], Awaitable[None]]
Results = AsyncGenerator[CaseResult, None]
"""Each case's result as it ends. A later result for a case replaces an earlier one. Closing it stops the work."""


async def as_delivered(produce: Callable[[Deliver], Coroutine[Any, Any, None]]) -> Results:
    """Yield what `produce` delivers, and raise what it raises.

    A delivery returns only once the reader has dealt with it. So a reader that stops has started no
    further case, and a slow one holds the work back.
    """
    loop = asyncio.get_running_loop()
    waiting: deque[tuple[CaseResult, asyncio.Future[None]]] = deque()
    has_news = asyncio.Event()

    def deliver(result: CaseResult) -> Awaitable[None]:
        read = loop.create_future()
        waiting.append((result, read))
        has_news.set()
        return read

    producer = loop.create_task(produce(deliver))
    producer.add_done_callback(lambda _: has_news.set())
    try:
        while not producer.done() or waiting:
            await has_news.wait()
            while waiting:
                result, read = waiting.popleft()
                yield result
                if not read.done():
                    read.set_result(None)
            has_news.clear()
        producer.result()
    finally:
        producer.cancel()
        await asyncio.wait([producer])


async def deliver_late_calls(late: Mapping[Key, str], delivered: dict[Key, CaseResult], deliver: Deliver) -> None:
    """Deliver anew, and red, each case whose threads made a call after it had ended."""
    for key, call in late.items():
        if key in delivered and delivered[key].status not in (Status.ERROR, Status.STALE):
            delivered[key] = with_late_call(delivered[key], call)
            await deliver(delivered[key])
