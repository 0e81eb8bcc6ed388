"""Other tools' case files, each translated into drafts of aes's own. `load` tells them apart.

- `read_scenarios`: given/when/then files, and `read_personas` for the personas that come with them.
- `read_task`: one `task` with typed `graders`. It passes when its required graders pass.
- `read_conversations`: scripted conversations. One passes when the judge says yes to each expected behaviour.
- `read_front_matter`: Markdown with `evals` in its front matter. The body is the input.
"""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from aes.cases import native
from aes.cases.draft import DATA_SUFFIXES, Draft, Entry, LoadContext, Origin, Origins, entries_of, line_of, readable
from aes.cases.examples import expand
from aes.cases.scoring import Scoring, scoring_for
from aes.core.errors import InvalidInput, suggestion
from aes.core.fields import (
    Form,
    Fraction,
    Json,
    Many,
    Message,
    Positive,
    Text,
    Word,
    Words,
    as_list,
    size,
    typed,
)
from aes.core.files import read_text, shown
from aes.core.source_file import MAX_BYTES, SourceFile
from aes.core.text import JsonObject, without

_QUERY_KEYS = ("query", "a query")
_SKIPPED_GRADES = {"optimistic": (1.0, "passed"), "strict": (0.0, "failed"), "exclude": (None, "skipped")}
"""The score and the status of a skipped grade, by `skip_mode`."""
_EMPTY_IF_BLANK = BeforeValidator(lambda value: {} if value is None else value)
_OptionalMapping = Annotated[JsonObject, _EMPTY_IF_BLANK, Field(default_factory=dict)]
_OptionalList = Annotated[Many[Any], Field(default_factory=list)]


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
    then: _OptionalList
    grades: list[_GivenScore] = Field(default_factory=list)
    error: Text | None = None


class _Scenario(_Stage):
    id: Word | None = None
    name: Word | None = None
    category: Text | None = None
    tags: Words
    given: JsonObject = Field(default_factory=dict)
    stages: list[_Stage] = Field(default_factory=list)
    examples: Any = None


class _Background(Form):
    category: Text | None = None
    given: JsonObject = Field(default_factory=dict)


class _File(Form):
    background: _Background = Field(default_factory=_Background)
    cases: list[Any] = Field(min_length=1)


def read_scenarios(value: JsonObject, origin: Origin, context: LoadContext) -> Iterator[Draft]:
    scoring = scoring_for(origin, context)
    file = context.check(_File, value, origin)
    background = file.background if file else _Background()
    entries = origin.entries(value, "cases")
    context.charge(origin, values=len(entries) * size(background.given)[0])
    for entry, at in entries:
        if not (case := context.check(_Scenario, entry, at)):
            continue
        stages = [(case, at), *entries_of(case.stages, at.at("stages"))]
        groups = [group for stage, place in stages for group in _stage_groups(stage, place, scoring)]
        if not groups:
            context.report(at, "this case has no sentences. Add `then`, such as `- response should contain: hello`.")
            continue
        when = case.when or next((stage.when for stage in case.stages), "")
        written = input_and_context(background.given | case.given, when) | {
            "description": case.name or "",
            "category": case.category or background.category,
            "tags": case.tags,
            "min_score": scoring.case_pass_threshold,
        }
        if name := case.id or re.sub(r"\W+", "_", (case.name or "").lower()).strip("_"):
            written["id"] = name
        if case.examples is not None:
            written["examples"] = case.examples
        yield from expand(Draft(written, at, line_of(entry)).put(("expect",), groups), context)


def input_and_context(given: JsonObject, when: str) -> JsonObject:
    """Split `given` into a case's input, which is the query, and its context. With no query, all of it is the input."""
    key = next((key for key in given if key.lower() in _QUERY_KEYS), None)
    if key is None:
        return {"input": given or when or None}
    return {"input": given[key], "context": without(given, key) or None}


def _stage_groups(stage: _Stage, origin: Origin, scoring: Scoring) -> Iterator[Entry]:
    for index, sentence in enumerate(stage.then):
        yield scoring.group(sentence), origin.at("then", index)
    for index, grade in enumerate(stage.grades):
        as_given = (grade.score, "passed" if grade.passed else "failed")
        score, status = _SKIPPED_GRADES[scoring.skip_mode] if grade.skipped else as_given
        fixed = {"criterion": grade.criterion, "score": score, "status": status}
        yield {"grade": fixed, **scoring.options(grade.metric)}, origin.at("grades", index)
    if stage.error:
        yield {"grade": {"criterion": stage.error, "status": "error"}, "weight": 0}, origin.at("error")


