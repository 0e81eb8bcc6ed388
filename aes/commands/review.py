"""`aes review`: showing a person the answers of a run that await a label, and saving the labels."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import replace

from aes.cases.load import load, select
from aes.checks.human import Human, Label, Subject, add_label, as_labelled, label_for, labels_path, read_labels
from aes.checks.judging import Planner
from aes.checks.prompts import lead_up
from aes.commands.options import echo
from aes.core.errors import AesError
from aes.core.files import shown
from aes.core.progress import end_progress
from aes.core.result import Run
from aes.core.text import as_text, count, printable
from aes.core.verdict import Status
from aes.history.redaction import ResultRedactor
from aes.history.runs import find_run
from aes.recording.lookup import Rules
from aes.report.wording import case_name
from aes.settings import Settings, load_settings

_SPEAKERS = {"tool_call": "calls", "tool_result": "gets"}
_CHOICES = {typed: choice for choice in ("yes", "no", "skip", "quit") for typed in (choice, choice[0])}


class _Review(Struct, frozen=True):
    """One answer to be judged, redacted."""

    label: Label
    """Its `passed` and `note` are still to be given."""
    context: Any
    earlier: Label | None


@click.command("review")
@click.argument("run", default="latest")
@click.option("-k", "keywords", multiple=True, metavar="TEXT", help="Only cases whose suite/id holds this.")
@click.option("--all", "again", is_flag=True, help="Also show answers that have a label, to change it.")
def command(run: str, keywords: Sequence[str], again: bool) -> None:
    """Judge the answers of a run that await a person.

    Each label is saved as it is given, in a file to commit.
    """
    settings = load_settings()
    rules = Rules(settings)
    waiting = _reviews(find_run(run, settings), rules, keywords, again=again)
    if not waiting:
        click.echo("No answer in this run awaits review.")
        return
    end_progress()
    saved = 0
    for number, review in enumerate(waiting, 1):
        click.secho(printable(f"\n{review.label.suite}/{review.label.id} ({number} of {len(waiting)})"), bold=True)
        _show(review)
        choice = _choose()
        if choice == "quit":
            break
        if choice != "skip":
            note = _ask("Why not", at_end="") if choice == "no" else ""
            label = replace(review.label, passed=choice == "yes", note=rules.redactor().text(note))
            add_label(labels_path(settings), label)
            saved += 1
    click.echo(f"\nLabelled {saved} of {count(len(waiting), 'answer')}.")
    if saved:
        click.echo(f"Commit {shown(labels_path(settings))}. The next `aes run` uses it.")


def _reviews(run: Run, rules: Rules, keywords: Sequence[str], *, again: bool) -> list[_Review]:
    """Return each distinct answer that has no label. With `again`, return those that have one too."""
    settings = rules.settings
    rules.secrets.read_environment()
    redactor = rules.redactor()
    result_redactor = ResultRedactor(settings)
    labels = read_labels(labels_path(settings))
    asked = [
        (result, trial, finding)
        for result in run
        for trial in result.trials
        for finding in trial.verdicts
        if finding.judge == "human" and finding.status is not Status.SKIPPED
    ]
    if not asked:
        return []
    planner = Planner(settings, None)
    cases = load(_paths({result.file for result, _, _ in asked}, settings), settings, planner)
    chosen = {case.key for case in select(cases, (), keywords)}
    checks = {
        (case.key, planned.name): (planned.check.question, case.context)
        for case in cases
        for planned in planner.plan(case)
        if isinstance(planned.check, Human)
    }
    found: dict[Subject, _Review] = {}
    for result, trial, finding in asked:
        if keywords and result.key not in chosen:
            continue
        name = finding.check.removeprefix(f"turn {finding.turn} ")
        if (result.key, name) not in checks:
            raise AesError(f"the case {case_name(result.key)} has changed since this run. First do: aes run")
        question, context = checks[result.key, name]
        turns = as_labelled(trial.transcript.turns[: finding.turn], redactor)
        label = Label(suite=result.suite, id=result.id, question=question, passed=False, turns=turns)
        earlier = label_for(label.subject, labels, result_redactor.redactor_of(result.key))
        if again or earlier is None:
            found[label.subject] = _Review(label, redactor.value(context), earlier)
    return list(found.values())


def _paths(files: set[str], settings: Settings) -> list[Path]:
    """Return the project's cases, and any file that the run took from elsewhere."""
    folder = settings.cases_path.resolve()
    others = [path for file in sorted(files) if not (path := Path(file).resolve()).is_relative_to(folder)]
    own = [folder] if folder.exists() else []
    return own + [path for path in others if path.is_file()]


def _show(review: _Review) -> None:
    """Print the conversation and the question. Models' verdicts are left out, so that they sway nobody."""
    turns = review.label.turns
    for tag, value in [*lead_up(turns, steps=True, context=review.context), ("agent", turns[-1].output)]:
        # The margin keeps an answer from passing itself off as another speaker, or as the question.
        name = f"{_SPEAKERS.get(tag, tag):>8} "
        lines = textwrap.indent(printable(as_text(value)), " " * len(name) + "| ", lambda _: True)
        click.echo(click.style(name, dim=True) + lines[len(name) :])
    click.secho(printable(f"\n{review.label.question}"), bold=True)
    if review.earlier:
        echo(f"Labelled {'yes' if review.earlier.passed else 'no'}. {review.earlier.note}")


def _choose() -> str:
    """Ask until the person types one of `_CHOICES`."""
    while True:
        if choice := _CHOICES.get(_ask("[y]es, [n]o, [s]kip or [q]uit", at_end="quit").lower()):
            return choice


def _ask(prompt: str, *, at_end: str) -> str:
    """Read a line, or return `at_end` once there is no more input."""
    try:
        return input(f"{prompt}: ").strip()
    except EOFError:
        return at_end
