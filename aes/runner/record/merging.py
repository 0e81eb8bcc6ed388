"""Joining the two sides of a git merge or rebase, which is the first thing that `aes record` does.

`joined_files` joins the baseline, the labels and `shared.json`. Of a case's recording it only lays out both sides
whole, since it takes a replay to find which one stands. The recorder reads them with `parse_sides`, replays them, and
makes one recording of them with `join`.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from aes.checks.human import labels_path, labels_text, parse_labels, stricter_label
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.files import read_text, shown
from aes.core.result import Counts, Key, Ruling
from aes.core.text import count
from aes.core.verdict import Status
from aes.gate.baseline import BaselineEntry, describe_items, join_lines, stricter_entry
from aes.history.baseline import baseline_lines, baseline_path, baseline_text
from aes.history.runs import merged_versions
from aes.recording.conflicts import TAKE_ID, Versions, as_one_conflict, has_markers, split_at_markers
from aes.recording.file import (
    DAMAGE,
    SHARED_FILE,
    file_text,
    from_data,
    has_broken_seal,
    is_mixed,
    load_data,
    names_in,
    recording_files,
    recording_path,
)
from aes.recording.lookup import is_identical
from aes.recording.take import Recording, Take, take_id, without_judges
from aes.settings import Settings

_Entries = dict[Key, BaselineEntry]


class JoinedFile(Struct, frozen=True):
    """The new text of a file."""

    path: Path
    text: str
    note: str = ""
    """What the user must be told."""


def joined_files(settings: Settings) -> Iterator[JoinedFile]:
    """The new text of each file that a merge left unusable. Nothing is written.

    Raises `AesError` where a side of the baseline or the labels cannot be read.
    """
    folder = settings.recordings_path
    for path in list(recording_files(folder)):
        if is_mixed(path) and (versions := merged_versions(path)):
            yield JoinedFile(path, as_one_conflict(versions.ours, versions.theirs))
    yield from _shared(folder / SHARED_FILE)
    yield from _labels(labels_path(settings))
    yield from _baseline(baseline_path(settings))


def _shared(path: Path) -> Iterator[JoinedFile]:
    """The joined `shared.json`. If a side is not whole, the file is left to be written anew, as a damaged one is."""
    if not is_mixed(path):
        return
    versions = merged_versions(path)
    sides = parse_sides(as_one_conflict(versions.ours, versions.theirs) if versions else read_text(path), path)
    if sides.are_whole:
        text = "".join(file_text(_join_shared(sides.recordings[0], sides.recordings[-1]), path))
        yield JoinedFile(path, text, f"{shown(path)}: the calls of both sides are kept.")


def _labels(path: Path) -> Iterator[JoinedFile]:
    if not path.is_file() or not has_markers(text := read_text(path)):
        return
    ours, theirs, base = (parse_labels(side, shown(path)) if side else {} for side in _versions(path, text))
    labels, contested = join_lines(ours, theirs, base, stricter_label)
    lines = [f"{shown(path)}: the labels of both sides are kept."]
    for subject in contested:
        if subject in ours and subject in theirs and ours[subject].passed != theirs[subject].passed:
            label = labels[subject]
            lines.append(f'  {label.suite}/{label.id}: the sides disagree on "{label.question}". The failure stands.')
    yield JoinedFile(path, labels_text(labels.values()), "\n".join(lines))


def _baseline(path: Path) -> Iterator[JoinedFile]:
    if not path.is_file():
        return
    text = read_text(path)
    doubled: list[Key] = []

    def entries(side: str | None) -> _Entries:
        """Git may merge without a conflict, and still leave two lines for one case."""
        found: _Entries = {}
        for key, entry in baseline_lines(side, shown(path))[1] if side else ():
            if found.setdefault(key, entry) != entry:
                found[key] = stricter_entry(found[key], entry) or entry
                doubled.append(key)
        return found

    if has_markers(text):
        ours, theirs, base = _under_new_names([entries(side) for side in _versions(path, text)], path.parent)
        cases, contested = join_lines(ours, theirs, base, stricter_entry)
        at_odds = [key for key in contested if _demands(ours.get(key)) != _demands(theirs.get(key))]
    else:
        with contextlib.suppress(AesError):  # That is no merge's doing, and a run without a baseline may go on.
            cases = entries(text)
        if not doubled:
            return
        contested = at_odds = doubled
    lines = [f"{shown(path)}: the sides are joined case by case."]
    if contested:
        lines[0] += f" Both changed {count(len(contested), 'line')}, and there the stricter stands."
    lines += [f"  {'/'.join(key)} {_demands(cases.get(key))}." for key in sorted(at_odds)]
    yield JoinedFile(path, baseline_text(cases), "\n".join(lines))


def _under_new_names(versions: list[_Entries], folder: Path) -> list[_Entries]:
    """Ours, theirs and the base, with a case that one side renamed under its new name in all three."""
    ours, theirs, _ = versions
    new_names: dict[Key, Key] = {}
    for renamed, other in ((ours, theirs), (theirs, ours)):
        for key in renamed.keys() - other.keys():
            old_names = names_in(recording_path(folder, key))
            new_names |= {name: key for name in old_names if name in other and name not in renamed}
    return [{new_names.get(key, key): entry for key, entry in version.items()} for version in versions]


def _demands(entry: BaselineEntry | None) -> str:
    """What a baseline's line asks of its case, as the end of a sentence."""
    if entry is None:
        return "has no line, as one side deleted it"
    excused = describe_items((*entry.failing, *entry.events))
    if entry.status is Status.PASSED and not excused:
        return "must pass"
    return f"must pass {entry.sample} trials, and is excused {f'for {excused}' if excused else 'nothing'}"


