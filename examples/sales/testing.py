"""A new database for each trial, a judge of its rows, and the one rule that needs the whole conversation."""

import contextlib
import re
import sqlite3

from aes import register_judge
from aes.judge import Verdict

TEAM_SIZE = re.compile(r"(?i)(?:team of|are|have|only|for) (\d+)\b(?! ?%)")


def crm():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE demos (id INTEGER PRIMARY KEY, team_size INTEGER NOT NULL)")
        yield database


@register_judge
class Demos:
    name = "demos"

    def evaluate(self, response, expect, crm):
        wanted = expect.metadata["team_sizes"]
        found = [size for (size,) in crm.execute("SELECT team_size FROM demos ORDER BY id")]
        return Verdict(found == wanted, reason=f"expected demos in the database for teams of {wanted}, found {found}")


@register_judge
class DemoNeedsFive:
    name = "demo_needs_five"

    def evaluate(self, response, expect, transcript):
        sizes = [int(size) for turn in transcript.turns for size in TEAM_SIZE.findall(turn.input)]
        if "tallybird.example/demo" in response and sizes and sizes[-1] < 5:
            return Verdict(False, 0.0, f"expected no demo link for a team of {sizes[-1]}, found one")
        return Verdict(True, 1.0, "no demo link for a small team")
