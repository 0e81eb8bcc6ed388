"""`aes diff` and `aes history` on 1,000,000 stored trials, as ratios of their CPU time on a store of two runs.

python -m benchmarks.history [TRIALS]
"""

import contextlib
import json
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import AES, ROUNDS, interleaved, once, write

CASES = 200
TRIALS = 3
COMMANDS = (("diff",), ("diff", "history"), ("history",), ("history", "c7"))
HISTORY = ".aes/history.sqlite"
# Some cases are flaky, and every run is the same: a red run or diff would count as a failed measurement.
AGENT = """
import collections

calls = collections.Counter()

async def run(message):
    calls[message] += 1
    return "no" if message.endswith("7") and calls[message] == 1 else "yes"
"""


def grow(path: Path, stored: int) -> None:
    """Repeat the two runs until the store is full."""
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        (last,) = connection.execute("SELECT max(number) FROM runs").fetchone()
        for table, key in (("runs", "number"), ("cases", "run"), ("stored_trials", "run")):
            columns = [column[1] for column in connection.execute(f"PRAGMA table_info({table})")]
            changed = {key: f"{key} + :by"} | ({"id": "id || :by"} if table == "runs" else {})
            if table == "runs":
                changed["info"] = "json_set(info, '$.id', id || :by)"
            values = ", ".join(changed.get(name, name) for name in columns)
            offsets = ({"by": last * copy} for copy in range(1, stored // (2 * CASES * TRIALS) + 1))
            connection.executemany(f"INSERT INTO {table} SELECT {values} FROM {table} WHERE {key} <= {last}", offsets)
        print(f"{connection.execute('SELECT count(*) FROM trials').fetchone()[0]:,} trials")


def main(stored: int = 1_000_000) -> None:
    check = {"min_pass_rate": 0.5, "expect": {"contains": "yes"}}
    cases = [{"id": f"c{n}", "input": f"case {n}"} | check for n in range(CASES)]
    files = {"agent.py": AGENT, "cases/suite.json": json.dumps({"agent": "agent:run", "cases": cases})}
    with tempfile.TemporaryDirectory() as name:
        small = write(Path(name, "small"), files)
        for _ in range(2):
            once([*AES, "run", "--trials", TRIALS], small)
        large = shutil.copytree(small, Path(name, "large"))
        grow(large / HISTORY, stored)
        for command in COMMANDS:
            costs = interleaved(ROUNDS, small=([*AES, *command], small), large=([*AES, *command], large))
            print(f"aes {' '.join(command):<14} {costs['large'].cpu / costs['small'].cpu:.2f} ×")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
