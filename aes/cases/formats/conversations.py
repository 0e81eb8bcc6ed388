"""Lists of scripted conversations. One passes when the judge says yes to each expected behaviour."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from aes.cases.draft import Draft, Origin, Reading, entries_of, line_of
from aes.core.fields import Form, Json, Location, Many, Message, Text, Word, typed


class _Message(Form):
    role: Literal["user", "assistant"] = "user"
    content: Message


class _Script(Form):
    """Such lists carry notes of all sorts, which are kept as metadata."""

    model_config = ConfigDict(extra="allow")

    id: Word
    description: Text = ""
    category: Text | None = None
    priority: Word | None = None
    tags: Many[Word] = Field(default_factory=list)
    conversation: list[_Message] = Field(min_length=1)
    ground_truth: Json = None
    expected_behavior: Many[Word] = Field(min_length=1)


def read(entries: list[Any], origin: Origin, reading: Reading) -> Iterator[Draft]:
    for entry, at in entries_of(entries, origin):
        if not (script := reading.check(_Script, entry, at)):
            continue
        for index, message in enumerate(script.conversation):
            if message.role != "user":
                text = "the agent writes its own turns, so a scripted one would not be sent. Remove it."
                reading.report(at.at("conversation", index), text)
        for key in {"expect", "policies"}.intersection(entry):
            reading.report(at.at(key), f'"{key}" would never be checked here. Write the case with `turns` instead.')
        questions = [f"Does the agent meet this expectation in the conversation: {b}" for b in script.expected_behavior]
        written = {
            "id": script.id,
            "description": script.description,
            "category": script.category,
            "tags": [*script.tags, *filter(None, [script.priority])],
            "turns": [{"user": message.content} for message in script.conversation],
            "context": script.ground_truth,
            "metadata": typed(script.model_extra),
            "expect": {"questions": questions, "show": [] if script.ground_truth is None else ["context"]},
        }
        origins: dict[Location, Origin] = {("turns",): at.at("conversation"), ("expect",): at.at("expected_behavior")}
        yield Draft(written, at, line_of(entry), origins)
