"""What a tape does with each request: serve a recorded reply, send the request out, or refuse it."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Channel, Ending, Exchange, Kind, Reply, Request
from aes.core.problem import Problem
from aes.core.text import dumps, quote
from aes.core.transcript import ToolCall, Transcript
from aes.core.values import plain
from aes.providers.environment import PLACEHOLDER_KEY, is_sign_in, sign_in_reply
from aes.recording.drift import address, describe
from aes.recording.take import Take
from aes.redaction.redactor import HIDDEN

USE_A_VARIANT = "Have the agent read the model from a variable, and set that in a variant's `env`"


class Serve(Struct, frozen=True):
    """Answer from the take."""

    recorded: Exchange
    reply: Reply
    """The recorded reply, with today's paths and the redacted values that the trial has seen put back."""


class Send(Struct, frozen=True):
    """Make the real call."""

    changed: Request | None = None
    """What to send in place of the request that was made."""


class Refuse(Struct, frozen=True):
    """Make no call. The trial is stale."""

    reason: str = ""
    """Empty where it is that the take has no such request."""


class ServeNearest(Struct, frozen=True):
    """Answer as the nearest recorded request was, or with none near, refuse. Either way the trial is stale."""


Action = Serve | Send | Refuse | ServeNearest
Search = Callable[[], Serve | None]
"""Looks in the take for an unused exchange that matches the request at hand."""


class TapePolicy:
    """One way to run a trial. A policy chooses an action for each request, and the tape carries it out."""

    live_channels: frozenset[Channel] = frozenset(Channel)
    """Whose calls may reach the world. On any other channel, whatever aes cannot answer is refused."""
    changes_model = False
    """The agent's every model call must pass through this policy. One that goes round it makes the trial stale."""
    reuses_tools = False
    """Models are called, but the agent's other calls are answered from takes. See `ReuseTools`."""
    is_shared = False
    """The tape serves all trials. So a recorded reply may be served many times, and no caller is ever aborted."""
    is_check = False
    """A header that differs from the take's is noted, and makes no miss."""
    invented: Reply | None = None
    """A reply that this policy serves, and that no model gave. Its tool calls count only if the agent takes them up."""

    def __init__(self, take: Take | None = None) -> None:
        self.take = take or Take()

    @property
    def is_plain_replay(self) -> bool:
        """Whether it only replays. Other policies add waits and faults of their own, or cannot run twice."""
        return type(self) in (Replay, LenientReplay)

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        """Choose what to do with a request. `search` looks for it in the take."""
        return Send()

    def on_problem(self, problem: Problem) -> None:
        """Receive each problem that the tape is told of. A tape that is no trial's own passes problems on here."""

    def on_tool_run(self, name: str) -> None:
        """Receive the name of each watched tool that begins to run."""

    def tool_run(self, call: ToolCall, live: Callable[[], Any]) -> Callable[[], Any]:
        """Return what to run for a call of a tool that is not marked. `live` is a partial of its function."""
        return live

    def as_judged(self, transcript: Transcript) -> Transcript:
        """Return the transcript that the checks are to see."""
        return transcript

    def for_retry(self, answered: Sequence[Exchange]) -> "TapePolicy":
        """Return the policy for another attempt after a provider's error, so that no `answered` call is paid twice."""
        # A changed request names another model than the agent does, so its answer could not be matched.
        if self.changes_model or Channel.AGENT not in self.live_channels:
            return self
        return Reuse(replace(self.take, exchanges=(*answered, *self.take.exchanges)))


class Live(TapePolicy):
    """Send everything."""


class OtherModel(Live):
    """Send everything, and put the agent's questions to this model. Embeddings, images and judges keep theirs."""

    changes_model = True

    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        if channel is not Channel.AGENT or request.method != "POST" or not providers.is_chat(request):
            return Send()
        is_json = request.form == "json" and isinstance(request.body, dict)
        if not is_json or not (request.api in providers.DECODERS or "model" in request.body):
            return Refuse(f"aes cannot find the model's name in the request to {address(request)}. {USE_A_VARIANT}")
        changed = providers.with_model(request, self._model)
        return Send() if changed == request else Send(changed)


