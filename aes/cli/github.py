"""The two GitHub Actions workflows, fitted to a project."""

import json
import re
import shlex
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

_TEMPLATES = Path(__file__).parent / "templates" / "github"
_DISTRIBUTION = "agent-eval-suite"
_PROJECT = (
    "if [ -f requirements.txt ]; then pip install -r requirements.txt; "
    "elif [ -f pyproject.toml ]; then pip install .; fi"
)
_MISSING = (
    "command -v aes || { echo '::error::aes is not installed. "
    f'Add "{_DISTRIBUTION} @ git+URL" to the requirements.\'; exit 1; }}'
)


def workflows(recordings: str = "recordings", install: Sequence[str] = (), python: str = "") -> dict[str, str]:
    """The text of each file, by its path in the repository. `install` holds shell lines."""
    values = {
        "RECORDINGS": json.dumps(Path(recordings).as_posix(), ensure_ascii=False),
        "INSTALL": "\n          ".join(install or (_PROJECT, _install_aes())),
        "PYTHON": python or "{}.{}".format(*sys.version_info),
    }
    return {
        f".github/workflows/{path.name}": re.sub("__([A-Z]+)__", lambda m: values[m[1]], path.read_text("utf-8"))
        for path in sorted(_TEMPLATES.glob("*.yml"))
    }


def _install_aes() -> str:
    """From the commit that this aes came from (PEP 610). Never by name: aes is in no package index."""
    try:
        origin = json.loads(metadata.distribution(_DISTRIBUTION).read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return _MISSING
    if "vcs_info" not in origin or origin["url"].startswith("file:"):
        return _MISSING
    url, source = re.sub(r"^(https?://)[^/]*@", r"\1", origin["url"]), origin["vcs_info"]
    requirement = f"{_DISTRIBUTION} @ {source['vcs']}+{url}@{source['commit_id']}"
    return f"command -v aes || pip install {shlex.quote(requirement)}"
