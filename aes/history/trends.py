"""Results over time, for `aes history` and a report's charts. Each query reads a bounded part of the history."""

from collections import defaultdict
from itertools import pairwise

from msgspec import Struct, convert

from aes.core.errors import AesError, suggestion
from aes.core.files import shown
from aes.core.result import CaseResult, Counts, Key, Run, RunInfo
from aes.core.text import clip
from aes.core.verdict import Status
from aes.gate.summary import Summary
from aes.history.database import History, StoreError
from aes.history.redaction import ResultRedactor
from aes.settings import Settings

_FLAKIEST = 10


class RunFigures(Struct, frozen=True, array_like=True):
    """The figures of one run, or of one case in it. It is read from a row whose columns are in this order."""

    id: str
    label: str | None
    source: str
    started: str
    commit: str | None
    branch: str | None
    uncommitted_edits: bool
    complete: bool
    filtered: bool
    passed: int | None
    total: int | None
    """Cases for a run, and trials for a case."""
    pass_rate: float | None
    cost: float | None
    latency: float | None
    status: Status | None = None
    fingerprint: str = ""
    reason: str = ""


class FlakyCase(Struct, frozen=True):
    suite: str
    id: str
    counts: Counts
    rates: tuple[float, ...]
    """In each live run, oldest first."""


class Overview(Struct, frozen=True):
    runs: list[RunFigures]
    """Oldest first."""
    flakiest: list[FlakyCase]


class Timeline(Struct, frozen=True):
    suite: str
    id: str
    runs: list[RunFigures]
    first_failed: RunFigures | None
    """Where the case's latest stretch of failures began, however long ago."""
    last_passed: RunFigures | None
    """The last pass before that."""


_RUN = """runs.id, label, runs.source, started, git_commit, git_branch,
CASE WHEN json_valid(info) THEN coalesce(json_extract(info, '$.edits'), '') != '' ELSE 0 END,
complete, filtered OR shard IS NOT NULL"""
_OF_CASE = "FROM runs CROSS JOIN cases ON run = number AND cases.suite = ? AND cases.id = ?"
_TRIALS = "FROM trials t WHERE t.run = cases.run AND t.suite = cases.suite AND t.id = cases.id"
_PAID = """CASE WHEN json_type(result, '$.spending.cost') = 'null' THEN NULL
ELSE coalesce(json_extract(result, '$.spending.cost'), 0) END"""
"""What `aes record` paid for a case, which is nothing for the takes that it kept. NULL is unknown."""
_RUNS_COST = f"""CASE WHEN source != 'record' THEN cost ELSE
(SELECT CASE WHEN count({_PAID}) = count(*) THEN sum({_PAID}) END FROM cases WHERE run = number) END"""
_CASES_COST = f"CASE WHEN runs.source = 'record' THEN {_PAID} ELSE (SELECT sum(t.cost) {_TRIALS}) END"
_BAD = "status IN ('failed', 'error')"


def overview(history: History, limit: int) -> Overview:
    """Return the last `limit` runs, and the flakiest cases of as many live ones."""
    found = history.query(
        f"SELECT {_RUN}, passed, cases, pass_rate, {_RUNS_COST}, latency FROM runs ORDER BY number DESC LIMIT ?", limit
    )
    return Overview(convert(found[::-1], list[RunFigures], strict=False), _flakiest(history, limit))


def _flakiest(history: History, limit: int) -> list[FlakyCase]:
    """Return the cases whose live trials disagree most often."""
    recent = "SELECT number FROM runs WHERE pooled ORDER BY number DESC LIMIT ?"
    samples: dict[Key, list[Counts]] = defaultdict(list)
    latest_fingerprints: dict[Key, str] = {}
    found = history.query(
        f"""SELECT suite, id, fingerprint, live_passes, live_trials FROM cases WHERE run IN ({recent}) AND live_trials
        AND id IN (SELECT id FROM cases WHERE run IN ({recent}) AND live_passes < live_trials) ORDER BY run DESC""",
        limit,
        limit,
    )
    for suite, case_id, fingerprint, passes, trials in found:
        if fingerprint == latest_fingerprints.setdefault((suite, case_id), fingerprint):
            samples[suite, case_id].append(Counts(passes, trials))
    ranked = sorted((-_flakiness(runs), key, runs) for key, runs in samples.items())
    return [
        FlakyCase(*key, sum(runs, Counts()), tuple(counts.rate for counts in reversed(runs)))
        for flakiness, key, runs in ranked[:_FLAKIEST]
        if flakiness
    ]


