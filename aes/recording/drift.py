"""Saying what changed between a recorded request and a new one, in the user's words."""

import difflib
import json
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from aes import providers
from aes.core.attachments import without_binary
from aes.core.exchange import Channel, Kind, Request
from aes.core.result import Drift
from aes.core.text import common_start
from aes.providers.prompt import Prompt
from aes.recording.match import ABSENT, ORDER, Difference, Matcher, Path, Shape

_LineChange = tuple[str | None, str | None]
"""A line as it was and as it is. One that was added or removed has None for the other."""
_MOST_LINES = 12
_WIDTH = 160
_MOST_CAUSES = 5
_ASKED = {Channel.SIMULATOR: "the simulated user", Channel.JUDGE: "a judge"}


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


def explain(channel: Channel, request: Request, old: Shape, new: Shape, matcher: Matcher) -> list[Drift]:
    """The drift between two requests: in a prompt's terms where both are prompts, and otherwise by JSON paths."""
    is_one_tool = request.kind is Kind.TOOL and old["to"] == new["to"]
    if is_one_tool and old["body"].get("code") != new["body"].get("code"):
        return [code_changed(request.url)]
    before = providers.read_prompt(replace(request, body=old["body"]))
    after = providers.read_prompt(replace(request, body=new["body"]))
    if before and after and (drifts := prompt_drifts(before, after, matcher, _MOST_CAUSES)):
        return drifts
    differences = islice(matcher.differences(old, new), _MOST_CAUSES)
    return [_drift(_place(channel, request, found.path), found, matcher) for found in differences]


def code_changed(tool: str) -> Drift:
    """It has no lines, since the digests of the code would tell nobody anything."""
    return Drift(f"tool `{tool}`: code changed")


def prompt_drifts(old: Prompt, new: Prompt, matcher: Matcher, most: int | None = None) -> list[Drift]:
    """What differs in the model, the system prompt, the tools, the options and the messages, in that order."""
    return [_drift(name, found, matcher) for name, found in islice(_prompt_changes(old, new, matcher), most)]


def json_path(path: Path) -> str:
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)


def _cause(name: str, found: Difference) -> str:
    if found.old is ABSENT:
        return f"{name} was added"
    if found.new is ABSENT:
        return f"{name} was removed"
    return f"{name} changed"


def _prompt_changes(old: Prompt, new: Prompt, matcher: Matcher) -> Iterator[tuple[str, Difference]]:
    for name, was, now in _counterparts(old, new):
        if next(matcher.differences(was, now), None):
            yield name, Difference((), was, now)


def _counterparts(old: Prompt, new: Prompt) -> Iterator[tuple[str, Any, Any]]:
    """Each part of a prompt by its name, with its old value and its new one."""
    yield "the model", old.model, new.model
    yield "the system prompt", old.system, new.system
    for name in old.tools | new.tools:
        before = old.tools.get(name)
        after = new.tools.get(name)
        if before and after:
            yield f"tool `{name}`: description", before.description, after.description
            yield f"tool `{name}`: parameters", before.parameters, after.parameters
        else:
            yield f"tool `{name}`", before.description if before else ABSENT, after.description if after else ABSENT
    if old.tools.keys() == new.tools.keys():
        yield "the order of the tools", "\n".join(old.tools), "\n".join(new.tools)
    for name in old.options | new.options:
        yield f"`{name}`", old.options.get(name, ABSENT), new.options.get(name, ABSENT)
    if len(old.messages) != len(new.messages):
        yield "the list of messages", _dialogue(old), _dialogue(new)
        return
    for was, now in zip(old.messages, new.messages, strict=True):
        name = f"the result of `{now.tool}`" if now.tool else f"the {now.role}'s message"
        yield name, was.content, now.content


def _dialogue(prompt: Prompt) -> str:
    return "\n".join(f"{message.role}: {message.content}" for message in prompt.messages)


def _place(channel: Channel, request: Request, path: Path) -> str:
    inner = path[1:]
    if request.kind is Kind.TOOL and path[0] == "body":
        return f"tool `{request.url}`: argument `{json_path(inner[1:])[2:]}`"
    if request.kind is Kind.ANSWER:
        return f"the case's {inner[0]}" if inner else "the case"
    if path[0] == "to":
        return "the model" if request.kind is Kind.MODEL else "the address of a request"
    if request.kind is Kind.MODEL and channel in _ASKED:  # aes wrote this request, so its paths tell the user nothing.
        return f"the {'brief of' if inner[:1] == ('system',) else 'conversation shown to'} {_ASKED[channel]}"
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
