"""A whole run: its cases, its place in history, and the gate's decision."""

import asyncio
import contextlib
import difflib
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.marking import OBSERVED_TOOLS
from aes.capture.supervision import guard_name
from aes.checks.judging import Planner
from aes.core.case import Case
from aes.core.git import GIT_FAILED, edits_digest, run_git
from aes.core.progress import progress
from aes.core.result import CaseResult, Run, RunInfo, Source
from aes.core.signals import STOPPING, handled
from aes.core.text import quote
from aes.gate.decision import Decision, decide, is_surely_fatal, undecided_warnings
from aes.gate.summary import Summary, summarise
from aes.history.pooling import cases_to_flag
from aes.history.redaction import ResultRedactor
from aes.history.writer import Writer
from aes.runner.options import SessionOptions
from aes.runner.reruns import Executor, Rerunner
from aes.runner.selection import Selection
from aes.runner.session import Session

_KEPT_SETTINGS = {
    "agent",
    "concurrency",
    "timeout",
    "trials",
    "confirm",
    "mode",
    "replay",
    "judge_model",
    "simulator_model",
}


class _FailedFast(Exception):
    """Under `--fail-fast`, a case has made the run red."""


class Finished(Struct, frozen=True):
    run: Run
    gate: Decision
    summary: Summary
    interrupted: bool


def new_run(options: SessionOptions) -> RunInfo:
    now = datetime.now(UTC)
    info = RunInfo(
        id=f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
        source=options.source,
        started=now.isoformat(timespec="seconds"),
        complete=False,
        guard=guard_name(),
        settings=options.settings.model_dump(mode="json", include=_KEPT_SETTINGS),
    )
    return ResultRedactor(options.settings).info(info)  # An agent's command line may hold a key.


def ended(info: RunInfo, started: float, *, complete: bool = True) -> RunInfo:
    now = datetime.now(UTC).isoformat()
    return replace(info, complete=complete, seconds=round(time.monotonic() - started, 3), ended=now)


def git_position(options: SessionOptions) -> dict[str, str]:
    """Return the commit, the branch and a digest of uncommitted edits, or nothing for a project that is not in git."""
    settings = options.settings
    written = settings.recordings_path.resolve() if options.source is Source.RECORD else None
    try:
        found = run_git(settings.root, "rev-parse", "--show-toplevel", "HEAD", "--abbrev-ref", "HEAD")
        top, commit, branch = found.splitlines()[-3:]
        edits = edits_digest(Path(os.fsdecode(top)), (settings.root / settings.cases).resolve(), written)
    except GIT_FAILED:
        return {}
    return {"commit": commit.decode(), "branch": branch.decode(errors="replace"), "edits": edits}


async def run_suite(
    session: Session,
    info: RunInfo,
    executor: Executor,
    selection: Selection,
    say: Callable[[str], None],
    report_early: Callable[[Run], None],
    *,
    done: tuple[CaseResult, ...] = (),
    fail_fast: bool = False,
) -> Finished:
    """Run the cases and then their reruns, to the end or until a signal, saving results as they come.

    `done` holds the results of a resumed run, whose cases are selected too. `say` is told why reruns are made.
    `report_early` is given the finished cases, in the watchdog's thread, if an agent that hangs ends the process.
    """
    results = {case.key: case for case in done}
    baseline = session.options.baseline
    started = time.monotonic()
    writer = Writer(session.history, info)

    async def keep(case: CaseResult) -> None:
        results[case.key] = case
        await writer.add_case(case)

    async def collect() -> None:
        left = [item for item in selection if item[1].key not in results] if done else selection

        async def deliver(case: CaseResult) -> None:
            advance(case.status)
            await keep(case)
            if fail_fast and is_surely_fatal(case, baseline):
                raise _FailedFast

        with progress(len(selection.cases) - len(done), "Cases") as advance:
            await executor.run(left, deliver, writer.add_trial)
        await Rerunner(session, executor, len(selection.cases), say).settle(selection, list(results.values()), keep)

    def so_far(*, complete: bool) -> Run:
        return Run(ended(info, started, complete=complete), sorted(results.values(), key=lambda case: case.position))

    session.resources.watchdog.before_exit = lambda: report_early(so_far(complete=False))
    running = asyncio.ensure_future(collect())
    with stopping_on_signals(running) as signalled:
        await asyncio.wait([running])
        complete = not running.cancelled() and not running.exception()
        run = so_far(complete=complete)
        gate = decide(run, baseline)
        summary = summarise(run)
        if why := session.resources.ledger.uncountable:
            run.warn(f"{why}.")
        if complete:
            run.warn(*undecided_warnings(gate.diff))
            run.warn(*_unoffered_tool_warnings(run, selection.cases, session.resources.planner))
        run.warn(writer.close(run, summary, cases_to_flag(run, gate.diff)))
    with contextlib.suppress(asyncio.CancelledError, _FailedFast):
        running.result()
    return Finished(run, gate, summary, bool(signalled))


@contextlib.contextmanager
def stopping_on_signals(work: asyncio.Future[Any]) -> Iterator[list[int]]:
    """Cancel the work at the first signal, and raise `KeyboardInterrupt` at the second. Yield those received."""
    loop = asyncio.get_running_loop()
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            loop.call_soon_threadsafe(work.cancel)
            STOPPING.set()
        else:  # The loop is blocked, or the user will not wait.
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    with handled(numbers, stop):
        yield received


def _unoffered_tool_warnings(run: Run, cases: Iterable[Case], planner: Planner) -> Iterator[str]:
    """Warn of forbidden tools that no model was offered, since a misspelt one would forbid nothing.

    One case may offer no tools, as a router does, so the whole run is looked at.
    """
    trials = [trial for case in run for trial in case.trials if trial.models]
    if not trials or not planner.has_met_a_forbidden_tool:
        return
    unseen = {name for case in cases for planned in planner.plan(case) for name in planned.check.forbidden_tools()}
    warned = " ".join({warning for trial in trials for warning in trial.warnings})
    unseen = {name for name in unseen if f"forbidden tool {quote(name)}" not in warned}
    offered = set(OBSERVED_TOOLS)
    for trial in trials:
        unseen -= offered
        if not unseen:
            return
        transcript = trial.transcript
        offered.update(name for tools in transcript.tool_lists for name in tools)
        offered.update(call.name for call in transcript.tool_calls)
    sees_every_case = not run.info.filtered and not run.info.shard
    for name in sorted(unseen - offered):
        warning = f"No case's model was offered the forbidden tool {quote(name)}."
        if close := difflib.get_close_matches(name, offered, n=1, cutoff=0.7):
            yield f"{warning} Did you mean {quote(close[0])}?"
        elif offered and sees_every_case:
            yield f"{warning} Check its name."
