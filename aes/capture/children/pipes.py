"""Noticing a trial that writes to the standard input of a process which another trial started."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

from aes.capture.marks import track_for_processes

if TYPE_CHECKING:
    from aes.capture.proxy.route import Route


def watch(pipe: Any, route: "Route") -> None:
    """Tell the route who writes to this file, which is the `stdin` of a `Popen`."""
    pipe._aes_route = route
    reference = weakref.ref(pipe)  # A pipe that is dropped must still close at once, or its process waits for ever.
    real = type(pipe).write

    def write(data: Any) -> Any:
        _note_writer(route)
        return real(reference(), data)

    pipe.write = write


def wrap_transport_write(real: Any, module: Any) -> Any:
    """For `asyncio.unix_events`, which writes to a pipe's descriptor and not to its file."""

    @functools.wraps(real)
    def write(transport: Any, data: Any) -> Any:
        if route := getattr(transport.get_extra_info("pipe"), "_aes_route", None):
            _note_writer(route)
        return real(transport, data)

    return write


def _note_writer(route: "Route") -> None:
    if track := track_for_processes():
        route.note_customer(track.tape)
