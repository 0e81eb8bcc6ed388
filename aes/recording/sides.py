"""What can be trusted of a recording that a merge has left in two minds."""

import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from aes.core.conflicts import has_markers, split_at_markers
from aes.core.exchange import Channel
from aes.core.result import Counts
from aes.core.text import loads
from aes.recording.document import DAMAGE, from_document, has_broken_seal
from aes.recording.file import refuse_newer
from aes.recording.match import is_identical
from aes.recording.take import Recording, Take, take_id

_START_OF_A_TAKE = re.compile(r'(?m)^   "id": ')


class Sides(Struct, frozen=True):
    recordings: tuple[Recording, ...]
    """Ours, and then theirs. Each holds only takes that were recorded as they stand. One with none is left out."""
    takes: int
    """How many takes the side with more had."""
    are_whole: bool
    """Nothing had to be left out."""


def parse_sides(text: str, path: Path) -> Sides:
    """For the text of a `MixedRecording`. Raises `NewerRecording` if either side is one."""
    texts = split_at_markers(text)[:2] if has_markers(text) else (text,)
    is_one_conflict = text.startswith("<<<<<<<")  # Git merged no line, so neither side holds any of the other's.
    recordings = []
    are_whole = True
    for side in texts:
        try:
            document = loads(side)
            refuse_newer(document, path)
            is_whole = not has_broken_seal(document) and ("seal" in document or is_one_conflict)
            recording = from_document(document)
        except DAMAGE:
            are_whole = False
            continue
        are_whole = are_whole and is_whole
        recordings.append(recording if is_whole else _salvaged(recording))
    takes = max(len(_START_OF_A_TAKE.findall(side)) for side in texts)
    takes = max([takes, *(len(recording.takes) for recording in recordings)])
    return Sides(tuple(recording for recording in recordings if recording.takes), takes, are_whole)


def _salvaged(recording: Recording) -> Recording:
    """A take's id vouches for the agent's calls. Nothing does for a judge's, or for passes that clear a fall."""
    takes = [
        replace(take, exchanges=tuple(each for each in take.exchanges if each.channel is not Channel.JUDGE))
        for take in recording.takes
        if take.id == take_id(take.exchanges)
    ]
    counts = recording.confirmation
    failures = Counts(0, counts.trials - counts.passes) if counts and counts.trials > counts.passes else None
    return replace(recording, takes=tuple(takes), confirmation=failures)


def join_shared(sides: Sides) -> Recording:
    """The project-wide tape with the calls and credentials of both sides. Where both made a call, ours stands."""
    ours, *others = sides.recordings
    exchanges = list(ours.takes[0].exchanges)
    for other in others:
        for exchange in other.takes[0].exchanges:
            if not any(is_identical(kept.request, exchange.request) for kept in exchanges):
                exchanges.append(exchange)
    credentials = sorted({name for side in sides.recordings for name in side.credentials})
    return replace(ours, credentials=tuple(credentials), takes=(Take(exchanges=tuple(exchanges)),))
