"""Reading conversations from other systems' logs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from aes.errors import InvalidInput, Problem
from aes.providers.prompt import arguments_of, text_of
from aes.runtime.files import read_text, shown

_MESSAGES = ("messages", "conversation", "trajectory", "traj")
_INPUTS = ("input", "prompt", "question", "query", "instruction")
_OUTPUTS = ("output", "response", "answer", "completion")


class LoggedTurn(Struct):
    message: Any
    output: Any = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class Logged(Struct, frozen=True):
    id: str
    turns: list[LoggedTurn]


def read_log(path: Path) -> list[Logged]:
    """Raises `InvalidInput`, naming every entry that is no conversation."""
    entries, found, problems = list(_entries(path)), [], []
    for number, (line, entry) in enumerate(entries, 1):
        try:
            named = {str(key).strip().lower(): v for key, v in entry.items()} if isinstance(entry, dict) else {}
            own = named.get("id") not in (None, "")
            name = str(named["id"]) if own else path.stem if len(entries) == 1 else f"{path.stem}-{number}"
            found.append(Logged(name, _turns(named or {"messages": entry})))
        except (AttributeError, LookupError, TypeError, ValueError):
            message = f"entry {number} needs `messages` with a user's message and an answer, or `input` and `output`."
            problems.append(Problem(message, shown(path), line))
    if problems or not found:
        raise InvalidInput(problems[:20] or [Problem("the file holds no conversation.", shown(path))])
    return found


def _entries(path: Path) -> Iterator[tuple[int | None, Any]]:
    if path.suffix.lower() in (".csv", ".tsv"):
        from aes.suite.rows import read_rows

        yield from ((None, row) for row in read_rows(path))
        return
    text, position, line, decoder = read_text(path), 0, 1, json.JSONDecoder()
    # One loop reads JSON and JSON Lines: both are values with white space between them.
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            message = f"not valid JSON or JSON Lines: {getattr(error, 'msg', 'nested too deeply')}."
            raise InvalidInput([Problem(message, shown(path), getattr(error, "lineno", line))]) from None
        several = isinstance(value, list) and not any(isinstance(item, dict) and "role" in item for item in value)
        yield from ((None, item) for item in value) if several else [(line, value)]
        line += text.count("\n", start, position)


def _turns(entry: dict[str, Any]) -> list[LoggedTurn]:
    request = entry["request"] if isinstance(entry.get("request"), dict) else entry
    messages = next((request[key] for key in _MESSAGES if isinstance(request.get(key), list)), None)
    if messages is None:
        message, output = (entry[min(keys, key=lambda key: entry.get(key) is None)] for keys in (_INPUTS, _OUTPUTS))
        return [LoggedTurn(message, output)]
    if isinstance(reply := entry.get("response"), dict):
        messages = [*messages, reply["choices"][0]["message"] if "choices" in reply else reply]
    turns: list[LoggedTurn] = []
    for message in messages:
        _add(turns, message)
    # A log may end with a message that nobody answered, such as the user's goodbye.
    answered = [turn for turn in turns if turn.output is not None]
    if not answered:
        raise ValueError("no answer")
    return answered


def _add(turns: list[LoggedTurn], message: dict[str, Any]) -> None:
    role, content = message["role"].lower(), message.get("content")
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    results = [(b.get("tool_use_id"), b.get("content")) for b in blocks if b.get("type") == "tool_result"]
    results += [(message.get("tool_call_id"), content)] * (role in ("tool", "function"))
    for call_id, result in results if turns else ():
        waiting = (call for call in turns[-1].tool_calls if "result" not in call and call["id"] == call_id)
        next(waiting, {})["result"] = text_of(result) if isinstance(result, list) else result
    text = text_of(content) if not results else ""
    if role in ("user", "human") and not results:
        if turns and turns[-1].output is None:
            turns[-1].message += f"\n\n{text}"
        else:
            turns.append(LoggedTurn(text))
    elif role in ("assistant", "ai", "model") and turns:
        turn = turns[-1]
        # All that it said in the turn, so that a check also sees the words before a tool call.
        turn.output = "\n\n".join(filter(None, [turn.output, text]))
        calls = [
            (c.get("id"), c["function"]["name"], c["function"].get("arguments"))
            for c in message.get("tool_calls") or ()
        ]
        calls += [(b.get("id"), b["name"], b.get("input")) for b in blocks if b.get("type") == "tool_use"]
        turn.tool_calls += [{"id": i, "name": name, "arguments": arguments_of(raw)} for i, name, raw in calls]
