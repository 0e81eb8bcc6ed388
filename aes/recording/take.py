"""What a recording holds."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Channel, Exchange
from aes.core.result import Counts, Key, Reruns, Trial
from aes.core.text import count, digest, dumps, quick_dumps
from aes.core.verdict import SafetyEvent, Status


class Take(Struct, frozen=True, kw_only=True):
    """The exchanges of one trial, and what came of them when they were recorded."""

    id: str = ""
    """A digest of the agent's exchanges. The same takes give the same result."""
    at: str = ""
    """When the trial began, with the UTC offset."""
    since: str = ""
    """When the recording process began: an agent may read the clock as it is imported."""
    status: Status | None = None
    """As it was when recorded, like `failing`, `behaviour` and `seconds`. Replay judges anew."""
    failing: tuple[str, ...] = ()
    answers: tuple[Any, ...] = ()
    """Each turn's output, for readers of the file. Replay never uses these in place of the agent's."""
    behaviour: str = ""
    seconds: tuple[float | None, ...] = ()
    recorded_choices: dict[str, str] = field(name="pins", default_factory=dict)
    """Choices that replay must make as the recording did, such as a judge's prompt or the random seed."""
    passed_unredacted: tuple[str, ...] = field(name="vouched", default=())
    """Checks that passed on text which is redacted here, each as a digest of the check and that text."""
    saw_children: bool = False
    """Whether the traffic of child processes, if there was any, is among the exchanges."""
    exchanges: tuple[Exchange, ...] = ()

    @property
    def predates_children(self) -> bool:
        """Whether an aes that let child processes' traffic go by recorded this."""
        return bool(self.at) and not self.saw_children

    def with_times_of(self, old: "Take") -> "Take":
        """With each call that `old` holds too timed as it is there, so that its lines in the file stay as they are."""
        by_reply: dict[str, list[Exchange]] = defaultdict(list)
        for exchange in old.exchanges:
            by_reply[quick_dumps(exchange.reply)].append(exchange)

        def timed(new: Exchange) -> Exchange:
            alike = by_reply[quick_dumps(new.reply)]
            for position, was in enumerate(alike):
                if was.request == new.request:
                    del alike[position]
                    return replace(new, at=was.at, seconds=was.seconds)
            return new

        return replace(self, exchanges=tuple(map(timed, self.exchanges)))


def take_id(exchanges: tuple[Exchange, ...]) -> str:
    """It depends neither on the order of the calls nor on the judges'. Baselines hold it, so it must never change."""
    own = (exchange for exchange in exchanges if exchange.channel is not Channel.JUDGE)
    return digest("".join(sorted(_digests(own))))


class _Hashed(Struct, frozen=True):
    """A piece of an exchange's JSON, and the hash of all up to its end."""

    lead: str
    value: Any
    state: Any


def _digests(exchanges: Iterable[Exchange]) -> Iterator[str]:
    """`digest(dumps([body, reply]))` for each. The start that one shares with the last is not hashed again."""
    hashed = [_Hashed("", None, hashlib.sha256())]
    for exchange in exchanges:
        place = 0
        for place, (lead, value) in enumerate(_pieces(exchange), 1):
            if place < len(hashed) and hashed[place].value is value and hashed[place].lead == lead:
                continue
            state = hashed[place - 1].state.copy()
            state.update((lead + dumps(value)).encode("utf-8", "backslashreplace"))
            hashed[place:] = [_Hashed(lead, value, state)]
        whole = hashed[place].state.copy()
        whole.update(b"]")
        yield whole.hexdigest()[:12]


def _pieces(exchange: Exchange) -> Iterator[tuple[str, Any]]:
    """The JSON of `[body, reply]` but for its last bracket, as values, each with the text that leads up to it."""
    body = exchange.request.body
    if not (body and isinstance(body, dict) and all(isinstance(key, str) for key in body)):
        yield "[", body
        yield ",", exchange.reply
        return
    lead = "[{"
    for key, value in body.items():
        lead += f"{dumps(key)}:"
        if value and isinstance(value, list):
            yield f"{lead}[", value[0]
            yield from ((",", item) for item in value[1:])
            lead = "],"
        else:
            yield lead, value
            lead = ","
    yield lead.removesuffix(",") + "},", exchange.reply


class Recording(Struct, frozen=True, kw_only=True):
    formerly: tuple[Key, ...] = ()
    """The names that the case had before it was renamed, oldest first."""
    salt: str = ""
    """For the digests of redacted values."""
    # It is read before the agent is imported, from the start of the file, so it stays ahead of every long field.
    environment: dict[str, str] | None = None
    """The providers' variables that replay must find, where that is known. An empty value gets a stand-in."""
    confirmation: Counts | None = None
    """Other trials with the same requests. None where no fall could have been confirmed."""
    reruns: Reruns | None = None
    """What those trials were ruled to show."""
    breaches: tuple[SafetyEvent, ...] = ()
    """The serious safety events of those trials."""
    credentials: tuple[str, ...] = ()
    """In `shared.json`: the names of the variables that replay gives placeholders."""
    takes: tuple[Take, ...]

    def lacks_takes(self, trials: int | None) -> str:
        """Why the recording cannot give so many trials. Empty where it can."""
        if trials is None or trials <= len(self.takes):
            return ""
        return f"{count(trials, 'trial')} are asked for, and the recording has {count(len(self.takes), 'take')}"

    def ended_as(self, trials: Sequence[Trial]) -> bool:
        """Whether each take had, when it was recorded, the status that its replay has now."""
        return all(trial.status is take.status for trial, take in zip(trials, self.takes, strict=True))

    def failed_as(self, trials: Sequence[Trial]) -> bool:
        """Whether each replay that did not pass has the answers and tool calls that its take was recorded with."""
        pairs = zip(trials, self.takes, strict=True)
        return all(trial.status is Status.PASSED or trial.behaviour == take.behaviour for trial, take in pairs)

    def digest(self, first: int | None = None) -> str:
        return digest("".join(take.id for take in self.takes[:first]))


def asked_models(exchanges: Iterable[Exchange]) -> tuple[str, ...]:
    """The names in the agent's own requests, sorted. The models that answered may have other names."""
    models: dict[tuple[str, str], str] = {}
    for exchange in exchanges:
        request = exchange.request
        if exchange.channel is not Channel.AGENT or not isinstance(request.body, dict):
            continue
        naming = (request.url, str(request.body.get("model")))  # A long conversation need be read only once.
        if naming not in models and (prompt := providers.read_prompt(request)) and prompt.model:
            models[naming] = prompt.model
    return tuple(sorted(set(models.values())))
