"""The one client through which judges and the simulated user ask a model."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace
from pydantic import BaseModel, ValidationError

from aes.capture.direct import taped
from aes.data.exchange import Kind, Request
from aes.data.text import as_text, clip, fields_of, jsonable, quote
from aes.data.transcript import Usage
from aes.errors import AesError, ProviderError, suggestion
from aes.providers.prices import price
from aes.replay.current import current
from aes.replay.faults import retry_after
from aes.runtime import threads
from aes.settings import ModelForm, Settings, unset_variables

Answer = TypeVar("Answer", bound=BaseModel)
Messages = Sequence[dict[str, str]]
_ATTEMPTS = 3
ANTHROPIC_MAX_TOKENS = 4096
"""For a model that sets none, since that API needs a limit."""
_PATIENCE = 900.0
"""Seconds. Callers keep their own limits, but Anthropic's SDK refuses a large `max_tokens` under its default."""
_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)


class BadReply(AesError):
    """The model never answered in the form that was asked for."""


def resolve(name: str, settings: Settings) -> ModelForm:
    """The model that an alias, or `provider:MODEL`, names."""
    if name in settings.models:
        model = settings.models[name]
        if unset := unset_variables(f"{model.model} {model.base_url}"):
            raise AesError(f'the model "{name}" needs the variable {unset[0]}. Set it.')
        return model
    try:
        return ModelForm(model=name)
    except ValidationError:
        raise AesError(
            f'no model is called "{name}". Add `{name} = "openai:MODEL"` under [models] in aes.toml, '
            f"or name one as openai:MODEL or anthropic:MODEL. {suggestion(name, settings.models)}".strip()
        ) from None


def api_key(model: ModelForm) -> str:
    """Raises `AesError` where it is not set. A server named by `base_url` may need none."""
    variable = model.api_key_env or f"{model.model.partition(':')[0].upper()}_API_KEY"
    key = os.environ.get(variable) or ("none" if model.base_url and not model.api_key_env else "")
    if not key and re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
        raise AesError(f"{model.model} needs a key. Set the variable {variable}.")
    if not key:  # What stands there may be the key itself.
        raise AesError(f"{model.model} needs a key. Give `api_key_env` the bare name of a variable that is set.")
    return key


