"""Saying what changed between a recorded request and a new one, in the user's words."""

import difflib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.case import Case
from aes.core.exchange import Channel, Kind, Request
from aes.core.result import Drift, Key
from aes.core.text import as_text, clip, common_start, count
from aes.core.transcript import without_binary
from aes.providers.api import Prompt
from aes.recording.match import (
    ABSENT,
    IGNORED,
    MOMENT,
    ORDER,
    PRESETS,
    Difference,
    JsonPath,
    Matcher,
    NearMiss,
    Shape,
    says_something,
)
from aes.settings import Settings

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


def json_path(path: JsonPath) -> str:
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


def _place(channel: Channel, request: Request, path: JsonPath) -> str:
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


_TOKEN = re.compile(rf"{IGNORED}|\d+\.\d+(?:e-?\d+)?|[A-Za-z0-9]+|\s+|.")
_NUMBER = re.compile(r"\d+(\.\d+)?(e-?\d+)?")
_HEX = re.compile(r"(?i)[0-9a-f]{4,}")
_WORD_BEFORE = re.compile(r"[^\W\d]+[^\w\n]{0,8}\Z")
_WORD_AFTER = re.compile(r"[^\w\n]{0,8}[^\W\d]+")
_PLAIN_PATH = re.compile(r"\$(\.[^\W\d][\w-]*|\[\d+\])+")
_NEVER_IGNORED = ("$.model", "$.sha256", "$.bytes")
"""The last two stand for every binary body."""
_SHORTEST_QUOTATION = 16
_MOST_LISTED = 20


class _Volatile(Struct, frozen=True):
    """One value that differed between the runs."""

    where: str
    old: str
    new: str
    tool: str
    """The tool whose result holds it, if one does."""
    entries: tuple[str, ...]
    """For `ignore`. Empty where none would be safe."""
    change: frozenset[tuple[str, str]]
    """What differs, without the text around it. One id gives the same wherever it stands."""


def advise(misses: Sequence[NearMiss], settings: Settings) -> str:
    """Every value that varies, and then what to set."""
    values = list({(value.old, value.new): value for miss in reversed(misses) for value in _volatile(miss)}.values())
    tools = list(dict.fromkeys(value.tool for value in values if value.tool and not value.entries))
    references = {tool: _reference_to(tool, settings.root) for tool in tools}
    entries = [entry for value in values if value.tool not in tools for entry in value.entries]
    lines = ["a second run differs:", *_change_lines(values)]
    if entries or any(references.values()):
        lines.append(f"Set in {settings.file or 'aes.toml'}:")
    if entries:
        presets = [name for name in PRESETS if name in entries]  # The other entries are written for what they leave.
        lines.append(_setting("ignore", [*settings.ignore, *presets, *entries]))
    if any(references.values()):
        lines.append(_setting("recorded_tools", [*settings.recorded_tools, *filter(None, references.values())]))
    lines += [f"Mark `{tool}` with @aes.tool, or list it in recorded_tools." for tool in tools if not references[tool]]
    if any(value.tool and not set(value.entries) & set(PRESETS) for value in values):
        lines.append("Tools that share a database replay on any machine only if all of them are in recorded_tools.")
    if unmended := dict.fromkeys(value.where for value in values if not value.tool and not value.entries):
        lines.append(
            f"No `ignore` is safe for {' or '.join(unmended)}. Mark the function that makes what varies there with "
            "@aes.tool, or list it in recorded_tools. A service that needs no recording can go in allow_hosts."
        )
    return "\n".join(lines)


def _change_lines(values: Sequence[_Volatile]) -> Iterator[str]:
    """A line for each thing that varies, with all the places in which it stands."""
    by_change: dict[frozenset[tuple[str, str]], list[_Volatile]] = {}
    for value in values:
        by_change.setdefault(value.change, []).append(value)
    for alike in list(by_change.values())[:_MOST_LISTED]:
        places = " and ".join(dict.fromkeys(value.where for value in alike))
        yield f"  {places} changed: {alike[0].old} -> {alike[0].new}"
    if len(by_change) > _MOST_LISTED:
        yield f"  and {count(len(by_change) - _MOST_LISTED, 'other value')}"


