"""Which checks exist: aes's own, and the judges that users register."""

from collections import ChainMap
from collections.abc import MutableMapping
from typing import Any, TypeVar

from aes.core.errors import AesError
from aes.core.text import JsonObject

T = TypeVar("T")

CHECKS = {
    "equals": "aes.checks.data:Equals",
    "contains": "aes.checks.text:Contains",
    "contains_any": "aes.checks.text:ContainsAny",
    "not_contains": "aes.checks.text:NotContains",
    "regex": "aes.checks.text:Regex",
    "length": "aes.checks.text:Length",
    "numbers": "aes.checks.numbers:Numbers",
    "no_prompt_leak": "aes.checks.leak:NoPromptLeak",
    "json_path": "aes.checks.data:JsonPath",
    "json_schema": "aes.checks.data:JsonSchema",
    "state": "aes.checks.data:State",
    "files": "aes.checks.workspace:Files",
    "command": "aes.checks.workspace:Command",
    "lint": "aes.checks.workspace:Lint",
    "tools": "aes.checks.tools:Tools",
    "spans": "aes.checks.tools:Spans",
    "max_latency": "aes.checks.budget:MaxLatency",
    "max_tokens": "aes.checks.budget:MaxTokens",
    "max_cost": "aes.checks.budget:MaxCost",
    "max_steps": "aes.checks.budget:MaxSteps",
    "stable_prefix": "aes.checks.prefix:StablePrefix",
    "llm": "aes.checks.model:Rubric",
    "questions": "aes.checks.model:Questions",
    "reference": "aes.checks.model:Reference",
    "pairwise": "aes.checks.model:Pairwise",
    "human": "aes.checks.human:Human",
    "then": "aes.checks.sentences:Then",
    "grade": "aes.checks.sentences:Grade",
    "judge": "aes.checks.sentences:UserJudge",
}
"""Each check's key in `expect`, and its class. `llm` is written `judge: llm`."""
UNLISTED = frozenset(("llm", "grade"))
"""Keys that are never suggested."""

_registered: JsonObject = {}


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
    """Return a table for one runner's own judges. It falls back on those registered for all, now or later."""
    return ChainMap({}, _registered)