def read_personas(value: JsonObject, origin: Origin, context: LoadContext) -> Iterator[Draft]:
    """Yield a case for each persona and each goal that it lists, from its own file or the files beside it."""
    suite = dict(value)
    for path in sorted(Path(origin.file).resolve().parent.iterdir()):
        if path.suffix.lower() not in DATA_SUFFIXES or path.name.startswith((".", "_")):
            continue
        try:
            values = context.peek(path).values
        except InvalidInput as error:
            context.add(error.diagnostics if re.search("goal|criteri", path.name.lower()) else ())
            continue
        mappings = [each for each in values if isinstance(each, dict) and not each.keys() & {"id", "cases", "personas"}]
        for key in ("goals", "criteria"):
            if key not in value and any(key in mapping for mapping in mappings):
                suite.setdefault(key, []).append(path.name)
    return native.read(suite, origin, context)


Checks = list[JsonObject]
"""Groups of checks, as under `expect`."""


class _Params(Form):
    """A grader's `params`. By default they are the keys of one check, under their `serialization_alias`."""

    def checks(self) -> Checks:
        return [self.model_dump(by_alias=True)]


class _StringMatch(_Params):
    pattern: Word
    mode: Literal["regex", "contains", "exact"] = "contains"
    case_sensitive: bool | None = None

    def checks(self) -> Checks:
        return [{"equals" if self.mode == "exact" else self.mode: self.pattern, "case_sensitive": self.case_sensitive}]


class _ToolCallParams(_Params):
    required: _OptionalList
    forbidden: _OptionalList
    order_matters: bool = False

    def checks(self) -> Checks:
        return [{"tools": {"order" if self.order_matters else "required": self.required, "forbidden": self.forbidden}}]


class _StateCheck(_Params):
    expect: JsonObject | None = None
    listed: list[JsonObject] = Field(default_factory=list, alias="checks")

    def checks(self) -> Checks:
        states = [entry["expect"] if entry.keys() == {"expect"} else entry for entry in self.listed]
        return [{"state": state} for state in ([self.expect, *states] if self.expect else states or [{}])]


class _Tests(_Params):
    test_files: Words
    test_command: Word = "pytest"
    working_dir: Word = "."

    def checks(self) -> Checks:
        files = [shlex.quote(name) for name in self.test_files if name not in self.test_command.split()]
        return [{"command": {"run": " ".join([self.test_command.strip(), *files]), "working_dir": self.working_dir}}]


class _StaticAnalysis(_Params):
    commands: Many[Word] = Field(min_length=1)
    max_issues: int = 0
    working_dir: Word = "."

    def checks(self) -> Checks:
        return [{"lint": {"run": self.commands, "max_issues": self.max_issues, "working_dir": self.working_dir}}]


class _Assertion(_Params):
    assertions: Many[Word] = Field(min_length=1)
    require_all: bool = True

    def checks(self) -> Checks:
        questions = [f"Is this true: {assertion}" for assertion in self.assertions]
        if self.require_all:
            return [{"questions": [question]} for question in questions]
        return [{"questions": questions, "require_all": False}]


class _RubricParams(_Params):
    rubric: Word
    dimensions: Any = None
    pass_threshold: float | None = Field(None, serialization_alias="threshold")


class _ReferenceParams(_Params):
    reference: Word
    similarity_threshold: float | None = Field(None, serialization_alias="threshold")


class _PairwiseParams(_Params):
    reference_transcript: Word = Field(serialization_alias="pairwise")
    criteria: Any = None


class _HumanParams(_Params):
    mode: Text = ""
    rubric: Word | None = None
    dimensions: Any = None

    def checks(self) -> Checks:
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


class _Grader(Form):
    type: Word
    weight: Annotated[float, Field(ge=0)] = 1.0
    required: bool = True
    params: _OptionalMapping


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
    metadata: _OptionalMapping
    environment: Annotated[_Environment, _EMPTY_IF_BLANK] = Field(default_factory=_Environment)


def read_task(value: JsonObject, top: Origin, context: LoadContext) -> Iterator[Draft]:
    for key in without(value, "task"):
        context.report(top.at(key), f'unknown key "{key}". Indent it under `task`, or remove it.')
    origin = top.at("task")
    mistakes_before = len(context.diagnostics)
    entry = value["task"]
    task = context.check(_Task, entry, origin)
    graders = origin.entries(entry, "graders") if isinstance(entry, dict) else []
    groups = [(group, at.at("params")) for grader, at in graders for group in _groups(grader, at, context)]
    if not task or len(context.diagnostics) > mistakes_before:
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
        "workspace": _workspace(task.environment, [group for group, _ in groups], context),
    }
    origins: Origins = {
        ("workspace",): origin.at("environment"),
        ("text_input",): origin.at("input", "prompt"),
        ("category",): origin.at("metadata", "category"),
        ("tags",): origin.at("metadata", "tags"),
    }
    yield Draft(written, origin, line_of(entry), origins).put(("expect",), groups)


