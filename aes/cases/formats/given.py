"""Given/when/then files, and the personas that come with them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field

from aes.cases import native, shapes
from aes.cases.draft import Draft, Origin, Reading, entries_of, line_of
from aes.cases.examples import expand
from aes.cases.scoring import Scoring, scoring_for
from aes.core.errors import InvalidInput
from aes.core.fields import Form, Fraction, Location, Many, Text, Word

_QUERY_KEYS = ("query", "a query")
_SKIPPED_GRADES = {"optimistic": (1.0, "passed"), "strict": (0.0, "failed"), "exclude": (None, "skipped")}
"""The score and the status of a skipped grade, by `skip_mode`."""


class _GivenScore(Form):
    """A score that the file fixes, whatever the agent says."""

    criterion: Word
    score: Fraction
    metric: Word = "quality"
    layer: Text = ""
    passed: bool
    detail: Text | None = None
    skipped: bool = False


class _Stage(Form):
    when: Text = ""
    then: Many[Any] = Field(default_factory=list)
    grades: list[_GivenScore] = Field(default_factory=list)
    error: Text | None = None


class _Scenario(_Stage):
    id: Word | None = None
    name: Word | None = None
    category: Text | None = None
    tags: Many[Word] = Field(default_factory=list)
    given: dict[str, Any] = Field(default_factory=dict)
    stages: list[_Stage] = Field(default_factory=list)
    examples: Any = None


class _Background(Form):
    category: Text | None = None
    given: dict[str, Any] = Field(default_factory=dict)


class _File(Form):
    background: _Background = Field(default_factory=_Background)
    cases: list[Any] = Field(min_length=1)


def read(value: dict[str, Any], origin: Origin, reading: Reading) -> Iterator[Draft]:
    scoring = scoring_for(origin, reading)
    file = reading.check(_File, {k: v for k, v in value.items() if k != "$schema" and not k.startswith("x-")}, origin)
    background = file.background if file else _Background()
    entries = entries_of(value["cases"], origin.at("cases"))
    reading.charge_copies(origin, background.given, len(entries))
    for entry, at in entries:
        if not (case := reading.check(_Scenario, entry, at)):
            continue
        stages = [(case, at), *((stage, at.at("stages", n)) for n, stage in enumerate(case.stages))]
        groups = [group for stage, place in stages for group in _groups(stage, place, scoring)]
        if not groups:
            reading.report(at, "this case has no sentences. Add `then`, such as `- response should contain: hello`.")
            continue
        written = opening(background.given | case.given, case.when or next((s.when for s in case.stages), "")) | {
            "description": case.name or "",
            "category": case.category or background.category,
            "tags": case.tags,
            "expect": [group for group, _ in groups],
            "min_score": scoring.case_pass_threshold,
        }
        if name := case.id or re.sub(r"\W+", "_", (case.name or "").lower()).strip("_"):
            written["id"] = name
        if case.examples is not None:
            written["examples"] = case.examples
        origins: dict[Location, Origin] = {("expect", n): origin for n, (_, origin) in enumerate(groups)}
        yield from expand(Draft(written, at, line_of(entry), origins), reading)


def opening(given: dict[str, Any], when: str) -> dict[str, Any]:
    """The query is the input, and the other givens are the context. With no query, the agent gets them all."""
    key = next((key for key in given if key.lower() in _QUERY_KEYS), None)
    if key is None:
        return {"input": given or when or None}
    return {"input": given[key], "context": {name: value for name, value in given.items() if name != key} or None}


def _groups(stage: _Stage, origin: Origin, scoring: Scoring) -> Iterator[tuple[dict[str, Any], Origin]]:
    for index, sentence in enumerate(stage.then):
        yield scoring.group(sentence), origin.at("then", index)
    for index, grade in enumerate(stage.grades):
        if grade.skipped:
            score, status = _SKIPPED_GRADES[scoring.skip_mode]
        else:
            score = grade.score
            status = "passed" if grade.passed else "failed"
        fixed = {"criterion": grade.criterion, "score": score, "status": status}
        yield {"grade": fixed, **scoring.options(grade.metric)}, origin.at("grades", index)
    if stage.error:
        yield {"grade": {"criterion": stage.error, "status": "error"}, "weight": 0}, origin.at("error")


def read_personas(value: dict[str, Any], origin: Origin, reading: Reading) -> Iterator[Draft]:
    """Personas that no suite names run the goals that they list, from their own file or the files beside it."""
    suite = dict(value)
    for path in sorted(Path(origin.file).resolve().parent.iterdir()):
        if path.suffix.lower() not in shapes.DATA_SUFFIXES or path.name.startswith((".", "_")):
            continue
        try:
            values = reading.peek(path).values
        except InvalidInput as error:
            reading.add(error.problems if re.search("goal|criteri", path.name.lower()) else ())
            continue
        for key in ("goals", "criteria"):
            holds = (isinstance(v, dict) and key in v and not v.keys() & {"id", "cases", "personas"} for v in values)
            if key not in value and any(holds):
                suite[key] = [*(entry for entry, _ in entries_of(suite.get(key), origin)), path.name]
    return native.read(suite, origin, reading)
