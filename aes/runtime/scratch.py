"""The project's `.aes/` folder, for what is never committed."""

from pathlib import Path


def scratch_folder(root: Path) -> Path:
    """Make it if need be, so that git ignores it. Raises `OSError` where that cannot be done."""
    folder = root / ".aes"
    if not folder.exists():
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n", "utf-8")
    return folder
