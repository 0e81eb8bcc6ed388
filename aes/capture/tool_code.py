"""What a marked tool's code is matched by: digests of its own source, and of the project's code that it uses.

The tool does not run in replay, so all of this is read from source files, and nothing is imported for it.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import sys
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from aes.core.imports import project_line
from aes.core.text import digest
from aes.redaction.secrets import is_secret_field

_PASSES_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_SPECIAL_METHODS = ("__init__", "__post_init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign


def tool_name(function: Any) -> str:
    """Return a tool's name. A wrapper that only passes its arguments on goes by the name of what it wraps."""
    inner = inspect.unwrap(function)
    code = getattr(inner, "__code__", None)
    only_passes_on = code is not None and not code.co_argcount and code.co_flags & _PASSES_ON
    held = _enclosed(inner) if inner is function and only_passes_on else []
    if len(held) == 1 and held[0] is not inner:
        return tool_name(held[0])
    return getattr(function, "__name__", type(function).__name__)


def own_code(function: Any, *, with_local_names: bool) -> str:
    """Return a digest of a tool's code, and of the user's functions that it encloses, as a decorator does.

    It is the same for any formatting, comments and docstring, and on every version of Python. Takes before format 3
    hold it `with_local_names`.
    """
    first, *others = _layers(function)
    enclosed = (f" {layer.__name__}:{_body_digest(layer, with_local_names)}" for layer in others)
    return _body_digest(first, with_local_names) + "".join(enclosed)


def is_users(kind: Any) -> bool:
    """Whether a class or function is the user's. A library's state differs on every run, and its code by release."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names and "-packages" not in file


def _layers(function: Any) -> list[Any]:
    inner = inspect.unwrap(function)
    layers = [inner if hasattr(inner, "__name__") else type(inner).__call__]
    for layer in layers:
        layers += [held for held in _enclosed(layer) if held not in layers]
    return [layers[0], *filter(is_users, layers[1:])]


def _closure(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _enclosed(function: Any) -> list[Any]:
    return [inspect.unwrap(held) for held in _closure(function) if inspect.isfunction(held)]


def _body_digest(function: Any, with_local_names: bool) -> str:
    return _source_digest(getattr(function, "__code__", function), with_local_names)


@functools.cache
def _source_digest(code: Any, with_local_names: bool) -> str:
    node = _syntax(code)
    if isinstance(node, str):
        return node and digest("".join(textwrap.dedent(node).split()))
    return digest(repr(_outline(_body(node), {} if with_local_names else _numbered_locals(node))))


@functools.cache
def _syntax(code: Any) -> ast.AST | str:
    """Return a function's definition. Where that does not parse alone, return its text, if there is any."""
    lines = ""
    try:
        lines = _source(code)
        # Unlike dedenting, a block around the source leaves its multi-line strings alone.
        tree: Any = ast.parse(f"if 1:\n{lines}").body[0] if lines[0].isspace() else ast.parse(lines)
    except (OSError, TypeError, SyntaxError):  # The last is for a lambda in the middle of a longer statement.
        return lines
    definition: ast.AST = tree.body[0]
    return definition


def _source(code: Any) -> str:
    """As `inspect.getsource`, which for a code object would resolve the path of every imported module."""
    if inspect.iscode(code):
        linecache.checkcache(code.co_filename)
        if lines := linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]:
            return "".join(inspect.getblock(lines))
    return inspect.getsource(code)


def _body(node: ast.AST) -> Any:
    if not isinstance(node, _Function):
        return node
    return node.body if ast.get_docstring(node) is None else node.body[1:]


