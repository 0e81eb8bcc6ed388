"""The tools that `recorded_tools` and `watched_tools` name: functions, methods, objects and classes.

The function that does a tool's work has its code swapped. Replacing a module's attribute would miss the references
that a table of tools or a framework's decorator took at import, and the real function would then run unseen.
"""

import inspect
import re
import types
from pathlib import Path
from typing import Any

from msgspec import Struct

from aes.capture.marking import bring_in_sight, intercepted
from aes.capture.marks import Mark
from aes.core.errors import AesError
from aes.core.imports import load_object

_HOLDERS = ("func", "function", "fn", "coroutine", "__wrapped__")
"""The attributes in which wrappers and frameworks' tool objects keep a function."""
_ENTRIES = (("forward",), ("_run", "_arun"), ("__call__",))
"""The methods in which a tool's class does its work. The first group that a class has counts."""
_RENAMED = re.compile(r"(.+?)\s+as\s+(\S+)")


class _Rule(Struct, frozen=True):
    """One entry of a setting, as it bears on one function."""

    recorded: bool
    name: str = ""
    owner: Any = None
    """The object or class whose method is meant. None means every call of the function."""
    named_by_object: bool = False

    def covers(self, args: tuple[Any, ...]) -> bool:
        if self.owner is None or (args and args[0] is self.owner):
            return True
        if not args:
            return False
        if inspect.isclass(self.owner):
            return isinstance(args[0], self.owner)
        # A framework may copy the tools that it is given.
        name = _known_as(self.owner)
        return self.named_by_object and bool(name) and type(args[0]) is type(self.owner) and _known_as(args[0]) == name

    def name_for(self, args: tuple[Any, ...]) -> str:
        return (_known_as(args[0]) if self.named_by_object else "") or self.name


_rules: dict[types.FunctionType, dict[tuple[str, bool], _Rule]] = {}


def intercept(entry: str, root: Path, *, recorded: bool) -> None:
    """Record or watch the tool that a setting names, as `app:refund` or `app:Shell.execute as bash`.

    This is never undone. Raises `AesError` where that is no tool, and whatever importing it raises.
    """
    renamed = _RENAMED.fullmatch(entry)
    reference = renamed[1] if renamed else entry
    target = load_object(reference, root)
    found = _functions_of(target, _class_around(reference, root))
    if not found:
        raise AesError(f'"{reference}" is a {type(target).__name__}, not a function. Name the function that it calls.')
    for function, owner, name, named_by_object in found:
        if renamed:
            rule = _Rule(recorded, renamed[2], owner)
        else:
            rule = _Rule(recorded, "" if name == function.__name__ else name, owner, named_by_object)
        bring_in_sight(function.__name__, rule.name)
        if not (recorded and getattr(function, "_aes_tool", False)):
            _rules_of(function)[entry, recorded] = rule


def _class_around(reference: str, root: Path) -> type | None:
    """For `app:Shell.execute`, that class, unless the method is static."""
    outer, _, name = reference.rpartition(".")
    if ":" in name or ":" not in outer:
        return None
    found = load_object(outer, root)
    is_method = inspect.isclass(found) and not isinstance(inspect.getattr_static(found, name, None), staticmethod)
    return found if is_method else None


def _functions_of(target: Any, around: type | None) -> list[tuple[types.FunctionType, Any, str, bool]]:
    """Each function that does the target's work, with a rule's `owner`, `name` and `named_by_object` for it."""
    if isinstance(target, types.MethodType) and isinstance(target.__func__, types.FunctionType):
        return [_method(target.__func__, target.__self__)]
    if isinstance(target, types.FunctionType):
        return [_method(target, around) if around else (target, None, target.__name__, False)]
    name = _known_as(target)
    inner = () if inspect.isclass(target) else (getattr(target, attribute, None) for attribute in _HOLDERS)
    held = [found for each in inner if callable(each) for found in _functions_of(each, None)]
    if held:
        return [(function, owner, name or own, by_object and not name) for function, owner, own, by_object in held]
    kind = target if inspect.isclass(target) else type(target)
    for entries in _ENTRIES:
        found = []
        for entry in entries:
            method = inspect.getattr_static(kind, entry, None)
            if isinstance(method, staticmethod):  # As a decorator builds it, around the user's function.
                found.append((inspect.unwrap(method.__func__), None, name or kind.__name__, False))
            elif isinstance(method, types.FunctionType) and not (found and _only_passes_on(method)):
                found.append((method, target, name or kind.__name__, True))
        if found:
            return found
    return []


def _method(function: types.FunctionType, owner: Any) -> tuple[types.FunctionType, Any, str, bool]:
    is_entry = any(function.__name__ in entries for entries in _ENTRIES)
    if is_entry and _known_as(owner):
        return function, owner, _known_as(owner), True
    is_whole_class = inspect.isclass(owner) and function.__name__ in vars(owner)
    return function, None if is_whole_class else owner, function.__name__, False


def _only_passes_on(method: types.FunctionType) -> bool:
    """As a base class's `_arun` does, to `_run`."""
    code = inspect.unwrap(method).__code__
    return code.co_argcount <= 1 and bool(code.co_flags & inspect.CO_VARARGS)


def _known_as(tool: Any) -> str:
    """The name under which a framework offers this object, or those of this class, to a model."""
    field = getattr(tool, "model_fields", {}).get("name") if inspect.isclass(tool) else None
    names = (
        getattr(tool, "tool_name", None),
        getattr(tool, "name", None),
        getattr(field, "default", None),
        getattr(getattr(tool, "metadata", None), "name", None),
    )
    return next((name for name in names if isinstance(name, str)), "")


def _rules_of(function: types.FunctionType) -> dict[tuple[str, bool], _Rule]:
    """Swaps the function's code, the first time."""
    if function in _rules:
        return _rules[function]
    rules = _rules[function] = {}

    def mark_for(args: tuple[Any, ...]) -> Mark:
        by_object = any(rule.recorded and (rule.name or rule.owner is not None) for rule in rules.values())
        covering = [rule for rule in rules.values() if rule.covers(args)]
        if not covering:
            return Mark(by_object=by_object)
        rule = max(covering, key=lambda rule: rule.recorded)
        return Mark(rule.name_for(args), recorded=rule.recorded, watched=not rule.recorded, by_object=by_object)

    original = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    original.__dict__.update(function.__dict__)
    function.__code__ = _forwarding_code(function)
    function.__defaults__ = None
    function.__kwdefaults__ = {"_aes_tool": intercepted(original, mark_for)}
    function.__dict__.update(__wrapped__=original)
    return rules


def _forwarding_code(target: types.FunctionType) -> types.CodeType:
    """Code of the target's kind that passes all its arguments to the one named `_aes_tool`."""
    call = "_aes_tool(*args, **kwargs)"
    keyword = "async def"
    if inspect.isasyncgenfunction(target):
        body = f"async for item in {call}: yield item"
    elif inspect.iscoroutinefunction(target):
        body = f"return await {call}"
    else:
        keyword = "def"
        body = f"return {call}"
    # New code must close over as many variables as the old.
    cells = "".join(f"cell{number}, " for number in range(len(target.__code__.co_freevars)))
    source = f"def outer({cells}):\n {keyword} inner(*args, _aes_tool, **kwargs):\n  if False: ({cells})\n  {body}"
    outer = compile(source, "<aes>", "exec").co_consts[0]
    return next(code for code in outer.co_consts if isinstance(code, types.CodeType))
