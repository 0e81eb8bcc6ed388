"""`aes mutate --prompt`: which cases notice each line of a prompt. The search is `gate.culprits.find_needed`."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from msgspec import Struct

from aes.commands.experiment import Edit, Experiment
from aes.commands.offline import left_out_json, replay_fresh
from aes.commands.options import Flags
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import agent_requests
from aes.core.files import read_text, shown
from aes.core.result import CaseResult, Source
from aes.core.text import JsonObject, count, walk
from aes.gate.culprits import find_needed
from aes.report.document import Block, Cell, Document, Heading, Level, Paragraph, Table, titled_list
from aes.report.wording import case_name, one_line, percent
from aes.runner.case import CaseRun
from aes.runner.session import Session
from aes.runner.warm import note_libraries

_PLACES = {
    r"^\s*(?:- )?(.+)": None,  # A whole line, or an item of a YAML list. The line goes.
    r"""(?:"{3}|'{3}|["'`])(.+)""": "",  # The first line of a string.
    r"""^(.+?)(?:"{3}|'{3}|`[^`]*$|["']\s*$)""": "",  # Its last line.
    r"""(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|`([^`]*)`)""": "",
    r"^[\s\w-]+: +(.+)": '""',  # A YAML value.
    r"(?:^|%\})((?:(?!\{%).)*)": "",  # Between a template's tags.
}
"""Where a line of a file may hold a prompt's text, in the order that they are tried, and what replaces that text."""
_PLACEHOLDER = re.compile(r"\{\{.*?\}\}|\$?\{(?!%).*?\}|%(?:\(\w+\))?[sd]|\$[a-zA-Z_]\w*")
_BYTES_IN_A_TOKEN = 4


class _Sent(Struct, frozen=True):
    """A case's replay, and the distinct lines of its requests, as `_plain` gives them."""

    case: Case
    run: CaseRun
    text: str


class _Line(Struct):
    """A line of the prompt, as the JSON report has it."""

    file: str
    line: int
    text: str
    tokens: int
    noticed_by: list[str] = []
    undecided_by: list[str] = []