class Models:
    """Questions go through the current tape as they are put here, not as HTTP. So replay imports no SDK,
    and upgrading one makes no recording stale."""

    def __init__(self, settings: Settings, stand_in: Callable[..., Any] | None = None) -> None:
        self._settings = settings
        self._stand_in = stand_in
        self._clients: dict[ModelForm, Any] = {}

    def check(self, names: Sequence[str]) -> None:
        """Raise `AesError` if one of these models could not be asked, before an agent's calls are paid for."""
        if not self._stand_in:
            for name in names:
                api_key(resolve(name, self._settings))

    async def ask(self, model: str, system: str, messages: Messages, form: type[Answer]) -> Answer:
        """A validated answer. Raises `BadReply`, `ProviderError`, or `Miss` in replay."""
        track = current()
        assert track, "models are asked only on a tape"
        known = self._settings.models.get(model)
        name = "function" if self._stand_in else known.model if known else model
        if ":" not in name or unset_variables(name):  # Replay needs no model to be set up.
            name = track.tape.recorded.pins.get(f"model {model}", name)
        track.tape.set_pin(f"model {model}", name)
        request = Request(Kind.MODEL, url=name, body={"system": system, "messages": list(messages)})
        exchange = await taped(track, request, lambda: self._insist(model, system, messages, form))
        try:
            exchange.cost = exchange.reply.json["usage"].get("cost")
            return form.model_validate(exchange.reply.json["answer"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise AesError("the model's recorded reply is damaged. Record the case with: aes record --all") from None

    def client(self, model: ModelForm) -> Any:
        """The SDK's async client for a model."""
        if model not in self._clients:
            options: dict[str, Any] = {"api_key": api_key(model), "base_url": model.base_url, "timeout": _PATIENCE}
            if model.model.startswith("openai:"):
                from openai import AsyncOpenAI

                self._clients[model] = AsyncOpenAI(**options)
            else:
                from anthropic import AsyncAnthropic

                self._clients[model] = AsyncAnthropic(**options)
        return self._clients[model]

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    async def _insist(self, model: str, system: str, messages: Messages, form: type[BaseModel]) -> Any:
        """Only a reply that is the form and nothing else counts: JSON within prose may be a quotation."""
        spent = []
        for _ in range(_ATTEMPTS):
            text, usage = await self._complete(model, system, messages, form)
            spent.append(usage)
            try:
                answer = form.model_validate_json(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
            except ValidationError as error:
                first = error.errors()[0]
                flaw = ": ".join([*map(str, first["loc"]), first["msg"]])
                continue
            return {"answer": answer.model_dump(mode="json"), "usage": fields_of(Usage.total(spent))}
        raise BadReply(
            f"the model gave no valid answer in {_ATTEMPTS} attempts ({flaw}). If it is cut off, raise the model's "
            f"`max_tokens`. Its last reply: {quote(text, 2000)}"
        )

    async def _complete(self, name: str, system: str, messages: Messages, form: type[BaseModel]) -> tuple[str, Usage]:
        if self._stand_in:
            said = [system, *(message["content"] for message in messages)]
            prompt = "\n\n".join([*said, f"Reply with JSON of this schema: {json.dumps(form.model_json_schema())}"])
            reply = await threads.call(self._stand_in, prompt)
            text = reply.decode(errors="replace") if isinstance(reply, bytes) else as_text(jsonable(reply))
            return text, Usage(calls=1)
        model = resolve(name, self._settings)
        provider, _, model_name = model.model.partition(":")
        client, send = self.client(model), _openai if provider == "openai" else _anthropic
        try:
            text, usage = await send(client, model_name, model.max_tokens, system, messages, form)
        except Exception as error:
            raise _translated(error, model.model) from None
        return text, replace(usage, cost=price(model_name, usage, str(client.base_url)))


def _translated(error: Any, model: str) -> AesError:
    status, message = getattr(error, "status_code", 0), f"{model}: {clip(str(error), 1000).rstrip('.')}."
    if status in (401, 403):
        return ProviderError(f"{message} Check the key.", transient=False)
    if status in (408, 429) or status >= 500:
        return ProviderError(message, retry_after(dict(error.response.headers)))
    if any(kind.__name__ == "APIConnectionError" for kind in type(error).__mro__):
        return ProviderError(f"{message} Check the network and the model's base_url.")
    return AesError(f"{message} Check the model's name and base_url, and that it has structured output.")


async def _openai(
    client: Any, model: str, most: int | None, system: str, messages: Messages, form: type[BaseModel]
) -> tuple[str, Usage]:
    from openai import pydantic_function_tool

    schema = pydantic_function_tool(form)["function"]["parameters"]  # The SDK's public way to a strict schema.
    reply = await client.chat.completions.create(
        model=model,
        messages=[{"role": "system", "content": system}, *messages],
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}},
        **({"max_completion_tokens": most} if most else {}),
    )
    if not getattr(reply, "choices", None):
        sent = reply.to_dict() if isinstance(reply, BaseModel) else reply  # type: ignore[attr-defined]
        raise ValueError(f"the server's reply is no chat completion: {quote(jsonable(sent))}")
    message, used = reply.choices[0].message, reply.usage
    cached = getattr(used and used.prompt_tokens_details, "cached_tokens", 0) or 0
    usage = Usage(used and used.prompt_tokens, used and used.completion_tokens, cached, calls=1)
    return message.content or message.refusal or "", usage


async def _anthropic(
    client: Any, model: str, most: int | None, system: str, messages: Messages, form: type[BaseModel]
) -> tuple[str, Usage]:
    from anthropic import transform_schema

    reply = await client.messages.create(
        model=model,
        max_tokens=most or ANTHROPIC_MAX_TOKENS,
        system=system,
        messages=list(messages),
        output_config={"format": {"type": "json_schema", "schema": transform_schema(form)}},
    )
    text = "".join(block.text for block in reply.content if block.type == "text")
    cached = reply.usage.cache_read_input_tokens or 0
    return text, Usage(reply.usage.input_tokens + cached, reply.usage.output_tokens, cached, calls=1)
