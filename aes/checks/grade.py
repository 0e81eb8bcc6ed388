"""A score that a given/when/then file fixes in `grades`."""

from collections.abc import Iterator

from aes.checks.check import Check, Evidence, Outcome, Undecided
from aes.core.fields import Form, Fraction, Word
from aes.core.text import quote
from aes.core.verdict import Status, Verdict


class _Fixed(Form):
    criterion: Word
    status: Status
    score: Fraction | None = None


class Grade(Check):
    survives_redaction = True
    grade: _Fixed

    def evaluate(self, evidence: Evidence) -> Outcome:
        grade = self.grade
        reason = f"{quote(grade.criterion)} is fixed by the case file"
        if grade.status in (Status.PASSED, Status.FAILED):
            return Verdict(grade.status is Status.PASSED, grade.score, reason)
        return Undecided(grade.status, reason)

    def warnings(self) -> Iterator[str]:
        yield "`grades` fixes a score, so the answer is never looked at. Use `then` to judge it."