def _flakiness(runs: list[Counts]) -> float:
    """Return the disagreements for each trial, within runs and between them.

    The first flip is not counted: a case that broke once and stayed so is not flaky.
    """
    within = sum(min(counts.passes, counts.failures) for counts in runs)
    unanimous = [counts.passes > 0 for counts in runs if counts.passes in (0, counts.trials)]
    flips = sum(one != following for one, following in pairwise(unanimous))
    return (within + max(flips - 1, 0)) / sum(counts.trials for counts in runs)


def timeline(history: History, name: str, limit: int, redactor: ResultRedactor) -> Timeline:
    """Return one case's last `limit` runs. `name` is an id or suite/id. An unclear one raises `AesError`."""
    key = _key(history, name)

    def runs_where(condition: str, order: str, most: int = 1) -> dict[int, RunFigures]:
        """Return the case's figures by the number of their run."""
        found = history.query(
            f"""SELECT {_RUN}, passes, trials, 1.0 * passes / trials, {_CASES_COST},
            (SELECT avg(t.seconds) {_TRIALS}), status, fingerprint, result, number
            {_OF_CASE} WHERE {condition} ORDER BY number {order} LIMIT ?""",
            *key,
            most,
        )
        return {
            number: convert((*row, _reason(result, history, redactor)), RunFigures, strict=False)
            for *row, result, number in found
        }

    recent = list(reversed(runs_where("1", "DESC", limit).values()))
    last_failed = runs_where(_BAD, "DESC")
    if not last_failed:
        return Timeline(*key, recent, None, None)
    last_passed = runs_where(f"status = 'passed' AND number < {max(last_failed)}", "DESC")
    (first_failed,) = runs_where(f"{_BAD} AND number > {max(last_passed, default=0)}", "ASC").values()
    return Timeline(*key, recent, first_failed, next(iter(last_passed.values()), None))


def _key(history: History, name: str) -> Key:
    """Return the case with this id, or suite/id, in the newest run that has one."""
    splits = [(name[:at], name[at + 1 :]) for at, mark in enumerate(name) if mark == "/"]
    for suite, case_id in [*splits, (None, name)]:
        found = history.query(
            """SELECT DISTINCT suite FROM cases WHERE id = ?1 AND coalesce(suite = ?2, 1) AND run IN (
            SELECT number FROM runs WHERE EXISTS (SELECT 1 FROM cases WHERE run = number AND cases.id = ?1
            AND coalesce(suite = ?2, 1)) ORDER BY number DESC LIMIT 20)""",
            case_id,
            suite,
        )
        if len(found) > 1:
            names = ", ".join(sorted(f"{suite}/{case_id}" for (suite,) in found))
            raise AesError(f'several suites have a case "{name}". Name one: {names}')
        if found:
            return found[0][0], case_id
    known = [each for (each,) in history.query("SELECT id FROM cases WHERE run = (SELECT max(run) FROM cases)")]
    hint = suggestion(name.rpartition("/")[2], known)
    raise AesError(f'there is no case "{name}" in {shown(history.path)}. {clip(hint)}'.strip())


# The runs before a run, with how each case ended in them, for a report's charts and grid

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
    """Return the latest finished runs before this one, oldest first. A history that cannot be read has none.

    A run that is not in the history, such as one read from a report, is placed by the time at which it started.
    """
    history = History(settings.database_path)
    most = max(_LEAST_RUNS, min(_MOST_RUNS, _MOST_RESULTS // (len(run) or 1)))
    try:
        own_number = history.find(run.info.id)
        column, bound = ("number", own_number) if own_number else ("started", run.info.started)
        found = history.query(
            f"""SELECT number, info, summary FROM runs WHERE complete AND shard IS NULL AND {column} < ?
            ORDER BY number DESC LIMIT ?""",
            bound,
            most,
        )
        redactor = ResultRedactor(settings)
        return [
            PastRun(
                redactor.info(history.parse(RunInfo, info)),
                history.parse(Summary, summary),
                _cases(history, number, redactor),
            )
            for number, info, summary in reversed(found)
        ]
    except StoreError:
        return []


def _cases(history: History, run_number: int, redactor: ResultRedactor) -> dict[Key, PastCase]:
    found = history.query(
        """SELECT suite, id, status, passes, trials, fingerprint, CASE WHEN status != 'passed' THEN result END
        FROM cases WHERE run = ?""",
        run_number,
    )
    return {
        (suite, case_id): PastCase(Status(status), Counts(passes, trials), fingerprint, _reason(row, history, redactor))
        for suite, case_id, status, passes, trials, fingerprint, row in found
    }


def _reason(result: str | None, history: History, redactor: ResultRedactor) -> str:
    return redactor.case(history.parse(CaseResult, result)).reason if result else ""
