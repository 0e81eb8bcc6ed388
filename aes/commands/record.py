"""`aes record`: a run that saves its takes, and the forecast of what it would do (`--dry-run`)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import replace

from aes.commands.options import Flags, echo, read_settings, run_options
from aes.commands.recordings import Renames, prunable, remove, why_not_to_prune
from aes.commands.running import run_and_report, select_with_baseline
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.files import as_if_written, shown
from aes.core.result import Drift, Key, Source
from aes.core.text import count
from aes.gate.decision import INTERRUPTED, exit_code
from aes.gate.noise import rerun_budget
from aes.gate.summary import mean
from aes.recording.take import Take
from aes.report.wording import case_names
from aes.runner.options import Renewal, SessionOptions
from aes.runner.record.merging import joined_files
from aes.runner.record.plan import RecordingPlan, TakeAction
from aes.runner.record.recorder import CaseRecorder
from aes.runner.session import Session
from aes.settings import Settings

_MOST_NAMES = 5
max_cost_option = click.option(
    "--max-cost",
    type=click.FloatRange(min=0),
    metavar="DOLLARS",
    help="Start no trial after this is spent, or after a call with no known price.",
)


@click.command("record")
@click.option("--all", "everything", is_flag=True, help="Record every case afresh.")
@click.option("--refresh", is_flag=True, help="Run everything live; replace only what is stale, moved or old.")
@click.option("--dry-run", is_flag=True, help="Say what is stale, why, and about what it will cost. Exits 1 if any is.")
@click.option("--prune", is_flag=True, help="Also remove the recordings of deleted cases, if the run is green.")
@click.option(
    "--reuse-tools", is_flag=True, help="Call only models. Marked tools and services answer from the old takes."
)
@click.option("--no-verify", is_flag=True, help="Skip the check replay of each new take.")
@max_cost_option
@run_options
def command(
    everything: bool,
    refresh: bool,
    dry_run: bool,
    prune: bool,
    reuse_tools: bool,
    no_verify: bool,
    max_cost: float | None,
    **flags: Any,
) -> int:
    """Record what is missing or stale, and judge it. A green run updates the baseline."""
    if everything and refresh:
        raise click.UsageError("Give --all or --refresh, not both.")
    settings = read_settings(flags)
    renewal = Renewal.STALE
    if everything or refresh:
        renewal = Renewal.ALL if everything else Renewal.REFRESH
    options = SessionOptions(
        settings, Source.RECORD, renewal=renewal, verify=not no_verify, reuse_tools=reuse_tools, max_cost=max_cost
    )
    if dry_run:
        return _dry_run(options, flags, prune=prune)
    code = run_and_report(options, flags)
    if prune and code != INTERRUPTED:
        _prune(settings, flags["paths"], is_green=code == 0)
    return code


def _prune(settings: Settings, paths: Sequence[Path], *, is_green: bool) -> None:
    """Remove the recordings of deleted cases. After a red run, one may be the only good one of a renamed case."""
    reason = why_not_to_prune(settings) if is_green else "the run is red. Prune again once it is green."
    if reason:
        echo(f"Nothing was pruned: {reason}", err=True)
        return
    for path in prunable(settings, paths):
        remove(path)
        echo(f"Removed {shown(path)}: its case is gone.", err=True)


class Estimate(Struct, frozen=True):
    """Model calls and dollars, if the model answers at the length it did before. None is unknown."""

    calls: float | None = 0.0
    cost: float | None = 0.0

    def __add__(self, other: "Estimate") -> "Estimate":
        calls = None if self.calls is None or other.calls is None else self.calls + other.calls
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        return Estimate(calls, cost)

    def __str__(self) -> str:
        size = "an unknown number of model calls"
        if self.calls is not None:
            size = f"about {count(round(self.calls), 'model call')}"
        price = "at an unknown cost" if self.cost is None else f"for about ${self.cost:.4f}"
        return f"{size}, {price}"


class _Forecast(Struct, frozen=True):
    """What `aes record` would do with one case."""

    plan: RecordingPlan
    may_be_rerun: bool
    old_takes: Sequence[Estimate] = ()
    """What each took."""
    matched: Sequence[int] = ()
    """For each take that was replayed, how many of its model calls still match."""

    def new_take(self, usual: Estimate) -> Estimate:
        """Estimate one whole take. `usual` is the project's mean, for a case that has no take of its own."""
        return mean_of(self.old_takes) if self.old_takes else usual

    def total(self, usual: Estimate) -> Estimate:
        """Estimate the whole plan."""
        total = Estimate()
        for position, action in enumerate(self.plan.actions):
            if action is TakeAction.AFRESH:
                total += self.new_take(usual)
            elif action is not TakeAction.KEEP:
                old = self.old_takes[position]
                calls = max((old.calls or 0) - self.matched[position], 1)
                total += Estimate(calls, None if old.cost is None else old.cost * calls / (old.calls or 1))
        return total


