"""Logs of whole conversations, of requests with their responses, and of inputs with their outputs."""

from collections.abc import Sequence
from typing import Any

from aes.commands.importing import messages
from aes.commands.importing.conversation import Answer, Conversation, Question, Step, Unread, split_at_question
from aes.commands.importing.entries import Entry, Findings

NAME = "OpenAI, Anthropic, Bedrock, Gemini and LangChain messages, or input and output pairs (JSON, JSON Lines, CSV)"
NEEDS = "needs `messages` with a user's message and an answer, or `input` and `output`."

_MESSAGES = ("messages", "conversation", "trajectory", "traj", "contents", "input")
_INPUTS = ("input", "prompt", "question", "query", "instruction")
_OUTPUTS = ("output", "response", "answer", "completion")


def recognises(value: Any) -> bool:
    if isinstance(value, dict):
        return not _fields(value).keys().isdisjoint(("request", *_MESSAGES, *_INPUTS))
    return messages.holds_messages(value)


def read(entries: Sequence[Entry], findings: Findings) -> None:
    for entry in entries:
        with findings.reading(entry, NEEDS):
            fields = _fields(entry.value) if isinstance(entry.value, dict) else {"messages": entry.value}
            has_an_id = fields.get("id") not in (None, "")
            conversation = Conversation(str(fields["id"]) if has_an_id else entry.name)
            conversation.add(_steps(fields, findings))
            findings.add(conversation, entry)


def _fields(entry: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in entry.items()}


def _steps(fields: dict[str, Any], findings: Findings) -> list[Step]:
    # Bedrock's invocation logs hold the two bodies a level down.
    request = _within(fields.get("input"), "inputBodyJson") or fields.get("request")
    output = next((fields[key] for key in _OUTPUTS if fields.get(key) is not None), None)
    output = _within(output, "outputBodyJson") or output
    if not isinstance(request, dict):
        request = fields
    written = (messages.parsed(request.get(key)) for key in _MESSAGES)
    history = next((value for value in written if messages.holds_messages(value)), None)
    response = messages.read_response(messages.parsed(output))

    steps: list[Step]
    if history is not None:
        steps = messages.read_prompt(history)
    else:
        inputs = [request[key] for key in (*_INPUTS, "contents") if request.get(key) is not None]
        steps = [Question(inputs[0])]
    if response is not None:
        steps += response
    elif output is None:
        if history is None and findings.needs_answers:
            raise ValueError("half a pair")
    elif not any(isinstance(step, Answer) for step in split_at_question(steps)[1]):
        steps.append(Answer(output))
        if fields.get("tool_calls") in (None, ""):
            steps.append(Unread("the tool calls, which a bare output does not list"))
    elif not isinstance(steps[-1], Answer):  # After the last answer, it repeats that or is the expected one.
        steps += messages.read_reply(output)
    if fields.get("tool_calls"):
        steps += messages.read_message({"tool_calls": fields["tool_calls"]}, "assistant")
    return steps


def _within(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
