"""From the spans of traces to conversations: a trace is a turn, and a session is a conversation."""

import functools
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from msgspec import Struct, field

from aes.commands.importing.conversation import (
    Answer,
    Conversation,
    LeftOut,
    LoggedTurn,
    Result,
    Step,
    Unread,
    questions,
    split_at_question,
)
from aes.commands.importing.entries import Entry, Findings
from aes.commands.importing.messages import parsed
from aes.core.transcript import ToolCall

_BEFORE_A_TOOLS_NAME = re.compile(r"^(execute_tool|running tool:)\s+")


class Work(Enum):
    MODEL = auto()
    TOOL = auto()
    OTHER = auto()
    """The agent's own run, or any step of it."""


class Span(Struct, kw_only=True):
    entry: Entry
    trace: str
    session: str = ""
    id: str
    parent: str = ""
    start: str = ""
    """Sorts in the order of time."""
    work: Work = Work.OTHER
    failed: bool = False
    prompt: list[Step] = field(default_factory=list)
    reply: list[Step] = field(default_factory=list)
    """Empty where it was not logged. For a tool, this holds its call."""


def tool_call(name: str, arguments: Any, result: Any, call_id: Any) -> list[Step]:
    """The `reply` of a tool's span. Arguments or a result that are None were not logged."""
    name = _BEFORE_A_TOOLS_NAME.sub("", name)
    if name.startswith("(merged"):  # Google ADK adds this span to those of calls that ran together.
        return []
    if not name:
        return [Unread("a tool call without a name")]
    return [ToolCall(name, parsed(arguments), result, str(call_id or ""), result is not None)]


def add_traces(spans: Iterable[Span], findings: Findings) -> None:
    traces: dict[str, dict[str, Span]] = {}
    for span in sorted(spans, key=lambda span: span.start):
        traces.setdefault(span.trace, {})[span.id] = span
    sessions: dict[str, list[list[Span]]] = {}
    for trace_id, by_id in traces.items():
        own = list(by_id.values())
        if any(span.work is not Work.OTHER or span.prompt for span in own):
            session = next((span.session for span in own if span.session), trace_id)
            sessions.setdefault(session, []).append(own)
    for name, own_traces in sessions.items():
        conversation = Conversation(name)
        in_order = [_Trace(own) for own in own_traces]
        # What happened before the first question belongs to its turn.
        first = next((trace for trace in in_order if trace.opening), in_order[0])
        for trace in [first, *(trace for trace in in_order if trace is not first)]:
            trace.add_to(conversation)
        if findings.lost_entries and conversation.turns:
            conversation.add([Unread("an entry that was skipped, and may belong to this trace")])
        findings.add(conversation, own_traces[0][0].entry, f"the trace or session {name}")


