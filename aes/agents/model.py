"""An agent that is only a model, a system prompt and tools."""

import inspect
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from aes import llm
from aes.agents.base import History, Open, Respond, TrialContext
from aes.agents.file import AgentForm, Connection
from aes.core import threads
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.fields import Data, Text, Word, Words
from aes.core.files import read_text
from aes.core.imports import load_object, signature
from aes.core.text import JsonObject, as_text, clip, count, jsonable
from aes.core.transcript import Response, ToolCall
from aes.providers.api import arguments_of
from aes.settings import ModelForm, Settings, unset_variables

_NOWHERE = "http://replay.invalid/v1"
_TOOLS_NEED_NO_REASONING = re.compile(r"(?is)(?=.*\btools?\b).*reasoning")
_TURN_REASONING_OFF = "Put `options: {reasoning_effort: none}` in the agent's file."
_REASONING_FIELDS = ("reasoning_content", "reasoning_details")
"""A server that gives one of these with an answer wants it back."""
_SENT_BACK = "reasoning sent back"
_PROMPT_FILE = re.compile(r"(\S+|[^\s/]*/.*)\.(md|txt|prompt)", re.IGNORECASE)


class ModelConnection(Connection):
    """A prompt, a model and Python tools, in a tool loop on the OpenAI or Anthropic SDK.

        model: small                  # an alias, openai:MODEL or anthropic:MODEL
        system: prompts/support.md    # a file, or the prompt itself
        tools: ["shop:lookup"]        # described by their signatures and docstrings
        options: {temperature: 0}     # further fields of each request

    Past `max_steps` model calls in one turn, the trial is an error. The model is told of wrong arguments, and may
    try again. An exception inside a tool is the agent's error.

    Some OpenAI reasoning models take tools only with their reasoning off. aes then asks again with
    `reasoning_effort: none`, and warns, unless `options` sets an effort.
    """

    model: Word
    system: Text = ""
    """The system prompt, or the path of a file that holds it."""
    tools: Words
    max_steps: Annotated[int, Field(ge=1, le=1000)] = 10
    """The most model calls in one turn."""
    options: Data
    """Further fields of each request, such as `temperature`."""

    def opener(self, form: AgentForm, settings: Settings) -> Open:
        is_file = _PROMPT_FILE.fullmatch(self.system) or os.path.isfile(settings.root / self.system)
        system = read_text(settings.root / self.system).strip() if is_file else self.system
        offered = (_Tool(reference, settings) for reference in self.tools)
        tools = {tool.name: tool for tool in offered}
        if len(tools) < len(self.tools):
            raise AesError("two tools have one name. Rename one.")
        return partial(self._open, system, tools)

    @asynccontextmanager
    async def _open(self, system: str, tools: dict[str, "_Tool"], trial: TrialContext) -> AsyncIterator[Respond]:
        model = self._resolve(trial)
        trial.tape.record_choice("agent model", model.model)
        chat_class = _OpenAIChat if model.model.startswith("openai:") else _AnthropicChat
        chat = chat_class(trial, model, self.options, system, tools.values())

        async def run(call: ToolCall) -> str:
            if call.name not in tools:
                return f'Error: there is no tool "{call.name}".'
            return as_text(jsonable(await tools[call.name].call(call.arguments)))

        async def answer(message: Any, history: History) -> Response:
            chat.messages.append({"role": "user", "content": trial.as_text(message)})
            for _ in range(self.max_steps):
                try:
                    text, calls = await chat.step()
                except Exception as error:
                    if not hasattr(error, "request"):
                        raise
                    raise AesError(f"{model.model}: {clip(str(error), 500)}") from None
                if not calls:
                    return Response(text)
                chat.add_results([(call.id, await run(call)) for call in calls])
            steps = count(self.max_steps, "step")
            raise AesError(f"the model was still calling tools after {steps}. Raise `max_steps` if that is right.")

        yield answer

    def _resolve(self, trial: TrialContext) -> ModelForm:
        """Return the model. Replay needs no key, and takes from the recording what an unset variable would say."""
        recorded = trial.tape.recorded.recorded_choices.get("agent model")
        if not (recorded and trial.tape.replays(Channel.AGENT)):
            return llm.resolve(self.model, trial.settings)
        known = trial.settings.models.get(self.model)
        written = known.model if known else self.model
        model = recorded if unset_variables(written) else llm.resolve(written, trial.settings).model
        return ModelForm(model=model, base_url=_NOWHERE, max_tokens=known.max_tokens if known else None)


