"""Scoring for given/when/then files: a case passes if the weighted mean of its sentences reaches a threshold.

Their simulated conversations are judged by `evals`, in a goal or in criteria that share its tag.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from aes.cases.draft import Draft, LoadContext, Origin
from aes.core.fields import Form, Json, Many, Text, Word, as_list
from aes.core.text import JsonObject

SCORING_FILES = ("eval.config.yaml", "config.yaml")
SCORING_KEYS = {"eval", "case_pass_threshold", "grade_pass_threshold", "metric_weights", "skip_mode"}
_MAX_TURNS = 20


class Scoring(Form):
    case_pass_threshold: Annotated[float, Field(gt=0, le=1)] = 0.7
    metric_weights: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = Field(default_factory=dict)
    skip_mode: Literal["exclude", "optimistic", "strict"] = "exclude"

    def options(self, metric: str) -> JsonObject:
        return {"required": False, "metric": metric, "weight": self.metric_weights.get(metric, 1.0)}

    def group(self, sentence: Any) -> JsonObject:
        from aes.checks.sentences import metric_of  # A native suite may never need those checks.

        return {"then": [sentence], **self.options(metric_of(sentence))}


def scoring_for(origin: Origin, context: LoadContext) -> Scoring:
    """Read the nearest configuration file of that format, in the file's folder or above it within the project."""
    folder = Path(origin.file).resolve().parent
    root = context.settings.root
    above = [parent for parent in folder.parents if parent.is_relative_to(root)] or [folder.parent]
    # Any program may have a config.yaml, so only one beside the cases is looked into.
    paths = [*(folder / name for name in SCORING_FILES), *(base / "eval.config.yaml" for base in above)]
    for path in filter(Path.is_file, paths):
        for value, top in context.draw_on(path)[:1]:
            if isinstance(value, dict) and SCORING_KEYS & value.keys():
                return _read(value, top, context)
    return Scoring()


def _read(value: JsonObject, origin: Origin, context: LoadContext) -> Scoring:
    if isinstance(value.get("eval"), dict):
        value = value["eval"]
        origin = origin.at("eval")
    written = {key: value[key] for key in Scoring.model_fields if key in value}
    if isinstance(thresholds := value.get("thresholds"), dict) and "case_pass" in thresholds:
        written["case_pass_threshold"] = thresholds["case_pass"]
    scoring = context.check(Scoring, written, origin) or Scoring()
    if scoring.skip_mode != "exclude" and context.settings.mode.startswith("dev"):
        message = f"aes gives no score to a check that --mode {context.settings.mode} skips. Remove `skip_mode`."
        context.report(origin.at("skip_mode"), message)
    return scoring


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


def apply_criteria(
    criteria: list[tuple[Criterion, Origin]], goal: JsonObject, origin: Origin, draft: Draft, context: LoadContext
) -> None:
    """Add a goal's sentences to a draft, with that format's rule: the goal is met, and the mean score is enough."""
    tags = as_list(goal.get("tags"))
    blocks = [(criterion.evals, at) for criterion, at in criteria if any(tag in tags for tag in criterion.tags)]
    if goal.get("evals") and (own := context.check(Evals, goal["evals"], origin.at("evals"))):
        blocks.insert(0, (own, origin))
    if not blocks:
        return
    simulate = draft.written["simulate"]
    simulate["goal"] = {"max_turns": _MAX_TURNS, "must_meet": True} | simulate["goal"]
    scoring = scoring_for(origin, context)
    for key, name in (("each_turn", "query"), ("expect", "conversation")):
        groups = [
            (scoring.group(sentence), at.at("evals", name, step, "then", index))
            for evals, at in blocks
            for step, written in enumerate(getattr(evals, name))
            for index, sentence in enumerate(written.then)
        ]
        draft.put(("simulate", "goal", key), origin.entries(goal, key) + groups)
    draft.written.setdefault("min_score", scoring.case_pass_threshold)