def _numbered_locals(node: ast.AST, parameters: Iterable[str] = ()) -> dict[str, int]:
    """Number these parameters, and then the other variables that a function assigns, in the order of their use."""
    nodes = list(ast.walk(node))
    kept = {name for each in nodes if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
    kept.update(_parameters(node))
    assigned = [each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
    assigned += [each.name for each in nodes if isinstance(each, ast.ExceptHandler) and each.name]
    assigned += [each.arg for each in nodes if isinstance(each, ast.arg)]
    names = dict.fromkeys([*parameters, *(name for name in assigned if name not in kept)])
    return {name: number for number, name in enumerate(names)}


def _parameters(node: ast.AST) -> list[str]:
    inside = ast.walk(node.args) if isinstance(node, _Function) else ()
    return [each.arg for each in inside if isinstance(each, ast.arg)]


def _outline(node: Any, numbers: Mapping[str, int]) -> Any:
    """Return a syntax tree as plain data, with these numbers in place of the variables' names."""
    match node:
        case list():
            return [_outline(each, numbers) for each in node]
        case ast.JoinedStr():  # Some versions of Python put empty texts between its parts.
            parts = [part for part in node.values if getattr(part, "value", None) != ""]
            return ["JoinedStr", *_outline(parts, numbers)]
        case ast.AST():  # Later versions add fields, which are empty in code that earlier ones can read.
            fields = {
                name: _outline(value, numbers) for name, value in ast.iter_fields(node) if value not in (None, [])
            }
            if isinstance(node, ast.Name | ast.arg | ast.ExceptHandler):
                fields |= {name: numbers.get(held, held) for name, held in fields.items() if isinstance(held, str)}
            return [type(node).__name__, fields]
    return node


# The functions and constants that a tool uses


class _Found(Struct, frozen=True):
    """A module, a class, a function, an assignment or an import, with the file that holds it."""

    file: str
    node: ast.AST


def helpers(function: Any, arguments: Iterable[Any], root: Path) -> str:
    """Return `name:digest` for each function and constant of the project that the tool may use, with spaces between.

    The search follows names, imports and assignments. A method counts if its name is used, and its class is named or
    is that of an argument, of an enclosed object, or of an attribute of either. A constant counts as it is written,
    so what it reads from the machine does not. Nor does a credential.
    """
    layers = _layers(function)
    objects = [inspect.unwrap(function), *arguments, *(held for layer in layers for held in _closure(layer))]
    objects += [held for each in objects if is_users(type(each)) for held in getattr(each, "__dict__", {}).values()]
    kinds = frozenset(kind for kind in map(type, objects) if is_users(kind))
    return _helpers(tuple(layer.__code__ for layer in layers if hasattr(layer, "__code__")), kinds, root)


@functools.cache
def _helpers(codes: tuple[Any, ...], kinds: frozenset[type], root: Path) -> str:
    own = [_Found(code.co_filename, node) for code in codes if not isinstance(node := _syntax(code), str)]
    reached = {found for found in own if project_line(found.file, 0, root)}
    for kind in kinds:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        reached.update(_defined(_module(file, root), [kind.__name__]))
    used: set[str] = set()
    followed: set[_Found] = set()
    while new := reached - followed:
        followed |= new
        for found in new:
            reached.update(_named_by(found, used, root))
        for found in followed:
            is_built = f"{getattr(found.node, 'name', '')}()" in used
            reached.update(_defined(found, (*used, *_SPECIAL_METHODS) if is_built else used))
    return " ".join(sorted({entry for found in reached.difference(own) for entry in _digests(found.node, used)}))


def _named_by(found: _Found, used: set[str], root: Path) -> Iterator[_Found]:
    """Yield what a piece of code names, and add to `used` each `attribute`, `keyword=` and `call()` in it."""
    node = found.node
    parts: Sequence[ast.AST] = getattr(node, "bases", []) if isinstance(node, ast.Module | ast.ClassDef) else [node]
    variables = {}
    if isinstance(node, _Function):  # A decorator may belong to the agent, from which all its other tools are reached.
        parts, variables = [node.args, *node.body], _numbered_locals(node, _parameters(node))
    for each in (each for part in parts for each in ast.walk(part)):
        match each:
            case ast.Name(name) if name not in variables:
                yield from _defined(_module(found.file, root), [name])
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if isinstance(node, _Function):
                used.add(f"{name}()")
            case ast.keyword(arg=name):
                used.add(f"{name}=")
            case ast.Import():
                yield from filter(None, (_imported(alias.name, found.file, 0, root) for alias in each.names))
            case ast.ImportFrom(package, aliases, level):
                for alias in aliases:
                    yield from _defined(_imported(package or "", found.file, level, root), [alias.name])
                    yield from filter(None, [_imported(f"{package or ''}.{alias.name}", found.file, level, root)])


def _digests(node: ast.AST, used: set[str]) -> Iterator[str]:
    """Yield `name:digest` for a function or an assignment. A parameter's name counts only if some caller gives it."""
    if isinstance(node, _Function):
        numbers = _numbered_locals(node, (name for name in _parameters(node) if f"{name}=" not in used))
        parameters = [numbers.get(name, name) for name in _parameters(node)]
        parts = [node.decorator_list, node.args.defaults, node.args.kw_defaults, _body(node)]
        yield f"{node.name}:{digest(repr([type(node).__name__, parameters, _outline(parts, numbers)]), 8)}"
    elif isinstance(node, _Assignment) and node.value:
        written = digest(repr(_outline([_targets(node), node.value], {})), 8)
        text = node.value.value if isinstance(node.value, ast.Constant) else None
        for name in _assigned(_targets(node)):
            if not (isinstance(text, str) and is_secret_field(name, text)):
                yield f"{name}:{written}"


def _targets(node: _Assignment) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _assigned(targets: Iterable[ast.expr]) -> Iterator[str]:
    """Yield the variables, and the attributes of `self`, that get a value or an item."""
    for target in targets:
        match target:
            case ast.Name(name) | ast.Subscript(ast.Name(name)) | ast.Attribute(ast.Name("self"), name):
                yield name
            case ast.Tuple(parts):
                yield from _assigned(parts)


@functools.cache
def imports_of(script: Path, root: Path) -> dict[str, str]:
    """Return a digest of each of the project's modules that a script imports, directly or not, by its path."""
    modules = list(filter(None, [_module(str(script), root)]))
    for module in modules:
        for name, level in _import_names(module.node):
            found = _imported(name, module.file, level, root, script.parent)
            if found and found not in modules:
                modules.append(found)
    return {Path(each.file).relative_to(root).as_posix(): digest(repr(_outline(each.node, {}))) for each in modules[1:]}


def _import_names(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Yield the name and the level of all that may be a module in an import, and of the packages above it."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            package = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            parts = ".".join([*package, alias.name]).split(".")
            yield from ((".".join(parts[: end + 1]), getattr(node, "level", 0)) for end in range(len(parts)))


def _imported(name: str, importer: str, level: int, root: Path, *first: Path) -> _Found | None:
    """Return the project's module that an import names. The `first` folders come before those of `sys.path`."""
    folders = Path(importer).parents[level - 1 : level] if level else (*first, *map(Path, sys.path))
    paths = (folder.joinpath(*name.split(".")) for folder in folders)
    files = (file for path in paths for file in (f"{path}.py", str(path / "__init__.py")))
    return next(filter(None, (_module(file, root) for file in files)), None)


@functools.cache
def _module(file: str, root: Path) -> _Found | None:
    with contextlib.suppress(SyntaxError, ValueError):
        if project_line(file, 0, root) and Path(file).is_file():
            return _Found(file, ast.parse("".join(linecache.getlines(file))))
    return None


def _defined(scope: _Found | None, names: Collection[str]) -> list[_Found]:
    """Return the statements of a module or a class that give these names their values."""
    if scope is None or not isinstance(scope.node, ast.Module | ast.ClassDef):
        return []
    by_name = _definitions(scope.node)
    found = [node for name in names for node in by_name.get(name, ())]
    found += [_import_from(star, name) for star in by_name.get("*", ()) for name in names]
    return [_Found(scope.file, node) for node in found]


def _sets_a_literal(node: ast.AST) -> bool:
    if not (isinstance(node, _Assignment) and node.value and isinstance(_targets(node)[0], ast.Attribute)):
        return False
    return not any(isinstance(part, ast.Name) for part in ast.walk(node.value))


@functools.cache
def _import_from(statement: ast.ImportFrom, name: str) -> ast.ImportFrom:
    return ast.ImportFrom(statement.module, [ast.alias(name)], statement.level)


@functools.cache
def _definitions(scope: ast.Module | ast.ClassDef) -> dict[str, list[Any]]:
    by_name: dict[str, list[Any]] = defaultdict(list)
    statements: list[ast.AST] = list(scope.body)
    for node in statements:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                by_name[node.name].append(node)
                statements += filter(_sets_a_literal, ast.walk(node)) if node.name == "__init__" else ()
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
                fields = ["__init__"] if isinstance(scope, ast.ClassDef) else []  # They count where it is built.
                for name in (*_assigned(_targets(node)), *fields):
                    by_name[name].append(node)
            case ast.Import():
                for alias in node.names:
                    by_name[alias.asname or alias.name.partition(".")[0]].append(ast.Import([alias]))
            case ast.ImportFrom():
                for alias in node.names:
                    by_name[alias.asname or alias.name].append(_import_from(node, alias.name))
            case ast.If() | ast.Try() | ast.ExceptHandler() | ast.With():
                statements += ast.iter_child_nodes(node)
    return by_name
