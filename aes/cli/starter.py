"""The files of a new project."""

import json
from collections.abc import Iterator
from pathlib import Path

from aes.runtime.files import shown, write_text
from aes.settings import load_settings
from aes.suite.schema import case_schema

_TEMPLATES = Path(__file__).parent / "templates" / "starter"
_STARTER = ("aes.toml", "starter_agent.py", "cases/smoke.yaml")
_SCHEMA = "aes.schema.json"


def write_project(folder: Path, *, github: bool) -> Iterator[str]:
    """Yields a line for each file. Only the schema, which aes generates, is ever written over."""
    settings = load_settings(start=folder)
    is_new = not (settings.file and settings.root == folder.resolve())
    files = {name: (_TEMPLATES / name).read_text(encoding="utf-8") for name in _STARTER if is_new}
    if not is_new:
        yield f"Kept {settings.file}: this is an aes project already."
    files[_SCHEMA] = json.dumps(case_schema(), indent=1) + "\n"
    if github:
        from aes.cli.github import workflows

        files |= workflows(settings.recordings if not is_new else "recordings")
    for name, text in files.items():
        path = folder / name
        if path.exists() and name != _SCHEMA:
            yield f"Kept {shown(path)}, which exists."
        else:
            write_text(path, text)
            yield f"Wrote {shown(path)}"
