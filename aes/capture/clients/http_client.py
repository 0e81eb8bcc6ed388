"""`http.client`, used directly. urllib and urllib3 stand on it, but have taken their calls before they reach it.

A request is written in pieces, so they are held back until it is whole.
"""

import functools
import time
from typing import Any

from aes.capture.current import TapeContext, current, use_tape


def patch(client: Any) -> None:
    connection = client.HTTPConnection
    real_putrequest = connection.putrequest
    real_send = connection.send
    real_getresponse = connection.getresponse

    @functools.wraps(real_putrequest)
    def putrequest(self: Any, *args: Any, **kwargs: Any) -> None:
        real_putrequest(self, *args, **kwargs)
        track = current()
        self._aes_request = _HeldRequest(track, self, real_send) if track else None

    @functools.wraps(real_send)
    def send(self: Any, data: Any) -> None:
        held = getattr(self, "_aes_request", None)
        if held and held.is_open:
            held.add(data)
        else:
            real_send(self, data)

    @functools.wraps(real_getresponse)
    def getresponse(self: Any) -> Any:
        held = vars(self).pop("_aes_request", None)
        return held.response(real_getresponse) if held else real_getresponse(self)

    connection.putrequest = putrequest
    connection.send = send
    connection.getresponse = getresponse
    for kind in (connection, getattr(client, "HTTPSConnection", None)):
        if kind:
            kind.connect = _only_when_live(kind.connect)


def _only_when_live(real: Any) -> Any:
    """A connection that is opened ahead of its request. If that goes out after all, sending it connects."""

    @functools.wraps(real)
    def connect(connection: Any) -> None:
        track = current()
        if track is None or type(connection).connect is not connect:  # A subclass goes on to use the socket.
            real(connection)
        elif not track.tape.replays(track.channel):
            with use_tape(None):
                real(connection)

    return connect


class _HeldRequest:
    def __init__(self, track: TapeContext, connection: Any, send: Any) -> None:
        import h11

        self.is_open = True
        self._track = track
        self._connection = connection
        self._send = send
        self._parser = h11.Connection(h11.SERVER)
        self._written: list[bytes] = []
        self._head: Any = None
        self._content: list[bytes] = []
        self._call: Any = None

    def add(self, data: Any) -> None:
        import h11

        from aes.capture.clients import wire

        piece = wire.whole_body(data)
        if not piece:
            return
        self._written.append(piece)
        self._parser.receive_data(piece)
        try:
            while self.is_open and (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._head = event
                    if b"upgrade" in dict(event.headers):  # A WebSocket is left to the guard.
                        self._release()
                elif isinstance(event, h11.Data):
                    self._content.append(event.data)
                else:
                    self._start()
        except h11.ProtocolError:
            self._release()

    def response(self, real: Any) -> Any:
        from aes.capture.clients import wire
        from aes.capture.http import going_out

        call = self._call
        if self.is_open:  # The caller stopped short of the length that it gave.
            self._release()
        if call is None:
            return real(self._connection)
        if call.reply:
            self._connection.close()  # That makes it ready for another request.
            return wire.played(call, self._head.method.decode(), wire.lost(call.reply.error))
        with going_out(call):
            response = real(self._connection)
            wire.tee(call, response)
        return response

    def _start(self) -> None:
        from aes.capture.clients import wire
        from aes.capture.http import going_out, start

        self.is_open = False
        head = self._head
        call = start(
            self._track, head.method.decode(), self._url(), wire.as_text(head.headers), b"".join(self._content)
        )
        self._call = call
        if call and call.reply:
            return
        time.sleep(call.delay if call else 0)
        if call and (change := call.take_change()):
            lines = [f"{head.method.decode()} {change.target_like(head.target.decode())} HTTP/1.1"]
            lines += [f"{name}: {value}" for name, value in change.headers.items()]
            self._written = ["\r\n".join([*lines, "", ""]).encode("latin-1"), change.content]
        with going_out(call):
            self._release()

    def _release(self) -> None:
        self.is_open = False
        self._send(self._connection, b"".join(self._written))

    def _url(self) -> str:
        connection = self._connection
        target: str = self._head.target.decode()
        if not target.startswith("/"):  # A request to a proxy names the whole URL.
            return target
        host = getattr(connection, "_tunnel_host", None) or connection.host
        port = getattr(connection, "_tunnel_port", None) or connection.port
        scheme = "https" if connection.default_port == 443 else "http"
        place = f"[{host}]" if ":" in host else host
        return f"{scheme}://{place}{'' if port == connection.default_port else f':{port}'}{target}"
