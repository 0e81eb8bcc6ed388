"""Which of the loaded cases a run takes on."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from aes.cases.load import select
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.text import digest, dumps
from aes.history.runs import not_passed
from aes.settings import Settings


class Filters(Struct, frozen=True):
    """What the command line says about which cases to run."""

    paths: Sequence[Path] = ()
    tags: Sequence[str] = ()
    keywords: Sequence[str] = ()
    last_failed: bool = False
    shard: tuple[int, int] | None = None
    watch: bool = False
    """The cases that did not last pass come first."""

    def has_every_file(self, settings: Settings) -> bool:
        return all(path.resolve() == (settings.root / settings.cases).resolve() for path in self.paths)

    def keeps_every_case(self, settings: Settings) -> bool:
        return self.has_every_file(settings) and not (self.tags or self.keywords or self.last_failed or self.shard)


class Selection(Struct, frozen=True):
    cases: Sequence[Case]
    positions: Sequence[int]
    """Each case's place among all that were loaded."""
    filtered: bool = False
    """A filter other than the shard left some out."""
    digest: str = ""
    """For a shard, of the cases that all the shards divide among them."""

    def __iter__(self) -> Iterator[tuple[int, Case]]:
        return zip(self.positions, self.cases, strict=True)


def select_cases(loaded: Sequence[Case], filters: Filters, settings: Settings) -> Selection:
    if not any(astuple(filters)):
        return Selection(loaded, range(len(loaded)))
    keys = {case.key for case in select(loaded, filters.tags, filters.keywords)}
    if filters.last_failed:
        # With nothing left to mend, everything runs: an empty run would prove nothing.
        keys = not_passed(keys, settings) or keys
    filtered = not filters.has_every_file(settings) or len(keys) < len(loaded)
    selection = ""
    if filters.shard:
        selection = digest(dumps([[case.key, case.fingerprint()] for case in loaded if case.key in keys]))
        index, shards = filters.shard
        keys = {key for key in keys if zlib.crc32("/".join(key).encode(errors="replace")) % shards == index - 1}
    positions = [position for position, case in enumerate(loaded) if case.key in keys]
    cases = [loaded[position] for position in positions]
    if filters.watch:
        with contextlib.suppress(AesError):  # There is no earlier run.
            failed = not_passed(keys, settings)
            cases.sort(key=lambda case: case.key not in failed)
    return Selection(cases, positions, filtered, selection)
