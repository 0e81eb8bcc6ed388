"""A logged conversation, in terms that belong to no source."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aes.core.text import as_text
from aes.core.transcript import ToolCall


class Question(Struct, frozen=True):
    """The user's message: text, or any JSON."""

    content: Any


class Answer(Struct, frozen=True):
    content: Any


class Result(Struct, frozen=True):
    """What a tool returned. Logs tie it to its call by id, by name or only by order."""

    content: Any
    call_id: str = ""
    tool: str = ""


class Unread(Struct, frozen=True):
    """Something that aes could not read, and that may be or hide a tool call."""

    what: str


class LeftOut(Struct, frozen=True):
    """Something that a case cannot hold and that calls no tool, such as an image."""

    what: str


Step = Question | Answer | ToolCall | Result | Unread | LeftOut


class LoggedTurn:
    def __init__(self, message: Any) -> None:
        self.message = message
        self.output: Any = None
        self.tool_calls: list[ToolCall] = []
        self.unread: list[str] = []
        self.texts: list[str] = []
        """Each thing that a model said, which may call a tool in words."""

    @property
    def is_answered(self) -> bool:
        return self.output is not None or bool(self.tool_calls or self.unread)

    def add(self, steps: Iterable[Step]) -> None:
        """Add what the agent did. The answer is all that it said, so a check also sees the words before a call."""
        results = []
        for step in steps:
            if isinstance(step, Answer):
                self.output = _joined(self.output, step.content)
                self.overhear([step])
            elif isinstance(step, ToolCall):
                self.tool_calls.append(step)
            elif isinstance(step, Result):
                results.append(step)
            elif isinstance(step, Unread) and step.what not in self.unread:
                self.unread.append(step.what)
        self._attach(results)

    def overhear(self, steps: Iterable[Step]) -> None:
        """Note what a model said, without making it part of the answer."""
        self.texts += [as_text(step.content) for step in steps if isinstance(step, Answer) and step.content]

    def confirm(self, calls: Iterable[ToolCall]) -> None:
        """Take another witness's list of the calls, such as the tools' own spans. A call that is new is added."""
        unmatched = list(range(len(self.tool_calls)))
        for call in calls:
            index = self._find(call, unmatched)
            if index is None:
                self.add([call])
                if call.arguments is None:
                    self.add([Unread(f"the arguments of a call of {call.name}")])
                continue
            if index in unmatched:
                unmatched.remove(index)
            if call.answered:
                self._set_result(index, call.result)

    def _find(self, call: ToolCall, unmatched: list[int]) -> int | None:
        known = self.tool_calls
        namesakes = [index for index in unmatched if known[index].name == call.name]
        same_id = [
            index for index, other in enumerate(known) if call.id and (other.id, other.name) == (call.id, call.name)
        ]
        same_arguments = [index for index in namesakes if known[index].arguments == call.arguments]
        could_be = [index for index in namesakes if not (call.id and known[index].id)]
        by_id = [index for index in same_id if index in namesakes] or same_id
        return next(iter(by_id or same_arguments or could_be), None)

    def _attach(self, results: list[Result]) -> None:
        """The nth result for an id or a name belongs to the nth such call, so a prompt may repeat earlier ones."""
        places: dict[tuple[str, str], list[int]] = {}
        for index, call in enumerate(self.tool_calls if results else ()):
            for key in (("id", call.id), ("name", call.name), ("any", "")):
                places.setdefault(key, []).append(index)
        seen = Counter[tuple[str, str]]()
        for result in results:
            every_call_has_an_id = ("id", "") not in places
            if result.call_id and (every_call_has_an_id or ("id", result.call_id) in places):
                key = ("id", result.call_id)
            else:
                key = ("name", result.tool) if result.tool else ("any", "")
            calls = places.get(key, [])
            if seen[key] < len(calls):
                self._set_result(calls[seen[key]], result.content)
            else:
                self.add([Unread("the call that a tool's result answers")])
            seen[key] += 1

    def _set_result(self, index: int, content: Any) -> None:
        if not self.tool_calls[index].answered:
            self.tool_calls[index] = replace(self.tool_calls[index], result=content, answered=True)

    def extend_message(self, content: Any) -> None:
        self.message = _joined(self.message, content)


class Conversation:
    def __init__(self, name: str) -> None:
        self.name = name
        self.turns: list[LoggedTurn] = []
        self.left_out: list[str] = []

    def add(self, steps: Iterable[Step]) -> None:
        """Add messages in their order. Before the first question, a greeting is dropped, but not a tool call."""
        waiting: list[Step] = []
        for step in steps:
            if isinstance(step, LeftOut):
                self.left_out.append(step.what)
            elif isinstance(step, Question):
                if self.turns:
                    self.turns[-1].add(waiting)
                    waiting = []
                self._ask(step.content)
            elif self.turns or not isinstance(step, Answer):
                waiting.append(step)
        if self.turns:
            self.turns[-1].add(waiting)

    def add_turn(self, steps: list[Step]) -> None:
        """Add steps that are known to start a turn with their question, even if the last one was not answered."""
        question, *rest = steps
        if not isinstance(question, Question):
            raise TypeError("a turn starts with a question")
        self.turns.append(LoggedTurn(question.content))
        self.add(rest)

    def _ask(self, content: Any) -> None:
        if self.turns and not self.turns[-1].is_answered:
            self.turns[-1].extend_message(content)
        else:
            self.turns.append(LoggedTurn(content))

    def drop_unanswered(self) -> None:
        """A log may end with a message that nobody answered, such as the user's goodbye."""
        while self.turns and not self.turns[-1].is_answered:
            self.turns.pop()

    def values(self) -> list[Any]:
        """All the logged data that it holds."""
        calls = [call for turn in self.turns for call in turn.tool_calls]
        said = [value for turn in self.turns for value in (turn.message, turn.output)]
        return said + [value for call in calls for value in (call.arguments, call.result)]


def _joined(first: Any, second: Any) -> Any:
    if first in (None, ""):
        return second
    return first if second == "" else f"{as_text(first)}\n\n{as_text(second)}"


def questions(steps: Iterable[Step]) -> list[Any]:
    return [step.content for step in steps if isinstance(step, Question)]


def split_at_question(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """A prompt up to and with the user's last message, and what has happened since."""
    end = max((index + 1 for index, step in enumerate(steps) if isinstance(step, Question)), default=0)
    return steps[:end], steps[end:]
