"""`aes faults`: replays cases with injected faults, and reports how the agent reacts.

The flags, the choice of faults and the report are here. `trials` tries one fault, which `policy` injects.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import click
from msgspec.structs import replace

from aes.commands.faults.policy import FaultKind, FaultOutcome, Injection, injections_at, patch_sleeps
from aes.commands.faults.trials import FaultResult, FaultTrial, Replayed, keep_best_take
from aes.commands.offline import left_out_json, replay_fresh, study_offline, with_left_out
from aes.commands.options import Flags, document_options, emit, offline_options, say
from aes.core.case import Case
from aes.core.errors import AesError, suggestion
from aes.core.result import Key
from aes.core.text import JsonObject, count
from aes.recording.drift import describe
from aes.report.document import (
    Block,
    Bullets,
    Cell,
    Code,
    Document,
    Heading,
    Level,
    Paragraph,
    Rows,
    Table,
    titled_list,
)
from aes.report.trials import find_case
from aes.report.wording import case_name, one_line
from aes.runner.session import Session

_TRIES_FOR_EACH_PLACE = 3
_NOTICE = (
    "Your agent now runs many times, and so does each tool that is not marked with @aes.tool or in recorded_tools."
)
_HARMLESS = {FaultOutcome.RECOVERED: Level.GOOD, FaultOutcome.UNRECORDED: Level.PLAIN}
_IN_WORDS = {
    FaultKind.RATE_LIMIT: "a 429 on call {call}",
    FaultKind.SERVER_ERROR: "a 500 on call {call}",
    FaultKind.TIMEOUT: "a timeout on call {call}",
    FaultKind.DROPPED_CONNECTION: "a dropped connection on call {call}",
    FaultKind.CUT_STREAM: "a cut stream on call {call}",
    FaultKind.EMPTY_ANSWER: "an empty answer on call {call}",
    FaultKind.BAD_ARGUMENTS: "tool arguments that are not JSON on call {call}",
    FaultKind.UNKNOWN_TOOL: "a call of an unknown tool on call {call}",
    FaultKind.PROVIDER_DOWN: "the provider went down at call {call}",
    FaultKind.TOOL_ERROR: "an exception from {subject}",
    FaultKind.HTTP_ERROR: "a 500 from {subject}",
}


def _outcomes(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> set[FaultOutcome]:
    known = [outcome for outcome in FaultOutcome if outcome is not FaultOutcome.RECOVERED]
    names = " ".join(texts).lower().replace(",", " ").split()
    if names == ["none"]:
        return set()
    for name in names or [""]:
        if name not in known:
            raise click.BadParameter(f'"{name}" is no outcome to fail on. {suggestion(name, known)}')
    return set(map(FaultOutcome, names))


@click.command("faults")
@offline_options
@click.option("--all", "everywhere", is_flag=True, help="Break every recorded call, not a few for each place.")
@click.option(
    "--fail-on",
    multiple=True,
    default=["hung,repeated"],
    callback=_outcomes,
    metavar="OUTCOMES",
    help="Exit with 1 for these, or for none.  [default: hung,repeated]",
)
@click.option("--case", metavar="SUITE/ID", help="Only the case with exactly this name.")
@click.option(
    "--fault",
    "kinds",
    multiple=True,
    type=click.Choice([kind.value for kind in FaultKind], case_sensitive=False),
    metavar="KIND",
    help=f"Only this fault: {', '.join(FaultKind)}. May repeat.",
)
@click.option("--call", type=click.IntRange(1), metavar="N", help="Only break each case's Nth call.")
@click.option("--pdb", "debug", is_flag=True, help="One trial at a time. Debug where the agent goes wrong.")
@document_options
def command(**flags: Any) -> int:
    """Find out what the agent does when a model call, a tool or a request fails.

    Each case is replayed many times, with one fault in each. No model is called, and nothing is stored.
    Tools that are not marked really run each time. --call counts model calls, calls of marked tools and other
    requests each from 1.
    """
    patch_sleeps()
    return emit(study_offline(flags, partial(_try_faults, flags)), flags)


async def _try_faults(flags: Flags, session: Session, cases: list[Case]) -> Document:
    """Replay the cases with each fault that the flags choose. The level is `BAD` for an outcome in `--fail-on`.

    Raises `AesError` for a mistake, and where there is nothing to break.
    """
    if flags["case"] is not None:
        cases = [find_case(cases, flags["case"], "--case: the project", "aes run --verbose")]
    fresh, left_out = await replay_fresh(session, cases, keep_best_take)
    work, calls_passed_over = _choose_faults(fresh, flags)
    say(flags, session, _NOTICE)
    results: list[FaultResult | None] = [None] * len(work)

    async def handle(index: int) -> None:
        results[index] = await FaultTrial(session, *work[index]).run()

    await session.for_each(range(len(work)), handle)
    tried = _with_lines(list(filter(None, results)))
    if not tried:
        raise AesError("these cases fail in the same way with a fault as without, which shows nothing. See: aes run")

    outcomes = Counter(each.outcome for each in tried)
    figures = ", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in FaultOutcome if outcomes[outcome])
    conclusion = f"{count(len(tried), 'fault')} in {_cases(tried)}: {figures}."
    levels = dict.fromkeys(FaultOutcome, Level.WARN) | _HARMLESS | dict.fromkeys(flags["fail_on"], Level.BAD)
    not_tried = _not_tried(fresh, calls_passed_over, len(work) - len(tried))
    blocks = [_table(tried, levels), *_findings(tried, levels, flags), *not_tried]
    faults: dict[Key, list[JsonObject]] = {each.case.key: [] for each in fresh}
    for each in tried:
        faults[each.case.key].append(_fault_json(each, flags))
    data = {
        "schema": 1,
        "outcomes": {outcome: outcomes[outcome] for outcome in FaultOutcome},
        "cases": [{"suite": suite, "id": name, "faults": own} for (suite, name), own in faults.items()],
        "left_out": left_out_json(left_out),
    }
    level = Level.GOOD if set(outcomes) == {FaultOutcome.RECOVERED} else Level.WARN
    if outcomes.keys() & flags["fail_on"]:
        level = Level.BAD
    return with_left_out(Document("aes faults", conclusion, level, blocks, data=data), left_out)


def _choose_faults(fresh: list[Replayed], flags: Flags) -> tuple[list[tuple[Replayed, Injection]], int]:
    """Return the faults to try, and how many calls are left out as their place has been tried often enough."""
    if not any(each.targets for each in fresh):
        raise AesError(
            "these recordings hold no model call, marked tool or HTTP request to break. "
            "An agent whose answers alone are recorded does not run in replay."
        )
    kinds = flags["kinds"] or list(FaultKind)
    tries: Counter[Hashable] = Counter()
    work = []
    passed_over = 0
    # Only a case that passes can show a recovery.
    for replayed in sorted(fresh, key=lambda each: not each.passes):
        for target in replayed.targets:
            place = (replayed.case.agent, target.place)
            tries[place] += 1
            if tries[place] > _TRIES_FOR_EACH_PLACE and not (flags["everywhere"] or flags["call"]):
                passed_over += 1
            elif flags["call"] in (None, target.number):
                work += [(replayed, injection) for injection in injections_at(target) if injection.kind in kinds]
    if not work:
        raise AesError("no recorded call of these cases fits --fault and --call. Leave them out to see what does.")
    return work, passed_over


def _with_lines(tried: list[FaultResult]) -> list[FaultResult]:
    """Give a fault with no line of the agent's the line that another fault of the same call showed."""
    lines = {id(each.target): each.line for each in reversed(tried) if each.line}
    return [replace(each, line=each.line or lines.get(id(each.target), "")) for each in tried]


