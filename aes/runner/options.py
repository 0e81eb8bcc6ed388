"""What a session is asked to do."""

import secrets
from collections.abc import Callable, Mapping, MutableMapping
from enum import Enum, auto
from typing import Any

from msgspec import Struct, field

from aes.capture.policy import Live, OtherModel, TapePolicy
from aes.checks.registry import new_judges
from aes.core.result import CaseResult, Key, Source
from aes.gate.baseline import Baseline, BaselineEntry
from aes.gate.noise import awaiting_reruns
from aes.settings import Settings, VariantForm


class Host(Enum):
    """Whose process the session runs in."""

    COMMAND = auto()
    """aes's own. Every thread's calls are captured, and what is printed is kept out of aes's output."""
    TEST_RUNNER = auto()
    """pytest's. Every thread's calls are captured, and pytest looks after what is printed."""
    PROGRAM = auto()
    """A user's. Only the calls of trials are captured."""


class Renewal(Enum):
    """Which recordings `aes record` replaces."""

    STALE = auto()
    """Those that are missing or stale, reusing the model calls that still match."""
    ALL = auto()
    """All, reusing nothing."""
    REFRESH = auto()
    """Every case runs live, and its recording is replaced only where it is stale, has moved or is old."""


class SessionOptions(Struct, frozen=True):
    """A session's options, as plain data, so that a worker process can open the same session."""

    settings: Settings
    source: Source
    host: Host = Host.COMMAND
    baseline: Baseline | None = None
    cases: int = 1
    """How many cases the whole run has, which the test of a single case must allow for."""
    usual_takes: int = 1
    """How many takes most cases of the baseline have. A new case gets as many."""
    renewal: Renewal = Renewal.STALE
    verify: bool = True
    """Replay each new take once before it is saved."""
    is_check: bool = False
    """The session makes those replays for a recording in another process."""
    reuse_tools: bool = False
    """Live trials call only models. Tools and services answer from the case's takes, and any other call is an error."""
    stops_at_new_calls: bool = False
    """With `reuse_tools`: any other call is no error, and the trial is judged as far as it got."""
    max_cost: float | None = None
    debug: bool = False
    """Run one trial at a time, with no deadline, and open the debugger where the agent raises."""
    has_one_trial: bool = False
    """The whole run is one trial, and no `concurrency` is given."""
    variant: VariantForm | None = None
    """Set in the workers of `aes compare`. For `current` it is empty."""
    salt: str = field(default_factory=lambda: secrets.token_hex(8))
    """For what is redacted outside any one case's recording."""

    def live_policy(self) -> TapePolicy:
        return OtherModel(self.variant.model) if self.variant and self.variant.model else Live()

    def baseline_entry(self, key: Key) -> BaselineEntry | None:
        return self.baseline.cases.get(key) if self.baseline else None

    @property
    def may_rerun(self) -> bool:
        return self.baseline is not None and self.settings.confirm > 0

    def awaiting_reruns(self, result: CaseResult, *, changed: bool = False) -> CaseResult:
        """Mark a result with new trials for `runner.reruns`, if this run may make any."""
        return awaiting_reruns(result, self.baseline_entry(result.key), changed=changed) if self.may_rerun else result


class ProgramObjects(Struct, frozen=True):
    """The agent, judges and tools that a program passes to `Runner`. A project names them in its settings."""

    agent: Any = None
    judges: MutableMapping[str, Any] = field(default_factory=new_judges)
    tools: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    judge_function: Callable[..., Any] | None = None
