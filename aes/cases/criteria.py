"""The given/when/then way to judge a simulated conversation: `evals` in a goal, or in criteria that share its tag."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from aes.cases.draft import Origin, Reading, entries_of
from aes.core.fields import Form, Json, Location, Many, Text, Word

_MAX_TURNS = 20


class _Sentences(Form):
    when: Text = ""
    then: Many[Any]


class Evals(Form):
    query: Many[_Sentences] = Field(default_factory=list)
    conversation: Many[_Sentences] = Field(default_factory=list)


class Criterion(Form):
    id: Word
    name: Text = ""
    description: Text = ""
    metadata: Json = None
    tags: Many[Word] = Field(min_length=1)
    evals: Evals


Criteria = list[tuple[Criterion, Origin]]


def read(entries: Iterable[tuple[dict[str, Any], Origin]], reading: Reading) -> Criteria:
    return [(criterion, origin) for entry, origin in entries if (criterion := reading.check(Criterion, entry, origin))]


def apply(
    criteria: Criteria, goal: dict[str, Any], origin: Origin, case: dict[str, Any], reading: Reading
) -> dict[Location, Origin]:
    """Add a goal's sentences to a case, with that format's rule: the goal is met, and the mean score is enough."""
    tags = [tag for tag, _ in entries_of(goal.get("tags"), origin)]
    blocks = [(c.evals, at.at("evals")) for c, at in criteria if any(tag in tags for tag in c.tags)]
    if goal.get("evals") and (own := reading.check(Evals, goal["evals"], origin.at("evals"))):
        blocks.insert(0, (own, origin.at("evals")))
    origins: dict[Location, Origin] = {}
    if not blocks:
        return origins
    from aes.cases.scoring import scoring_for  # It imports checks that a native suite may never need.

    native = case["simulate"]["goal"]
    scoring = scoring_for(origin, reading)
    for key, name in (("each_turn", "query"), ("expect", "conversation")):
        groups = entries_of(native.get(key), origin.at(key)) + [
            (scoring.group(sentence), at.at(name, step, "then", index))
            for evals, at in blocks
            for step, written in enumerate(getattr(evals, name))
            for index, sentence in enumerate(written.then)
        ]
        native[key] = [group for group, _ in groups]
        origins |= {("simulate", "goal", key, index): origin for index, (_, origin) in enumerate(groups)}
    native.setdefault("max_turns", _MAX_TURNS)
    native.setdefault("must_meet", True)
    case.setdefault("min_score", scoring.case_pass_threshold)
    return origins
