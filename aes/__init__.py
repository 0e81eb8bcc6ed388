"""A regression harness for LLM agents: record once, replay offline, gate every pull request."""

from typing import TYPE_CHECKING, Any

from aes.version import __version__

if TYPE_CHECKING:
    from aes.api import Runner, load_cases
    from aes.capture.marking import tool
    from aes.cases.python import case, examples
    from aes.checks.registry import register_judge
    from aes.checks.sentences import sentence
    from aes.core.case import Case
    from aes.core.errors import AesError
    from aes.core.transcript import Response

__all__ = [
    "AesError",
    "Case",
    "Response",
    "Runner",
    "__version__",
    "case",
    "examples",
    "load_cases",
    "register_judge",
    "sentence",
    "tool",
]

# Imported on first use: `aes --help`, and an agent that only uses `@aes.tool`, need none of the rest.
_HOMES = {
    "AesError": "aes.core.errors",
    "Case": "aes.core.case",
    "Response": "aes.core.transcript",
    "Runner": "aes.api",
    "case": "aes.cases.python",
    "examples": "aes.cases.python",
    "load_cases": "aes.api",
    "register_judge": "aes.checks.registry",
    "sentence": "aes.checks.sentences",
    "tool": "aes.capture.marking",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