def _fault_json(tried: FaultResult, flags: Flags) -> JsonObject:
    return {
        "kind": tried.kind,
        "call": tried.target.number,
        "outcome": tried.outcome,
        "reason": _headline(tried) + _detail(tried) if tried.what else "",
        "place": tried.line or None,
        "replay": _command(tried, flags),
    }


def _cases(faults: Sequence[FaultResult]) -> str:
    return count(len({tried.case.key for tried in faults}), "case")


def _table(faults: list[FaultResult], levels: Mapping[FaultOutcome, Level]) -> Table:
    numbers = Counter((tried.kind, tried.outcome) for tried in faults)
    columns = list(reversed(FaultOutcome))

    def cell(kind: FaultKind, outcome: FaultOutcome) -> Cell:
        number = numbers[kind, outcome]
        return Cell(f"{number:,}", levels[outcome]) if number else Cell("-")

    kinds = [kind for kind in FaultKind if any(numbers[kind, outcome] for outcome in columns)]
    rows: Rows = [[kind, *(cell(kind, outcome) for outcome in columns)] for kind in kinds]
    return Table(["fault", *columns], rows)


def _findings(faults: list[FaultResult], levels: Mapping[FaultOutcome, Level], flags: Flags) -> Iterator[Block]:
    """Yield the blocks for each distinct reaction of the agent at one line, whichever faults and cases caused it."""
    groups: dict[tuple[FaultOutcome, str, str], list[FaultResult]] = defaultdict(list)
    for tried in faults:
        if tried.what:
            groups[tried.outcome, tried.line, tried.what].append(tried)
    order = sorted(FaultOutcome, key=lambda outcome: levels[outcome] is not Level.BAD)
    for outcome, line, what in sorted(groups, key=lambda key: order.index(key[0])):
        first, *others = groups[outcome, line, what]
        place = f" ({line})" if line else ""
        yield Heading(f"{outcome}: {_headline(first)}{place}", levels[outcome])
        sentences = [f"In {case_name(first.case.key)}{_detail(first) or '.'}"]
        if others:
            kinds = ", ".join(dict.fromkeys(tried.kind for tried in others))
            sentences.append(f"The same after {count(len(others), 'other fault')} in {_cases(others)}: {kinds}.")
        yield Bullets(sentences)
        yield Code(_command(first, flags), "sh")
    if groups:
        yield Paragraph("Each command replays just that fault. Add `--pdb` to debug it.")


