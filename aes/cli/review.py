import textwrap

import click

_CHOICES = {"y": True, "yes": True, "n": False, "no": False}


@click.command("review")
@click.argument("run", default="latest")
@click.option("-k", "keywords", multiple=True, metavar="TEXT", help="Only cases whose suite/id holds this.")
@click.option("--all", "again", is_flag=True, help="Also show answers that have a label, to change it.")
def command(run: str, keywords: tuple[str, ...], again: bool) -> None:
    """Judge the answers of a run that await a person.

    Each label is saved as it is given, in a file to commit.
    """
    from aes.commands.review import reviews
    from aes.data.text import count, printable
    from aes.judge.labels import labels_path
    from aes.runtime.files import shown
    from aes.settings import load_settings
    from aes.store.runs import find_run

    settings = load_settings()
    waiting, saved = reviews(find_run(run, settings), settings, keywords, again=again), 0
    if not waiting:
        click.echo("No answer in this run awaits review.")
        return
    for number, review in enumerate(waiting, 1):
        click.secho(printable(f"\n{'/'.join(review.key)} ({number} of {len(waiting)})"), bold=True)
        for speaker, text in review.passages():
            # The margin keeps an answer from passing itself off as another speaker, or as the question.
            lines = textwrap.indent(printable(text), " " * 9 + "| ", lambda _: True)
            click.echo(click.style(f"{speaker:>8} ", dim=True) + lines[9:])
        click.secho(printable(f"\n{review.question}"), bold=True)
        if review.earlier:
            click.echo(printable(f"Labelled {'yes' if review.earlier.passed else 'no'}. {review.earlier.note}"))
        while (choice := _ask("[y]es, [n]o, [s]kip or [q]uit", "q").lower()) not in _CHOICES:
            if choice in ("s", "skip", "q", "quit"):
                break
        if choice.startswith("q"):
            break
        if choice in _CHOICES:
            review.decide(settings, passed=_CHOICES[choice], note="" if _CHOICES[choice] else _ask("Why not", ""))
            saved += 1
    click.echo(f"\nLabelled {saved} of {count(len(waiting), 'answer')}.")
    if saved:
        click.echo(f"Commit {shown(labels_path(settings))}. The next `aes run` uses it.")


def _ask(prompt: str, at_end: str) -> str:
    try:
        return input(f"{prompt}: ").strip()
    except EOFError:
        return at_end
