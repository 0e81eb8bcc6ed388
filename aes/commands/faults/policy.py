"""The tape policy that breaks one exchange."""

from collections import Counter
from collections.abc import Callable
from urllib.parse import urlsplit

from msgspec.structs import replace

from aes import providers
from aes.capture.policy import Decision, Refuse, Replay, Search, Serve
from aes.commands.faults.injections import FaultKind, FaultOutcome, Injection
from aes.commands.faults.waiting import BackOff
from aes.core.errors import Abort
from aes.core.exchange import Channel, Exchange, Request
from aes.recording.take import Take

MOST_EXTRA_CALLS = 500
"""An agent that makes so many more calls than it did in the recording is retrying without end."""

Notice = Callable[[FaultOutcome | None, Request], None]
"""Is called, on the stack of the request, as the fault is first served (with None) and as an outcome shows."""


class Faulty(Replay):
    """Replay, with one fault. A request that is made again gets its recorded reply again.

    The trial is aborted at a request that was never recorded, and when it is hung.
    """

    def __init__(self, take: Take, injection: Injection, timeout: float, notice: Notice) -> None:
        spares = [_copy(exchange) for exchange in take.exchanges]
        super().__init__(replace(take, exchanges=(*take.exchanges, *spares)))
        self.invented = injection.reply
        self.back_off = BackOff()
        self.is_injected = False
        self.tool_runs: Counter[str] = Counter()
        """The calls of marked tools, but for the one that was broken."""
        self._spares = {id(spare.request) for spare in spares}
        self._recorded_runs = marked_runs(take)
        self._calls_left = len(take.exchanges) + MOST_EXTRA_CALLS
        self._injection = injection
        self._timeout = timeout
        self._notice = notice
        self._down_at: tuple[str, str] | None = None
        self._is_over = False

    def decide(self, channel: Channel, request: Request, search: Search) -> Decision:
        if channel is not Channel.AGENT:
            return super().decide(channel, request, search)
        if self._is_over:
            self.back_off.expect()
            return Refuse()
        self._calls_left -= 1
        if self._calls_left < 0 or self.back_off.seconds > self._timeout:
            raise self._end(FaultOutcome.HUNG, request)
        if self._down_at == _provider_of(request) and providers.is_model_call(request):
            return self._broken(request)

        found = super().decide(channel, request, search)
        is_target = isinstance(found, Serve) and found.recorded.request is self._injection.target.exchange.request
        if is_target and not self.is_injected:
            self._notice(None, request)
            return self._broken(request)
        if request.calls_a_tool:
            self.tool_runs[request.url] += 1
            if self.tool_runs[request.url] > self._recorded_runs[request.url]:
                self._notice(FaultOutcome.REPEATED, request)
        if not isinstance(found, Serve):
            raise self._end(FaultOutcome.UNRECORDED, request)
        self.back_off.end()
        is_spare = id(found.recorded.request) in self._spares
        return replace(found, recorded=_copy(found.recorded)) if is_spare else found

    def _broken(self, request: Request) -> Serve:
        self.is_injected = True
        self.back_off.expect()
        if self._injection.kind is FaultKind.PROVIDER_DOWN:
            self._down_at = _provider_of(request)
        return Serve(Exchange(request=replace(request)), self._injection.reply)

    def _end(self, outcome: FaultOutcome, request: Request) -> Abort:
        self._is_over = True
        self.back_off.expect()  # tenacity can be told to retry on anything, even on this.
        self._notice(outcome, request)
        return Abort(f"aes ends this trial as {outcome}")


def marked_runs(take: Take) -> Counter[str]:
    requests = (exchange.request for exchange in take.exchanges if exchange.channel is Channel.AGENT)
    return Counter(request.url for request in requests if request.calls_a_tool)


def _copy(exchange: Exchange) -> Exchange:
    """A tape uses an exchange up by its request's identity, so serving a copy leaves it there."""
    return replace(exchange, request=replace(exchange.request))


def _provider_of(request: Request) -> tuple[str, str]:
    return urlsplit(request.url).netloc, request.api
