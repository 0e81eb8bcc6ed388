"""`aes calibrate`: how far a judge model agrees with people's labels."""

import asyncio
import itertools
import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import asdict

from aes import llm
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.checks.check import Evidence
from aes.checks.human import Example, from_file, from_labels
from aes.checks.judging import Judging, Planned
from aes.checks.model import Question
from aes.commands.options import echo
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.text import JsonObject, count, quote
from aes.core.transcript import Transcript, Usage
from aes.core.verdict import Status
from aes.gate.decision import exit_code
from aes.gate.stats import wilson
from aes.recording.lookup import Rules
from aes.report.wording import one_line, written_or
from aes.settings import Settings, load_settings

_ANY_QUESTION = "Does the answer do what the user asked?"
_MOST_ROWS = 10
_FIGURES = """\
  agreement     {agreed}/{answered}, {agreement:.0%} (95% interval {interval[0]:.0%} to {interval[1]:.0%})
  kappa         {kappa_in_words}
  false passes  {false_passes} of {labelled_fail} labelled no
  false fails   {false_fails} of {labelled_pass} labelled yes
  unknown       {unknown} of {answered}
  spent         {spent}"""


class _Judged(Struct, frozen=True):
    """A judge's verdict on one labelled example."""

    id: str
    label: Status
    status: Status
    reason: str
    usage: Usage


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
def command(file: Path | None, format_: str, **flags: Any) -> int:
    """Measure judge models against people's labels.

    The labels are those of `aes review`, or FILE: JSONL with `input` (or `instruction`), `output` and a `label` of
    true or false. A line may add `id`, `context` and `question`, by default "Does the answer do what the user asked?"
    A failed call is in no figure, and makes the exit code 1.
    """
    settings = load_settings({name: flags[name] for name in ("concurrency", "timeout")})
    examples = _choose(from_file(file) if file else from_labels(settings), flags["keywords"], flags["sample"])
    names = list(dict.fromkeys(flags["models"])) or [settings.judge_model]
    pairs = list(itertools.product(names, _wordings(examples, flags["questions"])))
    llm.Models(settings).check(names)
    click.echo(f"Asking {count(len(examples) * len(pairs), 'question')} live.", err=True)
    judges = asyncio.run(_measure(examples, settings, pairs, flags["show"]))
    if format_ == "json":
        click.echo(json.dumps({"schema": 1, "judges": judges}, indent=1, default=asdict))
    else:
        echo(*(line for figures in judges for line in _lines(figures)))
    return exit_code(any(figures["errors"] for figures in judges))


def _choose(examples: Sequence[Example], keywords: Sequence[str], sample: int | None) -> list[Example]:
    """Apply `-k` and `--sample`. The sample is seeded, so that two runs can be compared."""
    chosen = [example for example in examples if not keywords or _mentions(example, keywords)]
    if not chosen:
        raise AesError(f"no label's id or question holds {' or '.join(keywords)}. Try another -k.")
    return random.Random(0).sample(chosen, sample) if sample and sample < len(chosen) else chosen


def _mentions(example: Example, keywords: Sequence[str]) -> bool:
    text = f"{example.id}\n{example.question or ''}".casefold()
    return any(keyword.casefold() in text for keyword in keywords)


def _wordings(examples: Sequence[Example], questions: Sequence[str]) -> list[str | None]:
    """Return the questions to try. None stands for each example's own, where those differ."""
    own = {example.question or _ANY_QUESTION for example in examples}
    if not all(question.strip() for question in questions):
        raise AesError("a --question is empty. Write it out, or leave it off.")
    if questions and len(own) > 1:
        raise AesError(f"the labels answer {len(own)} questions, and --question rewords one. Choose it with -k TEXT.")
    return [*dict.fromkeys(questions)] or [own.pop() if len(own) == 1 else None]


