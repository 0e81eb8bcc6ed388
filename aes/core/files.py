"""Reading and writing the project's files, and its scratch folder and locks."""

import atexit
import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from aes.core.errors import AesError, InvalidInput

MAX_FILE_BYTES = 256 * 2**20

_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04")
"""How gzip and zip files begin."""
_dry_run_texts: dict[Path, str] = {}


def shown(path: Path) -> str:
    """The path as the user would type it from the working folder."""
    path = path.absolute()
    here = Path.cwd()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def exists(path: Path) -> bool:
    """Whether there is such a file. Raises `OSError` for a locked folder, where Python 3.14's `Path.exists` says no."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """The text of a UTF-8 file, with or without a byte order mark, in any line ending.

    Raises `InvalidInput` where the file cannot be read, is not UTF-8 or has more than `limit` bytes.
    """
    if _dry_run_texts and path in _dry_run_texts:
        return _dry_run_texts[path]
    try:
        if path.stat().st_size <= limit:
            return path.read_text(encoding="utf-8-sig")
        message = f"the file is larger than the limit of {limit // 2**20} MB. Split it."
    except UnicodeDecodeError as error:
        if not error.object.startswith(_ARCHIVES):
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InvalidInput.at(
                shown(path), "the file is not UTF-8 text. Save it with the UTF-8 encoding.", line
            ) from None
        message = "the file is compressed, or a workbook, and not text. Unpack it, or export it as text."
    except OSError as error:
        message = f"cannot read the file: {error.strerror}."
    raise InvalidInput.at(shown(path), message)


@contextlib.contextmanager
def as_if_written(texts: Mapping[Path, str]) -> Iterator[None]:
    """For a dry run: inside this, `read_text` gives these texts, and the files stay as they are."""
    _dry_run_texts.update(texts)
    try:
        yield
    finally:
        _dry_run_texts.clear()


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Replace a file in one step, so that a crash leaves either the old one or the new one.

    The text may come in pieces. Missing folders are made. Raises `AesError` where the file cannot be written.
    """
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines([text] if isinstance(text, str) else text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise AesError(
            f"{shown(path)}: cannot write the file: {error.strerror}. "
            "Check the folder's permissions and the free space."
        ) from None


def scratch_folder(root: Path) -> Path:
    """Return the project's `.aes/` folder, made if need be so that git ignores it. Raises `OSError`."""
    folder = root / ".aes"
    if not folder.exists():
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n", "utf-8")
    return folder


@contextlib.contextmanager
def locked(root: Path) -> Iterator[None]:
    """Take the project's lock, which one process has at a time. Where none can be made, go ahead without it."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(scratch_folder(root) / "shared.lock"))
        yield


def first_bytes(path: Path) -> bytes:
    """The start of a file, to tell what kind it is. Empty for anything that is not a file that can be read."""
    try:
        with open(path if path.is_file() else os.devnull, "rb") as file:
            return file.read(4096)
    except OSError:
        return b""


_own_folders: dict[int, Path] = {}


def own_folder() -> Path:
    """Return a temporary folder that lasts as long as this process. A fork has one of its own."""
    if os.getpid() not in _own_folders:
        _own_folders[os.getpid()] = Path(tempfile.mkdtemp(prefix="aes-"))
        atexit.register(remove_own_folder)
    return _own_folders[os.getpid()]


def remove_own_folder() -> None:
    if folder := _own_folders.pop(os.getpid(), None):
        shutil.rmtree(folder, ignore_errors=True)
