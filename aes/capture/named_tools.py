"""The tools that `recorded_tools` and `watched_tools` name: functions, methods, objects and classes.

The function that does a tool's work has its code swapped. Replacing a module's attribute would miss the references
that a table of tools or a framework's decorator took at import, and the real function would then run unseen.
"""

import functools
import inspect
import re
import types
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.capture.current import Args, ByName
from aes.capture.marking import OBSERVED_TOOLS, intercepted
from aes.core.errors import AesError
from aes.core.imports import load_object

_HOLDERS = ("func", "function", "fn", "coroutine", "__wrapped__")
"""The attributes in which wrappers and frameworks' tool objects keep a function."""
_ENTRIES = (("forward",), ("_run", "_arun"), ("__call__",))
"""The methods in which a tool's class does its work. The first group that a class has counts."""
_RENAMED = re.compile(r"(.+?)\s+as\s+(\S+)")


class _Rule(Struct, frozen=True):
    """One entry of a setting, as it applies to one function."""

    function: Any
    name: str
    """The tool's name. Empty for the function's own."""
    owner: Any = None
    """The object or class whose method is meant. None means every call of the function."""
    named_by_object: bool = False
    recorded: bool = False

    def covers(self, args: Args) -> bool:
        """Whether the rule applies to a call with these positional arguments."""
        if self.owner is None or not args:
            return self.owner is None
        if args[0] is self.owner:
            return True
        if inspect.isclass(self.owner):
            return isinstance(args[0], self.owner)
        # A framework may copy the tools that it is given.
        name = _offered_name(self.owner) if self.named_by_object else ""
        return bool(name) and type(args[0]) is type(self.owner) and _offered_name(args[0]) == name


_rules: dict[types.FunctionType, dict[tuple[str, bool], _Rule]] = {}


def intercept(entry: str, root: Path, *, recorded: bool) -> None:
    """Record or watch the tool that a setting names, as `app:refund` or `app:Shell.execute as bash`.

    This is never undone. Raises `AesError` where that is no tool, and whatever importing it raises.
    """
    renamed = _RENAMED.fullmatch(entry)
    reference = renamed[1] if renamed else entry
    target = load_object(reference, root)
    found = _rules_for(target, _class_around(reference, root), re.split(r"[:.]", reference)[-1])
    if not found:
        raise AesError(f'"{reference}" is a {type(target).__name__}, not a function. Name the function that it calls.')
    for rule in found:
        function = rule.function
        if renamed:
            rule = replace(rule, name=renamed[2], named_by_object=False)
        elif rule.name == function.__name__:
            rule = replace(rule, name="")
        OBSERVED_TOOLS[rule.name or function.__name__] = (function.__name__, type(target).__name__)
        if not (recorded and getattr(function, "_aes_tool", False)):
            if function not in _rules:
                _swap_code(function, _rules.setdefault(function, {}).values())
            _rules[function][entry, recorded] = replace(rule, recorded=recorded)


def _class_around(reference: str, root: Path) -> type | None:
    """Return the class `Shell` for `app:Shell.execute`, unless the method is static."""
    outer, _, name = reference.rpartition(".")
    if ":" in name or ":" not in outer:
        return None
    found = load_object(outer, root)
    is_method = inspect.isclass(found) and not isinstance(inspect.getattr_static(found, name, None), staticmethod)
    return found if is_method else None


