"""Reads promptfoo's configs. A test becomes a case, and an assertion a check of the same meaning.

An assertion that no check equals becomes a question for a person, so its case is pending and never passes without it.
"""

import csv
import functools
import glob
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from aes.cases.draft import DATA_SUFFIXES, MAX_CASES
from aes.cases.examples import RowNames, column, read_rows
from aes.checks.judging import Planner
from aes.commands.importing.conversation import Conversation, LoggedTurn
from aes.commands.importing.entries import Entry, ImportResult
from aes.core.errors import InvalidInput
from aes.core.fields import Mistake, as_list, typed
from aes.core.files import read_text, shown
from aes.core.source_file import MAX_BYTES, SourceFile
from aes.core.text import JsonObject, as_text, clip, without
from aes.providers.api import UNREADABLE, as_object, filled, has_any

_FILE = "file://"
_NEEDS = "is no promptfoo config that aes can read. Each test is a mapping, with `vars` and a list under `assert`."
_CODE = re.compile(r"\.(py|[cm]?[jt]s|rb|sh)(:[\w.]+)?$")
_CANNOT_CONVERT = (*UNREADABLE, ArithmeticError, InvalidInput, jinja2.TemplateError)
_CONTAINS = re.compile(r"(i?)contains(-all|-any)?")
_ONLY_JSON = r'(?s)\A\s*(\{.*\}|\[.*\]|".*"|[\w.+-]+)\s*\Z'
"""`json_schema` alone would also take JSON in a code fence."""
_ANY_JSON = {"type": ["object", "array", "string", "number", "boolean", "null"]}
_CHANGE_THE_MEANING = ("transform", "postprocess", "rubricPrompt", "assertScoringFunction")
_IN_A_CELL = re.compile(
    r"(?s)((?:not-)?(?:i?contains(?:-\w+)?|is-[\w-]+|equals|regex|starts-with|word-count|latency|cost|llm-rubric|grade"
    r"|factuality|g-eval|javascript|fn|eval|python|ruby|file|webhook|similar(?::(?:cosine|dot|euclidean))?|levenshtein"
    r"|(?:model-graded|context|trace|rouge)-[\w-]+|trajectory:[\w-]+|\w+-(?:rubric|relevance)|perplexity(?:-score)?"
    r"|[bg]leu|meteor|classifier|moderation|guardrails|finish-reason|tool-call-f1|skill-used|pi))"
    r"(?:\(([\d.]+)\))?(?::(.*))?"
)
"""A table's assertion: its type, threshold and value. A cell that begins with no type is the whole expected answer."""


def is_config(value: Any) -> bool:
    return has_any(value, "tests", "scenarios") and has_any(value, "prompts", "providers", "targets", "defaultTest")


def read_configs(entries: Sequence[Entry], imported: ImportResult) -> None:
    names = RowNames(imported.settings)
    for entry in entries:
        with imported.reading(entry, _NEEDS, "the file"):
            config = _Config(entry, imported)
            for test, variables in config.tests():
                words = re.findall(r"\w+", str(test.get("description") or "").lower())
                name = names.of(variables | {"id": "-".join(words[:10])}, [key for key in variables if key != "id"])
                imported.conversations.append(config.case(name, test, variables))


