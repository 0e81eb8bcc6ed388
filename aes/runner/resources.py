"""What the trials of one session share."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from aes import providers
from aes.agents.loading import Agents
from aes.capture.shared import SharedCalls
from aes.checks.judging import Planner
from aes.core.exchange import Exchange
from aes.core.result import Counts, Key, Source, Spending, Trial
from aes.llm import Models
from aes.recording.take import Recording
from aes.runner.deadline import Watchdog
from aes.runner.options import Host, SessionOptions
from aes.settings import Settings

OnTrial = Callable[[Key, int, Trial], None]
"""Is told of a trial, with its number, that has ended before its case."""


def why_uncountable(model: str) -> str:
    return (
        f"--max-cost cannot count the calls of {model}: it has no listed price, or its tokens were not reported. "
        "Run without --max-cost, or with another model"
    )


class Ledger(Struct):
    """What recording has spent on each case, and whether `--max-cost` is used up or cannot be kept."""

    dollars_left: float | None
    """None without `--max-cost`."""
    uncountable: str = ""
    """Why `--max-cost` cannot be kept. No trial starts then."""
    has_a_bill: bool = False
    first_trial: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Under `--max-cost` the first live trial runs alone, to show whether its calls have a price."""
    _by_case: dict[Key, Spending] = {}

    @property
    def over_budget(self) -> bool:
        return self.dollars_left == 0

    def add_spending(self, spending: Spending) -> None:
        """Count what a trial or a worker has spent against `--max-cost`."""
        self.has_a_bill = True
        if self.dollars_left is not None:
            self.dollars_left = 0 if spending.unpriced else max(self.dollars_left - (spending.cost or 0), 0)
            self.uncountable = self.uncountable or (spending.unpriced and why_uncountable(spending.unpriced))

    def add_calls(self, key: Key, reused: int, paid: Sequence[Exchange]) -> None:
        costs = [exchange.cost for exchange in paid if exchange.billed]
        unpriced = next(filter(None, map(providers.unpriced_model, paid)), "")
        spending = Spending(reused, len(costs), sum(cost or 0 for cost in costs), unpriced=unpriced)
        self.add_spending(spending)
        self.add_to_case(key, replace(spending, cost=None) if None in costs else spending)

    def add_to_case(self, key: Key, spending: Spending) -> None:
        self._by_case[key] = self.close_case(key) + spending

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
    watchdog: Watchdog
    ledger: Ledger
    candidates: dict[Key, Candidate] = field(default_factory=dict)
    old_recordings: dict[Key, Recording | None] = field(default_factory=dict)
    """Under `reuse_tools`, each case's recording as it was before this session could replace it."""
    on_trial: OnTrial | None = None

    @property
    def uses_main_thread(self) -> bool:
        """Whether plain `def` agents run one trial at a time, on the main thread."""
        options = self.options
        is_usual = options.source is Source.REPLAY or options.host is Host.TEST_RUNNER
        is_chosen = "concurrency" in options.settings.model_fields_set
        is_serial = options.has_one_trial or options.settings.concurrency == 1 or (is_usual and not is_chosen)
        return is_serial and self.watchdog.can_interrupt
