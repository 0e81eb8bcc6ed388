"""aes beside its peers. Run it with: python -m benchmarks.speed [NAME…]

Details go to standard error, and one line for each figure to standard output.
"""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

from aes.recording.file import read_recording
from benchmarks import workloads
from benchmarks.measure import AES, PYTEST, ROUNDS, Cost, environment, interleaved, main, medians, once, write
from tests.provider import Provider, Say

RUN = (*AES, "run")


def help_(folder):
    found = interleaved(ROUNDS * 3, aes=((*AES, "--help"), folder), pytest=((*PYTEST, "--help"), folder))
    yield f"aes --help: {found['aes'].cpu / found['pytest'].cpu:.2f} × pytest's"


def echo(folder):
    workloads.echo(folder, 10_000)
    found = interleaved(ROUNDS * 3, aes=(RUN, folder), pytest=((*PYTEST, "test_echo.py"), folder))
    yield f"10,000 echo cases: {found['aes'].cpu / found['pytest'].cpu:.2f} × pytest"


def evals(folder):
    workloads.echo(folder, 10_000)
    found = interleaved(ROUNDS, aes=(RUN, folder), evals=((sys.executable, "evals.py"), folder))
    yield f"10,000 echo cases: {found['aes'].cpu / found['evals'].cpu:.2f} × pydantic-evals"


@contextmanager
def scripted_provider():
    def script(seen):
        messages = seen.body["messages"]
        question = messages[1]["content"]
        if len(messages) > 4:
            return f"The answer to {question} is on its way."
        return Say(calls=[("find" if len(messages) == 2 else "track", {"query": question})])

    provider = Provider()
    provider.script = script
    try:
        yield provider.environment
    finally:
        provider.stop()


def recorded(folder, cases):
    """Record the cases of three calls, and return the environment to run them in."""
    workloads.three_calls(folder, cases)
    with scripted_provider() as env:
        once((*AES, "record", "--no-verify"), folder, env)
    return env


def replay(folder, cases=500):
    env = recorded(folder, cases)
    takes = (read_recording(folder / f"recordings/suite/case-{n}.json").takes[0] for n in range(cases))
    replies = [
        (exchange.reply.headers["content-type"], [chunk.decode() for chunk in exchange.reply.chunks()])
        for take in takes
        for exchange in take.exchanges
    ]
    write(folder, {"replies.json": json.dumps(replies)})
    for kind in ("a plain def", "an async def"):
        found = interleaved(ROUNDS * 3, env, aes=(RUN, folder), floor=((sys.executable, "floor.py", cases), folder))
        yield f"Replay of {cases} cases, {kind}: {found['aes'].cpu / found['floor'].cpu:.2f} × the floor"
        workloads.as_async(folder)


def recorded_by_peers(folder, cases, *names):
    """Record the cases with aes and with each peer. Return the environment, and each peer's (command, folder)."""
    peers = {name: ((*PYTEST, f"test_{name}.py"), folder) for name in names}
    workloads.three_calls(folder, cases)
    with scripted_provider() as env:
        once((*AES, "record", "--no-verify"), folder, env)
        for command, _ in peers.values():
            once(command, folder, env | {"RECORD_MODE": "once"})
    return env, peers


def cassettes(folder, cases=500):
    env, peers = recorded_by_peers(folder, cases, "cassetter", "vcr")
    once((*RUN, "--workers", 2), folder, env)  # The warm parent imports what the last run used.
    found = interleaved(ROUNDS * 3, env, aes=(RUN, folder), workers=((*RUN, "--workers", 2), folder), **peers)
    cassetter, vcr = (found["aes"].cpu / found[name].cpu for name in peers)
    yield f"Replay of {cases} cases: {cassetter:.2f} × cassetter, {vcr:.2f} × vcrpy"
    yield f"The same with --workers 2: {found['workers'].wall / found['cassetter'].wall:.2f} × cassetter's wall time"


