"""A request as its difference from an earlier one, so that a recording grows linearly."""

from typing import Any

from aes.data.text import common_start, dumps

_WORTH_KEEPING = 200
"""Characters. Below this, a value is easier to read written out again."""


def difference(old: Any, new: Any) -> dict[str, Any]:
    """What `apply` needs to make `new` from `old`, key order included."""
    if isinstance(old, dict) and isinstance(new, dict):
        kept = [key for key in old if key in new]
        if list(new)[: len(kept)] == kept:
            fields = {
                key: difference(old[key], value) if key in old else {"set": value}
                for key, value in new.items()
                if key not in old or dumps(old[key]) != dumps(value)
            }
            dropped = [key for key in old if key not in new]
            return {"fields": fields} | ({"drop": dropped} if dropped else {})
    elif isinstance(old, list) and isinstance(new, list):
        same = 0
        while same < min(len(old), len(new)) and dumps(old[same]) == dumps(new[same]):
            same += 1
        if same < min(len(old), len(new)):
            edit = difference(old[same], new[same])
            if len(dumps(edit)) + _WORTH_KEEPING < len(dumps(new[same])):
                return {"keep": same, "edit": edit, "add": new[same + 1 :]}
        return {"keep": same, "add": new[same:]}
    elif isinstance(old, str) and isinstance(new, str):
        same = common_start(old, new)
        if same > _WORTH_KEEPING:
            return {"keep": same, "add": new[same:]}
    return {"set": new}


def apply(old: Any, change: dict[str, Any]) -> Any:
    if "set" in change:
        return change["set"]
    if "fields" in change:
        kept = {key: value for key, value in old.items() if key not in change.get("drop", ())}
        return kept | {key: apply(old.get(key), inner) for key, inner in change["fields"].items()}
    same = change["keep"]
    if "edit" in change:
        return [*old[:same], apply(old[same], change["edit"]), *change["add"]]
    return old[:same] + change["add"]
