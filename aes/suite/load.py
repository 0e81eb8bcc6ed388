"""Finding case files, and choosing cases from them."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from aes.data.case import Case
from aes.document import Document
from aes.errors import AesError, InvalidInput, Problem
from aes.judge.plan import Planner
from aes.runtime.files import shown
from aes.settings import Settings
from aes.suite import shapes
from aes.suite.build import build
from aes.suite.draft import Draft, Origin, Overflow, Reading

SUFFIXES = (*shapes.DATA_SUFFIXES, *shapes.TEXT_FORMATS)
_PATH_KEYS = ("copy_from", "json_schema")


def load(paths: Sequence[Path], settings: Settings, planner: Planner) -> list[Case]:
    """The cases in these files and folders, or in the project's. Raises `InvalidInput` with every mistake."""
    reading, cases, last = Reading(settings), list[Case](), []
    try:
        reading.add(settings.problem(*mistake) for mistake in planner.policies(settings.policies)[1])
        files = dict(_files(paths or [settings.root / settings.cases], reading))
        cases = list(_Loader(files, planner, reading).cases())
    except Overflow as error:
        last = [error.problem]
    if reading.problems or last:
        raise InvalidInput([*sorted(reading.problems, key=lambda problem: (problem.file, problem.line or 0)), *last])
    if not cases:
        places = ", ".join(map(shown, paths or [settings.root / settings.cases]))
        raise InvalidInput([Problem("there are no cases here. Add a case file, or run: aes init", places)])
    return cases


class _Loader:
    """Reads the suites first, since they say which other files are their rows, personas or fixtures."""

    def __init__(self, files: dict[Path, bool], planner: Planner, reading: Reading) -> None:
        self._files, self._planner, self._reading = files, planner, reading
        self._cases: dict[Path, list[Case]] = {path: [] for path in files}

    def cases(self) -> Iterator[Case]:
        reading, waiting = self._reading, dict[Path, Document | InvalidInput]()
        # Python files come first: they may register sentences and judges for the others.
        for path in sorted(self._files, key=lambda path: path.suffix != ".py"):
            try:
                if translate := shapes.TEXT_FORMATS.get(path.suffix.lower()):
                    self._add(path, shapes.translator(translate)(path, self._files[path], reading))
                elif shapes.is_suite(document := Document(path)):
                    self._read(document)
                else:
                    waiting[path] = document
            except InvalidInput as error:
                waiting[path] = error
        drawn_on = self._drawn_on() if waiting else set()
        # Among the rest, personas come first: they draw on the goals beside them.
        for path, held in sorted(waiting.items(), key=lambda item: not shapes.has_personas(item[1])):
            if path in reading.used or (not shapes.has_personas(held) and drawn_on & {path, *path.parents}):
                continue
            if isinstance(held, InvalidInput):
                reading.add(held.problems)
            else:
                self._read(held)
        for cases in self._cases.values():
            yield from cases

    def _read(self, document: Document) -> None:
        self._reading.add(document.problems)
        if not document.values:
            self._reading.report(Origin(document.file), "the file is empty. Add `cases:`, or remove it.")
        for number, value in enumerate(document.values):
            shape = shapes.shape_of(value, document.path)
            drafts = shapes.translator(shape)(value, Origin.top(document, number), self._reading)
            self._add(document.path, drafts, in_folder=shape == shapes.TASK)

    def _add(self, path: Path, drafts: Iterable[Draft], *, in_folder: bool = False) -> None:
        name = suite_name(path, self._reading.settings)
        if in_folder:
            name = name.rpartition("/")[0] or path.parent.name or name
        self._cases[path] += build(drafts, name, self._planner, self._reading)

    def _drawn_on(self) -> set[Path]:
        """The fixtures and schemas that cases name."""
        names: set[str] = set()
        for cases in self._cases.values():
            for case in cases:
                forms = [form.model_dump() for form in (case.workspace, case.simulate, *(case.turns or ())) if form]
                names.update(_paths([case.expect, case.policies, forms]))
        named = {(self._reading.settings.root / name).resolve() for name in names if "\0" not in name}
        # A folder that holds suites excuses nothing: a broken suite beside them must still be seen.
        return named - {folder for path, cases in self._cases.items() if cases for folder in path.parents}


def _paths(value: Any, *, wanted: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _paths(item, wanted=key in _PATH_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, wanted=wanted)
    elif wanted and isinstance(value, str):
        yield value


def suite_name(path: Path, settings: Settings) -> str:
    for base in ((settings.root / settings.cases).resolve(), settings.root):
        if path.parent.is_relative_to(base):
            return path.relative_to(base).with_suffix("").as_posix()
    return path.stem


def select(cases: Sequence[Case], tags: Sequence[str], keywords: Sequence[str]) -> list[Case]:
    """Cases that have any of the tags, and whose `suite/id` holds any of the keywords or globs."""
    wanted = {tag.casefold() for tag in tags}
    globs = [keyword.casefold() for keyword in keywords]

    def named(case: Case) -> bool:
        name = f"{case.suite}/{case.id}".casefold()
        return any(glob in name or fnmatch.fnmatchcase(name, f"*{glob}*") for glob in globs)

    chosen = [
        case
        for case in cases
        if (not wanted or not wanted.isdisjoint(map(str.casefold, case.tags))) and (not globs or named(case))
    ]
    if not chosen:
        filters = " ".join([*(f"--tag {tag}" for tag in tags), *(f"-k {keyword}" for keyword in keywords)])
        known = ", ".join(sorted({tag for case in cases for tag in case.tags})) or "none"
        raise AesError(f"no case is selected by {filters or 'these paths'}. The tags in use are: {known}.")
    return chosen


def _files(paths: Sequence[Path], reading: Reading) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was asked for by name."""
    for given in paths:
        path = given.resolve()
        if path.is_dir():
            yield from ((file, False) for file in _within(path, (reading.settings.recordings_path.resolve(),)))
        elif path.exists():
            yield path, True
        else:
            reading.report(Origin(shown(path)), "there is no such file or folder. Check the path, or run: aes init")


def _within(folder: Path, leaving: tuple[Path, ...]) -> Iterator[Path]:
    """Links to folders are followed, but not in a circle."""
    if (real := folder.resolve()) in leaving:
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InvalidInput([Problem(f"cannot read the folder: {error.strerror}.", shown(folder))]) from None
    for path in entries:
        if path.name.startswith((".", "_")):
            continue
        if path.is_dir():
            yield from _within(path, (*leaving, real))
        elif path.suffix.lower() in SUFFIXES and (path.is_file() or not path.exists()):
            yield path
