"""Whole processes, measured in turn so that a noisy machine treats them alike."""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36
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


def environment(more=None):
    """Peers get no plug-in of anyone else's to load."""
    found = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "LOGFIRE_IGNORE_NO_CONFIG": "1"} | (more or {})
    found.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have their bytecode, aes included.
    return found


def once(command, folder, env=None, code=0):
    """The command must exit with this code. On Linux, its CPU time includes the children that it did not wait for."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    others = set(psutil.Process().children())
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        streams = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment(env), **streams)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != code:
            output.seek(0)
            raise SystemExit(f"{command} exited with {process.returncode}:\n{output.read().decode()[-3000:]}")
    usages = [usage]
    while orphans := set(psutil.Process().children()) - others:
        usages.append(os.wait4(orphans.pop().pid, 0)[2])
    cpu = sum(each.ru_utime + each.ru_stime for each in usages)
    return Cost(cpu, wall, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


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
