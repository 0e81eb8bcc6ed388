"""Running the rounds of a comparison.

Each contender has a worker process of its own. So none inherits another's variables, imports or cached answers.
They take turns, so that `concurrency` and `rate_limit` hold for the whole run, and none slows another down.
"""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from aes.agents.loading import NO_AGENT
from aes.commands.compare.choosing import CURRENT, check_judges_stay
from aes.commands.compare.evidence import Contender, VariantComparison, weigh
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.result import CaseResult, Key, Source
from aes.core.text import count, printable
from aes.gate.stats import MOST_ROUNDS
from aes.recording.lookup import Rules
from aes.redaction.secrets import is_opaque
from aes.report.terminal import progress
from aes.runner.options import SessionOptions
from aes.runner.run import stopping_on_signals
from aes.runner.selection import Filters, select_cases
from aes.runner.session import Session
from aes.runner.workers.process import WorkerProcess
from aes.runner.workers.spread import WorkerPool
from aes.settings import Settings, VariantForm

_TURN_LENGTH = 25
"""A contender's turn is so many times `concurrency` cases. Under `--max-cost` it is `concurrency` cases."""


class Stop(StrEnum):
    """Why there was no further round."""

    SETTLED = "settled"
    ROUNDS = "rounds"
    MAX_COST = "max_cost"
    INTERRUPTED = "interrupted"


class Findings(Struct, frozen=True):
    current: Contender
    comparisons: Sequence[VariantComparison]
    keys: Sequence[Key]
    """The cases that were to be run, in file order."""
    skipped: Mapping[Key, str]
    rounds: int
    stop: Stop
    max_cost: float | None

    @property
    def contenders(self) -> list[Contender]:
        return [self.current, *(comparison.contender for comparison in self.comparisons)]

    @property
    def is_red(self) -> bool:
        return any(comparison.is_red for comparison in self.comparisons)


def compare(
    settings: Settings,
    filters: Filters,
    variants: Mapping[str, VariantForm],
    max_cost: float | None,
    say: Callable[[str], None],
) -> Findings:
    """Raises `AesError` for a mistake in the project, before any call, and where no variant is a comparison."""
    with Session.open(SessionOptions(settings, Source.LIVE)) as session:

        def tell(line: str) -> None:
            with session.own_output(), suppress(OSError):
                say(printable(line))

        selected = select_cases(session.load(filters.paths), filters, settings).cases
        skipped = {case.key: reason for case in selected if (reason := _why_skipped(case))}
        cases = [case for case in selected if case.key not in skipped]
        if not cases:
            raise AesError("there is nothing to compare: no case that can run live is selected. Check the filters.")
        judge_models = sorted({model for case in cases for model in session.resources.planner.plan(case).models})
        session.resources.models.check(judge_models)
        check_judges_stay(variants, judge_models, settings)
        session.tune_interpreter()
        contest = _Contest(session, filters, cases, variants, max_cost, tell)
        stop = session.complete(contest.hold())

    comparisons = contest.comparisons()
    refused = [each.contender for each in comparisons if each.contender.refusal]
    if len(refused) == len(comparisons) and stop is not Stop.INTERRUPTED:
        raise AesError("\n".join(f"{each.name} cannot be compared: {each.refusal.rstrip('.')}." for each in refused))
    return Findings(contest.current, comparisons, [case.key for case in cases], skipped, contest.rounds, stop, max_cost)


def _why_skipped(case: Case) -> str:
    if case.skip:
        return case.skip if isinstance(case.skip, str) else "skipped"
    return "it has imported answers and no agent" if case.agent == NO_AGENT else ""


