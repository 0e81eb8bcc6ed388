"""Finding case files, and choosing cases from them."""

import fnmatch
from collections.abc import Iterator, Sequence
from pathlib import Path

from aes.data.case import Case
from aes.data.result import Key
from aes.document import Document
from aes.errors import AesError, InvalidInput, Problem
from aes.files import shown
from aes.judge.plan import Planner
from aes.settings import Settings
from aes.suite.native import read_suite

SUFFIXES = (".yaml", ".yml", ".json")


def load(paths: Sequence[Path], settings: Settings, planner: Planner) -> list[Case]:
    """The cases in these files and folders, or in the project's. Raises `InvalidInput` with every mistake."""
    problems = [settings.problem(*mistake) for mistake in planner.policies(settings.policies)[1]]
    cases: dict[Key, Case] = {}
    for path in dict.fromkeys(_files(paths or [settings.root / settings.cases], problems)):
        try:
            document = Document(path)
            if not document.values:
                problems.append(Problem("the file is empty. Add `cases:`, or remove it.", document.file))
            for case in read_suite(document, suite_name(path, settings), planner, problems):
                if (first := cases.setdefault(case.key, case)) is not case:
                    message = f'the id "{case.id}" is already used at {first.file}:{first.line}. Rename one.'
                    problems.append(Problem(message, case.file, case.line))
        except InvalidInput as error:
            problems += error.problems
    if problems:
        raise InvalidInput(sorted(problems, key=lambda problem: (problem.file, problem.line or 0)))
    return list(cases.values())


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


def _files(paths: Sequence[Path], problems: list[Problem]) -> Iterator[Path]:
    for given in paths:
        path = given.resolve()
        if path.is_dir():
            files = [
                file
                for file in sorted(path.rglob("*"))
                if file.suffix.lower() in SUFFIXES
                and file.is_file()
                and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
            ]
            if not files:
                problems.append(
                    Problem("there are no case files in this folder. Add one, or run: aes init", shown(path))
                )
            yield from files
        elif path.exists():
            yield path
        else:
            problems.append(Problem("there is no such file or folder. Check the path, or run: aes init", shown(path)))
