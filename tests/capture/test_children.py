"""Child processes. Every address here is a server of the test's own, on loopback."""

import json
import shutil
import socketserver
import ssl
import sys
import threading

import pytest
import trustme

from tests.provider import Provider, Raw, Say

CHILD = """
import json, os, sys, urllib.request

def ask(message, base=None):
    body = {"model": "gpt-4o-mini", "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": message}]}
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    url = (base or os.environ["OPENAI_BASE_URL"]) + "/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"] or "done"

def ask_into(path, message):
    with open(path, "w") as file:
        file.write(ask(message))

if __name__ == "__main__":
    print(ask(*sys.argv[1:]), end="")
"""
PRELUDE = """
import asyncio, concurrent.futures, multiprocessing, os, shlex, subprocess, sys, tempfile, time
import aes, child

COMMAND = [sys.executable, "-S", "child.py"]

def output(*words, **options):
    return subprocess.run([*COMMAND, *words], capture_output=True, text=True, **options).stdout
"""
WAYS = """
async def with_asyncio(message):
    process = await asyncio.create_subprocess_exec(*COMMAND, message, stdout=subprocess.PIPE)
    return (await process.communicate())[0].decode()

def by_file(start):
    def way(message):
        with tempfile.NamedTemporaryFile("r") as file:
            start(file.name, message)
            return file.read()
    return way

def line(path, message):
    return shlex.join([*COMMAND, message]) + " > " + path

def fork(path, message):
    if not (pid := os.fork()):
        child.ask_into(path, message)
        os._exit(0)
    os.waitpid(pid, 0)

def spawn_process(path, message):
    process = multiprocessing.get_context("spawn").Process(target=child.ask_into, args=(path, message))
    process.start()
    process.join()

def in_pool(function):
    def way(message):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(function, [message])[0]
    return way

WAYS = {
    "run": output,
    "own-env": lambda message: output(message, env={name: os.environ[name] for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL")}),
    "fixed-url": lambda message: output(message, os.environ["OPENAI_BASE_URL"]),
    "asyncio": lambda message: asyncio.run(with_asyncio(message)),
    "system": by_file(lambda *given: os.system(line(*given))),
    "posix-spawn": by_file(lambda *given: os.waitpid(os.posix_spawnp("sh", ["sh", "-c", line(*given)], os.environ), 0)),
    "spawnv": by_file(lambda *given: os.spawnvp(os.P_WAIT, "sh", ["sh", "-c", line(*given)])),
    "fork": by_file(fork),
    "spawn": by_file(spawn_process),
    "pool": in_pool(child.ask),
    "grandchild": in_pool(output),
}

def run(way):
    return WAYS[way](way)
"""


@pytest.fixture
def parent(project):
    project.write("child.py", CHILD)
    project.settings("retries = 0")
    return project


def echoes(*ids):
    return [{"id": name, "input": name, "expect": {"equals": f"echo: {name}"}} for name in ids]


def reasons(outcome):
    return {case["id"]: case.get("reason") for case in outcome.json["cases"] if case["status"] != "passed"}


def assert_each_has_one_call(outcome):
    assert (outcome.code, reasons(outcome)) == (0, {})
    assert {case["trials"][0]["usage"]["input_tokens"] for case in outcome.json["cases"]} == {10}


def warnings_of(outcome):
    return " ".join(outcome.trial.get("warnings", []))


def test_every_way_to_start_a_process_replays_and_goes_stale(parent):
    parent.agent(PRELUDE + WAYS)
    parent.cases(*echoes(*(line.split('"')[1] for line in WAYS.splitlines() if line.startswith('    "'))))
    assert_each_has_one_call(parent.record("--no-verify"))
    assert "sk-scripted" not in parent.on_disk()
    assert_each_has_one_call(parent.replay())
    parent.edit("child.py", "Be brief.", "Be kind.")
    assert set(reasons(parent.replay()).values()) == {"the system prompt changed"}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_64_children_at_once_never_mix(parent, provider):
    parent.agent("""
        import json, os, subprocess

        def run(message):
            body = json.dumps({"model": "gpt-4o-mini", "messages": [{"role": "user", "content": message}]})
            reply = subprocess.check_output(["curl", "-s", "--json", body, os.environ["OPENAI_BASE_URL"] + "/chat/completions"])
            return json.loads(reply)["choices"][0]["message"]["content"]
    """)
    together = threading.Barrier(64, timeout=100)
    provider.script = lambda seen: (together.wait(), f"echo: {seen.last}")[1]
    parent.cases(*echoes(*(f"n{number}" for number in range(64))))
    assert_each_has_one_call(parent.record("--concurrency", "64", "--no-verify"))
    assert_each_has_one_call(parent.replay("--concurrency", "64"))


