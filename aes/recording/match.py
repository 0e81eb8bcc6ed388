"""Whether a request is the recorded one, and where it is not."""

import functools
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.exchange import Kind, Request
from aes.core.pool import Pool, is_same
from aes.core.text import quick_dumps
from aes.recording.clock import MOMENT, both_current
from aes.recording.ignore import Ignore
from aes.recording.machine import MachineChange
from aes.redaction.redactor import CREDENTIAL
from aes.redaction.secrets import PLACEHOLDER_KEY

Path = tuple[str | int, ...]
Shape = dict[str, Any]
"""All of a request that counts when it is matched."""
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "(absent)"})()
ORDER = "(order)"

_INVENTED_ID = re.compile(r"(?:[a-z]+[-_]+)*(?:[0-9a-f]{24,32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:-\d+)?")
_ANY_CREDENTIAL = r"[^\s\"'&]*"


def is_identical(old: Request, new: Request) -> bool:
    """The quick test that settles nearly every call."""
    return (
        is_same(old.body, new.body)
        and (old.kind, old.method, old.api, old.form) == (new.kind, new.method, new.api, new.form)
        and (old.url == new.url or _address(old.kind, old.url, old.api) == _address(new.kind, new.url, new.api))
    )


@functools.lru_cache(maxsize=256)
def _address(kind: Kind, whole: str, api: str) -> tuple[str, dict[str, list[str]]]:
    if kind is not Kind.HTTP:
        return whole, {}
    url = urlsplit(whole)
    path = unquote(url.path)
    place = providers.endpoint(api, path) if api else url.netloc.rpartition("@")[2] + path
    return place, parse_qs(url.query, keep_blank_values=True)


def shape(request: Request, ignore: Ignore) -> Shape:
    return _shape(request, ignore, ignore.body(request.body))


def _shape(request: Request, ignore: Ignore, heeded_body: Any) -> Shape:
    api = providers.api_name(request)
    place, query = _address(request.kind, request.url, api)
    query = ignore.body({name: values[0] if len(values) == 1 else values for name, values in query.items()})
    return {
        "to": f"{request.method or request.kind} {ignore.text(place)}",
        "query": query,
        "form": request.form,
        "body": providers.comparable_body(api, heeded_body),
    }


class Compared:
    """A redacted request on its way to a shape. Each step is taken once, and only if a comparison needs it."""

    def __init__(self, request: Request, ignore: Ignore, pool: Pool) -> None:
        self.request = request
        self._ignore = ignore
        self._pool = pool

    @functools.cached_property
    def heeded(self) -> Request:
        """Without what `ignore` names in its body."""
        return replace(self.request, body=self._ignore.shared_body(self.request.body, self._pool))

    @functools.cached_property
    def shape(self) -> Shape:
        shared: Shape = self._pool.share(_shape(self.request, self._ignore, self.heeded.body))
        return shared

    def is_identical_to(self, other: "Compared") -> bool:
        """If it is, their shapes are the same."""
        return is_identical(self.request, other.request) or is_identical(self.heeded, other.heeded)


def credentials_in(old: Any, new: Any) -> Iterator[str]:
    """The texts in a request that stand where the recorded one, which it matches, has a credential hidden."""
    if old is new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from credentials_in(old[key], new.get(key))
    elif isinstance(old, list) and isinstance(new, list):
        for was, now in zip(old, new, strict=False):
            yield from credentials_in(was, now)
    elif isinstance(old, str) and isinstance(new, str) and CREDENTIAL in old:
        for was, now in [(old, new), *zip(MOMENT.split(old), MOMENT.split(new), strict=False)]:
            if match := _but_for_credentials(was, now):
                yield from match.groups()


def credentials_by_line(old: Any, new: Any) -> Iterator[str]:
    """As `credentials_in`, for bodies that do not match: a line with a credential may have moved anywhere."""
    if CREDENTIAL not in quick_dumps(old):
        return
    new_lines = _lines_in(new)
    for was in (line for line in _lines_in(old) if CREDENTIAL in line):
        for now in new_lines:
            yield from credentials_in(was, now)


