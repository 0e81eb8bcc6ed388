"""Choosing the variants, running them in rounds beside `current`, and deciding what their trials show.

Each contender has a worker process of its own. So none inherits another's variables, imports or cached answers.
They take turns, so that `concurrency` and `rate_limit` hold for the whole run, and none slows another down.
"""

import asyncio
import os
import random
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import StrEnum
from functools import partial
from unittest import mock

from msgspec import Struct
from msgspec.structs import asdict, replace

from aes.agents.loading import NO_AGENT
from aes.capture.current import use_tape
from aes.commands.options import Flags, chosen_cases, say
from aes.core.case import Case
from aes.core.errors import AesError, Diagnostic, InvalidInput, suggestion
from aes.core.progress import progress
from aes.core.result import CaseResult, Counts, Key, Spending, Trial, tally
from aes.core.text import clip, count, digest, dumps
from aes.core.transcript import Usage
from aes.core.verdict import JUDGED, Status
from aes.gate.baseline import breaches, item_names
from aes.gate.decision import TOLERATED_PROVIDER_ERRORS
from aes.gate.evidence import evidence, proof
from aes.gate.stats import MOST_ROUNDS, Pairs, VariantVerdict, interval, verdict_of
from aes.history.runs import Commit, is_commit
from aes.llm import client_variables, resolve
from aes.recording.lookup import Rules
from aes.redaction.secrets import is_opaque
from aes.report.wording import case_name
from aes.runner.resources import Ledger
from aes.runner.run import stopping_on_signals
from aes.runner.session import Session
from aes.runner.versions import Version
from aes.runner.worker_process import WorkerProcess
from aes.runner.workers import WorkerPool
from aes.settings import Settings, VariantForm, load_settings, unset_variables

CURRENT = "current"
Breach = tuple[Key, str]
"""A case, and the words of a critical item that failed in it."""

_NO_CALL_SEEN = "aes saw no model call of this agent, so it could not change the model"
_LONGEST_ANSWER = 1000
_CRASHES_THAT_SETTLE = 3
"""After so many pairs of a case were all errors, no further round waits for one that is not."""
_TURN_LENGTH = 25
"""A contender's turn is so many times `concurrency` cases. Under `--max-cost` it is `concurrency` cases."""


class Stop(StrEnum):
    """Why there was no further round."""

    SETTLED = "settled"
    ROUNDS = "rounds"
    MAX_COST = "max_cost"
    UNPRICED = "unpriced"
    """`--max-cost` could not be kept, as a call has no known price."""
    INTERRUPTED = "interrupted"


class TrialSummary(Trial, kw_only=True):
    """What a comparison keeps of a trial. One that is neither counted nor an error awaits a person, or had no check."""

    answer: str
    asked: str
    """A digest of what does not depend on a model's answers: the prompts, tools, options and first request."""
    heard: str
    """A digest of the models' answers."""
    did: str
    """A digest of all prompts and options, and of the agent's answers, tool calls and status."""

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def is_error(self) -> bool:
        return self.status not in (*JUDGED, Status.PENDING, Status.SKIPPED)

    def is_like(self, other: "TrialSummary") -> bool:
        """Whether two trials differ in nothing but what their models chose to answer."""
        return self.asked == other.asked and (self.heard != other.heard or self.did == other.did)


