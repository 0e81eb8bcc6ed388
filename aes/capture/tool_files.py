"""What marked tools do to a trial's workspace and to temporary files: noted while they run, and repeated in replay.

A call's effect on the workspace is `{"number": N, "changes": […]}`, where N counts the calls that changed something,
as they end. Each change has a `path`, and one of `text`, `bytes` (a character for each), `link`, `folder` and
`deleted`. So all of it is text, in which redaction finds secrets and the workspace's own path.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import os
import re
import shutil
import stat
import tempfile
import threading
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import Struct, field

from aes.core.text import JsonObject, walk
from aes.core.values import Unrecordable
from aes.core.workspace import within
from aes.redaction.redactor import HIDDEN, Redactor, unpacked

LIMIT = 5 * 2**20
"""The most bytes in all the files that one call makes or changes."""
_IGNORED = "__pycache__"
_SETTLED = 2 * 10**9
"""Nanoseconds after which a file can no longer change and keep its time."""


class _Entry(Struct, frozen=True):
    kind: str
    """`file`, `link` or `folder`."""
    mode: int = 0
    content: str = ""
    """A digest of a file, or where a link leads."""
    text: str = ""
    """For a text file, a digest that is the same on any machine."""


class RunningCall(Struct, eq=False):
    """The workspace as a running call found it."""

    before: dict[str, _Entry]
    changed_meanwhile: set[str] = field(default_factory=set)
    """The paths in the effects of calls that ended meanwhile."""


class ToolFiles:
    """Finds and repeats the changes in one trial's workspace.

    Calls that run side by side each keep every change made while they ran. In replay, the last to end wins.
    """

    def __init__(self, root: Path, redactor: Redactor) -> None:
        self._root = root
        self._redactor = redactor
        self._lock = threading.Lock()
        self._read_once = functools.cache(self._read)
        self._running: list[RunningCall] = []
        self._alone: RunningCall | None = None
        """The call beside which no other has run."""
        self._effects = 0
        self._last_effects: dict[str, tuple[int, _Entry | None]] = defaultdict(lambda: (0, None))
        """For each path, the number of the last effect on it, and how that left it."""

    def begin(self) -> RunningCall:
        with self._lock:
            call = RunningCall(dict(self._walk()))
            self._alone = None if self._running else call
            self._running.append(call)
            return call

    def end(self, call: RunningCall) -> JsonObject | None:
        """Return what changed since `begin`, or None. Raises `Unrecordable`."""
        with self._lock:
            self._running.remove(call)
            after = dict(self._walk())
            changed = {path for path in call.before | after if call.before.get(path) != after.get(path)}
            paths = sorted(changed | call.changed_meanwhile)
            if not paths:
                return None
            try:
                self._check_size([path for path in paths if path in after])
                changes = [self._change(path, after.get(path), call) for path in paths]
            except OSError as error:
                raise Unrecordable(f"a file cannot be read: {error}") from None
            self._effects += 1
            self._last_effects.update((path, (self._effects, after.get(path))) for path in paths)
            for other in self._running:
                other.changed_meanwhile.update(paths)
            return {"number": self._effects, "changes": changes}

    def apply(self, effect: JsonObject) -> None:
        """Repeat an effect. Raises `Unrecordable` if the workspace is not as the call found it, or a change fails."""
        number = effect["number"]
        with self._lock:
            for change in effect["changes"]:
                path = change["path"]
                if "was" not in change and self._last_effects[path][0] > number:
                    continue  # A call that ran side by side with this one, and ended later, has set the path.
                try:
                    self._apply(change)
                except OSError as error:
                    raise Unrecordable(f'"{path}" cannot be written: {error.strerror}') from None
                self._last_effects[path] = (number, self._entry(path))

    def _walk(self) -> Iterator[tuple[str, _Entry]]:
        for parent, folders, files in os.walk(self._root):
            folders[:] = [name for name in folders if name != _IGNORED]
            inside = Path(parent).relative_to(self._root)
            for path in (inside.joinpath(name).as_posix() for name in (*folders, *files)):
                if entry := self._entry(path):
                    yield path, entry

    def _entry(self, path: str) -> _Entry | None:
        """Return what is at a path. None for nothing, and for a socket, a pipe or a device."""
        place = os.path.join(self._root, path)
        with contextlib.suppress(OSError):
            found = os.lstat(place)
            mode = found.st_mode & 0o777
            match stat.S_IFMT(found.st_mode):
                case stat.S_IFLNK:
                    return _Entry("link", content=os.readlink(place))
                case stat.S_IFDIR:
                    return _Entry("folder", mode)
                case stat.S_IFREG:
                    is_settled = time.time_ns() - max(found.st_ctime_ns, found.st_mtime_ns) > _SETTLED
                    read = self._read_once if is_settled else self._read
                    return read(place, mode, found.st_size, f"{found.st_ino} {found.st_mtime_ns} {found.st_ctime_ns}")
        return None

    def _read(self, place: str, mode: int, size: int, version: str) -> _Entry:
        """Return a file's entry. `version` changes when the file does, and stands for a large one's content."""
        if size > LIMIT:
            return _Entry("file", mode, f"{size} {version}")
        content = Path(place).read_bytes()
        anywhere = content.replace(os.fsencode(self._root), b"").replace(b"\r\n", b"\n")
        return _Entry("file", mode, _digest(content), "" if _as_text(content) is None else _digest(anywhere))

    def _check_size(self, paths: list[str]) -> None:
        sizes = {path: (self._root / path).lstat().st_size for path in paths}
        if sum(sizes.values()) > LIMIT:
            raise Unrecordable(
                f'they come to more than {LIMIT >> 20} MB, and the largest is "{max(sizes, key=sizes.__getitem__)}". '
                "Install and build in the workspace's `setup`, or outside the workspace"
            )

    def _change(self, path: str, entry: _Entry | None, call: RunningCall) -> JsonObject:
        change: JsonObject = {"path": path}
        match entry:
            case None:
                change["deleted"] = True
            case _Entry(kind="link"):
                change["link"] = entry.content
            case _Entry(kind="folder"):
                change |= {"folder": True, "mode": f"{entry.mode:o}"}
            case _:
                change |= {"mode": f"{entry.mode:o}"} | _content(self._root / path, path, self._redactor)
        if call is self._alone and (was := self._describe(path, call.before.get(path))):
            change["was"] = was
        return change

    def _describe(self, path: str, entry: _Entry | None) -> str:
        """Describe what a call found at a path. Empty for git's files and binary ones, which differ on every run."""
        if ".git" in path.split("/") or (entry and not entry.text):
            return ""
        if entry is None:
            return "absent"
        # In replay, what an earlier call wrote may hold redacted text.
        number, as_left = self._last_effects[path]
        return f"as number {number} left it" if entry == as_left else entry.text

    def _apply(self, change: JsonObject) -> None:
        path = change["path"]
        name = PurePosixPath(path)
        if "deleted" in change and self._is_under_a_file_or_link(name):
            return
        folder = within(self._root, str(name.parent))
        if folder is None or name.name in ("", "..") or (folder / name.name).parent != folder:
            raise Unrecordable(f'"{path}" leads out of the workspace')
        place = folder / name.name
        now = self._entry(path)
        is_gone_already = now is None and "deleted" in change
        if "was" in change and not is_gone_already and change["was"] != self._describe(path, now):
            raise Unrecordable(f'"{path}" is no longer as the tool found it')
        kind = now.kind if now else ""
        # A program may have the file open, so it stays the same file, unless it has another name too.
        is_own_file = kind == "file" and place.stat().st_nlink == 1
        if kind == "folder" and "folder" not in change:
            shutil.rmtree(place)
        elif kind != "folder" and not (is_own_file and ("text" in change or "bytes" in change)):
            place.unlink(missing_ok=True)
        if "deleted" not in change:
            folder.mkdir(parents=True, exist_ok=True)
            _make(place, change)

    def _is_under_a_file_or_link(self, name: PurePosixPath) -> bool:
        """Whether the folder that held the path has been replaced. Whatever a link leads to is then not meant."""
        parents = (self._entry(str(parent)) for parent in name.parents[:-1])
        return any(entry and entry.kind != "folder" for entry in parents)