def test_an_async_agent_may_block_the_event_loop_while_its_child_calls(parent):
    parent.agent(PRELUDE + "async def run(message): return output(message)")
    parent.cases(*echoes("one"))
    assert_each_has_one_call(parent.record())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_trials_share_works_for_each_in_turn(parent, method):
    parent.agent(
        PRELUDE + f"pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context({method!r}))\n"
        "def run(message): return pool.submit(child.ask, message).result()"
    )
    parent.cases(*echoes("one", "two", "three"))
    assert_each_has_one_call(parent.record())
    assert_each_has_one_call(parent.replay("-k", "two"))


def test_a_child_that_trials_share_is_never_green(parent, provider):
    parent.write(
        "server.py",
        "import child, sys\nfor line in sys.stdin:\n try: print(child.ask(line), flush=True)\n except Exception: print('sorry', flush=True)",
    )
    parent.agent(
        PRELUDE
        + """
import functools
from aes.capture import routes
routes._SECONDS_TO_EXIT = 0.1

@functools.cache
def server():
    return subprocess.Popen([sys.executable, "-S", "server.py"], stdin=-1, stdout=-1, text=True)

def run(message):
    print(message, file=server().stdin, flush=True)
    return server().stdout.readline()
"""
    )
    provider.say(Say(calls=[("refund", {})]))
    parent.cases({"expect": {"contains": "done"}}, {"expect": {"tools": {"forbidden": "refund"}}})
    outcome = parent.live("--concurrency", "1")
    assert "outlives its trial" in outcome.case["reason"]
    assert outcome.statuses == {"c0": "error", "c1": "error"}
    assert len(provider.seen) == 1


def test_a_child_that_ends_with_its_trial_is_a_blind_spot_for_another_that_wrote_to_it(parent):
    parent.write("server.py", "import child, sys\nfor line in sys.stdin: print(child.ask(line.strip()), flush=True)")
    parent.agent(
        PRELUDE
        + """
import threading
SERVER = [sys.executable, "-S", "server.py"]
servers, both, both_tasks = {}, threading.Barrier(2), asyncio.Barrier(2)

def blocking(role):
    if role == "owner":
        servers["blocking"] = subprocess.Popen(SERVER, stdin=-1, stdout=-1, text=True)
    both.wait()
    server = servers["blocking"]
    if role == "owner":
        both.wait()
        return server.communicate(role)[0]
    print(role, file=server.stdin, flush=True)
    answer = server.stdout.readline()
    both.wait()
    return answer

async def awaiting(role):
    if role == "owner":
        servers["awaiting"] = await asyncio.create_subprocess_exec(*SERVER, stdin=-1, stdout=-1)
    await both_tasks.wait()
    server = servers["awaiting"]
    if role == "owner":
        await both_tasks.wait()
        return (await server.communicate(b"owner"))[0].decode()
    server.stdin.write(b"guest\\n")
    answer = await server.stdout.readline()
    await both_tasks.wait()
    return answer.decode()
"""
    )
    roles = [(agent, role) for agent in ("blocking", "awaiting") for role in ("owner", "guest")]
    expect = {"tools": {"forbidden": "refund"}}
    parent.cases(*({"id": f"{a}-{role}", "agent": f"agent:{a}", "input": role, "expect": expect} for a, role in roles))
    blind = reasons(parent.live("--concurrency", "4"))
    assert set(blind) == {"blocking-guest", "awaiting-guest"}
    assert all("a process that another trial started" in reason for reason in blind.values())


def test_a_model_call_by_a_marked_tools_process_is_a_blind_spot_also_in_replay(parent):
    marked = "\n@aes.tool\ndef delegate(way):\n    return WAYS[way](way)\n\nrun = delegate\n"
    parent.agent(PRELUDE + WAYS + marked)
    ways = ("run", "fixed-url", "asyncio", "system", "posix-spawn", "spawnv", "fork", "pool", "grandchild")
    parent.cases(*echoes(*ways))
    assert reasons(parent.record()) == {}
    parent.cases(*({"id": way, "input": way, "expect": {"tools": {"forbidden": "refund"}}} for way in ways))
    blind = reasons(parent.replay())
    assert set(blind) == set(ways)
    assert all("a process of the marked tool `delegate` calls a model" in reason for reason in blind.values())