def _groups(entry: Any, origin: Origin, context: LoadContext) -> Checks:
    if not (grader := context.check(_Grader, entry, origin)):
        return []
    if grader.type not in _TYPES:
        context.report(origin.at("type"), f'unknown grader type "{grader.type}". {suggestion(grader.type, _TYPES)}')
        return []
    params = context.check(_TYPES[grader.type], grader.params, origin.at("params"))
    checks = params.checks() if params else []
    given = [{key: value for key, value in check.items() if value is not None} for check in checks]
    return [check | {"weight": grader.weight / len(checks), "required": grader.required} for check in given]


def _workspace(environment: _Environment, groups: Checks, context: LoadContext) -> JsonObject | None:
    """Describe a task's workspace. It is a temporary folder: a `working_dir` of the project's is copied."""
    workspace: JsonObject = {"setup": environment.setup_commands, "teardown": environment.teardown_commands}
    if (folder := environment.working_dir) and folder != ".":
        exists = len(folder) < 256 and os.path.isdir(context.settings.root / folder)
        workspace["copy_from" if exists else "working_dir"] = folder
    workspace = {key: value for key, value in workspace.items() if value}
    needed = workspace or environment.isolation or any(group.keys() & {"command", "lint"} for group in groups)
    return workspace if needed else None


class _Message(Form):
    role: Literal["user", "assistant"] = "user"
    content: Message


class _Script(Form):
    """One scripted conversation. Its other keys are notes of all sorts, which are kept as metadata."""

    model_config = ConfigDict(extra="allow")

    id: Word
    description: Text = ""
    category: Text | None = None
    priority: Word | None = None
    tags: Words
    conversation: list[_Message] = Field(min_length=1)
    ground_truth: Json = None
    expected_behavior: Many[Word] = Field(min_length=1)


def read_conversations(entries: list[Any], origin: Origin, context: LoadContext) -> Iterator[Draft]:
    for entry, at in entries_of(entries, origin):
        if not (script := context.check(_Script, entry, at)):
            continue
        for index, message in enumerate(script.conversation):
            if message.role != "user":
                text = "the agent writes its own turns, so a scripted one would not be sent. Remove it."
                context.report(at.at("conversation", index), text)
        for key in {"expect", "policies"}.intersection(entry):
            context.report(at.at(key), f'"{key}" would never be checked here. Write the case with `turns` instead.')
        questions = [f"Does the agent meet this expectation in the conversation: {b}" for b in script.expected_behavior]
        written = {
            "id": script.id,
            "description": script.description,
            "category": script.category,
            "tags": script.tags + as_list(script.priority),
            "turns": [{"user": message.content} for message in script.conversation],
            "context": script.ground_truth,
            "metadata": typed(script.model_extra),
            "expect": {"questions": questions, "show": [] if script.ground_truth is None else ["context"]},
        }
        origins: Origins = {("turns",): at.at("conversation"), ("expect",): at.at("expected_behavior")}
        yield Draft(written, at, line_of(entry), origins)


_OPENS = re.compile(r"\s*---[ \t]*\n")
_CLOSES = re.compile(r"(?m)^(---|\.\.\.)[ \t]*$")
_EVALS = re.compile(r"(?mi)^[\"']?evals?[\"']?[ \t]*:")


def read_front_matter(path: Path, named: bool, context: LoadContext) -> Iterator[Draft]:
    text = read_text(path, MAX_BYTES)
    start = _OPENS.match(text)
    end = start and _CLOSES.search(text, start.end())
    if not start or not _EVALS.search(text, 0, end.start() if end else len(text)):
        if named:
            raise InvalidInput.at(shown(path), "the file has no `evals` in its front matter. Add some.", 1)
        return
    if not end:
        raise InvalidInput.at(shown(path), "the front matter never ends. Add a line of --- below it.", 1)
    document = SourceFile(path, text[: end.start()])
    head, top = context.documents(document)[0]
    origin = top.at("evals")
    if not isinstance(head, dict) or "evals" not in head:
        key = next((key for key in head if key.lower().startswith("eval")), "")
        context.report(top.at(key), f'unknown key "{key}". {suggestion(key, ["evals"])}')
        return
    if not (body := text[end.end() :].strip()):
        context.report(origin, "the body is the input, and it is empty. Write it below the front matter.")
        return
    evals = head["evals"]
    origins: Origins = {("expect",): origin}
    if not isinstance(evals, dict):
        evals = {"questions": evals}
        origins["expect", "questions"] = origin
    yield Draft({"id": readable(path.stem), "input": body, "expect": evals}, origin, document.line(("evals",)), origins)
