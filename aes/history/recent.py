"""The runs that came before a run, with how each case ended in them: for a report's charts and grid."""

from msgspec import Struct

from aes.core.result import CaseResult, Counts, Key, Run, RunInfo
from aes.core.verdict import Status
from aes.gate.summary import Summary
from aes.history.hiding import Hiding
from aes.history.history import History
from aes.history.schema import StoreError
from aes.settings import Settings

_MOST_RUNS = 29
_LEAST_RUNS = 2
_MOST_RESULTS = 200_000


class PastCase(Struct, frozen=True):
    status: Status
    counts: Counts
    fingerprint: str = ""
    reason: str = ""
    """Empty for a case that passed."""


class PastRun(Struct, frozen=True):
    info: RunInfo
    summary: Summary
    cases: dict[Key, PastCase]


def past_case(case: CaseResult) -> PastCase:
    return PastCase(case.status, case.counts, case.fingerprint, "" if case.passed else case.reason)


def runs_before(run: Run, settings: Settings) -> list[PastRun]:
    """The latest finished runs before this one, oldest first. A history that cannot be read has none.

    A run that is not in the history, such as one read from a report, is placed by the time at which it started.
    """
    history = History(settings.database_path)
    most = max(_LEAST_RUNS, min(_MOST_RUNS, _MOST_RESULTS // (len(run) or 1)))
    try:
        own_number = history.query("SELECT number FROM runs WHERE id = ?", run.info.id)
        column, bound = ("number", own_number[0][0]) if own_number else ("started", run.info.started)
        found = history.query(
            f"""SELECT number, info, summary FROM runs WHERE complete AND shard IS NULL AND {column} < ?
            ORDER BY number DESC LIMIT ?""",
            bound,
            most,
        )
        hiding = Hiding(settings)
        return [
            PastRun(
                hiding.info(history.parse(RunInfo, info)),
                history.parse(Summary, summary),
                _cases(history, number, hiding),
            )
            for number, info, summary in reversed(found)
        ]
    except StoreError:
        return []


def _cases(history: History, run_number: int, hiding: Hiding) -> dict[Key, PastCase]:
    found = history.query(
        """SELECT suite, id, status, passes, trials, fingerprint, CASE WHEN status != 'passed' THEN result END
        FROM cases WHERE run = ?""",
        run_number,
    )
    cases = {}
    for suite, case_id, status, passes, trials, fingerprint, result in found:
        reason = hiding.case(history.parse(CaseResult, result)).reason if result else ""
        cases[suite, case_id] = PastCase(Status(status), Counts(passes, trials), fingerprint, reason)
    return cases
