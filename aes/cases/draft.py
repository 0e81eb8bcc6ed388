"""Drafts, which are cases in the native shape that are not checked yet, and the state that their readers share."""

import functools
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from aes.core.errors import Diagnostic, InvalidInput
from aes.core.fields import F, Location, Mistake, last_key, validated
from aes.core.source_file import MAX_MISTAKES, SourceFile
from aes.core.text import JsonObject
from aes.settings import Settings

Entry = tuple[Any, "Origin"]
"""Something that a user wrote, and where."""
DATA_SUFFIXES = (".yaml", ".yml", ".json")
MAX_CASES = 500_000
MAX_COPIED_VALUES = 10_000_000
MAX_COPIED_CHARACTERS = 500_000_000


class Origin(Struct, frozen=True):
    """A place in a file. Within a YAML or JSON document, its line is found only when it is needed."""

    file: str
    line: int | None = None
    document: SourceFile | None = None
    number: int = 0
    """Which of the file's YAML documents."""
    place: Location = ()

    def at(self, *place: str | int) -> "Origin":
        return Origin(self.file, self.line, self.document, self.number, self.place + place)

    def entries(self, mapping: JsonObject, key: str) -> list[Entry]:
        """List the entries under a key of the mapping that was written here."""
        return entries_of(mapping.get(key), self.at(key))

    def diagnostic(self, message: str) -> Diagnostic:
        line = self.document.line(self.place, self.number) if self.document else self.line
        return Diagnostic(message, self.file, line)


Origins = dict[Location, Origin]


class Draft(Struct):
    """The keys of one native case, as a format's reader gives them, not yet checked."""

    written: JsonObject
    origin: Origin
    line: int | None = None
    origins: Origins = {}
    """The parts that were written elsewhere than at the same place under `origin`."""
    note: str = ""
    """Added to each mistake, such as the example row that was filled in."""

    def find(self, place: Location) -> Origin:
        """Where the part at this place in `written` was typed."""
        for length in range(len(place), 0, -1):
            if origin := self.origins.get(place[:length]):
                return origin.at(*place[length:])
        return self.origin.at(*place)

    def put(self, place: Location, parts: list[Entry]) -> Self:
        """Write a list at this place, from parts that were each typed somewhere else. Returns the draft."""
        holder: Any = self.written
        for key in place[:-1]:
            holder = holder[key]
        holder[place[-1]] = [part for part, _ in parts]
        self.origins = self.origins | {(*place, index): origin for index, (_, origin) in enumerate(parts)}
        return self


class _LimitPassed(Exception):
    """Stops a load. Its argument is the `Diagnostic` that says which limit was passed."""


class LoadContext:
    """What the files of one load share: its mistakes, its limits, and the files that suites draw on.

    A reader reports a mistake and goes on, so that one pass finds them all. Only a limit stops it. Use it in a `with`
    block, whose end raises `InvalidInput` with every mistake.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.diagnostics: dict[Diagnostic, None] = {}
        self.used: set[Path] = set()
        """Files and folders that a suite draws on, which are not suites themselves."""
        self.peek = functools.cache(SourceFile)
        """Reads a file once, without drawing on it or reporting its mistakes. Never change its content."""
        self._charged: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is _LimitPassed or (kind is None and self.diagnostics):
            in_order = sorted(self.diagnostics, key=lambda each: (each.file, each.line or 0))
            raise InvalidInput([*in_order, *(error.args if error else ())]) from None

    def report(self, origin: Origin, message: str) -> None:
        self.add([origin.diagnostic(message)])

    def add(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            self.diagnostics[diagnostic] = None
            if len(self.diagnostics) >= MAX_MISTAKES:
                raise _LimitPassed(Diagnostic(f"reading stopped at {MAX_MISTAKES:,} mistakes. Mend these first."))

    def check(self, form: type[F], written: Any, origin: Origin) -> F | None:
        """Return what was written as a form, or report its mistakes and return None."""
        found: list[Mistake] = []
        filled = validated(form, written, found, (last_key(origin.place),))
        self.add(origin.at(*place[1:]).diagnostic(message) for place, message in found)
        return filled

    def locate(self, name: str, origin: Origin) -> Path | None:
        """Find a file that a suite names, beside that suite or in the project root. Reports it if there is none."""
        for base in (Path(origin.file).parent, self.settings.root):
            path = base / name.replace("\\", "/")
            if len(name) < 256 and os.path.isfile(path):
                self.used.add(path.resolve())
                return path.resolve()
        self.report(origin, f'there is no file "{name[:256]}" beside this one or in the project root. Check the path.')
        return None

    def documents(self, source: SourceFile) -> list[Entry]:
        """List the documents of a file, and report the mistakes that parsing it showed."""
        self.add(source.diagnostics)
        return [(value, Origin(source.file, None, source, number)) for number, value in enumerate(source.values)]

    def draw_on(self, path: Path) -> list[Entry]:
        """List the documents of a file that a suite draws on."""
        self.used.add(path)
        return self.documents(self.peek(path))

    def charge(self, origin: Origin, *, cases: int = 0, values: int = 0, characters: int = 0) -> None:
        """Count what is about to be built against the limits, since a small file can expand to a great deal."""
        self._charged.update(cases=cases, values=values, characters=characters)
        if self._charged["cases"] > MAX_CASES:
            raise _LimitPassed(
                origin.diagnostic(f"more than the limit of {MAX_CASES:,} cases. Run a part of them at a time.")
            )
        if self._charged["values"] > MAX_COPIED_VALUES or self._charged["characters"] > MAX_COPIED_CHARACTERS:
            limits = f"{MAX_COPIED_VALUES:,} values or {MAX_COPIED_CHARACTERS:,} characters"
            message = f"defaults, examples and goals expand past the limit of {limits}. Run a part of them at a time."
            raise _LimitPassed(origin.diagnostic(message))


def entries_of(written: Any, origin: Origin) -> list[Entry]:
    """The items of a list, or a lone value as the only one, each with its origin."""
    if isinstance(written, list):
        return [(item, origin.at(index)) for index, item in enumerate(written)]
    return [] if written is None else [(written, origin)]


def readable(name: str) -> str:
    """A file's name as text, whatever the locale made of its bytes."""
    return name if name.isascii() else name.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def line_of(written: Any) -> int | None:
    return getattr(written, "line", None)
