"""Running one trial: a conversation on a tape, again after a provider's passing trouble."""

import asyncio

from msgspec import Struct

from aes.capture.policy import TapePolicy
from aes.capture.tape import Tape
from aes.checks.plan import Plan
from aes.core.case import Case
from aes.core.errors import AesError, ProviderError
from aes.core.exchange import Channel, Exchange
from aes.core.result import Trial
from aes.recording.lookup import ALIAS_PREFIX, alias_pins
from aes.recording.match import MACHINE_PREFIX, machine_pins
from aes.recording.take import Take, asked_models, take_id
from aes.runner.trial.conversation import Conversation
from aes.runner.trial.crash import debug_crash
from aes.runner.trial.outcome import provider_error_of, trial_of
from aes.runner.trial.resources import Resources

_LONGEST_WAIT = 120.0
"""Seconds. A provider that asks for more is not waited for."""


class OverBudget(Exception):
    """The trial was not started, as `--max-cost` has been spent."""


class Attempt(Struct, frozen=True):
    """A trial's result, with all that led to it."""

    trial: Trial
    conversation: Conversation
    provider_error: ProviderError | None = None

    @property
    def tape(self) -> Tape:
        return self.conversation.tape

    def take(self) -> Take:
        """The trial as a recording would hold it, redacted."""
        tape = self.tape
        turns = self.conversation.transcriber.turns
        exchanges = tape.redacted()
        at = tape.started.isoformat(timespec="seconds")
        since = tape.rules.since.isoformat(timespec="seconds")
        identity = take_id(exchanges)
        agents_pins = machine_pins(exchanges)
        if tape.shared and tape.redactor.patterns:
            shared_calls = (*tape.shared.recorded.exchanges, *tape.shared.exchanges)
            agents_pins |= alias_pins(tape.redactor, tape.shared.redactor, shared_calls)
        if tape.replays(Channel.AGENT):  # Only a judge's calls are new, and the agent's stay as they were recorded.
            kept = (exchange for exchange in tape.recorded.exchanges if exchange.channel is not Channel.JUDGE)
            exchanges = (*kept, *(exchange for exchange in exchanges if exchange.channel is Channel.JUDGE))
            at = tape.recorded.at
            since = tape.recorded.since
            identity = tape.recorded.id or take_id(exchanges)  # `aes redact` changes a take's text, and not its id.
            prefixes = (MACHINE_PREFIX, ALIAS_PREFIX)
            agents_pins = {
                name: value for name, value in tape.recorded.recorded_choices.items() if name.startswith(prefixes)
            }
        return Take(
            id=identity,
            at=at,
            since=since,
            status=self.trial.status,
            failing=self.trial.failing,
            answers=tuple(tape.redactor.value(turn.output) for turn in turns),
            behaviour=self.trial.behaviour,
            seconds=tuple(turn.seconds for turn in turns),
            recorded_choices=dict(sorted({**tape.recorded_choices, **agents_pins}.items())),
            passed_unredacted=tuple(sorted(set(self.conversation.judging.passed_unredacted))),
            saw_children=tape.recorded.saw_children or not tape.replays(Channel.AGENT),
            exchanges=exchanges,
        )


async def run_trial(resources: Resources, case: Case, plan: Plan, policy: TapePolicy, salt: str = "") -> Attempt:
    """The last attempt. Whatever the agent or a judge does wrong is in its result; only `OverBudget` is raised."""
    paid: list[Exchange] = []
    retries = 0
    while True:
        async with resources.slots:
            if policy.live_channels and not retries and resources.ledger.over_budget:
                raise OverBudget
            attempt = await _attempt(resources, case, plan, resources.shared.open_trial(policy, salt, case.key))
        paid += attempt.tape.paid
        error = attempt.provider_error
        if not error or not error.transient or retries == resources.settings.retries:
            break
        wait = 0.5 * 2**retries if error.retry_after is None else error.retry_after
        if wait > _LONGEST_WAIT:
            break
        policy = policy.for_retry(attempt.tape.redacted())
        await asyncio.sleep(wait)
        retries += 1
    if resources.options.counts_spending and policy.live_channels:
        reused = attempt.tape.reused
        if retries:  # What an earlier attempt paid for is no saving.
            reused = [exchange for exchange in reused if all(exchange.request != other.request for other in paid)]
        resources.ledger.add_calls(case.key, len(reused), paid)
    return attempt


async def _attempt(resources: Resources, case: Case, plan: Plan, tape: Tape) -> Attempt:
    setup_error = ""
    try:
        conversation = Conversation(resources, case, plan, tape)
        if tape.redactor.patterns:
            _prepare_redaction(case, tape)
        try:
            await _hold(conversation)
        except AesError as error:
            setup_error = str(error)
            if conversation.deadline.expired or conversation.error is not None:  # A teardown failed after that.
                tape.warn(setup_error)
                setup_error = ""
    finally:
        tape.close()
    if tape.rules.ignore and (warning := tape.rules.ignore.warning_for(tape.exchanges)):
        tape.warn(warning)
    provider_error = provider_error_of(conversation)
    trial = trial_of(conversation, provider_error, setup_error)
    if tape.exchanges and not tape.replays(Channel.AGENT):
        trial.asked_models = tuple(map(tape.redactor.text, asked_models(tape.exchanges)))
    trial.changed_calls = len(tape.changed)
    return Attempt(trial, conversation, provider_error)


async def _hold(conversation: Conversation) -> None:
    case = conversation.case
    deadline = conversation.deadline
    resources = conversation.resources
    fixtures = resources.agents.setups[case.key].fixtures
    if case.workspace is None and not fixtures and resources.settings.pick("clock", case.clock) == "real":
        await deadline.watch(conversation.hold(None))
        debug_crash(conversation)
        return
    from aes.runner.trial.surroundings import surroundings

    async with surroundings(case, fixtures, resources.settings, conversation.tape, deadline.seconds) as (
        workspace,
        values,
    ):
        await deadline.watch(conversation.hold(workspace, values))
        debug_crash(conversation)


def _prepare_redaction(case: Case, tape: Tape) -> None:
    """What the case itself says can be put back into recorded answers, once the redactor has seen it."""
    turns = [[turn.user, turn.expect] for turn in case.turns or ()]
    tape.redactor.value([case.input, case.context, case.expect, turns])
    if tape.is_offline and tape.holds_unredacted():
        tape.warn("The recording holds text that `redact` matches. Hide it with: aes redact")
