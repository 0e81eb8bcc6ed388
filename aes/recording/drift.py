"""Explaining a request that does not match, in the user's words.

`explain` says what changed since the recording. For a take that misses in its own check replay, `advise` says what
varies between runs, and gives the narrowest settings that let it replay.
"""

import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from aes import providers
from aes.core.case import Case
from aes.core.exchange import Channel, Kind, Request
from aes.core.fields import Location
from aes.core.imports import IMPORTED, project_line
from aes.core.jsonpath import path_text
from aes.core.result import Drift, Key
from aes.core.text import aligned, as_text, clip, common_start, count
from aes.core.transcript import without_binary
from aes.providers.api import Prompt
from aes.recording.headers import ADDRESS, TIMEOUT, VARIABLE, Sent, host_of
from aes.recording.match import (
    ABSENT,
    IGNORED,
    MOMENT,
    ORDER,
    PATH_LENGTH,
    PRESETS,
    Difference,
    Matcher,
    NearMiss,
    has_words,
)
from aes.recording.repeats import is_same
from aes.redaction.redactor import PROJECT
from aes.redaction.secrets import is_secret_name
from aes.settings import Settings

_LineChange = tuple[str | None, str | None]
"""A line as it was and as it is. One that was added or removed has None for the other."""
Explained = dict[tuple[str, str, str], Drift | None]
"""The drift of each pair of values, by its name and their texts. A conversation sends one change again and again."""
_MOST_LINES = 12
_WIDTH = 160
_LONGEST_LINE = 4000
_MOST_PATHS = 20
_MOST_PARTNERS = 50
_ALIKE = 0.5
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\w")
_SYSTEM = "the system prompt"
_RESULT = "the result of"
_ASKED = {Channel.SIMULATOR: "the simulated user", Channel.JUDGE: "a judge"}


def describe(request: Request) -> str:
    """Describe a request in a few words for a message, such as "a model call"."""
    match request.kind:
        case Kind.TOOL:
            return f"a call of tool `{request.url}`"
        case Kind.ANSWER:
            return "a turn of the conversation"
        case Kind.MODEL:
            return f"a question to {request.url}"
    return "a model call" if request.api in providers.DECODERS else f"{request.method} {request.url.split('?')[0]}"


def address(request: Request) -> str:
    """Where an HTTP request goes, without the query or a password."""
    url = urlsplit(request.url)
    return url.netloc.rpartition("@")[2] + url.path


def explain(channel: Channel, miss: NearMiss, explained: Explained) -> tuple[list[Drift], bool]:
    """Say what differs between two requests, and whether the new one is an edit of the old one, and not another call.

    That is in a prompt's terms where both are prompts, and otherwise by JSON paths.
    """
    request = miss.new.request
    is_one_tool = request.kind is Kind.TOOL and not differ_in_destination(miss)
    if is_one_tool and miss.old.request.body.get("code") != request.body.get("code"):
        return [code_changed(request.url)], True
    old, new = _prompts(miss)
    if old and new and (drifts := list(prompt_drifts(old, new, miss.matcher, explained))):
        drifts = [_with_option_advice(each, request, old.options | new.options) for each in drifts]
        return drifts, len(drifts) == 1 or _likeness(_instructions(old), _instructions(new)) >= _ALIKE
    differences = islice(miss.differences(), _MOST_PATHS)
    drifts = [_drift(_place(channel, request, each.path), each.old, each.new, miss.matcher) for each in differences]
    return drifts, request.kind is Kind.MODEL or bool(request.api) or not differ_in_destination(miss)


def _with_option_advice(change: Drift, request: Request, options: Collection[str]) -> Drift:
    """Say of a changed option whether it is safe to ignore."""
    option = next((name for name in options if change.cause.startswith(f"`{name}` ")), "")
    if not option:
        return change
    api = providers.DECODERS.get(request.api)
    if api and option in api.billing_fields:
        return _with_note(change, f'It cannot change the answer, so it is safe to add to: ignore = ["$.{option}"]')
    return _with_note(change, "It may change the answer or its form, so it is not safe to ignore.")


def _with_note(change: Drift, note: str) -> Drift:
    return replace(change, lines=(*change.lines, note), uncut=change.uncut and (*change.uncut, note))