def _dry_run(options: SessionOptions, flags: Flags, *, prune: bool) -> int:
    """Print what would be recorded, and return the exit code. The session only replays."""
    joined = list(joined_files(options.settings))
    as_joined = as_if_written({file.path: file.text for file in joined})
    with as_joined, Session(replace(options, source=Source.REPLAY)) as session:
        loaded = session.load(flags["paths"])
        renames = Renames(session, loaded, flags["paths"])
        cases = [case for case in select_with_baseline(session, loaded, flags).cases if not case.skip]
        on_disk = {case.key: renames.as_on_disk(case) for case in cases}
        session.prepare(list(on_disk.values()))
        session.tune_interpreter()
        forecasts: dict[Key, _Forecast] = {}

        async def add_forecast(case: Case) -> None:
            forecasts[case.key] = await _forecast(session, case, on_disk[case.key])

        session.complete(session.for_each(cases, add_forecast))
    usual = mean_of([take for each in forecasts.values() for take in each.old_takes])
    to_record = {case.key: forecasts[case.key] for case in cases if forecasts[case.key].plan.reasons}
    notes = [file.note for file in joined if file.note] + renames.notes
    lines = [*notes, *_forecast_lines(to_record, usual, len(cases), options)]
    if prune and (reason := why_not_to_prune(options.settings, forecasts.keys())):
        lines.append(f"Nothing would be pruned: {reason}")
    elif prune:
        orphans = prunable(options.settings, flags["paths"])
        lines += [f"Would remove {shown(path)}." for path in orphans if path not in renames.moved_files]
    echo(*lines)
    return exit_code(bool(to_record or notes))


async def _forecast(session: Session, case: Case, as_on_disk: Case) -> _Forecast:
    may_be_rerun = session.options.may_rerun and session.options.baseline_entry(as_on_disk.key) is not None
    try:
        recorder = CaseRecorder(session.resources, as_on_disk, session.resources.planner.plan(case))
    except AesError as error:
        return _Forecast(RecordingPlan((), (Drift(str(error)),)), may_be_rerun)
    plan = await recorder.plan()
    if as_on_disk.key != case.key:
        plan = replace(plan, reasons=(Drift("it was renamed"), *plan.reasons))
    matched = [trial.usage.calls + trial.judge_usage.calls + trial.simulator_usage.calls for trial in recorder.replayed]
    return _Forecast(plan, may_be_rerun, [spent_on(take) for take in recorder.old_takes], matched)


def _forecast_lines(
    to_record: dict[Key, _Forecast], usual: Estimate, cases: int, options: SessionOptions
) -> Iterator[str]:
    if not to_record:
        yield f"Nothing to record: {count(cases, 'case')} fresh."
        return
    causes: dict[Drift, list[Key]] = defaultdict(list)
    for key, forecast in to_record.items():
        for drift in forecast.plan.reasons:
            causes[Drift(drift.cause, drift.lines)].append(key)
    for drift, keys in causes.items():
        yield f"{count(len(keys), 'case')} to record: {drift.cause.removesuffix('.')}."
        yield from (f"  {line}" for line in drift.lines)
        yield f"  {case_names(keys, _MOST_NAMES)}"
    total = sum((forecast.total(usual) for forecast in to_record.values()), Estimate())
    yield f"Recording {len(to_record):,} of {count(cases, 'case')} would take {total}."

    rerun = [forecast for forecast in to_record.values() if forecast.may_be_rerun]
    if trials := min(len(rerun) * options.settings.confirm, rerun_budget(cases, options.settings.confirm)):
        at_worst = sum([mean_of([forecast.new_take(usual) for forecast in rerun])] * trials, Estimate())
        # Under --all, counts that are carried over hold a fall that no rerun has cleared.
        sure = sum(each.plan.confirms or (options.renewal is Renewal.ALL and bool(each.plan.carried)) for each in rerun)
        who = f"{count(sure, 'case')} will need" if sure else "A case that passes less than in the baseline needs"
        yield f"{who} confirmation trials as well: at most {trials:,} in all, with {at_worst}."
        yield "A stale case may need as many trials of the old agent."
    yield "No model was called, and no recording was written. The agent was replayed, so unmarked tools ran."


def spent_on(take: Take) -> Estimate:
    return sum((Estimate(1, exchange.cost) for exchange in take.exchanges if exchange.billed), Estimate())


def mean_of(takes: Sequence[Estimate]) -> Estimate:
    return Estimate(mean([take.calls for take in takes]), mean([take.cost for take in takes]))
