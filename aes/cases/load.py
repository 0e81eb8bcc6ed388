"""Finding case files, telling their formats apart, checking the cases in them, and choosing among those."""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from aes.cases.draft import DATA_SUFFIXES, Draft, LoadContext, Origin, readable
from aes.cases.native import DEFINITION_KEYS
from aes.cases.scoring import SCORING_FILES, SCORING_KEYS
from aes.checks.judging import Planner
from aes.checks.registry import CHECKS
from aes.core.case import INPUT_KEYS, SET_BY_AES, Case
from aes.core.errors import AesError, InvalidInput, suggestion
from aes.core.fields import Mistake, last_key, listed, scalar_text, validated
from aes.core.files import read_text, shown
from aes.core.imports import own
from aes.core.result import Key
from aes.core.source_file import SourceFile
from aes.core.text import walk
from aes.settings import Settings

_BATCH = 100
_TEXT_READERS = {".py": "python:read", ".md": "formats:read_front_matter"}
"""A reader is named as `module:function` in this package, and is imported only when a file needs it."""
_TASK = "formats:read_task"
_NATIVE = "native:read"
_PERSONAS = "formats:read_personas"
_NATIVE_CASE_KEYS = {*INPUT_KEYS, "expect"}
_DEFINITION_FILE_KEYS = {*DEFINITION_KEYS, "description"}
_TEXT_SUFFIXES = ("", ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".jsonc", ".json5", ".toml", ".md")
_MISSPELT_SUFFIX = re.compile(r"\.(y[aml]{1,4}|j[son]{2,4})")
_BYTES_LOOKED_AT = 2**16
_KEY = r"""(?mi)(?:^|[{{,;|\t])[ -]*["']?(?:{})["']?[ ]*(?:[:=,;|\t]|$)"""
_ASKS = re.compile(_KEY.format("input|turns|simulate|conversation|given"))
_EXPECTS = re.compile(_KEY.format(r"\[?(?:cases\.)?expect(?:ed)?(?:[._ ]\w+)?\]?|then|graders"))
_HAS_ID = re.compile(_KEY.format("id"))
_HAS_CHECKS = re.compile(_KEY.format("expect"))


def load(paths: Sequence[Path], settings: Settings, planner: Planner) -> list[Case]:
    """Load the cases in these files and folders, or with no path the project's, in file order.

    Python case files are imported. The result is never empty, and each case in it has a plan without mistakes.
    Otherwise `InvalidInput` is raised, with every mistake that was found.
    """
    paths = paths or [settings.cases_path]
    with LoadContext(settings) as context:
        found: list[Mistake] = []
        planner.policies(settings.policies, found)
        context.add(settings.diagnostic(*mistake) for mistake in found)
        cases = _Loader(dict(_files(paths, context)), planner, context).cases()
    if not cases:
        raise InvalidInput.at(
            ", ".join(map(shown, paths)), "there are no cases here. Add a case file, or run: aes init"
        )
    return cases


def select(cases: Sequence[Case], tags: Sequence[str], keywords: Sequence[str]) -> list[Case]:
    """Cases that have any of the tags, and whose `suite/id` holds any of the keywords or globs.

    Raises `AesError` where that leaves none.
    """
    wanted = set(map(str.casefold, tags))

    def is_named(case: Case, keyword: str) -> bool:
        name = f"{case.suite}/{case.id}".casefold()
        return keyword.casefold() in name or fnmatch.fnmatchcase(name, f"*{keyword.casefold()}*")

    tagged = [case for case in cases if not tags or wanted.intersection(map(str.casefold, case.tags))]
    chosen = [case for case in tagged if not keywords or any(is_named(case, keyword) for keyword in keywords)]
    if not chosen:
        filters = " ".join([*(f"--tag {tag}" for tag in tags), *(f"-k {keyword}" for keyword in keywords)])
        known = ", ".join(sorted({tag for case in cases for tag in case.tags})) or "none"
        raise AesError(f"no case is selected by {filters or 'these paths'}. The tags in use are: {known}.")
    return chosen


