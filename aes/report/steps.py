"""A turn as the steps that a reader follows."""

from collections.abc import Iterator

from aes.data.text import as_text
from aes.data.transcript import Turn


def steps(turn: Turn) -> Iterator[tuple[str, str]]:
    """Each step's kind, in one word, and its text."""
    yield "user", as_text(turn.input)
    for thought in dict.fromkeys([*turn.reasoning, *(answer.reasoning for answer in turn.model_calls)]):
        if thought:
            yield "reasoning", thought
    for call in turn.tool_calls:
        yield "tool", f"{call.name}({'' if call.arguments in (None, {}) else as_text(call.arguments)})"
        if call.answered or call.result is not None:
            yield "result", as_text(call.result)
    for answer in turn.model_calls:
        yield from ((kind, text) for kind, text in (("refusal", answer.refusal), ("provider", answer.error)) if text)
    # Code after the model may have changed what it said, and that is often the very fault.
    said = turn.model_calls[-1].text.strip() if turn.model_calls else ""
    if said and isinstance(turn.output, str) and said != turn.output.strip():
        yield "model", said
    yield "agent", turn.text
    if turn.state is not None:
        yield "state", as_text(turn.state)
