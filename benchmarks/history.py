"""`aes diff` and `aes history` on 1,000,000 stored trials, as ratios of their CPU time on a store of two runs."""

import contextlib
import json
import os
import resource
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CASES, TRIALS, STORED, ROUNDS = 200, 3, 1_000_000, 3
COMMANDS = (("diff",), ("diff", "history"), ("history",), ("history", "c7"))
AGENT = """
import random

async def run(message):
    return "yes" if random.random() < (0.5 if message.endswith("7") else 0.99) else "no"
"""


def aes(folder: Path, database: str, *arguments: str) -> float:
    """The CPU seconds that the command took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command, environment = [sys.executable, "-m", "aes", *arguments], os.environ | {"AES_DATABASE": database}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode > 1 or "Traceback" in done.stderr:
        raise SystemExit(done.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def grow(path: Path) -> None:
    """Repeat the two runs until the store is full."""
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        (last,) = connection.execute("SELECT max(number) FROM runs").fetchone()
        for table, key in (("runs", "number"), ("cases", "run"), ("trials", "run")):
            columns = [column[1] for column in connection.execute(f"PRAGMA table_info({table})")]
            changed = {key: f"{key} + :by"} | ({"id": "id || :by"} if table == "runs" else {})
            if table == "runs":
                changed["info"] = "json_set(info, '$.id', id || :by)"
            values = ", ".join(changed.get(name, name) for name in columns)
            offsets = ({"by": last * copy} for copy in range(1, STORED // (2 * CASES * TRIALS) + 1))
            connection.executemany(f"INSERT INTO {table} SELECT {values} FROM {table} WHERE {key} <= {last}", offsets)
        print(f"{connection.execute('SELECT count(*) FROM trials').fetchone()[0]:,} trials")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cases").mkdir()
        cases = [{"id": f"c{n}", "input": f"case {n}", "expect": {"contains": "yes"}} for n in range(CASES)]
        (folder / "cases/suite.json").write_text(json.dumps({"agent": "agent:run", "cases": cases}))
        (folder / "agent.py").write_text(AGENT)
        for _ in range(2):
            aes(folder, "small.sqlite", "run", "--trials", str(TRIALS))
        with contextlib.closing(sqlite3.connect(folder / "small.sqlite")) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        grow(Path(shutil.copy(folder / "small.sqlite", folder / "large.sqlite")))
        for command in COMMANDS:
            ratios = [
                aes(folder, "large.sqlite", *command) / aes(folder, "small.sqlite", *command) for _ in range(ROUNDS)
            ]
            print(f"aes {' '.join(command):<14} {statistics.median(ratios):.2f} ×")


if __name__ == "__main__":
    main()
