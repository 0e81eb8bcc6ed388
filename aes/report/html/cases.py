"""A run's cases as data for the page's scripts."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from aes.core.result import CaseResult, Key, Trial
from aes.core.transcript import Usage
from aes.core.verdict import Status
from aes.gate.differences import contrasting_trials
from aes.gate.summary import mean
from aes.history.trends import PastCase, PastRun, past_case
from aes.report import figures, steps
from aes.report import wording as reasons
from aes.report.report import Report
from aes.report.steps import Step


class _Numbered:
    """Distinct values, each with the number of its place."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def number(self, value: Hashable) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    def values(self) -> list[Any]:
        return list(self._numbers)


class CaseData:
    """Iterating gives each case. A text stands in it as a number, so that the file holds each text once.

    `texts` and `results`, which those numbers point into, are whole only after that.
    """

    def __init__(self, report: Report, earlier: Sequence[PastRun]) -> None:
        self._report = report
        self._earlier = earlier
        self._words: dict[Key, list[str]] = {}
        for word, changes in reversed(reasons.changes_by_word(report).items()):
            for change in changes:
                self._words.setdefault(change.key, []).append(word)
        self._regressed = reasons.regressions(report)
        self.texts = _Numbered()
        self.results = _Numbered()
        """How a case ended in some run: its status, its trials that passed, its reason."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._case, self._report.run)

    def _case(self, case: CaseResult) -> dict[str, Any]:
        before, now = self._contrast(case)
        cost = _mean_cost(case)
        seconds = mean([trial.seconds for trial in case.trials])
        history = [run.cases.get(case.key) for run in self._earlier]
        return {
            "name": reasons.case_name(case.key),
            "status": case.status,
            "changes": self._change_words(case),
            "fatal": case.key in self._report.gate.fatal,
            "reason": self.texts.number(reasons.one_line(case.reason)),
            "score": [case.score, figures.score(case.score) or "–"],
            "cost": [cost, "–" if cost is None else figures.dollars(cost)],
            "time": [seconds, "–" if seconds is None else figures.seconds(seconds)],
            "place": reasons.case_place(case),
            "groups": _groups(case),
            "notes": [self.texts.number(note) for note in self._notes(case)],
            "trials": [self._trial(trial) for trial in case.trials],
            "first": next((index for index, trial in enumerate(case.trials) if trial is now), 0),
            "old": self._trial(before) if before else None,
            "history": [self._result(past) for past in (*history, past_case(case))],
            "edits": _edits([*history, past_case(case)]),
        }

    def _change_words(self, case: CaseResult) -> list[str]:
        words = self._words.get(case.key, [])
        is_harmlessly_mixed = case.flaky and case.key not in self._report.gate.fatal
        if is_harmlessly_mixed and not {"flaky", "known failure"} & set(words):
            return ["flaky", *words]
        return words

    def _contrast(self, case: CaseResult) -> tuple[Trial | None, Trial | None]:
        """The old trial, where it is worth showing, and the new one to open at.

        A stale case has no old one: its agent was stopped part of the way, so all that follows would seem changed.
        """
        report = self._report
        may_differ = case.status is not Status.STALE and (report.is_diff or case.key in self._words)
        old = report.old.get(case.key) if may_differ else None
        if old and (old.status is not case.status or report.shifts(case)):
            return contrasting_trials(old, case)
        return None, case.representative_trial

    def _notes(self, case: CaseResult) -> list[str]:
        notes = []
        if "regressed" in self._words.get(case.key, ()):
            notes.append(reasons.regression_line(self._regressed[case.key]))
        if reasons.was_tried_again(case):
            notes.append(reasons.trials_passed(case))
        if case.reason and not any(case.reason == trial.reason for trial in case.trials):
            notes.append(case.reason)
        if case.status is Status.STALE:
            notes.append(f"Record it with: {reasons.record_command([case])}")
        return notes

    def _trial(self, trial: Trial) -> dict[str, Any]:
        return {
            "status": trial.status,
            "facts": self.texts.number(" · ".join(figures.trial_facts(trial))),
            "steps": [self._step(step) for step in steps.timeline(trial)],
        }

    def _step(self, step: Step) -> dict[str, Any]:
        data: dict[str, Any] = {"kind": step.kind, "text": self.texts.number(step.text)}
        optional = {
            "title": step.title,
            "status": step.status,
            "facts": " · ".join(step.facts),
            "items": [self.texts.number(item) for item in step.items],
            "request": [self._step(part) for part in step.request],
        }
        return data | {name: value for name, value in optional.items() if value}

    def _result(self, past: PastCase | None) -> int | None:
        if past is None:
            return None
        return self.results.number((past.status, str(past.counts), self.texts.number(reasons.one_line(past.reason))))


def _mean_cost(case: CaseResult) -> float | None:
    cost = Usage.total(trial.usage for trial in case.trials).cost
    return None if cost is None else cost / len(case.trials)


def _groups(case: CaseResult) -> list[str]:
    metrics = {finding.metric for trial in case.trials for finding in trial.verdicts if finding.metric}
    kinds = {"Suite": [case.suite], "Category": [case.category or ""], "Tag": [*case.tags], "Metric": sorted(metrics)}
    return [f"{kind}: {name}" for kind, names in kinds.items() for name in names if name]


def _edits(history: Sequence[PastCase | None]) -> list[int]:
    """The runs in which the case itself was not as in the run before."""
    edits = []
    fingerprint = ""
    for index, past in enumerate(history):
        if past and past.fingerprint:
            if fingerprint and past.fingerprint != fingerprint:
                edits.append(index)
            fingerprint = past.fingerprint
    return edits