def suite_name(path: Path, settings: Settings) -> str:
    """A file's path without its suffix, from the cases folder or else from the project root."""
    for base in (settings.cases_path.resolve(), settings.root):
        if path.parent.is_relative_to(base):
            return path.relative_to(base).with_suffix("").as_posix()
    return path.stem


def _files(paths: Sequence[Path], context: LoadContext) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was asked for by name."""
    for given in paths:
        path = given.resolve()
        if path.is_dir():
            yield from ((file, False) for file in _within(path, (context.settings.recordings_path.resolve(),)))
        elif path.exists():
            yield path, True
        else:
            other = (
                "" if (context.settings.root / "aes.toml").exists() else " name the project with `aes --project DIR`,"
            )
            context.report(
                Origin(shown(path)), f"there is no such file or folder. Check the path,{other} or run: aes init"
            )


def _within(folder: Path, leaving: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files under a folder that may hold cases. Links to folders are followed, but not in a circle."""
    if (real := folder.resolve()) in leaving:
        return
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    except OSError as error:
        raise InvalidInput.at(shown(folder), f"cannot read the folder: {error.strerror}.") from None
    for path in entries:
        has_suite_suffix = path.suffix.lower() in (*DATA_SUFFIXES, *_TEXT_READERS)
        is_broken_link = has_suite_suffix and not path.exists()
        if path.is_dir():
            yield from _within(path, (*leaving, real))
        elif is_broken_link or (path.is_file() and (has_suite_suffix or _may_contain_cases(path))):
            yield path


