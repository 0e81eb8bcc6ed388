"""What a run is asked to do. It is plain data, so that other processes can do a share."""

import secrets

from msgspec import Struct, field

from aes.data.result import Source
from aes.diff.baseline import Baseline
from aes.settings import Settings


class Job(Struct, frozen=True):
    settings: Settings
    source: Source
    baseline: Baseline | None = None
    cases: int = 1
    """How many cases the whole run has, which the test of a single case must allow for."""
    everything: bool = False
    """Record afresh, reusing nothing."""
    refresh: bool = False
    verify: bool = True
    max_cost: float | None = None
    salt: str = field(default_factory=lambda: secrets.token_hex(8))
    """For what is redacted outside any one case's recording."""
