"""`aes import`: other systems' logs and traces as cases.

    files → entries.py → one of SOURCES → Conversation → writing.py

A source is a module with `NAME`, `recognises(value)` and `read(entries, findings)`. The sources share `messages.py`,
which reads a message in any known shape. Whatever is not understood becomes a blind spot, and is never dropped.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from aes.commands.importing import adk, cassettes, langfuse, logs, otel
from aes.commands.importing.entries import Entry, Findings, NotData, read_entries
from aes.commands.importing.writing import Imported, new_suite, write_suite
from aes.core.errors import Diagnostic, InvalidInput
from aes.core.files import shown
from aes.settings import Settings

_MOST_NAMED = 20


class Source(Protocol):
    NAME: str

    def recognises(self, value: Any) -> bool:
        """Whether an entry is in this source's format, going by its outer keys."""

    def read(self, entries: Sequence[Entry], findings: Findings) -> None:
        """Add each conversation to the findings. The entries are those of all the files, as a trace may be split."""


SOURCES: tuple[Source, ...] = (otel, langfuse, adk, cassettes, logs)


def import_files(
    files: Sequence[Path], suite: str, settings: Settings, *, for_agent: bool, skip_bad: bool
) -> tuple[Imported, list[Diagnostic]]:
    """Write one new suite. Returns what was written, and the entries that were skipped.

    Raises `AesError` with nothing written: for a file in no known format, and for a bad entry unless `skip_bad`.
    """
    suite = new_suite(suite, settings)
    findings = Findings(needs_answers=not for_agent)
    by_source: dict[Source, list[Entry]] = {source: [] for source in SOURCES}
    for file in files:
        _sort_entries(file, by_source, findings)
    for source, entries in by_source.items():
        source.read(entries, findings)

    problems = sorted(findings.problems, key=lambda problem: (problem.file, problem.line or 0))
    if not findings.conversations:
        nothing = Diagnostic("no conversation with a model was found.", ", ".join(map(shown, files)))
        raise InvalidInput(first_few(problems) or [nothing])
    if problems and not skip_bad:
        remedy = f"Nothing was written. To import the other {len(findings.conversations):,}, add --skip-bad."
        raise InvalidInput([*first_few(problems), Diagnostic(remedy)])
    return write_suite(suite, findings.conversations, settings, for_agent=for_agent), problems


def first_few(problems: Sequence[Diagnostic]) -> list[Diagnostic]:
    unnamed = len(problems) - _MOST_NAMED
    return [*problems[:_MOST_NAMED], Diagnostic(f"… and {unnamed:,} more.")] if unnamed > 0 else list(problems)


def _sort_entries(file: Path, by_source: dict[Source, list[Entry]], findings: Findings) -> None:
    try:
        entries = read_entries(file, findings)
    except NotData as error:
        raise _unknown_format(file, error.reason, error.line) from None
    sources = [next((source for source in SOURCES if source.recognises(entry.value)), None) for entry in entries]
    if not any(sources):
        raise _unknown_format(file, "the file holds no conversation in a format that aes knows", None)
    for entry, source in zip(entries, sources, strict=True):
        if source:
            by_source[source].append(entry)
        else:
            findings.skip(entry.problem(logs.NEEDS))


def _unknown_format(file: Path, reason: str, line: int | None) -> InvalidInput:
    formats = "".join(f"\n  {source.NAME}" for source in SOURCES)
    return InvalidInput([Diagnostic(f"{reason}. aes imports:{formats}", shown(file), line)])
