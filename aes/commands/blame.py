"""`aes blame`: the fewest changed lines that make a case fail. The search is `gate.culprits.find_culprits`."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from aes.capture.current import use_tape
from aes.commands.experiment import Edit, Experiment, Lines, run_tools_option
from aes.commands.options import Flags, document_options, emit, read_settings, say
from aes.commands.record import max_cost_option
from aes.core.case import Case
from aes.core.files import shown
from aes.core.git import run_git
from aes.core.result import Counts, Source
from aes.core.text import JsonObject, aligned, clip, count
from aes.core.verdict import Status
from aes.gate.culprits import Blame, Proof, find_culprits
from aes.history.baseline import readable_recording
from aes.history.runs import Commit
from aes.providers.calls import KEY_VARIABLES
from aes.recording.take import Recording
from aes.report.document import Block, Code, Document, Level, Paragraph
from aes.report.trials import find_case
from aes.report.wording import case_name
from aes.runner.control import Control
from aes.runner.options import SessionOptions
from aes.runner.session import Session
from aes.runner.warm import launcher

_Pair = tuple[bytes | None, bytes | None]
"""A line as it was, and as it is. None is no line."""
_LONGEST_SPLIT_HUNK = 500
_MOST_PAIRS_COMPARED = 1600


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
    has_a_key = any(map(os.getenv, KEY_VARIABLES))  # A session that replays withholds them.
    launcher().start_parent(settings.root, by_forking=True)
    with Session(SessionOptions(settings, Source.REPLAY, max_cost=flags["max_cost"])) as session:
        cases = session.load()
        case = find_case(cases, name, "the project", "aes run --verbose")
        session.use_baseline(None, cases)
        session.prepare([case])
        session.tune_interpreter()
        document = session.complete(_blame(session, case, flags, has_a_key=has_a_key))
    return emit(document, flags)


async def _blame(session: Session, case: Case, flags: Flags, *, has_a_key: bool) -> Document:
    control = Control(session, must_pass=True)
    doubts = {} if flags["since"] else await control.find([case])
    await control.stop()
    with use_tape(None):
        commit = Commit(f"git:{flags['since'] or control.commits.get(case.key, 'HEAD')}", session.settings)
        pairs = dict(_changed_files(session, commit.hash))
        todays, old = readable_recording(session.settings, case.key), commit.recordings.get(case.key)
    since = commit.hash[:7]
    files = {path: [now for _, now in lines] for path, lines in pairs.items()}
    undoing = [Edit(path, at, was) for path in pairs for at, (was, now) in enumerate(pairs[path]) if was != now]
    changes = count(len(undoing), "change")
    experiment = Experiment(session, files, flags)

    async def search(recording: Recording | None, source: Source) -> Blame[Edit]:
        trial = functools.partial(experiment.trial, case, recording, source, set())
        first = await trial(())  # It shows how today's version crashes, if it does.
        was = await trial(undoing) if source is Source.REPLAY and first.failures else Counts()
        if not (was.passes if source is Source.REPLAY else first.trials):
            return Blame(Proof(was, first))
        return await find_culprits(lambda made: trial(set(undoing).difference(made)), undoing)

    # A red recording may have replaced the takes that hold the old agent's calls of tools.
    both = replace(todays, takes=todays.takes + old.takes) if todays and old else todays or old

    async def holds_live(blame: Blame[Edit]) -> bool:
        """Whether today's version fails live, and passes without the lines. True where no model can be asked."""
        cost = experiment.forecast([(both, 2)])
        say(flags, session, f"The case is stale, so what its old answers show is checked live: {cost}")
        guilty = [edit for edits, _ in blame.causes for edit in edits]
        now, mended = [await experiment.trial(case, both, Source.LIVE, None, edits) for edits in ((), guilty)]
        return not experiment.spending.paid or not (now.passes or mended.failures)

    trials = 25 + 4 * len(undoing).bit_length()
    passed_then = {take.id for take in (old.takes if old else ()) if take.status is Status.PASSED}
    blame: Blame[Edit] = Blame()
    async with experiment.running(2, trials):
        for one in [replace(todays, takes=(take,)) for take in todays.takes] if todays and undoing else ():
            blame = await search(one, Source.REPLAY)
            if blame.causes or (blame.first.without.failures and one.takes[0].id in passed_then):
                break  # Where the old code fails a take that it passed, a check has changed.
        else:
            blame = Blame()
        is_settled = blame != Blame() and not (blame.causes and experiment.was_stale and has_a_key)
        if undoing and not is_settled and not (blame.causes and await holds_live(blame)):
            say(flags, session, f"Searching {changes} since {since}: {experiment.forecast([(both, trials)])}")
            experiment.runs[:] = [run for run in experiment.runs if run[0].paid]
            blame = await search(both, Source.LIVE)

    culprits = [[_culprit(edit, files[edit.path], experiment.hide) for edit in edits] for edits, _ in blame.causes]
    found = list(itertools.chain(*culprits))
    doubt = [Paragraph(f"aes compared with HEAD. Name another commit with --since. {why}") for why in doubts.values()]
    if found and experiment.was_stale and not experiment.spending.paid:
        doubt.append(Paragraph("The case is stale, and fails so with its old answers. To be sure, run: aes record"))
    blocks = [*doubt, *_causes(blame, culprits), Paragraph(experiment.bill())]
    more = "" if blame.is_whole else " Other changes may harm it too."
    conclusion = f"{case_name(case.key)} fails because of {len(found)} of {changes}.{more}"
    if not found:
        why = _why_none(blame.first, since, experiment.obstacle) if undoing else f"nothing changed since {since}."
        conclusion = f"Nothing is blamed: {why}"
    data = {"schema": 1, "since": since, "trials": len(experiment.runs), "culprits": found}
    return Document("aes blame", conclusion, Level.GOOD if found else Level.BAD, blocks, data=data)


