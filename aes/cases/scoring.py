"""The given/when/then rule for passing: the weighted mean of the sentences reaches a threshold."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from aes.cases.draft import Origin, Reading, entries_of
from aes.core.fields import Form, Json, Location, Many, Text, Word

SCORING_FILES = ("eval.config.yaml", "config.yaml")
SCORING_KEYS = frozenset(("eval", "case_pass_threshold", "grade_pass_threshold", "metric_weights", "skip_mode"))


class Scoring(Form):
    case_pass_threshold: Annotated[float, Field(gt=0, le=1)] = 0.7
    metric_weights: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = Field(default_factory=dict)
    skip_mode: Literal["exclude", "optimistic", "strict"] = "exclude"

    def options(self, metric: str) -> dict[str, Any]:
        return {"required": False, "metric": metric, "weight": self.metric_weights.get(metric, 1.0)}

    def group(self, sentence: Any) -> dict[str, Any]:
        from aes.checks.sentences import metric_of  # A native suite may never need those checks.

        return {"then": [sentence], **self.options(metric_of(sentence))}


def scoring_for(origin: Origin, reading: Reading) -> Scoring:
    """From the nearest configuration file of that format, in the file's folder or above it within the project."""
    folder = Path(origin.file).resolve().parent
    root = reading.settings.root
    above = [parent for parent in folder.parents if parent.is_relative_to(root)] or [folder.parent]
    for base in (folder, *above):
        for name in SCORING_FILES:
            # Any program may have a config.yaml, so only one beside the cases is looked into.
            if (base == folder or name != "config.yaml") and (base / name).is_file():
                document = reading.document(base / name)
                value = next(iter(document.values), None)
                if isinstance(value, dict) and SCORING_KEYS & value.keys():
                    return _read(value, Origin.top(document), reading)
    return Scoring()


def _read(value: dict[str, Any], origin: Origin, reading: Reading) -> Scoring:
    if isinstance(value.get("eval"), dict):
        value = value["eval"]
        origin = origin.at("eval")
    written = {key: value[key] for key in Scoring.model_fields if key in value}
    if isinstance(thresholds := value.get("thresholds"), dict) and "case_pass" in thresholds:
        written["case_pass_threshold"] = thresholds["case_pass"]
    scoring = reading.check(Scoring, written, origin) or Scoring()
    if scoring.skip_mode != "exclude" and reading.settings.mode.startswith("dev"):
        message = f"aes gives no score to a check that --mode {reading.settings.mode} skips. Remove `skip_mode`."
        reading.report(origin.at("skip_mode"), message)
    return scoring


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


def read_criteria(entries: Iterable[tuple[dict[str, Any], Origin]], reading: Reading) -> Criteria:
    return [(criterion, origin) for entry, origin in entries if (criterion := reading.check(Criterion, entry, origin))]


def apply_criteria(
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
