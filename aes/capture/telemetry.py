"""Recognising exporters. They batch many trials' data in the background, so their calls are never recorded.

Only their own endpoints count: an agent may well read from the same services, or post to a path like theirs.
"""

import functools
import re
from collections.abc import Mapping

_OTLP = re.compile(r"POST .*/v1/(traces|metrics|logs)")
_EXPORTER = "OTel-OTLP"
_VENDORS = re.compile(
    r"""POST\ .*/(v1/traces/ingest | api/public/(ingestion|otel/.*) | runs/(batch|multipart))
    | POST\ \w+://[^/]*\.sentry\.io/api/\d+/envelope/
    | POST\ \w+://[^/]*\.posthog\.com/(batch/? | capture/? | i/.*)
    | (GET|POST|PATCH)\ \w+://[^/]*\.smith\.langchain\.com(/api/v1)?/(info|runs)
    | PATCH\ \w+://[^/]*\.smith\.langchain\.com(/api/v1)?/runs/[^/]+
    """,
    re.VERBOSE,
)


def is_telemetry(method: str, url: str, headers: Mapping[str, str]) -> bool:
    """The headers' names are in lower case."""
    is_vendors, is_otlp = _endpoint(f"{method.upper()} {url.partition('?')[0]}")
    sends_protobuf = "protobuf" in headers.get("content-type", "")
    return is_vendors or (is_otlp and sends_protobuf) or _EXPORTER in headers.get("user-agent", "")


@functools.lru_cache(maxsize=256)
def _endpoint(call: str) -> tuple[bool, bool]:
    return bool(_VENDORS.fullmatch(call)), bool(_OTLP.fullmatch(call))
