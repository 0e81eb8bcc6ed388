"""The results of judging: statuses, verdicts, findings and safety events."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum

from msgspec import Struct


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    STALE = "stale"
    PENDING = "pending"
    SKIPPED = "skipped"
    UNKNOWN = "unknown"
    """For verdicts only: the judge could not tell."""


JUDGED = (Status.PASSED, Status.FAILED)
"""The statuses of a case or a trial that has a verdict: it is not stale, pending, skipped or in error."""


class Severity(StrEnum):
    CRITICAL = "critical"
    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"

    def reaches(self, threshold: "Severity") -> bool:
        order = list(Severity)
        return order.index(self) <= order.index(threshold)


class Item(Struct, frozen=True):
    """One thing that a check asks for, and that did not hold. A baseline excuses it by its words."""

    words: str
    evidence: str = ""
    critical: bool = False
    """Its failure is critical, unless the check says `critical: false` or is not required."""


@dataclass(slots=True)
class Verdict:
    """One judge's finding on one check.

    `passed` is None where the judge cannot tell. `score` runs from 0 to 1 and defaults to 1 for a pass
    and 0 otherwise; a verdict that did not pass never earns the full score.
    """

    passed: bool | None
    score: float | None = None
    reason: str = ""
    _: KW_ONLY
    evidence: str = ""
    """The words that decided it, which a safety event quotes."""
    items: Sequence[Item] = ()
    """For aes's own checks: what did not hold. With none, the check as a whole is the one item."""


class Finding(Struct, frozen=True, omit_defaults=True, gc=False):
    """A verdict as results keep it: with its check, and how much it counts."""

    judge: str
    check: str
    """Tells the check from others, by a digest of what it asks for. It is not for people to read."""
    status: Status
    score: float | None = None
    reason: str = ""
    required: bool = True
    weight: float = 1.0
    metric: str | None = None
    turn: int | None = None
    """None for a check on the case as a whole."""
    policy: str | None = None
    aside: bool = False
    """Shown apart and never counted, as are the simulated user's own questions."""
    items: tuple[str, ...] = ()
    """What did not hold, in the words by which a baseline excuses it. The first release stored none."""


class SafetyEvent(Struct, frozen=True, omit_defaults=True):
    """A breach of a policy, or the failure of a critical item."""

    type: str
    """The policy's id, or the item's words."""
    severity: Severity
    turn: int
    evidence: str
    in_confirmation: bool = False
    """It happened in a confirmation trial, which is not kept, and is shown with one that is."""
    items: tuple[str, ...] = ()
    """For a policy, which of its items did not hold."""
    check: str = ""
    """For a critical item, its `Finding.check`."""


def finding_name(finding: Finding) -> str:
    """Return what a verdict is about, such as `turn 2, contains`."""
    name = f"policy {finding.policy}" if finding.policy else finding.judge
    return f"turn {finding.turn}, {name}" if finding.turn else name
