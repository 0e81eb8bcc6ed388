"""The options that `run` and `record` share, and carrying them out."""

from pathlib import Path
from typing import Any

import click

from aes.cli.output import F, emit, output_options

_SETTINGS = ("agent", "concurrency", "timeout", "trials", "mode", "judge_model", "simulator_model", "confirm")
_OPTIONS = (
    click.argument("paths", nargs=-1, type=click.Path(path_type=Path)),
    click.option("--agent", help="module:name, path.py:name, cmd:COMMAND or an agent file."),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only cases with this tag. May repeat."),
    click.option("-k", "keywords", multiple=True, metavar="TEXT", help="Only cases whose suite/id holds this."),
    click.option("--trials", type=int, help="Trials for each case."),
    click.option("--concurrency", type=int, help="Trials at once.  [default: 8]"),
    click.option("--timeout", type=float, metavar="SECONDS", help="The agent's time for each trial.  [default: 120]"),
    click.option("--mode", metavar="MODE", help="Which checks run: dev, dev+process, validation or monitoring."),
    click.option("--judge-model", metavar="MODEL", help="An alias, openai:MODEL or anthropic:MODEL."),
    click.option("--simulator-model", metavar="MODEL", help="The model that plays simulated users."),
    click.option("--label", help="A name for this run in history."),
    click.option("--baseline", metavar="RUN", help="Compare with this run, and not the baseline file."),
    click.option("--no-baseline", is_flag=True, help="Compare with nothing: every failure is fatal."),
    click.option("--confirm", type=int, metavar="N", help="Most trials to confirm a fall.  [default: 10]"),
    click.option("--fail-fast", is_flag=True, help="Stop at the first case that makes the run red."),
)


def running_options(command: F) -> F:
    command = output_options(command)
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def carry_out(source: str | None, options: dict[str, Any], **recording: Any) -> int:
    from aes.report import Report
    from aes.report.progress import progress
    from aes.runner.launch import Order, launch
    from aes.settings import load_settings

    if options["baseline"] and options["no_baseline"]:
        raise click.UsageError("Give --baseline or --no-baseline, not both.")
    settings = load_settings({name: options[name] for name in _SETTINGS})
    order = Order(source=source, **{name: options[name] for name in Order.__dataclass_fields__ if name in options})
    finished = launch(
        settings,
        order,
        recording,
        lambda line: click.echo(line, err=options["format_"] != "terminal"),
        progress,
    )
    code = emit(Report(finished.run, finished.gate), options["format_"], options["outputs"], options["verbose"])
    return 130 if finished.interrupted else code