def watch(folder, cases=40):
    env, peers = recorded_by_peers(folder, cases, "cassetter")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen((*RUN, "--watch"), cwd=folder, env=environment(env), **pipes) as watcher:

        def wait_for(text):
            next(line for line in watcher.stdout if text in line)

        def edit_to_verdict(number):
            wait_for("Watching for changes")
            peer = once(*peers["cassetter"], env)
            started = time.perf_counter()
            write(folder, {"agent.py": f"{workloads.THREE_CALLS}EDIT = {number}\n"})
            wait_for(f"{cases} passed")
            return {"aes": Cost(0, time.perf_counter() - started, 0), "cassetter": peer}

        try:
            found = medians([edit_to_verdict(number) for number in range(ROUNDS * 3)])
        finally:
            watcher.send_signal(signal.SIGINT)
    yield f"{cases} cases, from an edit to the verdict: {found['aes'].wall / found['cassetter'].wall:.2f} × cassetter"


def stored(folder, cases=50, runs=5):
    """What each further replay adds to the history, its cases' and its run's rows included."""
    workloads.three_calls(folder, cases)
    write(folder, {"loop.py": workloads.LOOP.replace('be brief. " * 8', 'be brief. " * 320')})
    with scripted_provider() as env:
        once((*AES, "record", "--no-verify"), folder, env)
    shutil.rmtree(folder / ".aes")
    sizes = []
    for _ in range(runs):
        once(RUN, folder, env)
        with closing(sqlite3.connect(folder / ".aes/history.sqlite")) as history:
            sizes += history.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
    first = sizes[0] / cases / 1000
    further = (sizes[-1] - sizes[0]) / (runs - 1) / cases / 1000
    yield f"History of a replayed trial with a 20 KB prompt: {further:.2f} KB, and {first:.1f} KB in the first run"


def mutate(folder, cases=200):
    env = recorded(folder, cases)
    found = interleaved(ROUNDS, env, mutate=((*AES, "mutate"), folder), replay=(RUN, folder))
    yield f"aes mutate on {cases} cases: {found['mutate'].cpu / found['replay'].cpu:.2f} × their replay"


def faults(folder, cases=200):
    env = recorded(folder, cases)
    found = interleaved(ROUNDS, env, faults=((*AES, "faults"), folder), replay=(RUN, folder))
    yield f"aes faults on {cases} cases: {found['faults'].cpu / found['replay'].cpu:.2f} × their replay"


def workers(folder, cases=5000):
    """Every case asks the same, so one recording serves them all and the set-up stays short."""
    workloads.three_calls(folder, 1)
    with scripted_provider() as env:
        once((*AES, "record"), folder, env)
    lines = (f"  - {{id: case-{n}, input: question 0, expect: {{contains: question 0}}}}\n" for n in range(cases))
    write(folder, {"cases/suite.yaml": "cases:\n" + "".join(lines)})
    for n in range(1, cases):
        shutil.copy(folder / "recordings/suite/case-0.json", folder / f"recordings/suite/case-{n}.json")
    found = interleaved(ROUNDS, env, one=(RUN, folder), two=((*RUN, "--workers", 2), folder))
    yield f"Replay of {cases:,} cases, --workers 2: {found['one'].wall / found['two'].wall:.2f} × as fast"


def scale(folder):
    small, large = workloads.echo(folder / "small", 10_000), workloads.echo(folder / "large", 100_000)
    found = interleaved(ROUNDS, small=(RUN, small), large=(RUN, large))
    yield f"100,000 cases: {found['large'].cpu / found['small'].cpu:.1f} × 10,000, {found['large'].megabytes:.0f} MB"


def answers(folder):
    workloads.with_agent(
        folder, 5000, "import os\ndef run(message):\n    return f'{message} {os.urandom(50_000).hex()}'\n"
    )
    found = interleaved(1, aes=((*RUN, "--output", "report.json"), folder))
    yield f"5,000 answers of 100 KB, with the JSON report: {found['aes'].megabytes:.0f} MB"


def live(folder):
    sources = {
        "async": "import asyncio\nasync def run(message):\n    await asyncio.sleep(1)\n    return message\n",
        "sync": "import time\ndef run(message):\n    time.sleep(1)\n    return message\n",
    }
    for kind, source in sources.items():
        workloads.with_agent(folder / kind, 1000, source)
        once((*RUN, "--concurrency", 200, "--output", "report.json"), folder / kind)
        seconds = json.loads((folder / kind / "report.json").read_text())["run"]["seconds"]
        yield f"1,000 {kind} cases of 1 s at concurrency 200: {seconds / 5:.2f} × the ideal wall time"


if __name__ == "__main__":
    main(help_, echo, evals, replay, cassettes, watch, stored, mutate, faults, workers, scale, answers, live)
