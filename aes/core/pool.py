"""JSON values whose equal parts are the same objects, so that nothing is kept twice or worked on twice.

Each call of an agent carries the whole conversation again. In a pool its earlier messages are the very objects that
the last call had, and `is` tells that they need no second look.
"""

import itertools
import operator
from array import array
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import msgspec

from aes.core.text import dumps, object_of

_LONG_LIST = 8
_Done = dict[int, tuple[Any, Any]]
"""By a value's id: the value, held so that the id stays its own, and what it became."""
_Latest = dict[int, tuple[list[Any], list[Any]]]
"""By the id of their first item: the last long list that was mapped, and what it became."""


class Pool:
    """Two values that it returns are the same object if their JSON is the same, the order of keys included.

    One object may so stand in many places, even within one value. It must never be changed in place, and
    `copy.deepcopy` does not make that safe: `map_strings` does.
    """

    def __init__(self) -> None:
        self._by_content: dict[Hashable, Any] = {}
        self._by_id: dict[int, Any] = {}
        self._done: dict[Hashable, tuple[_Done, _Latest]] = {}
        self._latest_lists: dict[int, list[Any]] = {}
        """By the id of their first item."""

    def share(self, value: Any) -> Any:
        """An equal value, made of the parts that the pool has already."""
        if type(value) is str:
            return self._by_content.setdefault(value, value)
        if id(value) in self._by_id:
            return value
        if type(value) is list and len(value) >= _LONG_LIST:
            return self._long_list(value)
        if isinstance(value, dict | list | tuple):
            return self._container(value, self.share)
        if type(value) in (int, float):
            value = self._by_content.setdefault((repr(value),), value)
        return self._by_id.setdefault(id(value), value)

    def _long_list(self, items: list[Any]) -> Any:
        """To compare a conversation with its last call is quicker than to take each message apart."""
        opening = id(self.share(items[0]))
        latest = self._latest_lists.get(opening, [])
        kept = common_items(latest, items)
        self._latest_lists[opening] = self._held(False, [*latest[:kept], *map(self.share, items[kept:])])
        return self._latest_lists[opening]

    def mapped(self, value: Any, change: Callable[[Any], Any], name: Hashable) -> Any:
        """The value with `change` applied to each key, text and number. A part that it had before is not looked into.

        `name` stands for all that `change` depends on. The value is kept, and must not be changed afterwards.
        """
        return self._mapped(change, *self._done.setdefault(name, ({}, {})), value)

    def _mapped(self, change: Callable[[Any], Any], done: _Done, latest: _Latest, value: Any) -> Any:
        if known := done.get(id(value)):
            return known[1]
        if type(value) is list and len(value) >= _LONG_LIST:
            earlier, earlier_changed = latest.get(id(value[0]), ([], []))
            kept = _common_objects(earlier, value)
            added = map(partial(self._mapped, change, done, latest), value[kept:])
            changed = self._held(False, [*earlier_changed[:kept], *added])
            latest[id(value[0])] = (value, changed)
        elif isinstance(value, dict | list | tuple):
            changed = self._container(value, partial(self._mapped, change, done, latest))
        else:
            changed = self.share(change(value))
        done[id(value)] = (value, changed)
        return changed

    def _container(self, value: Any, shared: Callable[[Any], Any]) -> Any:
        is_object = isinstance(value, dict)
        return self._held(is_object, list(map(shared, (*value, *value.values()) if is_object else value)))

    def _held(self, is_object: bool, parts: list[Any]) -> Any:
        """A list of these parts, or an object of these keys and then values. They are the pool's, so ids tell them."""
        content = (is_object, array("Q", map(id, parts)).tobytes())
        found = self._by_content.get(content)
        if found is None:
            half = len(parts) // 2
            made = object_of(parts[:half], parts[half:]) if is_object else parts
            found = self._by_content.setdefault(content, made)
            self._by_id[id(found)] = found
        return found


def is_same(old: Any, new: Any) -> bool:
    """Whether two values have the same JSON. Python's == would take true for 1, and overlook the order of keys."""
    if old is new:
        return True
    if old != new:
        return False
    if not _has_long_list(old):
        return _is_spelled_alike(old, new)
    pairs = zip(outer_parts(old), outer_parts(new), strict=True)
    return all(was is now or _is_spelled_alike(was, now) for was, now in pairs)


def _has_long_list(body: Any) -> bool:
    """A long conversation is compared a message at a time, so that it is never held as text."""
    for field in body.values() if isinstance(body, dict) else ():
        if type(field) is list and len(field) >= _LONG_LIST:
            return True
    return False


def common_items(old: list[Any], new: list[Any]) -> int:
    """How many items two lists start with that are the same."""
    shorter = min(len(old), len(new))
    for place in range(_common_objects(old, new), shorter):
        was = old[place]
        now = new[place]
        if was is not now and not (was == now and _is_spelled_alike(was, now)):
            return place
    return shorter


def _common_objects(old: list[Any], new: list[Any]) -> int:
    """How many items two lists start with that are the very same objects."""
    places_that_differ = itertools.compress(itertools.count(), map(operator.is_not, old, new))
    return next(places_that_differ, min(len(old), len(new)))


def _is_spelled_alike(old: Any, new: Any) -> bool:
    try:
        return msgspec.json.encode(old) == msgspec.json.encode(new)
    except (TypeError, ValueError):  # A type that msgspec lacks, or half a surrogate pair.
        return dumps(old) == dumps(new)


def outer_parts(value: Any) -> Iterator[Any]:
    """A request's body as its keys, its messages and its other fields, for work that need not hold it all as text."""
    if not isinstance(value, dict):
        yield value
        return
    for key, item in value.items():
        yield key
        yield from item if isinstance(item, list) else (item,)