async def _measure(
    examples: Sequence[Example], settings: Settings, pairs: list[tuple[str, str | None]], show: Any
) -> list[JsonObject]:
    """Return the figures of each pair of a model and a wording. It is asked live, as a `questions` check would."""
    rules = Rules(settings)
    models = llm.Models(settings)
    slots = asyncio.Semaphore(settings.concurrency)

    async def ask(example: Example, using: Settings, wording: str | None) -> _Judged:
        async with slots:
            tape = Tape(rules, Live())
            judging = Judging(settings.timeout)
            case = Case.model_validate({"id": "example", "input": "", "context": example.context})
            check = Question(question=wording or example.question or _ANY_QUESTION, show=list(show))
            evidence = Evidence(case, Transcript(example.turns), example.turns, using, tape, models, None)
            await judging.judge([Planned(check, "questions", ())], evidence, None)
        finding = judging.findings[0]
        label = Status.PASSED if example.passed else Status.FAILED
        usage = Usage.total(Usage(**exchange.reply.json["usage"]) for exchange in tape.exchanges)
        reason = finding.reason.removeprefix(check.heading).removeprefix("Expected yes, found ")
        return _Judged(example.id, label, finding.status, tape.redactor.text(reason[:1].upper() + reason[1:]), usage)

    measured = []
    try:
        for name, wording in pairs:
            using = settings.model_copy(update={"judge_model": name, "mode": "validation"})
            answers = await asyncio.gather(*(ask(example, using, wording) for example in examples))
            measured.append(_figures(name, wording, answers))
    finally:
        await models.close()
    return measured


def _figures(model: str, question: str | None, answers: Sequence[_Judged]) -> JsonObject:
    """Return an entry of the JSON's `judges`. Errors are outside every rate, and an unknown agrees with no label."""
    answered = [answer for answer in answers if answer.status is not Status.ERROR]
    labels = Counter(answer.label for answer in answered)
    verdicts = Counter(answer.status for answer in answered)
    disagreements = [answer for answer in answered if answer.status is not answer.label]
    total = len(answered)
    disagreed = Counter(answer.status for answer in disagreements)
    agreed = total - len(disagreements)
    # Cohen's kappa (1960), with both rates multiplied by the total squared. It says nothing of one kind of label.
    expected_agreement = sum(labels[status] * verdicts[status] for status in labels)
    return {
        "model": model,
        "question": question,
        "answered": total,
        "agreed": agreed,
        "agreement": agreed / total if total else None,
        "interval": wilson(agreed, total) if total else None,
        "kappa": (agreed * total - expected_agreement) / (total**2 - expected_agreement) if len(labels) > 1 else None,
        "labelled_pass": labels[Status.PASSED],
        "labelled_fail": labels[Status.FAILED],
        "false_passes": disagreed[Status.PASSED],
        "false_fails": disagreed[Status.FAILED],
        "unknown": disagreed[Status.UNKNOWN],
        "usage": Usage.total(answer.usage for answer in answers),
        "disagreements": disagreements,
        "errors": [answer for answer in answers if answer.status is Status.ERROR],
    }


def _lines(figures: JsonObject) -> Iterator[str]:
    asked = quote(figures["question"]) if figures["question"] else "each label's own question"
    yield f"\n{figures['model']}: {asked}"
    usage, errors = figures["usage"], figures["errors"]
    if figures["answered"]:
        kappa = written_or("none, as all the labels are alike", figures["kappa"], "{:.2f}".format)
        cost = written_or("", usage.cost, ", ${:.4f}".format)
        yield _FIGURES.format(**figures, kappa_in_words=kappa, spent=count(usage.calls, "call") + cost)
    yield from _rows("Disagreements", figures["disagreements"])
    yield from _rows(f"Errors, {len(errors)} of {len(errors) + figures['answered']}, in no figure", errors)


def _rows(title: str, answers: Sequence[_Judged]) -> Iterator[str]:
    if answers:
        yield f"  {title}:"
    for answer in answers[:_MOST_ROWS]:
        label = "yes" if answer.label == "passed" else "no"
        yield f"    {answer.id} (labelled {label}): {one_line(answer.reason)}"
    if len(answers) > _MOST_ROWS:
        yield f"    and {len(answers) - _MOST_ROWS} more, which --format json lists"
