"""The files that `aes init` writes."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from aes.cases.schema import case_schema
from aes.cli.github import repository_of, workflows
from aes.cli.installing import install_lines
from aes.core.errors import AesError
from aes.core.files import read_text, shown, write_text
from aes.settings import load_settings

_TEMPLATES = Path(__file__).parent / "templates" / "starter"
_STARTER = ("aes.toml", "starter_agent.py", "cases/smoke.yaml")
_WORKING_FOLDER = re.compile(r'working-directory: (".*")')


def write_project(folder: Path, *, github: bool) -> Iterator[str]:
    """Yields a line for each file. Only the schema, which aes generates, is ever written over."""
    project = folder.resolve()
    settings = load_settings(start=project)
    is_a_project_already = bool(settings.file) and settings.root == project
    if is_a_project_already:
        recordings = settings.recordings
        yield f"Kept {settings.file}: this is an aes project already."
    else:
        recordings = "recordings"
        yield from _write_missing(project, {name: (_TEMPLATES / name).read_text(encoding="utf-8") for name in _STARTER})

    schema = project / "aes.schema.json"
    write_text(schema, json.dumps(case_schema(), indent=1) + "\n")
    yield f"Wrote {shown(schema)}"
    yield from _mark_generated(project, recordings)

    if github:
        repository = repository_of(project)
        inside = project.relative_to(repository).as_posix()
        files = workflows(install_lines(project, repository), folder=inside, recordings=recordings)
        for name, text in files.items():
            _refuse_anothers_workflow(repository / name, text)
        yield from _write_missing(repository, files)


def _refuse_anothers_workflow(path: Path, ours: str) -> None:
    """`a/b` and `a-b` give one name. Keeping the other's file would leave this project without a gate."""
    theirs = _WORKING_FOLDER.findall(read_text(path)) if path.exists() else []
    if theirs and _WORKING_FOLDER.findall(ours)[0] not in theirs:
        raise AesError(f"{shown(path)} is the workflow of the project in {theirs[0]}. Rename one of the two folders.")


def _write_missing(folder: Path, files: Mapping[str, str]) -> Iterator[str]:
    for name, text in files.items():
        path = folder / name
        if path.exists():
            yield f"Kept {shown(path)}, which exists."
        else:
            write_text(path, text)
            yield f"Wrote {shown(path)}"


def _mark_generated(project: Path, recordings: str) -> Iterator[str]:
    """GitHub folds generated files away in a pull request. What a person decided stays in view."""
    folder = (project / recordings).resolve()
    if not folder.is_relative_to(project):
        return
    inside = folder.relative_to(project).as_posix()
    rules = {
        _pattern(inside, "**"): "linguist-generated=true",
        _pattern(inside, "baseline.json"): "linguist-generated=false",
        _pattern(inside, "labels.json"): "linguist-generated=false",
    }
    path = project / ".gitattributes"
    lines = read_text(path).splitlines() if path.exists() else []
    is_settled = any(line.startswith(f"{_pattern(inside, '**')} ") and "linguist-generated" in line for line in lines)
    if not is_settled:
        lines += [f"{pattern} {attribute}" for pattern, attribute in rules.items()]
        write_text(path, "\n".join(lines) + "\n")
        yield f"Marked the recordings as generated in {shown(path)}"


def _pattern(folder: str, name: str) -> str:
    """A pattern of `.gitattributes`, in which the folder's own characters mean nothing special."""
    literal = re.sub(r"([\\*?\[!#])", r"\\\1", folder)
    pattern = f"{literal}/{name}"
    return json.dumps(pattern, ensure_ascii=False) if re.search(r'[\s"]', pattern) else pattern
