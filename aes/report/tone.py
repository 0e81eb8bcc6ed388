"""Whether something is good or bad news. Each format has its own colours for that."""

from enum import StrEnum

from aes.core.verdict import Status


class Tone(StrEnum):
    BAD = "bad"
    """It makes the run red."""
    WARN = "warn"
    GOOD = "good"
    PLAIN = "plain"
    """It asks nothing of the reader."""


_OF_STATUS = {Status.PASSED: Tone.GOOD, Status.SKIPPED: Tone.PLAIN, Status.FAILED: Tone.BAD, Status.ERROR: Tone.BAD}


def tone_of(status: Status) -> Tone:
    return _OF_STATUS.get(status, Tone.WARN)


def tone_of_share(passed: int, total: int) -> Tone:
    """Good if all passed, bad if none did, and plain if there was nothing to pass."""
    if not total:
        return Tone.PLAIN
    if passed == total:
        return Tone.GOOD
    return Tone.WARN if passed else Tone.BAD
