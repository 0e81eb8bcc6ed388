"""Whole processes, measured in turn so that a noisy machine treats them alike."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import astuple, dataclass
from pathlib import Path

ROUNDS = int(os.environ.get("ROUNDS", 3))
AES = (sys.executable, "-m", "aes")
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    megabytes: float

    def __str__(self):
        return f"{self.cpu:.2f} s CPU, {self.wall:.2f} s wall, {self.megabytes:.0f} MB"


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return Path(folder)


def once(command, folder, env=None):
    """The command must succeed. Peers get no plug-in of anyone else's to load."""
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "LOGFIRE_IGNORE_NO_CONFIG": "1"} | (env or {})
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have their bytecode, aes included.
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - started
        process.returncode = status
        if status:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read().decode()[-3000:]}")
    return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def interleaved(rounds, env=None, **contenders):
    """The median cost of each (command, folder)."""
    return medians([{name: once(*each, env) for name, each in contenders.items()} for _ in range(rounds)])


def medians(rounds):
    """Each round holds a cost for each name."""
    found = {}
    for name in rounds[0]:
        figures = zip(*(astuple(costs[name]) for costs in rounds), strict=True)
        found[name] = Cost(*map(statistics.median, figures))
        print(f"  {name}: {found[name]}", file=sys.stderr, flush=True)
    return found


def main(*benchmarks):
    """Run those that the command line names, or all. Each is given an empty folder, and yields its lines."""
    by_name = {benchmark.__name__.rstrip("_"): benchmark for benchmark in benchmarks}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        raise SystemExit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(by_name)}")
    if len(sys.argv) != 2:
        for name in sys.argv[1:] or by_name:  # Each in its own process: a child's peak memory starts from its parent's.
            subprocess.run([sys.executable, "-m", sys.modules["__main__"].__spec__.name, name], check=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for line in by_name[sys.argv[1]](Path(scratch)):
            print(line, flush=True)
