"""Agents whose every call carries the whole conversation, beside the same agent with no aes.

Run it with: python -m benchmarks.loops [NAME…]
"""

import os
import shutil
import sys
from contextlib import contextmanager

from benchmarks.measure import AES, ROUNDS, main, medians, once, write
from tests.provider import Provider

CALLS = int(os.environ.get("CALLS", 300))
CHANGED_CALLS = int(os.environ.get("CHANGED_CALLS", 400))
SCREENSHOTS = int(os.environ.get("SCREENSHOTS", 50))
SCREENSHOT_BYTES = 300_000
SETTINGS = "agent = 'agent:run'\ntimeout = 3600\nredact = ['[a-z]+@example\\.com']\n"
IGNORE = "ignore = ['uuid', '$.metadata']\n"
AGENT = """
import base64, os, random, sys, uuid
from openai import OpenAI

client = OpenAI()
SYSTEM = "You work through a list of orders, one at a time, and note each. " * 31 + os.environ.get("RULE", "")

def text(number):
    return f"Order {{number}} is from ann@example.com. " + f"Line {{number}} of the order is in stock. " * 57

def screenshot(number):
    encoded = base64.b64encode(random.Random(number).randbytes({screenshot_bytes})).decode()
    return [{{"type": "image_url", "image_url": {{"url": "data:image/png;base64," + encoded}}}}]

def run(message):
    options = {{}}
    if {varies}:
        message += f" The session is {{uuid.uuid4()}}."
        options = {{"metadata": {{"process": str(os.getpid())}}}}
    messages = [{{"role": "system", "content": SYSTEM}}, {{"role": "user", "content": message}}]
    for number in range({calls}):
        if os.environ.get("FORGETS"):
            del messages[2:]
        messages.append({{"role": "user", "content": {content}(number)}})
        if number == {calls} - 1:
            messages.append({{"role": "user", "content": os.environ.get("LAST_WORDS", "That is all.")}})
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, **options).choices[0].message
        messages.append({{"role": "assistant", "content": reply.content}})
    return reply.content

if __name__ == "__main__":
    for _ in range(2 if "twice" in sys.argv else 1):
        assert run("Begin.") == "Noted."
"""


def project(folder, calls, content="text", *, varies=False):
    files = {
        "aes.toml": SETTINGS + IGNORE if varies else SETTINGS,
        "agent.py": AGENT.format(calls=calls, content=content, varies=varies, screenshot_bytes=SCREENSHOT_BYTES),
        "cases/suite.yaml": "cases:\n  - {id: long, input: Begin., expect: {contains: Noted}}\n",
    }
    return write(folder, files)


@contextmanager
def scripted_provider():
    def script(seen):
        provider.seen.clear()  # A child's peak memory starts from its parent's.
        return "Noted."

    provider = Provider()
    provider.script = script
    try:
        yield provider.environment
    finally:
        provider.stop()


def measured(folder, *, again=True, twice=False):
    """The median cost of the bare agent, and of each of aes's ways to run it."""

    def one_round(env):
        shutil.rmtree(folder / "recordings", ignore_errors=True)
        costs = {
            "bare": once((sys.executable, "agent.py"), folder, env),
            "record": once((*AES, "record"), folder, env),
            "replay": once((*AES, "run", "--replay"), folder, env),
        }
        if twice:
            costs["bare twice"] = once((sys.executable, "agent.py", "twice"), folder, env)
        if again:
            costs["record again"] = once((*AES, "record"), folder, env | {"LAST_WORDS": "That is the end."})
        return costs

    with scripted_provider() as env:
        return medians([one_round(env) for _ in range(ROUNDS)])


def beside_bare(work, costs):
    bare = costs["bare"]
    for name, cost in costs.items():
        if cost is not bare:
            cpu = cost.cpu / bare.cpu
            yield f"{work}, {name}: {cpu:.2f} × bare, {cost.megabytes / bare.megabytes:.2f} × its memory"


def loop(folder):
    yield from beside_bare(f"{CALLS} calls", measured(project(folder, CALLS)))


def ignore(folder):
    """Every request differs from the recorded one, in its first message and in a field."""
    project(folder, CALLS, varies=True)
    yield from beside_bare(f"{CALLS} calls with ignore", measured(folder))


def growth(folder):
    """aes's own cost is what it adds to the bare agent's. Recording has a check replay, so its peer talks twice."""
    short, long = (measured(project(folder / str(calls), calls), again=False, twice=True) for calls in (50, 500))
    for name, peer in (("record", "bare twice"), ("replay", "bare")):
        own_memory = [costs[name].megabytes - costs[peer].megabytes for costs in (short, long)]
        yield (
            f"500 calls against 50, {name}: {long[name].cpu / short[name].cpu:.1f} × the time, "
            f"where {peer} takes {long[peer].cpu / short[peer].cpu:.1f} ×; "
            f"aes's own memory: {own_memory[1] / own_memory[0]:.1f} ×"
        )


def all_changed(folder):
    """The system prompt is edited, so no call matches. The calls are one conversation, and then each stands alone."""
    project(folder, CHANGED_CALLS)

    def one_round(env):
        shutil.rmtree(folder / "recordings", ignore_errors=True)
        first = once((*AES, "record"), folder, env)
        return {"first": first, "again": once((*AES, "record"), folder, env | {"RULE": "Be kind."})}

    with scripted_provider() as env:
        for shape, forgets in (("in one conversation", ""), ("that stand alone", "1")):
            costs = medians([one_round(env | {"FORGETS": forgets}) for _ in range(ROUNDS)])
            ratio = costs["again"].cpu / costs["first"].cpu
            yield f"{CHANGED_CALLS} calls {shape}, all changed, record again: {ratio:.2f} × the first recording"


def screenshots(folder):
    project(folder, SCREENSHOTS, "screenshot")
    yield from beside_bare(f"{SCREENSHOTS} screenshots", measured(folder, again=False))
    stored = sum(path.stat().st_size for path in folder.rglob("*") if path.suffix in (".json", ".sqlite"))
    encoded = SCREENSHOTS * SCREENSHOT_BYTES * 4 / 3
    yield f"{SCREENSHOTS} screenshots, recording and history: {stored / encoded:.2f} × the images in base64"


if __name__ == "__main__":
    main(loop, ignore, growth, all_changed, screenshots)
