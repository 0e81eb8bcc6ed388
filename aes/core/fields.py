"""The pydantic types for what users write in files. `validated` checks it, and words its mistakes plainly."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from aes.core.errors import suggestion
from aes.core.text import JsonObject, quote

T = TypeVar("T")
Location = tuple[str | int, ...]
"""The keys and indexes that lead to a value in a file."""
Mistake = tuple[Location, str]
"""A place within what was written, and what is wrong there. It becomes a `Diagnostic` once its file is known."""
F = TypeVar("F", bound=BaseModel)
Size = tuple[int, int, int]
"""How many values and characters something holds, and how deep it is."""

MAX_DEPTH = 100
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."


class Bare(str):
    """An unquoted scalar that looks like a number or a boolean. Its field decides whether it is one."""

    __slots__ = ()
    pattern = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?|true|false|True|False|TRUE|FALSE")


def unquoted(text: str) -> str:
    """Mark text that was written without quotes as `Bare`, if it looks like a number or a boolean."""
    return Bare(text) if Bare.pattern.fullmatch(text) else text


def typed(value: Any) -> Any:
    """The value as JSON data, with bare scalars read as numbers and booleans."""
    if isinstance(value, str):
        return json.loads(value.lower()) if type(value) is Bare else value
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    return value


def size(value: Any, known: dict[int, Size] | None = None) -> Size:
    """Measure a value with its YAML aliases written out. `known` keeps the parts that were measured, by `id`."""
    if not isinstance(value, dict | list):
        return 1, len(value) if isinstance(value, str) else 0, 0
    known = {} if known is None else known
    if id(value) not in known:
        parts = [size(item, known) for item in (value.values() if isinstance(value, dict) else value)]
        values, length, depth = zip(*parts, (1, 0, 0), strict=True)
        known[id(value)] = sum(values), sum(length), max(depth) + 1
    return known[id(value)]


def _message(value: Any) -> Any:
    read = typed(value)
    loses_its_spelling = type(value) is Bare and json.dumps(read) != value
    return str(value) if loses_its_spelling else read


def scalar_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, (int, float)) else value


def listed(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else [value]


def as_list(written: Any) -> list[Any]:
    """Return a value as a list: a lone item becomes a list of one, and None an empty list."""
    return [] if written is None else list(listed(written))


def checked_pattern(pattern: str) -> str:
    """Return a user's regular expression, or raise `ValueError` if it is broken or can never match.

    One that never matches would let through, unseen, what it was to forbid or hide.
    """
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{quote(pattern)} is not a regular expression: {error}") from None
    if "\b" in pattern:
        raise ValueError(r"in double quotes, \b is a backspace. Put the pattern in single quotes")
    without_literal_dollars = re.sub(r"\\[^d]|\[[^\]]*\$[^\]]*\]", ".", pattern) if "$" in pattern else ""
    if re.search(r"\$\(*(?:\\d|\[?\d)", without_literal_dollars):
        raise ValueError(rf"$ means the end of the text, so /{pattern}/ never matches. Write \$ for a dollar sign")
    return pattern


def if_text(change: Callable[[str], Any]) -> BeforeValidator:
    """A validator that rewrites text before the field's type is checked, and leaves other values alone."""
    return BeforeValidator(lambda value: change(value) if isinstance(value, str) else value)


def short_for(key: str) -> BeforeValidator:
    """A validator that reads anything but a mapping as the value of this one key of a form."""
    return BeforeValidator(lambda value: value if isinstance(value, dict | Form) else {key: value})


Text = Annotated[str, BeforeValidator(scalar_text)]
"""A scalar as it was typed: `no`, `010` and `1.10` stay what they look like."""
Word = Annotated[str, Field(min_length=1), BeforeValidator(scalar_text)]
Json = Annotated[Any, BeforeValidator(typed)]
Data = Annotated[JsonObject, BeforeValidator(typed), Field(default_factory=dict)]
"""A mapping of any JSON, which is empty by default."""
Message = Annotated[Any, BeforeValidator(_message)]
"""Any JSON, but a lone scalar stays text where a number would lose its spelling."""
Many = Annotated[list[T], BeforeValidator(listed)]
"""A list, or its only item."""
Words = Annotated[Many[Word], Field(default_factory=list)]
"""A list of words, or its only one. It is empty by default."""
Pattern = Annotated[Word, AfterValidator(checked_pattern)]
Lowered = if_text(lambda text: text.strip().lower())
Count = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Trials = Annotated[int, Field(ge=1, le=10_000)]


