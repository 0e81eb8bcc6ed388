"""What the trials of one session share."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from msgspec import Struct, field

from aes.agents.loading import Agents
from aes.capture.shared import SharedCalls
from aes.checks.judging import Planner
from aes.core.exchange import Exchange
from aes.core.result import Counts, Key, Spending, Trial
from aes.llm import Models
from aes.recording.take import Recording
from aes.runner.deadline import Watchdog
from aes.runner.options import SessionOptions
from aes.settings import Settings

OnTrial = Callable[[Key, int, Trial], None]
"""Is told of a trial, with its number, that has ended before its case."""


class Ledger:
    """What recording has spent on each case, and whether `--max-cost` is used up."""

    def __init__(self, max_cost: float | None) -> None:
        self._max_cost = max_cost
        self._dollars = 0.0
        self._by_case: dict[Key, Spending] = {}

    @property
    def over_budget(self) -> bool:
        return self._max_cost is not None and self._dollars >= self._max_cost

    @property
    def dollars_left(self) -> float | None:
        return None if self._max_cost is None else max(self._max_cost - self._dollars, 0)

    def add_dollars(self, dollars: float) -> None:
        """Add what a worker has spent."""
        self._dollars += dollars

    def add_calls(self, key: Key, reused: int, paid: Sequence[Exchange]) -> None:
        costs = [exchange.cost for exchange in paid if exchange.billed]
        known = sum(cost or 0 for cost in costs)
        self._dollars += known
        self._by_case[key] = self.of(key) + Spending(reused, len(costs), None if None in costs else known)

    def note_saved(self, key: Key) -> None:
        self._by_case[key] = self.of(key) + Spending(saved=True)

    def of(self, key: Key) -> Spending:
        return self._by_case.get(key, Spending())

    def close_case(self, key: Key) -> Spending:
        return self._by_case.pop(key, Spending())


class Slots:
    """Keeps to `concurrency`. A trial holds one slot while it runs."""

    def __init__(self, number: int) -> None:
        self.one = asyncio.Semaphore(number)
        self.number = number
        self._gathering = asyncio.Lock()

    @asynccontextmanager
    async def all(self) -> AsyncIterator[None]:
        """Hold every slot, for a trial that stops the event loop. No other trial's time may run meanwhile."""
        async with self._gathering, AsyncExitStack() as held:
            for _ in range(self.number):
                await held.enter_async_context(self.one)
            yield


class Candidate(Struct, frozen=True):
    """Under `--refresh`, a recording that replaces the old one only if reruns show that the case has moved."""

    recording: Recording
    rises_from: Counts | None
    """For what may be a fix, the old recording's counts. None for what may be a regression."""


class Resources(Struct, frozen=True, kw_only=True):
    """What the trials of one session share. The session builds it, and passes it to every case and trial."""

    options: SessionOptions
    settings: Settings
    shared: SharedCalls
    agents: Agents
    planner: Planner
    models: Models
    tools: dict[str, Callable[..., Any]]
    slots: Slots
    uses_main_thread: bool
    """Whether plain `def` agents run on the main thread."""
    watchdog: Watchdog
    ledger: Ledger
    candidates: dict[Key, Candidate] = field(default_factory=dict)
    old_recordings: dict[Key, Recording | None] = field(default_factory=dict)
    """Under `reuse_tools`, each case's recording as it was before this session could replace it."""
    on_trial: OnTrial | None = None
