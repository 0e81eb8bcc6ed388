"""The one client through which judges and the simulated user ask a model."""

import contextlib
import importlib
import json
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from enum import IntEnum, auto
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from pydantic import BaseModel, ValidationError

from aes.capture.current import current
from aes.capture.direct import taped
from aes.capture.soundness import retry_after
from aes.core import threads
from aes.core.errors import AesError, ProviderError, suggestion
from aes.core.exchange import Exchange, Kind, Request
from aes.core.text import THOUGHT_TAGS, JsonObject, as_text, clip, fields_of, jsonable, quote, unique_keys
from aes.core.transcript import Usage
from aes.providers.api import as_object, json_reply
from aes.providers.calls import NOTHING_WRITTEN, cost_of, read_call
from aes.settings import ModelForm, Settings, unset_variables

Answer = TypeVar("Answer", bound=BaseModel)
Messages = Sequence[JsonObject]
"""As chat completions take them: `content` is text, or a list of `text` and `image_url` parts."""
ANTHROPIC_MAX_TOKENS = 4096
"""For a model that sets none, since that API needs a limit."""
_ATTEMPTS = 3
_LIMIT = "max_completion_tokens"
_SDK_TIMEOUT = 900.0
"""Seconds. Callers keep their own limits, but Anthropic's SDK refuses a large `max_tokens` under its default."""
_NO_KEY = "none"
"""As `api_key_env`, and as the key that is then sent: the SDKs refuse to start without one."""
_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)
_START_OF_THOUGHT = re.compile(rf"(?i)\s*<({THOUGHT_TAGS})>")
_END_OF_UNOPENED_THOUGHT = re.compile(rf"(?m)^</(?:{THOUGHT_TAGS})>")
"""Some chat templates put the opening tag in the prompt."""
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)


class _JsonMode(IntEnum):
    """The ways to ask a server for JSON, from the strictest down."""

    SCHEMA = auto()
    ANY_OBJECT = auto()
    PROMPT_ONLY = auto()


class _Prompt(Struct, frozen=True):
    system: str
    messages: Messages
    form: type[BaseModel]

    def schema_in_words(self) -> str:
        return f"Reply with JSON of this schema: {json.dumps(self.form.model_json_schema())}"

    def system_for(self, mode: _JsonMode) -> str:
        return self.system if mode is _JsonMode.SCHEMA else f"{self.system}\n\n{self.schema_in_words()}"


def resolve(name: str, settings: Settings) -> ModelForm:
    """The model that an alias, or `provider:MODEL`, names. Raises `AesError` where there is none."""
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
    """Return a model's key, or raise `AesError` where it is not set."""
    variable = _key_variable(model)
    if variable.lower() == _NO_KEY:
        return _NO_KEY
    if key := os.environ.get(variable):
        return key
    if re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
        raise AesError(f"{model.model} needs a key. Set the variable {variable}.")
    # What stands there may be the key itself.
    raise AesError(f"{model.model} needs a key. Give `api_key_env` the bare name of a variable that is set.")


def client_variables(model: ModelForm) -> list[str]:
    """The variables that decide where a model's calls go, and with which key."""
    address = [] if model.base_url else [f"{model.provider.upper()}_BASE_URL"]
    return [*address, _key_variable(model)]


def _key_variable(model: ModelForm) -> str:
    """The provider's usual key is for the provider alone, so a model with its own address gets it only by name."""
    return model.api_key_env or (_NO_KEY if model.base_url else f"{model.provider.upper()}_API_KEY")


