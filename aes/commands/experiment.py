"""Trials of the project with chosen lines edited, which `aes blame` and `aes mutate --prompt` search with."""

import asyncio
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import click
from msgspec import Struct
from msgspec.structs import replace

from aes.capture.policy import LenientReplay
from aes.commands.options import Flags, say
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.problem import ProblemKind
from aes.core.result import CaseResult, Counts, Source, Spending, Trial
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate.summary import mean
from aes.recording.take import Recording
from aes.report.terminal import progress
from aes.report.wording import cost_text, one_line
from aes.runner.resources import Resources
from aes.runner.session import Session
from aes.runner.trial import run_trial
from aes.runner.versions import NotIsolated, Version

Lines = Sequence[bytes | None]
"""A file, split at its line feeds. None stands where only another version has a line. With no line there is no file."""
_TRIES = 3
"""A version gives no evidence after so many live trials in a row that say nothing of it."""
_REFUSALS = (ProblemKind.MISS, ProblemKind.SIMULATOR_MISS, ProblemKind.JUDGE_MISS)

max_cost_option = click.option(
    "--max-cost",
    type=click.FloatRange(min=0),
    metavar="DOLLARS",
    help="Start no trial after this is spent, or after a call with no known price.",
)
run_tools_option = click.option(
    "--run-tools", is_flag=True, help="Let marked tools, MCP servers and services really run in live trials."
)


class Edit(Struct, frozen=True):
    """Puts another line, or none, at one position of a file's `Lines`."""

    path: Path
    position: int
    instead: bytes | None


class Experiment:
    """Runs trials in copies of the working tree, each in a new process, and keeps their bill."""

    def __init__(self, session: Session, files: Mapping[Path, Lines], flags: Flags) -> None:
        self._session = session
        self._files = files
        self._flags = flags
        self._idle: asyncio.Queue[Version] = asyncio.Queue()
        self.hide = session.resources.shared.tape.redactor.text
        """Redacts a line of the project for the report."""
        self.trials = 0
        self.spending = Spending()
        self.stopped = 0
        """How many trials ended at a tool's call that no take holds."""
        self.obstacle = ""
        """Why the last version to give no evidence gave none."""

    @asynccontextmanager
    async def running(self, copies: int, trials: int) -> AsyncIterator[None]:
        """Make the copies, which is how many trials may run at once, and show a bar for about so many trials."""
        reuses = not self._flags["run_tools"]
        options = replace(self._session.options, reuse_tools=reuses, stops_at_new_calls=reuses, max_cost=None)
        async with AsyncExitStack() as stack:
            for _ in range(min(copies, self._session.settings.concurrency)):
                self._idle.put_nowait(version := Version(self._session, None, options))
                stack.push_async_callback(version.stop)
            self._advance = stack.enter_context(progress(trials, "Trials"))
            yield

    def announce(self, what: str, trials: Sequence[tuple[Recording | None, int]]) -> str:
        """Print and return what about so many live trials may cost, each at the mean price of its case's takes."""
        costs = [_cost(recording, number) for recording, number in trials]
        cost = None if None in costs else sum(filter(None, costs))
        tools = "Tools really run." if self._flags["run_tools"] else "Marked tools and services answer from the takes."
        forecast = (
            f"{what}: about {count(sum(number for _, number in trials), 'live trial')}, {cost_text(cost)}. {tools}"
        )
        if not self._flags.get("dry_run"):
            say(self._flags, self._session, forecast)
        return forecast

    async def run(self, case: Case, old: Recording | None, edits: Collection[Edit], source: Source) -> Trial | None:
        """Run one trial with the edits made. `old` gives the tools' results, or the one take to replay.

        Returns None where the version does not load, or `--max-cost` is spent. Raises `NotIsolated`.
        """
        ledger = self._session.resources.ledger
        version = await self._idle.get()
        try:
            if source is Source.LIVE and ledger.over_budget:
                raise AesError(ledger.uncountable or "--max-cost is spent")
            await version.change(self._edited(edits))
            ((trial, spending, was_stopped),) = await version.ask([case], [partial(_trial, case, old)], source)
        except NotIsolated as error:
            raise AesError(f"aes cannot run a copy of the project: {error}") from None
        except AesError as error:
            self.obstacle = self.hide(str(error))
            return None
        finally:
            self._idle.put_nowait(version)
        ledger.add_spending(spending)
        self.trials += 1
        self.spending += spending
        self.stopped += was_stopped
        if self._advance:
            self._advance(CaseResult(*case.key, trial.status))
        return trial  # type: ignore[no-any-return]

    async def count(
        self, case: Case, old: Recording | None, source: Source, crashes: set[str] | None, edits: Collection[Edit]
    ) -> Counts:
        """Run a trial and count it. An edit may leave half of a change, so not every crash is evidence.

        Those among `crashes` are, and this adds today's. Without that set, those after a model's answer are.
        """
        for _ in range(_TRIES if source is Source.LIVE else 1):
            if not (trial := await self.run(case, old, edits, source)):
                break
            crash = re.sub(r"\d", "", trial.reason) if trial.fault else ""
            if crashes is not None and not edits:
                crashes.add(crash)
            if trial.counted and (not crash or (trial.usage.calls if crashes is None else crash in crashes)):
                return Counts(int(trial.status is Status.PASSED), 1)
            self.obstacle = trial.reason
        return Counts()

    def bill(self) -> str:
        """Say what was run and paid, and what kept trials from their end."""
        ledger = self._session.resources.ledger
        paid = cost_text(self.spending.cost) if self.spending.paid else "no model was called"
        stopped = f" {self.stopped:,} stopped at a call that no take holds: --run-tools lets those run."
        limit = f" Stopped, as {one_line(ledger.uncountable or '--max-cost is spent')}."
        return f"{count(self.trials, 'trial')}, {paid}.{stopped * bool(self.stopped)}{limit * ledger.over_budget}"

    def _edited(self, edits: Collection[Edit]) -> dict[Path, bytes | None]:
        files = {path: list(self._files[path]) for path in {edit.path for edit in edits}}
        for edit in edits:
            files[edit.path][edit.position] = edit.instead
        kept = {path: [line for line in lines if line is not None] for path, lines in files.items()}
        return {path: b"\n".join(lines) if lines else None for path, lines in kept.items()}


def _cost(recording: Recording | None, trials: int) -> float | None:
    bills = [[each.cost for each in take.exchanges if each.billed] for take in (recording.takes if recording else ())]
    usual = mean([None if None in bill else sum(filter(None, bill)) for bill in bills])
    return usual and usual * trials


async def _trial(case: Case, old: Recording | None, resources: Resources) -> tuple[Trial, Spending, bool]:
    """In a version's process: run a trial, and return it with its cost and whether it stopped at a new call."""
    resources.old_recordings[case.key] = old
    policy = resources.options.live_policy()
    if old and resources.options.source is Source.REPLAY:
        policy = LenientReplay(replace(old.takes[0], failing=()))  # So that `would_fail` has every failure.
    attempt = await run_trial(resources, case, resources.planner.plan(case), policy, old.salt if old else "")
    trial = replace(attempt.trial, detail="")
    if trial.status is Status.STALE and (trial.would_fail or not any(map(attempt.log.first, _REFUSALS))):
        trial.status = Status.FAILED if trial.would_fail else Status.PASSED  # With the recorded answers, that is.
    return trial, resources.ledger.close_case(case.key), bool(attempt.log.first(ProblemKind.STOPPED))
