"""Handing results to whoever asked for the run."""

from collections.abc import Awaitable, Callable, Mapping

from aes.core.result import CaseResult, Key
from aes.core.verdict import Status
from aes.runner.results import with_late_call

Deliver = Callable[[CaseResult], Awaitable[None]]
"""Is given each case's result as it ends. A later result for a case replaces an earlier one.

A slow one holds the work back. If it raises, no further case is started, and the run raises the same.
"""


def into(results: dict[Key, CaseResult]) -> Deliver:
    """Keeps the latest result of each case."""

    async def deliver(result: CaseResult) -> None:
        results[result.key] = result

    return deliver


async def deliver_late_calls(late: Mapping[Key, str], delivered: list[CaseResult], deliver: Deliver) -> None:
    """Deliver anew, and red, each case whose threads made a call after it had ended. `delivered` gets it too."""
    if not late:
        return
    latest = {result.key: result for result in delivered if result.key in late}
    for key, result in latest.items():
        if result.status not in (Status.ERROR, Status.STALE):
            red = with_late_call(result, late[key])
            delivered.append(red)
            await deliver(red)
