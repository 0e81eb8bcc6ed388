"""What a recording holds: a `Recording` has one `Take` for each trial, and a take has that trial's exchanges.

The functions give what is derived from exchanges, and stored with them or with their result.
"""

import hashlib
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Channel, Exchange, Kind, Request, agent_requests
from aes.core.result import Counts, Key, Reruns, Trial
from aes.core.text import count, digest, dumps, quick_dumps
from aes.core.transcript import Turn
from aes.core.verdict import SafetyEvent, Status
from aes.providers.environment import needs_of
from aes.recording.prompt_cache import cached_share
from aes.recording.repeats import common_items

Choices = dict[str, str]
OUTCOMES = "outcomes of "
"""Among a take's choices, it comes before a tool's name."""
IMPORT_WRITE = "sent at import: "
"""Among a take's choices, it comes before the name of a write. The value is the file that is imported."""

_SIGN_IN_OR_HEALTH = re.compile(r"(?i)(token|\bo?auth|authenticate|log-?in|sign-?in|session|health|[\W_]ping)\w?/?$")
_MOST_CALLS_FOR_A_SHARE = 200
"""Sorting calls into conversations may compare each with every other."""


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
    recorded_choices: Choices = field(name="pins", default_factory=dict)
    """Choices that replay must make as the recording did, such as a judge's prompt or the random seed."""
    passed_unredacted: tuple[str, ...] = field(name="vouched", default=())
    """Checks that passed on text which is redacted here, each as a digest of the check and that text."""
    saw_children: bool = False
    """Whether the traffic of child processes, if there was any, is among the exchanges."""
    saw_transports: bool = False
    """Whether requests were recorded below an httpx client's custom transports, and not above them."""
    exchanges: tuple[Exchange, ...] = ()

    @property
    def predates_children(self) -> bool:
        """Whether the take was recorded before aes captured the traffic of child processes."""
        return bool(self.at) and not self.saw_children

    @property
    def outcomes(self) -> dict[str, set[str]]:
        """For each tool that the model asked for and aes watched, how its calls ended."""
        noted = (item for item in self.recorded_choices.items() if item[0].startswith(OUTCOMES))
        return {name.removeprefix(OUTCOMES): set(seen.split(", ")) for name, seen in noted}

    def with_times_of(self, old: "Take") -> "Take":
        """A copy in which each call that `old` holds too has its old times, so that its lines in the file stay."""
        by_reply: dict[str, list[Exchange]] = defaultdict(list)
        for exchange in old.exchanges:
            by_reply[quick_dumps(exchange.reply)].append(exchange)

        def timed(new: Exchange) -> Exchange:
            alike = by_reply[quick_dumps(new.reply)]
            position = next((at for at, was in enumerate(alike) if was.request == new.request), None)
            same = new if position is None else alike.pop(position)
            return replace(new, at=same.at, seconds=same.seconds, wait=min(same.wait, new.wait))

        return replace(self, exchanges=tuple(map(timed, self.exchanges)))


class Recording(Struct, frozen=True, kw_only=True):
    """The takes of one case, or in `shared.json` the one take of the calls that belong to no case."""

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

    @property
    def counts(self) -> Counts:
        """How many of the takes passed when they were recorded."""
        return Counts(sum(take.status is Status.PASSED for take in self.takes), len(self.takes))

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

    def digest(self) -> str:
        """A digest of the takes' ids, by which a baseline knows them."""
        return digest("".join(take.id for take in self.takes))


def take_id(exchanges: Iterable[Exchange]) -> str:
    """A digest of the calls, in any order and without the judges'. Baselines hold it, so it must never change."""
    return digest("".join(sorted(_digests(without_judges(exchanges)))))


def without_judges(exchanges: Iterable[Exchange]) -> tuple[Exchange, ...]:
    return tuple(exchange for exchange in exchanges if exchange.channel is not Channel.JUDGE)