class Contender:
    """`current` or a variant, with all that its trials have shown. `hide` takes secrets out of a text."""

    def __init__(self, name: str, variant: VariantForm, hide: Callable[[str], str]) -> None:
        self.name = name
        self.variant = variant
        self.trials: dict[Key, dict[tuple[int, int], TrialSummary]] = {}
        """For each case, by round and number. That is how two contenders' trials are paired."""
        self.tries: Counter[Key] = Counter()
        """How many trials each case has had, with those that only looked for a critical failure."""
        self.breaches: Counter[Breach] = Counter()
        self.spent = 0.0
        """Dollars, with judges and retries, as far as prices are known."""
        self.has_unpriced_calls = False
        self.refusal = ""
        """Why it cannot be compared at all."""
        self._hide = hide

    def add(self, result: CaseResult, round_: int | None, ledger: Ledger) -> None:
        """Take in a case's trials. With no round, they count only for their critical failures and their cost."""
        # A remote agent's cost is on no tape. Only its usage tells of it.
        usages = [usage for trial in result.trials for usage in (trial.usage, trial.judge_usage, trial.simulator_usage)]
        taped = result.spending or Spending()
        cost = max(taped.cost or 0.0, sum(usage.cost or 0.0 for usage in usages))
        self.spent += cost
        ledger.add_spending(replace(taped, cost=cost))
        if taped.cost is None or any(trial.answers_only and trial.usage.cost is None for trial in result.trials):
            self.has_unpriced_calls = True
        for number, trial in enumerate(result.trials):
            self.tries[result.key] += 1
            failed = item_names(breaches(CaseResult(*result.key, trial.status, trials=(trial,))))
            self.breaches.update((result.key, item) for item in failed)
            if self.variant.model and trial.status is Status.STALE:  # Live, only a model that stays makes it so.
                self.refusal = self.refusal or self._hide(trial.reason)
            if round_ is not None:
                self.trials.setdefault(result.key, {})[round_, number] = self._summary(trial)

    def check_model_was_changed(self) -> None:
        """Refuse a variant whose model reached no request, unless it changes the agent or its variables too."""
        variant, trials = self.variant, self.summaries
        if not variant.model or not trials or self.refusal or any(trial.changed_calls for trial in trials):
            return
        if any(variant.model in trial.asked_models for trial in trials):
            if not (variant.agent or variant.env):
                self.refusal = (
                    f"no request was changed, as the agent asks for {variant.model} already. Name another model"
                )
        elif self.errors and not self.counts.passes:
            self.refusal = f"no request was changed before this error: {self.errors.most_common(1)[0][0]}"
        else:
            self.refusal = (
                "no request was changed, as aes saw no model call of the agent. For a remote agent, "
                "choose its model with a variant's `agent` or `env`"
            )

    @property
    def summaries(self) -> list[TrialSummary]:
        return [summary for of_case in self.trials.values() for summary in of_case.values()]

    @property
    def counts(self) -> Counts:
        return tally(self.summaries)

    def counts_of(self, key: Key) -> Counts:
        return tally(list(self.trials.get(key, {}).values()))

    @property
    def errors(self) -> Counter[str]:
        """The trials that were errors, by reason."""
        return Counter(summary.reason for summary in self.summaries if summary.is_error)

    @property
    def mostly_errors(self) -> bool:
        return 2 * self.errors.total() > len(self.summaries)

    @property
    def cost(self) -> float | None:
        """The agent's dollars for each trial. None where a price is unknown."""
        usages = [summary.usage for summary in self.summaries if summary.counted]
        total = Usage.total(usages).cost
        return None if total is None else total / len(usages)

    @property
    def seconds(self) -> float | None:
        """The agent's time for a trial. It is the median, as a process's first trials also load its libraries."""
        times = [summary.seconds for summary in self.summaries if summary.counted and summary.seconds is not None]
        return statistics.median(times) if times else None

    def _summary(self, trial: Trial) -> TrialSummary:
        transcript = trial.transcript
        calls = [call for turn in transcript.turns for call in turn.model_calls]
        setup = [transcript.system_prompts[:1], transcript.tool_lists[:1], transcript.request_options[:1]]
        warnings = tuple(map(self._hide, trial.warnings))
        kept = replace(trial, reason=self._hide(trial.reason), warnings=warnings, verdicts=(), detail="")
        saw_a_request = trial.changed_calls or trial.asked_models
        may_hide_its_model = (trial.answers_only or trial.usage.calls) and not saw_a_request
        if self.variant.model and may_hide_its_model and trial.status in JUDGED:
            kept = replace(kept, status=Status.ERROR, fault=None, reason=_NO_CALL_SEEN)
        return TrialSummary(
            **asdict(kept),
            answer=clip(self._hide(transcript.output), _LONGEST_ANSWER),
            asked=digest(dumps([setup, trial.models, [call.request for call in calls[:1]]])),
            heard=digest(
                dumps([[call.text, [[tool.name, tool.arguments] for tool in call.tool_calls]] for call in calls])
            ),
            did=digest(dumps([trial.behaviour, trial.status, transcript.system_prompts, transcript.request_options])),
        )