def _changed_files(session: Session, commit: str) -> Iterator[tuple[Path, list[_Pair]]]:
    """Yield the lines of each file that differs from the commit, but for recordings and what aes keeps in `.aes`."""
    top = Path(os.fsdecode(run_git(session.settings.root, "rev-parse", "--show-toplevel")).rstrip("\n")).resolve()
    names = run_git(top, "diff-index", "--name-only", "-z", commit)
    names += run_git(top, "ls-files", "-z", "--others", "--exclude-standard", "--exclude=__pycache__", "--exclude=.aes")
    for path, name in sorted({(top / name, name) for name in os.fsdecode(names).split("\0")}):
        if not (path.is_dir() or path.is_symlink() or session.settings.recordings_path.resolve() in path.parents):
            is_old = run_git(top, "ls-tree", commit, "--", name).partition(b" ")[2].startswith(b"blob")
            was = _split(run_git(top, "cat-file", "--filters", f"{commit}:{name}")) if is_old else []
            now = _split(path.read_bytes()) if path.exists() else []
            yield path, [pair for hunk in aligned(was, now) for pair in _paired(*hunk)]


def _split(content: bytes) -> list[bytes]:
    return [content] if b"\0" in content else content.split(b"\n")


def _paired(was: Sequence[bytes], now: Sequence[bytes]) -> Iterator[_Pair]:
    """Pair a hunk's lines, the most alike first, so that a dropped line stands alone among reworded ones."""
    if was != now and len(was) + len(now) > _LONGEST_SPLIT_HUNK:
        yield b"\n".join(was) if was else None, b"\n".join(now) if now else None
    elif was == now or not 0 < len(was) * len(now) <= _MOST_PAIRS_COMPARED:
        yield from itertools.zip_longest(was, now)
    else:
        _, old, new = max(
            (SequenceMatcher(None, before.split(), after.split()).quick_ratio(), old, new)
            for (old, before), (new, after) in itertools.product(enumerate(was), enumerate(now))
        )
        yield from (*_paired(was[:old], now[:new]), (was[old], now[new]), *_paired(was[old + 1 :], now[new + 1 :]))


def _culprit(edit: Edit, lines: Lines, hide: Callable[[str], str]) -> JsonObject:
    number = 1 + sum(line.count(b"\n") + 1 for line in lines[: edit.position] if line is not None)
    removed, added = (list(map(hide, _texts(line))) for line in (edit.instead, lines[edit.position]))
    return {"file": shown(edit.path), "line": number, "removed": removed, "added": added}


def _texts(line: bytes | None) -> list[str]:
    if line is None:
        return []
    return ["(binary data)"] if b"\0" in line else line.decode("utf-8-sig", "replace").splitlines() or [""]


def _causes(blame: Blame[Edit], culprits: list[list[JsonObject]]) -> Iterator[Block]:
    for group, (_, proof) in zip(culprits, blame.causes, strict=True):
        yield Code(
            "\n".join(
                f"{each['file']}:{each['line']}  {sign} {text}"
                for each in group
                for sign, key in (("-", "removed"), ("+", "added"))
                for text in each[key]
            )
        )
        it, lead = ("it", "") if len(group) == 1 else ("them", "These harm only together, or do not run apart. ")
        yield Paragraph(f"{lead}With {it}: {_of(proof.with_them)} passed. Without {it}: {_of(proof.without)}.")


def _why_none(first: Proof, since: str, obstacle: str) -> str:
    old, now = first.without, first.with_them
    counts = f"{_of(now)} trials passed today, and {_of(old)} at {since}."
    if not (old.trials and now.trials):
        return f"the version {f'at {since}' if now.trials else 'of today'} gives no evidence: {clip(obstacle, 2000)}"
    if old.rate < 0.5:
        return f"the old version fails too. {counts} The model or the case has changed, or the cause is older."
    why = "the case does not fail reliably" if old.rate - now.rate < 0.3 else "fresh trials proved no change guilty"
    return f"{why}. {counts}"


def _of(counts: Counts) -> str:
    return f"{counts.passes} of {counts.trials}"
