"""Writes the parts of the reference that come from the code: `python -m docs.generate`.

A part lies between `<!-- generated: NAME -->` and `<!-- end -->`. Its words are the commands' help, the docstrings
of checks and protocols, and those under the fields of settings, cases, agent files and recordings.
"""

import ast
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any, get_args

import click
import msgspec
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from aes.agents.file import PROTOCOLS, AgentForm
from aes.checks.check import Check
from aes.checks.registry import CHECKS
from aes.cli import command_group
from aes.commands.faults.policy import FaultKind, FaultOutcome
from aes.core.case import Case, Goal, Persona
from aes.core.exchange import Exchange, Reply, Request
from aes.core.imports import own
from aes.core.result import Reruns
from aes.core.workspace import WorkspaceForm
from aes.recording.take import Recording, Take
from aes.settings import FROM_ENVIRONMENT, ModelForm, Settings, VariantForm

COMMAND = "python -m docs.generate"
PAGES = sorted(Path(__file__).parent.rglob("*.md"))
_PART = re.compile(r"(?s)<!-- generated: (\w+) -->\n.*?<!-- end -->")


def current_text(page: Path) -> str:
    """The page, with each generated part as the code now gives it. Exits if something has no words."""
    return _PART.sub(lambda found: _part(found[1]), page.read_text(encoding="utf-8"))


def _part(name: str) -> str:
    warning = f"<!-- Do not edit this part. Edit the code's docstrings or help, and run: {COMMAND} -->"
    return f"<!-- generated: {name} -->\n{warning}\n\n{PARTS[name]()}\n\n<!-- end -->"


def _described(words: str | None, name: str, remedy: str) -> str:
    if not words:
        raise SystemExit(f"The reference has no words for {name}. {remedy}, then run: {COMMAND}")
    return words


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in (heads, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(heads) + "|", *(f"| {line} |" for line in lines[1:])])


def commands() -> str:
    return "\n\n".join(_subcommands(click.Context(command_group(), info_name="aes")))


def _subcommands(parent: click.Context) -> Iterator[str]:
    group = parent.command
    assert isinstance(group, click.Group)
    for name in group.list_commands(parent):
        command = group.get_command(parent, name)
        assert command
        context = click.Context(command, parent, name)
        if isinstance(command, click.Group):
            yield from _subcommands(context)
            continue
        path = context.command_path
        yield f"## {path}"
        yield "    " + " ".join([path, *command.collect_usage_pieces(context)])
        yield inspect.cleandoc(_described(command.help, path, "Give the command a docstring"))
        options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
        if options:
            yield _table(["Option", "Effect"], (_option(option, path) for option in options))


def _option(option: click.Option, command: str) -> list[str]:
    """Not click's own line of help, whose layout differs between its versions."""
    flag = ", ".join(option.opts)
    if isinstance(option.type, click.Choice) and not option.metavar:
        flag += " " + "|".join(option.type.choices)
    elif not option.is_flag:
        flag += " " + (option.metavar or option.opts[-1].lstrip("-").upper())
    words = _described(option.help, f"{command} {flag}", "Give the option `help`")
    if isinstance(option.type, click.IntRange) and option.type.max:
        words += f" At most {option.type.max:,}."
    return [f"`{flag}`", words]


def _written_fields(form: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in form.model_fields.items() if not field.exclude}


def _own_docstrings(kind: type) -> dict[str, str]:
    """Those under a class's fields or members. Python does not keep them, so they are read from the source."""
    found = {}
    (definition,) = ast.parse(inspect.getsource(kind)).body
    for field, below in zip(definition.body, definition.body[1:], strict=False):
        if isinstance(field, ast.AnnAssign | ast.Assign) and isinstance(below, ast.Expr):
            target = field.target if isinstance(field, ast.AnnAssign) else field.targets[0]
            found[ast.unparse(target)] = ast.literal_eval(below.value)
    return found


def _field_docstrings(form: type[BaseModel]) -> dict[str, str]:
    found = {}
    for base in reversed(form.__mro__[: form.__mro__.index(BaseModel)]):
        found |= _own_docstrings(base)
    return found