class Replay(TapePolicy):
    """Serve what was recorded, and refuse the rest."""

    live_channels = frozenset()

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        return search() or _signed_in(request) or Refuse()


class LenientReplay(Replay):
    """Go on with the old answer past a request that differs, to find every change and what else would fail.

    A judge's old verdict says nothing of a new answer, and an answer that was recorded alone runs none of the code.
    """

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        may_go_on = channel is not Channel.JUDGE and request.kind is not Kind.ANSWER
        return search() or _signed_in(request) or (ServeNearest() if may_go_on else Refuse())


class Reuse(TapePolicy):
    """Serve the model calls that still match, and send the rest. All tools run, so that their effects fit."""

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        asks_a_model = request.kind is Kind.MODEL or request.api in providers.DECODERS
        found = search() if asks_a_model else None
        return found if found and _is_worth_reusing(found) else Send()


class Rejudge(Reuse):
    """Replay the agent and the simulated user, and pay only for the judges' new questions."""

    live_channels = frozenset({Channel.JUDGE})

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        if channel is Channel.JUDGE:
            return super().decide(channel, request, search)
        return search() or _signed_in(request) or Refuse()


class ReuseTools(TapePolicy):
    """Leave the calls of models to another policy. Serve the agent's other calls from these takes, or refuse them.

    A call that is made more often than it was recorded gets its last reply again.
    """

    reuses_tools = True

    def __init__(self, models: TapePolicy, takes: Sequence[Take]) -> None:
        takes = [take for take in (models.take, *takes) if take.exchanges] or [models.take]
        held = [each for take in takes for each in take.exchanges if _is_a_tools(each.channel, each.request)]
        exchanges = [each for each in models.take.exchanges if not _is_a_tools(each.channel, each.request)]
        choices = {name: value for take in reversed(takes) for name, value in take.recorded_choices.items()}
        super().__init__(replace(takes[0], exchanges=(*exchanges, *held), recorded_choices=choices))
        self.changes_model = models.changes_model
        self._models = models

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        if not _is_a_tools(channel, request):
            return self._models.decide(channel, request, search)
        if found := search():
            return found
        arguments = f" with {quote(plain(request.body['arguments']))}" if request.calls_a_tool else ""
        code = " with its present code" if request.calls_a_tool and self._has_other_code(request) else ""
        return Refuse(f"{describe(request)}{arguments} is not in the old takes{code}")

    def _has_other_code(self, request: Request) -> bool:
        calls = (each.request for each in self.take.exchanges if each.request.calls_a_tool)
        return any(call.url == request.url and call.body.get("code") != request.body.get("code") for call in calls)


def _is_a_tools(channel: Channel, request: Request) -> bool:
    """Whether a call is the agent's, and goes to anything but a model's provider.

    Only the address counts. An order may have the fields `model` and `input` too, and must not be sent again.
    """
    to_provider = request.api or providers.is_model_call(replace(request, body=None)) or is_sign_in(request)
    return channel is Channel.AGENT and request.kind in (Kind.TOOL, Kind.HTTP) and not to_provider


def _signed_in(request: Request) -> Serve | None:
    """Answer a cloud SDK's request for a token with a placeholder."""
    reply = sign_in_reply(request, PLACEHOLDER_KEY)
    return Serve(Exchange(request=request, reply=reply), reply) if reply else None


def _is_worth_reusing(found: Serve) -> bool:
    """Whether the reply is a whole answer with nothing redacted in it, as a live trial needs."""
    call = providers.read_call(found.recorded)
    return found.reply.ending is Ending.WHOLE and not (call and call.error) and not HIDDEN.search(dumps(found.reply))
