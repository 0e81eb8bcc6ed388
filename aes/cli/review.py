import textwrap
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from aes.commands.review import Review

_CHOICES = ("yes", "no", "skip", "quit")


@click.command("review")
@click.argument("run", default="latest")
@click.option("-k", "keywords", multiple=True, metavar="TEXT", help="Only cases whose suite/id holds this.")
@click.option("--all", "again", is_flag=True, help="Also show answers that have a label, to change it.")
def command(run: str, keywords: tuple[str, ...], again: bool) -> None:
    """Judge the answers of a run that await a person.

    Each label is saved as it is given, in a file to commit.
    """
    from aes.checks.labels import labels_path
    from aes.commands.review import reviews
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
