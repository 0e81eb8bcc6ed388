"""Python values as JSON that remembers their types. Nothing is pickled.

`_CODECS` says how each type is stored and built again.
"""

import base64
import dataclasses
import datetime
import decimal
import enum
import importlib
import math
import operator
import sqlite3
import sys
import types
import uuid
import zoneinfo
from abc import ABC
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

from aes.core.errors import AesError
from aes.core.text import JsonObject

_Convert = Callable[[Any], Any]
_TYPE = "$type"
MOST_RECORDED_BYTES = 64 * 2**20
"""Of one reply, or one text or binary value. Recording it takes several times as much memory."""
MOST_PIECES = 1_000_000
"""That an agent or a marked tool may yield."""
_FACTORIES = {kind.__name__: kind for kind in (list, set, dict, int, float, str, bool)}
_OWN_MODULES = ("aes.core.errors", "aes.core.transcript", "aes.core.case", "aes.core.verdict")
"""Where the classes are that a tool can get from aes. A recording names the module that held one when it was made."""


class Unrecordable(AesError):
    """A value cannot be stored, or built again. The message says what to return in its place."""


def encode(value: Any, likeness: _Convert | None = None) -> Any:
    """Return the value as JSON data, from which `decode` builds it again. Raises `Unrecordable` if it could not.

    Anything but plain JSON becomes `{"$type": "module:Name", "value": …}`. For a value that is only compared, and
    never decoded, `likeness` returns what stands for an object of any other type.
    """
    kind = type(value)
    if kind in (str, bytes, bytearray) and len(value) > MOST_RECORDED_BYTES and not likeness:
        raise Unrecordable(f"it is over the limit of {MOST_RECORDED_BYTES // 2**20} MB. Return only what is needed")
    if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encode(item, likeness) for item in value]
    if kind is dict and _TYPE not in value and all(type(key) is str for key in value):
        return {key: encode(item, likeness) for key, item in value.items()}
    name = f"{kind.__module__}:{kind.__qualname__}"
    content = encode(_content(value, likeness), likeness)
    if likeness:  # Renaming a module changes no argument.
        name = kind.__name__
    elif "<locals>" in name:
        raise Unrecordable(f"{kind.__name__} is defined inside a function. Move it to the top of its module")
    if isinstance(value, set | frozenset):
        content = sorted(content, key=repr)
    return {_TYPE: name, "value": content}


def is_recordable(value: Any) -> bool:
    try:
        encode(value)
    except (Unrecordable, RecursionError):
        return False
    return True


def decode(data: Any) -> Any:
    """Return the value that `encode` was given. Raises `Unrecordable` where its type has gone or changed."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if _TYPE not in data:
        return {key: decode(item) for key, item in data.items()}
    kind = _find_type(data[_TYPE])
    for kinds, _, rebuild in _CODECS:
        if issubclass(kind, kinds):
            return rebuild(kind, decode(data["value"]))
    raise Unrecordable(f"the type {kind.__name__} has changed")


def plain(data: Any) -> Any:
    """Return encoded data without its type names, for a transcript."""
    if isinstance(data, list):
        return [plain(item) for item in data]
    if isinstance(data, dict):
        if _TYPE in data:
            content = data["value"]
            if data[_TYPE] == "sqlite3:Row":
                return dict(zip(content[0], plain(content[1]), strict=True))
            is_model = isinstance(content, dict) and content.keys() == {"fields", "set"}
            return plain(content["fields"] if is_model else content)
        return {key: plain(item) for key, item in data.items()}
    return data


def _content(value: Any, likeness: _Convert | None) -> Any:
    """Return what is stored of a value, with its parts not yet encoded."""
    if likeness and isinstance(value, Mapping):
        return list(map(list, value.items()))
    for kinds, content, _ in _CODECS:
        if isinstance(value, kinds):
            return content(value)
    if likeness:
        return likeness(value)
    raise Unrecordable(f"a {type(value).__name__} cannot be stored. Return JSON data, a dataclass or a pydantic model")


def _find_type(name: str) -> type:
    module, _, path = name.partition(":")
    for home in (module, *_OWN_MODULES) if module.startswith("aes.") else (module,):
        with suppress(ImportError, AttributeError):
            found = operator.attrgetter(path)(sys.modules.get(home) or importlib.import_module(home))
            if isinstance(found, type):
                return found
    raise Unrecordable(f"the type {name} no longer exists")


def _store_time(value: datetime.date | datetime.time) -> str:
    zone = getattr(value.tzinfo, "key", None) if isinstance(value, datetime.datetime) else None
    return f"{value.isoformat()}[{zone}]" if zone else value.isoformat()


def _rebuild_time(kind: Any, content: str) -> Any:
    moment, _, zone = content.removesuffix("]").partition("[")
    value = kind.fromisoformat(moment)
    return value.astimezone(zoneinfo.ZoneInfo(zone)) if zone else value


def _store_bytes(value: bytes) -> Any:
    try:
        return value.decode()  # As text, so that a secret in it can be found.
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def _rebuild_bytes(kind: Any, content: Any) -> Any:
    return kind(content.encode() if isinstance(content, str) else base64.b64decode(content["base64"]))


def _store_dict(value: dict[Any, Any]) -> Any:
    pairs = list(map(list, value.items()))
    if not (isinstance(value, defaultdict) and value.default_factory):
        return pairs
    if value.default_factory not in _FACTORIES.values():
        raise Unrecordable("a defaultdict with a factory of your own cannot be stored. Return dict(…) of it")
    return {"items": pairs, "factory": value.default_factory.__name__}


def _rebuild_dict(kind: Any, content: Any) -> Any:
    if issubclass(kind, defaultdict) and isinstance(content, dict):
        return kind(_FACTORIES[content["factory"]], content["items"])
    mapping = kind()
    mapping.update(dict(content))
    return mapping


class _Dataclass(ABC):  # noqa: B024
    """Counts as a base class of every dataclass."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return dataclasses.is_dataclass(kind)


