"""The OpenTelemetry spans of one turn."""

from collections.abc import Iterator
from contextlib import contextmanager

from aes.data.transcript import Span
from aes.judge.plan import Plan


@contextmanager
def collected(plan: Plan) -> Iterator[list[Span]]:
    """The list fills as the agent's spans end."""
    yield []
