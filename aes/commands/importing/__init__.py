"""`aes import`: other systems' logs and traces as cases.

    files → entries.py → one of SOURCES → Conversation → writing.py

A source is a module with `NAME`, `recognises(value)` and `read(entries, findings)`. The sources share `messages.py`,
which reads a message in any known shape. Whatever is not understood becomes a blind spot, and is never dropped.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import click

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


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--suite", metavar="NAME", help="The new suite's name.  [default: the first file's]")
@click.option("--for-agent", is_flag=True, help="Write the inputs as cases for your agent, and keep no logged answer.")
@click.option("--skip-bad", is_flag=True, help="Import the other entries where some cannot be read.")
def command(files: tuple[Path, ...], suite: str | None, for_agent: bool, skip_bad: bool) -> None:
    """Turn logs and traces into cases.

    FILES hold OpenTelemetry GenAI spans, Langfuse exports, Google ADK eval sets, vcrpy cassettes, messages of any
    common API or of LangChain, or input and output pairs. With --skip-bad, a skipped line may have held a span, so
    every trace gets a blind spot.
    """
    from aes.commands.importing import first_few, import_files
    from aes.core.files import shown
    from aes.core.text import count, printable
    from aes.settings import load_settings

    name = suite or files[0].stem
    imported, skipped = import_files(files, name, load_settings(), for_agent=for_agent, skip_bad=skip_bad)
    notes = [str(problem) for problem in first_few(skipped)]
    if skipped:
        notes.append(f"Skipped {len(skipped):,}, as --skip-bad allows.")
    notes += [f"Left out of {count(cases, 'case')}: {what}." for what, cases in imported.left_out.most_common()]
    notes += [f"Not seen in {count(cases, 'case')}: {what}." for what, cases in imported.unread.most_common(10)]
    if imported.unread and for_agent:
        notes.append("So the logged agent may have called more tools than `expect` lists.")
    elif imported.unread:
        notes.append("There, a check such as `forbidden` or `max_calls` can fail, but cannot pass.")
    for note in notes:
        click.echo(printable(note), err=True)

    written = f"Wrote {count(imported.cases, 'case')} to {shown(imported.path)}"
    if for_agent:
        click.echo(printable(f"{written}. Check each `expect` there. Then: aes record {shown(imported.path)}"))
    else:
        click.echo(printable(f"{written}, with answers-only recordings."))
        click.echo("They await `aes review` until you put your own checks under `defaults` there. Then: aes run")
