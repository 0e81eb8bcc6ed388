import json
import os
import posixpath
import re
import shlex
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from aes.cases.schema import case_schema
from aes.core.errors import AesError
from aes.core.files import read_text, shown, write_text
from aes.settings import load_settings


@click.command("init")
@click.option("--dir", "folder", type=click.Path(file_okay=False, path_type=Path), default=".", help="Where to write.")
@click.option("--github", is_flag=True, help="Also write the pull request and nightly workflows.")
def command(folder: Path, github: bool) -> None:
    """Start a project that records and replays at once."""

    for line in write_project(folder, github=github):
        click.echo(line)
    there = f"cd {folder} && " if folder != Path() else ""
    click.echo(f"\nNext: {there}aes record && aes run && aes baseline save")


_TEMPLATES = Path(__file__).parent / "templates"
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
        yield from _write_missing(
            project, {name: (_TEMPLATES / "starter" / name).read_text(encoding="utf-8") for name in _STARTER}
        )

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


def repository_of(project: Path) -> Path:
    """The root of the git repository that holds a project. One that is in none is taken to become a root."""
    return next((folder for folder in (project, *project.parents) if (folder / ".git").exists()), project)


def workflows(
    install: Sequence[str], *, folder: str = ".", recordings: str = "recordings", python: str = ""
) -> dict[str, str]:
    """The text of each file, by its path in the repository.

    `install` holds shell lines. `folder` is the project's, from the repository's root, and `recordings` starts there.
    Whatever two projects of one repository could share by mistake carries the folder's name: the files, the check,
    the comment, the cache and the branch.
    """
    slug = re.sub(r"\W+", "-", folder).strip("-")
    name = f"{slug}-aes" if slug else "aes"
    values = {
        "NAME": name,
        "CHECK": f"replay ({slug})" if slug else "replay",
        "FOLDER": _quoted_path(folder),
        "RECORDINGS": _quoted_path(folder, Path(recordings).as_posix()),
        "HISTORY": _quoted_path(folder, ".aes"),
        "INSTALL": "\n          ".join(install),
        "PYTHON": python or "{}.{}".format(*sys.version_info),
    }

    def filled(template: str) -> str:
        text = (_TEMPLATES / "github" / template).read_text(encoding="utf-8")
        return re.sub("__([A-Z]+)__", lambda blank: values[blank[1]], text)

    return {
        f".github/workflows/{name}.yml": filled("aes.yml"),
        f".github/workflows/{name}-nightly.yml": filled("aes-nightly.yml"),
    }


def _quoted_path(*parts: str) -> str:
    return json.dumps(posixpath.normpath(posixpath.join(*parts)), ensure_ascii=False)


_DISTRIBUTION = "agent-eval-suite"
_VENV = '"$RUNNER_TEMP/venv"'
_USE_VENV = [f"source {_VENV}/bin/activate", 'echo "$VIRTUAL_ENV/bin" >> "$GITHUB_PATH"']


def install_lines(project: Path, repository: Path) -> list[str]:
    """Lines to run in the project's folder. They follow the nearest list of dependencies, there or above it."""
    folders = [folder for folder in (project, *project.parents) if folder.is_relative_to(repository)]
    for index, folder in enumerate(folders):
        pyproject = _read_pyproject(folder)
        # A member of a uv workspace has its lock file further up.
        has_uv_lock = any((above / "uv.lock").is_file() for above in folders[index:])
        as_package = folder != project or _needs_building(folder, pyproject)
        is_poetry = (folder / "poetry.lock").is_file() or "poetry" in pyproject.get("tool", {})
        has_requirements = (folder / "requirements.txt").is_file()
        if "project" in pyproject and has_uv_lock and not is_poetry:
            lines = _with_uv(as_package)
        elif is_poetry:
            lines = _with_poetry(as_package)
        elif has_requirements:
            lines = ["pip install -r requirements.txt", _install_aes("pip")]
        elif "project" in pyproject:
            lines = _with_pip(as_package)
        else:
            continue
        if folder != project:
            lines.insert(0, f"cd {Path(os.path.relpath(folder, project)).as_posix()}")
        return lines
    return ["if [ -f requirements.txt ]; then pip install -r requirements.txt; fi", _install_aes("pip")]


def _read_pyproject(folder: Path) -> dict[str, Any]:
    path = folder / "pyproject.toml"
    try:
        return tomllib.loads(read_text(path)) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise AesError(f"{shown(path)}: not valid TOML: {error}. Mend it, as it says what to install.") from None


def _needs_building(folder: Path, pyproject: dict[str, Any]) -> bool:
    """aes imports a flat project from its folder. Building one fails: `cases` and `recordings` pass for packages."""
    tools = pyproject.get("tool", {})
    names_its_packages = (
        "setuptools" in tools or "build" in tools.get("hatch", {}) or "packages" in tools.get("poetry", {})
    )
    return names_its_packages or (folder / "src").is_dir()


def _with_uv(as_package: bool) -> list[str]:
    sync = "uv sync --locked" if as_package else "uv sync --locked --no-install-project"
    return ["pipx install uv", f"UV_PROJECT_ENVIRONMENT={_VENV} {sync}", *_USE_VENV, _install_aes("uv pip")]


def _with_poetry(as_package: bool) -> list[str]:
    install = "poetry install" if as_package else "poetry install --no-root"
    return ["pipx install poetry", f"python -m venv {_VENV}", *_USE_VENV, install, _install_aes("pip")]


def _with_pip(as_package: bool) -> list[str]:
    if as_package:
        return ["pip install -e .", _install_aes("pip")]
    return ["pipx install uv", "uv pip install --system -r pyproject.toml", _install_aes("pip")]


def _install_aes(installer: str) -> str:
    """Unless the project has brought it. Never by name: aes is in no package index."""
    if requirement := _own_requirement():
        return f"command -v aes || {installer} install {shlex.quote(requirement)}"
    message = f'::error::aes is not installed. Add "{_DISTRIBUTION} @ git+URL" to the dependencies.'
    return f"command -v aes || {{ echo {shlex.quote(message)}; exit 1; }}"


def _own_requirement() -> str | None:
    """The commit that this aes was installed from (PEP 610), if a runner could reach it."""
    try:
        origin = json.loads(metadata.distribution(_DISTRIBUTION).read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    if "vcs_info" not in origin or origin["url"].startswith("file:"):
        return None
    without_password = re.sub(r"^(https?://)[^/]*@", r"\1", origin["url"])
    source = origin["vcs_info"]
    return f"{_DISTRIBUTION} @ {source['vcs']}+{without_password}@{source['commit_id']}"