def _headline(tried: FaultResult) -> str:
    subject = describe(tried.target.exchange.request).removeprefix("a call of ")
    return f"{tried.what} after {_IN_WORDS[tried.kind].format(call=tried.target.number, subject=subject)}"


def _detail(tried: FaultResult) -> str:
    return tried.detail and f": {one_line(tried.detail)}"


def _command(tried: FaultResult, flags: Flags) -> str:
    """Return the command that replays one fault, with the flags that find its case and run it in the same way."""
    words = ["aes", "faults", *flags["paths"]]
    for name in filter(flags.get, ("agent", "timeout")):
        words += [f"--{name}", flags[name]]
    words += ["--case", case_name(tried.case.key), "--fault", tried.kind, "--call", tried.target.number]
    return shlex.join(map(str, words))


def _not_tried(fresh: list[Replayed], calls_passed_over: int, inconclusive: int) -> Iterator[Block]:
    if calls_passed_over:
        yield Paragraph(
            f"Each place in the agent's work was tried up to {_TRIES_FOR_EACH_PLACE} times, which leaves out "
            f"{count(calls_passed_over, 'recorded call')}. `--all` tries them too."
        )
    if inconclusive:
        yield Paragraph(f"Left out: {count(inconclusive, 'fault')} in cases that fail in the same way without one.")
    names = [case_name(each.case.key) for each in fresh if not each.targets]
    yield from titled_list(f"{count(len(names), 'case')} not tried, having no recorded call to break", names)