class _Contest:
    def __init__(
        self,
        session: Session,
        filters: Filters,
        cases: Sequence[Case],
        variants: Mapping[str, VariantForm],
        max_cost: float | None,
        tell: Callable[[str], None],
    ) -> None:
        self._options = session.options
        self._cases = cases
        self._max_cost = max_cost
        self._tell = tell
        self._hide = _hider(session.settings)
        self._has_warned_of_prices = False
        self.rounds = 0
        self.current = Contender(CURRENT, VariantForm(), self._hide)
        self._challengers = [Contender(name, variant, self._hide) for name, variant in variants.items()]
        self._pools = {
            each: WorkerPool(session, [WorkerProcess(each.variant.env)], filters.paths, self._options_for(each.variant))
            for each in (self.current, *self._challengers)
        }

    def comparisons(self) -> list[VariantComparison]:
        keys = [case.key for case in self._cases]
        return [weigh(each, self.current, keys, len(self._challengers)) for each in self._challengers]

    async def hold(self) -> Stop:
        running = asyncio.ensure_future(self._run_rounds())
        with stopping_on_signals(running):
            await asyncio.wait([running])
            await asyncio.gather(*(pool.stop() for pool in self._pools.values()))
        for contender in self._challengers:
            contender.end_round()
        return Stop.INTERRUPTED if running.cancelled() else running.result()

    def _options_for(self, variant: VariantForm) -> SessionOptions:
        """A variant's agent is given as `--agent` is, so it beats a case's own."""
        settings = self._options.settings
        if variant.agent:
            settings = settings.model_copy(update={"agent": variant.agent, "forced": settings.forced | {"agent"}})
        return replace(self._options, settings=settings, variant=variant)

    async def _run_rounds(self) -> Stop:
        for contender in self._pools:
            await self._prepare(contender)
        names = ", ".join(each.name for each in self._challengers)
        self._tell(
            f"Comparing {names} with {CURRENT} on {count(len(self._cases), 'case')}, live, "
            f"in up to {MOST_ROUNDS} rounds. Nothing is recorded."
        )
        while undecided := [each.contender for each in self.comparisons() if each.needs_a_round]:
            if self.rounds == MOST_ROUNDS:
                return Stop.ROUNDS
            if self._is_over_budget():
                return Stop.MAX_COST
            self.rounds += 1
            is_whole = await self._run_round(undecided)
            await self._look_for_the_same_breaches()
            if not is_whole:
                return Stop.MAX_COST
        return Stop.SETTLED

    async def _prepare(self, contender: Contender) -> None:
        """With no trials to run, a worker only loads the cases and imports the agents."""
        try:
            results = await self._run(contender, self._cases, dict.fromkeys((case.key for case in self._cases), 0))
            if failed := next((result for result in results if result.trials), None):
                raise AesError(failed.reason)
        except AesError as error:
            whose = "" if contender is self.current else f'the variant "{contender.name}": '
            raise AesError(whose + self._hide(str(error))) from None

    async def _run_round(self, undecided: Sequence[Contender]) -> bool:
        """Whether the budget lasted. The cases are shuffled, so that a round which is cut short is a fair sample."""
        cases = random.Random(self.rounds).sample(self._cases, len(self._cases))
        size = self._options.settings.concurrency * (_TURN_LENGTH if self._max_cost is None else 1)
        title = f"Round {self.rounds} of at most {MOST_ROUNDS}"
        with progress(len(cases) * (len(undecided) + 1), title) as advance:
            for start in range(0, len(cases), size):
                if self._is_over_budget():
                    return False
                turn = cases[start : start + size]
                is_last_turn = start + size >= len(cases)
                for contender in undecided:
                    if not contender.refusal:
                        await self._take_turn(contender, turn, self.rounds, advance)
                    if is_last_turn:
                        contender.end_round()
                if all(contender.refusal for contender in undecided):
                    break
                await self._take_turn(self.current, turn, self.rounds, advance)
        return True

    async def _look_for_the_same_breaches(self) -> None:
        """A critical failure that `current` has only now and then must not be laid at a variant's door."""
        while not self._is_over_budget():
            suspects = {key for each in self.comparisons() for key, _ in each.new_breaches}
            cases = [
                case for case in self._cases if case.key in suspects and self.current.tries[case.key] < MOST_ROUNDS
            ]
            if not cases:
                return
            with progress(len(cases), f"Looking for the same critical failures in {CURRENT}") as advance:
                await self._take_turn(self.current, cases, None, advance)

    async def _take_turn(
        self, contender: Contender, cases: Sequence[Case], round_: int | None, advance: Callable[[CaseResult], None]
    ) -> None:
        trials = {case.key: self._options.trials_of(case) or 1 for case in cases}
        for result in await self._run(contender, cases, trials, advance):
            contender.add(result, round_)
        if self._max_cost is not None and contender.has_unpriced_calls and not self._has_warned_of_prices:
            self._has_warned_of_prices = True
            self._tell(f"--max-cost cannot count some calls of {contender.name}, as their price is not known.")

    async def _run(
        self,
        contender: Contender,
        cases: Sequence[Case],
        trials: Mapping[Key, int],
        advance: Callable[[CaseResult], None] = lambda result: None,
    ) -> list[CaseResult]:
        results: dict[Key, CaseResult] = {}

        async def deliver(result: CaseResult) -> None:
            results[result.key] = result
            advance(result)

        await self._pools[contender].run(enumerate(cases), deliver, reruns=trials)
        return list(results.values())

    def _is_over_budget(self) -> bool:
        return self._max_cost is not None and sum(contender.spent for contender in self._pools) >= self._max_cost


def _hider(settings: Settings) -> Callable[[str], str]:
    """A worker hides only what its own environment names as a secret. This hides any variant's opaque values."""
    rules = Rules(settings)
    rules.secrets.read_environment()
    for variant in settings.variants.values():
        rules.secrets.read_variables(variant.env)
        for value in variant.env.values():
            if is_opaque(value):
                rules.secrets.add(value)
    return rules.redactor().text
