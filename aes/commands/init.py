"""`aes init`: a starter project, GitHub Actions workflows fitted to a project, and a skill for coding agents."""

import json
import posixpath
import re
import shlex
import sys
import tomllib
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import click

from aes.cases.schema import case_schema
from aes.core.errors import AesError
from aes.core.files import read_text, shown, write_text
from aes.core.text import JsonObject
from aes.settings import Settings, load_settings

_TEMPLATES = Path(__file__).parent / "templates"
_STARTER = ("aes.toml", "starter_agent.py", "cases/smoke.yaml")
_SKILL_PLACES = (".agents/skills/aes/SKILL.md", ".claude/skills/aes/SKILL.md")
"""Most coding agents look in the first, and Claude Code in the second."""
_WORKING_FOLDER = re.compile(r'working-directory: (".*")')
_DISTRIBUTION = "agent-eval-suite"
_VENV = '"$RUNNER_TEMP/venv"'
_USE_VENV = [f"source {_VENV}/bin/activate", 'echo "$VIRTUAL_ENV/bin" >> "$GITHUB_PATH"']


@click.command("init")
@click.option("--dir", "folder", type=click.Path(file_okay=False, path_type=Path), default=".", help="Where to write.")
@click.option("--github", is_flag=True, help="Also write the pull request, recording and nightly workflows.")
@click.option("--skill", is_flag=True, help="Also write a skill that teaches a coding agent to use aes.")
def command(folder: Path, github: bool, skill: bool) -> None:
    """Start a project that records and replays at once."""
    project = folder.resolve()
    settings = load_settings(start=project)
    if settings.file and settings.root == project:
        click.echo(f"Kept {settings.file}: this is an aes project already.")
    else:
        _write_missing(project, {name: read_text(_TEMPLATES / "starter" / name) for name in _STARTER})
        settings = load_settings(start=project)
    schema = project / "aes.schema.json"  # aes generates it, so it is the one file that is written over.
    write_text(schema, json.dumps(case_schema(), indent=1) + "\n")
    click.echo(f"Wrote {shown(schema)}")
    _mark_generated(project, settings.recordings_path.resolve())
    # A project that is in no git repository is taken to become the root of one.
    repository = next((above for above in (project, *project.parents) if (above / ".git").exists()), project)
    if github:
        _write_workflows(settings, repository)
    if skill:
        _write_missing(repository, dict.fromkeys(_SKILL_PLACES, read_text(_TEMPLATES / "skill/SKILL.md")))
    there = f"cd {folder} && " if folder != Path() else ""
    click.echo(f"\nNext: {there}aes record && aes baseline save && aes run")


