"""The two GitHub Actions workflows, fitted to a project."""

import json
import posixpath
import re
import sys
from collections.abc import Sequence
from pathlib import Path

_TEMPLATES = Path(__file__).parent / "templates" / "github"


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
        text = (_TEMPLATES / template).read_text(encoding="utf-8")
        return re.sub("__([A-Z]+)__", lambda blank: values[blank[1]], text)

    return {
        f".github/workflows/{name}.yml": filled("aes.yml"),
        f".github/workflows/{name}-nightly.yml": filled("aes-nightly.yml"),
    }


def _quoted_path(*parts: str) -> str:
    return json.dumps(posixpath.normpath(posixpath.join(*parts)), ensure_ascii=False)