class _Tool:
    """A Python function that is offered to the model, with a schema made from its signature."""

    def __init__(self, reference: str, settings: Settings) -> None:
        self._function: Callable[..., Any] = load_object(reference, settings.root)
        self.name = re.split(r"[:.]", reference)[-1]
        self.description = inspect.getdoc(self._function) or ""
        try:
            fields: JsonObject = {}
            for name, each in signature(self._function).parameters.items():
                if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                    annotation = _annotation(each, self._function)
                    # An alias, since pydantic keeps names such as `schema` and `copy` for itself.
                    fields[f"arg_{name}"] = (
                        annotation,
                        Field(... if each.default is each.empty else each.default, alias=name),
                    )
            self._form = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.schema = self._form.model_json_schema()
        except (PydanticUserError, TypeError, ValueError) as error:
            cause = str(error).partition(". ")[0]
            raise AesError(f"{reference} cannot be a tool: {cause}. Name a function of JSON types.") from None

    async def call(self, arguments: Any) -> Any:
        """Return the tool's result, or tell the model that the arguments are wrong. The tool's exceptions pass."""
        try:
            read = self._form.model_validate(arguments)
        except ValidationError as error:
            # The model reads this, so rewording it would make recordings stale.
            names = dict.fromkeys(str(item["loc"][0]) if item["loc"] else "all" for item in error.errors())
            return f"Error: these arguments do not fit the tool's schema: {', '.join(names)}."
        given = {name.removeprefix("arg_"): value for name, value in read if name in read.model_fields_set}
        return await threads.call(self._function, **given)


def _annotation(parameter: inspect.Parameter, function: Any) -> Any:
    """Return a parameter's type. One that is imported only for type checkers may be anything."""
    holder = SimpleNamespace(
        __annotations__={"it": Any if parameter.annotation is parameter.empty else parameter.annotation}
    )
    try:
        return get_type_hints(holder, vars(inspect.getmodule(inspect.unwrap(function))), include_extras=True)["it"]
    except NameError:
        return Any


class _OpenAIChat:
    def __init__(
        self, trial: TrialContext, model: ModelForm, options: JsonObject, system: str, tools: Iterable[_Tool]
    ) -> None:
        self._tape = trial.tape
        self._model = model.model.partition(":")[2]
        self._fields = ({"max_completion_tokens": model.max_tokens} if model.max_tokens else {}) | options
        self._is_reasoning_off = False
        self.messages: History = [{"role": "system", "content": system}] if system else []
        functions = [{"name": t.name, "description": t.description, "parameters": t.schema} for t in tools]
        offered = {"tools": [{"type": "function", "function": each} for each in functions]} if functions else {}
        create = trial.models.client(model).chat.completions.create
        self._create = partial(
            llm.create_chat, create, self._fields, model=self._model, messages=self.messages, **offered
        )

    async def step(self) -> tuple[str, list[ToolCall]]:
        """Call the model once, and return its text and the tools that it asks for."""
        try:
            reply = await self._create()
        except Exception as error:
            refuses_tools = getattr(error, "status_code", 0) == 400 and _TOOLS_NEED_NO_REASONING.search(str(error))
            if not refuses_tools or self._is_reasoning_off:
                raise
            cause = f"{self._model} takes tools only with its reasoning off"
            if "reasoning_effort" in self._fields:
                raise AesError(f"{cause}. {_TURN_REASONING_OFF}") from None
            self._is_reasoning_off = True
            self._fields["reasoning_effort"] = "none"
            self._tape.warn(f"{cause}, so aes turned it off. {_TURN_REASONING_OFF}")
            reply = await self._create()
        said = reply.choices[0].message
        text = said.content or getattr(said, "refusal", None) or ""
        calls = said.tool_calls or []
        asked = {"tool_calls": [call.to_dict() for call in calls]} if calls else {}
        self.messages.append({"role": "assistant", "content": text, **asked, **self._reasoning_of(said)})
        return text, [ToolCall(c.function.name, arguments_of(c.function.arguments or "{}"), id=c.id) for c in calls]

    def _reasoning_of(self, said: Any) -> JsonObject:
        """Return the reasoning to send back. A take from a release that sent none is replayed without it."""
        found = {name: value for name in _REASONING_FIELDS if (value := getattr(said, name, None)) is not None}
        is_sent = found and self._tape.choice(_SENT_BACK, "" if self._tape.replays(Channel.AGENT) else "yes")
        return found if is_sent else {}

    def add_results(self, results: list[tuple[str, str]]) -> None:
        self.messages += [{"role": "tool", "tool_call_id": call, "content": result} for call, result in results]


class _AnthropicChat:
    def __init__(
        self, trial: TrialContext, model: ModelForm, options: JsonObject, system: str, tools: Iterable[_Tool]
    ) -> None:
        self.messages: History = []
        offered = [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in tools]
        self._create = partial(
            trial.models.client(model).messages.create,
            model=model.model.partition(":")[2],
            messages=self.messages,
            max_tokens=model.max_tokens or llm.ANTHROPIC_MAX_TOKENS,
            extra_body=options,
            **({"system": system} if system else {}),
            **({"tools": offered} if offered else {}),
        )

    async def step(self) -> tuple[str, list[ToolCall]]:
        reply = await self._create()
        if reply.content:  # The API refuses an empty message.
            self.messages.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, [ToolCall(b.name, b.input, id=b.id) for b in reply.content if b.type == "tool_use"]

    def add_results(self, results: list[tuple[str, str]]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": result} for call, result in results]
        self.messages.append({"role": "user", "content": blocks})
