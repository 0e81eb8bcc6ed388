"""Which checks exist: aes's own, and the judges that users register."""

from collections import ChainMap
from collections.abc import MutableMapping
from typing import Any, TypeVar

from aes.errors import AesError

T = TypeVar("T")

CHECKS = {
    "equals": "aes.judge.text:Equals",
    "contains": "aes.judge.text:Contains",
    "contains_any": "aes.judge.text:ContainsAny",
    "not_contains": "aes.judge.text:NotContains",
    "regex": "aes.judge.text:Regex",
    "length": "aes.judge.text:Length",
    "numbers": "aes.judge.numbers:Numbers",
    "no_prompt_leak": "aes.judge.leak:NoPromptLeak",
    "json_path": "aes.judge.structure:JsonPath",
    "json_schema": "aes.judge.structure:JsonSchema",
    "state": "aes.judge.structure:State",
    "files": "aes.judge.workspace:Files",
    "command": "aes.judge.workspace:Command",
    "lint": "aes.judge.workspace:Lint",
    "tools": "aes.judge.tools:Tools",
    "spans": "aes.judge.spans:Spans",
    "max_latency": "aes.judge.budget:MaxLatency",
    "max_tokens": "aes.judge.budget:MaxTokens",
    "max_cost": "aes.judge.budget:MaxCost",
    "max_steps": "aes.judge.budget:MaxSteps",
    "llm": "aes.judge.rubric:Rubric",
    "questions": "aes.judge.questions:Questions",
    "reference": "aes.judge.comparison:Reference",
    "pairwise": "aes.judge.comparison:Pairwise",
    "human": "aes.judge.human:Human",
    "then": "aes.judge.sentences:Then",
    "grade": "aes.judge.grade:Grade",
    "judge": "aes.judge.custom:Custom",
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