class VariantComparison(Struct, frozen=True):
    """One variant against `current`."""

    contender: Contender
    verdict: VariantVerdict
    pairs: Pairs = Pairs()
    interval: tuple[float, float] = (-1.0, 1.0)
    new_breaches: Sequence[Breach] = ()
    """The critical failures that `current` does not have."""
    flaw: str = ""
    """Why the trials cannot clear the variant, whatever their pass rates."""
    needs_a_round: bool = False
    """It is undecided, and further trials may decide it."""
    unjudged: Mapping[Key, str] = {}
    """The cases that were judged under neither, each with the reason."""
    had_no_effect: bool = False
    """It changed no request and no result."""
    fallen: Sequence[Key] = ()
    """The cases that are worse by themselves."""

    @property
    def is_red(self) -> bool:
        return self.verdict is VariantVerdict.WORSE or bool(self.flaw)


def _compare(contender: Contender, current: Contender, keys: Sequence[Key], variants: int) -> VariantComparison:
    """Compare a variant with `current` on the trials so far. `keys` names every case that is to be compared."""
    if contender.refusal:
        return VariantComparison(contender, VariantVerdict.UNDECIDED, flaw=contender.refusal)
    gains: Counter[int] = Counter()
    broken = 0
    unjudged: dict[Key, str] = {}
    unpaired: list[Key] = []
    crashed: dict[Key, int] = {}
    has_effect = False
    for key in keys:
        theirs = current.trials.get(key, {})
        both = [(summary, theirs[turn]) for turn, summary in contender.trials.get(key, {}).items() if turn in theirs]
        judged = [(new, old) for new, old in both if new.counted or new.is_error or old.counted or old.is_error]
        whole = [new.passed - old.passed for new, old in judged if new.counted and old.counted]
        gains.update(whole)
        broken += len(judged) - len(whole)
        has_effect = has_effect or not all(new.is_like(old) for new, old in both)
        if whole and all(new.is_error and old.is_error for new, old in both):
            crashed[key] = len(both)
        if both and not judged:
            unjudged[key] = both[0][0].reason
        elif not whole:
            unpaired.append(key)

    pairs = Pairs(wins=gains[1], losses=gains[-1], ties=gains[0])
    new_breaches = [breach for breach in contender.breaches if breach not in current.breaches]
    flaw = _flaw(contender, pairs, broken, unpaired, list(crashed))
    falls = {key: evidence(current.counts_of(key), contender.counts_of(key)) for key in keys}
    verdict = verdict_of(pairs, variants, falls.values())
    if new_breaches:
        verdict = VariantVerdict.WORSE
    elif flaw and verdict is not VariantVerdict.WORSE:
        verdict = VariantVerdict.UNDECIDED
    nothing_to_judge = len(unjudged) == len(keys)
    is_hopeless = broken > pairs.total or nothing_to_judge or (contender.mostly_errors and not pairs.losses)
    is_hopeless = is_hopeless or max(crashed.values(), default=0) >= _CRASHES_THAT_SETTLE
    differs = has_effect or verdict in (VariantVerdict.WORSE, VariantVerdict.BETTER)
    return VariantComparison(
        contender,
        verdict,
        pairs,
        interval(pairs, variants),
        new_breaches,
        flaw,
        needs_a_round=verdict is VariantVerdict.UNDECIDED and not is_hopeless,
        unjudged=unjudged,
        fallen=[key for key in keys if falls[key] >= proof(len(keys) * variants)],
        had_no_effect=bool(pairs.total) and not differs,
    )


