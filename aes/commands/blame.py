"""`aes blame`: the fewest changed lines that make a case fail. The search is `gate.culprits.find_culprits`."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from aes.capture.current import use_tape
from aes.commands.experiment import Edit, Experiment, Lines, max_cost_option, run_tools_option
from aes.commands.options import Flags, document_options, emit, read_settings
from aes.core.case import Case
from aes.core.files import shown
from aes.core.git import GIT_FAILED, run_git
from aes.core.result import Counts, Source
from aes.core.text import JsonObject, count, map_strings
from aes.gate.culprits import Blame, find_culprits
from aes.history.baseline import readable_recording
from aes.history.runs import Commit
from aes.recording.take import Recording
from aes.report.document import Block, Code, Document, Level, Paragraph
from aes.report.trials import find_case
from aes.report.wording import case_name, one_line
from aes.runner.control import Control
from aes.runner.options import SessionOptions
from aes.runner.session import Session
from aes.runner.warm import launcher, note_libraries

_Pair = tuple[bytes | None, bytes | None]
"""A line as it was, and as it is. None is no line."""
_LONGEST_SPLIT_HUNK = 500
_MOST_PAIRS_COMPARED = 2500


@click.command("blame")
@click.argument("name", metavar="CASE")
@click.option("--since", metavar="REF", help="A commit at which the case passes.  [default: where it was last green]")
@max_cost_option
@run_tools_option
@document_options
def command(name: str, **flags: Any) -> int:
    """Find the fewest changed lines that make a case fail. CASE is an id, or suite/id.

    A failure that replay shows is blamed offline. Any other takes live trials, in a copy of the project.
    It exits with 0 if it found the lines, and with 1 if not.
    """
    settings = read_settings(flags)
    launcher().start_parent(settings.root, by_forking=True)
    with Session(SessionOptions(settings, Source.REPLAY, max_cost=flags["max_cost"])) as session:
        cases = session.load()
        case = find_case(cases, name, "the project", "aes run --verbose")
        session.use_baseline(None, cases)
        session.prepare([case])
        session.tune_interpreter()
        note_libraries(settings.root)
        document = session.complete(_blame(session, case, flags))
    return emit(document, flags)


async def _blame(session: Session, case: Case, flags: Flags) -> Document:
    since, doubt = (flags["since"], "") if flags["since"] else await _last_green(session, case)
    with use_tape(None):
        commit = Commit(f"git:{since}", session.settings)
        pairs = dict(_changed_files(session, commit.hash))
        todays = readable_recording(session.settings, case.key)
        recordings = list(filter(None, [todays, commit.recordings.get(case.key)]))
    files = {path: [now for _, now in lines] for path, lines in pairs.items()}
    undoing = [Edit(path, at, was) for path in pairs for at, (was, now) in enumerate(pairs[path]) if was != now]
    experiment = Experiment(session, files, flags)

    async def search(old: Recording | None, source: Source) -> Blame[Edit]:
        trial = functools.partial(experiment.count, case, old, source, set())
        first = await trial(())  # It shows how today's version crashes, if it does.
        if not first.trials or (source is Source.REPLAY and not (first.failures and (await trial(undoing)).passes)):
            return Blame()
        return await find_culprits(lambda made: trial(set(undoing).difference(made)), undoing)

    blame: Blame[Edit] = Blame()
    trials = 25 + 4 * len(undoing).bit_length()
    async with experiment.running(2, trials):
        for one in [replace(todays, takes=(take,)) for take in todays.takes] if todays and undoing else ():
            blame = blame if blame.causes else await search(one, Source.REPLAY)
        if undoing and not blame.causes:
            # A red recording has replaced the takes that hold the old agent's calls.
            takes = tuple(take for recording in recordings for take in recording.takes)
            both = replace(recordings[0], takes=takes) if recordings else None
            experiment.announce(f"Searching {count(len(undoing), 'change')} since {commit.hash[:7]}", [(both, trials)])
            experiment.trials = 0
            blame = await search(both, Source.LIVE)

    culprits = [[_culprit(edit, files[edit.path]) for edit in edits] for edits, _ in blame.causes]
    culprits = map_strings(culprits, experiment.hide)
    found = list(itertools.chain(*culprits))
    data = {"schema": 1, "since": commit.hash[:7], "trials": experiment.trials, "culprits": found}
    if not found:
        why = _why_none(blame, commit.hash[:7], experiment.obstacle) if undoing else f"nothing changed since {since}."
        blocks = [Paragraph(text) for text in (doubt, experiment.bill()) if text]
        return Document("aes blame", f"Nothing is blamed: {why}", Level.BAD, blocks, data=data)
    more = "" if blame.is_whole else " Other changes may harm it too."
    conclusion = f"{case_name(case.key)} fails because of {len(found)} of {count(len(undoing), 'change')}.{more}"
    return Document(
        "aes blame", conclusion, Level.GOOD, [*_causes(blame, culprits), Paragraph(experiment.bill())], data=data
    )


async def _last_green(session: Session, case: Case) -> tuple[str, str]:
    """Return the commit at which the case was last green. Where that is not known: `HEAD`, and why."""
    control = Control(session, must_pass=True)
    try:
        reason = (await control.find([case])).get(case.key)
    finally:
        await control.stop()
    doubt = f"aes compared with HEAD, and --since REF names another commit. {reason}"
    return ("HEAD", doubt) if reason else (control.commits[case.key], "")


def _changed_files(session: Session, commit: str) -> Iterator[tuple[Path, list[_Pair]]]:
    """Yield the lines of each file that differs from the commit, but for recordings and what aes keeps in `.aes`."""
    top = Path(os.fsdecode(run_git(session.settings.root, "rev-parse", "--show-toplevel")).rstrip("\n")).resolve()
    names = run_git(top, "--no-optional-locks", "diff-index", "--name-only", "-z", commit)
    names += run_git(top, "ls-files", "-z", "--others", "--exclude-standard", "--exclude=__pycache__", "--exclude=.aes")
    for name in sorted(set(os.fsdecode(names).split("\0"))):
        path = top / name
        if path.is_dir() or path.is_symlink() or session.settings.recordings_path.resolve() in path.parents:
            continue
        was = []
        with suppress(*GIT_FAILED):  # The file is new.
            was = _split(run_git(top, "cat-file", "--filters", f"{commit}:{name}"))
        now = _split(path.read_bytes()) if path.exists() else []
        hunks = SequenceMatcher(None, was, now).get_opcodes()
        yield path, [pair for _, a, b, c, d in hunks for pair in _paired(was[a:b], now[c:d])]


def _split(content: bytes) -> list[bytes]:
    return [content] if b"\0" in content else content.split(b"\n")


def _paired(was: Sequence[bytes], now: Sequence[bytes]) -> Iterator[_Pair]:
    """Pair a hunk's lines, the most alike first, so that a dropped line stands alone among reworded ones."""
    if was != now and len(was) + len(now) > _LONGEST_SPLIT_HUNK:
        yield b"\n".join(was) if was else None, b"\n".join(now) if now else None
    elif was == now or not 0 < len(was) * len(now) <= _MOST_PAIRS_COMPARED:
        yield from itertools.zip_longest(was, now)
    else:
        places = itertools.product(range(len(was)), range(len(now)))
        old, new = max(places, key=lambda place: _likeness(was[place[0]], now[place[1]]))
        yield from (*_paired(was[:old], now[:new]), (was[old], now[new]), *_paired(was[old + 1 :], now[new + 1 :]))


