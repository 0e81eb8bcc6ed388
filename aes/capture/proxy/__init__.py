"""The proxy through which other processes' calls reach their trials' tapes.

One serves the whole run, from a thread of its own, as an agent may block the event loop while it waits for a child.
It listens on loopback, and serves only callers that hold a route's token. They come in two ways: to a provider's
base URL, which has the token in its path, or as to any HTTP proxy, with the token as the password.

This module is all that other code needs. `server` takes the connections, and `answering` each request.
"""

import os
import threading
from collections.abc import Mapping

from aes.capture.current import TapeContext, use_tape
from aes.capture.parent import ParentAddress
from aes.capture.proxy.route import Route
from aes.capture.proxy.server import Proxy
from aes.capture.proxy.trial import TrialRoutes

_lock = threading.RLock()
_running: Proxy | None = None


def _proxy() -> Proxy:
    global _running
    with _lock, use_tape(None):
        _running = _running or Proxy()
        return _running


def _forget() -> None:
    """A fork has none of its parent's threads."""
    global _lock, _running
    _lock = threading.RLock()
    _running = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def open_route(track: TapeContext, given: Mapping[str, str] | None = None) -> Route:
    """A route for a process that is about to start, and that would have had this environment, or else aes's own.

    It closes when its trial ends.
    """
    return _proxy().open_route(track, dict(os.environ) if given is None else given)


def route_for_jobs(track: TapeContext) -> Route:
    """The one route for all the jobs that a trial gives to process pools."""
    routes = track.tape.children(TrialRoutes).for_jobs
    with _lock:
        if track.channel not in routes:
            routes[track.channel] = open_route(track)
        return routes[track.channel]


def variables_for(route: Route) -> dict[str, str]:
    """What to add to a program's environment, so that its traffic takes this route."""
    return _proxy().variables_for(route)


def address_of(route: Route) -> ParentAddress:
    """What a copy of aes needs to take this route."""
    tape = route.track.tape
    return ParentAddress(_proxy().port, route.token, tape.rules.settings, tape.replays(route.track.channel))
