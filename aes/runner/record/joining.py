"""Making one recording of the two sides of a merge, for `plan` to start from. Nothing here runs, reads or writes."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from aes.core.exchange import Channel
from aes.core.result import Counts, Ruling
from aes.core.verdict import Status
from aes.recording.take import Recording, Take


class Side(Struct, frozen=True):
    recording: Recording
    matching: Sequence[bool]
    """For each take, whether today's agent makes just its requests."""

    @property
    def is_current(self) -> bool:
        return all(self.matching)


class Joined(Struct, frozen=True):
    recording: Recording
    spares: Sequence[Take] = ()
    """The other side's takes. Each lends its calls to the take at its own position alone, so takes stay apart."""

    def to_reuse(self, position: int, *, judges_only: bool) -> Take:
        """The take at a position, with the calls that the other side has to add."""
        take = self.recording.takes[position]
        if position >= len(self.spares):
            return take
        spare = self.spares[position]
        lent = [
            exchange
            for exchange in spare.exchanges
            if (exchange.channel is Channel.JUDGE or not judges_only)
            and not any(own.reply == exchange.reply and own.request == exchange.request for own in take.exchanges)
        ]
        return replace(
            take, exchanges=(*take.exchanges, *lent), recorded_choices=spare.recorded_choices | take.recorded_choices
        )


def join(sides: Sequence[Side]) -> Joined:
    """One side stands, with all that its reruns found. The other makes up the takes that it lacks, and lends calls.

    A side that is current goes before one that is stale. Of two that are current the worse stands, so that
    no merge loses a fall.
    """
    standing = max(sides, key=_claim)
    recording = standing.recording
    other = next((side for side in sides if side is not standing), None)
    if other is None:
        return Joined(recording)
    takes = list(recording.takes)
    for position in range(len(takes), len(other.recording.takes)):
        # A stale take among current ones would void what their reruns found.
        if other.matching[position] or not standing.is_current:
            takes.append(other.recording.takes[position])
    formerly = tuple(dict.fromkeys((*recording.formerly, *other.recording.formerly)))
    spares = other.recording.takes[: len(recording.takes)]
    return Joined(replace(recording, takes=tuple(takes), formerly=formerly), spares)


def _claim(side: Side) -> tuple[float, ...]:
    recording = side.recording
    if not side.is_current:
        return False, sum(side.matching), len(recording.takes)
    passes = sum(take.status is Status.PASSED for take in recording.takes)
    counts = Counts(passes, len(recording.takes)) + (recording.confirmation or Counts())
    has_fallen = recording.reruns is not None and recording.reruns.ruling is Ruling.REGRESSED
    return True, bool(recording.breaches), has_fallen, -counts.rate, counts.trials
