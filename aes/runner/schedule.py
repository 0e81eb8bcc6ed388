"""Running many cases in this process."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping

from msgspec.structs import replace

from aes.data.case import Case
from aes.data.result import CaseResult, Drift, Key, Source
from aes.data.verdict import Status
from aes.runner.case import run_live, run_replay, unrun
from aes.runner.trial.harness import Harness

Work = Iterable[tuple[int, Case]]
"""Cases, each with its position among all that were loaded."""
Deliver = Callable[[CaseResult], Awaitable[None]]


async def run_cases(harness: Harness, work: Work, deliver: Deliver) -> None:
    """Deliver each case's result as it ends. A later result for a case replaces an earlier one."""
    queue = iter(work)
    delivered: dict[Key, CaseResult] = {}

    async def serve() -> None:
        for position, case in queue:
            result = delivered[case.key] = replace(await run_case(harness, case), position=position)
            await deliver(result)

    workers = [asyncio.create_task(serve()) for _ in range(harness.settings.concurrency)]
    try:
        with harness.watchdog.running():
            await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
        await harness.models.close()
    await report_late_calls(harness.rules.late, delivered, deliver)


async def report_late_calls(late: Mapping[Key, str], delivered: dict[Key, CaseResult], deliver: Deliver) -> None:
    for key, call in list(late.items()):
        if key in delivered and delivered[key].status not in (Status.ERROR, Status.STALE):
            delivered[key] = _with_late_call(delivered[key], call)
            await deliver(delivered[key])


async def run_case(harness: Harness, case: Case) -> CaseResult:
    source = harness.job.source
    if case.skip:
        return unrun(case, Status.SKIPPED, case.skip if isinstance(case.skip, str) else "skipped", source)
    plan = harness.planner.plan(case)
    if source is Source.RECORD:
        from aes.runner.record.recorder import record_case

        return await record_case(harness, case, plan)
    return await (run_replay if source is Source.REPLAY else run_live)(harness, case, plan)


def _with_late_call(result: CaseResult, call: str) -> CaseResult:
    """A call that came after its trial was refused, so what was judged is not all that the agent does."""
    cause = f"a thread or task of this case made {call} after the case had ended. Wait for it before answering"
    status = Status.STALE if result.trials[0].source is Source.REPLAY else Status.ERROR
    first = replace(result.trials[0], status=status, reason=cause, drift=(Drift(cause),) * (status is Status.STALE))
    return replace(result, status=status, reason=cause, trials=(first, *result.trials[1:]))