class _Config:
    """One config file, with the files that it names."""

    def __init__(self, entry: Entry, imported: ImportResult) -> None:
        self._entry = entry
        self._imported = imported
        self._planner = Planner(imported.settings, None)
        self._written = _data(entry.file)
        self._defaults = self._with_variables_read(as_object(self._resolved(self._written.get("defaultTest"))))

    def tests(self) -> Iterator[tuple[JsonObject, JsonObject]]:
        """Yield each test, joined with the defaults, once for each combination of its variables."""
        layers = [[test] for test in self._tests_in(self._written.get("tests"))]
        for scenario in itertools.chain.from_iterable(map(self._tests_in, as_list(self._written.get("scenarios")))):
            own = list(self._tests_in(scenario.get("tests"))) or [{}]
            layers += ([shared, test] for shared in self._tests_in(scenario["config"]) for test in own)
        for tests in layers:
            test = functools.reduce(self._joined, tests, self._joined({}, self._defaults))
            expands = not test["options"].get("disableVarExpansion")
            choices = [self._choices(value) if expands else [value] for value in test["vars"].values()]
            if len(self._imported.conversations) + math.prod(map(len, choices)) > MAX_CASES:
                raise InvalidInput.at(shown(self._entry.file), f"past the limit of {MAX_CASES:,} cases. Split it.")
            for values in itertools.product(*choices):
                yield test, dict(zip(test["vars"], values, strict=True))

    def case(self, name: str, test: JsonObject, variables: JsonObject) -> Conversation:
        lacking = []
        for key, value in variables.items():
            try:
                variables[key] = self._value(value, variables)
            except _CANNOT_CONVERT:
                if str(value).startswith(_FILE):
                    lacking.append(f"the variable {key} from {value}")
        conversation = Conversation(name)
        conversation.turns.append(LoggedTurn(self._message(test, variables, conversation)))
        checks = []
        for assertion in self._assertions(test["assert"]):
            try:
                checks.append(self._check(assertion, test, variables))
            except _CANNOT_CONVERT:
                changes = "".join(f" with its {key}" for key in self._changes(assertion, test))
                lacking.append(f"the assertion {assertion['type']}{changes}")
                wanted = clip(as_text(filled(assertion, "value", "threshold", "assert")), 2000)
                checks.append({"human": f"Does the answer meet {lacking[-1]}? {wanted}"})
        can_fail = any(check.get("weight") != 0 for check in checks)
        if not can_fail or (lacking and not any("human" in check for check in checks)):
            checks.append({"human": True})
        conversation.left_out += [f"{what}, which leaves a case pending" for what in lacking]
        conversation.left_out += [f"a test's own {key}" for key in filled(test, "provider", "providerOutput")]
        scored = filled({"min_score": test.get("threshold")})
        conversation.keys = filled(test | {"context": variables}, "description", "context", "metadata") | scored
        conversation.keys["expect"] = checks
        return conversation

    def _files(self, name: str, folder: Path | None = None) -> list[Path]:
        """Return the files that a name or a pattern finds. With none, reading the name then says that it is missing."""
        folder, name = folder or self._entry.file.parent, name.removeprefix(_FILE)
        return [folder / found for found in sorted(glob.glob(name, root_dir=folder, recursive=True)) or [name]]

    def _resolved(self, written: Any) -> Any:
        """Return what a file's name or a `$ref` stands for. Anything else stands for itself."""
        if isinstance(written, str):
            return _data(self._files(written)[0])
        if not has_any(written, "$ref"):
            return written
        file, _, pointer = written["$ref"].partition("#")
        found = self._resolved(file) if file else self._written
        for key in pointer.split("/")[1:]:
            found = found[int(key) if isinstance(found, list) else key]
        return found

    def _tests_in(self, written: Any, folder: Path | None = None) -> Iterator[JsonObject]:
        for each in as_list(written):
            name = each if isinstance(each, str) else each.get("path")
            if not name:
                yield self._with_variables_read(self._resolved(each), folder)
            elif "://" in name.removeprefix(_FILE) or _CODE.search(name) or re.search(r"\.xlsx?(#|$)", name):
                message = f"takes tests from {name}, which aes cannot read. Save them as CSV or YAML."
                self._imported.skip(self._entry.diagnostic(message, "the file"))
            else:
                for path in self._files(name, folder):
                    is_data = path.suffix.lower() in DATA_SUFFIXES
                    yield from self._tests_in(_data(path), path.parent) if is_data else map(_from_row, read_rows(path))

    def _with_variables_read(self, test: JsonObject, folder: Path | None = None) -> JsonObject:
        """`vars` may name files, which are found from the folder of the file that holds the test."""
        variables = {}
        for some in as_list(test.get("vars")):
            for each in map(_data, self._files(some, folder)) if isinstance(some, str) else [some]:
                variables.update(each)
        return test | {"vars": variables}

    def _joined(self, base: JsonObject, test: JsonObject) -> JsonObject:
        options = as_object(base.get("options")) | as_object(test.get("options"))
        variables = base.get("vars", {}) | test.get("vars", {})
        inherited = [] if options.get("disableDefaultAsserts") else as_list(base.get("assert"))
        metadata = as_object(base.get("metadata")) | as_object(test.get("metadata"))
        joined = {"vars": variables, "assert": inherited + as_list(test.get("assert")), "metadata": metadata}
        return without(base, "description") | test | joined | {"options": options}

    def _choices(self, value: Any) -> list[Any]:
        """A list of texts, or a pattern of files, gives a variable one value after another."""
        if isinstance(value, str) and value.startswith(_FILE) and "*" in value:
            return [f"{_FILE}{path.absolute()}" for path in self._files(value)]
        return value if isinstance(value, list) and value and isinstance(value[0], str) else [value]

    def _value(self, written: Any, variables: JsonObject) -> Any:
        """Return a value with its file read, or with its variables filled in."""
        if isinstance(written, list):
            return [self._value(item, variables) for item in written]
        if not isinstance(written, str):
            return written
        if not written.startswith(_FILE):
            return _rendered(written, variables, is_strict=True)
        if _CODE.search(written):
            raise ValueError("code is not run")
        path = self._files(written)[0]
        return _data(path) if path.suffix.lower() in DATA_SUFFIXES else read_text(path, MAX_BYTES).strip()

    def _message(self, test: JsonObject, variables: JsonObject, conversation: Conversation) -> Any:
        """Return the first prompt, filled in. Where that is no plain text, the agent gets the variables instead."""
        prompts = self._written.get("prompts") or ""
        first, *others = [prompts] if isinstance(prompts, str) else prompts
        try:
            prompt = first if isinstance(first, str) else first.get("raw") or first["id"]
            names_a_file = re.fullmatch(r"[\w./*-]+\.\w{1,5}(:\w+)?", prompt)
            if names_a_file or prompt.startswith(_FILE):
                prompt = self._value(_FILE + prompt.removeprefix(_FILE), {})
            prompt, *more = map(str.strip, re.split(r"(?m)^---\s*$", prompt))
            if re.match(r"\s*(\[\s*\{|exec:|$)", prompt):
                raise ValueError("a chat's messages, or a program")
            text = _rendered(prompt, variables, is_strict=False)
        except _CANNOT_CONVERT:
            if first:
                conversation.left_out.append("a prompt that is no plain text, so the agent gets the variables")
            return next(iter(variables.values())) if len(variables) == 1 else variables
        unset = sorted(set(map(column, _template(prompt, is_strict=False)[1])).difference(map(column, variables)))
        conversation.left_out += [f"the prompt's variable {name}, which the test does not set" for name in unset]
        if others or more:
            conversation.left_out.append("every prompt but the first")
        return test["options"].get("prefix", "") + text + test["options"].get("suffix", "")

    def _assertions(self, written: Any) -> Iterator[JsonObject]:
        for each in as_list(written):
            for assertion in as_list(self._resolved(each)):
                is_plain_set = assertion["type"] == "assert-set" and not has_any(assertion, "threshold", "weight")
                yield from self._assertions(assertion["assert"]) if is_plain_set else [assertion]

    def _changes(self, assertion: JsonObject, test: JsonObject) -> JsonObject:
        """Return the options that make an assertion judge something else than the answer, or in another way."""
        providers = map(as_object, as_list(self._written.get("providers") or self._written.get("targets")))
        changes = {key: True for each in (assertion, test, test["options"], *providers) for key in each if each[key]}
        asks_a_model = re.search("rubric|grade|factuality|g-eval", assertion["type"])
        return filled(changes if asks_a_model else without(changes, "rubricPrompt"), *_CHANGE_THE_MEANING)

    def _check(self, assertion: JsonObject, test: JsonObject, variables: JsonObject) -> JsonObject:
        """Return the check that means what the assertion does. Raises one of `_CANNOT_CONVERT` where none does."""
        is_scored = bool(test.get("threshold"))
        value = self._value(assertion.get("value"), variables)
        check = _equivalent(assertion["type"], value, assertion.get("threshold"), is_scored=is_scored)
        check |= {key: self._value(assertion[key], variables) for key in ("weight", "metric") if key in assertion}
        if is_scored or assertion.get("weight") == 0:
            check["required"] = False
        mistakes: list[Mistake] = []
        self._planner.checks(check, ("expect",), mistakes)
        if mistakes or self._changes(assertion, test):
            raise ValueError("no check has this meaning")
        return check


