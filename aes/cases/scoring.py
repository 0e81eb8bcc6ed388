"""The given/when/then rule for passing: the weighted mean of the sentences reaches a threshold."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from aes.cases.draft import Origin, Reading
from aes.cases.shapes import SCORING_FILES, SCORING_KEYS
from aes.checks.sentences import metric_of
from aes.core.fields import Form


class Scoring(Form):
    case_pass_threshold: Annotated[float, Field(gt=0, le=1)] = 0.7
    metric_weights: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = Field(default_factory=dict)
    skip_mode: Literal["exclude", "optimistic", "strict"] = "exclude"

    def options(self, metric: str) -> dict[str, Any]:
        return {"required": False, "metric": metric, "weight": self.metric_weights.get(metric, 1.0)}

    def group(self, sentence: Any) -> dict[str, Any]:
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