def _versions(path: Path, text: str) -> Versions:
    """Both sides and the base of a file that has one line for each item."""
    if versions := merged_versions(path):
        return versions
    ours, theirs, base = split_at_markers(text)
    return Versions(_with_commas(ours), _with_commas(theirs), base and _with_commas(base))


def _with_commas(text: str) -> str:
    """The text with a comma after every item but the last, which among lines from both sides may be another."""
    return re.sub(r",\n\]", "\n]", text.replace("}\n{", "},\n{"))


# The two sides of one recording


class Sides(Struct, frozen=True):
    """What can be trusted of a recording that a merge has left in conflict, or mixed."""

    recordings: tuple[Recording, ...]
    """Ours, and then theirs. Each holds only takes that were recorded as they stand. One with none is left out."""
    takes: int
    """How many takes the side with more had."""
    are_whole: bool
    """Nothing had to be left out."""


def parse_sides(text: str, path: Path) -> Sides:
    """The sides in the text of a `MixedRecording`. Raises `NewerRecording` if either side is one."""
    texts = split_at_markers(text)[:2] if has_markers(text) else (text,)
    is_one_conflict = text.startswith("<<<<<<<")  # Git merged no line, so neither side holds any of the other's.
    recordings = []
    whole = 0
    for side in texts:
        with contextlib.suppress(*DAMAGE):
            data = load_data(side, path)
            is_whole = not has_broken_seal(data) and ("seal" in data or is_one_conflict)
            recordings.append(from_data(data) if is_whole else _salvaged(from_data(data)))
            whole += is_whole
    takes = [len(TAKE_ID.findall(side)) for side in texts] + [len(each.takes) for each in recordings]
    return Sides(tuple(recording for recording in recordings if recording.takes), max(takes), whole == len(texts))


def _salvaged(recording: Recording) -> Recording:
    """The takes whose ids fit the agent's calls. Nothing proves a judge's calls, or passes that clear a fall."""
    takes = [
        replace(take, exchanges=without_judges(take.exchanges))
        for take in recording.takes
        if take.id == take_id(take.exchanges)
    ]
    counts = recording.confirmation
    failures = Counts(0, counts.failures) if counts and counts.failures > 0 else None
    return replace(recording, takes=tuple(takes), confirmation=failures)


def _join_shared(ours: Recording, theirs: Recording) -> Recording:
    """The shared recording with the calls and credentials of both sides. Where both made a call, ours stands."""
    exchanges = list(ours.takes[0].exchanges)
    for exchange in theirs.takes[0].exchanges:
        if not any(is_identical(kept.request, exchange.request) for kept in exchanges):
            exchanges.append(exchange)
    credentials = sorted({*ours.credentials, *theirs.credentials})
    return replace(ours, credentials=tuple(credentials), takes=(Take(exchanges=tuple(exchanges)),))


class Side(Struct, frozen=True):
    """One side, once it has been replayed."""

    recording: Recording
    matching: Sequence[bool]
    """For each take, whether today's agent makes just its requests. If it does for all, the side is current."""


def join(sides: Sequence[Side]) -> tuple[Recording, Sequence[Take]]:
    """One recording of the sides, and the other side's takes, for `with_calls_of`.

    One side stands, with all that its reruns found, and the other adds takes and calls. A side that is current goes
    before one that is stale. Of two that are current the worse stands, so that no merge loses a fall.
    """
    standing, *others = sorted(sides, key=_priority, reverse=True)
    own = standing.recording
    if not others:
        return own, ()
    other = others[0].recording
    beyond = list(zip(other.takes, others[0].matching, strict=True))[len(own.takes) :]
    # A stale take among current ones would void what their reruns found.
    added = [take for take, matches in beyond if matches or not all(standing.matching)]
    formerly = tuple(dict.fromkeys((*own.formerly, *other.formerly)))
    return replace(own, takes=(*own.takes, *added), formerly=formerly), other.takes[: len(own.takes)]


def with_calls_of(spare: Take, take: Take, *, judges_only: bool) -> Take:
    """The take, with the calls that the other side's take at the same position has to add. So takes stay apart."""
    own = [(exchange.reply, exchange.request) for exchange in take.exchanges]
    offered = (exchange for exchange in spare.exchanges if exchange.channel is Channel.JUDGE or not judges_only)
    lent = [exchange for exchange in offered if (exchange.reply, exchange.request) not in own]
    choices = spare.recorded_choices | take.recorded_choices
    return replace(take, exchanges=(*take.exchanges, *lent), recorded_choices=choices)


def _priority(side: Side) -> tuple[float, ...]:
    recording = side.recording
    has_fallen = recording.reruns is not None and recording.reruns.ruling is Ruling.REGRESSED
    if not all(side.matching):
        return False, sum(side.matching), has_fallen, len(recording.takes)
    counts = recording.counts + (recording.confirmation or Counts())
    return True, bool(recording.breaches), has_fallen, -counts.rate, counts.trials
