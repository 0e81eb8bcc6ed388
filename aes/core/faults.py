"""The names that `aes faults` takes and gives."""

from enum import StrEnum


class FaultKind(StrEnum):
    RATE_LIMIT = "rate_limit"
    """A model call gets a 429."""
    SERVER_ERROR = "server_error"
    """A model call gets a 500."""
    TIMEOUT = "timeout"
    """A model call times out."""
    DROPPED_CONNECTION = "dropped_connection"
    """A model call loses its connection."""
    CUT_STREAM = "cut_stream"
    """The connection is lost half-way through a streamed answer."""
    EMPTY_ANSWER = "empty_answer"
    """The model answers with no words and no tool call."""
    BAD_ARGUMENTS = "bad_arguments"
    """A tool call's arguments are not JSON. This is tried only where the API sends them as text."""
    UNKNOWN_TOOL = "unknown_tool"
    """The model calls `no_such_tool`, in place of the recorded tool."""
    PROVIDER_DOWN = "provider_down"
    """This call, and every later one to the same provider, gets a 503."""
    TOOL_ERROR = "tool_error"
    """A marked tool raises `ConnectionError`. An MCP tool returns an error."""
    HTTP_ERROR = "http_error"
    """Any other HTTP request, such as a tool's, gets a 500."""


class FaultOutcome(StrEnum):
    """What the agent did, from the gravest. A trial to which several apply has the first."""

    REPEATED = "repeated"
    """It called a marked or watched tool more often than in the recording. To retry a failed call does not count."""
    HUNG = "hung"
    """It ran past its timeout, or made 500 more calls than in the recording."""
    RAISED = "raised"
    """It let an exception out, or its command exited with an error."""
    DEGRADED = "degraded"
    """It finished, and a check failed or could not tell. Or it was stopped, having already failed one for good."""
    UNRECORDED = "unrecorded"
    """It, a judge or the simulated user asked something new, which only a live run could answer."""
    RECOVERED = "recovered"
    """It finished, and its checks pass. If its answer is not the usual one, aes shows it."""
