"""What a check is, and what it may look at."""

from collections.abc import Awaitable, Iterable, Sequence
from enum import StrEnum
from typing import Annotated, Any, ClassVar

from msgspec import Struct
from pydantic import BeforeValidator, Field

from aes.capture.tape import Tape
from aes.checks.items import spelled
from aes.core.case import Case
from aes.core.fields import Form, Word, typed
from aes.core.fixtures import NO_FIXTURES, Fixtures
from aes.core.transcript import ToolCall, Transcript, Turn
from aes.core.verdict import Status, Verdict
from aes.core.workspace import Workspace
from aes.llm import Models
from aes.settings import Settings

OPTIONS_OUTSIDE_IDENTITY = {"weight", "required", "metric", "critical"}
"""They say how much a check counts, and not what it asks for."""


class Layer(StrEnum):
    """How costly a check is, by which `--mode` chooses."""

    DETERMINISTIC = "deterministic"
    PROCESS = "process"
    JUDGED = "judged"


class Evidence(Struct, frozen=True):
    """All that a check may look at."""

    case: Case
    transcript: Transcript
    """The conversation so far."""
    turns: Sequence[Turn]
    """The turns under judgement: one for a turn's check or a policy, all for the case's own checks."""
    settings: Settings
    tape: Tape
    models: Models
    workspace: Workspace | None
    fixtures: Fixtures = NO_FIXTURES

    @property
    def output(self) -> str:
        """The last answer, as text. Data is its JSON."""
        return self.turns[-1].text

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.tool_calls]


class Undecided(Struct, frozen=True):
    """In place of a verdict: `PENDING` awaits a person, `SKIPPED` does not apply here, and `UNKNOWN` may
    not apply, so that it is shown but not counted."""

    status: Status
    reason: str


Outcome = Verdict | Undecided


class Check(Form):
    """A kind of check. Its fields are its own key in `expect`, and the options that it accepts."""

    layer: ClassVar[Layer] = Layer.DETERMINISTIC
    survives_redaction: ClassVar[bool] = False
    """A pass on redacted text is a pass on the real text too. That is false of anything that forbids."""
    asks_for_text: ClassVar[bool] = False
    """It names something that the answer must say, so a stock apology is unlikely to pass."""
    needs_workspace: ClassVar[bool] = False

    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    """A trial's score is the weighted mean of its verdicts' scores, from 0 to 1."""
    required: bool = True
    """A required check must pass, whatever the score."""
    critical: bool | None = None
    """One failure makes the run red, whatever `min_pass_rate` says. `tools.forbidden` and `no_prompt_leak` are
    critical unless this or `required` is false."""
    metric: Word | None = None
    """Groups scores in reports."""
    metadata: Annotated[dict[str, Any], BeforeValidator(typed)] | None = None
    """Data for your own judge."""

    def evaluate(self, evidence: Evidence) -> Outcome | Awaitable[Outcome]:
        """A check that asks for several things lists in its verdict those that did not hold: see `judge.items`.

        An exception makes the verdict an error. Raise `AesError` where no traceback is needed.
        """
        raise NotImplementedError

    def parts(self) -> Sequence["Check"]:
        """The checks that this one stands for, each with its own verdict, such as a list's questions."""
        return (self,)

    def identity(self) -> Any:
        """What is asked for, as JSON. Stored files hold its digest, so it must never change for the same check."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=OPTIONS_OUTSIDE_IDENTITY, fallback=str)

    def words(self) -> str:
        """What is asked for, in words. It is the only item of a verdict that lists none."""
        asked = self.identity()
        if not isinstance(asked, dict):
            return str(asked)
        own_keys_first = sorted(asked, key=lambda key: key in Check.model_fields)
        return ", ".join(f"{key} {spelled(asked[key])}" for key in own_keys_first)

    def warnings(self) -> Iterable[str]:
        """What `aes validate` should say of a check that is allowed but unwise."""
        return ()

    def forbidden_tools(self) -> Iterable[str]:
        """The tools that this check forbids by their whole names."""
        return ()

    def fixtures(self) -> Iterable[str]:
        """The fixtures that a user's judge cannot do without, so that a missing one is found before anything runs."""
        return ()

    def models(self, settings: Settings) -> Iterable[str]:
        """The models that this check asks, so that a missing one is found before anything is paid for."""
        return ()
