"""Each remedy for a take that is refused or stale is followed. The run is then green, and a real change is red."""

import re
import textwrap
import tomllib
from dataclasses import dataclass, field

import pytest

from tests.provider import Raw, Say, spoken

PRELUDE = """
import http.client, itertools, os, random, secrets, socket, threading, time, urllib.request
import aes, httpx2, openai

client = openai.OpenAI(max_retries=0)
SERVICE = os.environ["OPENAI_BASE_URL"]

def ask(text, **options):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    return client.chat.completions.create(model="m", messages=messages, **options).choices[0].message.content
"""
MARK = ("def tool(", "@aes.tool\ndef tool(")


@dataclass
class Row:
    """An agent, and words of the remedy that it gets. The remedy's own settings are pasted, and `edit` is made."""

    says: str
    source: str
    edit: tuple = ("", "")
    settings: dict = field(default_factory=dict)
    """For a remedy that names a setting and leaves its value to the user."""
    expect: dict = field(default_factory=lambda: {"contains": "echo"})


REFUSED = {
    "model_error": Row(
        "expected_errors = ",
        """
        def run(message):
            try:
                return ask("rejected")
            except openai.BadRequestError:
                return "echo"
        """,
    ),
    "empty_answer": Row("expected_errors = ", "def run(message): return ask('filtered') or 'echo'"),
    "service_error": Row(
        "expected_errors = ", "def run(message): return ask(str(httpx2.get(SERVICE + '/denied').status_code))"
    ),
    "unknown_encoding": Row(
        "Ask for gzip with Accept-Encoding",
        "def run(message): return ask(str(httpx2.get(SERVICE + '/packed', headers={}).status_code))",
        ("headers={}", "headers={'Accept-Encoding': 'gzip'}"),
    ),
    "large_download": Row(
        "limit of 64 MB. Mark the tool that downloads it with @aes.tool",
        """
        def tool():
            with httpx2.stream("GET", SERVICE + "/large") as response:
                return sum(map(len, response.iter_bytes()))

        def run(message): return ask(str(tool()))
        """,
        MARK,
    ),
    "large_result": Row(
        "limit of 64 MB. Return only what is needed",
        """
        @aes.tool
        def tool(): return bytes(65 * 2**20)

        def run(message): return ask(str(tool()[0]))
        """,
        ("65 * 2**20", "1"),
    ),
    "endless_result": Row(
        "Have it yield only what is needed",
        """
        @aes.tool
        def tool(): yield from itertools.repeat(7)

        def run(message): return ask(str(next(tool())))
        """,
        ("repeat(7)", "repeat(7, 1)"),
    ),
    "object_result": Row(
        "Return JSON data",
        """
        @aes.tool
        def tool(): return threading.Lock()

        def run(message): return ask(str(bool(tool())))
        """,
        ("threading.Lock()", "{'locked': True}"),
    ),
    "reply_header": Row(
        "list its name in keep_headers",
        "def run(message): return ask(httpx2.get(SERVICE + '/plain').headers['x-next-page'])",
        settings={"keep_headers": ["x-next-page"]},
    ),
    "raw_socket": Row(
        "Mark the tool that makes it with @aes.tool",
        """
        def tool():
            with socket.create_connection(("127.0.0.1", httpx2.URL(SERVICE).port)) as connection:
                connection.sendall(b"GET /plain HTTP/1.1\\r\\n\\r\\n")
                return connection.recv(12).decode()

        def run(message): return ask(tool())
        """,
        MARK,
    ),
    "varying_words": Row(
        "Mark the function that makes what varies with @aes.tool",
        """
        def tool(): return " ".join(random.SystemRandom().choices(["tea", "milk", "jam"], k=30))

        def run(message): return ask(tool())
        """,
        MARK,
    ),
    "runs_once": Row(
        "Mark tools that cannot run twice with @aes.tool",
        """
        def tool(): os.mkdir("made")

        def run(message):
            answer = ask(message)
            tool()
            return answer
        """,
        ('def tool(): os.mkdir("made")', '@aes.tool\ndef tool(): os.mkdir("made again")'),
    ),
    "varying_verdict": Row(
        "Mark what varies between runs",
        """
        def tool(): return os.path.exists("seen") or open("seen", "w").close()

        def run(message):
            answer = ask(message)
            return "" if tool() else answer
        """,
        ('def tool(): return os.path.exists("seen")', '@aes.tool\ndef tool(): return os.path.exists("other")'),
    ),
    "cached_action": Row(
        "list its URL in shared_requests",
        """
        known = {}

        def run(message):
            answer = ask(message)
            if not known:
                known["rates"] = httpx2.post(SERVICE + "/rates", json={"of": "EUR"}).text
            return answer
        """,
        settings={"shared_requests": ["*/rates"]},
    ),
    "made_at_import": Row(
        "ignore = ",
        """
        STARTED = secrets.token_hex(8)

        def run(message): return ask(f"Instance {STARTED} is up")
        """,
    ),
    "late_call": Row(
        "Wait for it before answering",
        """
        def run(message):
            answer = ask(message)
            later = threading.Timer(0.5, httpx2.get, [SERVICE + "/plain"])
            later.start()
            return answer
        """,
        ("later.start()", "later.start(); later.join()"),
    ),
    "model_in_a_tool": Row(
        "list the tool in watched_tools instead",
        """
        @aes.tool
        def consult(): return ask("hi")

        def run(message): return consult()
        """,
        ("@aes.tool\n", ""),
        {"watched_tools": ["model_in_a_tool:consult"]},
        {"max_tokens": 100},
    ),
    "tool_in_text": Row(
        "watched_tools",
        """
        def lookup(): return "found"

        def run(message):
            return globals()[ask("Action: lookup").split()[-1]]()
        """,
        settings={"watched_tools": ["tool_in_text:lookup"]},
        expect={"tools": {"required": ["lookup"]}},
    ),
}
STALE = {
    "header": Row('ignore = ["header:', "def run(message): return ask(message, extra_headers={'X-Team': 'before'})"),
    "option": Row(
        "safe to add to: ignore = ", "def run(message): return ask(message, prompt_cache_retention='before')"
    ),
}