def _data(path: Path) -> Any:
    return typed(SourceFile(path).values[0])


def _from_row(row: JsonObject) -> JsonObject:
    """Return the test of a JSON Lines object, or of a table's row. There `__expected` is spelled `_expected`."""
    if has_any(row, "vars", "assert") and not isinstance(row.get("vars", row.get("assert")), str):
        return row
    assertions = []
    for name in (name for name in row if name.startswith("_expected") and row[name]):
        typed_cell = _IN_A_CELL.fullmatch(row[name])
        kind, threshold, value = typed_cell.groups("") if typed_cell else ("equals", "", row[name])
        threshold = row.get(f"_config:{name}:threshold") or threshold
        assertion = {"type": kind, "value": value.strip(), "threshold": threshold and float(threshold)}
        assertions.append(filled(assertion | {"metric": row.get("_metric")}))
    return {
        "vars": {name: cell for name, cell in row.items() if not name.startswith("_")},
        "assert": assertions,
        "options": {key: row.get(f"_{key}", "") for key in ("prefix", "suffix") if f"_{key}" in row},
        "metadata": {name.partition(":")[2]: cell for name, cell in row.items() if name.startswith("_metadata:")},
    } | filled({"description": row.get("_description"), "threshold": float(row.get("_threshold") or 0)})


