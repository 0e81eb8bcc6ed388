"""`aes record --dry-run`: what would be recorded, why, and about what it would cost."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from aes.data.exchange import Exchange
from aes.data.result import CaseResult, Drift, Key, Source
from aes.data.text import count
from aes.data.verdict import Status
from aes.diff.summary import mean
from aes.errors import AesError
from aes.replay.recording import read_recording, recording_path
from aes.runner.case import wanted
from aes.runner.choose import Choice, choose
from aes.runner.interpreter import run_loop
from aes.runner.job import Job
from aes.runner.schedule import run_cases
from aes.runner.trial import printing
from aes.runner.trial.harness import Harness
from aes.settings import Settings
from aes.suite.load import load


class Need(Struct, frozen=True):
    """A case to record. Its figures assume that the model will answer at the length it did before."""

    key: Key
    drift: tuple[Drift, ...]
    calls: float | None
    cost: float | None


def forecast(settings: Settings, choice: Choice, *, everything: bool) -> tuple[list[Need], int]:
    """The cases to record, and how many were looked at. It is a replay, so nothing is called or written."""
    harness = Harness(Job(settings, Source.REPLAY))
    results: dict[Key, CaseResult] = {}

    async def deliver(result: CaseResult) -> None:
        results[result.key] = result

    with printing.captured(), harness.active(owns_process=True):
        chosen = choose(load(choice.paths, settings, harness.planner), choice, settings)
        work = [(position, case) for position, case in chosen.work if not case.skip]
        harness.prepare([case for _, case in work])
        run_loop(run_cases(harness, work, deliver))
    takes = {case.key: list(_model_calls(settings, case.key)) for _, case in work}
    every_take = [take for recorded in takes.values() for take in recorded]
    usual_calls, usual_cost = mean([len(take) for take in every_take]), mean([_cost(take) for take in every_take])
    needs = []
    for _, case in work:
        result, recorded = results[case.key], takes[case.key]
        drift = (Drift("--all or --refresh was given"),) if everything else _drift(result, bool(recorded))
        if not drift:
            if "trials" in settings.forced and (surplus := len(recorded) - (wanted(harness, case) or 1)) > 0:
                needs.append(Need(case.key, (Drift(f"--trials would drop {count(surplus, 'take')}"),), 0, 0))
            continue
        unrecorded = max((wanted(harness, case) or 1) - len(recorded), 0)
        need = Need(case.key, drift, usual_calls and usual_calls * unrecorded, usual_cost and usual_cost * unrecorded)
        if recorded:
            replayed = [] if everything else result.trials
            matched = [u for trial in replayed for u in (trial.usage, trial.judge_usage, trial.simulator_usage)]
            calls = [call for take in recorded for call in take]
            ran = any(trial.turns for trial in replayed) or everything
            left = max(len(calls) - sum(usage.calls for usage in matched), 1) if ran else 0
            each = _cost(calls)
            each = None if each is None else each / max(len(calls), 1)
            total = left + unrecorded * len(calls) / len(recorded)
            need = replace(need, calls=total, cost=None if each is None else each * total)
        needs.append(need)
    return needs, len(work)


def _drift(result: CaseResult, readable: bool) -> tuple[Drift, ...]:
    if result.status is Status.ERROR and not readable:
        return (Drift(result.reason),)
    found = [drift for trial in result.trials for drift in trial.drift]
    found += [Drift(f.reason) for trial in result.trials for f in trial.verdicts if f.status is Status.STALE]
    return tuple(dict.fromkeys(found))


def _model_calls(settings: Settings, key: Key) -> Iterator[list[Exchange]]:
    try:
        recording = read_recording(recording_path(settings.recordings_path, key))
    except AesError:
        return
    for take in recording.takes if recording else ():
        yield [e for e in take.exchanges if e.billed]


def _cost(calls: list[Exchange]) -> float | None:
    costs = [call.cost for call in calls]
    return None if None in costs else sum(filter(None, costs))