FILES: ContextVar[ToolFiles | None] = ContextVar("aes_tool_files", default=None)
"""Set in a trial that has a workspace."""


def _make(place: Path, change: JsonObject) -> None:
    if "link" in change:
        place.symlink_to(change["link"])
    elif "folder" in change:
        place.mkdir(exist_ok=True)
        place.chmod(int(change["mode"], 8) & 0o777 | stat.S_IRWXU)  # What it holds is still to be written.
    else:
        if place.exists():
            place.chmod(stat.S_IRUSR | stat.S_IWUSR)
        place.write_bytes(_bytes_of(change))
        place.chmod(int(change["mode"], 8) & 0o777)


def _content(place: Path, name: str, redactor: Redactor) -> JsonObject:
    """Return a file's `text` or `bytes`. Raises `Unrecordable` if it holds what redaction would not find in those."""

    def times_hidden(text: str) -> int:
        return len(HIDDEN.findall(redactor.text(text))) - len(HIDDEN.findall(text))

    content = place.read_bytes()
    if (text := _as_text(content)) is not None:
        return {"text": text}
    stored = content.decode("latin-1")
    has_other_letters = times_hidden(content.decode(errors="replace")) > times_hidden(stored)
    if has_other_letters or any(map(times_hidden, _texts_inside(content))):
        raise Unrecordable(
            f'"{name}" holds a secret, or text that `redact` matches, in a form in which it cannot be hidden. '
            "Keep that out of the files that a marked tool writes"
        )
    return {"bytes": stored}


