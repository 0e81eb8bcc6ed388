"""The answers of a run that a person is to judge."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import Struct

from aes.cases.load import load, select
from aes.checks.human import Human, Label, Subject, add_label, as_labelled, label_for, labels_path, read_labels, subject
from aes.checks.plan import Planner
from aes.checks.prompts import lead_up
from aes.core.errors import AesError
from aes.core.result import Key, Run
from aes.core.text import as_text
from aes.core.transcript import Turn
from aes.core.verdict import Status
from aes.history.hiding import Hiding
from aes.recording.lookup import Rules
from aes.redaction.redactor import Redactor
from aes.settings import Settings

_SPEAKERS = {"tool_call": "calls", "tool_result": "gets"}


class Review(Struct, frozen=True):
    key: Key
    question: str
    turns: tuple[Turn, ...]
    context: Any
    earlier: Label | None

    def passages(self) -> Iterator[tuple[str, str]]:
        """Who speaks, and what they say. Models' verdicts are left out, so that they sway nobody."""
        for tag, value in [*lead_up(self.turns, steps=True, context=self.context), ("agent", self.turns[-1].output)]:
            yield _SPEAKERS.get(tag, tag), as_text(value)

    def decide(self, settings: Settings, *, passed: bool, note: str) -> None:
        suite, case_id = self.key
        note = _redactor(settings).text(note.strip())
        label = Label(suite=suite, id=case_id, question=self.question, passed=passed, note=note, turns=self.turns)
        add_label(labels_path(settings), label)


def reviews(run: Run, settings: Settings, keywords: Sequence[str], *, again: bool) -> list[Review]:
    """Each distinct answer without a label; with `again`, those that have one too."""
    redactor = _redactor(settings)
    hiding = Hiding(settings)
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
    found: dict[Subject, Review] = {}
    for result, trial, finding in asked:
        if keywords and result.key not in chosen:
            continue
        name = finding.check.removeprefix(f"turn {finding.turn} ")
        if (result.key, name) not in checks:
            raise AesError(f"the case {result.suite}/{result.id} has changed since this run. First do: aes run")
        question, context = checks[result.key, name]
        turns = as_labelled(trial.transcript.turns[: finding.turn], redactor)
        about = subject(result.key, question, turns)
        earlier = label_for(about, labels, hiding.redactor_of(result.key))
        if again or earlier is None:
            found[about] = Review(result.key, question, turns, redactor.value(context), earlier)
    return list(found.values())


def _redactor(settings: Settings) -> Redactor:
    rules = Rules(settings)
    rules.secrets.read_environment()
    return rules.redactor()


def _paths(files: set[str], settings: Settings) -> list[Path]:
    """The project's cases, and any file that the run took from elsewhere."""
    folder = (settings.root / settings.cases).resolve()
    others = [path for file in sorted(files) if not (path := Path(file).resolve()).is_relative_to(folder)]
    own = [folder] if folder.exists() else []
    return own + [path for path in others if path.is_file()]


_CHOICES = ("yes", "no", "skip", "quit")


@click.command("review")
@click.argument("run", default="latest")
@click.option("-k", "keywords", multiple=True, metavar="TEXT", help="Only cases whose suite/id holds this.")
@click.option("--all", "again", is_flag=True, help="Also show answers that have a label, to change it.")
def command(run: str, keywords: tuple[str, ...], again: bool) -> None:
    """Judge the answers of a run that await a person.

    Each label is saved as it is given, in a file to commit.
    """
    from aes.checks.human import labels_path
    from aes.core.files import shown
    from aes.core.text import count, printable
    from aes.history.runs import find_run
    from aes.settings import load_settings

    settings = load_settings()
    waiting = reviews(find_run(run, settings), settings, keywords, again=again)
    if not waiting:
        click.echo("No answer in this run awaits review.")
        return
    saved = 0
    for number, review in enumerate(waiting, 1):
        click.secho(printable(f"\n{'/'.join(review.key)} ({number} of {len(waiting)})"), bold=True)
        _show(review)
        choice = _choose()
        if choice == "quit":
            break
        if choice != "skip":
            note = _ask("Why not", at_end="") if choice == "no" else ""
            review.decide(settings, passed=choice == "yes", note=note)
            saved += 1
    click.echo(f"\nLabelled {saved} of {count(len(waiting), 'answer')}.")
    if saved:
        click.echo(f"Commit {shown(labels_path(settings))}. The next `aes run` uses it.")


def _show(review: "Review") -> None:
    from aes.core.text import printable

    for speaker, text in review.passages():
        # The margin keeps an answer from passing itself off as another speaker, or as the question.
        name = f"{speaker:>8} "
        lines = textwrap.indent(printable(text), " " * len(name) + "| ", lambda _: True)
        click.echo(click.style(name, dim=True) + lines[len(name) :])
    click.secho(printable(f"\n{review.question}"), bold=True)
    if review.earlier:
        click.echo(printable(f"Labelled {'yes' if review.earlier.passed else 'no'}. {review.earlier.note}"))


def _choose() -> str:
    """One of `_CHOICES`, typed in full or by its first letter."""
    while True:
        typed = _ask("[y]es, [n]o, [s]kip or [q]uit", at_end="quit").lower()
        for choice in _CHOICES:
            if typed in (choice, choice[0]):
                return choice


def _ask(prompt: str, *, at_end: str) -> str:
    """`at_end` is the answer once there is no more input."""
    try:
        return input(f"{prompt}: ").strip()
    except EOFError:
        return at_end
