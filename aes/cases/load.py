"""Finding case files, checking the cases in them, and choosing among those."""

import fnmatch
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from aes.cases import shapes, strays
from aes.cases.draft import Draft, Origin, Overflow, Reading, readable
from aes.checks.plan import Planner
from aes.checks.registry import CHECKS
from aes.core.case import Case
from aes.core.errors import AesError, Diagnostic, InvalidInput
from aes.core.fields import Mistake, mistakes, scalar_text
from aes.core.files import read_text, shown
from aes.core.source_file import Document
from aes.settings import Settings

SUFFIXES = (*shapes.DATA_SUFFIXES, *shapes.TEXT_FORMATS)
_PATH_KEYS = ("copy_from", "json_schema")
_BATCH = 100
_SET_BY_AES = frozenset(name for name, field in Case.model_fields.items() if field.exclude)


def load(paths: Sequence[Path], settings: Settings, planner: Planner) -> list[Case]:
    """The cases in these files and folders, or with no path in the project's, in file order.

    Python case files are imported. The result is never empty, and each case in it has a plan without mistakes.
    Otherwise `InvalidInput` is raised, with every mistake that was found.
    """
    paths = paths or [settings.root / settings.cases]
    reading = Reading(settings)
    cases: list[Case] = []
    overflow: list[Diagnostic] = []
    try:
        _, policy_mistakes = planner.policies(settings.policies)
        reading.add(settings.problem(*mistake) for mistake in policy_mistakes)
        files = dict(_files(paths, reading))
        cases = _Loader(files, planner, reading).cases()
    except Overflow as error:
        overflow = [error.problem]
    if reading.problems or overflow:
        in_order = sorted(reading.problems, key=lambda problem: (problem.file, problem.line or 0))
        raise InvalidInput([*in_order, *overflow])
    if not cases:
        places = ", ".join(map(shown, paths))
        raise InvalidInput([Diagnostic("there are no cases here. Add a case file, or run: aes init", places)])
    return cases


def select(cases: Sequence[Case], tags: Sequence[str], keywords: Sequence[str]) -> list[Case]:
    """Cases that have any of the tags, and whose `suite/id` holds any of the keywords or globs.

    Raises `AesError` where that leaves none.
    """
    wanted = {tag.casefold() for tag in tags}
    globs = [keyword.casefold() for keyword in keywords]

    def is_tagged(case: Case) -> bool:
        return not wanted or not wanted.isdisjoint(map(str.casefold, case.tags))

    def is_named(case: Case) -> bool:
        name = f"{case.suite}/{case.id}".casefold()
        return not globs or any(glob in name or fnmatch.fnmatchcase(name, f"*{glob}*") for glob in globs)

    chosen = [case for case in cases if is_tagged(case) and is_named(case)]
    if not chosen:
        filters = " ".join([*(f"--tag {tag}" for tag in tags), *(f"-k {keyword}" for keyword in keywords)])
        known = ", ".join(sorted({tag for case in cases for tag in case.tags})) or "none"
        raise AesError(f"no case is selected by {filters or 'these paths'}. The tags in use are: {known}.")
    return chosen


def suite_name(path: Path, settings: Settings) -> str:
    """A file's path without its suffix, from the cases folder or else from the project root."""
    for base in ((settings.root / settings.cases).resolve(), settings.root):
        if path.parent.is_relative_to(base):
            return path.relative_to(base).with_suffix("").as_posix()
    return path.stem