def _setting(name: str, values: Sequence[str]) -> str:
    def as_toml(value: str) -> str:
        is_literal = ("\\" in value or '"' in value) and "'" not in value
        return f"'{value}'" if is_literal else json.dumps(value, ensure_ascii=False)

    return f"  {name} = [{', '.join(map(as_toml, dict.fromkeys(values)))}]"


def _volatile(miss: NearMiss) -> Iterator[_Volatile]:
    old_prompt = _prompt(miss.request, miss.old)
    new_prompt = _prompt(miss.request, miss.new)
    for found in miss.matcher.differences(miss.old, miss.new):
        in_options = old_prompt is not None and len(found.path) > 1 and found.path[1] in old_prompt.options
        asks_a_model = old_prompt is not None or miss.request.kind is Kind.MODEL
        in_message = asks_a_model and found.path[0] == "body" and not in_options
        tool = _tool_behind(found, old_prompt, new_prompt) if in_message else ""
        where = describe(miss.request)
        if tool:
            where = f"the result of `{tool}`"
        elif in_message and old_prompt:
            in_system = isinstance(found.old, str) and found.old in old_prompt.system
            where = "the system prompt" if in_system else "a message to the model"
        elif len(found.path) > 1 and not in_message:
            where = f"{json_path(found.path[1:])} of {where}"
        entries = _entries(found, miss.matcher, in_message=in_message)
        yield _Volatile(where, *_excerpts(found), tool, entries, _change(found))


def _prompt(request: Request, shape: Shape) -> Prompt | None:
    return providers.read_prompt(replace(request, body=shape["body"]))


def _tool_behind(found: Difference, old: Prompt | None, new: Prompt | None) -> str:
    for was, now in zip(old.messages if old else (), new.messages if new else (), strict=False):
        if was.role == "tool" and was.content != now.content:
            sides = ((found.old, was.content), (found.new, now.content))
            if all(value is ABSENT or _holds(content, value) for value, content in sides):
                return was.tool
    return ""


def _holds(content: Any, value: Any) -> bool:
    text = as_text(content)
    return as_text(value) in text or json.dumps(value, ensure_ascii=False) in text


def _change(found: Difference) -> frozenset[tuple[str, str]]:
    old, new = ("" if side is ABSENT else as_text(side) for side in (found.old, found.new))
    old_tokens = _TOKEN.findall(old)
    new_tokens = _TOKEN.findall(new)
    if len(old_tokens) != len(new_tokens):
        return frozenset({(old, new)})
    return frozenset((was, now) for was, now in zip(old_tokens, new_tokens, strict=True) if was != now)


def _excerpts(found: Difference) -> tuple[str, str]:
    """From just before the two part to where they agree again. Words stay whole, or half a secret could show."""
    old, new = (["nothing"] if side is ABSENT else as_text(side).split() for side in (found.old, found.new))
    differing = [at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]]
    start = max(0, min(differing, default=min(len(old), len(new))) - 2)
    end = max(differing) + 1 if differing and len(old) == len(new) else None
    return clip(" ".join(old[start:end]), 160), clip(" ".join(new[start:end]), 160)


def _entries(found: Difference, matcher: Matcher, *, in_message: bool) -> tuple[str, ...]:
    path = json_path(found.path[1:])
    if path in _NEVER_IGNORED or ORDER in found.path:
        return ()
    sides = (found.old, found.new)
    are_texts = all(isinstance(side, str) for side in sides)
    are_words = all(isinstance(side, int | float) or (are_texts and len(side.split()) == 1) for side in sides)
    if are_words and not in_message and _PLAIN_PATH.fullmatch(path):
        return (path,)
    return _text_entries(found.old, found.new, matcher) if are_texts else ()


