"""`aes mutate --prompt`: which cases notice each line of a prompt. The search is `gate.culprits.find_needed`."""

import asyncio
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from aes.commands.experiment import Edit, Experiment
from aes.commands.offline import left_out_json, replay_fresh
from aes.commands.options import Flags, say
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import agent_requests
from aes.core.files import read_text, shown
from aes.core.result import CaseResult, Source, tally
from aes.core.text import JsonObject, count, walk
from aes.gate.culprits import find_needed
from aes.report.document import Block, Bullets, Cell, Document, Heading, Level, Paragraph, Table, titled_list
from aes.report.wording import case_name, one_line, percent
from aes.runner.case import CaseRun
from aes.runner.session import Session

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


async def score_prompt(flags: Flags, session: Session, cases: list[Case]) -> tuple[Document, list[CaseResult]]:
    """Take out each line of the files that the passing cases send. Return the report, and the cases that are not fresh.

    Raises `AesError` for a file with no such line.
    """
    files = {path.resolve(): read_text(path).encode().split(b"\n") for path in flags["prompts"]}
    fresh, left_out = await replay_fresh(
        session, cases, lambda case, run: (case, replace(run, attempts=()), dict(_removals(files, _sent(run))))
    )
    passing = [(case, run, held) for case, run, held in fresh if run.result.passed and held]
    texts = {edit: text for _, _, held in passing for edit, text in held.items()}
    for path in files.keys() - {edit.path for edit in texts}:
        raise AesError(f"no passing case's recorded requests hold a line of {shown(path)}. Name the prompt's file.")
    experiment = Experiment(session, files, flags)
    plan = [(run.recording, 3 * len(held).bit_length() + 2) for _, run, held in passing]
    forecast = f"Taking out {count(len(texts), 'line')} for {count(len(plan), 'case')}: {experiment.forecast(plan)}"
    noticed: Counter[Edit] = Counter()
    needs: dict[str, dict[Edit, bool | None]] = {case_name(case.key): {} for case, _, _ in passing}
    at_once = asyncio.Semaphore(session.settings.concurrency)

    async def search(case: Case, run: CaseRun, removals: Iterable[Edit]) -> None:
        trial = partial(experiment.trial, case, run.recording, Source.LIVE, None)
        async with at_once:  # More takes would prove a fall that came of the model's changing since.
            needs[case_name(case.key)] = await find_needed(trial, list(removals), tally(run.result.trials[:3]), noticed)

    if not flags["dry_run"]:
        say(flags, session, forecast)
        async with experiment.running(2 * len(plan), sum(trials for _, trials in plan)):
            await asyncio.gather(*itertools.starmap(search, passing))
    lines: list[JsonObject] = [
        {
            "file": shown(edit.path),
            "line": edit.position + 1,
            "text": experiment.hide(texts[edit]),
            "tokens": math.ceil(len(texts[edit].encode()) / _BYTES_IN_A_TOKEN),
            "noticed_by": [name for name in needs if needs[name].get(edit)],
            "undecided_by": [name for name in needs if needs[name].get(edit, False) is None],
        }
        for edit in sorted(texts, key=lambda edit: (edit.path, edit.position))
    ]
    failing = [run.result for _, run, _ in fresh if not run.result.passed]
    data = {
        "schema": 1,
        "score": None if flags["dry_run"] else len(+noticed) / len(lines),
        "trials": len(experiment.runs),
        "lines": lines,
        "left_out": left_out_json([*left_out, *failing]),
    }
    document = (
        Document("aes mutate", forecast, Level.PLAIN, [Bullets(list(map(_item, lines)))])
        if flags["dry_run"]
        else _describe(lines, experiment)
    )
    blocks = titled_list("Left out, as they do not pass", [case_name(case.key) for case in failing])
    return replace(document, blocks=[*document.blocks, *blocks], data=data), left_out


