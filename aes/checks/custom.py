"""The user's own judges."""

import inspect
from collections.abc import Iterable
from typing import Any, Self

from pydantic import PrivateAttr, ValidationInfo, model_validator

from aes.checks.check import Check, Evidence
from aes.checks.items import spelled
from aes.core import threads
from aes.core.errors import AesError, suggestion
from aes.core.fields import Text, Word
from aes.core.fixtures import required_parameters
from aes.core.verdict import Verdict


class Custom(Check):
    """Your own judge of this name passes the answer. It gets this check, with its `metadata` and `rubric`, as
    `expect`."""

    judge: Word
    rubric: Text | None = None
    _judge: Any = PrivateAttr(None)

    @model_validator(mode="after")
    def _look_up(self, info: ValidationInfo) -> Self:
        if self.metadata is None:
            object.__setattr__(self, "metadata", {})
        if (judges := (info.context or {}).get("judges")) is not None:
            if self.judge not in judges:
                raise ValueError(
                    f'unknown judge "{self.judge}". {suggestion(self.judge, [*judges, "llm"])} '
                    "Your own judges are registered by a module that the setting `plugins` lists"
                )
            self._judge = judges[self.judge]
        return self

    def words(self) -> str:
        given = [spelled(value) for value in (self.rubric, self.metadata) if value]
        return " ".join([self.judge, *given])

    def fixtures(self) -> Iterable[str]:
        return fixtures_of(self._judge.evaluate) if self._judge else ()

    async def evaluate(self, evidence: Evidence) -> Verdict:
        return await call_judge(self._judge.evaluate, f'the judge "{self.judge}"', evidence, self)


def fixtures_of(judge: Any) -> list[str]:
    return [name for name in required_parameters(judge, after=2) if name not in ("transcript", "context", "workspace")]


async def call_judge(function: Any, name: str, evidence: Evidence, argument: Any) -> Verdict:
    """Call a user's judge with the answer, one more argument, and whichever extras it names."""
    extras = {
        **evidence.fixtures.values,
        "transcript": evidence.transcript,
        "context": evidence.case.context,
        "workspace": evidence.workspace.path if evidence.workspace else None,
    }
    named = {key: extras[key] for key in list(inspect.signature(function).parameters)[2:] if key in extras}
    verdict = await threads.call_with(evidence.fixtures.thread, function, evidence.output, argument, **named)
    if not isinstance(verdict, Verdict):
        raise AesError(f"{name} returned a {type(verdict).__name__}. It must return an aes.judge.Verdict.")
    return verdict