def _flaw(contender: Contender, pairs: Pairs, broken: int, unpaired: Sequence[Key], crashed: Sequence[Key]) -> str:
    """Say why the trials cannot clear a variant. Those that are left out may be just those that it would fail."""
    if contender.mostly_errors:
        return "most of its trials were errors"
    if broken > TOLERATED_PROVIDER_ERRORS * (broken + pairs.total):
        return f"in {broken:,} of {count(broken + pairs.total, 'pair')}, a trial was an error or was not judged"
    if unpaired:
        return f"{count(len(unpaired), 'case')} had no judged trial under both, such as {case_name(unpaired[0])}"
    if crashed:
        return f"{count(len(crashed), 'case')} ended in an error under both, such as {case_name(crashed[0])}"
    return "" if pairs.total else "no case was judged"


class Comparison:
    """`current` and its variants on the chosen cases. Once `run` has ended, its attributes are the findings."""

    def __init__(self, session: Session, variants: Mapping[str, VariantForm], flags: Flags) -> None:
        """Choose the cases and set up the workers. Raises `AesError` for a mistake in the project, before any call."""
        settings = self._settings = session.settings
        selected = chosen_cases(session, flags)
        self.skipped = {case.key: reason for case in selected if (reason := _why_skipped(case))}
        self._cases = [case for case in selected if case.key not in self.skipped]
        if not self._cases:
            raise AesError("there is nothing to compare: no case that can run live is selected. Check the filters.")
        session.count_trials(self._cases)
        judge_models = sorted({model for case in self._cases for model in session.resources.planner.plan(case).models})
        session.resources.models.check(judge_models)
        if diagnostics := list(_moved_judges(variants, judge_models, settings)):
            raise InvalidInput(diagnostics)
        self._say = partial(say, flags, session)
        self._hide = _redacting(settings)
        self.keys = [case.key for case in self._cases]
        self.max_cost: float | None = flags["max_cost"]
        self.ledger = Ledger(self.max_cost)
        self.rounds = 0
        self.stop = Stop.INTERRUPTED
        self.current = Contender(CURRENT, VariantForm(), self._hide)
        self._variants = [Contender(name, variant, self._hide) for name, variant in variants.items()]
        self.contenders = [self.current, *self._variants]
        self._pools = {each: _worker_for(each, session) for each in self.contenders}

    @property
    def measured(self) -> list[Contender]:
        """The contenders that were not refused. A refused one's trials are not those of the model that it names."""
        return [contender for contender in self.contenders if not contender.refusal]

    async def run(self) -> None:
        """Run rounds until they stop, or until a signal. Raises `AesError` where no variant can be compared."""
        running = asyncio.ensure_future(self._run_rounds())
        with stopping_on_signals(running):
            await asyncio.wait([running])
            await asyncio.gather(*(pool.stop() for pool in self._pools.values()))
        for contender in self._variants:
            contender.check_model_was_changed()
        self.comparisons = self._compare_so_far()
        if running.cancelled():
            return
        self.stop = running.result()
        if self.stop is Stop.MAX_COST and self.ledger.uncountable:
            self.stop = Stop.UNPRICED
        if all(each.refusal for each in self._variants):
            raise AesError(
                "\n".join(f"{each.name} cannot be compared: {each.refusal.rstrip('.')}." for each in self._variants)
            )

    def _compare_so_far(self) -> list[VariantComparison]:
        return [_compare(each, self.current, self.keys, len(self._variants)) for each in self._variants]

    async def _run_rounds(self) -> Stop:
        for contender in self.contenders:
            await self._prepare(contender)
        names = ", ".join(each.name for each in self._variants)
        self._say(
            f"Comparing {names} with {CURRENT} on {count(len(self._cases), 'case')}, live, "
            f"in up to {MOST_ROUNDS} rounds. Nothing is recorded."
        )
        while undecided := [each.contender for each in self._compare_so_far() if each.needs_a_round]:
            if self.rounds == MOST_ROUNDS:
                return Stop.ROUNDS
            if self.ledger.over_budget:
                return Stop.MAX_COST
            self.rounds += 1
            is_whole = await self._run_round(undecided)
            await self._look_for_breaches_in_current()
            if not is_whole:
                return Stop.MAX_COST
        return Stop.SETTLED

    async def _prepare(self, contender: Contender) -> None:
        """Have the worker load the cases and import the agents, by asking it for no trials."""

        async def raise_failure(result: CaseResult) -> None:
            if result.trials:
                raise AesError(result.reason)

        try:
            await self._pools[contender].run(enumerate(self._cases), raise_failure, reruns=dict.fromkeys(self.keys, 0))
        except AesError as error:
            whose = "" if contender is self.current else f'the variant "{contender.name}": '
            raise AesError(whose + self._hide(str(error))) from None

    async def _run_round(self, undecided: Sequence[Contender]) -> bool:
        """Run one round, and return whether the budget lasted.

        Cases are shuffled, so a partial round is a fair sample.
        """
        cases = random.Random(self.rounds).sample(self._cases, len(self._cases))
        size = self._settings.concurrency * (_TURN_LENGTH if self.max_cost is None else 1)
        title = f"Round {self.rounds} of at most {MOST_ROUNDS}"
        with progress(len(cases) * (len(undecided) + 1), title) as advance:
            for start in range(0, len(cases), size):
                if self.ledger.over_budget:
                    return False
                turn = cases[start : start + size]
                is_last_turn = start + size >= len(cases)
                for contender in undecided:
                    if not contender.refusal:
                        await self._take_turn(contender, turn, self.rounds, advance)
                    if is_last_turn:
                        contender.check_model_was_changed()
                if all(contender.refusal for contender in undecided):
                    break
                await self._take_turn(self.current, turn, self.rounds, advance)
        return True

    async def _look_for_breaches_in_current(self) -> None:
        """Rerun `current` where only a variant has had a critical failure: it may have the same, now and then."""
        while not self.ledger.over_budget:
            suspects = {key for each in self._compare_so_far() for key, _ in each.new_breaches}
            cases = [
                case for case in self._cases if case.key in suspects and self.current.tries[case.key] < MOST_ROUNDS
            ]
            if not cases:
                return
            with progress(len(cases), f"Looking for the same critical failures in {CURRENT}") as advance:
                await self._take_turn(self.current, cases, None, advance)

    async def _take_turn(
        self,
        contender: Contender,
        cases: Sequence[Case],
        round_: int | None,
        advance: Callable[[Status], None],
    ) -> None:
        results: dict[Key, CaseResult] = {}

        async def deliver(result: CaseResult) -> None:
            results[result.key] = result
            advance(result.status)

        trials = {case.key: self._settings.pick("trials", case.trials) or 1 for case in cases}
        await self._pools[contender].run(enumerate(cases), deliver, reruns=trials)
        for result in results.values():
            contender.add(result, round_, self.ledger)