def _write_missing(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        path = folder / name
        if path.exists():
            click.echo(f"Kept {shown(path)}, which exists.")
        else:
            write_text(path, text)
            click.echo(f"Wrote {shown(path)}")


def _mark_generated(project: Path, recordings: Path) -> None:
    """Have GitHub fold the recordings away in a pull request. What a person decided stays in view."""
    if not recordings.is_relative_to(project):
        return
    inside = recordings.relative_to(project).as_posix()
    path = project / ".gitattributes"
    lines = read_text(path).splitlines() if path.exists() else []
    if any(line.startswith(f"{_pattern(inside, '**')} ") and "linguist-generated" in line for line in lines):
        return
    is_generated = {"**": "true", "baseline.json": "false", "labels.json": "false"}
    lines += [f"{_pattern(inside, name)} linguist-generated={value}" for name, value in is_generated.items()]
    write_text(path, "\n".join(lines) + "\n")
    click.echo(f"Marked the recordings as generated in {shown(path)}")


def _pattern(folder: str, name: str) -> str:
    """Return a pattern of `.gitattributes`, in which the folder's own characters mean nothing special."""
    literal = re.sub(r"([\\*?\[!#])", r"\\\1", folder)
    pattern = f"{literal}/{name}"
    return json.dumps(pattern, ensure_ascii=False) if re.search(r'[\s"]', pattern) else pattern


def _write_workflows(settings: Settings, repository: Path) -> None:
    files = workflows(
        install_lines(settings.root, repository),
        folder=settings.root.relative_to(repository).as_posix(),
        recordings=settings.recordings,
        sets_trials=settings.trials is not None,
    )
    for name, ours in files.items():
        # `a/b` and `a-b` give one name. Keeping the other's file would leave this project without a gate.
        path = repository / name
        theirs = _WORKING_FOLDER.findall(read_text(path)) if path.exists() else []
        if theirs and _WORKING_FOLDER.findall(ours)[0] not in theirs:
            raise AesError(
                f"{shown(path)} is the workflow of the project in {theirs[0]}. Rename one of the two folders."
            )
    gate, recorder, _ = files
    if (repository / gate).exists() and "workflow_call" not in read_text(repository / gate):
        del files[recorder]  # GitHub would report it as invalid at every push.
        click.echo(f"Left out {recorder}, which needs a newer {gate}. Delete that file, and run this again.")
    _write_missing(repository, files)


def workflows(
    install: Sequence[str],
    *,
    folder: str = ".",
    recordings: str = "recordings",
    python: str = "",
    sets_trials: bool = False,
) -> dict[str, str]:
    """Return the text of each workflow, by its path in the repository: the gate, the recorder and the nightly.

    `install` holds shell lines. `folder` is the project's, from the repository's root, and `recordings` starts there.
    Whatever two projects of one repository could share by mistake carries the folder's name: the files, the check,
    the comment, the cache and the branch. Nights get a number of trials only where the project's settings give none.
    """
    slug = re.sub(r"\W+", "-", folder).strip("-")
    name = f"{slug}-aes" if slug else "aes"
    values = {
        "NAME": name,
        "CHECK": f"replay ({slug})" if slug else "replay",
        "FOLDER": _quoted_path(folder),
        "RECORDINGS": _quoted_path(folder, Path(recordings).as_posix()),
        "HISTORY": _quoted_path(folder, ".aes"),
        "TRIALS": "" if sets_trials else " --trials 3",
        "INSTALL": "\n          ".join(install),
        "PYTHON": python or "{}.{}".format(*sys.version_info),
    }
    return {
        f".github/workflows/{name}{suffix}": re.sub(
            "__([A-Z]+)__", lambda blank: values[blank[1]], read_text(_TEMPLATES / "github" / f"aes{suffix}")
        )
        for suffix in (".yml", "-record.yml", "-nightly.yml")
    }


def _quoted_path(*parts: str) -> str:
    return json.dumps(posixpath.normpath(posixpath.join(*parts)), ensure_ascii=False)


def install_lines(project: Path, repository: Path) -> list[str]:
    """Return the shell lines that install a project and aes, to be run in the project's folder.

    They follow the nearest list of dependencies, there or above it.
    """
    folders = [folder for folder in (project, *project.parents) if folder.is_relative_to(repository)]
    for index, folder in enumerate(folders):
        pyproject = _read_pyproject(folder)
        as_package = folder != project or _needs_building(folder, pyproject)
        # A member of a uv workspace has its lock file further up.
        has_uv_lock = any((above / "uv.lock").is_file() for above in folders[index:])
        installer = "pip"
        if (folder / "poetry.lock").is_file() or "poetry" in pyproject.get("tool", {}):
            install = "poetry install" if as_package else "poetry install --no-root"
            lines = ["pipx install poetry", f"python -m venv {_VENV}", *_USE_VENV, install]
        elif "project" in pyproject and has_uv_lock:
            sync = "uv sync --locked" if as_package else "uv sync --locked --no-install-project"
            lines = ["pipx install uv", f"UV_PROJECT_ENVIRONMENT={_VENV} {sync}", *_USE_VENV]
            installer = "uv pip"
        elif (folder / "requirements.txt").is_file():
            lines = ["pip install -r requirements.txt"]
        elif "project" in pyproject and as_package:
            lines = ["pip install -e ."]
        elif "project" in pyproject:
            lines = ["pipx install uv", "uv pip install --system -r pyproject.toml"]
        else:
            continue
        go_there = ["cd " + "/".join([".."] * index)] if index else []
        return [*go_there, *lines, _install_aes(installer)]
    return ["if [ -f requirements.txt ]; then pip install -r requirements.txt; fi", _install_aes("pip")]


def _read_pyproject(folder: Path) -> JsonObject:
    path = folder / "pyproject.toml"
    try:
        return tomllib.loads(read_text(path)) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise AesError(f"{shown(path)}: not valid TOML: {error}. Mend it, as it says what to install.") from None


def _needs_building(folder: Path, pyproject: JsonObject) -> bool:
    """Whether the project must be installed as a package.

    aes imports a flat project from its folder, and building one fails: `cases` and `recordings` look like packages.
    """
    tools = pyproject.get("tool", {})
    names_its_packages = (
        "setuptools" in tools or "build" in tools.get("hatch", {}) or "packages" in tools.get("poetry", {})
    )
    return names_its_packages or (folder / "src").is_dir()


def _install_aes(installer: str) -> str:
    """Return the line that installs aes, unless the project has. Never by name: aes is in no package index."""
    if requirement := _own_requirement():
        return f"command -v aes || {installer} install {shlex.quote(requirement)}"
    message = f'::error::aes is not installed. Add "{_DISTRIBUTION} @ git+URL" to the dependencies.'
    return f"command -v aes || {{ echo {shlex.quote(message)}; exit 1; }}"


def _own_requirement() -> str | None:
    """Return the commit that this aes was installed from (PEP 610), if a runner could reach it."""
    try:
        origin = json.loads(metadata.distribution(_DISTRIBUTION).read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    if "vcs_info" not in origin or origin["url"].startswith("file:"):
        return None
    without_password = re.sub(r"^(https?://)[^/]*@", r"\1", origin["url"])
    source = origin["vcs_info"]
    return f"{_DISTRIBUTION} @ {source['vcs']}+{without_password}@{source['commit_id']}"
