"""A check that says "never" or "at most" passes only with full sight. Every such check asks here."""

from collections.abc import Callable, Sequence

from aes.core.transcript import BlindSpot, Hidden, Turn
from aes.core.verdict import Verdict


def hiding(turns: Sequence[Turn], *hidden: Hidden) -> BlindSpot | None:
    """A blind spot that could hide any of these, whatever its name."""
    for turn in turns:
        for spot in turn.blind_spots:
            if not spot.faint and any(each in spot.hides for each in hidden):
                return spot
    return None


def hiding_call(turns: Sequence[Turn], matters: Callable[[str], bool], *, faint_too: bool) -> BlindSpot | None:
    """A blind spot that could hide a call of a tool whose name matters.

    A faint one counts only for a rule that names the tool: without the name, it is most likely no call at all.
    """
    for turn in turns:
        for spot in turn.blind_spots:
            counts = Hidden.TOOL_CALLS in spot.hides and (faint_too or not spot.faint)
            if counts and (not spot.names or any(map(matters, spot.names))):
                return spot
    return None


def unknown(expected: str, spot: BlindSpot) -> Verdict:
    """The verdict where nothing wrong was seen, and the blind spot could hide a breach."""
    return Verdict(None, reason=f"expected {expected}, but {spot.reason}. {spot.remedy}")
