"""Trials of the project with chosen lines edited, which `aes blame` and `aes mutate --prompt` search with."""

import asyncio
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import cast

import click
from msgspec import Struct
from msgspec.structs import replace

from aes.capture.policy import LenientReplay
from aes.commands.options import Flags
from aes.commands.record import Estimate, mean_of, spent_on
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.problem import ProblemKind
from aes.core.progress import progress
from aes.core.result import CaseResult, Counts, ErrorKind, Source, Spending, Trial, tally
from aes.core.text import count
from aes.core.verdict import Status
from aes.recording.take import Recording
from aes.report.wording import cost_text
from aes.runner.resources import Resources
from aes.runner.session import Session
from aes.runner.trial import run_trial
from aes.runner.versions import Version
from aes.runner.warm import differs_from_new_process, note_libraries

Lines = Sequence[bytes | None]
"""A file, split at its line feeds. None stands where only another version has a line. With no line there is no file."""
_TRIES = 3
"""A version gives no evidence after so many live trials in a row that say nothing of it."""
_REFUSALS = (ProblemKind.MISS, ProblemKind.SIMULATOR_MISS, ProblemKind.JUDGE_MISS)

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
        self._reuses = not flags["run_tools"]
        self._idle: asyncio.Queue[Version] = asyncio.Queue()
        self.hide = session.resources.shared.tape.redactor.text
        """Redacts a line of the project for the report."""
        self.ledger = session.resources.ledger
        self.runs: list[tuple[Spending, bool]] = []
        """What each trial cost, and whether it stopped at a call that no take holds."""
        self.was_stale = False
        """Whether a replay with no edits went on with old answers past a request that differs."""
        self.obstacle = ""
        """Why the last version to give no evidence gave none."""

    @asynccontextmanager
    async def running(self, copies: int, trials: int) -> AsyncIterator[None]:
        """Make the copies, which is how many trials may run at once, and show a bar for about so many trials."""
        note_libraries(self._session.settings.root)
        options = replace(
            self._session.options, reuse_tools=self._reuses, stops_at_new_calls=self._reuses, max_cost=None
        )
        async with AsyncExitStack() as stack:
            for _ in range(min(copies, self._session.settings.concurrency)):
                self._idle.put_nowait(version := Version(self._session, None, options, may_fork=True))
                stack.push_async_callback(version.stop)
            self._advance = stack.enter_context(progress(trials, "Trials"))
            yield

    def forecast(self, plan: Sequence[tuple[Recording | None, int]]) -> str:
        """Say what so many live trials of each case may cost, going by its takes."""
        takes = [mean_of(list(map(spent_on, old.takes if old else ()))) for old, n in plan for _ in range(n)]
        return f"about {count(len(takes), 'live trial')}, with {sum(takes, Estimate())}."

    async def trial(
        self, case: Case, old: Recording | None, source: Source, crashes: set[str] | None, edits: Collection[Edit]
    ) -> Counts:
        """Count one trial with the edits made, or none. `old` gives the tools' results, or the one take to replay.

        An edit may leave half of a change, so a crash is evidence only if it is among `crashes`, to which a trial with
        no edits adds its own. Without that set, it is evidence once a model has answered.
        """
        for _ in range(_TRIES if source is Source.LIVE else 1):
            try:
                trial = await self._run(case, old, source, edits)
            except AesError as error:
                self.obstacle = self.hide(str(error))
                break
            self.was_stale |= bool(trial.drift and source is Source.REPLAY and not edits)
            crash = re.sub(r"\d", "", trial.reason) if trial.fault else ""
            if crashes is not None and not edits:
                crashes.add(crash)
            if trial.counted and (not crash or (trial.usage.calls if crashes is None else crash in crashes)):
                return tally([trial])
            self.obstacle = trial.reason
        return Counts()

    async def _run(self, case: Case, old: Recording | None, source: Source, edits: Collection[Edit]) -> Trial:
        """Raises `AesError` where the version does not load or reads the checkout, or where `--max-cost` is spent."""
        version = await self._idle.get()
        try:
            if source is Source.LIVE and self.ledger.over_budget:
                raise AesError(self.ledger.uncountable or "--max-cost is spent")
            await version.change(self._edited(edits))
            ((result, was_stopped, is_void),) = await version.ask([case], [partial(_run_here, case, old)], source)
        finally:
            self._idle.put_nowait(version)
        self.ledger.add_spending(result.spending)
        self.runs.append((result.spending, was_stopped))
        if is_void:
            version.stop_forking()
            return await self._run(case, old, source, edits)
        self._advance()
        return cast(Trial, result.trials[0])

    @property
    def spending(self) -> Spending:
        return sum((spending for spending, _ in self.runs), Spending())

    def bill(self) -> str:
        """Say what was run and paid, and what kept trials from their end."""
        total = self.spending
        stopped = sum(was_stopped for _, was_stopped in self.runs)
        sentences = (
            f"{count(len(self.runs), 'trial')}, {cost_text(total.cost) if total.paid else 'no model was called'}.",
            stopped and f"{stopped:,} stopped at a call that no take holds. --run-tools lets such calls run.",
            self.ledger.over_budget and f"Stopped, as {self.ledger.uncountable or '--max-cost is spent'}.",
        )
        return " ".join(sentence for sentence in sentences if sentence)

    def _edited(self, edits: Collection[Edit]) -> dict[Path, bytes | None]:
        files = {path: list(self._files[path]) for path in {edit.path for edit in edits}}
        for edit in edits:
            files[edit.path][edit.position] = edit.instead
        kept = {path: [line for line in lines if line is not None] for path, lines in files.items()}
        return {path: b"\n".join(lines) if lines else None for path, lines in kept.items()}


async def _run_here(case: Case, old: Recording | None, resources: Resources) -> tuple[CaseResult, bool, bool]:
    """In a version's process: run a trial.

    Return its result, whether it stopped at a new call, and whether it is void, as a new process might differ.
    """
    resources.old_recordings[case.key] = old
    policy = resources.options.live_policy()
    if old and resources.options.source is Source.REPLAY:
        policy = LenientReplay(replace(old.takes[0], failing=()))  # So that `would_fail` has every failure.
    attempt = await run_trial(resources, case, resources.planner.plan(case), policy, old.salt if old else "")
    trial = replace(attempt.trial, detail="")
    if trial.status is Status.STALE and (trial.would_fail or not any(map(attempt.log.first, _REFUSALS))):
        trial.status = Status.FAILED if trial.would_fail else Status.PASSED  # With the recorded answers, that is.
        if (crash := attempt.log.first(ProblemKind.CRASH)) and not any(map(attempt.log.first, _REFUSALS)):
            trial = replace(trial, fault=ErrorKind.CRASH, reason=attempt.log.redactor.text(str(crash)))
    if (stop := attempt.log.first(ProblemKind.STOPPED)) and not trial.counted:
        trial.reason = attempt.log.redactor.text(str(stop))
    result = CaseResult(*case.key, trial.status, trials=(trial,), spending=resources.ledger.close_case(case.key))
    return result, bool(stop), differs_from_new_process(resources.settings.root)