def with_machine(change: Drift, miss: NearMiss, elsewhere: Mapping[str, str]) -> Drift:
    """Say so where a change follows from the machine. `elsewhere` has the recording's facts that are not true here."""
    was, now = ("\n".join(line for line in change.uncut or change.lines if line.startswith(sign)) for sign in "-+")
    for name, value in elsewhere.items():
        if name != PATH_LENGTH and was.count(value) > now.count(value):
            change = replace(change, cause=f"{change.cause}, as this machine differs in {name}")
            return _with_note(change, "Give the agent a fixed value in its place.")
    if PATH_LENGTH in elsewhere and any(PROJECT in str(each.new) for each in miss.differences()):
        note = "This machine differs: the project's path has another length. Leave it out of text that is chunked."
        return _with_note(change, note)
    return change


def of_header(name: str, same: NearMiss, sent: Sent) -> Drift:
    """The drift of a call that is as recorded, but for a header, its address, a server's variable or its timeout."""
    recorded = same.recorded
    request = same.new.request
    call = describe(request)
    if name == TIMEOUT:
        lines = (f"The recorded call waited {recorded.wait:g} s, and the timeout is {sent.timeout:g} s.",)
        return Drift(f"the timeout of {call} is shorter than its recorded wait", lines)
    if name == ADDRESS:
        return Drift(f"the base URL of {call} changed", changed_lines(address(recorded.request), address(request)))
    what = "changed" if name in (recorded.marks or {}) else "was added"
    what = what if name in sent.values else "was removed"
    if name.startswith(VARIABLE):
        return Drift(f"the variable {name.removeprefix(VARIABLE)} of an MCP server {what}")
    may_be_ignored = name not in providers.COUNTED_HEADERS and not is_secret_name(name)
    advice = (f'If it cannot change the reply, add it to: ignore = ["header:{name}"]',) if may_be_ignored else ()
    return Drift(f"header `{name}` of {call} {what}", advice)


def differ_in_destination(pair: NearMiss) -> bool:
    return bool(pair.old.shape["to"] != pair.new.shape["to"])


def _instructions(prompt: Prompt) -> str:
    return prompt.system or "".join(as_text(message.content) for message in prompt.messages[:1])


def _likeness(old: str, new: str) -> float:
    """The share of their words that two texts have in common. In a script with no spaces, a character is a word."""
    was, now = (set(_WORD.findall(text)) for text in (old, new))
    return 2 * len(was & now) / (len(was) + len(now)) if was or now else 1.0


def _prompts(miss: NearMiss) -> list[Prompt | None]:
    """The recorded prompt and the new one, without what is ignored."""
    return [providers.read_prompt(replace(miss.new.request, body=side.shape["body"])) for side in (miss.old, miss.new)]


def code_changed(tool: str) -> Drift:
    """The drift of a recorded tool whose code changed. It has no lines, as only digests of the code are known."""
    return Drift(f"tool `{tool}`: code changed")


def prompt_drifts(old: Prompt, new: Prompt, matcher: Matcher, explained: Explained) -> Iterator[Drift]:
    """What differs in the model, the system prompt, the tools, the options and the messages, in that order."""
    for name, was, now in _counterparts(old, new):
        if not is_same(was, now):
            key = name, repr(was), repr(now)
            if key not in explained:
                explained[key] = _drift(name, was, now, matcher) if any(matcher.differences(was, now)) else None
            yield from filter(None, [explained[key]])


def _counterparts(old: Prompt, new: Prompt) -> Iterator[tuple[str, Any, Any]]:
    """Each part of a prompt by its name, with its old value and its new one."""
    yield "the model", old.model, new.model
    yield _SYSTEM, old.system, new.system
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
        yield f"{_RESULT} `{now.tool}`" if now.tool else f"the {now.role}'s message", was.content, now.content


def _dialogue(prompt: Prompt) -> str:
    return "\n".join(f"{message.role}: {message.content}" for message in prompt.messages)


def _place(channel: Channel, request: Request, path: Location) -> str:
    """Describe a place in a request for a message, such as "the address of a request"."""
    inner = path[1:]
    match request.kind, path[0]:
        case Kind.TOOL, "body":
            return f"tool `{request.url}`: argument `{path_text(inner[1:])[2:]}`"
        case Kind.ANSWER, _:
            return f"the case's {inner[0]}" if inner else "the case"
        case Kind.MODEL, "to":
            return "the model"
        case _, "to":
            return "the address of a request"
        case Kind.MODEL, _ if channel in _ASKED:  # aes wrote this request, so its paths tell the user nothing.
            return f"the {'brief of' if inner[:1] == ('system',) else 'conversation shown to'} {_ASKED[channel]}"
    call = describe(request)
    if path[0] == "query":
        return f"query parameter `{inner[0]}` of {call}"
    if inner[-1:] == (ORDER,):
        return f"the order of `{path_text(inner[:-1])}` in {call}"
    return f"`{path_text(inner)}` in {call}" if inner else f"the body of {call}"


