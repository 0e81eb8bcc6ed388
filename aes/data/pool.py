"""JSON values whose equal parts are the same objects, so that nothing is kept twice or worked on twice.

Each call of an agent carries the whole conversation again. In a pool its earlier messages are the very objects that
the last call had, and `is` tells that they need no second look.
"""

from array import array
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from aes.data.text import quick_dumps

_Done = dict[int, tuple[Any, Any]]
"""By a value's id: the value, held so that the id stays its own, and what it became."""


class Pool:
    """Two values that it returns are the same object if their JSON is the same, the order of keys included.

    One object may so stand in many places, even within one value. It must never be changed in place, and
    `copy.deepcopy` does not make that safe: `map_strings` does.
    """

    def __init__(self) -> None:
        self._by_content: dict[Hashable, Any] = {}
        self._by_id: dict[int, Any] = {}
        self._done: dict[Hashable, _Done] = {}

    def share(self, value: Any) -> Any:
        """An equal value, made of the parts that the pool has already."""
        if type(value) is str:
            return self._by_content.setdefault(value, value)
        if id(value) in self._by_id:
            return value
        if isinstance(value, dict | list | tuple):
            return self._container(value, self.share)
        if type(value) in (int, float):
            value = self._by_content.setdefault((repr(value),), value)
        return self._by_id.setdefault(id(value), value)

    def mapped(self, value: Any, change: Callable[[Any], Any], name: Hashable) -> Any:
        """The value with `change` applied to each key, text and number. A part that it had before is not looked into.

        `name` stands for all that `change` depends on. The value is kept, and must not be changed afterwards.
        """
        return self._mapped(change, self._done.setdefault(name, {}), value)

    def _mapped(self, change: Callable[[Any], Any], done: _Done, value: Any) -> Any:
        if known := done.get(id(value)):
            return known[1]
        if isinstance(value, dict | list | tuple):
            changed = self._container(value, partial(self._mapped, change, done))
        else:
            changed = self.share(change(value))
        done[id(value)] = (value, changed)
        return changed

    def _container(self, value: Any, shared: Callable[[Any], Any]) -> Any:
        """The pool holds whatever `shared` returns, so the ids of a container's parts say all that is in it."""
        is_object = isinstance(value, dict)
        parts = list(map(shared, (*value, *value.values()) if is_object else value))
        content = (is_object, array("Q", map(id, parts)).tobytes())
        found = self._by_content.get(content)
        if found is None:
            made = dict(zip(parts, parts[len(value) :], strict=False)) if is_object else parts
            found = self._by_content.setdefault(content, made)
            self._by_id[id(found)] = found
        return found


def is_same(old: Any, new: Any) -> bool:
    """Whether two values have the same JSON. Python's == would take true for 1, and overlook the order of keys."""
    if old is new:
        return True
    if old != new:
        return False
    pairs = zip(outer_parts(old), outer_parts(new), strict=True)
    return all(was is now or quick_dumps(was) == quick_dumps(now) for was, now in pairs)


def outer_parts(value: Any) -> Iterator[Any]:
    """A request's body as its keys, its messages and its other fields, for work that need not hold it all as text."""
    if not isinstance(value, dict):
        yield value
        return
    for key, item in value.items():
        yield key
        yield from item if isinstance(item, list) else (item,)
