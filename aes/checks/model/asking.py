"""What the checks that ask a model have in common."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, Literal, TypeVar

from pydantic import Field

from aes.capture.tape import Tape
from aes.checks.check import Check, Evidence, Layer
from aes.checks.model.images import take_out_images, with_images
from aes.checks.model.prompts import VERSION, WORDINGS, Part, Wording, delimited, lead_up
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.fields import Many, Word
from aes.llm import Answer
from aes.settings import Settings

T = TypeVar("T")
_IMAGES_PIN = "judge images"


class Asking(Check):
    """The judge always sees the messages so far. `show` adds the agent's steps, or the case's context."""

    layer = Layer.JUDGED
    model: Word | None = None
    show: Many[Literal["transcript", "context"]] = Field(default_factory=list)

    def models(self, settings: Settings) -> Iterable[str]:
        return [settings.pick("judge_model", self.model)]

    def identity(self) -> Any:
        return {key: value for key, value in super().identity().items() if key != "model"}

    async def ask(self, evidence: Evidence, system: str, form: type[Answer], *parts: Part) -> Answer:
        """Show the conversation up to its last answer, and then these parts."""
        context = evidence.case.context if "context" in self.show else None
        before = lead_up(evidence.transcript.turns, steps="transcript" in self.show, context=context)
        message = {"role": "user", "content": _content([*before, *parts], evidence.tape)}
        return await evidence.models.ask(self._model(evidence), system, [message], form)

    def _model(self, evidence: Evidence) -> str:
        """What was recorded with --judge-model replays without it, unless the settings name another model."""
        settings = evidence.settings
        tape = evidence.tape
        name: str = settings.pick("judge_model", self.model)
        pin = f"judge {self.model or 'default'}"
        if ":" not in name and name not in settings.models:
            return tape.pin(pin, name)
        tape.set_pin(pin, name)
        return name


def _content(parts: list[Part], tape: Tape) -> str | list[dict[str, Any]]:
    """A take without the pin showed its judge images as text, and replays so."""
    if tape.replays(Channel.JUDGE) and _IMAGES_PIN not in tape.recorded.recorded_choices:
        return delimited(parts)
    texts, images = take_out_images(parts)
    if not images:
        return delimited(parts)
    tape.set_pin(_IMAGES_PIN, "attached")
    return with_images(delimited(texts), images)


def wording(evidence: Evidence) -> Wording:
    version = evidence.tape.pin("judge prompts", VERSION)
    if version not in WORDINGS:
        raise AesError(f"the recording was judged with version {version} of aes's prompts. Upgrade aes.")
    return WORDINGS[version]


async def together(requests: Iterable[Awaitable[T]]) -> list[T]:
    """Every request ends before an error is raised, so that what was paid for is kept."""
    answers = []
    for answer in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(answer, BaseException):
            raise answer
        answers.append(answer)
    return answers
