"""Which checks exist: aes's own, and the judges that users register."""

from collections import ChainMap
from collections.abc import MutableMapping
from typing import Any, TypeVar

from aes.errors import AesError

T = TypeVar("T")

CHECKS = {
    "equals": "aes.judge.checks.text:Equals",
    "contains": "aes.judge.checks.text:Contains",
    "contains_any": "aes.judge.checks.text:ContainsAny",
    "not_contains": "aes.judge.checks.text:NotContains",
    "regex": "aes.judge.checks.text:Regex",
    "length": "aes.judge.checks.text:Length",
    "numbers": "aes.judge.checks.numbers:Numbers",
    "no_prompt_leak": "aes.judge.checks.leak:NoPromptLeak",
    "json_path": "aes.judge.checks.structure:JsonPath",
    "json_schema": "aes.judge.checks.structure:JsonSchema",
    "state": "aes.judge.checks.structure:State",
    "files": "aes.judge.checks.workspace:Files",
    "command": "aes.judge.checks.workspace:Command",
    "lint": "aes.judge.checks.workspace:Lint",
    "tools": "aes.judge.checks.tools:Tools",
    "spans": "aes.judge.checks.spans:Spans",
    "max_latency": "aes.judge.checks.budget:MaxLatency",
    "max_tokens": "aes.judge.checks.budget:MaxTokens",
    "max_cost": "aes.judge.checks.budget:MaxCost",
    "max_steps": "aes.judge.checks.budget:MaxSteps",
    "stable_prefix": "aes.judge.checks.prefix:StablePrefix",
    "llm": "aes.judge.model.rubric:Rubric",
    "questions": "aes.judge.model.questions:Questions",
    "reference": "aes.judge.model.comparison:Reference",
    "pairwise": "aes.judge.model.comparison:Pairwise",
    "human": "aes.judge.checks.human:Human",
    "then": "aes.judge.checks.sentences:Then",
    "grade": "aes.judge.checks.grade:Grade",
    "judge": "aes.judge.checks.custom:Custom",
}
"""Each check's key in `expect`, and its class. `llm` is written `judge: llm`."""
UNLISTED = frozenset(("llm", "grade"))
"""Keys that are never suggested."""

_registered: dict[str, Any] = {}


def register_judge(judge: T) -> T:
    """Make a judge available to every run as `judge: NAME`. It may also decorate a class."""
    add_judge(_registered, judge)
    return judge


def add_judge(judges: MutableMapping[str, Any], judge: Any) -> None:
    judge = judge() if isinstance(judge, type) else judge
    name = getattr(judge, "name", None)
    if not isinstance(name, str) or not name or name == "llm":
        raise AesError(f'the judge {type(judge).__name__} needs a `name` other than "llm", which cases choose it by.')
    if not callable(getattr(judge, "evaluate", None)):
        raise AesError(f'the judge "{name}" needs a method evaluate(self, response, expect).')
    judges[name] = judge


def new_judges() -> MutableMapping[str, Any]:
    """One runner's judges: its own, and behind them those registered for all, now or later."""
    return ChainMap({}, _registered)
