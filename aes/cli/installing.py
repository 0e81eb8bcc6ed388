"""The shell lines with which a workflow installs a project, and aes beside it."""

import json
import os
import re
import shlex
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any

from aes.core.errors import AesError
from aes.core.files import read_text, shown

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