async def score_prompt(flags: Flags, session: Session, cases: list[Case]) -> tuple[Document, list[CaseResult]]:
    """Take out each line of the files that the passing cases send. Return the report, and the cases that are not fresh.

    Raises `AesError` for a file with no such line.
    """
    fresh, left_out = await replay_fresh(session, cases, _keep)
    passing = [each for each in fresh if each.run.result.passed]
    files = {path.resolve(): read_text(path).encode().split(b"\n") for path in flags["prompts"]}
    lines: dict[Edit, _Line] = {}
    experiment = Experiment(session, files, flags)
    removals: dict[str, dict[Edit, str]] = {each.text: {} for each in passing}
    for path, content in files.items():
        for sent, held in removals.items():
            held.update(_removals(path, content, sent))
        found = {edit: text for held in removals.values() for edit, text in held.items() if edit.path == path}
        if not found:
            raise AesError(f"no passing case's recorded requests hold a line of {shown(path)}. Name the prompt's file.")
        for edit in sorted(found, key=lambda edit: edit.position):
            tokens = -(-len(found[edit].encode()) // _BYTES_IN_A_TOKEN)
            lines[edit] = _Line(shown(path), edit.position + 1, experiment.hide(found[edit]), tokens)

    plan = [(each.run.recording, 3 * len(held).bit_length() + 2) for each in passing if (held := removals[each.text])]
    forecast = experiment.announce(f"Taking out {count(len(lines), 'line')} for {count(len(plan), 'case')}", plan)
    trials = sum(number for _, number in plan)
    if flags["dry_run"]:
        data: JsonObject = {
            "schema": 1,
            "score": None,
            "trials": 0,
            "expected_trials": trials,
            "lines": list(lines.values()),
        }
        blocks: list[Block] = [Table(["line", "tokens", "text"], list(map(_row, lines.values())))]
        return Document("aes mutate", forecast, Level.PLAIN, blocks, data=data), left_out
    noticed: Counter[Edit] = Counter()
    at_once = asyncio.Semaphore(session.settings.concurrency)

    async def search(each: _Sent) -> None:
        trial = partial(experiment.count, each.case, each.run.recording, Source.LIVE, None)
        async with at_once:
            needs = await find_needed(trial, list(removals[each.text]), each.run.result.counts, noticed)
        for edit in needs.noticed:
            lines[edit].noticed_by = sorted([*lines[edit].noticed_by, case_name(each.case.key)])
        for edit in needs.undecided:
            lines[edit].undecided_by = sorted([*lines[edit].undecided_by, case_name(each.case.key)])

    note_libraries(session.settings.root)
    async with experiment.running(2 * len(plan), trials):
        await asyncio.gather(*map(search, passing))
    failing = [each.run.result for each in fresh if not each.run.result.passed]
    score = len(noticed) / len(lines)
    data = {"schema": 1, "score": score, "trials": experiment.trials, "lines": list(lines.values())}
    data["left_out"] = left_out_json([*left_out, *failing])
    conclusion = f"Some case notices {len(noticed):,} of {count(len(lines), 'line')}: {percent(score)}."
    names = [case_name(case.key) for case in failing]
    blocks = [*_findings(list(lines.values()), experiment), *titled_list("Left out, as they do not pass", names)]
    level = Level.GOOD if score == 1 else Level.WARN
    undecided = sum(bool(line.undecided_by and not line.noticed_by) for line in lines.values())
    if undecided == len(lines) or (undecided and session.resources.ledger.over_budget):
        conclusion, level = f"{conclusion} Red: {undecided:,} could not be tried.", Level.BAD
    return Document("aes mutate", conclusion, level, blocks, data=data), left_out


def _keep(case: Case, run: CaseRun) -> _Sent:
    requests = agent_requests(exchange for attempt in run.attempts for exchange in attempt.log.exchanges)
    texts = {text for request in requests if request.api for _, text in walk(request.body) if isinstance(text, str)}
    lines = "\n".join(_plain(line) for text in texts for line in text.splitlines() if line.strip())
    return _Sent(case, CaseRun(run.result, recording=run.recording), f"\n{lines}\n")


def _plain(text: str) -> str:
    """Return text without the escapes and spacing in which a source file and a request may differ."""
    return " ".join(re.sub(r"\\[nt]", " ", text).replace("\\", "").split())


def _removals(path: Path, content: list[bytes], sent: str) -> Iterator[tuple[Edit, str]]:
    """For each line that holds some of what was sent: the edit that takes that out and no syntax, and that text."""
    flowing = sent.replace("\n", " ")
    for position, line in enumerate(map(bytes.decode, content)):
        for pattern, filler in _PLACES.items():
            spans = [match.span(match.lastindex or 0) for match in re.finditer(pattern, line)]
            is_a_line = filler is None and re.search(r"\w", line) and f"\n{_plain(line)}\n" in sent
            if held := [(start, end) for start, end in spans if is_a_line or _is_among(line[start:end], flowing)]:
                rest = line
                for start, end in reversed(held):
                    rest = rest[:start] + (filler or "") + rest[end:]
                text = line.strip() if filler is None else " ".join(line[start:end] for start, end in held)
                yield Edit(path, position, None if filler is None and len(content) > 1 else rest.encode()), text
                break


def _is_among(text: str, sent: str) -> bool:
    """Whether text was sent, whatever filled its placeholders. A lone word may be a name in the code, so it is not."""
    pieces = list(map(_plain, _PLACEHOLDER.split(text)))
    words = re.findall(r"[^\s\w]*\w\S*", " ".join(pieces))
    return (len(words) > 1 or not "".join(words).isascii()) and all(piece in sent for piece in pieces)


def _row(line: _Line) -> list[str | Cell]:
    return [f"{line.file}:{line.line}", str(line.tokens), line.text]


def _findings(lines: list[_Line], experiment: Experiment) -> Iterator[Block]:
    unnoticed = [line for line in lines if not (line.noticed_by or line.undecided_by)]
    undecided = [line for line in lines if line.undecided_by and not line.noticed_by]
    tokens = count(sum(line.tokens for line in unnoticed), "token")
    for some, heading in (
        (unnoticed, f"No case notices {count(len(unnoticed), 'line')}, of about {tokens} in each call"),
        (undecided, f"{count(len(undecided), 'line')} undecided, and not counted as noticed"),
    ):
        items = [f"{line.file}:{line.line} ({count(line.tokens, 'token')}): {one_line(line.text)}" for line in some]
        yield from titled_list(heading, items, Level.WARN)
    if undecided and experiment.obstacle:
        yield Paragraph(f"The last trial that gave no evidence: {one_line(experiment.obstacle)}")
    yield Heading("The cases that notice each line")
    yield Table(["line", "tokens", "text", "noticed by"], [[*_row(line), _noticed_by(line)] for line in lines])
    yield Paragraph(experiment.bill())


def _noticed_by(line: _Line) -> Cell:
    lack = "undecided" if line.undecided_by else "no case"
    return Cell(", ".join(line.noticed_by) or lack, Level.GOOD if line.noticed_by else Level.WARN)
