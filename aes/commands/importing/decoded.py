"""What the providers' decoders read, as steps."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from aes import providers
from aes.commands.importing.conversation import Answer, Question, Result, Step, Unread
from aes.core.exchange import Request
from aes.core.transcript import Message, ToolCall
from aes.providers.api import UNREADABLE

_OWNERS = {
    "tool_use": ("anthropic-messages", "assistant", "content"),
    "server_tool_use": ("anthropic-messages", "assistant", "content"),
    "mcp_tool_use": ("anthropic-messages", "assistant", "content"),
    "tool_result": ("anthropic-messages", "user", "content"),
    "toolUse": ("bedrock-converse", "assistant", "content"),
    "toolResult": ("bedrock-converse", "user", "content"),
    "functionCall": ("gemini", "model", "parts"),
    "functionResponse": ("gemini", "user", "parts"),
    "function": ("openai-chat", "assistant", "tool_calls"),
    "custom": ("openai-chat", "assistant", "tool_calls"),
}
"""For each kind of part that is a provider's own: its API, and the role and the key of a message that holds one."""


def is_responses_item(kind: str) -> bool:
    return kind.endswith(("_call", "_call_output"))


def is_providers(kind: str) -> bool:
    return kind in _OWNERS or is_responses_item(kind)


def tool_steps(part: dict[str, Any], kind: str) -> list[Step]:
    """A tool call or a result in a provider's own shape."""
    api = "openai-responses"
    message = part
    if kind in _OWNERS:
        api, role, key = _OWNERS[kind]
        message = {"role": role, key: [part]}
    try:
        steps = _steps(providers.DECODERS[api].read_messages([message]))
    except UNREADABLE:
        steps = []
    found = [step for step in steps if isinstance(step, Result) or (isinstance(step, ToolCall) and step.name)]
    return [*found] or [Unread(f'a part of the kind "{kind}"')]


def prompt_steps(request: Request) -> list[Step]:
    """Empty where no decoder reads the request."""
    prompt = providers.read_prompt(request)
    return _steps(prompt.messages if prompt else ())


def _steps(messages: Iterable[Message]) -> list[Step]:
    steps: list[Step] = []
    for message in messages:
        if message.role == "tool":
            steps.append(Result(message.content, str(message.call_id), message.tool))
        elif message.role == "user":
            steps.append(Question(message.content))
        else:
            steps.append(Answer(message.content))
            steps += [replace(call, name=str(call.name), id=str(call.id)) for call in message.tool_calls]
    return steps
