"""The tape: every call that an agent makes is recorded or replayed here."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aes.replay.answers import Recorder, Replayer

__all__ = ["Recorder", "Replayer"]


def __getattr__(name: str) -> Any:
    # `@aes.tool` is imported by production code, which must not pay for the rest.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from aes.replay import answers

    return getattr(answers, name)
