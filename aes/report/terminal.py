"""The terminal report: failures first, and short."""

from collections import defaultdict

from rich.console import Console

from aes.data.result import Drift
from aes.data.text import count
from aes.data.verdict import Status
from aes.report import Report


def show(report: Report, *, verbose: bool = False) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    drifts: dict[Drift, list[str]] = defaultdict(list)
    for case in report.run:
        trial = case.telling
        if trial and trial.drift:
            for drift in trial.drift:
                drifts[drift].append(case.id)
        elif verbose or case.status not in (Status.PASSED, Status.SKIPPED):
            console.print(f"{case.status} {case.suite}/{case.id}: {case.reason}")
            if trial and (trial.traceback or verbose):
                console.print(trial.traceback or trial.output)
    for drift, ids in drifts.items():
        console.print("\n  ".join([f"{count(len(ids), 'case')} stale: {drift.cause}.", *drift.lines]))
    warnings = (w for case in report.run for trial in case.trials for w in trial.warnings)
    for warning in dict.fromkeys([*report.run.info.warnings, *warnings]):
        console.print(f"warning: {warning}")
    console.print(f"{report.summary.passed} of {report.summary.total} passed. {'; '.join(report.gate.reasons)}")