def _drift(name: str, old: Any, new: Any, matcher: Matcher) -> Drift:
    """The drift of one value. Only a tool's result, which is data and may be long, has lines left out."""
    what = "was added" if old is ABSENT else "changed"
    changes = list(_line_changes(old, new, matcher))
    removed: tuple[str, ...] = ()
    if name.startswith(_RESULT):
        lines = _shortened(changes)
    else:
        if isinstance(old, str) and (name == _SYSTEM or name.endswith("description") or "\n" in old):
            removed = _removed(changes)
            changes.sort(key=lambda change: change[0] not in removed)
        lines = tuple(_as_diff(changes, _window))
    uncut = tuple(_as_diff(changes, lambda line, _: without_binary(line)))
    return Drift(f"{name} {'was removed' if new is ABSENT else what}", lines, () if uncut == lines else uncut, removed)


def _removed(changes: Sequence[_LineChange]) -> tuple[str, ...]:
    """The lines that were neither reworded nor moved."""
    added = {now for _, now in changes}
    gone = (was for was, now in changes if was and not (now and _likeness(was, now) >= _ALIKE))
    return tuple(without_binary(line) for line in gone if line not in added and has_words(line))


def changed_lines(old: Any, new: Any) -> tuple[str, ...]:
    """The first lines that differ, with long ones cut down to the place of the change."""
    return _shortened(_line_changes(old, new))


def _line_changes(old: Any, new: Any, matcher: Matcher | None = None) -> Iterator[_LineChange]:
    for removed, added in aligned(_lines(old), _lines(new)):
        for was, now in _paired(removed, added):
            if was != now and not (matcher and was and now and matcher.same_text(was, now)):
                yield was, now


def _paired(removed: list[str], added: list[str]) -> Iterator[_LineChange]:
    """Pair each line with the one that took its place, if one did."""
    if len(removed) == len(added):
        yield from zip(removed, added, strict=True)
        return
    for was in removed:
        now = max(added[:_MOST_PARTNERS], key=functools.partial(_likeness, was), default=None)
        is_reworded = now is not None and _likeness(was, now) >= _ALIKE
        yield was, added.pop(added.index(now or "")) if is_reworded else None
    yield from ((None, line) for line in added)


def _shortened(changes: Iterable[_LineChange]) -> tuple[str, ...]:
    lines = tuple(_as_diff(changes, functools.partial(_window, most=_WIDTH)))
    more = len(lines) - _MOST_LINES
    return (*lines[:_MOST_LINES], f"… and {more} more lines") if more > 0 else lines


def _as_diff(changes: Iterable[_LineChange], fit: Callable[[str, str], str]) -> Iterator[str]:
    """Each line after `- ` or `+ `. `fit` is given the line and its partner, which may be empty."""
    for was, now in changes:
        only_spaces_differ = was is not None and now is not None and was.split() == now.split()
        show = repr if only_spaces_differ else str
        sides = (("- ", was, now), ("+ ", now, was))
        yield from (sign + show(fit(line, other or "")) for sign, line, other in sides if line is not None)


def _lines(value: Any) -> list[str]:
    if value is ABSENT:
        return []
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=1)).split("\n")