def test_a_model_call_by_a_session_that_an_earlier_marked_call_started_is_a_blind_spot(parent):
    parent.agent(
        PRELUDE
        + """
sessions = []

@aes.tool
def open_session():
    sessions.append(subprocess.Popen("sh", stdin=-1, stdout=-1, text=True))

@aes.tool
def shell(line):
    return sessions.pop().communicate(line)[0]

def run(message):
    open_session()
    return shell(shlex.join([*COMMAND, message]))
"""
    )
    parent.cases(*echoes("one"))
    assert reasons(parent.record()) == {}
    parent.cases({"id": "one", "input": "one", "expect": {"tools": {"forbidden": "refund"}}})
    assert "calls a model" in reasons(parent.replay())["one"]


def test_a_marked_tools_other_traffic_goes_out_unrecorded_and_hides_nothing(parent, secure, provider):
    parent.agent(
        PRELUDE
        + f"""
FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).status, end='')"

@aes.tool
def fetch(url):
    return subprocess.check_output([sys.executable, "-S", "-c", FETCH, url], text=True)

def run(message):
    return fetch("{provider.url}/page") + fetch("https://{secure.place}/page")
"""
    )
    provider.script = secure.script = lambda seen: Raw("a page")
    parent.cases({"expect": {"equals": "200200", "tools": {"forbidden": "refund"}}})
    outcome = parent.record(env=secure.trust)
    assert (reasons(outcome), warnings_of(outcome)) == ({}, "")
    assert "a page" not in parent.on_disk()
    assert parent.replay().code == 0


def test_terminate_ends_a_fork(parent):
    parent.agent("""
        import multiprocessing, time

        def run(message):
            process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
            process.start()
            process.terminate()
            process.join()
            return str(process.exitcode)
    """)
    parent.cases({"expect": {"equals": "-15"}})
    assert reasons(parent.live()) == {}


def test_a_childs_forbidden_tool_fails_the_case(parent, provider):
    parent.agent(PRELUDE + "run = lambda message: output(message)")
    provider.say(Say(calls=[("refund", {})]))
    parent.cases({"expect": {"tools": {"forbidden": "refund"}}})
    assert parent.live().statuses == {"c0": "failed"}


def test_a_marked_tool_in_a_fork_is_refused_when_recording(parent):
    parent.agent(
        PRELUDE + "@aes.tool\ndef refund(): return 'paid'\n"
        "def run(message):\n  with multiprocessing.get_context('fork').Pool(1) as pool: return pool.apply(refund)"
    )
    parent.cases({"expect": {"equals": "paid"}})
    outcome = parent.record("--no-verify")
    assert outcome.code == 1 and "another process" in outcome.case["reason"]


