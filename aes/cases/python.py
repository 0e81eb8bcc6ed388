"""Cases written in Python, with `@case` and `@examples`."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from msgspec import Struct

from aes.cases.draft import Draft, LoadContext, Origin, entries_of
from aes.cases.examples import RowNames, column, example_rows, expand, plain
from aes.cases.formats import input_and_context
from aes.core.errors import AesError
from aes.core.files import read_text, shown
from aes.core.imports import load_module, signature, user_traceback
from aes.core.text import JsonObject, jsonable

F = TypeVar("F", bound=Callable[..., Any])
_MENTIONS_CASE = re.compile(r"(?m)^\s*@(\w+\.)?case\b|^\s*from aes import (\([^)]*|.*)\bcase\b|\baes\.case\b")


@overload
def case(description: F, /) -> F: ...
@overload
def case(description: str = "", /, **keys: Any) -> Callable[[F], F]: ...
def case(description: Any = "", /, **keys: Any) -> Any:
    """Make a function a case. It is called with a builder that has `given`, `when`, `then` and `expect`.

    `keys` are those of a case in a file, such as `tags`. The id defaults to the function's name.
    """
    if callable(description):
        return case()(description)

    def register(function: F) -> F:
        written = {"id": function.__name__, "description": description or inspect.getdoc(function) or ""} | keys
        # A list, not the module's names: a second function of the same name must not hide the first.
        inspect.unwrap(function).__globals__.setdefault("_aes_cases", []).append((function, written))
        return function

    return register


def examples(rows: Iterable[Mapping[str, Any]] | str | PathLike[str]) -> Callable[[F], F]:
    """One case for each row, or for each row of a file.

    The function takes the columns that it names after the builder, or the whole `row`, or uses `{{name}}`.
    """

    def attach(function: F) -> F:
        if "_aes_examples" in vars(function):
            raise AesError(f"{function.__name__} has @examples twice. Join the rows.")
        vars(function)["_aes_examples"] = fspath(rows) if isinstance(rows, str | PathLike) else jsonable(list(rows))
        return function

    return attach


class CaseBuilder(Struct):
    """Collects the input and the checks of a case that is written in Python."""

    _given: JsonObject = {}
    _when: list[str] = []
    _checks: list[tuple[JsonObject, int]] = []

    def given(self, name: str, value: Any = None) -> Self:
        """`query` is the input, and any other name goes into the context."""
        self._given[name] = jsonable(value)
        return self

    def when(self, action: str) -> Self:
        """What happens, in words. It is the input where nothing is given."""
        self._when.append(action)
        return self

    def then(self, sentence: str, *args: Any) -> Self:
        values = jsonable(args)
        return self._check({"then": {sentence: values[0] if len(values) == 1 else values}})

    def expect(self, **checks: Any) -> Self:
        """Checks and their options, as under `expect` in a file."""
        return self._check(jsonable(checks))

    def _check(self, group: JsonObject) -> Self:
        frame: Any = inspect.currentframe()
        self._checks.append((group, frame.f_back.f_back.f_lineno))  # The line in the user's function.
        return self

    def _draft(self, keys: JsonObject, origin: Origin) -> Draft:
        """Make a draft of what was said, with the keys that `@case` was given."""
        draft = Draft(input_and_context(self._given, " ".join(self._when)) | jsonable(keys), origin, origin.line)
        options = {"required": False} if "min_score" in keys else {}
        said = [(options | group, Origin(origin.file, line)) for group, line in self._checks]
        return draft.put(("expect",), said + entries_of(draft.written.get("expect") or None, origin)) if said else draft


def read(path: Path, named: bool, context: LoadContext) -> Iterator[Draft]:
    """Yield a Python file's drafts. It is imported only if it mentions `@case`, so scripts can lie among cases."""
    file = shown(path)
    root = context.settings.root
    if not named and not _MENTIONS_CASE.search(read_text(path)):
        return
    try:
        found = vars(load_module(str(path), root)).get("_aes_cases", [])
    except (Exception, SystemExit) as error:
        context.report(Origin(file, _line(error, path)), f"importing the file failed:\n{user_traceback(error, root)}")
        return
    if named and not found:
        context.report(Origin(file), "the file has no cases. Mark a function with @aes.case.")
    for function, keys in found:
        origin = Origin(file, inspect.unwrap(function).__code__.co_firstlineno)
        yield from _drafts(function, keys, origin, context)


def _drafts(function: Callable[..., Any], keys: JsonObject, origin: Origin, context: LoadContext) -> Iterator[Draft]:
    """Yield one function's drafts. It is called for each row if it takes columns, and otherwise once."""
    rows = vars(function).get("_aes_examples")
    columns = list(signature(function).parameters)[1:]
    if rows is None or not columns:
        if draft := _call(function, {}, keys if rows is None else keys | {"examples": rows}, origin, context):
            yield from expand(draft, context)
        return
    row_names = RowNames(context.settings)
    wanted = [] if "row" in columns else [column(name) for name in columns]
    for row, _ in example_rows(rows, origin, wanted, context):
        cells = plain(row, rows)
        known = cells | {"row": cells}
        arguments = {name: known[column(name)] for name in columns if column(name) in known}
        if draft := _call(function, arguments, keys, origin, context):
            asked = {"id": row.get("id"), "input": draft.written.get("input")}
            draft.written["id"] = f"{keys['id']}[{row_names.of(asked, ['input'])}]"
            yield draft


def _call(
    function: Callable[..., Any], arguments: JsonObject, keys: JsonObject, origin: Origin, context: LoadContext
) -> Draft | None:
    builder = CaseBuilder()
    try:
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise TypeError("a case only describes its steps, so it is a plain function")
        function(builder, **arguments)
    except (Exception, SystemExit) as error:
        line = _line(error, Path(origin.file).resolve()) or origin.line
        context.report(Origin(origin.file, line), f"the case raised:\n{user_traceback(error, context.settings.root)}")
        return None
    return builder._draft(keys, origin)


def _line(error: BaseException, path: Path) -> int | None:
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(path)]
    return lines[-1] if lines else getattr(error, "lineno", None)
