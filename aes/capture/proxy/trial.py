"""The routes of one trial, and what their end says about it."""

import asyncio
import time

from aes import providers
from aes.capture.current import TapeContext
from aes.capture.proxy.route import Route
from aes.capture.tape import Tape
from aes.core.exchange import Channel

_SECONDS_TO_EXIT = 10.0
"""For a process that has called a model, once the agent has answered."""
_NO_MODEL_CALL = (
    "The agent started a process, and aes saw no model call. If that process calls a model, it ignores the base URLs "
    "and HTTPS_PROXY, so that call is not recorded and no check sees it."
)


class TrialRoutes:
    """A tape's `Children`."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.routes: list[Route] = []
        self.for_jobs: dict[Channel, Route] = {}

    async def finish(self) -> None:
        tape = self._tape
        limit = time.monotonic() + _SECONDS_TO_EXIT
        try:
            while self._awaits_an_exit() and time.monotonic() < limit:
                await asyncio.sleep(0.05)
        finally:
            is_agents = any(route.track.channel is Channel.AGENT for route in self.routes)
            closed = tape.closed_tape()
            for route in self.routes:
                route.close(TapeContext(closed, route.track.channel))
        own = (exchange for exchange in tape.exchanges if exchange.channel is Channel.AGENT)
        saw_a_model = any(providers.is_model_call(exchange.request) for exchange in own)
        if is_agents and not (saw_a_model or tape.is_stale or tape.answers_only):
            tape.warn(_NO_MODEL_CALL)

    def _awaits_an_exit(self) -> bool:
        if self._tape.closed or self._tape.is_stale:
            return False
        return any(route.called_a_model and route.is_running for route in self.routes)
