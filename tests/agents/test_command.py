import json
import os
import shlex
import shutil
import sys
import time

import pytest

from tests.project import REPOSITORY
from tests.provider import Raw, Say

ASKING = """
import http.client, json, os, sys
from urllib.parse import urlsplit

def post(url, body):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    connection.request("POST", parts.path, json.dumps(body), headers)
    return connection.getresponse()

message = sys.stdin.read()
messages = [*json.load(open(os.environ["AES_HISTORY_FILE"])), {"role": "user", "content": message}]
body = {"model": "gpt-4o-mini", "messages": messages}
chat = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
"""


def command(project, source):
    project.write("agent.py", source)
    line = f"cmd:{shlex.quote(sys.executable)} -S agent.py"
    project.write("aes.toml", f"agent = {json.dumps(line)}\nretries = 0\n")


def outputs(outcome):
    return [case["trials"][0]["output"] for case in outcome.json["cases"]]


def test_a_conversation_replays_with_no_key_and_goes_stale(project, provider):
    command(
        project,
        ASKING
        + """
if message == "claude":
    print(json.load(post(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body))["content"][0]["text"])
else:
    print(json.load(post(chat, body))["choices"][0]["message"]["content"])
""",
    )
    provider.script = lambda seen: f"{len(seen.body['messages'])}: {seen.last}"
    project.cases(
        {"turns": ["один", "two 🙂"], "expect": {"equals": "3: two 🙂"}},
        {"input": "claude", "expect": {"equals": "1: claude"}},
    )
    recorded = project.record()
    assert recorded.code == 0, recorded.text
    assert {seen.path for seen in provider.seen} == {"/v1/chat/completions", "/v1/messages"}
    assert provider.seen[0].headers["authorization"] == "Bearer sk-scripted-0123456789abcdef"
    assert "sk-scripted" not in project.on_disk()
    replayed = project.replay()
    assert replayed.code == 0, replayed.text
    assert replayed.trial["usage"]["input_tokens"] == 20
    project.edit("agent.py", "gpt-4o-mini", "gpt-4o")
    assert set(project.replay().statuses.values()) == {"stale"}


def test_input_context_failures_and_shell_lines(project):
    def case(line, **more):
        return {"agent": f"cmd:{line}", "expect": {"not_contains": "zzz"}} | more

    project.cases(
        case("cat", input={"a": ["é", 1]}),
        case("tr a-z A-Z | rev", input="abc"),
        case('cat "$AES_CONTEXT_FILE"', context={"plan": "pro"}),
        case("seq 100 >&2; exit 3"),
        case("no-such-program-here"),
        case("yes"),
    )
    outcome = project.live()
    assert outputs(outcome)[:3] == ['{"a": ["é", 1]}', "CBA", '{"plan":"pro"}']
    failed, missing, endless = (case["reason"] for case in outcome.json["cases"][3:])
    assert "status 3" in failed and failed.endswith("99\n100") and "\n50\n" not in failed
    assert 'cannot start "no-such-program-here"' in missing
    assert "more than the limit" in endless


def test_in_a_workspace_the_projects_script_is_still_found(project):
    command(
        project,
        """
        import os
        print(os.listdir(), os.path.samefile(".", os.environ["AES_WORKSPACE"]), open("note.txt").read())
        """,
    )
    project.cases({"workspace": {"files": {"note.txt": "hello"}}, "expect": {"equals": "['note.txt'] True hello"}})
    outcome = project.live()
    assert outcome.code == 0, outcome.text


def test_replay_ignores_the_base_url_and_withholds_the_real_key(project, provider):
    reads = "reply = post(chat, body)\nreply.read()\n"
    command(project, ASKING + reads + "print(reply.status, os.environ['OPENAI_API_KEY'][:3])")
    project.cases({"expect": {"contains": "200"}})
    assert project.record().code == 0
    # Another path on the same server: were the call to go out, it would still be noticed.
    elsewhere = {"OPENAI_BASE_URL": f"{provider.url}/elsewhere", "OPENAI_API_KEY": "sk-held-0123456789"}
    assert project.replay(env=elsewhere).trial["output"] == "200 aes"