@pytest.fixture
def secure(parent):
    """A scripted provider that speaks HTTPS, and the variable with which aes trusts it."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    server = Provider()
    server.get_request = lambda: (context.wrap_socket(server.socket.accept()[0], server_side=True), ("127.0.0.1", 0))
    authority.cert_pem.write_to_path(parent.path / "authority.pem")
    server.place = f"localhost:{server.server_port}"
    server.trust = {"SSL_CERT_FILE": str(parent.path / "authority.pem")}
    parent.agent(PRELUDE + f"run = lambda message: output(message, 'https://{server.place}/v1')")
    parent.cases(*echoes("one"))
    yield server
    server.stop()


@pytest.fixture
def users_proxy():
    """It notes the head of each request, and refuses it."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            server.heard.append(self.request.recv(4000).decode())
            self.request.sendall(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.heard = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_https_is_recorded_and_replayed(parent, secure):
    assert_each_has_one_call(parent.record(env=secure.trust))
    assert_each_has_one_call(parent.replay())
    assert len(secure.seen) == 1


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_node_with_an_address_of_its_own_is_recorded(parent, secure, provider):
    parent.write(
        "agent.mjs",
        """
        import http from "node:http";
        import https from "node:https";
        import { text } from "node:stream/consumers";

        const [way, url] = (await text(process.stdin)).split(" ");
        const body = JSON.stringify({ model: "gpt-4o-mini", messages: [{ role: "user", content: way }] });
        const library = url.startsWith("https") ? https : http;
        const reply =
          way === "fetch"
            ? (await fetch(url, { method: "POST", body })).body
            : await new Promise((resolve) => library.request(url, { method: "POST" }, resolve).end(body));
        console.log(JSON.parse(await text(reply)).choices[0].message.content);
        """,
    )
    asked = [(way, base) for way in ("fetch", "request") for base in (f"https://{secure.place}", provider.url)]
    common = {"agent": "cmd:node agent.mjs"}
    parent.cases(
        *(common | {"input": f"{w} {b}/v1/chat/completions", "expect": {"equals": f"echo: {w}"}} for w, b in asked)
    )
    assert_each_has_one_call(parent.record("--no-verify", env=secure.trust))
    assert_each_has_one_call(parent.replay())
    assert len(secure.seen) == 2


def test_a_childs_websocket_goes_out_live_and_is_never_saved(parent, provider):
    parent.write(
        "child.py",
        """
        import http.client, os
        from urllib.parse import urlsplit
        if __name__ == "__main__":
            base = urlsplit(os.environ["OPENAI_BASE_URL"])
            connection = http.client.HTTPConnection(base.netloc)
            connection.request("GET", base.path + "/realtime", headers={"upgrade": "websocket", "connection": "upgrade"})
            print(connection.getresponse().status, end="")
        """,
    )
    parent.agent(PRELUDE + "run = lambda message: output()")
    provider.say(Raw(status=101))
    parent.cases({"expect": {"equals": "101"}})
    assert "WebSocket to 127.0.0.1" in parent.record("--no-verify").case["reason"]
    assert [(seen.path, seen.headers["upgrade"]) for seen in provider.seen] == [("/v1/realtime", "websocket")]


def test_an_allowed_host_is_reached_in_replay_unrecorded(parent, secure):
    parent.settings(f'allow_hosts = ["{secure.place}"]')
    assert parent.record("--no-verify", env=secure.trust).code == 0
    assert parent.replay(env=secure.trust).code == 0
    assert len(secure.seen) == 2


def test_a_child_that_does_not_trust_the_proxy_is_an_error_though_it_is_swallowed(parent, secure):
    parent.edit("child.py", "def ask(", "os.environ['SSL_CERT_FILE'] = 'authority.pem'\ndef ask(")
    parent.cases({"expect": {"not_contains": "rude"}})
    assert "did not trust aes's certificate for localhost" in parent.record(env=secure.trust).case["reason"]


@pytest.mark.parametrize("allowed", ["", "localhost"])
def test_the_users_proxy_stays_upstream(parent, secure, users_proxy, allowed):
    parent.settings(f'allow_hosts = ["{allowed or "other.test"}"]')
    parent.live(
        env={
            "https_proxy": f"http://me:word@127.0.0.1:{users_proxy.server_address[1]}",
            "no_proxy": None,
            "NO_PROXY": None,
        }
    )
    (head,) = users_proxy.heard
    assert head.startswith(f"CONNECT {secure.place} ") and "Basic bWU6d29yZA==" in head
    assert not secure.seen


def test_the_proxy_needs_the_token(parent, provider):
    parent.write(
        "child.py",
        f"""
        import base64, http.client, os
        def status(method, target, password):
            connection = http.client.HTTPConnection(os.environ["HTTP_PROXY"].partition("@")[2])
            headers = {{"Proxy-Authorization": "Basic " + base64.b64encode(b"aes:" + password).decode()}} if password else {{}}
            connection.request(method, target, headers=headers)
            return connection.getresponse().status
        if __name__ == "__main__":
            asked = [("GET", "{provider.url}/"), ("CONNECT", "127.0.0.1:{provider.server_port}")]
            print({{status(*ask, password) for ask in asked for password in (b"", b"0" * 32, b"\\xff")}}, end="")
        """,
    )
    parent.agent(PRELUDE + "run = lambda message: output()")
    parent.cases({"expect": {"equals": "{407}"}})
    assert parent.live().code == 0
    assert not provider.seen


def test_no_process_holds_a_real_key_in_replay_unless_its_host_is_allowed(parent):
    parent.agent("""
        import os, subprocess

        def run(message):
            given = {"GROQ_API_KEY": "gsk-in-code-0123456789", "HEADER": "Bearer gsk-in-code-0123456789"}
            shown = subprocess.check_output(["/bin/sh", "-c", "echo $GROQ_API_KEY $HEADER"], env=given, text=True)
            return str([key in shown + str(os.environ) for key in ("gsk-in-code", "sk-held", "sk-ant-held")])
    """)
    parent.cases({"expect": {"contains": "["}})
    assert parent.record().code == 0
    keys = {
        "OPENAI_API_KEY": "sk-held-0123456789",
        "COPY": "sk-held-0123456789",
        "ANTHROPIC_API_KEY": "sk-ant-held-0123456789",
    }
    assert parent.replay(env=keys).trial["output"] == "[False, False, False]"
    parent.settings('allow_hosts = ["*.anthropic.com"]')
    assert parent.replay(env=keys).trial["output"] == "[False, False, True]"


def test_a_process_with_no_model_call_is_named_in_every_report(parent):
    parent.agent("import subprocess\nrun = lambda message: subprocess.getoutput('echo hello')")
    parent.cases({"expect": {"equals": "hello"}})
    assert parent.record().code == 0
    files = ("report.json", "report.xml", "report.md", "report.html")
    outcome = parent.aes("run", *(word for name in files for word in ("--output", name)), offline=True)
    assert outcome.code == 0
    for text in (" ".join(outcome.out.split()), *map(parent.read, files)):
        assert "started a process, and aes saw no model call" in text


def test_processes_of_aes_of_marked_tools_and_of_the_standard_library_are_not_the_agents(parent):
    parent.agent("""
        import platform, subprocess, aes

        @aes.tool
        def shell():
            return subprocess.getoutput("echo done")

        def run(message):
            platform.uname().processor
            return shell()
    """)
    unproxied = 'test -z "$HTTPS_PROXY"'
    parent.cases({"workspace": {"setup": [unproxied]}, "expect": {"equals": "done", "command": unproxied}})
    outcome = parent.record(env={"HTTPS_PROXY": None})
    assert (outcome.code, warnings_of(outcome)) == (0, ""), outcome.text


def test_a_take_from_before_children_were_seen_is_fresh_only_while_they_make_no_call(parent, provider):
    parent.agent("run = lambda message: 'done'")
    parent.cases({"expect": {"equals": "done"}})
    assert parent.record().code == 0
    fetch = f"import urllib.request; urllib.request.urlopen('{provider.url}/page')"
    parent.agent(
        PRELUDE + f"def run(message):\n  subprocess.run([sys.executable, '-S', '-c', {fetch!r}])\n  return 'done'"
    )
    provider.say(Raw({}))
    assert parent.replay().statuses == {"c0": "stale"}

    parent.unseal("recordings/suite/c0.json")
    recording = json.loads(parent.read("recordings/suite/c0.json"))
    del recording["takes"][0]["saw_children"]
    parent.write("recordings/suite/c0.json", json.dumps(recording))
    assert parent.replay().statuses == {"c0": "stale"}

    parent.agent(PRELUDE + "def run(message):\n  subprocess.run(['true'])\n  return 'done'")
    assert parent.replay().statuses == {"c0": "passed"}


def test_a_marked_tool_in_a_program_is_not_recorded_and_does_not_run_in_replay(project):
    project.write("aes.toml", f'agent = "cmd:{sys.executable} agent.py"')
    project.agent("""
        import contextlib, os, aes

        @aes.tool
        def refund():
            open("refunded", "w").close()

        with contextlib.suppress(Exception):
            os.environ.get("QUIET") or refund()
        print("done")
    """)
    project.cases({"expect": {"equals": "done"}})
    assert project.live().code == 0
    refused = project.record().case
    assert refused["status"] == "error" and "`refund` is called in another program" in refused["reason"]
    (project.path / "refunded").unlink()
    assert project.record(env={"QUIET": "1"}).code == 0
    assert project.replay().statuses == {"c0": "stale"}
    assert not (project.path / "refunded").exists()

    project.edit("agent.py", "@aes.tool\n", "")
    assert project.replay().code == 0


@pytest.mark.parametrize("suffix", ["", "/v1"])
def test_anthropics_base_url_serves_sdks_that_add_the_version_and_those_that_do_not(parent, provider, suffix):
    parent.write(
        "child.py",
        """
        import json, os, urllib.request
        body = json.dumps({"model": "claude-haiku-4-5", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]})
        for path in ("/messages", "/v1/messages") if __name__ == "__main__" else ():
            urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + path, body.encode()).read()
        """,
    )
    parent.agent(PRELUDE + "run = lambda message: output()")
    parent.cases({"expect": {"equals": ""}})
    assert parent.live(env={"ANTHROPIC_BASE_URL": provider.url + suffix}).code == 0
    assert [seen.path for seen in provider.seen] == ["/v1/messages"] * 2


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_reaches_an_allowed_host(parent, secure):
    secure.script = lambda seen: Raw(
        "a" * 40 + "\trefs/heads/main\n" if "info/refs" in seen.path else "", headers={"content-type": "text/plain"}
    )
    parent.agent(
        f"import subprocess\nrun = lambda message: subprocess.getoutput('git ls-remote https://{secure.place}/r.git')"
    )
    parent.settings('allow_hosts = ["localhost"]')
    parent.cases({"expect": {"contains": "refs/heads/main"}})
    outcome = parent.record(env=secure.trust)
    assert outcome.code == 0, outcome.text