def _sent(run: CaseRun) -> str:
    """Return the lines of what a replay sent to models, each as `_plain` gives it and between line breaks."""
    requests = agent_requests(exchange for attempt in run.attempts for exchange in attempt.log.exchanges)
    texts = {text for request in requests if request.api for _, text in walk(request.body) if isinstance(text, str)}
    return "\n".join(["", *(_plain(line) for text in texts for line in text.splitlines() if line.strip()), ""])


def _plain(text: str) -> str:
    """Return text without the escapes and spacing in which a source file and a request may differ."""
    return " ".join(re.sub(r"\\[nt]", " ", text).replace("\\", "").split())


def _removals(files: Mapping[Path, list[bytes]], sent: str) -> Iterator[tuple[Edit, str]]:
    """For each line that holds some of what was sent: the edit that takes that out and no syntax, and that text."""
    flowing = sent.replace("\n", " ")
    for path, position, line in ((file, at, raw.decode()) for file in files for at, raw in enumerate(files[file])):
        for pattern, filler in _PLACES.items():
            spans = [match.span(match.lastindex or 0) for match in re.finditer(pattern, line)]
            is_a_line = filler is None and re.search(r"\w", line) and f"\n{_plain(line)}\n" in sent
            if held := [(start, end) for start, end in spans if is_a_line or _is_among(line[start:end], flowing)]:
                edges = [0, *itertools.chain(*held), len(line)]
                rest = (filler or "").join(line[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
                text = line.strip() if filler is None else " ".join(line[start:end] for start, end in held)
                yield Edit(path, position, None if filler is None and len(files[path]) > 1 else rest.encode()), text
                break


def _is_among(text: str, sent: str) -> bool:
    """Whether text was sent, whatever filled its placeholders. A lone word may be a name in the code, so it is not."""
    pieces = list(map(_plain, _PLACEHOLDER.split(text)))
    words = re.findall(r"[^\s\w]*\w\S*", " ".join(pieces))
    return (len(words) > 1 or not "".join(words).isascii()) and all(piece in sent for piece in pieces)


def _describe(lines: list[JsonObject], experiment: Experiment) -> Document:
    """Describe the lines. The level is `BAD` where `--max-cost` left some undecided, or where all are."""
    undecided = [line for line in lines if line["undecided_by"] and not line["noticed_by"]]
    unnoticed = [line for line in lines if not (line["noticed_by"] or line["undecided_by"])]
    tokens = count(sum(line["tokens"] for line in unnoticed), "token")
    blocks: list[Block] = [
        *titled_list(
            f"No case notices {count(len(unnoticed), 'line')}, of about {tokens} in each call",
            list(map(_item, unnoticed)),
            Level.WARN,
        ),
        *titled_list(f"{count(len(undecided), 'line')} undecided", list(map(_item, undecided)), Level.WARN),
        *titled_list(
            "The last version with no evidence", [experiment.obstacle] if undecided and experiment.obstacle else []
        ),
        Heading("The cases that notice each line"),
        Table(["line", "text", "noticed by"], list(map(_row, lines))),
        Paragraph(experiment.bill()),
    ]
    noticed = len(lines) - len(undecided) - len(unnoticed)
    conclusion = f"Some case notices {noticed:,} of {count(len(lines), 'line')}: {percent(noticed / len(lines))}."
    if undecided == lines or (undecided and experiment.ledger.over_budget):
        return Document("aes mutate", f"{conclusion} Red: {len(undecided):,} could not be tried.", Level.BAD, blocks)
    return Document("aes mutate", conclusion, Level.GOOD if noticed == len(lines) else Level.WARN, blocks)


def _item(line: JsonObject) -> str:
    return f"{line['file']}:{line['line']} ({count(line['tokens'], 'token')}): {one_line(line['text'])}"


def _row(line: JsonObject) -> list[str | Cell]:
    lack = Cell("undecided" if line["undecided_by"] else "no case", Level.WARN)
    return [f"{line['file']}:{line['line']}", line["text"], ", ".join(line["noticed_by"]) or lack]
