"""The size of git's diff for a one-line prompt edit, on 30 cases of three takes with the scripted provider.

python -m benchmarks.prompt_edit [CHECKOUT…]

Each CHECKOUT is another version of aes, to measure beside this one.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.project import REPOSITORY, Project
from tests.provider import Provider, Say

AGENT = """
import json
from pathlib import Path

from openai import OpenAI

client = OpenAI()
ORDER = {"type": "object", "properties": {"order": {"type": "string", "description": "The order's number."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Use this to {name} an order.", "parameters": ORDER}}
    for name in ("find", "track", "refund", "cancel", "resend")
]

def run(message):
    messages = [{"role": "system", "content": Path("prompt.txt").read_text()}, {"role": "user", "content": message}]
    while True:
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        messages.append({"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "shipped"})
"""
PROMPT = "".join(
    f"Rule {n}: when a customer asks about an order, look it up first, and never guess.\n" for n in range(60)
)


def measure(checkout, folder):
    provider = Provider()
    numbers = itertools.count()  # As with a real model, no two answers are alike.

    def answer(seen):
        if seen.last == "shipped":
            return f"It has shipped ({next(numbers)})."
        return Say(calls=[("find", {"order": str(next(numbers))})])

    def git(*args):
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
        return subprocess.run(["git", *identity, *args], cwd=folder, check=True, capture_output=True).stdout

    def record():
        process = project.start("record", "--trials", 3, env={"PYTHONPATH": str(checkout)})
        output = process.communicate()
        assert process.returncode == 0, output

    provider.script = answer
    project = Project(folder, provider)
    project.agent(AGENT)
    project.write("prompt.txt", PROMPT)
    project.cases(*[{"expect": {"contains": "shipped"}}] * 30)
    record()
    git("init")
    git("add", "--all")
    git("commit", "--message", "Record")
    project.edit("prompt.txt", "Rule 30: when", "Rule 30: whenever")
    record()
    stored = sum(path.stat().st_size for path in folder.glob("recordings/**/*.json"))
    diff = git("diff", "--", "recordings")
    changed = [line for line in diff.splitlines() if line[:1] in b"+-" and line[:3] not in (b"+++", b"---")]
    print(
        f"{checkout}: recordings {stored / 1000:,.0f} KB, diff {len(diff) / 1000:,.0f} KB, "
        f"{len(changed):,} changed lines of {sum(map(len, changed)) / 1000:,.0f} KB"
    )


if __name__ == "__main__":
    for checkout in [REPOSITORY, *sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as folder:
            measure(checkout, Path(folder))