class Models:
    """The models of one session. `stand_in` is a user's function that answers in place of them all.

    Questions go through the current tape as they are put here, not as HTTP. So replay imports no SDK, and
    upgrading one makes no recording stale.
    """

    def __init__(self, settings: Settings, stand_in: Callable[..., Any] | None = None) -> None:
        self._settings = settings
        self._stand_in = stand_in
        self._clients: dict[ModelForm, Any] = {}
        self._json_modes: dict[ModelForm, _JsonMode] = {}
        """The way that each model's server has accepted."""

    def check(self, names: Sequence[str]) -> None:
        """Raise `AesError` if one of these models could not be asked, before an agent's calls are paid for."""
        for name in () if self._stand_in else names:
            api_key(resolve(name, self._settings))

    async def ask(self, model: str, system: str, messages: Messages, form: type[Answer]) -> Answer:
        """Ask a model for an answer in this form. Raises `AesError`, `ProviderError`, or `Miss` in replay."""
        context = current()
        assert context, "models are asked only on a tape"
        tape = context.tape
        aliased = self._settings.models.get(model)
        name = aliased.model if aliased else model
        if self._stand_in:
            name = "function"
        if ":" not in name or unset_variables(name):  # Replay needs no model to be set up.
            name = tape.recorded.recorded_choices.get(f"model {model}", name)
        tape.record_choice(f"model {model}", name)

        request = Request(Kind.MODEL, url=name, body={"system": system, "messages": list(messages)})
        exchange = await taped(context, request, lambda: self._ask_until_valid(model, _Prompt(system, messages, form)))
        try:
            exchange.cost = exchange.reply.json["usage"].get("cost")
            return form.model_validate(exchange.reply.json["answer"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise AesError("the model's recorded reply is damaged. Record the case with: aes record --all") from None

    def client(self, model: ModelForm) -> Any:
        """Return the SDK's async client for a model. Its SDK is imported here, and nowhere sooner."""
        if model not in self._clients:
            self._clients[model] = _new_client(model)
        return self._clients[model]

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    async def _ask_until_valid(self, model: str, prompt: _Prompt) -> Any:
        """Ask again until a reply is the form and nothing else: JSON within prose may be a quotation."""
        spent = []
        for _ in range(_ATTEMPTS):
            text, usage = await self._complete(model, prompt)
            spent.append(usage)
            for candidate in _json_candidates(text):
                try:
                    answer = prompt.form.model_validate_json(candidate)
                    # A parser keeps the last of two verdicts, which may be one that the judged text slipped in.
                    json.loads(candidate, object_pairs_hook=unique_keys)
                    return {"answer": answer.model_dump(mode="json"), "usage": fields_of(Usage.total(spent))}
                except ValidationError as error:
                    first = error.errors()[0]
                    flaw = ": ".join([*map(str, first["loc"]), first["msg"]])
                except ValueError:
                    flaw = "it gives one field twice"
        raise AesError(
            f"the model gave no valid answer in {_ATTEMPTS} attempts ({flaw}). If it is cut off, raise the model's "
            f"`max_tokens`. Its last reply: {quote(text, 2000)}"
        )

    async def _complete(self, name: str, prompt: _Prompt) -> tuple[str, Usage]:
        if self._stand_in:
            return await _ask_function(self._stand_in, prompt), Usage(calls=1)
        model = resolve(name, self._settings)
        client = self.client(model)
        api, send, modes = _APIS[model.provider]
        for mode in [mode for mode in modes if mode >= self._json_modes.get(model, _JsonMode.SCHEMA)]:
            try:
                answer = _read_answer(api, model, await send(client, model, prompt, mode))
                break
            except Exception as error:
                # Servers word it in many ways that they lack a mode, and a refused request costs nothing.
                is_refusal = getattr(error, "status_code", 0) in (400, 422, 501)
                if not is_refusal or mode is _JsonMode.PROMPT_ONLY:
                    raise _as_aes_error(error, model.model) from None
        self._json_modes[model] = mode
        return answer


def _new_client(model: ModelForm) -> Any:
    provider = model.provider
    key = api_key(model)
    try:
        sdk = importlib.import_module(provider)
        client_class = sdk.AsyncOpenAI if provider == "openai" else sdk.AsyncAnthropic
        # Left to build this themselves, older SDKs pass httpx an argument that it has dropped.
        http_client = sdk.DefaultAsyncHttpxClient()
    except (ImportError, AttributeError):
        raise AesError(f"{model.model} needs a newer SDK. Run: pip install --upgrade {provider}") from None
    client = client_class(api_key=key, base_url=model.base_url, timeout=_SDK_TIMEOUT, http_client=http_client)
    if model.base_url:
        # These headers are meant for the usual server too, and often hold a gateway's key.
        for_usual_server = os.environ.get(f"{provider.upper()}_CUSTOM_HEADERS", "").splitlines()
        if names := [line.partition(":")[0].strip() for line in for_usual_server if ":" in line]:
            client = client.copy(default_headers=dict.fromkeys(names, sdk.Omit()))
        client.auth_token = None  # Anthropic's older SDKs send ANTHROPIC_AUTH_TOKEN beside the key that they are given.
    return client


def _json_candidates(reply: str) -> Iterator[str]:
    """Yield what may be the JSON of a reply: all of it, then what follows its thinking. Either may be fenced."""
    thought = _START_OF_THOUGHT.match(reply)
    ends = re.finditer(f"</{thought[1]}>" if thought else _END_OF_UNOPENED_THOUGHT, reply)
    for start in (0, *(end.end() for end in ends)):
        fenced = _FENCED.fullmatch(reply, start)
        yield fenced[1] if fenced else reply[start:]


def _as_aes_error(error: Any, model: str) -> AesError:
    status = getattr(error, "status_code", 0)
    message = f"{model}: {clip(str(error), 1000).rstrip('.')}."
    if status in (401, 403):
        return ProviderError(f"{message} Check the key. With a `base_url`, name it in `api_key_env`.", transient=False)
    if status in (408, 429) or status >= 500:
        return ProviderError(message, retry_after(dict(error.response.headers)))
    if any(kind.__name__ == "APIConnectionError" for kind in type(error).__mro__):
        return ProviderError(f"{message} Check the network and the model's base_url.")
    return AesError(f"{message} Check the model's name and base_url.")


def _strict_schema(form: type[BaseModel]) -> JsonObject:
    """A flat form's schema, in the subset that both APIs enforce. Limits are checked when the reply is read."""
    properties = {
        name: {keyword: value for keyword, value in field.items() if keyword in ("type", "enum", "items", "title")}
        for name, field in form.model_json_schema()["properties"].items()
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


async def _ask_function(function: Callable[..., Any], prompt: _Prompt) -> str:
    said = [prompt.system]
    for message in prompt.messages:
        if isinstance(content := message["content"], str):
            said.append(content)
        else:
            said += [part["text"] if part["type"] == "text" else part["image_url"]["url"] for part in content]
    reply = await threads.call(function, "\n\n".join([*said, prompt.schema_in_words()]))
    return reply.decode(errors="replace") if isinstance(reply, bytes) else as_text(jsonable(reply))


# Fields that an older SDK does not know go in `extra_body`, and those of a reply are read from its JSON.


async def create_chat(create: Callable[..., Awaitable[Any]], fields: JsonObject, **request: Any) -> Any:
    """Ask for a chat completion. For a server that knows only the limit's older name, this changes `fields`."""
    try:
        return await create(extra_body=fields, **request)
    except Exception as error:
        is_about_it = getattr(error, "status_code", 0) == 422 or _LIMIT in str(error)
        if not (is_about_it and _LIMIT in fields):
            raise
    fields.setdefault("max_tokens", fields.pop(_LIMIT))
    return await create(extra_body=fields, **request)


async def _ask_openai(client: Any, model: ModelForm, prompt: _Prompt, mode: _JsonMode) -> Any:
    fields: JsonObject = {}
    if mode is _JsonMode.SCHEMA:
        schema = {"name": "answer", "strict": True, "schema": _strict_schema(prompt.form)}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif mode is _JsonMode.ANY_OBJECT:
        fields["response_format"] = {"type": "json_object"}
    if model.max_tokens:
        fields[_LIMIT] = model.max_tokens
    return await create_chat(
        client.chat.completions.with_raw_response.create,
        fields,
        model=model.name,
        messages=[{"role": "system", "content": prompt.system_for(mode)}, *prompt.messages],
    )


async def _ask_anthropic(client: Any, model: ModelForm, prompt: _Prompt, mode: _JsonMode) -> Any:
    fields = {}
    if mode is _JsonMode.SCHEMA:
        fields["output_config"] = {"format": {"type": "json_schema", "schema": _strict_schema(prompt.form)}}
    return await client.messages.with_raw_response.create(
        model=model.name,
        max_tokens=model.max_tokens or ANTHROPIC_MAX_TOKENS,
        system=prompt.system_for(mode),
        messages=[message | {"content": _for_anthropic(message["content"])} for message in prompt.messages],
        extra_body=fields,
    )


_APIS = {
    "openai": ("openai-chat", _ask_openai, list(_JsonMode)),
    "anthropic": ("anthropic-messages", _ask_anthropic, [_JsonMode.SCHEMA, _JsonMode.PROMPT_ONLY]),
}
"""For each provider: its API, the function that gives its SDK's raw response, and its ways to be asked for JSON."""


def _read_answer(api: str, model: ModelForm, response: Any) -> tuple[str, Usage]:
    """Return a reply's text and its usage, read as those of an agent's call are. Raises `ValueError` for no answer."""
    body = response.http_response.text
    with contextlib.suppress(ValueError):
        body = json.loads(body)
    named = {"model": model.name}
    request = Request(method="POST", url=str(response.url), body=named, api=api)
    exchange = Exchange(request=request, reply=json_reply(200, as_object(body) | named))
    call = read_call(exchange)
    if not call or call.error not in ("", NOTHING_WRITTEN):
        raise ValueError(f"the server's reply is not a model's answer: {quote(body)}")
    return call.text or call.refusal, replace(call.usage, cost=cost_of(exchange))


def _for_anthropic(content: Any) -> Any:
    """Rewrite a message's content, or one part of it, with its images as Anthropic's API takes them."""
    if isinstance(content, list):
        return list(map(_for_anthropic, content))
    if isinstance(content, str) or content["type"] == "text":
        return content
    if inline := _DATA_URL.fullmatch(content["image_url"]["url"]):
        return {"type": "image", "source": {"type": "base64", "media_type": inline[1], "data": inline[2]}}
    return {"type": "image", "source": {"type": "url", "url": content["image_url"]["url"]}}
