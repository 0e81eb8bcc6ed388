"""Saying what changed between a recorded request and a new one, in the user's words."""

import difflib
import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from aes import providers
from aes.data.attachments import without_binary
from aes.data.exchange import Kind, Request
from aes.data.result import Drift
from aes.data.text import common_start
from aes.providers.prompt import Prompt
from aes.replay.match import ABSENT, ORDER, Difference, Matcher, Path

_LineChange = tuple[str | None, str | None]
"""A line as it was and as it is. One that was added or removed has None for the other."""
_MOST_LINES = 12
_WIDTH = 160
_MOST_CAUSES = 5


def describe(request: Request) -> str:
    """A request as the object of a sentence."""
    if request.kind is Kind.TOOL:
        return f"a call of tool `{request.url}`"
    if request.kind is Kind.ANSWER:
        return "a turn of the conversation"
    if request.kind is Kind.MODEL:
        return f"a question to {request.url}"
    return "a model call" if request.api in providers.DECODERS else f"{request.method} {request.url.split('?')[0]}"


def address(request: Request) -> str:
    """Where an HTTP request goes, without the query or a password."""
    url = urlsplit(request.url)
    return url.netloc.rpartition("@")[2] + url.path


def explain(request: Request, old: dict[str, Any], new: dict[str, Any], matcher: Matcher) -> list[Drift]:
    """The drift between the shapes of two requests."""
    if request.kind is Kind.TOOL and old["to"] == new["to"] and old["body"].get("code") != new["body"].get("code"):
        return [Drift(f"tool `{request.url}`: code changed")]  # Its digests would tell nobody anything.
    before, after = (providers.read_prompt(replace(request, body=side["body"])) for side in (old, new))
    changes = list(_prompt_changes(before, after, matcher)) if before and after else []
    if not changes:
        changes = [(_place(request, found.path), found) for found in matcher.differences(old, new)]
    return [_drift(name, found, matcher) for name, found in changes[:_MOST_CAUSES]]


def json_path(path: Path) -> str:
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)


def _cause(name: str, found: Difference) -> str:
    return f"{name} {'was added' if found.old is ABSENT else 'was removed' if found.new is ABSENT else 'changed'}"


def _prompt_changes(old: Prompt, new: Prompt, matcher: Matcher) -> Iterator[tuple[str, Difference]]:
    def compare(name: str, a: Any, b: Any) -> Iterator[tuple[str, Difference]]:
        if next(matcher.differences(a, b), None):
            yield name, Difference((), a, b)

    yield from compare("the model", old.model, new.model)
    yield from compare("the system prompt", old.system, new.system)
    for name in old.tools | new.tools:
        if name in old.tools and name in new.tools:
            a, b = old.tools[name], new.tools[name]
            yield from compare(f"tool `{name}`: description", a.description, b.description)
            yield from compare(f"tool `{name}`: parameters", a.parameters, b.parameters)
        else:
            sides = (side.tools[name].description if name in side.tools else ABSENT for side in (old, new))
            yield f"tool `{name}`", Difference((), *sides)
    if old.tools.keys() == new.tools.keys():
        yield from compare("the order of the tools", "\n".join(old.tools), "\n".join(new.tools))
    for name in old.options | new.options:
        yield from compare(f"`{name}`", old.options.get(name, ABSENT), new.options.get(name, ABSENT))
    if len(old.messages) != len(new.messages):
        texts = ("\n".join(f"{m.role}: {m.content}" for m in side.messages) for side in (old, new))
        yield "the list of messages", Difference((), *texts)
        return
    for was, now in zip(old.messages, new.messages, strict=True):
        name = f"the result of `{now.tool}`" if now.tool else f"the {now.role}'s message"
        yield from compare(name, was.content, now.content)


def _place(request: Request, path: Path) -> str:
    inner = path[1:]
    if request.kind is Kind.TOOL and path[0] == "body":
        return f"tool `{request.url}`: argument `{json_path(inner[1:])[2:]}`"
    if request.kind is Kind.ANSWER:
        return f"the case's {inner[0]}" if inner else "the case"
    if path[0] == "to":
        return "the model" if request.kind is Kind.MODEL else "the address of a request"
    if path[0] == "query":
        return f"query parameter `{inner[0]}` of {describe(request)}"
    if inner[-1:] == (ORDER,):
        return f"the order of `{json_path(inner[:-1])}` in {describe(request)}"
    return f"`{json_path(inner)}` in {describe(request)}" if inner else f"the body of {describe(request)}"


def _drift(name: str, found: Difference, matcher: Matcher) -> Drift:
    changes = _changes(found.old, found.new, matcher)
    lines = _shortened(changes)
    uncut = tuple(_written(changes, lambda line, _: without_binary(line)))
    return Drift(_cause(name, found), lines, () if uncut == lines else uncut)


def changed_lines(old: Any, new: Any, matcher: Matcher | None = None) -> tuple[str, ...]:
    """The first lines that differ, with long ones cut down to the place of the change."""
    return _shortened(_changes(old, new, matcher))


def _changes(old: Any, new: Any, matcher: Matcher | None) -> list[_LineChange]:
    before = _lines(old)
    after = _lines(new)
    changes: list[_LineChange] = []
    for action, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if action == "equal":
            continue
        removed = before[old_start:old_end]
        added = after[new_start:new_end]
        if len(removed) == len(added):
            pairs = zip(removed, added, strict=True)
            changes += [(was, now) for was, now in pairs if not (matcher and matcher.same_text(was, now))]
        else:
            changes += [(line, None) for line in removed]
            changes += [(None, line) for line in added]
    return changes


def _shortened(changes: list[_LineChange]) -> tuple[str, ...]:
    lines = list(_written(changes, _window))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"… and {len(lines) - _MOST_LINES} more lines"]
    return tuple(lines)


def _written(changes: list[_LineChange], fit: Callable[[str, int], str]) -> Iterator[str]:
    """`fit` is given each line, and the place at which it begins to differ."""
    for was, now in changes:
        if was is not None and now is not None:
            start = common_start(was, now)
            only_spaces_differ = was.split() == now.split()
            show = repr if only_spaces_differ else str
            yield f"- {show(fit(was, start))}"
            yield f"+ {show(fit(now, start))}"
        elif was is not None:
            yield f"- {fit(was, 0)}"
        elif now is not None:
            yield f"+ {fit(now, 0)}"


def _lines(value: Any) -> list[str]:
    if value is ABSENT:
        return []
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=1)).split("\n")


def _window(line: str, start: int) -> str:
    if len(line) <= _WIDTH:
        return line
    first = max(start - _WIDTH // 2, 0)
    opening = "…" if first else ""
    closing = "…" if first + _WIDTH < len(line) else ""
    return f"{opening}{line[first : first + _WIDTH]}{closing}"
