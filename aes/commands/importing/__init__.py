"""`aes import`: turns other systems' logs and traces into cases.

    files → entries.py → logs.py, traces.py or promptfoo.py → conversation.py → writing.py

A new format is two functions and a line in `SOURCES`. What is not understood becomes a blind spot, and is never
dropped.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from aes.commands.importing import logs, promptfoo, traces
from aes.commands.importing.conversation import Conversation
from aes.commands.importing.entries import Entry, ImportResult, NotData, Source, read_entries
from aes.commands.importing.writing import case_file, new_suite, write_suite
from aes.commands.options import echo
from aes.core.errors import Diagnostic, InvalidInput
from aes.core.files import shown
from aes.core.text import count
from aes.settings import load_settings

SOURCES = (
    Source("OpenTelemetry GenAI spans (OTLP JSON)", traces.is_otlp, traces.read_otlp),
    Source(
        "Langfuse exports of traces, sessions and observations (JSON, JSON Lines, CSV)",
        traces.is_langfuse,
        traces.read_langfuse,
    ),
    Source("Google ADK eval sets (JSON)", logs.is_eval_set, logs.read_eval_sets),
    Source("promptfoo configs (YAML, JSON)", promptfoo.is_config, promptfoo.read_configs),
    Source("vcrpy cassettes (YAML, JSON)", logs.is_cassette, logs.read_cassettes),
    Source(
        "OpenAI, Anthropic, Bedrock, Gemini and LangChain messages, or input and output pairs (JSON, JSON Lines, CSV)",
        logs.is_log,
        logs.read_logs,
    ),
)
"""An entry belongs to the first that recognises it."""
_MOST_NAMED = 20


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--suite", metavar="NAME", help="The new suite's name.  [default: the first file's]")
@click.option("--for-agent", is_flag=True, help="Write the inputs as cases for your agent, and keep no logged answer.")
@click.option("--skip-bad", is_flag=True, help="Import the other entries where some cannot be read.")
def command(files: tuple[Path, ...], suite: str | None, for_agent: bool, skip_bad: bool) -> None:
    """Turn logs and traces into cases.

    FILES hold OpenTelemetry GenAI spans, Langfuse exports, Google ADK eval sets, promptfoo configs, vcrpy cassettes,
    messages of any common API or of LangChain, or input and output pairs. With --skip-bad, a skipped line may have held
    a span, so every trace gets a blind spot.
    """
    settings = load_settings()
    suite = new_suite(suite or files[0].stem, settings)
    conversations, skipped = _read_files(files, ImportResult(settings, not for_agent), skip_bad=skip_bad)
    for_agent = for_agent or any(conversation.keys for conversation in conversations)
    unread = write_suite(suite, conversations, settings, for_agent=for_agent)

    left_out = Counter(what for conversation in conversations for what in set(conversation.left_out))
    notes = list(map(str, _first_few(skipped)))
    if skipped:
        notes.append(f"Skipped {len(skipped):,}, as --skip-bad allows.")
    notes += [f"Left out of {count(cases, 'case')}: {what}." for what, cases in left_out.most_common()]
    notes += [f"Not seen in {count(cases, 'case')}: {what}." for what, cases in unread.most_common(10)]
    if unread and for_agent:
        notes.append("So the logged agent may have called more tools than `expect` lists.")
    elif unread:
        notes.append("There, a check such as `forbidden` or `max_calls` can fail, but cannot pass.")
    for note in notes:
        echo(note, err=True)

    path = shown(case_file(suite, settings))
    written = f"Wrote {count(len(conversations), 'case')} to {path}"
    if for_agent:
        echo(f"{written}. Check each `expect` there. Then: aes record {path}")
    else:
        echo(f"{written}, with answers-only recordings.")
        click.echo("They await `aes review` until you put your own checks under `defaults` there. Then: aes run")


def _read_files(
    files: Sequence[Path], imported: ImportResult, *, skip_bad: bool
) -> tuple[list[Conversation], list[Diagnostic]]:
    """The conversations in the files, and the entries that were skipped.

    Raises `InvalidInput` for a file in no known format, and for a bad entry unless `skip_bad`.
    """
    by_source: dict[Source, list[Entry]] = {source: [] for source in SOURCES}
    for file in files:
        _sort_entries(file, by_source, imported)
    for source, entries in by_source.items():
        source.read(entries, imported)

    diagnostics = sorted(imported.diagnostics, key=lambda diagnostic: (diagnostic.file, diagnostic.line or 0))
    if not imported.conversations:
        nothing = Diagnostic("no conversation with a model was found.", ", ".join(map(shown, files)))
        raise InvalidInput(_first_few(diagnostics) or [nothing])
    if diagnostics and not skip_bad:
        remedy = f"Nothing was written. To import the other {len(imported.conversations):,}, add --skip-bad."
        raise InvalidInput([*_first_few(diagnostics), Diagnostic(remedy)])
    return imported.conversations, diagnostics


def _first_few(diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    unnamed = len(diagnostics) - _MOST_NAMED
    return [*diagnostics[:_MOST_NAMED], Diagnostic(f"… and {unnamed:,} more.")] if unnamed > 0 else list(diagnostics)


def _sort_entries(file: Path, by_source: dict[Source, list[Entry]], imported: ImportResult) -> None:
    try:
        entries = read_entries(file, imported)
        sources = [next((source for source in SOURCES if source.recognises(entry.value)), None) for entry in entries]
        if not any(sources):
            raise NotData("the file holds no conversation in a format that aes knows", None)
    except NotData as error:
        reason, line = error.args
        formats = "".join(f"\n  {source.name}" for source in SOURCES)
        raise InvalidInput.at(shown(file), f"{reason}. aes imports:{formats}", line) from None
    for entry, source in zip(entries, sources, strict=True):
        if source:
            by_source[source].append(entry)
        else:
            imported.skip(entry.diagnostic(logs.NEEDS))