def _default(field: FieldInfo) -> str:
    """A regular expression is left out: its check's docstring puts it in words."""
    value = field.default
    if not isinstance(value, str | int | float) or value == "" or "\\" in str(value):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value).removesuffix('.0')}`"


def keys(form: type[BaseModel], starred: Iterable[str] = ()) -> str:
    docstrings = _field_docstrings(form)
    rows = []
    for name, field in _written_fields(form).items():
        words = _described(docstrings.get(name), f"{form.__name__}.{name}", "Put a docstring under the field")
        star = r"\*" if name in starred else ""
        rows.append([f"`{name}`{star}", "required" if field.is_required() else _default(field), words])
    return _table(["Key", "Default", "Meaning"], rows)


def checks() -> str:
    """`grade` is left out: only other tools' files are translated into it."""
    return "\n\n".join(block for name in CHECKS if name != "grade" for block in _check(name))


def _check(name: str) -> Iterator[str]:
    kind = own(CHECKS[name])
    key = "rubric" if name == "llm" else name
    yield f"### `{key}`"
    yield inspect.cleandoc(_described(kind.__doc__, f"the check {key}", f"Give {kind.__name__} a docstring"))
    own_fields = {option: field for option, field in kind.model_fields.items() if option not in Check.model_fields}
    within = next(_forms(own_fields.pop(key).annotation), None)
    if within:
        yield f"Keys: {_listed(_written_fields(within))}."
    if own_fields:
        yield f"Beside it: {_listed(own_fields)}."


def protocols() -> str:
    return "\n\n".join(block for name in PROTOCOLS for block in _protocol(name))


def _protocol(name: str) -> Iterator[str]:
    kind = own(PROTOCOLS[name])
    yield f"### {name}"
    yield inspect.cleandoc(_described(kind.__doc__, f"the protocol {name}", f"Give {kind.__name__} a docstring"))
    yield f"Keys: {_listed(_written_fields(kind))}."


def _forms(annotation: Any) -> Iterator[type[BaseModel]]:
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _forms(argument)


def _listed(fields: dict[str, FieldInfo]) -> str:
    defaults = {name: _default(field) for name, field in fields.items()}
    return ", ".join(f"`{name}` (by default {value})" if value else f"`{name}`" for name, value in defaults.items())


def members(kind: type[StrEnum], heads: list[str]) -> str:
    docstrings = _own_docstrings(kind)
    rows = []
    for member in kind:
        words = _described(docstrings.get(member.name), f"{kind.__name__}.{member.name}", "Put a docstring under it")
        rows.append([f"`{member}`", words])
    return _table(heads, rows)


def recording() -> str:
    levels = [
        (Take, "Each of the `takes` has:"),
        (Exchange, "Each of a take's `exchanges` has:"),
        (Request, "A `request` has:"),
        (Reply, "A `reply` has these, with its body in `json`, `text` or `base64`:"),
        (Reruns, "`reruns` has:"),
    ]
    return "\n\n".join([_stored_fields(Recording), *(f"{lead}\n\n{_stored_fields(kind)}" for kind, lead in levels)])


def _stored_fields(kind: type[msgspec.Struct]) -> str:
    """A field with no docstring is only named."""
    docstrings = _own_docstrings(kind)
    rows = []
    plain = []
    for field in msgspec.structs.fields(kind):
        if words := docstrings.get(field.name) or _choices(field.type):
            rows.append([f"`{field.encode_name}`", words])
        else:
            plain.append(f"`{field.encode_name}`")
    table = _table(["Field", "Holds"], rows)
    return f"{table}\n\nAlso: {', '.join(plain)}." if plain else table


def _choices(annotation: Any) -> str:
    if get_args(annotation) or not (isinstance(annotation, type) and issubclass(annotation, StrEnum)):
        return ""
    docstrings = _own_docstrings(annotation)
    choices = (f"`{each}`: {docstrings[each.name]}" if each.name in docstrings else f"`{each}`" for each in annotation)
    return "<br>".join(choices)


PARTS: dict[str, Callable[[], str]] = {
    "commands": commands,
    "settings": lambda: keys(Settings, starred=FROM_ENVIRONMENT),
    "models": lambda: keys(ModelForm),
    "variants": lambda: keys(VariantForm),
    "case": lambda: keys(Case),
    "workspace": lambda: keys(WorkspaceForm),
    "persona": lambda: keys(Persona),
    "goal": lambda: keys(Goal),
    "options": lambda: keys(Check),
    "checks": checks,
    "agent": lambda: keys(AgentForm),
    "protocols": protocols,
    "faults": lambda: members(FaultKind, ["`--fault`", "What goes wrong"]),
    "outcomes": lambda: members(FaultOutcome, ["Outcome", "What the agent did"]),
    "recording": recording,
}

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(current_text(path), encoding="utf-8")