class Form(BaseModel):
    """A mapping that a user writes. An unknown key is a mistake."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def compact(self) -> Self:
        """Shrink the form to a third of its memory, and return it. For a form of which there may be very many.

        pydantic gives each its own table of all field names, and its own set of those that were given.
        """
        object.__setattr__(self, "__dict__", _blank_fields(type(self)) | self.__dict__)
        object.__setattr__(self, "__pydantic_fields_set__", _one_set_of(frozenset(self.model_fields_set)))
        return self


@functools.cache
def _blank_fields(form: type[Form]) -> JsonObject:
    """Return a dictionary of the form's fields whose copies share one table of keys (PEP 412)."""
    blank: object = type("Blank", (), {})()
    for name in form.model_fields:
        setattr(blank, name, None)
    return vars(blank)


@functools.cache
def _one_set_of(names: frozenset[str]) -> set[str]:
    """Return one shared set for equal names. That is safe: a form is frozen, and its copies get their own."""
    return set(names)


def validated(form: type[F], written: Any, found: list[Mistake], at: Location = (), context: Any = None) -> F | None:
    """Return what a user wrote as a form, or add its mistakes to `found` and return None.

    `at` is the place of `written`, with which each mistake's place begins. `context` is for the form's validators.
    """
    try:
        return form.model_validate(written, context=context)
    except ValidationError as error:
        for item in error.errors(include_url=False):
            place = (*at, *(part for part in item["loc"] if part != "[key]"))  # pydantic's mark for a bad key.
            found.append((place, _in_plain_words(item, last_key(place), form).replace("?.", "?")))
        return None


def last_key(place: Location) -> str:
    return next((part for part in reversed(place) if isinstance(part, str)), "")


_WRONG_TYPE_MESSAGES = {
    "model_type": "expected keys with values, found {}.",
    "dict_type": "expected keys with values, found {}.",
    "list_type": "expected a list, found {}. Start each item with `- `.",
    "string_type": "expected text, found {}. Put it in quotes.",
}


def _in_plain_words(item: ErrorDetails, key: str, form: type[BaseModel]) -> str:
    kind = item["type"]
    prefix = f'"{key}": ' if key else ""
    if kind == "extra_forbidden":
        return f'unknown key "{key}". {suggestion(key, _keys(form, item["loc"][:-1]))}'
    if kind == "missing":
        return f'"{key}" is missing. Add it.'
    if kind == "value_error":
        message = str(item["ctx"]["error"]).removesuffix(".") + "."
        return prefix + message if item["loc"] else message
    if kind in ("too_short", "string_too_short") or item["input"] is None:
        return f'"{key}" is empty. Give it a value, or remove it.'
    found = quote(typed(item["input"]), 60)
    if kind in _WRONG_TYPE_MESSAGES:
        return prefix + _WRONG_TYPE_MESSAGES[kind].format(found)
    return f"{prefix}expected {_wanted(item['msg'])}, found {found}."


def _wanted(message: str) -> str:
    """What one of pydantic's messages asks for: "Input should be a valid integer" gives "a whole number"."""
    wanted = re.sub(r"^(Input|Value) should be |valid |, (unable to|got) .*", "", message)
    wanted = wanted.replace("a integer", "a whole number").replace("a boolean", "true or false")
    wanted = re.sub(r"^(greater|less) than or equal to (.*)", r"\2 or \1", wanted)
    return wanted.replace("greater", "more")


def pasting_hint(text: str, line: int | None) -> str:
    """Name a no-break space or a code fence at or just above a syntax error. Pasting leaves them, hard to see."""
    near = "\n".join(text.split("\n", line)[:line][-2:]) if line else ""
    if "\xa0" in near:
        return "There is a no-break space here or on the line above. Type a plain one."
    return "Remove the ``` lines around the text." if "```" in near else ""


def _keys(form: type[BaseModel], place: Location) -> list[str]:
    """The keys that may be written at a place in a form."""
    for part in place:
        if field := {each.alias or name: each for name, each in form.model_fields.items()}.get(str(part)):
            form = next(_forms(field.annotation), form)
    return [field.alias or name for name, field in form.model_fields.items() if not field.exclude]


def _forms(annotation: Any) -> Iterator[type[BaseModel]]:
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _forms(argument)
