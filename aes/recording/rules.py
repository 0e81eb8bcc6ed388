"""The settings as tapes need them, and what all the tapes of a session learn together."""

import fnmatch
import os
import re
import threading
import time
from datetime import datetime

from aes.core.exchange import Exchange
from aes.recording.ignore import Ignore
from aes.redaction.redactor import PROJECT, Redactor
from aes.redaction.secrets import Secrets
from aes.settings import Settings


def _globs(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or r"(?!)")


class Rules:
    """Raises `InvalidInput` for a mistake in `ignore`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Recordings leave the project's path out. But a root such as /app is also ordinary text, in a URL for one.
        self._paths = {PROJECT: settings.root.as_posix()} if len(settings.root.parts) > 2 else {}
        self.ignore = Ignore(settings)
        self.patterns = [re.compile(pattern) for pattern in settings.redact]
        self.secrets = Secrets()
        for model in settings.models.values():
            self.secrets.add(os.environ.get(model.api_key_env or "", ""))
        self.since = datetime.now().astimezone()
        self._shared = _globs(settings.shared_requests)
        self._expected = _globs(settings.expected_errors)
        self._hosts = _globs([host.lower() for host in settings.allow_hosts])
        self._next_call = 0.0
        self._lock = threading.Lock()

    def redactor(self, salt: str = "") -> Redactor:
        """A redactor for one trial. With one salt, a redacted value always gets the same placeholder."""
        return Redactor(self.secrets, self.patterns, salt, self._paths)

    def allows(self, host: str, port: int | None) -> bool:
        """Whether `allow_hosts` names this host, as `name` or `name:port`."""
        return bool(self._hosts.match(host.lower()) or self._hosts.match(f"{host.lower()}:{port}"))

    def is_shared(self, url: str) -> bool:
        return bool(self._shared.match(url.partition("?")[0]))

    def expects_error(self, exchange: Exchange) -> bool:
        """Whether `expected_errors` names this call, as `URL` or `STATUS URL`."""
        url = exchange.request.url.partition("?")[0]
        return bool(self._expected.match(url) or self._expected.match(f"{exchange.reply.status} {url}"))

    def wait_for_turn(self) -> float:
        """The seconds that a live model call must wait to keep to `rate_limit`."""
        if not self.settings.rate_limit:
            return 0.0
        with self._lock:
            now = time.monotonic()
            start = max(now, self._next_call)
            self._next_call = start + 60 / self.settings.rate_limit
        return start - now
