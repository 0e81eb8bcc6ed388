import functools
from pathlib import Path
from typing import Any

import click


@click.command("calibrate")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--judge-model", "models", multiple=True, metavar="MODEL", help="A model to measure. May repeat.")
@click.option("--question", "questions", multiple=True, help="A wording to try in place of the labels'. May repeat.")
@click.option("--show", multiple=True, type=click.Choice(["transcript", "context"]), help="As a check's `show`.")
@click.option("-k", "keywords", multiple=True, metavar="TEXT", help="Only labels whose id or question holds this.")
@click.option("--sample", type=click.IntRange(min=1), metavar="N", help="Only N labels, the same ones each time.")
@click.option("--concurrency", type=int, help="Questions at once.  [default: 8]")
@click.option("--timeout", type=float, metavar="SECONDS", help="The time for each question.  [default: 120]")
@click.option("--format", "format_", type=click.Choice(["terminal", "json"]), default="terminal", help="What to print.")
def command(file: Path | None, format_: str, **options: Any) -> int:
    """Measure judge models against people's labels.

    The labels are those of `aes review`, or FILE: JSONL with `input` (or `instruction`), `output` and a `label` of
    true or false. A line may add `id`, `context` and `question`, by default "Does the answer do what the user asked?"
    A failed call is in no figure, and makes the exit code 1.
    """
    from aes.checks.examples import from_file, from_labels
    from aes.commands.calibrate import calibrate, choose
    from aes.commands.calibration_report import as_json, as_lines
    from aes.settings import load_settings

    settings = load_settings({name: options[name] for name in ("concurrency", "timeout")})
    examples = choose(from_file(file) if file else from_labels(settings), options["keywords"], options["sample"])
    say = functools.partial(click.echo, err=True)
    found = calibrate(examples, settings, options["models"], options["questions"], options["show"], say)
    click.echo(as_json(found) if format_ == "json" else as_lines(found))
    return 1 if any(calibration.errors for calibration in found) else 0
