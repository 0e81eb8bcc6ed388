"""A regression harness for LLM agents: record once, replay offline, gate every pull request."""

from typing import TYPE_CHECKING, Any

from aes.version import __version__

if TYPE_CHECKING:
    from aes.api import Runner, load_cases
    from aes.capture.marking import tool
    from aes.data.case import Case
    from aes.data.transcript import Response
    from aes.errors import AesError
    from aes.judge.checks.sentences import sentence
    from aes.judge.registry import register_judge
    from aes.suite.python import case, examples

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
    "AesError": "aes.errors",
    "Case": "aes.data.case",
    "Response": "aes.data.transcript",
    "Runner": "aes.api",
    "case": "aes.suite.python",
    "examples": "aes.suite.python",
    "load_cases": "aes.api",
    "register_judge": "aes.judge.registry",
    "sentence": "aes.judge.checks.sentences",
    "tool": "aes.capture.marking",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
