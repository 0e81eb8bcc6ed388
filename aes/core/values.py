"""Python values as JSON that remembers their types. Nothing is pickled."""

import base64
import dataclasses
import datetime
import decimal
import enum
import importlib
import math
import sys
import types
import uuid
import zoneinfo
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

from aes.core.errors import AesError

_TYPE = "$type"
_FROM_TEXT = (decimal.Decimal, uuid.UUID, PurePath, float)
_FROM_ISO = (datetime.date, datetime.time)
_COLLECTIONS = (list, tuple, set, frozenset)
_FACTORIES = {kind.__name__: kind for kind in (list, set, dict, int, float, str, bool)}


class Unrecordable(AesError):
    """A value cannot be stored, or built again. The message says what to return in its place."""


def encode(value: Any, likeness: Callable[[Any], Any] | None = None) -> Any:
    """The value as JSON data, from which `decode` builds it again. Raises `Unrecordable` where it could not.

    Anything but plain JSON becomes `{"$type": "module:Name", "value": …}`. For a value that is only compared, and
    never decoded, `likeness` gives what stands for an object of any other type.
    """
    kind = type(value)
    if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encode(item, likeness) for item in value]
    if kind is dict and _TYPE not in value and all(type(key) is str for key in value):
        return {key: encode(item, likeness) for key, item in value.items()}
    name = f"{kind.__module__}:{kind.__qualname__}"
    content = _content(value, likeness)
    if likeness:  # Renaming a module changes no argument.
        name = kind.__name__
    elif "<locals>" in name:
        raise Unrecordable(f"{kind.__name__} is defined inside a function. Move it to the top of its module")
    content = encode(content, likeness)
    if isinstance(value, set | frozenset):
        content = sorted(content, key=repr)
    return {_TYPE: name, "value": content}


def _content(value: Any, likeness: Callable[[Any], Any] | None) -> Any:
    """What `_rebuild` needs of a value, with its parts not yet encoded."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, _FROM_TEXT):
        return str(value)
    if isinstance(value, _FROM_ISO):
        zone = getattr(value.tzinfo, "key", None) if isinstance(value, datetime.datetime) else None
        return f"{value.isoformat()}[{zone}]" if zone else value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()  # As text, so that a secret in it can be found.
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, defaultdict) and value.default_factory and not likeness:
        if value.default_factory not in _FACTORIES.values():
            raise Unrecordable("a defaultdict with a factory of your own cannot be stored. Return dict(…) of it")
        return {"items": [list(pair) for pair in value.items()], "factory": value.default_factory.__name__}
    if isinstance(value, Mapping) and (likeness or isinstance(value, dict)):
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
        fields = {name: held for name, held in vars(value).items() if is_recordable(held)}
        return {
            "args": [arg if is_recordable(arg) else str(arg) for arg in _arguments(value)],
            "fields": fields,
        }
    if likeness:
        return likeness(value)
    raise Unrecordable(f"a {type(value).__name__} cannot be stored. Return JSON data, a dataclass or a pydantic model")


def _arguments(error: BaseException) -> tuple[Any, ...]:
    return (*error.args, error.filename) if isinstance(error, OSError) and error.filename else error.args


def is_recordable(value: Any) -> bool:
    try:
        encode(value)
    except (Unrecordable, RecursionError):
        return False
    return True


def decode(data: Any) -> Any:
    """The value that `encode` was given. Raises `Unrecordable` where its type has gone or changed."""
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
        moment, _, zone = content.removesuffix("]").partition("[")
        value = kind.fromisoformat(moment)
        return value.astimezone(zoneinfo.ZoneInfo(zone)) if zone else value
    if issubclass(kind, datetime.timedelta):
        return kind(seconds=content)
    if issubclass(kind, bytes | bytearray):
        return kind(content.encode() if isinstance(content, str) else base64.b64decode(content["base64"]))
    if issubclass(kind, defaultdict) and isinstance(content, dict):
        return kind(_FACTORIES[content["factory"]], content["items"])
    if issubclass(kind, dict):
        mapping = kind()
        mapping.update(dict(content))
        return mapping
    if issubclass(kind, _COLLECTIONS):
        is_named_tuple = hasattr(kind, "_fields")
        return kind(*content) if is_named_tuple else kind(content)
    if issubclass(kind, BaseModel):
        return kind.model_construct(set(content["set"]), **content["fields"])
    if issubclass(kind, BaseException):
        error = kind.__new__(kind, *content["args"])
        if issubclass(kind, OSError):  # For a subclass with an `__init__` of its own, only this sets the arguments.
            OSError.__init__(error, *content["args"])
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
