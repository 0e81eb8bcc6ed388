"""Finding case files, checking the cases in them, and choosing among those."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from aes.cases.draft import DATA_SUFFIXES, Draft, Origin, Overflow, Reading, readable
from aes.cases.scoring import SCORING_FILES, SCORING_KEYS
from aes.checks.plan import Planner
from aes.checks.registry import CHECKS
from aes.core.case import Case
from aes.core.errors import AesError, Diagnostic, InvalidInput, suggestion
from aes.core.fields import Mistake, listed, mistakes, scalar_text
from aes.core.files import read_text, shown
from aes.core.imports import own
from aes.core.source_file import Document
from aes.settings import Settings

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
        elif may_be_stray(path) and path.is_file():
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
        unread = [path for path in self._files if may_be_stray(path) and self._is_unread(path)]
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
                if shape := TEXT_FORMATS.get(path.suffix.lower()):
                    self._add(path, translator(shape)(path, self._files[path], self._reading))
                elif is_suite(document := Document(path)):
                    self._read(document)
                else:
                    self._others[path] = document
            except InvalidInput as error:
                self._others[path] = error

    def _is_unread(self, path: Path) -> bool:
        was_passed_over = not self._files[path] and path.suffix.lower() not in DATA_SUFFIXES
        return was_passed_over and not self._cases[path] and path not in self._others

    def _refuse_strays(self, unread: list[Path], drawn_on: set[Path]) -> None:
        for path in unread:
            real = path.resolve()
            is_used = real in self._reading.used or not drawn_on.isdisjoint({real, *real.parents})
            if not is_used and looks_like_cases(path) and not self._is_named_in_python(path):
                self._reading.report(Origin(shown(path)), refusal(path))

    def _is_named_in_python(self, path: Path) -> bool:
        """A Python case file may read its rows by itself."""
        sources = (file for file, cases in self._cases.items() if cases and file.suffix == ".py")
        return any(path.name in read_text(source) for source in sources)

    def _read_others(self, drawn_on: set[Path]) -> None:
        # Personas come first: they draw on the goals beside them.
        for path, content in sorted(self._others.items(), key=lambda item: not has_personas(item[1])):
            is_fixture = not has_personas(content) and not drawn_on.isdisjoint({path, *path.parents})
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
            shape = shape_of(value, document.path)
            drafts = translator(shape)(value, Origin.top(document, number), self._reading)
            self._add(document.path, drafts, named_by_folder=shape == TASK)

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


TEXT_FORMATS = {".py": "python:read", ".md": "formats:read_front_matter"}
SUFFIXES = (*DATA_SUFFIXES, *TEXT_FORMATS)
TASK = "formats:read_task"
_NATIVE = "native:read"
_PERSONAS = "formats:read_personas"
_NO_CASES = "load:no_cases"
_UNKNOWN = "load:unknown"
_CAST = frozenset(("personas", "goals", "criteria"))
_NATIVE_CASE_KEYS = frozenset(("input", "turns", "simulate", "expect"))


def translator(shape: str) -> Callable[..., Iterable[Draft]]:
    """A shape is the name of the function that reads it, whose module is imported only when it is needed."""
    read: Callable[..., Iterable[Draft]] = own(f"aes.cases.{shape}")
    return read


def shape_of(value: Any, path: Path) -> str:
    """The shape of one YAML or JSON document, by its keys."""
    if isinstance(value, list):
        keys = _first_keys(value)
        if "conversation" in keys:
            return "formats:read_conversations"
        return _NATIVE if keys & _NATIVE_CASE_KEYS else _UNKNOWN
    if not isinstance(value, dict):
        return _UNKNOWN
    keys = {key for key in value if not key.startswith("x-")} - {"$schema"}
    if "cases" in keys:
        first = _first_keys(value["cases"])
        has_sentences = "background" in keys or first & {"given", "when", "stages", "then", "grades"}
        return "formats:read_scenarios" if has_sentences and not first & _NATIVE_CASE_KEYS else _NATIVE
    if "task" in keys:
        return TASK
    if "personas" in keys:
        names_files = any(isinstance(entry, str) for entry in listed(value["personas"]))
        return _PERSONAS if keys - {"description"} <= _CAST and not names_files else _NATIVE
    is_cast = keys and keys - {"description"} <= _CAST
    is_agent = {"protocol", "connection"} <= keys
    is_scoring = path.name in SCORING_FILES and keys & SCORING_KEYS
    return _NO_CASES if is_cast or is_agent or is_scoring else _UNKNOWN


def is_suite(document: Document) -> bool:
    """Whether a file holds cases beyond doubt, and so is not something that another suite draws on."""
    return any(
        shape_of(value, document.path) not in (_PERSONAS, _NO_CASES, _UNKNOWN)
        and (isinstance(value, dict) or _first_keys(value) & {"expect", "turns", "examples", "expected_behavior"})
        for value in document.values
    )


def has_personas(content: Any) -> bool:
    if not isinstance(content, Document):
        return False
    return any(shape_of(value, content.path) == _PERSONAS for value in content.values)


def no_cases(value: Any, origin: Origin, reading: Reading) -> Iterable[Draft]:
    """Goals, criteria, agents and scoring settings."""
    return ()


def unknown(value: Any, origin: Origin, reading: Reading) -> Iterable[Draft]:
    for key in value if isinstance(value, dict) else ():
        if (hint := suggestion(key, ["cases", "task", *_CAST])).startswith("Did") and key not in _CAST:
            reading.report(origin.at(key), f'unknown key "{key}". {hint}')
            return ()
    reading.report(
        origin,
        "this is not a suite, and no suite uses it. Start it with `cases:` and a list of cases, "
        "or start its name or its folder's with _ to leave it out.",
    )
    return ()


def _first_keys(entries: Any) -> set[str]:
    return set(entries[0]) if isinstance(entries, list) and entries and isinstance(entries[0], dict) else set()


_TEXT_SUFFIXES = frozenset(("", ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".jsonc", ".json5", ".toml", ".md"))
_MISSPELT_SUFFIX = re.compile(r"\.(y[aml]{1,4}|j[son]{2,4})")
_BYTES_LOOKED_AT = 2**16
_KEY = r"""(?mi)(?:^|[{{,;|\t])[ -]*["']?(?:{})["']?[ ]*(?:[:=,;|\t]|$)"""
_ASKS = re.compile(_KEY.format("input|turns|simulate|conversation|given"))
_EXPECTS = re.compile(_KEY.format(r"\[?(?:cases\.)?expect(?:ed)?(?:[._ ]\w+)?\]?|then|graders"))
_HAS_ID = re.compile(_KEY.format("id"))
_HAS_CHECKS = re.compile(_KEY.format("expect"))


def may_be_stray(path: Path) -> bool:
    """By its name. Backups, source code and the like never are."""
    suffix = path.suffix.lower()
    return suffix in _TEXT_SUFFIXES or bool(_MISSPELT_SUFFIX.fullmatch(suffix))


def looks_like_cases(path: Path) -> bool:
    """Whether the file's start has both something to ask and something to expect, as keys or as columns."""
    try:
        with path.open("rb") as file:
            start = file.read(_BYTES_LOOKED_AT)
    except OSError:
        return False
    text = start.decode("ascii", "ignore").replace("\0", "")  # The keys are ASCII, in any encoding.
    text = text.replace("\r", "\n")
    if path.suffix.lower() == ".md":  # Prose may show a case. Only front matter would be one, with the body as input.
        front_matter = re.match(r"(?s)\s*---(.*?)\n---", text)
        return bool(front_matter and _EXPECTS.search(front_matter[1]))
    return bool((_ASKS.search(text) and _EXPECTS.search(text)) or (_HAS_ID.search(text) and _HAS_CHECKS.search(text)))


def refusal(path: Path) -> str:
    if path.suffix.lower() == ".md":
        remedy = "Put its checks under `evals` in the front matter"
    else:
        remedy = f"Write them in a .yaml or .json suite, or name this file in a case with `examples: {path.name}`"
    return f"this looks like cases, but none of them would run. {remedy}. To leave the file out, start its name with _."