def _bytes_of(change: JsonObject) -> bytes:
    return bytes(change["text"].encode() if "text" in change else change["bytes"].encode("latin-1", "replace"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _as_text(content: bytes) -> str | None:
    try:
        return None if b"\0" in content else content.decode()
    except UnicodeDecodeError:
        return None


def _texts_inside(content: bytes) -> Iterator[str]:
    """Yield a binary file's texts in forms that a search of its bytes would miss: UTF-16, compressed or zipped."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        yield content.decode("utf-16", "replace")
    yield unpacked(content).decode(errors="replace")
    with contextlib.suppress(zlib.error):  # As git stores an object.
        yield zlib.decompressobj().decompress(content, 10 * LIMIT).decode(errors="replace")
    with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(content)) as archive:
        room = 10 * LIMIT
        for name in archive.namelist():
            with archive.open(name) as member:
                inner = member.read(room)
            room -= len(inner)
            yield inner.decode(errors="replace")


class TemporaryFiles:
    """The files and folders of the `tempfile` module that the arguments of one call name.

    Their names differ on every run, so the redactor gives each a placeholder. What counts is the text in them.
    """

    def __init__(self, arguments: Any, redactor: Redactor) -> None:
        folder = os.path.join(tempfile.gettempdir(), "")
        self._redactor = redactor
        self._paths: list[Path] = []
        for text in (text for _, text in walk(arguments) if isinstance(text, str) and folder in text):
            for path, stem in re.findall(rf"(({re.escape(folder)}[\w-]+)[\w./\\-]*)", text):
                has_placeholder = redactor.text(path) != path  # As a path in the project or the workspace has.
                if not has_placeholder and _is_made_up(stem, path):
                    names = (f"<aes:temporary:{'i' * number}>" for number in itertools.count(1))
                    redactor.add_path(next(name for name in names if redactor.restore(name) == name), stem)
                if redactor.text(path).startswith("<aes:temporary:"):
                    self._paths.append(Path(path))
        self._before = self._read()

    def texts(self) -> list[str]:
        """Return the text in each file that was named itself, as the call found it."""
        named = [content for path, content in self._before.items() if path in self._paths and b"\0" not in content]
        return [content.decode(errors="replace") for content in named]

    def changes(self) -> list[JsonObject]:
        """Return the `path`, and the `text` or `bytes`, of each file written since. Raises `Unrecordable`."""
        changed = {path: content for path, content in self._read().items() if content != self._before.get(path)}
        if sum(map(len, changed.values())) > LIMIT:
            raise Unrecordable(f"they are larger than the limit of {LIMIT // 2**20} MB")
        return [{"path": str(path)} | _content(path, path.name, self._redactor) for path in changed]

    def apply(self, changes: Iterable[JsonObject]) -> None:
        for change in changes:
            path = Path(os.path.normpath(change["path"]))
            if not any(map(path.is_relative_to, self._paths)):
                raise Unrecordable(f"it wrote {path}, which it is not given")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_bytes_of(change))

    def _read(self) -> dict[Path, bytes]:
        files = (file for path in self._paths for file in (path, *sorted(path.rglob("*"))))
        return {file: file.read_bytes() for file in files if file.is_file()}


def _is_made_up(stem: str, path: str) -> bool:
    """Whether `tempfile` chose a name. With a prefix of the user's, that shows in its being private."""
    top = Path(stem + re.split(r"[/\\]", path.removeprefix(stem))[0])
    is_private = top.exists() and not top.stat().st_mode & 0o077
    return bool(re.search(r"[a-z0-9_]{8}" if is_private else r"^tmp[a-z0-9_]{8}", top.name))
