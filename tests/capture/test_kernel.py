"""The kernel's guard, as an ordinary user. Every connection is to a server of the test's own, on loopback."""

import json
import os
import shutil
import socketserver
import subprocess
import sys
import threading

import psutil
import pytest

from tests.project import REPOSITORY

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")

CLIENT = r"""
#include <arpa/inet.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int talk(const char *host, int port, const char *data) {
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = inet_addr(host)};
    char reply[8];
    int s = socket(AF_INET, SOCK_STREAM, 0);
    int heard = !connect(s, (void *)&to, sizeof to) && send(s, data, strlen(data), MSG_NOSIGNAL) > 0 && read(s, reply, 8) > 0;
    close(s);
    return heard;
}

struct job { const char *host; int port; const char *data; };
static void *work(void *job) { struct job *j = job; return (void *)(long)talk(j->host, j->port, j->data); }

int talk_in_a_thread(const char *host, int port, const char *data) {
    struct job job = {host, port, data};
    pthread_t thread;
    void *heard;
    pthread_create(&thread, 0, work, &job);
    pthread_join(thread, &heard);
    return heard != 0;
}

int main(int count, char **words) { return !talk(words[1], atoi(words[2]), words[3]); }
"""

AGENT = r"""
import ctypes, os, subprocess, threading
import aes

CLIENT, HOST, PORT = os.environ["CLIENT"], os.environ.get("HOST", "127.0.0.1"), os.environ.get("PORT", "0")
SAYS = {"http": "GET / HTTP/1.0\r\n\r\n", "database": "PING\r\n"}
NODE = "const [h, p, d] = process.argv.slice(1), s = require('net').connect(p, h); s.write(d);" \
       "s.on('data', () => process.exit(0)).on('close', () => process.exit(1))"
library = ctypes.CDLL(CLIENT + ".so")

def succeeds(*command, **options):
    return subprocess.run(command, stderr=subprocess.DEVNULL, **options).returncode == 0

WAYS = {
    "library": lambda data: library.talk(HOST.encode(), int(PORT), data.encode()),
    "locked": lambda data: ctypes.PyDLL(CLIENT + ".so").talk(HOST.encode(), int(PORT), data.encode()),
    "thread": lambda data: library.talk_in_a_thread(HOST.encode(), int(PORT), data.encode()),
    "static": lambda data: succeeds(CLIENT, HOST, PORT, data),
    "bare": lambda data: succeeds("env", "-i", CLIENT, HOST, PORT, data),
    "spawned": lambda data: not ctypes.CDLL(None).system(f"{CLIENT} {HOST} {PORT} '{data}'".encode()),
    "node": lambda data: succeeds("node", "-e", NODE, HOST, PORT, data),
}

@aes.tool
def marked(way):
    return WAYS[way](SAYS["http"])

def seeded():
    assert all(WAYS[way](SAYS["http"]) for way in ("library", "thread", "static"))

def run(message):
    kind, _, way = message.partition("-")
    if kind == "marked":
        return "heard" if marked(way) else "nothing"
    if kind == "quiet" or os.environ.get("QUIET"):
        return "heard"
    return "heard" if WAYS[way](SAYS[kind]) or kind == "http" else "nothing"
"""
WAYS = ["library", "locked", "thread", "static", "bare", "spawned", *(["node"] if shutil.which("node") else [])]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    (folder / "client.c").write_text(CLIENT)
    for options in (["-shared", "-fPIC", "-o", "client.so"], ["-static", "-o", "client"]):
        if subprocess.run(["cc", "-pthread", "client.c", *options], cwd=folder).returncode:
            pytest.skip("needs a C library that can be linked statically")
    return folder


@pytest.fixture
def server():
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            if data := self.request.recv(1000):
                heard.append(data.split()[0].decode())
                self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listening:
        heard = listening.heard = []
        listening.port = listening.server_address[1]
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.fixture
def native(project, built, server):
    """A project whose agent has native clients."""
    shutil.copytree(built, project.path / "bin")
    project.agent(AGENT)
    project.env = {"CLIENT": str(project.path / "bin/client"), "PORT": str(server.port)}
    return project


def cases(project, messages, **more):
    project.cases(*({"id": each, "input": each, "expect": {"equals": "heard"}} | more for each in messages))


