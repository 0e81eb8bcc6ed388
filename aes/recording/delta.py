"""A request as its difference from an earlier one, so that a recording grows with what is new in each call.

In a file, `extends` is the index of the earlier exchange, and `changes` is one of these:

- `{"set": V}`: this value.
- `{"fields": {KEY: CHANGE}, "drop": [KEY]}`: the old object, with these keys changed and those removed.
- `{"keep": N, "edit": CHANGE, "add": MORE}`: the first N items or characters, then the next item changed, if `edit`
  is given, then more. From format 2, `"tail": M, "then": MORE` may follow: the last M old items, and then more.

Values that are the same object are never looked into.
"""

from collections.abc import Sequence
from typing import Any

from aes.core.pool import common_items, is_same
from aes.core.text import common_start

Change = dict[str, Any]

_WORTH_KEEPING = 200
"""Characters. Below this, a value is easier to read written out again."""
_WORTH_EXTENDING = 100
_WORD_ENDS = ' \n,"'


def smallest_difference(earlier: Sequence[Any], new: Any) -> tuple[int, Change] | None:
    """The position of the value that `new` is best made from, and the change. None where none saves enough.

    Of two that serve equally well, the later one is taken.
    """
    best = None
    least = float("inf")
    for position in reversed(range(len(earlier))):
        change = difference(earlier[position], new)
        size = _size(change, least)
        if size < least:
            best = (position, change)
            least = size
    needed = least + _WORTH_EXTENDING
    return best if best and _size(new, needed) > needed else None


def difference(old: Any, new: Any) -> Change:
    """What `apply` needs to make `new` from `old`, key order included."""
    if isinstance(old, dict) and isinstance(new, dict):
        return _object_difference(old, new)
    if isinstance(old, list) and isinstance(new, list):
        return _list_difference(old, new)
    if isinstance(old, str) and isinstance(new, str):
        return _text_difference(old, new)
    return {"set": new}


def apply(old: Any, change: Change) -> Any:
    """The new value. What is unchanged in it is shared with `old`, not copied."""
    if "set" in change:
        return change["set"]
    if "fields" in change:
        dropped = change.get("drop", ())
        kept = {key: value for key, value in old.items() if key not in dropped}
        return kept | {key: apply(old.get(key), inner) for key, inner in change["fields"].items()}
    keep = change["keep"]
    new = old[:keep]
    if "edit" in change:
        new.append(apply(old[keep], change["edit"]))
    new += change["add"]
    if "tail" in change:
        new += old[-change["tail"] :]
        new += change["then"]
    return new


def _object_difference(old: dict[str, Any], new: dict[str, Any]) -> Change:
    kept = [key for key in old if key in new]
    if list(new)[: len(kept)] != kept:
        return {"set": new}
    fields = {}
    for key, value in new.items():
        if key not in old:
            fields[key] = {"set": value}
        elif not is_same(old[key], value):
            fields[key] = difference(old[key], value)
    change: Change = {"fields": fields}
    if len(kept) < len(old):
        change["drop"] = [key for key in old if key not in new]
    return change


def _list_difference(old: list[Any], new: list[Any]) -> Change:
    keep = common_items(old, new)
    change: Change = {"keep": keep}
    old_rest = old[keep:]
    new_rest = new[keep:]
    tail, tail_end = _find_tail(old_rest, new_rest)
    added = new_rest[: tail_end - tail]
    if old_rest and added:
        edit = difference(old_rest[0], added[0])
        if _size(edit) + _WORTH_KEEPING < _size(added[0]):
            change["edit"] = edit
            added = added[1:]
    change["add"] = added
    if tail:
        change["tail"] = tail
        change["then"] = new_rest[tail_end:]
    return change


def _find_tail(old: list[Any], new: list[Any]) -> tuple[int, int]:
    """How many of the last items of `old` are in `new` too, and where they end there.

    That is what stays of a conversation whose first message was changed, or whose oldest ones were dropped.
    """
    if old:
        for end in range(len(new), 0, -1):
            if is_same(old[-1], new[end - 1]):
                return common_items(old[::-1], new[end - 1 :: -1]), end
    return 0, len(new)


def _text_difference(old: str, new: str) -> Change:
    # Cut between words, so that an encoded image stays in one piece and is stored once.
    shared = common_start(old, new)
    keep = max(new.rfind(mark, 0, shared) for mark in _WORD_ENDS) + 1
    return {"keep": keep, "add": new[keep:]} if keep > _WORTH_KEEPING else {"set": new}


def _size(value: Any, enough: float = float("inf")) -> int:
    """About how many characters the value has as JSON. Counting stops once it is past `enough`."""
    size = 0
    pending = [value]
    while pending and size <= enough:
        item = pending.pop()
        size += len(item) + 3 if isinstance(item, str) else 3
        if isinstance(item, dict):
            pending += item.keys()
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return size