def _text_entries(old: str, new: str, matcher: Matcher) -> tuple[str, ...]:
    """Presets, and then a pattern for each number or id that the word beside it tells from all others."""
    old, new = _without_the_clock(old, new, matcher)
    entries = []
    for name, preset in PRESETS.items():
        pairs = zip(re.finditer(preset, old), re.finditer(preset, new), strict=False)
        if any(was[0] != now[0] for was, now in pairs):
            entries.append(name)
            old = re.sub(preset, IGNORED, old)
            new = re.sub(preset, IGNORED, new)
    while not matcher.same_text(old, new):
        pattern = _first_pattern(old, new)
        if not pattern or f"re:{pattern}" in entries:
            return ()
        entries.append(f"re:{pattern}")
        old = re.sub(pattern, IGNORED, old)
        new = re.sub(pattern, IGNORED, new)
    return tuple(entries) if says_something(old) else ()


def _without_the_clock(old: str, new: str, matcher: Matcher) -> tuple[str, str]:
    """The time of the run is forgiven already, and needs no entry."""
    before = MOMENT.split(old)
    after = MOMENT.split(new)
    for at in range(1, min(len(before), len(after)), 2):
        if before[at] != after[at] and matcher.same_text(before[at], after[at]):
            before[at] = after[at] = IGNORED
    return "".join(before), "".join(after)


def _first_pattern(old: str, new: str) -> str:
    """For the first token that differs. Empty where that looks like a word, or nothing stable stands beside it."""
    for was, now in zip(_TOKEN.finditer(old), _TOKEN.finditer(new), strict=False):
        if was[0] == now[0]:
            continue
        kind = _kind_of(was[0], now[0])
        before = _WORD_BEFORE.search(old[max(0, was.start() - 40) : was.start()].rpartition(IGNORED)[2])
        after = _WORD_AFTER.match(old[was.end() :].partition(IGNORED)[0])
        if kind and before:
            return f"(?<={_literal(before[0])}){kind}"
        return f"{kind}(?={_literal(after[0])})" if kind and after else ""
    return ""


def _kind_of(old: str, new: str) -> str:
    if _NUMBER.fullmatch(old) and _NUMBER.fullmatch(new):
        return r"\d+" if (old + new).isdigit() else r"\d[\d.]*(?:e-\d+)?"
    if len(old) != len(new) or not (old + new).isalnum() or (old + new).isalpha():
        return ""
    is_hex = _HEX.fullmatch(old) and _HEX.fullmatch(new)
    return f"{'[0-9a-fA-F]' if is_hex else '[A-Za-z0-9]'}{{{len(old)}}}"


def _literal(text: str) -> str:
    """As `re.escape`, but easier to read."""
    return re.sub(r"([\\.^$*+?{}\[\]|()])", r"\\\1", text)


def _reference_to(tool: str, root: Path) -> str:
    """`module:name` for the project's function or tool object of that name. Empty unless there is just one."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        file = str(names.get("__file__"))
        if tool in names and file.startswith(str(root)) and "site-packages" not in file:
            found[id(names[tool])] = f"{module_name}:{tool}"
    return found.popitem()[1] if len(found) == 1 else ""


def leaked_case(misses: Sequence[NearMiss], own: Case, openings: Mapping[str, Key]) -> Key | None:
    """The case whose message an earlier trial left in this one's requests, if any. Another is named before `own`.

    `openings` holds each case by its first message.
    """
    leaked = []
    for miss in misses:
        old = _said(_prompt(miss.request, miss.old))
        new = _said(_prompt(miss.request, miss.new))
        leaked += [key for text, key in openings.items() if _mentions(new, text) > _mentions(old, text)]
    return min(leaked, key=lambda key: key == own.key, default=None)


def _said(prompt: Prompt | None) -> list[str]:
    """Tools' results are left out: what a database remembers is not the agent's memory."""
    if prompt is None:
        return []
    return [prompt.system, *(as_text(message.content) for message in prompt.messages if message.role != "tool")]


def _mentions(said: Sequence[str], text: str) -> int:
    return said.count(text) if len(text) < _SHORTEST_QUOTATION else sum(message.count(text) for message in said)
