"""How many of aes's files one replayed case passes through. Run it with: python -m benchmarks.files_per_case

A case of three OpenAI calls is replayed by `aes run`, alone and then with two more like it. A function counts if it
is called more often in the second run, by `Session.run` or by a task or job that it starts. So start-up and the
report are left out, and so is what runs on a timer: the watchdog, and the history's batched writes.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.measure import once, write
from benchmarks.speed import recorded

COUNTING_RUN = """
import atexit, collections, contextvars, inspect, json, pathlib, sys, threading
import aes
from aes.cli import main
from aes.runner.session import Session

package = aes.__path__[0]
calls = collections.Counter()
running = contextvars.ContextVar("running", default=False)
run = Session.run

def count(frame, event, argument):
    code = frame.f_code
    is_ours = code.co_filename.startswith(package) and code.co_flags & inspect.CO_OPTIMIZED
    if event == "call" and is_ours and running.get():
        calls[f"{code.co_filename[len(package) + 1:]}:{code.co_qualname}"] += 1

async def counted_run(*args, **options):
    token = running.set(True)
    await run(*args, **options)
    running.reset(token)

Session.run = counted_run
sys.setprofile(count)
threading.setprofile(count)
atexit.register(lambda: pathlib.Path("calls.json").write_text(json.dumps(dict(calls))))
sys.argv = ["aes", "run"]
main()
"""


def calls_in_replay(cases):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        environment = recorded(folder, cases)
        write(folder, {"counting_run.py": COUNTING_RUN})
        once((sys.executable, "counting_run.py"), folder, environment)
        return json.loads((folder / "calls.json").read_text())


def main():
    alone = calls_in_replay(1)
    functions = defaultdict(list)
    for place, calls in calls_in_replay(3).items():
        file, name = place.split(":")
        if calls > alone.get(place, 0) and not name.endswith(("expr>", "comp>")):
            functions[file].append(name)
    for file, names in sorted(functions.items()):
        print(f"  {file}: {', '.join(names)}", file=sys.stderr)
    print(f"One replayed case: {len(functions)} files, {sum(map(len, functions.values()))} functions")


if __name__ == "__main__":
    main()
