"""The tape as a copy of aes sees it: in a fork, or in a worker of a process pool.

Such a process has aes's hooks, but its trial's tape is in the parent. So it hands each call to the parent's proxy.
"""

import base64
import json
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, to_builtins

from aes.capture.current import use_tape
from aes.capture.policy import Live, Replay
from aes.capture.tape import Tape
from aes.core.errors import Abort
from aes.core.exchange import Channel, Ending, Exchange, Reply, Request
from aes.core.result import Drift
from aes.core.transcript import BlindSpot, ToolRun
from aes.recording import drift
from aes.recording.lookup import Rules
from aes.recording.take import Take
from aes.settings import Settings

NOTICES = "notices"
"""The proxy's path, after a token, for all that is not a call."""
_FRAMING = ("content-length", "transfer-encoding", "connection")


class ParentAddress(Struct, frozen=True):
    """All that another process needs to work for a trial. It can be pickled."""

    port: int
    token: str
    settings: Settings
    replays: bool


class ParentTape(Tape):
    """Keeps nothing. Whatever it is told, the trial's own tape is told."""

    def __init__(self, address: ParentAddress) -> None:
        super().__init__(Rules(address.settings), Replay(Take()) if address.replays else Live())
        self.address = address

    def relay(self, method: str, url: str, headers: Iterable[tuple[str, str]], content: bytes) -> Reply:
        """The reply to an HTTP request, once all of it has come."""
        sent = {name: value for name, value in headers if name.lower() not in _FRAMING}
        sent["Proxy-Authorization"] = "Basic " + base64.b64encode(f"aes:{self.address.token}".encode()).decode()
        try:
            status, received, body = self._ask(method, url, sent, content)
        except OSError:
            return Reply(ending=Ending.LOST)
        kept = {name.lower(): value for name, value in received if name.lower() not in _FRAMING}
        return Reply(status, kept, base64=base64.b64encode(body).decode())

    def variables_for(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to the environment of a program that this process starts."""
        variables: dict[str, str] = self._tell("environment", dict(environment))
        return variables

    def play(self, channel: Channel, request: Request) -> tuple[Exchange, bool]:
        """Only HTTP can be relayed. A marked tool or an MCP call runs unrecorded when live, and never in replay."""
        reason = f"{drift.describe(request)} is made in another process, where aes cannot record it. Use a thread."
        if self.replays(channel):
            raise self.miss(channel, Drift(reason))
        self.refuse_saving(reason)
        self.note_blind_spot(BlindSpot("a tool is called in another process", "Call it in a thread"))
        return Exchange(request=request), False

    def miss(self, channel: Channel, *drifts: Drift) -> BaseException:
        self._tell("miss", drifts[0].cause)
        return super().miss(channel, *drifts)

    def refuse_saving(self, reason: str) -> None:
        self._tell("refuse_saving", reason)

    def warn(self, warning: str) -> None:
        self._tell("warn", warning)

    def note_blind_spot(self, spot: BlindSpot) -> None:
        self._tell("blind_spot", to_builtins(spot))

    def note_tool_run(self, run: ToolRun) -> None:
        name = run.call.name
        self.note_blind_spot(BlindSpot(f"{name} is called in another process", "Call it in a thread", names=(name,)))

    def _tell(self, subject: str, value: Any) -> Any:
        try:
            _, _, body = self._ask(
                "POST", f"/{self.address.token}/{NOTICES}", {}, json.dumps([subject, value]).encode()
            )
        except OSError:
            raise Abort("aes has ended") from None
        return json.loads(body)

    def _ask(
        self, method: str, target: str, headers: Mapping[str, str], content: bytes
    ) -> tuple[int, list[tuple[str, str]], bytes]:
        """Raises `OSError` where the connection breaks."""
        import http.client

        connection = http.client.HTTPConnection("127.0.0.1", self.address.port, timeout=None)
        with use_tape(None):
            try:
                connection.request(method, target, content or None, headers)
                response = connection.getresponse()
                return response.status, response.getheaders(), response.read()
            except http.client.HTTPException as error:
                raise ConnectionError from error
            finally:
                connection.close()
