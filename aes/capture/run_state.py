"""The session state that a framework hands to a tool, and what a marked tool changes in it."""

from collections.abc import Iterable, Mapping
from typing import Any

from aes.core import values

_RUN_CONTEXTS = frozenset(("RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime"))


def is_run_context(value: Any) -> bool:
    """What frameworks pass to a tool beside its arguments. Each holds the whole run."""
    kind = type(value)
    is_adks = kind.__name__ == "Context" and kind.__module__.startswith("google.adk.")
    is_langchains = kind.__name__.endswith("CallbackManagerForToolRun")
    return kind.__name__ in _RUN_CONTEXTS or is_adks or is_langchains


class RunState:
    """The `state` of a run context among a call's arguments, where that is a mapping."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        states = (getattr(value, "state", None) for value in arguments if is_run_context(value))
        self._state: Any = next((each for each in states if hasattr(each, "__setitem__")), None)
        self._before = self._encoded()

    def changes(self) -> dict[str, Any]:
        """The keys that were set since this was made, with their values encoded."""
        before = self._before
        return {key: value for key, value in self._encoded().items() if key not in before or before[key] != value}

    def apply(self, changes: Mapping[str, Any]) -> None:
        if self._state is None:
            raise values.Unrecordable("it changed the session's state, and is no longer given one")
        for key, value in changes.items():
            self._state[key] = values.decode(value)

    def _encoded(self) -> dict[str, Any]:
        held = self._state.to_dict() if hasattr(self._state, "to_dict") else self._state
        items = list(held.items()) if isinstance(held, Mapping) else []
        return {key: values.encode(value) for key, value in items if type(key) is str and values.is_recordable(value)}
