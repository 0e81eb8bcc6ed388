"""What a check is, what it may look at, and how it builds its verdict.

A verdict that does not pass lists *items*: each separate thing that was asked for and did not hold. A baseline
excuses an item by its words. So the words say in full what was asked for, and stay the same from one trial to the
next: they hold no wording of the answer, no line number and no time.

A check that says "never" or "at most" is unknown wherever a blind spot could hide a breach.
"""

import dataclasses
import sys
from collections.abc import Awaitable, Iterable, Sequence
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Self

from msgspec import Struct
from msgspec.structs import replace
from pydantic import BeforeValidator, Field, model_validator

from aes.capture.tape import Tape
from aes.core.case import Case
from aes.core.exchange import Kind
from aes.core.fields import Count, Form, Word, typed
from aes.core.fixtures import NO_FIXTURES, Fixtures
from aes.core.text import JsonObject, as_text, dumps
from aes.core.transcript import BlindSpot, Hidden, ToolCall, Transcript, Turn
from aes.core.verdict import Item, Status, Verdict
from aes.core.workspace import Workspace
from aes.llm import Models
from aes.settings import Settings

_OPTIONS_OUTSIDE_IDENTITY = {"weight", "required", "metric", "critical"}
"""They say how much a check counts, and not what it asks for."""


class Layer(StrEnum):
    """A check's cost class. `--mode` chooses which classes run."""

    DETERMINISTIC = "deterministic"
    PROCESS = "process"
    JUDGED = "judged"


class Evidence(Struct, frozen=True):
    """The inputs of a check: the case, its transcript, the turns to judge and the trial's resources."""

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
    """A check's result where it has no verdict.

    `PENDING` awaits a person, `SKIPPED` does not apply here, and `UNKNOWN` may not apply, so is shown but not counted.
    """

    status: Status
    reason: str


Outcome = Verdict | Undecided


class Check(Form):
    """A kind of check. Its fields are its own key in `expect`, and the options that it accepts."""

    layer: ClassVar[Layer] = Layer.DETERMINISTIC
    survives_redaction: ClassVar[bool] = False
    """A pass on redacted text is a pass on the real text too. That is false of anything that forbids."""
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
    metadata: Annotated[JsonObject, BeforeValidator(typed)] | None = None
    """Data for your own judge."""

    def evaluate(self, evidence: Evidence) -> Outcome | Awaitable[Outcome]:
        """Judge the evidence. A check that asks for several things lists as items those that did not hold.

        An exception makes the verdict an error. Raise `AesError` where no traceback is needed.
        """
        raise NotImplementedError

    def parts(self) -> Sequence["Check"]:
        """Return the checks that this one is split into, each with its own verdict, such as a list's questions."""
        return (self,)

    def identity(self) -> Any:
        """Return what is asked for, as JSON. Stored files hold its digest, so it must never change for a check."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=_OPTIONS_OUTSIDE_IDENTITY, fallback=str)

    def words(self) -> str:
        """Describe what is asked for. This is the only item of a verdict that lists none."""
        asked = self.identity()
        if not isinstance(asked, dict):
            return str(asked)
        own_keys_first = sorted(asked, key=lambda key: key in Check.model_fields)
        return ", ".join(f"{key} {spelled(asked[key])}" for key in own_keys_first)

    def warnings(self) -> Iterable[str]:
        """List what `aes validate` should say of a check that is allowed but unwise."""
        return ()

    def critical_by_default(self) -> "Check | None":
        """Return the part of this check that is critical where `critical` is not given."""
        return None

    def reads_the_answer(self) -> bool:
        """Whether it judges what the agent answers, and not only what the agent does."""
        return self.layer is not Layer.PROCESS and not self.needs_workspace and not list(self.fixtures())

    def forbidden_tools(self) -> Iterable[str]:
        """List the tools that this check forbids by their whole names."""
        return ()

    def fixtures(self) -> Iterable[str]:
        """List the fixtures that a user's judge needs, so that a missing one is found before anything runs."""
        return ()

    def models(self, settings: Settings) -> Iterable[str]:
        """List the models that this check asks, so that a missing one is found before anything is paid for."""
        return ()