def _rebuild_dataclass(kind: Any, content: JsonObject) -> Any:
    if {field.name for field in dataclasses.fields(kind)} != content.keys():
        raise Unrecordable(f"the type {kind.__name__} has changed")
    instance = object.__new__(kind)
    for name, held in content.items():
        object.__setattr__(instance, name, held)
    return instance


def _store_error(error: BaseException) -> Any:
    arguments = (*error.args, error.filename) if isinstance(error, OSError) and error.filename else error.args
    declared = {name: getattr(error, name, None) for name in getattr(type(error), "__slots__", ())}
    return {
        "args": [argument if is_recordable(argument) else str(argument) for argument in arguments],
        "fields": {name: held for name, held in (vars(error) | declared).items() if is_recordable(held)},
    }


def _rebuild_error(kind: Any, content: JsonObject) -> Any:
    error = kind.__new__(kind, *content["args"])
    if issubclass(kind, OSError):  # For a subclass with an `__init__` of its own, only this sets the arguments.
        OSError.__init__(error, *content["args"])
    for name, held in content["fields"].items():
        object.__setattr__(error, name, held)
    return error


def _rebuild_row(kind: Any, content: list[list[Any]]) -> Any:
    """Return a row of SQLite's, which takes the names of its columns from a cursor."""
    names, row = content
    columns = ", ".join('0 AS "{}"'.format(name.replace('"', '""')) for name in names)
    with closing(sqlite3.connect(":memory:")) as database:
        return kind(database.execute(f"SELECT {columns}"), tuple(row))


_CODECS: list[tuple[Any, _Convert, Callable[[Any, Any], Any]]] = [
    (enum.Enum, operator.attrgetter("value"), operator.call),
    ((decimal.Decimal, uuid.UUID, PurePath, float), str, operator.call),
    ((datetime.date, datetime.time), _store_time, _rebuild_time),
    (datetime.timedelta, operator.methodcaller("total_seconds"), lambda kind, seconds: kind(seconds=seconds)),
    ((bytes, bytearray), _store_bytes, _rebuild_bytes),
    (BaseException, _store_error, _rebuild_error),
    (dict, _store_dict, _rebuild_dict),
    (
        (list, tuple, set, frozenset),
        list,
        lambda kind, items: kind(*items) if hasattr(kind, "_fields") else kind(items),
    ),
    (
        BaseModel,
        lambda model: {"fields": dict(model), "set": sorted(model.model_fields_set)},
        lambda kind, content: kind.model_construct(set(content["set"]), **content["fields"]),
    ),
    (
        _Dataclass,
        lambda value: {field.name: getattr(value, field.name) for field in dataclasses.fields(value)},
        _rebuild_dataclass,
    ),
    (types.SimpleNamespace, vars, lambda kind, fields: kind(**fields)),
    (sqlite3.Row, lambda row: [row.keys(), list(row)], _rebuild_row),
]
"""The types, what is stored of a value, and how a value is built from its type and that. The first fit counts."""
