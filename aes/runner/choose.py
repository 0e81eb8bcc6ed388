"""Which of the loaded cases a run takes on."""

import sys
import zlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from aes.data.case import Case
from aes.data.result import Run, Source
from aes.data.verdict import Status
from aes.errors import AesError
from aes.files import shown
from aes.settings import Settings
from aes.store.runs import find_run
from aes.suite.load import select


class Choice(Struct, frozen=True):
    paths: Sequence[Path] = ()
    tags: Sequence[str] = ()
    keywords: Sequence[str] = ()
    last_failed: bool = False
    shard: tuple[int, int] | None = None


def choose(loaded: Sequence[Case], choice: Choice, settings: Settings) -> tuple[list[tuple[int, Case]], bool]:
    """The cases with their positions, and whether a filter other than the shard left any out."""
    if not any(astuple(choice)):
        return list(enumerate(loaded)), False
    keys = {case.key for case in select(loaded, choice.tags, choice.keywords)}
    if choice.last_failed:
        latest = find_run("latest", settings)
        # With nothing left to mend, everything runs: an empty run would prove nothing.
        keys = keys & {case.key for case in latest if case.status not in (Status.PASSED, Status.SKIPPED)} or keys
    whole = all(path.resolve() == (settings.root / settings.cases).resolve() for path in choice.paths)
    filtered = not whole or len(keys) < len(loaded)
    if choice.shard:
        index, shards = choice.shard
        keys = {key for key in keys if zlib.crc32("/".join(key).encode(errors="replace")) % shards == index - 1}
    return [(position, case) for position, case in enumerate(loaded) if case.key in keys], filtered


def run_to_resume(settings: Settings, source: Source, cases: Sequence[Case]) -> Run:
    """The latest run, if it is unfinished and its results still hold. Call this once the agents are imported."""
    run = find_run("latest", settings)
    if run.info.complete:
        raise AesError("the latest run finished, so there is nothing to resume. Leave out --resume.")
    if run.info.source is not source or run.info.settings.get("mode") != settings.mode:
        raise AesError("the latest run had another source or --mode. Resume it with the command that began it.")
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    files = {name for name in modules if isinstance(name, str) and name.startswith(str(settings.root))}
    began = datetime.fromisoformat(run.info.started).timestamp() + 1
    for path in map(Path, filter(None, {*files, settings.file, *(case.file for case in cases)})):
        if path.is_file() and path.stat().st_mtime > began:
            raise AesError(f"{shown(path)} has changed since that run began, so its results no longer hold. Run anew.")
    return run
