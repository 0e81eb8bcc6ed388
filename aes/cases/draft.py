"""A case in the native shape that is not checked yet, and where each of its parts was written."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, field
from pydantic import BaseModel, ValidationError

from aes.core.errors import Diagnostic
from aes.core.fields import Location, Mistake, mistakes
from aes.core.result import Key
from aes.core.source_file import MAX_MISTAKES, Document, size
from aes.settings import Settings

F = TypeVar("F", bound=BaseModel)

DATA_SUFFIXES = (".yaml", ".yml", ".json")
MAX_CASES = 500_000
MAX_COPIED_VALUES = 10_000_000
MAX_COPIED_CHARACTERS = 500_000_000


class Origin(Struct, frozen=True):
    """A place in a file. Within a YAML or JSON document, its line is found only when it is needed."""

    file: str
    line: int | None = None
    document: Document | None = None
    number: int = 0
    """Which of the file's YAML documents."""
    place: Location = ()

    @staticmethod
    def top(document: Document, number: int = 0) -> "Origin":
        return Origin(document.file, None, document, number)

    def at(self, *place: str | int) -> "Origin":
        return Origin(self.file, self.line, self.document, self.number, self.place + place)

    def problem(self, message: str) -> Diagnostic:
        if self.document:
            return self.document.problem(self.place, message, self.number)
        return Diagnostic(message, self.file, self.line)


class Draft(Struct):
    """What every format's reader gives: the keys of one native case, as yet unchecked."""

    written: dict[str, Any]
    origin: Origin
    line: int | None = None
    origins: Mapping[Location, Origin] = field(default_factory=dict)
    """The parts that were written elsewhere than at the same place under `origin`."""
    note: str = ""
    """Added to each mistake, such as the example row that was filled in."""

    def find(self, place: Location) -> Origin:
        """Where the part at this place in `written` was typed."""
        for length in range(len(place), 0, -1):
            if origin := self.origins.get(place[:length]):
                return origin.at(*place[length:])
        return self.origin.at(*place)


class Overflow(Exception):
    """A limit was passed, and reading stops."""

    def __init__(self, problem: Diagnostic) -> None:
        self.problem = problem


class Reading:
    """What the files of one load share: its mistakes, its limits, and the files that were drawn on.

    A reader reports a mistake and goes on, so that one pass finds them all. Only `Overflow` stops it.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.problems: dict[Diagnostic, None] = {}
        self.used: set[Path] = set()
        """Files and folders that a suite draws on, which are not suites themselves."""
        self._ids: dict[Key, tuple[str, int | None]] = {}
        self._documents: dict[Path, Document] = {}
        self._cases = 0
        self._values = 0
        self._characters = 0

    def report(self, origin: Origin, message: str) -> None:
        self.add([origin.problem(message)])

    def report_all(self, origin: Origin, found: Iterable[Mistake]) -> None:
        self.add(origin.at(*place).problem(message) for place, message in found)

    def add(self, problems: Iterable[Diagnostic]) -> None:
        for problem in problems:
            self.problems[problem] = None
            if len(self.problems) >= MAX_MISTAKES:
                raise Overflow(Diagnostic(f"reading stopped at {MAX_MISTAKES:,} mistakes. Mend these first."))

    def claim(self, key: Key, file: str, line: int | None) -> None:
        """Note where a case's id is used, which may be only once in its suite."""
        here = (file, line)
        first = self._ids.setdefault(key, here)
        if first is not here:
            self.add(
                [Diagnostic(f'the id "{key[1]}" is already used at {first[0]}:{first[1]}. Rename one.', file, line)]
            )

    def check(self, form: type[F], written: Any, origin: Origin) -> F | None:
        """The form, filled in. None once its mistakes are reported."""
        try:
            return form.model_validate(written)
        except ValidationError as error:
            name = next((part for part in reversed(origin.place) if isinstance(part, str)), None)
            at = (name,) if name else ()
            self.report_all(origin, ((place[len(at) :], message) for place, message in mistakes(error, form, at)))
            return None

    def locate(self, name: str, origin: Origin) -> Path | None:
        """A file that a suite names, relative to that suite or else to the project root."""
        places = [base / name.replace("\\", "/") for base in (Path(origin.file).parent, self.settings.root)]
        for path in places:
            if "\0" not in name and len(name) < 256 and path.is_file():
                self.used.add(path.resolve())
                return path.resolve()
        self.report(origin, f'there is no file "{name[:256]}" beside this one or in the project root. Check the path.')
        return None

    def document(self, path: Path) -> Document:
        """A file that suites draw on, read once and never changed."""
        self.used.add(path)
        self.add(self.peek(path).problems)
        return self.peek(path)

    def peek(self, path: Path) -> Document:
        """A file's content, without drawing on it or reporting its mistakes."""
        if path not in self._documents:
            self._documents[path] = Document(path)
        return self._documents[path]

    def charge_copies(self, origin: Origin, value: Any, copies: int) -> None:
        self.charge(origin, values=copies * size(value)[0])

    def charge(self, origin: Origin, *, cases: int = 0, values: int = 0, characters: int = 0) -> None:
        """Count what is about to be built, since a small file can ask for a great deal."""
        self._cases += cases
        self._values += values
        self._characters += characters
        if self._cases > MAX_CASES:
            raise Overflow(origin.problem(f"more than the limit of {MAX_CASES:,} cases. Run a part of them at a time."))
        if self._values > MAX_COPIED_VALUES or self._characters > MAX_COPIED_CHARACTERS:
            limits = f"{MAX_COPIED_VALUES:,} values or {MAX_COPIED_CHARACTERS:,} characters"
            message = f"defaults, examples and goals expand past the limit of {limits}. Run a part of them at a time."
            raise Overflow(origin.problem(message))


def entries_of(written: Any, origin: Origin) -> list[tuple[Any, Origin]]:
    """The items of a list, or a lone value as the only one, each with its origin."""
    if isinstance(written, list):
        return [(item, origin.at(index)) for index, item in enumerate(written)]
    return [] if written is None else [(written, origin)]


def readable(name: str) -> str:
    """A file's name as text, whatever the locale made of its bytes."""
    return name if name.isascii() else name.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def line_of(written: Any) -> int | None:
    return getattr(written, "line", None)
