"""The one rule of the sales team that needs the whole conversation."""

import re

from aes import register_judge
from aes.judge import Verdict

TEAM_SIZE = re.compile(r"(?i)(?:team of|are|have|only|for) (\d+)\b(?! ?%)")


@register_judge
class DemoNeedsFive:
    name = "demo_needs_five"

    def evaluate(self, response, expect, transcript):
        sizes = [int(size) for turn in transcript.turns for size in TEAM_SIZE.findall(turn.input)]
        if "tallybird.example/demo" in response and sizes and sizes[-1] < 5:
            return Verdict(False, 0.0, f"expected no demo link for a team of {sizes[-1]}, found one")
        return Verdict(True, 1.0, "no demo link for a small team")