def _worker_for(contender: Contender, session: Session) -> WorkerPool | Version:
    """Return a pool of one process. A variant's agent is given as `--agent` is, so it beats a case's own."""
    settings, variant = session.settings, contender.variant
    if is_commit(contender.name) and variant == VariantForm():
        with use_tape(None):
            return Version(session, Commit(contender.name, settings).hash)
    if variant.agent:
        settings = settings.model_copy(update={"agent": variant.agent, "forced": settings.forced | {"agent"}})
    options = replace(session.options, settings=settings, variant=variant)
    return WorkerPool(session, [WorkerProcess(variant.env, may_fork=False)], options)


def _redacting(settings: Settings) -> Callable[[str], str]:
    """Return a function that hides every variant's secrets. A worker knows only those of its own environment."""
    rules = Rules(settings)
    rules.secrets.read_environment()
    for variant in settings.variants.values():
        rules.secrets.read_variables(variant.env)
        rules.secrets.add(*filter(is_opaque, variant.env.values()))
    return rules.redactor().text


def _why_skipped(case: Case) -> str:
    if case.skip:
        return case.skip if isinstance(case.skip, str) else "skipped"
    return "it has imported answers and no agent" if case.agent == NO_AGENT else ""


def choose_variants(settings: Settings, names: Sequence[str], models: Sequence[str]) -> dict[str, VariantForm]:
    """Return the named variants of the settings, and one for each model. Raises `AesError` for any mistake."""
    if not names and not models:
        known = f"--variant with one of: {', '.join(settings.variants)}"
        other_way = known if settings.variants else "add [variants.NAME] to the settings and give --variant NAME"
        raise AesError(f"there is nothing to compare. Give --model NAME, or {other_way}.")
    commits = {name for name in names if is_commit(name) and name not in settings.variants}
    diagnostics = [diagnostic for name in names if name not in commits for diagnostic in _mistakes_in(name, settings)]
    chosen = {name: settings.variants.get(name, VariantForm()) for name in names}
    for model in dict.fromkeys(map(str.strip, models)):
        if not model:
            diagnostics.append(Diagnostic("--model is empty. Give it the name by which the provider knows a model."))
        elif model in chosen or model == CURRENT:
            diagnostics.append(Diagnostic(f'"{model}" is the name of a variant. Give --model the name of a model.'))
        else:
            chosen[model] = VariantForm(model=model)
    if diagnostics:
        raise InvalidInput(diagnostics)
    return chosen


