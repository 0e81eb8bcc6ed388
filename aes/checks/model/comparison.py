"""A model compares the answer with another."""

from pydantic import Field

from aes.checks.check import Evidence
from aes.checks.model.asking import Asking, together, wording
from aes.checks.model.prompts import Preference, Score
from aes.checks.model.rubric import Dimensions, Prose, Threshold, scored
from aes.core.verdict import Verdict


class Reference(Asking):
    """A model scores the answer's agreement with this text, from 0 to 1, and the score reaches `threshold`."""

    reference: Prose
    threshold: Threshold = 0.7

    async def evaluate(self, evidence: Evidence) -> Verdict:
        parts = ("answer", evidence.output), ("reference", self.reference)
        marked = await self.ask(evidence, wording(evidence).reference, Score, *parts)
        return scored(marked.score, self.threshold, marked.reason)


class Pairwise(Asking):
    """A model finds the answer better than this text, by the `criteria`.

    It is asked in both orders, since models favour a position. Orders that disagree are a tie, which scores 0.5. A
    judge that always picks the first answer always ties, so a tie passes only with `allow_tie`.
    """

    pairwise: Prose
    criteria: Dimensions = Field(default_factory=list)
    allow_tie: bool = False

    async def evaluate(self, evidence: Evidence) -> Verdict:
        criteria = [("criteria", "\n".join(self.criteria))] if self.criteria else []
        first, second = await together(
            self.ask(evidence, wording(evidence).pairwise, Preference, ("answer_a", a), ("answer_b", b), *criteria)
            for a, b in ((evidence.output, self.pairwise), (self.pairwise, evidence.output))
        )
        said = f"With the agent's answer as A: {first.reason}"
        expected = f"expected the agent's answer to {'win or tie' if self.allow_tie else 'win'}, found"
        if (first.winner, second.winner) == ("a", "b"):
            return Verdict(True, 1.0, f"the agent's answer won in both orders. {said}")
        if (first.winner, second.winner) == ("b", "a"):
            return Verdict(False, 0.0, f"{expected} that it lost in both orders. {said}")
        tie = "a tie" if first.winner == second.winner == "tie" else "a tie, as the two orders disagree"
        if self.allow_tie:
            return Verdict(True, 0.5, f"{tie}. {said}")
        return Verdict(False, 0.5, f"{expected} {tie}. {said}")