class _Loader:
    """Loads files. It reads the suites first, since they say which other files are rows, personas or fixtures."""

    def __init__(self, files: dict[Path, bool], planner: Planner, context: LoadContext) -> None:
        self._files = files
        self._planner = planner
        self._context = context
        self._cases: dict[Path, list[Case]] = {path: [] for path in files}
        self._ids: dict[Key, Origin] = {}
        self._others: dict[Path, SourceFile | InvalidInput] = {}
        """Files that are not suites beyond doubt, each as it was read or with why it could not be."""

    def cases(self) -> list[Case]:
        self._read_suites()
        passed_over = [
            path for path, named in self._files.items() if not named and path.suffix.lower() not in DATA_SUFFIXES
        ]
        unloaded = [path for path in passed_over if _may_contain_cases(path) and not self._cases[path]]
        if self._others or unloaded:
            drawn_on = self._drawn_on()
            self._read_others(drawn_on)
            self._refuse_unloaded_case_files(unloaded, drawn_on)
        return list(itertools.chain(*self._cases.values()))

    def _read_suites(self) -> None:
        # Python files come first: they may register sentences and judges for the others.
        for path, named in sorted(self._files.items(), key=lambda item: item[0].suffix != ".py"):
            try:
                if reader := _TEXT_READERS.get(path.suffix.lower()):
                    self._add(path, reader, path, named)
                elif named or path.suffix.lower() in DATA_SUFFIXES:
                    if _is_suite(source := SourceFile(path)):
                        self._read(source)
                    else:
                        self._others[path] = source
            except InvalidInput as error:
                self._others[path] = error

    def _read_others(self, drawn_on: set[Path]) -> None:
        """Read the files that are neither suites nor used by one, so that their mistakes are reported."""
        sources = (each for each in self._others.values() if isinstance(each, SourceFile))
        with_personas = {source.path for source in sources if _PERSONAS in map(_reader_of, source.values)}
        # Personas come first: they draw on the goals beside them.
        for path, content in sorted(self._others.items(), key=lambda item: item[0] not in with_personas):
            is_fixture = path not in with_personas and not drawn_on.isdisjoint({path, *path.parents})
            if path in self._context.used or is_fixture:
                continue
            if isinstance(content, InvalidInput):
                self._context.add(content.diagnostics)
            else:
                self._read(content)

    def _refuse_unloaded_case_files(self, unloaded: list[Path], drawn_on: set[Path]) -> None:
        """Report files that look like cases and that no suite loads, so that their cases are not skipped silently."""
        python_suites = [path for path, cases in self._cases.items() if cases and path.suffix == ".py"]
        for path in unloaded:
            real = path.resolve()
            is_used = real in self._context.used or not drawn_on.isdisjoint({real, *real.parents})
            if is_used or path in self._others or not _looks_like_cases(path):
                continue
            if not any(path.name in read_text(suite) for suite in python_suites):  # One may read its rows by itself.
                remedy = (
                    f"Write them in a .yaml or .json suite, or name this file in a case with `examples: {path.name}`"
                )
                if path.suffix.lower() == ".md":
                    remedy = "Put its checks under `evals` in the front matter"
                self._context.report(
                    Origin(shown(path)),
                    f"this looks like cases, but none of them would run. {remedy}. "
                    "To leave the file out, start its name with _.",
                )

    def _read(self, source: SourceFile) -> None:
        if not source.values:
            self._context.report(Origin(source.file), "the file is empty. Add `cases:`, or remove it.")
        for value, origin in self._context.documents(source):
            if reader := _reader_of(value):
                self._add(source.path, reader, _without_editor_keys(value), origin)
            elif not _is_supporting(value, source.path):
                self._context.report(*_why_no_suite(value, origin))

    def _add(self, path: Path, reader: str, *arguments: Any) -> None:
        """Check the drafts that a reader gives, in batches that fit in the processor's cache."""
        drafts = iter(own(f"aes.cases.{reader}")(*arguments, self._context))
        suite = readable(suite_name(path, self._context.settings))
        if reader == _TASK:  # A task is one case, so its folder is the suite.
            suite = suite.rpartition("/")[0] or readable(path.parent.name) or suite
        while batch := list(itertools.islice(drafts, _BATCH)):
            checked = [(draft, self._case(draft, suite)) for draft in batch]
            for draft, case in checked:
                if case:
                    self._report(draft, self._planner.keep(case).mistakes)
                    self._cases[path].append(case)

    def _case(self, draft: Draft, suite: str) -> Case | None:
        written = draft.written
        here = Origin(readable(draft.origin.file), draft.line)
        name = scalar_text(written.get("id"))
        if name and (first := self._ids.setdefault((suite, str(name)), here)) is not here:
            self._context.report(here, f'the id "{name}" is already used at {first.file}:{first.line}. Rename one.')
        found: list[Mistake] = [((key,), f'unknown key "{key}". Remove it.') for key in SET_BY_AES if key in written]
        case = validated(Case, written | {"suite": suite, "file": here.file, "line": here.line}, found)
        if case and not found:
            return case.compact()
        for index, (place, message) in enumerate(found):
            if last_key(place) in CHECKS and message.startswith("unknown key"):
                found[index] = place, f'"{place[-1]}" is a check. Indent it under `expect`.'
        self._planner.checks(written.get("expect"), ("expect",), found)
        self._report(draft, found)
        return None

    def _report(self, draft: Draft, found: list[Mistake]) -> None:
        for place, message in found:
            self._context.report(draft.find(place), message + draft.note)

    def _drawn_on(self) -> set[Path]:
        """Find the fixtures and schemas that cases name."""
        names = set()
        for case in itertools.chain(*self._cases.values()):
            forms = [form.model_dump() for form in (case.workspace, case.simulate, *(case.turns or ())) if form]
            for place, part in walk([case.expect, case.policies, forms]):
                if isinstance(part, str) and last_key(place) in ("copy_from", "json_schema") and "\0" not in part:
                    names.add(part)
        named = {(self._context.settings.root / name).resolve() for name in names}
        # A folder that holds suites excuses nothing: a broken suite beside them must still be seen.
        return named - {folder for path, cases in self._cases.items() if cases for folder in path.parents}


