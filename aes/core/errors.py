"""The exceptions that aes raises on purpose."""

from collections.abc import Iterable
from typing import NamedTuple, Self


class AesError(Exception):
    """An error that the user can fix. The message says what is wrong, where, and what to do next."""


class Diagnostic(NamedTuple):
    """One mistake in a user's file or arguments."""

    message: str
    file: str = ""
    line: int | None = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.message}" if place else self.message


class InvalidInput(AesError):
    """An error that lists every mistake found in the user's files, so that all can be fixed in one pass."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = list(dict.fromkeys(diagnostics))
        super().__init__(self.diagnostics)

    @classmethod
    def at(cls, file: str, message: str, line: int | None = None) -> Self:
        """Return the error for a single mistake."""
        return cls([Diagnostic(message, file, line)])

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class ProviderError(AesError):
    """A model provider or remote service failed, which says nothing about the agent."""

    def __init__(self, message: str, retry_after: float | None = None, *, transient: bool = True) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.transient = transient


class Miss(Exception):
    """The recording has no answer to this call. The trial is stale whatever the caller does next."""


class Abort(BaseException):
    """Stops code that goes on after a miss, a timeout or its trial's end, even inside `except Exception`."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the likeliest of the known words, or all of them."""
    import difflib

    names = sorted(known)
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Use one of: {', '.join(names)}." if names else ""