def _rules_for(target: Any, around: type | None = None, variable: str = "") -> list[_Rule]:
    """Return a rule for each function that does the target's work. An object with no name goes by its `variable`."""
    if isinstance(target, types.MethodType) and isinstance(target.__func__, types.FunctionType):
        return [_method_rule(target.__func__, target.__self__)]
    if isinstance(target, types.FunctionType):
        return [_method_rule(target, around) if around else _Rule(target, target.__name__)]
    name = _offered_name(target)
    inner = () if inspect.isclass(target) else (getattr(target, attribute, None) for attribute in _HOLDERS)
    if held := [rule for each in inner if callable(each) for rule in _rules_for(each)]:
        return [replace(rule, name=name, named_by_object=False) for rule in held] if name else held
    kind = target if inspect.isclass(target) else type(target)
    name = name or getattr(target, "__name__", variable) or kind.__name__
    found: list[_Rule] = []
    for entries in _ENTRIES:
        for method in (inspect.getattr_static(kind, entry, None) for entry in entries):
            if isinstance(method, staticmethod):  # As a decorator builds it, around the user's function.
                found.append(_Rule(inspect.unwrap(method.__func__), name))
            elif isinstance(method, types.FunctionType) and not (found and _only_passes_on(method)):
                found.append(_Rule(method, name, target, named_by_object=True))
        if found:
            break
    return found


def _method_rule(function: types.FunctionType, owner: Any) -> _Rule:
    name = function.__name__
    if any(name in entries for entries in _ENTRIES) and _offered_name(owner):
        return _Rule(function, _offered_name(owner), owner, named_by_object=True)
    is_whole_class = inspect.isclass(owner) and name in vars(owner)
    return _Rule(function, name, None if is_whole_class else owner)


def _only_passes_on(method: types.FunctionType) -> bool:
    """Whether a method only passes its arguments on, as a base class's `_arun` does to `_run`."""
    code = inspect.unwrap(method).__code__
    return code.co_argcount <= 1 and bool(code.co_flags & inspect.CO_VARARGS)


def _offered_name(tool: Any) -> str:
    """Return the name under which a framework offers this object, or those of this class, to a model."""
    field = getattr(tool, "model_fields", {}).get("name") if inspect.isclass(tool) else None
    names = (
        getattr(tool, "tool_name", None),
        getattr(tool, "name", None),
        getattr(field, "default", None),
        getattr(getattr(tool, "metadata", None), "name", None),
    )
    return next((name for name in names if isinstance(name, str)), "")


def _swap_code(function: types.FunctionType, rules: Collection[_Rule]) -> None:
    """Make the function pass every call to an intercepted copy of itself. `rules` may grow later."""

    def options_for(args: Args) -> ByName:
        by_object = any(rule.recorded and (rule.name or rule.owner is not None) for rule in rules)
        rule = max((rule for rule in rules if rule.covers(args)), key=lambda rule: rule.recorded, default=None)
        if rule is None:
            return {"by_object": by_object}
        name = (_offered_name(args[0]) if rule.named_by_object else "") or rule.name
        return {"name": name, "recorded": rule.recorded, "watched": not rule.recorded, "by_object": by_object}

    original = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)  # On Python 3.14, this leaves the annotations unevaluated.
    del original.__dict__["__wrapped__"]
    original.__dict__.update(function.__dict__)
    function.__code__ = _forwarding_code(function)
    function.__defaults__ = None
    function.__kwdefaults__ = {"_aes_tool": intercepted(original, options_for)}
    function.__dict__.update(__wrapped__=original)


def _forwarding_code(target: types.FunctionType) -> types.CodeType:
    """Return code of the target's kind that passes all its arguments to the one named `_aes_tool`."""
    keyword, body = "def", "return _aes_tool(*args, **kwargs)"
    if inspect.isasyncgenfunction(target):
        keyword, body = "async def", "async for item in _aes_tool(*args, **kwargs): yield item"
    elif inspect.iscoroutinefunction(target):
        keyword, body = "async def", "return await _aes_tool(*args, **kwargs)"
    # New code must close over as many variables as the old.
    cells = "".join(f"cell{number}, " for number in range(len(target.__code__.co_freevars)))
    source = f"def outer({cells}):\n {keyword} inner(*args, _aes_tool, **kwargs):\n  if False: ({cells})\n  {body}"
    outer = compile(source, "<aes>", "exec").co_consts[0]
    return next(code for code in outer.co_consts if isinstance(code, types.CodeType))
