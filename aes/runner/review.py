"""The answers of a run that a person is to judge."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aes.data.result import Key, Run
from aes.data.text import as_text
from aes.data.transcript import Turn
from aes.data.verdict import Status
from aes.judge.human import Human
from aes.judge.labels import Label, Subject, add_label, as_labelled, labels_path, read_labels, subject
from aes.judge.plan import Planner
from aes.judge.prompts import lead_up
from aes.replay.rules import Rules
from aes.replay.tape import Tape
from aes.settings import Settings
from aes.suite.load import load, select

_SPEAKERS = {"tool_call": "calls", "tool_result": "gets"}


@dataclass(frozen=True, slots=True)
class Review:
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
        note = Tape(Rules(settings)).redactor.text(note.strip())
        label = Label(suite=suite, id=case_id, question=self.question, passed=passed, note=note, turns=self.turns)
        add_label(labels_path(settings), label)


def reviews(run: Run, settings: Settings, keywords: Sequence[str], *, again: bool) -> list[Review]:
    """Each distinct answer without a label; with `again`, those that have one too."""
    planner, redactor = Planner(settings, None), Tape(Rules(settings)).redactor
    labels = read_labels(labels_path(settings))
    waiting = {
        result.key: result
        for result in run
        if any(finding.judge == "human" for trial in result.trials for finding in trial.verdicts)
    }
    if not waiting:
        return []
    files = (_found(result.file, settings) for result in waiting.values())
    cases = load(list(dict.fromkeys(file for file in files if file)), settings, planner)
    found: dict[Subject, Review] = {}
    for case in select(cases, (), keywords):
        if case.key not in waiting:
            continue
        checks = [(p.name, p.check.question) for p in planner.plan(case) if isinstance(p.check, Human)]
        for trial in waiting[case.key].trials:
            whole = as_labelled(trial.transcript.turns, redactor)
            for finding in trial.verdicts:
                for name, question in checks:
                    if finding.check.endswith(name) and finding.status is not Status.SKIPPED:
                        turns = whole[: finding.turn]
                        about = subject(case.key, question, turns)
                        if again or about not in labels:
                            context = redactor.value(case.context)
                            found[about] = Review(case.key, question, turns, context, labels.get(about))
    return list(found.values())


def _found(file: str, settings: Settings) -> Path | None:
    """A result names its file from wherever the run was started."""
    places = (folder / file for folder in (Path.cwd(), settings.root))
    return next((place for place in places if file and place.is_file()), None)