def _lines_in(value: Any) -> set[str]:
    if isinstance(value, dict | list):
        return set().union(*map(_lines_in, value.values() if isinstance(value, dict) else value))
    return set(value.split("\n")) if isinstance(value, str) else set()


def _but_for_credentials(old: str, new: str) -> re.Match[str] | None:
    return re.fullmatch(f"({_ANY_CREDENTIAL})".join(map(re.escape, old.split(CREDENTIAL))), new)


def _differ_in_length(old: Any, new: Any) -> bool:
    """A quick sign that two bodies are different calls of a conversation. Only a credential may be left out."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    lists = ((was, now) for key, was in old.items() if isinstance(was, list) and isinstance(now := new.get(key), list))
    return any(len(was) < len(now) or (len(was) > len(now) and was[-1] != CREDENTIAL) for was, now in lists)


class Difference(Struct, frozen=True):
    path: Path
    old: Any
    new: Any


class Matcher(Struct, frozen=True):
    """Compares one recorded request with one made now, forgiving what cannot be helped."""

    then: Sequence[datetime]
    now: Sequence[datetime]
    model_api: bool
    machine: MachineChange | None = None

    def matches(self, old: Shape, new: Shape) -> bool:
        """Whether there are no `differences`."""
        return not _differ_in_length(old["body"], new["body"]) and next(self.differences(old, new), None) is None

    def differences(self, old: Any, new: Any, path: Path = ()) -> Iterator[Difference]:
        if old is new:
            return
        if isinstance(old, dict) and isinstance(new, dict):
            # The order of a schema's properties is the order in which the model writes them.
            ordered = self.model_api and path[-1:] == ("properties",)
            if ordered and old.keys() == new.keys() and list(old) != list(new):
                yield Difference((*path, ORDER), ", ".join(old), ", ".join(new))
            for key in old | new:
                yield from self.differences(old.get(key, ABSENT), new.get(key, ABSENT), (*path, key))
        elif isinstance(old, list) and isinstance(new, list):
            for index, (was, now) in enumerate(zip_longest(old, new, fillvalue=ABSENT)):
                if was is not now:
                    yield from self.differences(was, now, (*path, index))
        elif not self._same(old, new, path):
            yield Difference(path, old, new)

    def same_text(self, old: str, new: str) -> bool:
        if self._same_text_here(old, new):
            return True
        return bool(self.machine and self._same_text_here(self.machine.as_here(old), new))

    def _same_text_here(self, old: str, new: str) -> bool:
        if old == new:
            return True
        if CREDENTIAL in old and _but_for_credentials(old, new):
            return True
        before, after = MOMENT.split(old), MOMENT.split(new)
        if len(before) != len(after) or len(before) == 1:
            return False
        return all(
            a == b or (both_current(a, b, self.then, self.now) if index % 2 else self.same_text(a, b))
            for index, (a, b) in enumerate(zip(before, after, strict=True))
        )

    def _same(self, old: Any, new: Any, path: Path) -> bool:
        if old == new:
            return isinstance(old, bool) == isinstance(new, bool)
        if old == CREDENTIAL and (new is None or new is ABSENT):
            return True
        if isinstance(old, str) and isinstance(new, str):
            if new == PLACEHOLDER_KEY or self._invented(old, new, path) or self.same_text(old, new):
                return True
            # A field's name may be what shows that a short value is about the machine.
            return bool(self.machine and path and self.same_text(f"{path[-1]}: {old}", f"{path[-1]}: {new}"))
        numbers = isinstance(old, int | float) and isinstance(new, int | float)
        return numbers and old > 1e9 and both_current(str(old), str(new), self.then, self.now)

    def _invented(self, old: str, new: str, path: Path) -> bool:
        """Ids that an SDK gives to messages and tool calls. One inside a tool's data is the user's."""
        return (
            self.model_api
            and providers.may_be_invented_id(path[1:])
            and all(_INVENTED_ID.fullmatch(value) for value in (old, new))
        )
