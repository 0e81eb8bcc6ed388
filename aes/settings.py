"""A project's settings: its file, then `AES_*` variables, then flags."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from aes.core.errors import Diagnostic, InvalidInput
from aes.core.fields import (
    MAX_DEPTH,
    TOO_DEEP,
    Form,
    Location,
    Lowered,
    Many,
    Mistake,
    Pattern,
    Positive,
    Trials,
    Word,
    Words,
    if_text,
    pasting_hint,
    scalar_text,
    size,
    validated,
)
from aes.core.files import read_text, shown
from aes.core.fixtures import FixtureReference, fixture_name
from aes.core.text import JsonObject, map_strings
from aes.core.verdict import Severity

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]{0,4096}))?\}")
_IN_PYPROJECT = re.compile(r"""(?m)tool["']?\s*\.\s*["']?aes\b|^[ \t]*aes[ \t]*[=.]""")
"""A `pyproject.toml` that does not match is none of aes's business, so its mistakes stop nothing."""
_DEEP_KEY = re.compile(
    rf"""(?m)(?:^|[{{,])[ \t\[]{{0,9}}(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+') *+\. *+){{{MAX_DEPTH}}}"""
)
"""A dotted key with too many parts. The parser's time and memory grow with the square of their number."""


def _model_name(name: str) -> str:
    provider, _, model = name.partition(":")
    if provider not in ("openai", "anthropic") or not model:
        raise ValueError(f'write "{name}" as openai:MODEL or anthropic:MODEL')
    return name


def is_agent_file(reference: str) -> bool:
    return reference.partition("#")[0].lower().endswith((".yaml", ".yml", ".json"))


class ModelForm(Form):
    model: Annotated[str, AfterValidator(_model_name)]
    """`openai:MODEL` or `anthropic:MODEL`. Any server that has chat completions works as `openai:`."""
    base_url: str | None = None
    """The server's address. It gets no key but that of `api_key_env`."""
    api_key_env: str | None = None
    """The variable that holds the key, in place of `OPENAI_API_KEY` or `ANTHROPIC_API_KEY`. `"none"` sends none."""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    """Most tokens in one reply."""

    @property
    def provider(self) -> str:
        return self.model.partition(":")[0]

    @property
    def name(self) -> str:
        """The name by which its provider knows it."""
        return self.model.partition(":")[2]


ModelEntry = Annotated[ModelForm, if_text(lambda name: {"model": name})]
Mode = Literal["dev", "dev+process", "validation", "monitoring"]


def _variables(table: Any) -> dict[str, str]:
    """Check a variant's `env`. No message quotes a value, which may be a key."""
    if not isinstance(table, dict):
        raise ValueError('write it as a table: env = {NAME = "value"}')
    variables = {name: scalar_text(value) for name, value in table.items()}
    for name, value in variables.items():
        if not re.fullmatch(r"[^=\0]+", name):
            raise ValueError('write each variable as NAME = "value"')
        if not isinstance(value, str) or "\0" in value:
            raise ValueError(f"give {name} plain text, in quotes")
    return variables


class VariantForm(Form):
    """What `aes compare` changes in the project."""

    model: Word | None = None
    """The name to put into the agent's requests."""
    agent: Word | None = None
    """Another agent."""
    env: Annotated[dict[str, str], BeforeValidator(_variables)] = Field(default_factory=dict)
    """Variables with which the variant's process starts. Write a key as `"${NAME}"`: no report lists it. They do not
    change a `${NAME}` in the other settings."""


_WITHOUT_RE_PREFIX = if_text(lambda pattern: pattern.removeprefix("re:"))
"""`ignore` needs this prefix, so users also write it in `redact`, where it would match nothing."""


def _differently_named(references: list[str]) -> list[str]:
    by_name: dict[str, str] = {}
    for reference in references:
        if (other := by_name.setdefault(fixture_name(reference), reference)) != reference:
            raise ValueError(f'the fixtures "{other}" and "{reference}" have one name. Rename one')
    return references


class Settings(Form):
    """A project's settings. Each field is a key of `aes.toml`, but for the last three, which say where from."""

    agent: Word | None = None
    """`module:name`, `path.py:name`, `cmd:COMMAND` or an agent file."""
    cases: Word = "cases"
    """The folder of case files."""
    recordings: Word = "recordings"
    """The folder of recordings, which also holds the baseline and the labels."""
    database: Word = ".aes/history.sqlite"
    """The history's file."""
    plugins: Words
    """Modules to import, which register judges and sentences."""
    tools: Words
    """Functions for an agent's `execute_tool`."""
    fixtures: Annotated[Many[FixtureReference], AfterValidator(_differently_named)] = Field(default_factory=list)
    """Functions that run around each trial."""
    policies: list[JsonObject] = Field(default_factory=list)
    """Checks on every turn of every case."""
    fail_severity: Annotated[Severity, Lowered] = Severity.HIGH
    """The lowest severity at which a policy's breach fails a trial."""

    concurrency: Annotated[int, Field(ge=1, le=10_000)] = 8
    """Trials at once, over all workers. Unless it is set, a plain `def` agent is replayed one trial at a time."""
    timeout: Positive = 120.0
    """The agent's seconds for a whole trial. Judging and waiting for `rate_limit` do not count."""
    trials: Trials | None = None
    """Trials for each case. Without it a live run makes one, and a replay runs every take."""
    confirm: Annotated[int, Field(ge=0, le=1000)] = 100
    """Most reruns of one case. Its old agent may get as many trials."""
    mode: Annotated[Mode, Lowered] = "validation"
    """`dev` runs the checks on text, data and the workspace. `dev+process` adds steps and budgets. `validation` and
    `monitoring` run all. Critical checks that need no model always run."""
    retries: Annotated[int, Field(ge=0, le=20)] = 2
    """Further attempts at a trial after 429, 5xx or a lost connection. Each reuses the calls that had succeeded, and
    waits as `Retry-After` says, for up to two minutes."""
    rate_limit: Positive | None = None
    """Most live model calls in a minute."""
    max_age: Annotated[Positive, if_text(lambda text: re.sub(r"\s*(d|days?)$", "", text))] = 30.0
    """Days after which `aes record --refresh` replaces a recording."""

    models: dict[str, ModelEntry] = Field(default_factory=dict)
    """Aliases for the models of judges and simulated users. Each is `"openai:MODEL"`, `"anthropic:MODEL"` or a
    table."""
    judge_model: Word = "small"
    """The alias or model that judges, unless a check names another."""
    simulator_model: Word = "small"
    """The alias, model or agent file that plays simulated users. Each reply gets `timeout`, or the case's if that is
    longer. An agent gets the instructions, the conversation and a JSON schema, and must answer with that JSON."""
    variants: dict[str, VariantForm] = Field(default_factory=dict)
    """Named changes to the project, for `aes compare --variant`."""

    replay: Annotated[Literal["calls", "answers"], Lowered] = "calls"
    """`answers` records only the agent's answers, so that replay does not run the agent."""
    ignore: Words
    """What matching leaves out, on both sides, so a new entry needs no new recording. A JSONPath applies to the body
    and the query, `re:PATTERN` to every string and the URL, and `header:NAME` to a header. The presets are `uuid`,
    `timestamp`, `date`, `time`, `port` (of a loopback URL) and `address` (as in `<object at 0x…>`)."""
    redact: Many[Annotated[Pattern, _WITHOUT_RE_PREFIX]] = Field(default_factory=list)
    """Patterns to hide in all that is written."""
    recorded_tools: Words
    """Tools to treat as marked `@aes.tool`: replay gives their recorded results, and does not run them."""
    watched_tools: Words
    """Tools that really run, live and in replay, and whose runs are listed as tool calls."""
    clock: Annotated[Literal["real", "recorded"], Lowered] = "real"
    """`recorded` gives each trial its take's time and random numbers."""
    shared_requests: Words
    """URL globs of calls that belong to no one trial, such as `*/oauth/token`."""
    expected_errors: Words
    """URL globs whose error responses are answers, not faults. A status may stand in front, as in `"404
    */chat/completions"`. The status of no response is 0. An entry may also be a model's stop reason, such as
    `"content_filter"`."""
    keep_headers: Words
    """Response headers to record beyond aes's short list. List those that the agent reads."""
    allow_hosts: Words
    """Hosts that are never recorded, and are reachable in replay, such as `db.internal:5432` or `*.internal`.
    `stdio` stands for all stdio MCP servers."""

    root: Path = Field(default_factory=Path.cwd, exclude=True)
    file: str = Field("", exclude=True)
    forced: frozenset[str] = Field(frozenset(), exclude=True)
    """The settings that a flag or a variable gave, which beat a case's own."""

    def pick(self, name: str, from_case: Any) -> Any:
        """Choose a setting's value for one case: a flag or a variable beats the case's own, which beats the file."""
        return getattr(self, name) if from_case is None or name in self.forced else from_case

    def with_fixtures(self, nearer: Sequence[str]) -> "Settings":
        """Return the settings with a case's own fixtures added. Of two with one name, the case's first wins."""
        if not nearer:
            return self
        by_name = {fixture_name(reference): reference for reference in self.fixtures}
        own: dict[str, str] = {}
        for reference in nearer:
            own.setdefault(fixture_name(reference), reference)
        return self.model_copy(update={"fixtures": list((by_name | own).values())})

    @property
    def fixture_names(self) -> list[str]:
        return list(map(fixture_name, self.fixtures))

    @property
    def cases_path(self) -> Path:
        return self.root / self.cases

    @property
    def recordings_path(self) -> Path:
        return self.root / self.recordings

    @property
    def database_path(self) -> Path:
        return self.root / self.database

    def diagnostic(self, place: Location, message: str) -> Diagnostic:
        """Locate a mistake in one setting: at its line in the file, or at the variable that gave it."""
        name = str(place[0]) if place else ""
        if name in self.forced or not self.file:
            variable = f"AES_{name.upper()}"
            return Diagnostic(message, variable if variable in os.environ else "")
        return Diagnostic(message, self.file, _line(read_text(Path(self.file)), place))


FROM_ENVIRONMENT = (
    "agent",
    "cases",
    "recordings",
    "database",
    "fail_severity",
    "concurrency",
    "timeout",
    "trials",
    "confirm",
    "mode",
    "retries",
    "rate_limit",
    "max_age",
    "judge_model",
    "simulator_model",
    "replay",
)
_NEEDED_IN_REPLAY = ("agent", "cases", "recordings", "database", "redact", "policies")
"""The settings in which an unset variable is a mistake."""


def expand(text: str) -> str:
    """Fill in `${NAME}` and `${NAME:-default}`. An unset one stays, since replay may not need it."""

    def filled(match: re.Match[str]) -> str:
        name, default = match.groups()
        return os.getenv(name) or (match[0] if default is None else default)

    return _VARIABLE.sub(filled, text)


def unset_variables(text: str) -> list[str]:
    """The variables that `expand` left in a text."""
    return [match[1] for match in _VARIABLE.finditer(text)]


def load_settings(flags: Mapping[str, Any] | None = None, start: Path | None = None) -> Settings:
    """Find the settings, from `start` or the working folder upwards, and read them.

    A flag whose value is None was not given. Raises `InvalidInput` with every mistake and its line.
    """
    start = (start or Path.cwd()).resolve()
    path, table = _find(start)
    forced = {name: value for name in FROM_ENVIRONMENT if (value := os.getenv(f"AES_{name.upper()}"))}
    forced |= {name: value for name, value in (flags or {}).items() if value is not None}
    origin: JsonObject = {
        "root": path.parent if path else start,
        "file": shown(path) if path else "",
        "forced": frozenset(forced),
    }
    values = {key.replace("-", "_"): map_strings(value, expand) for key, value in table.items()} | forced
    found: list[Mistake] = [((key,), f'unknown key "{key}". Remove it.') for key in origin if key in values]
    doubled = [key for key in table if "-" in key and key.replace("-", "_") in table]
    found += [((key,), f'"{key}" is given twice, once with _ for -. Remove one.') for key in doubled]
    found += _take_out_misplaced(values)
    for name in _NEEDED_IN_REPLAY:
        for unset in unset_variables(str(values.get(name))):
            found.append(((name,), f"the variable {unset} is not set. Set it, or write ${{{unset}:-default}}."))
    settings = validated(Settings, values | origin, found)
    if settings and not found:
        return settings
    diagnostics = [Settings.model_construct(**origin).diagnostic(*mistake) for mistake in found[:100]]
    raise InvalidInput(sorted(diagnostics, key=lambda each: (each.file, each.line or 0)))


def _find(start: Path) -> tuple[Path | None, JsonObject]:
    for folder in (start, *start.parents):
        pyproject = folder / "pyproject.toml"
        names_aes = pyproject.is_file() and _IN_PYPROJECT.search(read_text(pyproject))
        tools = _parse(pyproject).get("tool") if names_aes else None
        in_pyproject = tools.get("aes") if isinstance(tools, dict) else None
        if (path := folder / "aes.toml").is_file():
            if in_pyproject:
                message = "aes.toml is here too, so [tool.aes] would be ignored. Move its settings to aes.toml."
                raise InvalidInput.at(shown(pyproject), message, _line(read_text(pyproject), ("aes",)))
            table = _parse(path)
            # Text copied from pyproject.toml keeps its heading.
            for heading in ("tool", "aes"):
                if isinstance(table.get(heading), dict):
                    table |= table.pop(heading)
            return path, table
        if isinstance(in_pyproject, dict):
            return pyproject, in_pyproject
    return None, {}


def _parse(path: Path) -> JsonObject:
    text = read_text(path, limit=2**20)
    try:
        if not _DEEP_KEY.search(text) and size(table := tomllib.loads(text))[2] <= MAX_DEPTH:
            return table
    except RecursionError:
        pass
    except ValueError as error:
        at_line = re.search(r"at line (\d+)", str(error))
        line = int(at_line[1]) if at_line else None
        is_doubled = re.match("Cannot (overwrite|declare)", str(error))
        usual_hint = (
            "Give each key once." if is_doubled else "Text needs quotes, and a backslash needs 'single quotes'."
        )
        message = f"not valid TOML: {error}. {pasting_hint(text, line) or usual_hint}"
        raise InvalidInput.at(shown(path), message, line) from None
    raise InvalidInput.at(shown(path), TOO_DEEP)


def _take_out_misplaced(values: JsonObject) -> Iterator[Mistake]:
    """Remove and report each setting written below `[models]`, where TOML makes it an alias of a model."""
    models = values["models"] = values.get("models") or {}
    for key in list(models) if isinstance(models, dict) else ():
        if key in Settings.model_fields:
            del models[key]
            yield ("models", key), f'"{key}" is a setting, not a model. Move it above [models].'


def _line(text: str, place: Location) -> int | None:
    """The line of a key. TOML parsers keep no positions, so each name is sought after the one before."""
    position = max(text.find("[tool.aes"), 0)
    line = None
    for name in (part for part in place if isinstance(part, str)):
        key = re.compile(rf"(?m)(?:^|[\[.{{,])[ \t\"']*{re.escape(name).replace('_', '[_-]')}[ \t\"']*[=\].]")
        if match := key.search(text, position):
            position = match.start()
            line = text.count("\n", 0, match.end()) + 1
    return line