@pytest.mark.parametrize(("line", "said"), [("cmd:", "is empty"), ("cmd:echo 'a", "no closing quotation")])
def test_a_bad_line_is_refused_before_anything_runs(project, line, said):
    project.cases({"expect": {"equals": "x"}})
    outcome = project.aes("run", "--agent", line)
    assert outcome.code == 2 and said in outcome.err


def test_a_timeout_ends_the_whole_process_group(project):
    os.mkfifo(project.path / "held")
    held = os.open(project.path / "held", os.O_RDONLY | os.O_NONBLOCK)
    project.cases({"agent": "cmd:(echo up; sleep 60) > held & wait", "timeout": 1, "expect": {"equals": "x"}})
    assert "timed out" in project.live().case["reason"]
    os.set_blocking(held, True)
    started = time.monotonic()
    with open(held) as pipe:
        assert pipe.read() == "up\n"  # Ends only when no process holds the pipe.
    assert time.monotonic() - started < 30


def test_the_proxy_serves_only_its_own_paths(project, provider):
    command(
        project,
        ASKING
        + """
host, token = chat.split("/")[2:4]
paths = ["v1/chat/completions", "0" * 32 + "/openai/v1/chat/completions", token + "/other/v1/x"]
paths += [token + "/openai/v1/../x", token + "/openai/v1/%2e%2e/x", token + "/anthropic@x/"]
print(host.split(":")[0], {post(f"http://{host}/{path}", body).status for path in paths})
""",
    )
    project.cases({"expect": {"equals": "127.0.0.1 {404}"}})
    assert project.live().code == 0
    assert not provider.seen


def test_a_stream_arrives_as_it_is_sent_and_reading_past_its_close_is_stale(project, provider):
    command(project, ASKING + "print(post(chat, body).readline().decode().strip())")
    event = 'data: {"choices": [{"index": 0, "delta": {"content": "1"}}]}'
    provider.say(Raw([f"{event}\n\n"] * 2, headers={"content-type": "text/event-stream"}, pause=30))
    project.cases({"timeout": 20, "expect": {"equals": event}})
    assert project.record().code == 0
    assert project.replay().code == 0
    project.edit("agent.py", "readline", "read")
    assert "read further" in project.replay("--timeout", "1.5").case["reason"]


@pytest.mark.parametrize("reply", [Raw(drop=True), Raw(["data: 1\n\n"], drop=True), Raw({}, status=500)])
def test_a_providers_fault_is_an_error_though_the_command_swallows_it(project, provider, reply):
    command(project, ASKING + "try: post(chat, body).read()\nexcept Exception: pass\nprint('sorry')")
    provider.say(reply)
    project.cases({"expect": {"equals": "sorry"}})
    assert project.record().case["reason"].startswith("provider error")


@pytest.mark.slow
def test_the_node_example_records_and_replays(project, provider):
    example = REPOSITORY / "examples" / "node"
    if not (shutil.which("node") and (example / "node_modules").is_dir()):
        pytest.skip("needs Node, and `npm install` in examples/node")
    shutil.copytree(example, project.path, ignore=shutil.ignore_patterns("node_modules"), dirs_exist_ok=True)
    (project.path / "node_modules").symlink_to(example / "node_modules")

    def script(seen):
        if seen.body["messages"][-1]["role"] == "tool":
            return f"It is {seen.last}."
        return Say(calls=[("order_status", {"order": "A17"})]) if "A17" in seen.last else "Which order?"

    provider.script = script
    recorded = project.record()
    assert recorded.code == 0, recorded.text
    assert all(seen.body["stream"] and seen.headers["x-stainless-lang"] == "js" for seen in provider.seen)
    replayed = project.replay()
    assert replayed.code == 0, replayed.text
    assert [(c["name"], c["result"]) for c in replayed.trial["tool_calls"]] == [("order_status", "shipped")]
    project.edit("agent.mjs", "Be brief", "Be kind")
    assert "system prompt" in project.replay().case["reason"]
