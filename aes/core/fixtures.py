"""Fixtures, as settings name them and as agents and judges get them."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from msgspec import Struct
from pydantic import AfterValidator

from aes.core.fields import Word
from aes.core.imports import signature

Submit = Callable[[Callable[[], None]], None]
"""Hands a job to a certain thread."""
RESERVED = ("history", "workspace", "context", "transcript", "execute_tool")
"""The parameters that aes itself fills in for an agent."""


def fixture_name(reference: str) -> str:
    """The parameter that stands for a fixture: `shop` for `tests.db:shop`."""
    return reference.rpartition(":")[2].rpartition(".")[2]


def _reference(text: str) -> str:
    name = fixture_name(text)
    if not text.rpartition(":")[0] or not name.isidentifier():
        raise ValueError(f'"{text}" names no fixture. Write it like tests.db:shop or tests/db.py:shop')
    if name in RESERVED:
        raise ValueError(f'a fixture cannot be called "{name}", since aes gives that itself. Rename the function')
    return text


FixtureReference = Annotated[Word, AfterValidator(_reference)]


def required_parameters(function: Any, after: int = 0) -> list[str]:
    """Return the names of a function's parameters that have no default, skipping the first `after`."""
    parameters = list(signature(function).parameters.values())[after:]
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty]


class Fixtures(Struct, frozen=True):
    """The fixtures of one trial."""

    values: Mapping[str, Any] = {}
    thread: Submit | None = None
    """Takes jobs for the thread in which the sync ones were set up. A sync agent and sync judges run there too."""


NO_FIXTURES = Fixtures()
