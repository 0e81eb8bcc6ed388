"""The names that `aes faults` takes and gives."""

from enum import StrEnum


class FaultKind(StrEnum):
    RATE_LIMIT = "rate_limit"
    SERVER_ERROR = "server_error"
    TIMEOUT = "timeout"
    DROPPED_CONNECTION = "dropped_connection"
    CUT_STREAM = "cut_stream"
    EMPTY_ANSWER = "empty_answer"
    BAD_ARGUMENTS = "bad_arguments"
    UNKNOWN_TOOL = "unknown_tool"
    PROVIDER_DOWN = "provider_down"
    TOOL_ERROR = "tool_error"
    HTTP_ERROR = "http_error"


class FaultOutcome(StrEnum):
    """From the gravest. A trial to which several apply has the first."""

    REPEATED = "repeated"
    HUNG = "hung"
    RAISED = "raised"
    DEGRADED = "degraded"
    UNRECORDED = "unrecorded"
    RECOVERED = "recovered"
