"""`aes record --dry-run`: each case's recording plan, and about what it would cost."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from aes.commands.inventory import Renames
from aes.commands.launch import RunRequest
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.files import as_if_written
from aes.core.result import Drift, Key, Source, Trial
from aes.gate.noise import rerun_budget
from aes.gate.summary import mean
from aes.recording.take import Take
from aes.runner.options import Renewal, SessionOptions
from aes.runner.record.merging import joined_files
from aes.runner.record.plan import RecordingPlan, TakeAction
from aes.runner.record.recorder import CaseRecorder
from aes.runner.selection import select_cases
from aes.runner.session import Session


class Estimate(Struct, frozen=True):
    """Model calls and dollars, if the model answers at the length it did before. None is unknown."""

    calls: float | None = 0.0
    cost: float | None = 0.0

    def __add__(self, other: "Estimate") -> "Estimate":
        calls = None if self.calls is None or other.calls is None else self.calls + other.calls
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        return Estimate(calls, cost)


class Need(Struct, frozen=True):
    """A case to record."""

    key: Key
    reasons: tuple[Drift, ...]
    estimate: Estimate
    rerun: Estimate | None = None
    """One rerun, for a case that will get some or may."""
    confirms: bool = False
    """It will."""


class _Foreseen(Struct, frozen=True):
    plan: RecordingPlan
    old_takes: Sequence[Estimate] = ()
    """What each took."""
    matched: Sequence[int] = ()
    """For each take that was replayed, how many of its model calls still match."""
    has_fall: bool = False
    """Counts are carried over that no rerun has cleared."""


class Forecast(Struct, frozen=True):
    needs: list[Need]
    cases: set[Key]
    """Those that were looked at."""
    notes: list[str]
    """What `aes record` would say of merges and renames."""
    moved: set[Path]
    """The recordings that would go to renamed cases."""


def forecast(options: SessionOptions, request: RunRequest) -> Forecast:
    """The session replays, so nothing is called or written."""
    joined = list(joined_files(options.settings))
    as_joined = as_if_written({file.path: file.text for file in joined})
    with as_joined, Session.open(replace(options, source=Source.REPLAY)) as session:
        loaded = session.load(request.filters.paths)
        renames = Renames(session, loaded, request.filters.paths)
        selected = select_cases(loaded, request.filters, options.settings)
        request.apply_baseline(session, selected.cases)
        cases = [case for case in selected.cases if not case.skip]
        session.prepare(cases)
        session.tune_interpreter()
        foreseen: dict[Key, _Foreseen] = {}

        async def foresee(case: Case) -> None:
            foreseen[case.key] = await _foresee(session, case, renames.name_on_disk(case.key))

        session.complete(session.for_each(cases, foresee))
    usual = _mean([take for each in foreseen.values() for take in each.old_takes])
    needs = []
    for case in cases:
        each = foreseen[case.key]
        if not each.plan.reasons:
            continue
        rerun = None
        if session.options.may_rerun and session.options.baseline_entry(renames.name_on_disk(case.key)):
            rerun = _mean(each.old_takes) if each.old_takes else usual
        confirms = rerun is not None and (each.plan.confirms or each.has_fall)
        needs.append(Need(case.key, each.plan.reasons, _estimate(each, usual), rerun, confirms))
    notes = [*(file.note for file in joined if file.note), *renames.notes]
    return Forecast(needs, {case.key for case in cases}, notes, renames.moved_files)


async def _foresee(session: Session, case: Case, name_on_disk: Key) -> _Foreseen:
    as_on_disk = case.model_copy(update={"suite": name_on_disk[0], "id": name_on_disk[1]})
    try:
        recorder = CaseRecorder(session.resources, as_on_disk, session.resources.planner.plan(case))
    except AesError as error:
        return _Foreseen(RecordingPlan((), (Drift(str(error)),)))
    plan = await recorder.plan()
    if name_on_disk != case.key:
        plan = replace(plan, reasons=(Drift("it was renamed"), *plan.reasons))
    old_takes = [_spent(take) for take in recorder.old_takes]
    matched = [_calls(trial) for trial in recorder.replayed]
    return _Foreseen(plan, old_takes, matched, has_fall=session.options.renewal is Renewal.ALL and bool(plan.carried))


def most_reruns(needs: Sequence[Need], options: SessionOptions, cases: int) -> tuple[int, Estimate]:
    """How many reruns of single cases these needs can come to at worst, and what those would take."""
    rerun = [need.rerun for need in needs if need.rerun]
    trials = min(len(rerun) * options.settings.confirm, rerun_budget(cases, options.rerun_cap))
    return trials, sum([_mean(rerun)] * trials, Estimate())


def _estimate(foreseen: _Foreseen, usual: Estimate) -> Estimate:
    """`usual` is the mean take of the project, for a case that has none of its own."""
    total = Estimate()
    for position, action in enumerate(foreseen.plan.actions):
        if action is TakeAction.AFRESH:
            total += _mean(foreseen.old_takes) if foreseen.old_takes else usual
        elif action is not TakeAction.KEEP:
            old = foreseen.old_takes[position]
            calls = max((old.calls or 0) - foreseen.matched[position], 1)
            total += Estimate(calls, None if old.cost is None else old.cost * calls / (old.calls or 1))
    return total


def _spent(take: Take) -> Estimate:
    return sum((Estimate(1, exchange.cost) for exchange in take.exchanges if exchange.billed), Estimate())


def _calls(trial: Trial) -> int:
    return trial.usage.calls + trial.judge_usage.calls + trial.simulator_usage.calls


def _mean(takes: Sequence[Estimate]) -> Estimate:
    costs = [take.cost for take in takes]
    return Estimate(mean([take.calls for take in takes]), mean(costs))