def as_a_user(project, *args, **env):
    """Run `aes` with no capability, in a user namespace where the tests' own files stay readable."""
    drop = ["unshare", "--user", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
    command = [*drop, sys.executable, "-m", "aes", *args, "--format", "json"]
    environment = project.environment(env=project.env | env)
    done = subprocess.run(command, cwd=project.path, env=environment, capture_output=True, text=True, timeout=200)
    report = json.loads(done.stdout or pytest.fail(done.stderr))
    assert report["run"]["guard"] == "kernel", report["run"]["warnings"]
    return {case["id"]: case for case in report["cases"]}


def statuses(cases):
    return {name: case["status"] for name, case in cases.items()}


@pytest.mark.slow
def test_native_http_is_not_recorded_or_let_out(native, server):
    http = [f"http-{way}" for way in WAYS]
    cases(native, ["quiet", *http])
    native.settings("concurrency = 1")
    recorded = as_a_user(native, "record", "--no-verify")
    assert statuses(recorded) == {"quiet": "passed"} | dict.fromkeys(http, "error")
    assert server.heard == ["GET"] * len(http)
    assert native.record(env=native.env | {"QUIET": "1"}).code == 0

    server.heard.clear()
    replayed = as_a_user(native, "run", "--replay")
    assert statuses(replayed) == {"quiet": "passed"} | dict.fromkeys(http, "stale")
    assert not server.heard
    for word in (f"127.0.0.1:{server.port}", "cmd:", "@aes.tool", "allow_hosts"):
        assert all(word in report[name]["reason"] for name in http for report in (recorded, replayed))

    native.settings(f'allow_hosts = ["localhost:{server.port}"]')
    assert native.replay(env=native.env).code == 0
    assert server.heard == ["GET"] * len(http)


@pytest.mark.parametrize("way", WAYS)
def test_a_local_service_that_is_not_http_stays_in_reach(native, server, way):
    cases(native, [f"database-{way}"])
    assert native.record(env=native.env).code == 0
    server.heard.clear()
    assert native.replay(env=native.env).code == 0
    assert server.heard == ["PING"]


def test_marked_tools_fixtures_and_setup_keep_their_reach(native, server):
    setup = f"{native.env['CLIENT']} 127.0.0.1 {server.port} 'GET / HTTP/1.0'"
    cases(
        native,
        ["marked-library", "marked-thread", "marked-static"],
        fixtures="agent:seeded",
        workspace={"setup": [setup]},
    )
    recorded = native.record(env=native.env)
    assert recorded.code == 0, recorded.text
    server.heard.clear()
    assert native.replay(env=native.env).code == 0
    assert len(server.heard) == 3 * 4


def test_trials_side_by_side_are_blamed_only_where_the_owner_is_unknown(native, server):
    native.agent(
        AGENT + "\nboth, alone = threading.Barrier(2), run\n"
        "def run(message):\n    os.environ.get('QUIET') or both.wait(20)\n    answer = alone(message)\n"
        "    os.environ.get('QUIET') or both.wait(20)\n    return answer\n"
    )
    native.settings("concurrency = 2")
    for way, neighbour in {"library": "passed", "static": "passed", "thread": "stale"}.items():
        cases(native, ["quiet", f"http-{way}"])
        assert native.record(env=native.env | {"QUIET": "1"}).code == 0
        assert native.replay(env=native.env).statuses == {"quiet": neighbour, f"http-{way}": "stale"}
    assert not server.heard


def test_a_base_url_is_a_model_server_whatever_is_sent_to_it(native, server):
    cases(native, ["database-library"])
    assert native.record(env=native.env).code == 0
    replayed = native.replay(env=native.env | {"OLLAMA_HOST": f"localhost:{server.port}"})
    assert replayed.case["status"] == "stale" and f"127.0.0.1:{server.port} was refused" in replayed.case["reason"]


def test_workers_are_guarded_and_no_process_is_left(native, server):
    cases(native, ["quiet", "http-library", "http-static"])
    assert native.record(env=native.env | {"QUIET": "1"}).code == 0
    replayed = native.replay("--workers", 2, env=native.env)
    assert replayed.statuses == {"quiet": "passed", "http-library": "stale", "http-static": "stale"}
    assert not server.heard

    native.agent("import psutil\ndef run(message): return str(psutil.Process().children()[0].pid)")
    native.cases({"expect": {"equals": "never"}})
    supervisor = int(native.live().trial["transcript"]["turns"][0]["output"])
    for _ in range(500):
        try:
            if psutil.Process(supervisor).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        threading.Event().wait(0.01)
    pytest.fail("the supervisor is still running")


def test_a_container_engine_is_a_blind_spot_and_another_socket_is_not(project):
    project.agent("""
        import _socket, os, socket, tempfile

        def run(name):
            with tempfile.TemporaryDirectory() as folder, socket.create_server(path := f"{folder}/{name}", family=socket.AF_UNIX):
                _socket.socket(socket.AF_UNIX).connect(path)
            return "done"
    """)
    project.cases(*({"input": name, "expect": {"max_tokens": 10}} for name in ("docker.sock", "postgres.sock")))
    reasons = [case["reason"] for case in project.live().json["cases"]]
    assert ["container engine" in reason for reason in reasons] == [True, False]


def test_where_the_kernel_refuses_aes_runs_and_says_so(project):
    project.agent("def run(message): return 'hello'")
    project.cases({"expect": {"equals": "hello"}})
    assert project.live().json["run"]["warnings"] == []
    # Something else listens already, as in some containers. It lets every call fail.
    start = (
        "from aes.capture.kernel import seccomp; from aes import cli; seccomp.install_filter(); "
        "seccomp.find_supervisor = lambda: None; cli.main()"
    )
    command = [
        sys.executable,
        "-c",
        start,
        "run",
        "--live",
        "-o",
        "report.json",
        "-o",
        "report.md",
        "-o",
        "report.html",
    ]
    done = subprocess.run(command, cwd=project.path, env=project.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(project.read("report.json"))["run"]["guard"] == "python"
    for text in (done.stdout, project.read("report.md"), project.read("report.html")):
        assert "guard was off: Linux refused it" in " ".join(text.split())


INSIDE = r"""
import json, os, socket, subprocess, sys, threading

server, heard = socket.create_server(("192.0.2.1", 5432)), []

def serve():
    while True:
        connection, _ = server.accept()
        heard.append(connection.recv(100))
        connection.sendall(b"PONG")

def aes(*args, **env):
    command = ["unshare", "-U", "--map-user=65534", "--map-group=65534", sys.executable, "-m", "aes", *args]
    done = subprocess.run([*command, "--format", "json"], stdout=subprocess.PIPE, env=os.environ | env)
    return sorted({case["status"] for case in json.loads(done.stdout)["cases"]}), len(heard)

threading.Thread(target=serve, daemon=True).start()
outcomes = [aes("record", "--no-verify"), aes("record", "--no-verify", QUIET="1"), aes("run", "--replay")]
print("allow_hosts = ['192.0.2.1:5432']", file=open("aes.toml", "a"), flush=True)
print(json.dumps([*outcomes, aes("run", "--replay")]))
"""


@pytest.mark.slow
def test_another_machine_is_out_of_reach_in_a_namespace_that_has_loopback_alone(native):
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs unprivileged Linux namespaces and ip")
    cases(native, [f"database-{way}" for way in WAYS])
    native.write("inside.py", INSIDE)
    script = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$0" inside.py'
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(REPOSITORY), "HOST": "192.0.2.1"}
    env |= {"PORT": "5432", "CLIENT": native.env["CLIENT"]}
    command = ["unshare", "-rn", "sh", "-c", script, sys.executable]
    done = subprocess.run(command, cwd=native.path, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    each = len(WAYS)
    assert json.loads(done.stdout) == [[["error"], each], [["passed"], each], [["stale"], each], [["passed"], 2 * each]]


def test_a_trial_that_kills_the_supervisor_is_not_green(project):
    project.agent("""
        import psutil, threading

        def run(message):
            listener = next(thread for thread in threading.enumerate() if thread.name == "aes-guard")
            psutil.Process().children()[0].kill()
            listener.join()
            return "done"
    """)
    project.cases({"expect": {"equals": "done"}})
    assert "guards the network has ended" in project.live().case["reason"]


BESIDE_A_FIXTURE = """
import asyncio
talking, done = asyncio.Event(), asyncio.Event()

def says():
    return WAYS["library"](SAYS["http"])

async def seeding():
    assert says()
    yield

async def waiting():
    talking.set()
    await asyncio.wait_for(done.wait(), 20)
    yield

async def run(message):
    if message == "first":
        await asyncio.wait_for(talking.wait(), 20)
        os.environ.get("QUIET") or says()
        done.set()
    return "heard"
"""


def test_a_connection_beside_another_trials_fixture_is_judged_again_alone(native):
    native.agent(AGENT + BESIDE_A_FIXTURE)
    native.cases(
        *(
            {"input": name, "fixtures": f"agent:{fixture}"}
            for name, fixture in (("first", "seeding"), ("b", "waiting"))
        ),
        defaults={"expect": {"equals": "heard"}},
    )
    assert native.record("--no-verify", env=native.env | {"QUIET": "1"}).code == 0
    assert native.replay(env=native.env | {"QUIET": "1"}).code == 0
    assert native.replay(env=native.env).statuses == {"c0": "stale", "c1": "passed"}


def test_every_command_that_judges_says_when_the_guard_is_off(project):
    project.agent()
    project.cases({"expect": {"contains": "echo"}})
    assert project.record().code == 0
    for command in (["mutate"], ["faults", "--fault", "server_error"], ["compare", "--model", "other"]):
        text = project.aes(*command, env={"AES_PROXY": ""}).text
        assert "The kernel's guard was off" in " ".join(text.split()), text