def _mistakes_in(name: str, settings: Settings) -> Iterator[Diagnostic]:
    place = ("variants", name)
    variant = settings.variants.get(name)
    if name == CURRENT:
        yield Diagnostic(f'"{CURRENT}" is the project as it is, and is always run. Give the variant another name.')
    elif variant is None:
        advice = suggestion(name, settings.variants) or f"Add [variants.{name}] to the settings, or give --model."
        yield Diagnostic(f'no variant is called "{name}". {advice}')
    else:
        if not (variant.model or variant.agent or variant.env):
            yield settings.diagnostic(place, f'the variant "{name}" changes nothing. Give it model, agent or env.')
        if variant.env and not variant.agent and _changes_the_agent(variant.env, settings):
            message = f'the `env` of the variant "{name}" does not reach the setting `agent`. Give it its own `agent`.'
            yield settings.diagnostic(place, message)
        for text in (variant.model, variant.agent, *variant.env.values()):
            for unset in unset_variables(text or ""):
                yield settings.diagnostic(place, f'the variant "{name}" needs the variable {unset}. Set it.')


def _changes_the_agent(variables: Mapping[str, str], settings: Settings) -> bool:
    """Whether the settings would name another agent under these variables. They are read once, for all variants."""
    forced = {name: getattr(settings, name) for name in settings.forced}
    with mock.patch.dict(os.environ, variables):
        return load_settings(forced).agent != settings.agent


def _moved_judges(
    variants: Mapping[str, VariantForm], judge_models: Collection[str], settings: Settings
) -> Iterator[Diagnostic]:
    """Yield a mistake wherever `env` would take a judge or the simulated user to another provider."""
    for name, variant in variants.items():
        changed = {variable for variable, value in variant.env.items() if os.environ.get(variable) != value}
        for judge_model in judge_models:
            if moved := sorted(changed.intersection(client_variables(resolve(judge_model, settings)))):
                message = (
                    f'the variant "{name}" sets {moved[0]}, which the model "{judge_model}" reads too, so the variant '
                    "would be judged in another way. Give that model its own base_url and api_key_env under [models]."
                )
                yield settings.diagnostic(("variants", name), message)