def script(seen):
    if seen.path.endswith("/packed") and seen.headers["accept-encoding"] != "gzip":
        return Raw(b"\xff\xfe\x00", headers={"content-encoding": "compress"})
    if seen.path.endswith("/large"):
        return Raw([bytes(2**20)] * 65)
    if not seen.path.endswith("/completions"):
        return Raw({}, 403 if seen.path.endswith("/denied") else 200, {"x-next-page": "2"})
    if seen.last.startswith("Action"):
        return seen.last
    if seen.last == "filtered":
        reply = spoken(seen.path, seen.body, Say())
        reply.body["choices"][0]["finish_reason"] = "content_filter"
        return reply
    return Raw({"error": "no"}, 400) if seen.last == "rejected" else f"echo: {seen.last}"


def set_up(project, rows):
    project.provider.script = script
    for name, row in rows.items():
        project.write(f"{name}.py", PRELUDE + textwrap.dedent(row.source))
    project.cases(*({"id": name, "agent": f"{name}:run", "expect": row.expect} for name, row in rows.items()))


def follow(project, rows, outcome):
    settings, unsaid = {}, {}
    for case in outcome.json["cases"]:
        row = rows[case["id"]]
        said = "\n".join(
            [case["reason"], *(line for each in case["trials"][0].get("drift", ()) for line in each["lines"])]
        )
        if case["status"] == "passed" or row.says not in said:
            unsaid[case["id"]] = said
        for part in (row.settings, *map(tomllib.loads, re.findall(r"\w+ = \[.*\]", said))):
            for name, values in part.items():
                settings.setdefault(name, []).extend(values)
        project.edit(f"{case['id']}.py", *row.edit)
    assert not unsaid
    project.settings("\n".join(f"{name} = [{', '.join(map(literal, values))}]" for name, values in settings.items()))


def literal(text):
    return f"'{text}'"


def assert_green_until_the_prompt_changes(project, rows):
    assert project.replay().statuses == dict.fromkeys(rows, "passed")
    for name in rows:
        project.edit(f"{name}.py", "Be brief.", "Be kind.")
    assert project.replay().statuses == dict.fromkeys(rows, "stale")


@pytest.mark.slow
def test_the_remedy_for_a_refused_take_works(project):
    set_up(project, REFUSED)
    follow(project, REFUSED, project.record())
    recorded = project.record()
    assert {case["id"]: case["reason"] for case in recorded.json["cases"] if case["status"] != "passed"} == {}
    assert_green_until_the_prompt_changes(project, REFUSED)


def test_the_remedy_for_a_harmless_edit_needs_no_recording(project):
    set_up(project, STALE)
    assert project.record().code == 0
    for name in STALE:
        project.edit(f"{name}.py", "before", "after")
    follow(project, STALE, project.replay())
    assert_green_until_the_prompt_changes(project, STALE)