@functools.lru_cache(maxsize=256)
def _template(text: str, is_strict: bool) -> tuple[jinja2.Template, set[str]]:
    """Compile Nunjucks text, which Jinja reads alike, and return it with the names of its variables."""
    undefined = jinja2.StrictUndefined if is_strict else jinja2.Undefined
    environment = ImmutableSandboxedEnvironment(undefined=undefined, keep_trailing_newline=True, finalize=_as_shown)
    environment.filters["dump"] = environment.filters["tojson"]
    return environment.from_string(text), jinja2.meta.find_undeclared_variables(environment.parse(text))


def _as_shown(value: Any) -> Any:
    return as_text(value) if isinstance(value, bool | dict | list) else "" if value is None else value


def _rendered(text: str, variables: JsonObject, is_strict: bool) -> str:
    if "{" not in text:
        return text
    template, names = _template(text, is_strict)
    columns = {name: variables[column(name)] for name in names if column(name) in variables}  # As a table spells them.
    return template.render(columns | variables)


def _equivalent(kind: str, value: Any, threshold: float | None, *, is_scored: bool) -> JsonObject:
    """Return the check for one of promptfoo's types. `is_scored` says that a part of a score must not be earned."""
    positive = kind.removeprefix("not-")
    is_negated = positive != kind
    options = {}
    if contains := _CONTAINS.fullmatch(positive):
        is_spelled_list = contains[2] and isinstance(value, str)
        items = next(csv.reader([value], skipinitialspace=True)) if is_spelled_list else as_list(value)
        texts = [as_text(item).strip() if is_spelled_list else as_text(item) for item in items if item != ""]
        options = {"case_sensitive": not contains[1]}
        needs_all = contains[2] != "-any" and len(texts) > 1
        if not (needs_all and (is_negated or is_scored)):
            name = "not_contains" if is_negated else "contains_any" if contains[2] == "-any" else "contains"
            return {name: texts} | options
        pattern = r"\A" + "".join(rf"(?=[\s\S]*{re.escape(text)})" for text in texts)
    elif positive == "regex":
        pattern = re.sub(r"\(\?<(?=\w)", "(?P<", value)
    elif positive == "starts-with":
        pattern = r"\A" + re.escape(value)
    elif kind == "not-equals" and isinstance(value, str):
        pattern = rf"\A{re.escape(value)}\Z"
    else:
        return _other_check(kind, value, threshold, is_scored=is_scored)
    return {"regex": rf"\A(?![\s\S]*?(?:{pattern}))" if is_negated else pattern} | options


def _other_check(kind: str, value: Any, threshold: float | None, *, is_scored: bool) -> JsonObject:
    match kind, value:
        case "equals", _ if value is not None:
            return {"equals": value if isinstance(value, dict | list) else as_text(value)}
        case "is-json", None | dict() if not is_scored:
            return {"json_schema": value or _ANY_JSON, "regex": _ONLY_JSON}
        case "word-count", _:
            bounds = value if isinstance(value, dict) else {"min": int(value), "max": int(value)}
            return {"length": bounds | {"unit": "words"}}
        case "latency", _:
            return {"max_latency": f"{threshold}ms"}
        case "cost", _:
            return {"max_cost": threshold}
        case "llm-rubric" | "grade" | "g-eval", str():
            return {"rubric": value} | filled({"threshold": threshold})
        case "factuality" | "model-graded-factuality", str():
            return {"reference": value}
        case "model-graded-closedqa", str():
            return {"questions": [f"Does the answer meet this criterion? {value}"]}
        case "trajectory:tool-used" | "not-trajectory:tool-used", str() | list():
            return {"tools": {"forbidden" if kind.startswith("not-") else "required": as_list(value)}}
        case "trajectory:tool-sequence", [*steps] | {"steps": [*steps]}:
            is_exact = as_object(value).get("mode") == "exact"
            return {"tools": {"order": steps} | ({"max_calls": len(steps)} if is_exact else {})}
        case "trajectory:tool-args-match", {"name": name, "args": arguments} | {"name": name, "arguments": arguments}:
            call = {"name": name, "arguments": arguments, "exact": value.get("mode") == "exact"}
            return {"tools": {"required": [call]}}
    raise ValueError("aes has no such check")
