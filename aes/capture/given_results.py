"""What a Python tool returns or raises where the case's `tool_results` answer for it."""

import contextlib
import copy
import inspect
import re
import typing
from collections.abc import Iterable
from enum import Enum
from typing import Any

from pydantic import TypeAdapter

from aes.capture.offered_tools import WATCH, ToolWatch
from aes.capture.tool_code import is_users
from aes.core.fields import listed
from aes.core.text import digest, dumps
from aes.core.transcript import ToolCall


def given_result(call: ToolCall, function: Any) -> Any:
    """Return or raise what the case gives for a call of this function. Raises `Abort` where nothing fits."""
    watch = WATCH.get()
    assert watch
    given = watch.result_for(call.name, call.arguments)
    if given.raises:
        raise _given_error(given.raises, watch)
    result = copy.deepcopy(given.result)
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    return iter(listed(result)) if is_generator else _as_annotated(result, function)


def digest_of_given(calls: Iterable[ToolCall]) -> str:
    """Return a digest of what the case gives for the tools of these calls. Empty where it gives nothing."""
    watch = WATCH.get()
    given = {call.name: watch.given[call.name] for call in calls if watch and call.name in watch.given}
    return digest(dumps(sorted(given.items()))) if given else ""


def _as_annotated(result: Any, function: Any) -> Any:
    """Return given data as the type that the tool returns, such as a dataclass. Data that does not fit stays."""
    with contextlib.suppress(Exception):
        kind = typing.get_type_hints(function)["return"]
        built = TypeAdapter(kind).validate_python(result)
        return result if isinstance(built, dict | bool | int | float | str) and not isinstance(built, Enum) else built
    return result


def _given_error(written: str, watch: ToolWatch) -> BaseException:
    """Return the exception for `Class: message`, `module.Class: message`, a class alone or a message alone."""
    name, _, message = (part.strip() for part in written.partition(":"))
    if not re.fullmatch(r"(\w+\.)*[A-Z]\w*", name):
        return RuntimeError(written)
    package, _, short = name.rpartition(".")
    kinds: list[type[Exception]] = [Exception]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    named = [kind for kind in kinds if kind.__name__ == short and kind.__module__.startswith(package.partition(".")[0])]
    if not named:
        return watch.stop(
            f'tool_results: no exception class "{name}" is imported. Write it like "TimeoutError: {message}".'
        )
    kind = min(named, key=lambda kind: (kind.__module__ != "builtins", not is_users(kind)))
    try:
        return kind(message)
    except TypeError:  # It takes other arguments.
        return kind.__new__(kind, message)
