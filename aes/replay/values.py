"""Python values as JSON that remembers their types. Nothing is pickled."""

import base64
import dataclasses
import datetime
import decimal
import enum
import importlib
import io
import math
import sys
import types
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

from aes.errors import AesError

_TYPE = "$type"
_DEPTH = 3
"""How far objects inside a tool's argument are followed. They may hold each other."""
_FROM_TEXT = (decimal.Decimal, uuid.UUID, PurePath, float)
_FROM_ISO = (datetime.date, datetime.time)
_COLLECTIONS = (list, tuple, set, frozenset)


class Unrecordable(AesError):
    pass


def encode(value: Any, *, lossy: bool = False) -> Any:
    """With `lossy`, for values that are only compared, any object that can be looked at is accepted."""
    kind = type(value)
    if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encode(item, lossy=lossy) for item in value]
    if kind is dict and _TYPE not in value and all(type(key) is str for key in value):
        return {key: encode(item, lossy=lossy) for key, item in value.items()}
    name = f"{kind.__module__}:{kind.__qualname__}"
    content = _content(value, lossy)
    if lossy:  # Renaming a module changes no argument.
        name = kind.__name__
    elif "<locals>" in name:
        raise Unrecordable(f"{kind.__name__} is defined inside a function. Move it to the top of its module")
    content = encode(content, lossy=lossy)
    return {
        _TYPE: name,
        "value": sorted(content, key=repr) if isinstance(value, set | frozenset) else content,
    }


def _content(value: Any, lossy: bool) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, _FROM_TEXT):
        return str(value)
    if isinstance(value, _FROM_ISO):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()  # As text, so that a secret in it can be found.
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Mapping) and (lossy or isinstance(value, dict)):
        return [list(pair) for pair in value.items()]
    if isinstance(value, _COLLECTIONS):
        return list(value)
    if isinstance(value, BaseModel):
        return {"fields": dict(value), "set": sorted(value.model_fields_set)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, BaseException):
        fields = {name: held for name, held in vars(value).items() if _is_recordable(held)}
        return {
            "args": [arg if _is_recordable(arg) else str(arg) for arg in _arguments(value)],
            "fields": fields,
        }
    if lossy:
        return _likeness(value)
    raise Unrecordable(f"a {type(value).__name__} cannot be stored. Return JSON data, a dataclass or a pydantic model")


def _likeness(value: Any) -> Any:
    """What stands for an argument that could not be rebuilt."""
    if isinstance(value, type | types.FunctionType | types.MethodType):
        return getattr(value, "__qualname__", "")
    if isinstance(value, str | int):
        return str.__str__(value) if isinstance(value, str) else int(value)
    if isinstance(value, io.BytesIO | io.StringIO):
        return value.getvalue()
    if isinstance(value, io.IOBase):
        return name if isinstance(name := getattr(value, "name", None), str) else None
    if isinstance(value, Iterator | AsyncIterator) and type(value).__module__ in ("builtins", "itertools"):
        raise Unrecordable(f"a {type(value).__name__} can be read only once. Pass a list")
    return value.tolist() if hasattr(value, "tolist") else _state(value, _DEPTH)


def _state(value: Any, depth: int) -> Any:
    """What tells one object from another: its public attributes, else its text, else its private ones."""
    own = _is_users(type(value))
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())] if own else []
    held = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
    state = {}
    for name, item in held.items():
        if _is_recordable(item):
            state[name] = item
        elif own and depth:
            parts = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else [item]
            if inner := [_state(part, depth - 1) for part in parts if _is_users(type(part))]:
                state[name] = inner
    if public := {name: item for name, item in state.items() if name[0] != "_"}:
        return public
    return text if " at 0x" not in (text := repr(value)) else state if own else None


def _is_users(kind: type) -> bool:
    """A library's client or connection holds state that differs on every run."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return kind.__module__.partition(".")[0] not in sys.stdlib_module_names and "-packages" not in file


def _arguments(error: BaseException) -> tuple[Any, ...]:
    return (*error.args, error.filename) if isinstance(error, OSError) and error.filename else error.args


def _is_recordable(value: Any) -> bool:
    try:
        encode(value)
    except (Unrecordable, RecursionError):
        return False
    return True


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if _TYPE not in data:
        return {key: decode(item) for key, item in data.items()}
    return _rebuild(_find(data[_TYPE]), decode(data["value"]))


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        found: Any = sys.modules.get(module) or importlib.import_module(module)
        for part in path.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError):
        found = None
    if not isinstance(found, type):
        raise Unrecordable(f"the type {name} no longer exists")
    return found


def _rebuild(kind: Any, content: Any) -> Any:
    if issubclass(kind, (enum.Enum, *_FROM_TEXT)):
        return kind(content)
    if issubclass(kind, _FROM_ISO):
        return kind.fromisoformat(content)
    if issubclass(kind, datetime.timedelta):
        return kind(seconds=content)
    if issubclass(kind, bytes | bytearray):
        return kind(content.encode() if isinstance(content, str) else base64.b64decode(content["base64"]))
    if issubclass(kind, dict):
        mapping = kind()
        mapping.update(dict(content))
        return mapping
    if issubclass(kind, _COLLECTIONS):
        return kind(*content) if hasattr(kind, "_fields") else kind(content)
    if issubclass(kind, BaseModel):
        return kind.model_construct(set(content["set"]), **content["fields"])
    if issubclass(kind, BaseException):
        error = kind.__new__(kind, *content["args"])
        error.__dict__.update(content["fields"])
        return error
    if issubclass(kind, types.SimpleNamespace):
        return kind(**content)
    if dataclasses.is_dataclass(kind) and {field.name for field in dataclasses.fields(kind)} == content.keys():
        instance = object.__new__(kind)  # type: ignore[arg-type]
        for name, held in content.items():
            object.__setattr__(instance, name, held)
        return instance
    raise Unrecordable(f"the type {kind.__name__} has changed")


def plain(data: Any) -> Any:
    """Encoded data without its type names, for a transcript."""
    if isinstance(data, list):
        return [plain(item) for item in data]
    if isinstance(data, dict):
        if _TYPE in data:
            content = data["value"]
            is_model = isinstance(content, dict) and content.keys() == {"fields", "set"}
            return plain(content["fields"] if is_model else content)
        return {key: plain(item) for key, item in data.items()}
    return data
