"""Google ADK's eval sets, and the lists of queries that came before them."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.alias_generators import to_snake

from aes.commands.importing import messages
from aes.commands.importing.conversation import Answer, Conversation, LeftOut, Question, Step, Unread
from aes.commands.importing.entries import Entry, Findings

NAME = "Google ADK eval sets (JSON)"

_UNLISTED = Unread("the tool calls, which the eval case does not list")


def recognises(value: Any) -> bool:
    if isinstance(value, dict):
        return "eval_cases" in _fields(value) or _is_queries(value.get("data"))
    return _is_queries(value)


def read(entries: Sequence[Entry], findings: Findings) -> None:
    for entry in entries:
        with findings.reading(entry, "needs a list of `eval_cases`."):
            for number, case in enumerate(_cases(entry), 1):
                subject = f"eval case {number}"
                with findings.reading(case, "needs a `conversation`, with `user_content` in each turn.", subject):
                    findings.add(_conversation(case), case, subject)


def _fields(written: dict[str, Any]) -> dict[str, Any]:
    """ADK reads a field's name in either spelling."""
    return {to_snake(str(key)): value for key, value in written.items()}


def _is_queries(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(turn, dict) and "expected_tool_use" in turn for turn in value)


def _cases(entry: Entry) -> list[Entry]:
    is_a_set = isinstance(entry.value, dict) and "eval_cases" in _fields(entry.value)
    return entry.items("eval_cases", "evalCases") if is_a_set else [entry]


def _conversation(entry: Entry) -> Conversation:
    case: dict[str, Any] = {"data": entry.value} if isinstance(entry.value, list) else _fields(entry.value)
    conversation = Conversation(str(case.get("eval_id") or case.get("name") or entry.name))
    if "data" in case:
        turns = [list(_query(turn)) for turn in case["data"]]
    else:
        turns = [list(_invocation(_fields(turn))) for turn in case["conversation"]]
    for steps in turns:
        conversation.add_turn(steps)
    if (case.get("session_input") or {}).get("state") or case.get("initial_session") or case.get("initial_state"):
        conversation.add([LeftOut("a session's first state")])
    return conversation


def _invocation(turn: dict[str, Any]) -> Iterator[Step]:
    yield from messages.read_message(turn["user_content"] | {"role": "user"}, "user")
    between = _fields(turn.get("intermediate_data") or {})
    parts = [{"function_call": call} for call in between.get("tool_uses") or ()]
    parts += [{"function_response": result} for result in between.get("tool_responses") or ()]
    parts += [part for _, said in between.get("intermediate_responses") or () for part in said]
    for event in between.get("invocation_events") or ():
        parts += (event.get("content") or {}).get("parts") or ()
    steps = messages.read_message({"parts": parts}, "assistant")
    yield from (step for step in steps if not isinstance(step, Answer))
    if turn.get("final_response"):
        yield from messages.read_message(turn["final_response"] | {"role": "model"}, "assistant")
    if turn.get("intermediate_data") is None:
        yield _UNLISTED


def _query(turn: dict[str, Any]) -> Iterator[Step]:
    yield Question(turn["query"])
    if turn.get("expected_tool_use") is None:
        yield _UNLISTED
    elif turn["expected_tool_use"]:
        calls = [{"name": call["tool_name"], "args": call.get("tool_input")} for call in turn["expected_tool_use"]]
        yield from messages.read_message({"tool_calls": calls}, "assistant")
    if turn.get("reference") is not None:
        yield Answer(turn["reference"])
