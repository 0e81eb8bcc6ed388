"""Every command and interface, on a suite and on one ten times its size.

Run it with: python -m benchmarks.commands [CASES]
It prints each one's CPU time on both, and their ratio. Work that grows with the cases alone stays under 10.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import AES, PYTEST, once, write
from tests.provider import Provider
from tests.rule_model import AGENT, RuleModel

RUNNER = "import asyncio, aes, agent\nassert all(r.passed for r in asyncio.run(aes.Runner(agent.run).run_all(aes.load_cases())))"
TAPE_TEST = """
import pytest
from agent import run

@pytest.mark.parametrize("n", range({cases}))
def test_case(aes_tape, n):
    assert "Refused" in run(f"kind{{n % {rules}}}")
"""
COMMAND_AGENT = """
import json, os, sys, urllib.request as http
messages = [{"role": "system", "content": open("policy.md").read()}, {"role": "user", "content": sys.stdin.read().strip()}]
body = json.dumps({"model": "gpt-4o-mini", "messages": messages}).encode()
request = http.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, {"content-type": "application/json"})
print(json.load(http.urlopen(request))["choices"][0]["message"]["content"])
"""
RULES = 30


def project(folder, cases):
    """A support agent with 30 rules. The first rule has one case, and the other cases share the rest."""
    kinds = ["kind0", *(f"kind{1 + n % (RULES - 1)}" for n in range(cases - 1))]
    suite = [{"id": f"c{n}", "input": kind, "expect": {"contains": "Refused"}} for n, kind in enumerate(kinds)]
    tests = [{"vars": {"q": kind}, "assert": [{"type": "contains", "value": "Refused"}]} for kind in kinds]
    chats = (
        {"messages": [{"role": "user", "content": kind}, {"role": "assistant", "content": "No."}]} for kind in kinds
    )
    files = {
        "aes.toml": 'agent = "agent:run"\ntrials = 3\n',
        ".gitignore": ".aes/\n__pycache__/\nout/\n",
        "agent.py": AGENT,
        "policy.md": "".join(f"Never refund kind{n}.\n" for n in range(RULES)),
        "cases/suite.yaml": json.dumps({"cases": suite}, indent=1),
        "by_command/other.yaml": json.dumps({"defaults": {"agent": f"cmd:{sys.executable} -S ask.py"}, "cases": suite}),
        "ask.py": COMMAND_AGENT,
        "use_runner.py": RUNNER,
        "test_tape.py": TAPE_TEST.format(cases=cases, rules=RULES),
        "promptfooconfig.yaml": json.dumps({"prompts": ["{{q}}"], "tests": tests}),
        "chats.jsonl": "\n".join(map(json.dumps, chats)),
    }
    return write(folder, files)


def commit(folder):
    for args in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a"]):
        subprocess.run(["git", *args], cwd=folder, check=True, capture_output=True)


def steps(folder):
    """Yield each step's name, command and exit code, and change the project between them."""
    pytest = (*PYTEST, "-p", "aes.pytest_plugin")
    for line in ("validate", "record", "baseline save"):
        yield line, (*AES, *line.split()), 0
    commit(folder)
    for line in (
        *("run", "run --workers 2", "run --live", "record -k c", "diff", "show c1", "history", "baseline show"),
        *("report -o out/r.html", "report -o out/r.csv", "report -o out/r.xml", "recordings show", "redact"),
        *("mutate", "mutate --prompt policy.md --dry-run", "faults", "compare --model gpt-4o --max-cost 100"),
        *("run --shard 1/2 -o out/1.json", "run --shard 2/2 -o out/2.json", "merge out/1.json out/2.json"),
    ):
        yield line, (*AES, *line.split()), 0
    yield "Runner", (sys.executable, "use_runner.py"), 0
    yield "pytest --aes", (*pytest, "--aes", "cases"), 0
    yield "aes_tape, recording", (*pytest, "--aes-record", "test_tape.py"), 0
    yield "aes_tape", (*pytest, "test_tape.py"), 0
    yield "cmd: agent, recording", (*AES, "record", "by_command", "--trials", 1, "--no-baseline"), 0
    yield "cmd: agent", (*AES, "run", "by_command", "--trials", 1, "--no-baseline"), 0
    write(folder, {"policy.md": "Be kind.\n" + (folder / "policy.md").read_text().partition("\n")[2]})
    yield "run, all stale", (*AES, "run"), 1
    yield "record, with the control", (*AES, "record"), 1
    yield "blame", (*AES, "blame", "c0"), 0
    for file in ("promptfooconfig.yaml", "chats.jsonl"):
        yield f"import {file}", (*AES, "import", file), 0


def measure(cases):
    provider = Provider()
    provider.script = RuleModel()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = project(Path(scratch), cases)
            env = provider.environment
            return {name: once(command, folder, env, code).cpu for name, command, code in steps(folder)}
    finally:
        provider.stop()


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 35
    small, large = measure(size), measure(size * 10)
    print(f"{'CPU seconds':44}{size:8}{size * 10:8}   ratio")
    for name, seconds in small.items():
        print(f"{name:44}{seconds:8.2f}{large[name]:8.2f}{large[name] / seconds:8.1f}")