def _digests(exchanges: Iterable[Exchange]) -> Iterator[str]:
    """`digest(dumps([body, reply]))` for each. The start that one shares with the last is not hashed again."""
    last: list[Any] = []
    hashes = [hashlib.sha256()]  # One for each piece of the last exchange, of all the text before that piece.
    for pieces in map(_pieces, exchanges):
        shared = common_items(last, pieces)
        del hashes[shared + 1 :]
        for piece in pieces[shared:]:
            hashes.append(hashes[-1].copy())
            hashes[-1].update(piece if isinstance(piece, bytes) else dumps(piece).encode("utf-8", "backslashreplace"))
        last = pieces
        yield hashes[-1].hexdigest()[:12]


def _pieces(exchange: Exchange) -> list[Any]:
    """The JSON of `[body, reply]`, as the body's keys, messages and other values, with the punctuation as bytes."""
    body = exchange.request.body
    if not (body and isinstance(body, dict) and all(isinstance(key, str) for key in body)):
        return [[body, exchange.reply]]
    pieces: list[Any] = [b"[{"]
    for key, value in body.items():
        if value and isinstance(value, list):
            separated = [piece for item in value for piece in (item, b",")]
            pieces += [key, b":[", *separated[:-1], b"]", b","]
        else:
            pieces += [key, b":", value, b","]
    return [*pieces[:-1], b"},", exchange.reply, b"]"]


def may_be_cached(exchange: Exchange) -> bool:
    """Whether a call reads from a service or signs in. Only such a one may be left to whichever trial comes first."""
    request = exchange.request
    if exchange.channel is not Channel.AGENT or request.kind is not Kind.HTTP or providers.is_model_call(request):
        return False
    return request.method in ("GET", "HEAD") or is_sign_in_or_health(request)


def is_sign_in_or_health(request: Request) -> bool:
    return bool(_SIGN_IN_OR_HEALTH.search(request.url.partition("?")[0]))


def asked_models(exchanges: Iterable[Exchange]) -> tuple[str, ...]:
    """The models named in the agent's own requests, sorted. The models that answered may have other names."""
    models: dict[tuple[str, str], str] = {}
    for request in agent_requests(exchanges):
        if isinstance(request.body, dict):
            naming = (request.url, str(request.body.get("model")))  # A long conversation need be read only once.
            if naming not in models and (prompt := providers.read_prompt(request)) and prompt.model:
                models[naming] = prompt.model
    return tuple(sorted(set(models.values())))


def needs_now(takes: Sequence[Take]) -> dict[str, str]:
    """The `environment` of a recording, for takes that the agent has just made or replayed in this process."""
    requests = agent_requests(exchange for take in takes for exchange in take.exchanges)
    return needs_of(requests, os.environ, sys.modules)


def reusable_share(exchanges: Sequence[Exchange], turns: Sequence[Turn]) -> float | None:
    """A trial's `cached_share`, found quickly where each call only adds messages to the last. None if it is unknown."""
    requests = [request for request in agent_requests(exchanges) if request.api]
    if len(requests) < 2:
        return None
    if all(itertools.starmap(_only_adds_messages, itertools.pairwise(requests))):
        return 1.0
    return cached_share(exchanges, turns) if len(requests) <= _MOST_CALLS_FOR_A_SHARE else None


def _only_adds_messages(earlier: Request, request: Request) -> bool:
    api = providers.DECODERS.get(request.api)
    old, new = earlier.body, request.body
    are_alike = earlier.url == request.url and isinstance(old, dict) and isinstance(new, dict)
    if not (api and api.cached_fields and are_alike):
        return False
    *head, last = api.cached_fields
    before, now = old.get(last), new.get(last)
    if not isinstance(before, list) or not isinstance(now, list):
        return False
    has_same_head = all(old.get(field) == new.get(field) for field in ("model", *head))
    return has_same_head and before == now[:-1][: len(before)]