def _reader_of(value: Any) -> str | None:
    """Choose the reader of one YAML or JSON document, by its keys. None where it holds no cases."""
    if isinstance(value, list):
        if "conversation" in _first_keys(value):
            return "formats:read_conversations"
        return _NATIVE if _first_keys(value) & _NATIVE_CASE_KEYS else None
    keys = _top_keys(value)
    if "cases" in keys:
        first = _first_keys(value["cases"])
        has_sentences = "background" in keys or first & {"given", "when", "stages", "then", "grades"}
        return "formats:read_scenarios" if has_sentences and not first & _NATIVE_CASE_KEYS else _NATIVE
    if "task" in keys:
        return _TASK
    if "personas" in keys:
        names_files = any(isinstance(entry, str) for entry in listed(value["personas"]))
        return _PERSONAS if keys <= _DEFINITION_FILE_KEYS and not names_files else _NATIVE
    return None


def _is_supporting(value: Any, path: Path) -> bool:
    """Whether a document without cases is one that belongs among them: goals, criteria, an agent or scoring."""
    keys = _top_keys(value)
    is_scoring = path.name in SCORING_FILES and bool(keys & SCORING_KEYS)
    return is_scoring or {"protocol", "connection"} <= keys or bool(keys and keys <= _DEFINITION_FILE_KEYS)


def _without_editor_keys(value: Any) -> Any:
    """Leave out the keys that any document may have and no format reads: `$schema`, and those that start with `x-`."""
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if key != "$schema" and not key.startswith("x-")}


def _top_keys(value: Any) -> set[str]:
    return set(_without_editor_keys(value)) if isinstance(value, dict) else set()


def _is_suite(source: SourceFile) -> bool:
    """Whether a file holds cases beyond doubt, and so is not something that another suite draws on."""
    with_cases = (value for value in source.values if _reader_of(value) not in (_PERSONAS, None))
    never_in_rows = {"expect", "turns", "examples", "expected_behavior"}
    return any(isinstance(value, dict) or _first_keys(value) & never_in_rows for value in with_cases)


def _why_no_suite(value: Any, origin: Origin) -> tuple[Origin, str]:
    for key in value if isinstance(value, dict) else ():
        hint = suggestion(key, ["cases", "task", *DEFINITION_KEYS])
        if hint.startswith("Did") and key not in DEFINITION_KEYS:
            return origin.at(key), f'unknown key "{key}". {hint}'
    return origin, (
        "this is not a suite, and no suite uses it. Start it with `cases:` and a list of cases, "
        "or start its name or its folder's with _ to leave it out."
    )


def _first_keys(entries: Any) -> set[str]:
    return set(entries[0]) if isinstance(entries, list) and entries and isinstance(entries[0], dict) else set()


def _may_contain_cases(path: Path) -> bool:
    """Whether a file that is not named as a suite could hold cases. Backups, source code and the like cannot."""
    return path.suffix.lower() in _TEXT_SUFFIXES or bool(_MISSPELT_SUFFIX.fullmatch(path.suffix.lower()))


def _looks_like_cases(path: Path) -> bool:
    """Whether the file's start has both something to ask and something to expect, as keys or as columns."""
    try:
        with path.open("rb") as file:
            start = file.read(_BYTES_LOOKED_AT)
    except OSError:
        return False
    text = start.decode("ascii", "ignore").replace("\0", "").replace("\r", "\n")  # Keys are ASCII, in any encoding.
    if path.suffix.lower() == ".md":  # Prose may show a case. Only front matter would be one, with the body as input.
        front_matter = re.match(r"(?s)\s*---(.*?)\n---", text)
        return bool(front_matter and _EXPECTS.search(front_matter[1]))
    return bool((_ASKS.search(text) and _EXPECTS.search(text)) or (_HAS_ID.search(text) and _HAS_CHECKS.search(text)))
