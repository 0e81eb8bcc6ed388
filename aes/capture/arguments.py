"""A marked tool's arguments as data that changes whenever they do."""

import hashlib
import io
import sys
import types
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aes.core.values import Unrecordable, encode, is_recordable

_DEPTH = 3
"""How far objects inside a tool's argument are followed. They may hold each other."""


def comparable(arguments: dict[str, Any]) -> Any:
    """JSON data that stands for the arguments. Raises `Unrecordable` for one that looking at would use up."""
    return encode(arguments, _likeness)


def _likeness(value: Any) -> Any:
    if isinstance(value, type | types.FunctionType | types.MethodType):
        return getattr(value, "__qualname__", "")
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, io.BytesIO | io.StringIO):
        return value.getvalue()
    if isinstance(value, io.IOBase) and not is_users(type(value)):
        name = getattr(value, "name", None)
        return name if isinstance(name, str) else None
    if isinstance(value, Iterator | AsyncIterator) and type(value).__module__ in ("builtins", "itertools"):
        raise Unrecordable(f"a {type(value).__name__} can be read only once. Pass a list")
    if hasattr(type(value), "get_payload"):  # An email, whose parts are divided by a random boundary.
        boundary = value.get_boundary()
        headers = [[name, str(text).replace(boundary or "", "")] for name, text in value.items()]
        return {"headers": headers, "body": value.get_payload()}
    if hasattr(type(value), "makeelement"):
        return {"tag": value.tag, "attributes": dict(value.attrib), "text": [value.text, value.tail], "in": list(value)}
    if hasattr(type(value), "to_csv"):  # A long table's text leaves out its middle.
        return value.to_csv()
    if hasattr(type(value), "tolist"):
        return value.tolist()
    if hasattr(type(value), "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return _state(value, _DEPTH)


def _state(value: Any, depth: int) -> Any:
    """What tells one object from another: its public attributes and its text, else its private attributes.

    A property may show a private attribute, so where the user's class has one, they all count.
    """
    own = is_users(type(value))
    state = _attributes(value, depth)
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    shows_private = own and any(isinstance(member, property) for member in members)
    public = {name: item for name, item in state.items() if not name.startswith("_") or shows_private}
    text = repr(value)
    if " at 0x" not in text:
        return public | {"(text)": text} if public else text
    return public or (state if own else None)


def _attributes(value: Any, depth: int) -> dict[str, Any]:
    """Those that are data, and the state of the user's objects that the user's object holds."""
    own = is_users(type(value))
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())] if own else []
    held = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
    state = {}
    for name, item in held.items():
        if is_recordable(item):
            state[name] = item
        elif own and depth:
            inner = [_state(part, depth - 1) for part in _members(item) if is_users(type(part))]
            if inner:
                state[name] = inner
    return state


def _members(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return list(item.values())
    return list(item) if isinstance(item, list | tuple) else [item]


def is_users(kind: Any) -> bool:
    """Of a class or a function. A library's state differs on every run, and its code with every release."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names and "-packages" not in file
