"""The project's `.aes/` folder, for what is never committed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def scratch_folder(root: Path) -> Path:
    """Make it if need be, so that git ignores it. Raises `OSError` where that cannot be done."""
    folder = root / ".aes"
    if not folder.exists():
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n", "utf-8")
    return folder


@contextlib.contextmanager
def locked(root: Path, name: str) -> Iterator[None]:
    """One process of the project at a time. Where no lock can be made, the work goes ahead without one."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(scratch_folder(root) / f"{name}.lock"))
        yield
