"""Only a transport that opens a socket is remote. Any other is the agent's own code, and runs in replay."""

import json
import re
import socket

import pytest

from tests.provider import Raw

APP = """
import asyncio, http.server, io, os, threading
import httpx, httpx2, requests
from openai import OpenAI

SYSTEM = "Be brief."
model = OpenAI()

def handle():
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "hi"}]
    return model.chat.completions.create(model="m", messages=messages).choices[0].message.content

async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": (await asyncio.to_thread(handle)).encode()})

def with_test_client():
    from starlette.testclient import TestClient
    return TestClient(app).post("/chat").text

def mocked(library):
    transport = library.MockTransport(lambda request: library.Response(200, text=handle()))
    return library.Client(transport=transport).post("http://app/chat").text

class Adapter(requests.adapters.HTTPAdapter):
    def send(self, request, **options):
        response = requests.Response()
        response.raw = io.BytesIO(handle().encode())
        return response

def with_adapter():
    session = requests.Session()
    session.mount("http://app", Adapter())
    return session.post("http://app/chat").text

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(handle().encode())

def with_own_service():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        return httpx.get(f"http://localhost:{server.server_port}/").text

WAYS = {
    "test-client": with_test_client,
    "httpx": lambda: mocked(httpx),
    "httpx2": lambda: mocked(httpx2),
    "requests": with_adapter,
    "service": with_own_service,
}

def run(way):
    return WAYS[way]()
"""
IN_PROCESS = ("test-client", "httpx", "httpx2", "requests")


def cases(project, *ways):
    project.cases(*({"id": way, "input": way, "expect": {"contains": "echo"}} for way in ways))


def as_older(project, name, change=lambda take: None):
    project.unseal(name)
    recording = json.loads(project.read(name))
    del recording["takes"][0]["saw_transports"]
    change(recording["takes"][0])
    project.write(name, json.dumps(recording))


@pytest.mark.parametrize("setting", ["", 'allow_hosts = ["testserver", "app"]'])
def test_an_app_in_the_process_runs_in_replay(project, setting):
    project.agent(APP)
    project.settings(setting)
    cases(project, *IN_PROCESS)
    assert project.record().code == 0
    assert project.replay().code == 0
    project.edit("agent.py", "Be brief.", "Be long.")
    assert project.replay().statuses == dict.fromkeys(IN_PROCESS, "stale")
    project.edit("agent.py", "def handle():", "def handle():\n    1 / 0")
    assert project.replay().statuses == dict.fromkeys(IN_PROCESS, "error")


def test_an_older_take_that_holds_the_app_as_a_service_is_stale(project):
    project.agent(APP)
    cases(project, "test-client")
    assert project.record().code == 0

    def as_a_service(take):
        request = {"method": "POST", "url": "http://testserver/chat"}
        take["exchanges"] = [{"request": request, "reply": {"status": 200, "text": ["echo"]}}]

    as_older(project, "recordings/suite/test-client.json", as_a_service)
    assert project.replay().statuses == {"test-client": "stale"}


def test_a_service_that_the_trial_starts_needs_allow_hosts_and_then_runs(project):
    project.agent(APP)
    cases(project, "service")
    assert 'allow_hosts = ["localhost"]' in project.record().case["reason"]
    project.settings('allow_hosts = ["localhost"]')
    assert project.record().code == 0
    assert project.replay().code == 0
    project.edit("agent.py", "Be brief.", "Be long.")
    assert project.replay().statuses == {"service": "stale"}


LAYERED = """
import httpx2
from openai import OpenAI

class Tagged(httpx2.BaseTransport):
    def __init__(self):
        self.inner = httpx2.HTTPTransport()

    def handle_request(self, request):
        request.url = request.url.copy_add_param("tenant", "one")
        return self.inner.handle_request(request)

client = OpenAI(http_client=httpx2.Client(transport=Tagged()))

def run(message):
    reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": message}])
    return reply.choices[0].message.content
"""


def test_a_change_inside_a_layered_transport_is_stale_and_an_older_take_of_one_is_fresh(project):
    project.agent(LAYERED)
    cases(project, "hi")
    assert project.record().code == 0
    assert project.replay().code == 0
    project.edit("agent.py", '"one"', '"two"')
    assert project.replay().statuses == {"hi": "stale"}

    def above_the_layer(take):
        request = take["exchanges"][0]["request"]
        request["url"] = request["url"].partition("?")[0]

    as_older(project, "recordings/suite/hi.json", above_the_layer)
    assert project.replay().code == 0


def test_a_service_in_a_child_on_a_free_port_gets_advice_that_works(project):
    project.agent("""
        import subprocess, sys, urllib.request

        def run(message):
            command = [sys.executable, "-uS", "-m", "http.server", "0", "--bind", "127.0.0.1"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as service:
                port = service.stdout.readline().split()[5]
                try:
                    return urllib.request.urlopen(f"http://localhost:{port}/page.txt").read().decode()
                finally:
                    service.kill()
    """)
    project.write("page.txt", "echo")
    cases(project, "child")
    assert 'allow_hosts = ["localhost"]' in project.record().case["reason"]
    project.settings('allow_hosts = ["localhost"]')
    assert project.record().code == 0
    project.write("page.txt", "broken")
    assert project.replay().statuses == {"child": "failed"}


SERVED = """
import http.server, os, subprocess, sys, threading, urllib.request

PORT = int(os.environ["PORT"])

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"echo")

def serve():
    threading.Thread(target=http.server.HTTPServer(("127.0.0.1", PORT), Handler).serve_forever, daemon=True).start()

def get(url):
    return urllib.request.urlopen(url).read().decode()

def run(way):
    if way == "remote":
        return get(os.environ["OPENAI_BASE_URL"] + "/page")
    if way != "child":
        return get(f"http://127.0.0.1:{PORT}/")
    command = [sys.executable, "-uS", "-m", "http.server", str(PORT), "--bind", "127.0.0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as service:
        service.stdout.readline()
        try:
            return get(f"http://127.0.0.1:{PORT}/agent.py")
        finally:
            service.kill()
"""


@pytest.fixture
def fixed_port(project):
    project.provider.script = lambda seen: Raw({"page": "echo"})
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"PORT": str(free.getsockname()[1])}


def test_an_app_that_is_served_from_import_is_not_remote_and_the_remedy_runs_it(project, fixed_port):
    project.agent(SERVED + "serve()\n")
    cases(project, "own", "remote")
    recorded = project.record(env=fixed_port)
    assert recorded.statuses == {"own": "error", "remote": "passed"}
    project.settings(re.search(r"allow_hosts = .*?]", recorded.case["reason"])[0])
    assert project.record(env=fixed_port).code == project.replay(env=fixed_port).code == 0
    project.edit("agent.py", 'b"echo"', 'b"broken"')
    assert project.replay(env=fixed_port).statuses == {"own": "failed", "remote": "passed"}


@pytest.mark.parametrize(("way", "more"), [("child", {}), ("fixture", {"fixtures": "agent:serve"})])
def test_an_app_of_a_child_or_a_fixture_is_not_remote_either(project, fixed_port, way, more):
    project.agent(SERVED)
    project.cases({"input": way, "expect": {"contains": "echo"}} | more)
    assert "a service of its own" in project.record(env=fixed_port).case["reason"]
