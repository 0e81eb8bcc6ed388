"""Files that hold one `task` with typed `graders`. A task passes when its required graders pass."""

import shlex
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from aes.cases.draft import Draft, Origin, Reading, entries_of, line_of
from aes.core.errors import suggestion
from aes.core.fields import Form, Location, Many, Positive, Text, Word

Group = dict[str, Any]


class _Params(Form):
    def checks(self) -> list[Group]:
        raise NotImplementedError


class _StringMatch(_Params):
    pattern: Word
    mode: Literal["regex", "contains", "exact"] = "contains"
    case_sensitive: bool | None = None

    def checks(self) -> list[Group]:
        return [{"equals" if self.mode == "exact" else self.mode: self.pattern, "case_sensitive": self.case_sensitive}]


class _ToolCallParams(_Params):
    required: Many[Any] = Field(default_factory=list)
    forbidden: Many[Any] = Field(default_factory=list)
    order_matters: bool = False

    def checks(self) -> list[Group]:
        return [{"tools": {"order" if self.order_matters else "required": self.required, "forbidden": self.forbidden}}]


class _StateCheck(_Params):
    expect: dict[str, Any] | None = None
    listed: list[dict[str, Any]] = Field(default_factory=list, alias="checks")

    def checks(self) -> list[Group]:
        states = [entry["expect"] if entry.keys() == {"expect"} else entry for entry in self.listed]
        return [{"state": state} for state in ([self.expect, *states] if self.expect else states or [{}])]


class _Tests(_Params):
    test_files: Many[Word] = Field(default_factory=list)
    test_command: Word = "pytest"
    working_dir: Word = "."

    def checks(self) -> list[Group]:
        files = [shlex.quote(name) for name in self.test_files if name not in self.test_command.split()]
        return [{"command": {"run": " ".join([self.test_command.strip(), *files]), "working_dir": self.working_dir}}]


class _StaticAnalysis(_Params):
    commands: Many[Word] = Field(min_length=1)
    max_issues: int = 0
    working_dir: Word = "."

    def checks(self) -> list[Group]:
        return [{"lint": {"run": self.commands, "max_issues": self.max_issues, "working_dir": self.working_dir}}]


class _Assertion(_Params):
    assertions: Many[Word] = Field(min_length=1)
    require_all: bool = True

    def checks(self) -> list[Group]:
        questions = [f"Is this true: {assertion}" for assertion in self.assertions]
        if self.require_all:
            return [{"questions": [question]} for question in questions]
        return [{"questions": questions, "require_all": False}]


class _RubricParams(_Params):
    rubric: Word
    dimensions: Any = None
    pass_threshold: float | None = None

    def checks(self) -> list[Group]:
        return [{"rubric": self.rubric, "dimensions": self.dimensions, "threshold": self.pass_threshold}]


class _ReferenceParams(_Params):
    reference: Word
    similarity_threshold: float | None = None

    def checks(self) -> list[Group]:
        return [{"reference": self.reference, "threshold": self.similarity_threshold}]


class _PairwiseParams(_Params):
    reference_transcript: Word
    criteria: Any = None

    def checks(self) -> list[Group]:
        return [{"pairwise": self.reference_transcript, "criteria": self.criteria}]


class _HumanParams(_Params):
    mode: Text = ""
    rubric: Word | None = None
    dimensions: Any = None

    def checks(self) -> list[Group]:
        return [{"human": self.rubric or True, "dimensions": self.dimensions}]


_TYPES: dict[str, type[_Params]] = {
    "string_match": _StringMatch,
    "tool_calls": _ToolCallParams,
    "state_check": _StateCheck,
    "deterministic_tests": _Tests,
    "static_analysis": _StaticAnalysis,
    "llm_assertion": _Assertion,
    "llm_rubric": _RubricParams,
    "llm_reference": _ReferenceParams,
    "llm_pairwise": _PairwiseParams,
    "human": _HumanParams,
}
_EMPTY_IF_BLANK = BeforeValidator(lambda value: {} if value is None else value)


class _Grader(Form):
    type: Word
    weight: Annotated[float, Field(ge=0)] = 1.0
    required: bool = True
    params: Annotated[dict[str, Any], _EMPTY_IF_BLANK] = Field(default_factory=dict)


class _Environment(Form):
    isolation: bool = False
    timeout: Positive | None = None
    setup_commands: Many[Word] | None = None
    teardown_commands: Many[Word] | None = None
    working_dir: Word | None = None


class _Task(Form):
    id: Word
    description: Text = ""
    input: Any
    graders: list[Any] = Field(min_length=1)
    metadata: Annotated[dict[str, Any], _EMPTY_IF_BLANK] = Field(default_factory=dict)
    environment: Annotated[_Environment, _EMPTY_IF_BLANK] = Field(default_factory=_Environment)


def read(value: dict[str, Any], top: Origin, reading: Reading) -> Iterator[Draft]:
    for key in value:
        if key not in ("task", "$schema") and not key.startswith("x-"):
            reading.report(top.at(key), f'unknown key "{key}". Indent it under `task`, or remove it.')
    origin = top.at("task")
    problems_before = len(reading.problems)
    task = reading.check(_Task, value["task"], origin)
    graders = entries_of(value["task"].get("graders"), origin.at("graders")) if isinstance(value["task"], dict) else []
    groups = [(group, at.at("params")) for entry, at in graders for group in _groups(entry, at, reading)]
    if not task or len(reading.problems) > problems_before:
        return
    written = {
        "id": task.id,
        "description": task.description,
        "input": task.input,
        "text_input": task.input.get("prompt") if isinstance(task.input, dict) else None,
        "category": task.metadata.get("category"),
        "tags": task.metadata.get("tags") or [],
        "metadata": task.metadata,
        "timeout": task.environment.timeout,
        "workspace": _workspace(task.environment, [group for group, _ in groups], reading),
        "expect": [group for group, _ in groups],
    }
    origins: dict[Location, Origin] = {("expect", index): at for index, (_, at) in enumerate(groups)}
    origins |= {("workspace",): origin.at("environment"), ("text_input",): origin.at("input", "prompt")}
    origins |= {(key,): origin.at("metadata", key) for key in ("category", "tags")}
    yield Draft(written, origin, line_of(value["task"]), origins)


def _groups(entry: Any, origin: Origin, reading: Reading) -> list[Group]:
    if not (grader := reading.check(_Grader, entry, origin)):
        return []
    if grader.type not in _TYPES:
        reading.report(origin.at("type"), f'unknown grader type "{grader.type}". {suggestion(grader.type, _TYPES)}')
        return []
    params = reading.check(_TYPES[grader.type], grader.params, origin.at("params"))
    checks = params.checks() if params else []
    return [
        {key: value for key, value in check.items() if value is not None}
        | {"weight": grader.weight / len(checks), "required": grader.required}
        for check in checks
    ]


def _workspace(environment: _Environment, groups: list[Group], reading: Reading) -> dict[str, Any] | None:
    """Always a temporary folder: a `working_dir` that the project has is copied, never worked in."""
    workspace: dict[str, Any] = {"setup": environment.setup_commands, "teardown": environment.teardown_commands}
    if (folder := environment.working_dir) and folder != ".":
        exists = "\0" not in folder and len(folder) < 256 and (reading.settings.root / folder).is_dir()
        workspace["copy_from" if exists else "working_dir"] = folder
    workspace = {key: value for key, value in workspace.items() if value}
    needed = workspace or environment.isolation or any(group.keys() & {"command", "lint"} for group in groups)
    return workspace if needed else None