class _Trace:
    def __init__(self, spans: list[Span]) -> None:
        self._spans = spans
        self._by_id = {span.id: span for span in spans}
        self._model_calls = [span for span in spans if span.work is Work.MODEL]

    def add_to(self, conversation: Conversation) -> None:
        earlier, since = split_at_question(self.opening)
        if conversation.turns and earlier:
            conversation.add_turn(earlier[-1:])
        else:
            conversation.add(step for step in earlier if not isinstance(step, Unread))
            for turn in conversation.turns[:-1] if earlier else ():
                turn.add([Unread("a turn that only a later prompt tells of")])
        conversation.add(step for step in since if isinstance(step, LeftOut))
        if conversation.turns:
            turn = conversation.turns[-1]
            self._add_tool_calls(turn)
            turn.add([*self._answer(), *self._unread()])

    @functools.cached_property
    def _run(self) -> Span | None:
        """The outermost span that tells what the agent was asked."""
        asked = [span for span in self._spans if span.work is Work.OTHER and questions(span.prompt)]
        outside_calls = [span for span in asked if all(above.work is Work.OTHER for above in self._above(span))]
        return min(outside_calls, key=lambda span: len(list(self._above(span))), default=None)

    def _above(self, span: Span) -> Iterator[Span]:
        seen = {span.id}
        while span.parent in self._by_id and span.parent not in seen:
            span = self._by_id[span.parent]
            seen.add(span.id)
            yield span

    @functools.cached_property
    def _inner_calls(self) -> dict[str, list[Span]]:
        """A framework and an SDK may each log the same model call, one span inside the other."""
        inner: dict[str, list[Span]] = {}
        for call in self._model_calls:
            for above in self._above(call):
                if above.work is Work.TOOL:  # A tool's own use of a model is another call.
                    break
                if above.work is Work.MODEL:
                    inner.setdefault(above.id, []).append(call)
        return inner

    @functools.cached_property
    def opening(self) -> list[Step]:
        """The prompt that holds the user's message. A model's also holds the earlier turns, so it is preferred."""
        prompts = [call.prompt for call in self._model_calls if questions(call.prompt)]
        if self._run:
            asked = questions(self._run.prompt)
            same = [prompt for prompt in prompts if questions(prompt)[-1] == asked[-1]]
            has_earlier_turns = same and any(isinstance(step, Answer) for step in split_at_question(same[0])[0])
            prompts.insert(0, same[0] if has_earlier_turns else self._run.prompt)
        in_words = [prompt for prompt in prompts if isinstance(questions(prompt)[-1], str)]
        return next(iter(in_words or prompts), [])

    def _add_tool_calls(self, turn: LoggedTurn) -> None:
        """Those that the models asked for. All else that tells of calls can only confirm them, or add one."""
        for call in self._model_calls:
            turn.overhear(call.reply)
            if call.id not in self._inner_calls:
                turn.add(_calls(call.reply))
        for span in self._spans:
            if span.work is Work.OTHER or span.id in self._inner_calls:
                turn.confirm(_calls(split_at_question(span.reply)[1]))
        for call in self._model_calls:
            turn.confirm(_calls(split_at_question(call.prompt)[1]))
        turn.confirm(call for span in self._spans if span.work is Work.TOOL for call in _calls(span.reply))
        for call in self._model_calls:
            turn.add(step for step in split_at_question(call.prompt)[1] if isinstance(step, Result))

    def _answer(self) -> list[Step]:
        """What the agent's run returned, or else the last thing that a model said outside any tool."""
        own_calls = [call for call in self._model_calls if all(s.work is not Work.TOOL for s in self._above(call))]
        said = [step for call in own_calls for step in call.reply if isinstance(step, Answer) and step.content != ""]
        if own_calls and self._lacks_its_reply(own_calls[-1]):
            said = []  # Earlier words must not stand in for the answer.
        reply = split_at_question(self._run.reply)[1] if self._run else []
        returned = [step for step in reply if isinstance(step, Answer) and step.content != ""]
        is_plain_text = returned and isinstance(returned[-1].content, str) and Unread not in map(type, reply)
        return list(returned[-1:] if is_plain_text or not said else said[-1:])

    def _unread(self) -> Iterator[Step]:
        if not self._model_calls:
            yield Unread("the model calls, which the trace does not hold")
        # One parent may be absent, as the caller's span is when another service holds it.
        tops = {span.parent for span in self._spans if span.parent not in self._by_id or not span.parent}
        if len(tops) > 1:
            yield Unread("spans that others name as their parent")
        for span in self._spans:
            if span.work is Work.TOOL:
                yield from (step for step in span.reply if isinstance(step, Unread))
        first_lengths: dict[str, int] = {}
        for call in self._model_calls:
            yield from (step for step in call.reply if isinstance(step, Unread))
            if self._lacks_its_reply(call):
                yield Unread("a model's answer, whose content the trace does not hold")
            if asked := questions(call.prompt):
                # Agents that call tools in the model's text bring the results back as the user's messages.
                first_length = first_lengths.setdefault(str(asked[0]), len(asked))
                if len(asked) > first_length:
                    yield Unread("what the agent did between two messages that it wrote in the user's role")

    def _lacks_its_reply(self, call: Span) -> bool:
        return not call.reply and not call.failed and not self._is_logged_twice(call)

    def _is_logged_twice(self, call: Span) -> bool:
        if call.id in self._inner_calls:
            return True
        wrappers = [span for span in self._above(call) if self._inner_calls.get(span.id) == [call]]
        return any(wrapper.reply for wrapper in wrappers)


def _calls(steps: Iterable[Step]) -> list[ToolCall]:
    return [step for step in steps if isinstance(step, ToolCall)]