@functools.cache
def _likeness(was: bytes, now: bytes) -> float:
    return SequenceMatcher(None, was.lower().split(), now.lower().split()).quick_ratio()


def _culprit(edit: Edit, lines: Lines) -> JsonObject:
    number = 1 + sum(line.count(b"\n") + 1 for line in lines[: edit.position] if line is not None)
    return {
        "file": shown(edit.path),
        "line": number,
        "removed": _texts(edit.instead),
        "added": _texts(lines[edit.position]),
    }


def _texts(line: bytes | None) -> list[str]:
    if line is None:
        return []
    return ["(binary data)"] if b"\0" in line else line.decode("utf-8-sig", "replace").splitlines() or [""]


def _causes(blame: Blame[Edit], culprits: list[list[JsonObject]]) -> Iterator[Block]:
    for group, (_, proof) in zip(culprits, blame.causes, strict=True):
        lines = [
            f"{each['file']}:{each['line']}  {sign} {text}"
            for each in group
            for sign, key in (("-", "removed"), ("+", "added"))
            for text in each[key]
        ]
        it = "it" if len(group) == 1 else "them"
        together = "These harm only together. " * (len(group) > 1)
        yield Code("\n".join(lines))
        yield Paragraph(f"{together}With {it}: {_of(proof.with_them)} passed. Without {it}: {_of(proof.without)}.")


def _why_none(blame: Blame[Edit], since: str, obstacle: str) -> str:
    old, now = blame.first.without, blame.first.with_them
    counts = f"{_of(now)} trials passed today, and {_of(old)} at {since}."
    if not (old.trials and now.trials):
        version = f"the version at {since}" if now.trials else "today's version"
        return f"{version} gives no evidence: {one_line(obstacle, 1000)}"
    if old.rate < 0.5:
        return f"the old version fails too. {counts} The model or the case has changed, or the cause is older."
    if old.rate - now.rate < 0.3:
        return f"the case does not fail reliably. {counts}"
    return f"fresh trials proved no change guilty. {counts}"


def _of(counts: Counts) -> str:
    return f"{counts.passes} of {counts.trials}"