def _files(paths: Sequence[Path], reading: Reading) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was asked for by name."""
    for given in paths:
        path = given.resolve()
        if path.is_dir():
            yield from ((file, False) for file in _within(path, (reading.settings.recordings_path.resolve(),)))
        elif path.exists():
            yield path, True
        else:
            reading.report(Origin(shown(path)), f"there is no such file or folder. {_where_to_look(reading)}")


def _where_to_look(reading: Reading) -> str:
    if (reading.settings.root / "aes.toml").exists():
        return "Check the path, or run: aes init"
    return "Check the path, name the project with `aes --project DIR`, or run: aes init"


def _within(folder: Path, leaving: tuple[Path, ...]) -> Iterator[Path]:
    """Links to folders are followed, but not in a circle."""
    if (real := folder.resolve()) in leaving:
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InvalidInput([Diagnostic(f"cannot read the folder: {error.strerror}.", shown(folder))]) from None
    for path in entries:
        if path.name.startswith((".", "_")):
            continue
        if path.is_dir():
            yield from _within(path, (*leaving, real))
        elif path.suffix.lower() in SUFFIXES:
            if path.is_file() or not path.exists():
                yield path
        elif strays.may_be_stray(path) and path.is_file():
            yield path


class _Loader:
    """Reads the suites first, since they say which other files are their rows, personas or fixtures."""

    def __init__(self, files: dict[Path, bool], planner: Planner, reading: Reading) -> None:
        self._files = files
        self._planner = planner
        self._reading = reading
        self._cases: dict[Path, list[Case]] = {path: [] for path in files}
        self._others: dict[Path, Document | InvalidInput] = {}
        """Files that are not suites beyond doubt, each as it was read or with why it could not be."""

    def cases(self) -> list[Case]:
        self._read_suites()
        unread = [path for path in self._files if strays.may_be_stray(path) and self._is_unread(path)]
        if self._others or unread:
            drawn_on = self._drawn_on()
            self._read_others(drawn_on)
            self._refuse_strays(unread, drawn_on)
        return list(itertools.chain.from_iterable(self._cases.values()))

    def _read_suites(self) -> None:
        # Python files come first: they may register sentences and judges for the others.
        for path in sorted(self._files, key=lambda path: path.suffix != ".py"):
            if path.suffix.lower() not in SUFFIXES and not self._files[path]:
                continue
            try:
                if shape := shapes.TEXT_FORMATS.get(path.suffix.lower()):
                    self._add(path, shapes.translator(shape)(path, self._files[path], self._reading))
                elif shapes.is_suite(document := Document(path)):
                    self._read(document)
                else:
                    self._others[path] = document
            except InvalidInput as error:
                self._others[path] = error

    def _is_unread(self, path: Path) -> bool:
        was_passed_over = not self._files[path] and path.suffix.lower() not in shapes.DATA_SUFFIXES
        return was_passed_over and not self._cases[path] and path not in self._others

    def _refuse_strays(self, unread: list[Path], drawn_on: set[Path]) -> None:
        for path in unread:
            real = path.resolve()
            is_used = real in self._reading.used or not drawn_on.isdisjoint({real, *real.parents})
            if not is_used and strays.looks_like_cases(path) and not self._is_named_in_python(path):
                self._reading.report(Origin(shown(path)), strays.refusal(path))

    def _is_named_in_python(self, path: Path) -> bool:
        """A Python case file may read its rows by itself."""
        sources = (file for file, cases in self._cases.items() if cases and file.suffix == ".py")
        return any(path.name in read_text(source) for source in sources)

    def _read_others(self, drawn_on: set[Path]) -> None:
        # Personas come first: they draw on the goals beside them.
        for path, content in sorted(self._others.items(), key=lambda item: not shapes.has_personas(item[1])):
            is_fixture = not shapes.has_personas(content) and not drawn_on.isdisjoint({path, *path.parents})
            if path in self._reading.used or is_fixture:
                continue
            if isinstance(content, InvalidInput):
                self._reading.add(content.problems)
            else:
                self._read(content)

    def _read(self, document: Document) -> None:
        self._reading.add(document.problems)
        if not document.values:
            self._reading.report(Origin(document.file), "the file is empty. Add `cases:`, or remove it.")
        for number, value in enumerate(document.values):
            shape = shapes.shape_of(value, document.path)
            drafts = shapes.translator(shape)(value, Origin.top(document, number), self._reading)
            self._add(document.path, drafts, named_by_folder=shape == shapes.TASK)

    def _add(self, path: Path, drafts: Iterable[Draft], *, named_by_folder: bool = False) -> None:
        name = suite_name(path, self._reading.settings)
        if named_by_folder:
            name = name.rpartition("/")[0] or path.parent.name or name
        self._cases[path] += _build(drafts, readable(name), self._planner, self._reading)

    def _drawn_on(self) -> set[Path]:
        """The fixtures and schemas that cases name."""
        names: set[str] = set()
        for cases in self._cases.values():
            for case in cases:
                forms = [form.model_dump() for form in (case.workspace, case.simulate, *(case.turns or ())) if form]
                names.update(_named_paths([case.expect, case.policies, forms]))
        named = {(self._reading.settings.root / name).resolve() for name in names if "\0" not in name}
        # A folder that holds suites excuses nothing: a broken suite beside them must still be seen.
        return named - {folder for path, cases in self._cases.items() if cases for folder in path.parents}


def _named_paths(value: Any, *, is_path: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _named_paths(item, is_path=key in _PATH_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _named_paths(item, is_path=is_path)
    elif is_path and isinstance(value, str):
        yield value


def _build(drafts: Iterable[Draft], suite: str, planner: Planner, reading: Reading) -> Iterator[Case]:
    """Check drafts in batches: a short loop stays in the processor's cache, and runs twice as fast."""
    remaining = iter(drafts)
    while batch := list(itertools.islice(remaining, _BATCH)):
        cases = [_case(draft, suite, planner, reading) for draft in batch]
        for draft, case in zip(batch, cases, strict=True):
            if case is not None:
                if found := planner.keep(case).mistakes:
                    _report(draft, found, reading)
                yield case


def _case(draft: Draft, suite: str, planner: Planner, reading: Reading) -> Case | None:
    written = draft.written
    if not _SET_BY_AES.isdisjoint(written):
        reserved = [key for key in written if key in _SET_BY_AES]
        _report(draft, [((key,), f'unknown key "{key}". Remove it.') for key in reserved], reading)
    file = readable(draft.origin.file)
    if name := scalar_text(written.get("id")):
        reading.claim((suite, str(name)), file, draft.line)
    try:
        return Case.model_validate(written | {"suite": suite, "file": file, "line": draft.line}).compact()
    except ValidationError as error:
        found = list(map(_reworded, mistakes(error, Case)))
        planner.checks(written.get("expect"), ("expect",), found)
        _report(draft, found, reading)
        return None


def _report(draft: Draft, found: list[Mistake], reading: Reading) -> None:
    for place, message in found:
        reading.report(draft.find(place), message + draft.note)


def _reworded(mistake: Mistake) -> Mistake:
    place, message = mistake
    if place and place[-1] in CHECKS and message.startswith("unknown key"):
        return place, f'"{place[-1]}" is a check. Indent it under `expect`.'
    return mistake
