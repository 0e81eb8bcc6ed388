"""Telling exporters' calls and heartbeats from an agent's own. They are never recorded, and replay drops them.

They come when a timer fires, and mix many trials' data. Only a closed list counts: an agent may well read from the
same services, or post to a path like theirs.
"""

import contextlib
import json
import re
import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from aes.capture.current import SERVED_QUEUES

_OTLP_ENDPOINT = re.compile(r"POST .*/v1/(traces|metrics|logs)")
_OTLP_JSON = re.compile(rb'\s*\{\s*"resource_?(spans|metrics|logs)"', re.IGNORECASE)
_EXPORT_ENDPOINT = re.compile(
    r"""POST\ .*/(v1/traces/ingest | api/public/(ingestion|otel/.*) | runs/(batch|multipart) | api/v[12]/spans)
    | POST\ \w+://[^/]*\.sentry\.io/api/\d+/envelope/
    | POST\ \w+://[^/]*\.posthog\.com/(batch/? | capture/? | i/.*)
    | (GET|POST|PATCH)\ \w+://[^/]*\.smith\.langchain\.com(/api/v1)?/(info|runs)
    | PATCH\ \w+://[^/]*\.smith\.langchain\.com(/api/v1)?/runs/[^/]+
    """,
    re.VERBOSE,
)
_HEARTBEAT_ENDPOINT = re.compile(r"(?i)(POST|PUT) .*/((heart[-_]?)?beats?|(keep[-_]?)?alive|healthz?|ping)/?")
_LONGEST_HEARTBEAT = 200
"""Bytes."""
_SECONDS_FROM_NOW = 60


def is_telemetry(method: str, url: str, headers: Mapping[str, str], content: bytes) -> bool:
    """Whether an exporter makes the call, or a background thread that only says that it is alive."""
    endpoint = f"{method.upper()} {url.partition('?')[0]}"
    if _EXPORT_ENDPOINT.fullmatch(endpoint) or "OTel-OTLP" in headers.get("user-agent", ""):
        return True
    if _OTLP_ENDPOINT.fullmatch(endpoint):
        return "protobuf" in headers.get("content-type", "") or bool(_OTLP_JSON.match(content))
    return _is_in_background() and bool(_HEARTBEAT_ENDPOINT.fullmatch(endpoint) or _holds_only_the_time(content))


def _is_in_background() -> bool:
    """Whether this is a daemon thread of the user's own, which is no pool's or queue's worker."""
    thread = threading.current_thread()
    is_worker = thread.name.startswith(("aes-", "ThreadPoolExecutor", "asyncio", "AnyIO")) or SERVED_QUEUES.get()
    return thread.daemon and not is_worker


def _holds_only_the_time(content: bytes) -> bool:
    if len(content) > _LONGEST_HEARTBEAT:
        return False
    body: Any = content.decode(errors="replace")
    with contextlib.suppress(ValueError):
        body = json.loads(body)
    values = list(body.values()) if isinstance(body, dict) else [body]
    return bool(values) and all(map(_is_now, values))


def _is_now(value: Any) -> bool:
    """Whether this is the present time: in ISO 8601, or in seconds or their thousandths since 1970."""
    moments: list[float] = []
    with contextlib.suppress(TypeError, ValueError):
        moments += [float(value) / 1000**power for power in range(4)]
    with contextlib.suppress(TypeError, ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(value)
        moments += [moment.timestamp(), moment.replace(tzinfo=UTC).timestamp()]
    return any(abs(moment - time.time()) < _SECONDS_FROM_NOW for moment in moments)