def _window(line: str, other: str, most: int = _LONGEST_LINE) -> str:
    """The part of a long line from its first difference from the other to its last, in at most so many characters."""
    if len(line) <= _WIDTH:
        return line
    first = max(common_start(line, other) - _WIDTH // 2, 0)
    last_change = len(line) - common_start(line[::-1], other[::-1])
    end = min(max(last_change + _WIDTH // 2, first + _WIDTH), first + most)
    return f"{'…' if first else ''}{without_binary(line[first:end])}{'…' if end < len(line) else ''}"


# What varies between two runs

_TOKEN = re.compile(rf"{IGNORED}|\d+\.\d+(?:e-?\d+)?|[A-Za-z0-9]+|\s+|.")
_NAME = re.compile(r"(\w+)")
_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1):\d+")
_NUMBER = re.compile(r"\d+(\.\d+)?(e-?\d+)?")
_HEX = re.compile(r"(?i)[0-9a-f]{4,}")
_WORD_BEFORE = re.compile(r"[^\W\d]+[^\w\n]{0,8}\Z")
_WORD_AFTER = re.compile(r"[^\w\n]{0,8}[^\W\d]+")
_PLAIN_PATH = re.compile(r"\$(\.[^\W\d][\w-]*|\[\d+\])+")
_NEVER_IGNORED = ("$.model", "$.sha256", "$.bytes")
"""The last two stand for every binary body."""
_Pair = tuple[str, str]
"""A text as it was and as it is."""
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
    change: frozenset[_Pair]
    """What differs, without the text around it. One id gives the same wherever it stands."""


def advise(misses: Sequence[NearMiss], settings: Settings) -> str:
    """A message that lists every value that varies, and then what to set."""
    if host := next(filter(None, map(_own_service, misses)), ""):
        return (
            "a second run calls a local service on another port. If the trial starts that service, it is code under "
            f"test, and needs no recording.\nSet in {settings.file or 'aes.toml'}:\n"
            + _setting("allow_hosts", [*settings.allow_hosts, host])
        )
    values = list({(value.old, value.new): value for miss in reversed(misses) for value in _volatile(miss)}.values())
    tools = list(dict.fromkeys(value.tool for value in values if value.tool and not value.entries))
    references = {tool: found for tool in tools if (found := _reference_to(tool, settings.root))}
    entries = [entry for value in values if value.tool not in tools for entry in value.entries]
    lines = ["a second run differs:", *_change_lines(values)]
    if entries or references:
        lines.append(f"Set in {settings.file or 'aes.toml'}:")
    if entries:
        presets = [name for name in PRESETS if name in entries]  # The other entries are written for what they leave.
        lines.append(_setting("ignore", [*settings.ignore, *presets, *entries]))
    if references:
        lines.append(_setting("recorded_tools", [*settings.recorded_tools, *references.values()]))
    lines += [
        f"Mark `{tool}` with @aes.tool, or list it in recorded_tools." for tool in tools if tool not in references
    ]
    if any(value.tool and not set(value.entries) & set(PRESETS) for value in values):
        lines.append("Tools that share a database replay on any machine only if all of them are in recorded_tools.")
    if unmended := dict.fromkeys(value.where for value in values if not value.tool and not value.entries):
        lines.append(
            f"No `ignore` is safe for {' or '.join(unmended)}. Mark the function that makes what varies with "
            "@aes.tool, or list it in recorded_tools. A service that needs no recording can go in allow_hosts. "
            "If the first run left it in a database or a file, give each trial its own with `fixtures`."
        )
    return "\n".join(lines)


def _own_service(miss: NearMiss) -> str:
    """The local host at which two requests go to different ports, as those to a trial's container or daemon do."""
    was, now = (_LOCAL_HOST.fullmatch(host_of(side.request)) for side in (miss.old, miss.new))
    return now[1] if was and now and was[0] != now[0] and not miss.new.request.api else ""


def _change_lines(values: Sequence[_Volatile]) -> Iterator[str]:
    """A line for each thing that varies, with all the places in which it stands."""
    changes = list(dict.fromkeys(value.change for value in values))
    for change in changes[:_MOST_LISTED]:
        alike = [value for value in values if value.change == change]
        places = " and ".join(dict.fromkeys(value.where for value in alike))
        yield f"  {places} changed: {alike[0].old} -> {alike[0].new}"
    if len(changes) > _MOST_LISTED:
        yield f"  and {count(len(changes) - _MOST_LISTED, 'other value')}"


def _setting(name: str, values: Sequence[str]) -> str:
    def as_toml(value: str) -> str:
        is_literal = ("\\" in value or '"' in value) and "'" not in value
        return f"'{value}'" if is_literal else json.dumps(value, ensure_ascii=False)

    return f"  {name} = [{', '.join(map(as_toml, dict.fromkeys(values)))}]"


def _volatile(miss: NearMiss) -> Iterator[_Volatile]:
    old_prompt, new_prompt = _prompts(miss)
    asks_a_model = old_prompt is not None or miss.new.request.kind is Kind.MODEL
    for found in miss.differences():
        inner = found.path[1:]
        in_options = old_prompt and inner and inner[0] in old_prompt.options
        in_message = asks_a_model and found.path[0] == "body" and not in_options
        tool = _tool_behind(found, old_prompt, new_prompt) if in_message and old_prompt and new_prompt else ""
        where = describe(miss.new.request)
        if tool:
            where = f"the result of `{tool}`"
        elif in_message and old_prompt:
            in_system = isinstance(found.old, str) and found.old in old_prompt.system
            where = "the system prompt" if in_system else "a message to the model"
        elif inner and not in_message:
            where = f"{path_text(inner)} of {where}"
        entries = _entries(found, miss.matcher, in_message=in_message)
        yield _Volatile(where, *_excerpts(found), tool, entries, _change(found))


def _tool_behind(found: Difference, old: Prompt, new: Prompt) -> str:
    """The tool whose result holds the difference, if one does."""
    for was, now in zip(old.messages, new.messages, strict=False):
        is_changed_result = was.role == "tool" and was.content != now.content
        if is_changed_result and _holds(was.content, found.old) and _holds(now.content, found.new):
            return was.tool
    return ""


def _holds(content: Any, value: Any) -> bool:
    text = as_text(content)
    return value is ABSENT or as_text(value) in text or json.dumps(value, ensure_ascii=False) in text


def _change(found: Difference) -> frozenset[_Pair]:
    old, new = ("" if side is ABSENT else as_text(side) for side in (found.old, found.new))
    old_tokens, new_tokens = map(_TOKEN.findall, (old, new))
    if len(old_tokens) != len(new_tokens):
        return frozenset({(old, new)})
    return frozenset((was, now) for was, now in zip(old_tokens, new_tokens, strict=True) if was != now)


def _excerpts(found: Difference) -> _Pair:
    """The words of each side around the difference. Words stay whole, or half a secret could show."""
    old, new = (["nothing"] if side is ABSENT else as_text(side).split() for side in (found.old, found.new))
    shorter = min(len(old), len(new))
    differing = [at for at in range(shorter) if old[at] != new[at]]
    start = max(0, min(differing, default=shorter) - 2)
    end = max(differing) + 1 if differing and len(old) == len(new) else None
    return clip(" ".join(old[start:end]), 160), clip(" ".join(new[start:end]), 160)


def _entries(found: Difference, matcher: Matcher, *, in_message: bool) -> tuple[str, ...]:
    """The `ignore` entries that would cover the difference. Empty where none would be safe."""
    path = path_text(found.path[1:])
    if path in _NEVER_IGNORED or ORDER in found.path:
        return ()
    sides = (found.old, found.new)
    are_texts = all(isinstance(side, str) for side in sides)
    are_words = all(isinstance(side, int | float) or (are_texts and len(side.split()) == 1) for side in sides)
    if are_words and not in_message:
        # A path would also hide that field in every other call, so it is the last resort.
        is_argument = path.startswith("$.arguments")
        if are_texts and (pattern := _whole_pattern(found.old, found.new, may_be_bare=is_argument)):
            return (f"re:{pattern}",)
        if _PLAIN_PATH.fullmatch(path):
            return (path,)
    return _text_entries(found.old, found.new, matcher) if are_texts else ()


def _whole_pattern(old: str, new: str, *, may_be_bare: bool) -> str:
    """A pattern for the whole of two values, such as files' names, that keeps the words which they share.

    With `may_be_bare`, long hex ids get one too, although they share no word.
    """
    before, after = map(_NAME.split, (old, new))
    if before[::2] != after[::2]:
        return ""
    is_id = may_be_bare and bool(re.fullmatch(r"(?i)([0-9a-f-]{12,} ?){2}", f"{old} {new}"))
    pattern = fixed = ""
    for was, now, gap in zip(before[1::2], after[1::2], before[2::2], strict=True):
        start = was if was == now and not re.search(r"\d", was) else _stem(was, now)
        length = f"{{{len(was) - len(start)}}}" if len(was) == len(now) and not was.isdigit() else "+"
        letters = "[0-9a-fA-F]" if is_id else r"\w"
        pattern += start + ("" if start == was else letters + length) + _literal(gap)
        fixed += start
    is_telling = is_id or re.search(r"[g-zG-Z]", fixed)  # Hex digits may be the same by chance.
    return f"^{_literal(before[0])}{pattern}$" if is_telling else ""


def _stem(old: str, new: str) -> str:
    """The start that two names share, as far as that is no matter of chance."""
    found = re.match(r"tmp|[^\W\d_]{2,}_", old[: common_start(old, new)])
    return found[0] if found else ""


def _text_entries(old: str, new: str, matcher: Matcher) -> tuple[str, ...]:
    """Return the `ignore` entries for two texts: presets, then a pattern for each number or id beside a fixed word."""
    old, new = _without_the_clock(old, new, matcher)
    entries = []
    for name, preset in PRESETS.items():
        pairs = zip(re.finditer(preset, old), re.finditer(preset, new), strict=False)
        if any(was[0] != now[0] for was, now in pairs):
            entries.append(name)
            old, new = (re.sub(preset, IGNORED, text) for text in (old, new))
    while not matcher.same_text(old, new):
        pattern = _first_pattern(old, new)
        if not pattern or f"re:{pattern}" in entries:
            return ()
        entries.append(f"re:{pattern}")
        old, new = (re.sub(pattern, IGNORED, text) for text in (old, new))
    return tuple(entries) if has_words(old) else ()


def _without_the_clock(old: str, new: str, matcher: Matcher) -> _Pair:
    """Mask the time of the run in both texts, since matching allows for it without an `ignore` entry."""
    before, after = map(MOMENT.split, (old, new))
    for at in range(1, min(len(before), len(after)), 2):
        if before[at] != after[at] and matcher.same_text(before[at], after[at]):
            before[at] = after[at] = IGNORED
    return "".join(before), "".join(after)


def _first_pattern(old: str, new: str) -> str:
    """A pattern for the first token that differs. Empty where that is a word, or no stable word is beside it."""
    for was, now in zip(_TOKEN.finditer(old), _TOKEN.finditer(new), strict=False):
        if was[0] != now[0]:
            token = _pattern_for(was[0], now[0])
            before = _WORD_BEFORE.search(old[max(0, was.start() - 40) : was.start()].rpartition(IGNORED)[2])
            after = _WORD_AFTER.match(old[was.end() :].partition(IGNORED)[0])
            if token and before:
                return f"(?<={_literal(before[0])}){token}"
            return f"{token}(?={_literal(after[0])})" if token and after else ""
    return ""


def _pattern_for(old: str, new: str) -> str:
    """A pattern that fits both tokens, if they are numbers or ids."""
    both = old + new
    if _NUMBER.fullmatch(old) and _NUMBER.fullmatch(new):
        return r"\d+" if both.isdigit() else r"\d[\d.]*(?:e-\d+)?"
    if len(old) != len(new) or not both.isalnum() or both.isalpha():
        return ""
    letters = "[0-9a-fA-F]" if _HEX.fullmatch(old) and _HEX.fullmatch(new) else "[A-Za-z0-9]"
    return f"{letters}{{{len(old)}}}"


def _literal(text: str) -> str:
    """Escape text for a regular expression, with fewer backslashes than `re.escape` writes."""
    return re.sub(r"([\\.^$*+?{}\[\]|()])", r"\\\1", text)


def _reference_to(tool: str, root: Path) -> str:
    """`module:name` for the project's function or tool object of that name. Empty unless there is just one."""
    found = {}
    for variables in IMPORTED.own():
        if tool in variables and project_line(variables["__file__"], 0, root):
            found[id(variables[tool])] = f"{variables['__name__']}:{tool}"
    return found.popitem()[1] if len(found) == 1 else ""


def leaked_case(misses: Sequence[NearMiss], own: Case, openings: Mapping[str, Key]) -> Key | None:
    """Return the case whose message leaked into this one's requests, if any. Another case is preferred to `own`.

    `openings` holds each case by its first message.
    """
    leaked = []
    for miss in misses:
        old, new = map(_said, _prompts(miss))
        leaked += [key for text, key in openings.items() if _mentions(new, text) > _mentions(old, text)]
    return min(leaked, key=lambda key: key == own.key, default=None)


def _said(prompt: Prompt | None) -> list[str]:
    """The texts of a prompt. Tools' results are left out: what a database holds is not the agent's memory."""
    if prompt is None:
        return []
    return [prompt.system, *(as_text(message.content) for message in prompt.messages if message.role != "tool")]


def _mentions(said: Sequence[str], text: str) -> int:
    return said.count(text) if len(text) < _SHORTEST_QUOTATION else sum(message.count(text) for message in said)
