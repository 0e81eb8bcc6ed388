"""A project's settings: its file, then `AES_*` variables, then flags."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from aes.data.fields import Form, Location, Lowered, Many, Pattern, Positive, Trials, Word, mistakes, unseen_cause
from aes.data.text import map_strings
from aes.data.verdict import Severity
from aes.errors import InvalidInput, Problem
from aes.runtime.files import read_text, shown

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]{0,4096}))?\}")
_IN_PYPROJECT = re.compile(r"""(?m)tool["']?\s*\.\s*["']?aes\b|^[ \t]*aes[ \t]*[=.]""")
_MAX_DEPTH = 100
_DEEP_KEY = re.compile(
    rf"""(?m)(?:^|[{{,])[ \t\[]{{0,9}}(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+') *+\. *+){{{_MAX_DEPTH}}}"""
)


def _model_name(name: str) -> str:
    provider, _, model = name.partition(":")
    if provider not in ("openai", "anthropic") or not model:
        raise ValueError(f'write "{name}" as openai:MODEL or anthropic:MODEL')
    return name


def _days(value: Any) -> Any:
    return re.sub(r"\s*(d|days?)$", "", value) if isinstance(value, str) else value


def is_agent_file(reference: str) -> bool:
    return reference.partition("#")[0].lower().endswith((".yaml", ".yml", ".json"))


class ModelForm(Form):
    model: Annotated[str, AfterValidator(_model_name)]
    base_url: str | None = None
    api_key_env: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None


ModelEntry = Annotated[ModelForm, BeforeValidator(lambda v: {"model": v} if isinstance(v, str) else v)]
Mode = Literal["dev", "dev+process", "validation", "monitoring"]


def _without_prefix(pattern: Any) -> Any:
    """`ignore` needs this prefix, so it is also written where it would match nothing."""
    return pattern.removeprefix("re:") if isinstance(pattern, str) else pattern


class Settings(Form):
    agent: Word | None = None
    cases: Word = "cases"
    recordings: Word = "recordings"
    database: Word = ".aes/history.sqlite"
    plugins: Many[Word] = Field(default_factory=list)
    tools: Many[Word] = Field(default_factory=list)
    policies: list[dict[str, Any]] = Field(default_factory=list)
    fail_severity: Annotated[Severity, Lowered] = Severity.HIGH

    concurrency: Annotated[int, Field(ge=1, le=10_000)] = 8
    timeout: Positive = 120.0
    trials: Trials | None = None
    confirm: Annotated[int, Field(ge=0, le=1000)] = 10
    mode: Annotated[Mode, Lowered] = "validation"
    retries: Annotated[int, Field(ge=0, le=20)] = 2
    rate_limit: Positive | None = None
    max_age: Annotated[Positive, BeforeValidator(_days)] = 30.0

    models: dict[str, ModelEntry] = Field(default_factory=dict)
    judge_model: Word = "small"
    simulator_model: Word = "small"

    replay: Annotated[Literal["calls", "answers"], Lowered] = "calls"
    ignore: Many[Word] = Field(default_factory=list)
    redact: Many[Annotated[Pattern, BeforeValidator(_without_prefix)]] = Field(default_factory=list)
    recorded_tools: Many[Word] = Field(default_factory=list)
    shared_requests: Many[Word] = Field(default_factory=list)
    expected_errors: Many[Word] = Field(default_factory=list)
    keep_headers: Many[Word] = Field(default_factory=list)
    allow_hosts: Many[Word] = Field(default_factory=list)

    root: Path = Field(default_factory=Path.cwd, exclude=True)
    file: str = Field("", exclude=True)
    forced: frozenset[str] = Field(frozenset(), exclude=True)
    """The settings that a flag or a variable gave, which beat a case's own."""

    def pick(self, name: str, from_case: Any) -> Any:
        return getattr(self, name) if from_case is None or name in self.forced else from_case

    @property
    def recordings_path(self) -> Path:
        return self.root / self.recordings

    @property
    def database_path(self) -> Path:
        return self.root / self.database

    def problem(self, place: Location, message: str) -> Problem:
        """A mistake in one setting, pointing to where that was given."""
        name = str(place[0]) if place else ""
        if name in self.forced or not self.file:
            variable = f"AES_{name.upper()}"
            return Problem(message, variable if variable in os.environ else "")
        return Problem(message, self.file, _line(read_text(Path(self.file)), place))


_FROM_ENVIRONMENT = (
    "agent cases recordings database fail_severity concurrency timeout trials confirm mode retries "
    "rate_limit max_age judge_model simulator_model replay"
)


def expand(text: str) -> str:
    """Fill in `${NAME}` and `${NAME:-default}`. An unset one stays, since replay may not need it."""
    return _VARIABLE.sub(lambda m: os.environ.get(m[1]) or (m[0] if m[2] is None else m[2]), text)


def unset_variables(text: str) -> list[str]:
    """The variables that `expand` left in a text."""
    return [match[1] for match in _VARIABLE.finditer(text)]


def load_settings(flags: Mapping[str, Any] | None = None, start: Path | None = None) -> Settings:
    """Find and read the settings. A flag whose value is None was not given."""
    start = (start or Path.cwd()).resolve()
    path, table = _find(start)
    forced = {name: v for name in _FROM_ENVIRONMENT.split() if (v := os.environ.get(f"AES_{name.upper()}"))}
    forced |= {name: value for name, value in (flags or {}).items() if value is not None}
    origin: dict[str, Any] = {
        "root": path.parent if path else start,
        "file": shown(path) if path else "",
        "forced": frozenset(forced),
    }
    values = {key.replace("-", "_"): map_strings(value, expand) for key, value in table.items()}
    doubled = [key for key in table if "-" in key and key.replace("-", "_") in table]
    values |= forced
    found: list[tuple[Location, str]] = [((k,), f'unknown key "{k}". Remove it.') for k in origin if k in values]
    found += [((key,), f'"{key}" is given twice, once with _ for -. Remove one.') for key in doubled]
    found += _misplaced(values)
    found += [
        ((name,), f"the variable {variable} is not set. Set it, or write ${{{variable}:-default}}.")
        for name in ("agent", "cases", "recordings", "database", "redact", "policies")
        for variable in unset_variables(str(values.get(name)))
    ]
    try:
        settings = Settings.model_validate(values | origin)
    except ValidationError as error:
        found += mistakes(error, Settings)
    if found:
        problems = [Settings.model_construct(**origin).problem(*mistake) for mistake in found[:100]]
        raise InvalidInput(sorted(problems, key=lambda problem: (problem.file, problem.line or 0)))
    return settings


def _find(start: Path) -> tuple[Path | None, dict[str, Any]]:
    for folder in (start, *start.parents):
        if (path := folder / "aes.toml").is_file():
            table = _parse(path)
            # Text copied from pyproject.toml keeps its heading.
            for heading in ("tool", "aes"):
                if isinstance(table.get(heading), dict):
                    table |= table.pop(heading)
            return path, table
        if (path := folder / "pyproject.toml").is_file() and _IN_PYPROJECT.search(read_text(path)):
            tools = _parse(path).get("tool")
            if isinstance(tools, dict) and isinstance(tools.get("aes"), dict):
                return path, tools["aes"]
    return None, {}


def _parse(path: Path) -> dict[str, Any]:
    text, too_deep = read_text(path, limit=2**20), f"nested deeper than the limit of {_MAX_DEPTH} levels. Flatten it."
    try:
        if _DEEP_KEY.search(text):  # The parser's time and memory grow with the square of a key's parts.
            raise RecursionError
        table = tomllib.loads(text)
        if _deeper(table, _MAX_DEPTH):
            raise RecursionError
    except RecursionError:
        raise InvalidInput([Problem(too_deep, shown(path))]) from None
    except ValueError as error:
        line = int(found[1]) if (found := re.search(r"at line (\d+)", str(error))) else None
        twice = re.match("Cannot (overwrite|declare)", str(error))
        hint = "Give each key once." if twice else "Text needs quotes, and a backslash needs 'single quotes'."
        hint = unseen_cause(text, line) or hint
        raise InvalidInput([Problem(f"not valid TOML: {error}. {hint}", shown(path), line)]) from None
    return table


def _deeper(value: Any, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_deeper(item, levels - 1) for item in inner)


def _misplaced(values: dict[str, Any]) -> list[tuple[Location, str]]:
    """TOML puts every key below a heading into that table, where a setting would pass for a model's alias."""
    models = values.get("models")
    strays = [key for key in models if key in Settings.model_fields] if isinstance(models, dict) else []
    values["models"] = {k: v for k, v in values["models"].items() if k not in strays} if strays else models or {}
    return [(("models", key), f'"{key}" is a setting, not a model. Move it above [models].') for key in strays]


def _line(text: str, place: Location) -> int | None:
    """The line of a key. TOML parsers keep no positions, so each name is sought after the one before."""
    position, line = max(text.find("[tool.aes"), 0), None
    for name in (part for part in place if isinstance(part, str)):
        key = re.compile(rf"(?m)(?:^|[\[.{{,])[ \t\"']*{re.escape(name).replace('_', '[_-]')}[ \t\"']*[=\].]")
        if match := key.search(text, position):
            position = match.start()
            line = text.count("\n", 0, match.end()) + 1
    return line