class Bounds(Form):
    """Limits on a count, both included."""

    min: Count = 0
    max: Count | None = None

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if not self.min and self.max is None:
            raise ValueError("this can never fail. Give a `max`, or a `min` above 0")
        if self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}). Swap them")
        return self

    def holds(self, number: int) -> bool:
        return self.min <= number and (self.max is None or number <= self.max)

    def __str__(self) -> str:
        return range_of(self.min or None, self.max) if self.min != self.max else f"exactly {self.min:,}"


def range_of(least: float | None, most: float | None) -> str:
    """Describe limits, of which one may be None."""
    if least is None:
        return f"at most {_figure(most)}"
    return f"at least {_figure(least)}" if most is None else f"{_figure(least)} to {_figure(most)}"


def _figure(number: Any) -> str:
    return format(number, "," if number > sys.float_info.max else ",.15g")  # A count may be too large for a float.


def agent_did_not_run(evidence: Evidence, lack: str) -> Verdict | None:
    """Return an unknown verdict if only the agent's answers were replayed, so that its work was not seen."""
    tape = evidence.tape
    if tape.answers_only or any(e.request.kind is Kind.ANSWER and tape.replays(e.channel) for e in tape.exchanges):
        reason = f"only the agent's answers were replayed, so it {lack}. Use `replay: calls`, or run with --live"
        return Verdict(None, reason=reason)
    return None


def spelled(value: Any) -> str:
    """Write a value in full, for an item's words. `quote` is for reasons, and cuts long values short."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return dumps(value) if isinstance(value, str) else as_text(value)


def failed(words: str, reason: str, evidence: str = "", *, critical: bool = False) -> Verdict:
    """Return a failure with one item."""
    return Verdict(False, reason=reason, evidence=evidence, items=[Item(words, evidence, critical)])


def unknown(words: str, reason: str) -> Verdict:
    """Return an unknown verdict with one item."""
    return Verdict(None, reason=reason, items=[Item(f"{words} is unknown")])


def with_items(verdict: Verdict, *items: Item) -> Verdict:
    return dataclasses.replace(verdict, items=[*verdict.items, *items])


def at_most(words: str, reason: str, found: float, most: float, evidence: str = "") -> Verdict:
    """Judge a figure by its limit. Each tenfold excess adds an item, so excusing a small one excuses no large one."""
    items = [Item(words, evidence)] if found > most else []
    times = 10
    while most and times < sys.float_info.max and found > most * times:
        items.append(Item(f"{words}, over {times:,} times", evidence))
        times *= 10
    return Verdict(not items, reason=reason, evidence=evidence, items=items)


def prefixed(heading: str, verdict: Verdict) -> Verdict:
    """Put a heading before the words of each of a verdict's items."""
    items = [replace(item, words=f"{heading} {item.words}") for item in verdict.items]
    return dataclasses.replace(verdict, items=items)


def all_of(verdicts: Sequence[Verdict]) -> Verdict:
    """Join the verdicts on the parts of a check into one, scored by the share that passed.

    It lists the items that are unknown beside those that failed: an excused failure must not hide them.
    """
    failures = [verdict for verdict in verdicts if verdict.passed is False]
    unknowns = [verdict for verdict in verdicts if verdict.passed is None]
    worst = failures or unknowns or verdicts
    score = [verdict.passed for verdict in verdicts].count(True) / len(verdicts)
    reason = _joined(verdict.reason for verdict in worst)
    evidence = _joined(verdict.evidence for verdict in failures)
    items = [item for verdict in failures + unknowns for item in verdict.items or [Item(verdict.reason)]]
    return Verdict(worst[0].passed, score, reason, evidence=evidence, items=items)


def _joined(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, texts)))


def why_unseen(turns: Sequence[Turn], *kinds: Hidden) -> str:
    """Explain the first blind spot that could hide any of these kinds of thing, or return "" if there is none."""
    spots = (spot for turn in turns for spot in turn.blind_spots if not spot.low_confidence)
    return next((explained(spot) for spot in spots if set(kinds).intersection(spot.hides)), "")


def explained(spot: BlindSpot) -> str:
    return f"{spot.reason}. {spot.remedy}"
