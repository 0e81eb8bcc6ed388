"""Every connection here is to a server of the test's own, on loopback."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading

import pytest

from aes.capture import patches
from tests.project import REPOSITORY

AGENT = r"""
import asyncio, os, socket

PORT = int(os.environ["PORT"])

def talk(host, data):
    with socket.create_connection((host, PORT)) as connection:
        connection.sendall(data)
        return connection.recv(100)

async def talk_async(host, data):
    reader, writer = await asyncio.open_connection(host, PORT)
    writer.write(data)
    return await reader.read(100)

async def websocket():
    import aiohttp
    async with aiohttp.ClientSession() as session:
        await session.ws_connect(f"http://127.0.0.1:{PORT}/")

WAYS = {
    "database": lambda: talk("localhost", b"PING\r\n"),
    "database-async": lambda: asyncio.run(talk_async("localhost", b"PING\r\n")),
    "http": lambda: talk("127.0.0.1", b"GET / HTTP/1.0\r\n\r\n"),
    "http-async": lambda: asyncio.run(talk_async("127.0.0.1", b"GET / HTTP/1.0\r\n\r\n")),
    "http-websocket": lambda: asyncio.run(websocket()),
}

def run(way):
    try:
        os.environ.get("QUIET") or WAYS[way]()
    except Exception:
        pass
    return "a fallback that passes"
"""
LOCAL = ("database", "database-async")
HTTP = ("http", "http-async", "http-websocket")


@pytest.fixture
def server():
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            if data := self.request.recv(1000):
                heard.append(data)
                self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listening:
        heard = listening.heard = []
        listening.port = listening.server_address[1]
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield listening
        listening.shutdown()


def cases(project, ways):
    project.cases(*({"id": way, "input": way, "expect": {"contains": "passes"}} for way in ways))


def test_local_http_is_refused_in_replay_but_a_local_database_is_not(project, server):
    project.agent(AGENT)
    cases(project, LOCAL + HTTP)
    env = {"PORT": str(server.port)}
    recorded = project.record("--no-verify", env=env)
    warned = {c["id"] for c in recorded.json["cases"] if f"127.0.0.1:{server.port}, so replay" in json.dumps(c)}
    assert warned == set(HTTP)
    assert recorded.statuses == dict.fromkeys(LOCAL, "passed") | dict.fromkeys(HTTP, "error")
    assert all("run the agent as a command" in case["reason"] for case in recorded.json["cases"][2:])
    assert project.record(env=env | {"QUIET": "1"}).code == 0

    server.heard.clear()
    replayed = project.replay(env=env)
    assert replayed.statuses == dict.fromkeys(LOCAL, "passed") | dict.fromkeys(HTTP, "stale")
    assert all(f"to 127.0.0.1:{server.port} was refused" in c["reason"] for c in replayed.json["cases"][2:])
    assert server.heard == [b"PING\r\n"] * 2

    project.settings(f'allow_hosts = ["127.0.0.1:{server.port}"]')
    assert project.replay(env=env).code == 0
    assert len(server.heard) == 7


def test_a_host_that_is_not_local_is_refused_unless_it_is_allowed(project, server):
    # With nothing counted as local, the loopback server plays a remote one.
    project.agent(AGENT + "\nfrom aes.capture import guard\nguard.is_local = lambda host: False\n")
    cases(project, LOCAL)
    env = {"PORT": str(server.port)}
    assert f"a connection to localhost:{server.port}, so replay" in project.record("--no-verify", env=env).text
    assert project.record(env=env | {"QUIET": "1"}).code == 0
    server.heard.clear()
    for case in project.replay(env=env).json["cases"]:
        assert case["status"] == "stale" and f"localhost:{server.port} was refused" in case["reason"]
    assert not server.heard
    project.settings(f'allow_hosts = ["localhost:{server.port}"]')
    assert project.replay(env=env).code == 0
    assert len(server.heard) == 2


def test_code_outside_trials_is_untouched(server):
    patches.install()
    with socket.create_connection(("localhost", server.port)) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.0 200")


def test_a_fork_that_calls_no_model_draws_a_warning(project):
    project.agent("""
        import os

        def run(message):
            os.waitpid(os.fork() or os._exit(0), 0)
            return "done"
    """)
    project.cases({"expect": {"equals": "done"}})
    assert "started a process, and aes saw no model call" in project.record().text


INSIDE = r"""
import http.server, json, os, socket, ssl, subprocess, sys, threading

heard = []

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        heard.append(self.path)
        self.send_response(204)
        self.end_headers()

server = http.server.ThreadingHTTPServer(("0.0.0.0", 443), Handler)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
server.socket = tls.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.bind(("127.0.0.1", 53))

def aes(*args):
    done = subprocess.run([sys.executable, "-m", "aes", *args, "--format", "json"], stdout=subprocess.PIPE)
    return {case["id"]: case["status"] for case in json.loads(done.stdout)["cases"]}

recorded, live = aes("record", "--no-verify"), len(heard)
open("quiet", "w").close()
aes("record")
os.remove("quiet")
open("look-up", "w").close()
replayed = aes("run", "--replay")
resolver.setblocking(False)
try:
    heard.append(resolver.recv(1000))
except BlockingIOError:
    pass
print(json.dumps([recorded, live, replayed, len(heard) - live]))
"""

SECURE = r"""
import asyncio, http.client, os, socket, ssl, urllib.request
import aiohttp, httpx, requests

def raw(host):
    with ssl.create_default_context().wrap_socket(socket.create_connection((host, 443)), server_hostname=host) as tls:
        tls.sendall(b"GET / HTTP/1.0\r\n\r\n")
        tls.recv(1)

def with_http_client(host):
    connection = http.client.HTTPSConnection(host)
    connection.connect()
    connection.request("GET", "/")
    connection.getresponse()

async def raw_async(host):
    reader, writer = await asyncio.open_connection(host, 443, ssl=ssl.create_default_context())
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    await reader.read(1)

async def with_aiohttp(host):
    async with aiohttp.ClientSession() as session:
        await session.get(f"https://{host}/")

WAYS = {
    "captured-httpx": lambda: httpx.get("https://service.test/"),
    "captured-requests": lambda: requests.get("https://service.test/"),
    "captured-urllib": lambda: urllib.request.urlopen("https://service.test/"),
    "captured-aiohttp": lambda: asyncio.run(with_aiohttp("service.test")),
    "captured-http-client": lambda: with_http_client("service.test"),
    "name": lambda: raw("service.test"),
    "address": lambda: raw("192.0.2.1"),
    "address-async": lambda: asyncio.run(raw_async("192.0.2.1")),
    "local-tls": lambda: raw("localhost"),
    "local-tls-async": lambda: asyncio.run(raw_async("localhost")),
    "dns": lambda: os.path.exists("look-up") and socket.gethostbyname("unlisted.test"),
    "dns-async": lambda: os.path.exists("look-up") and asyncio.run(raw_async("unlisted.test")),
    "dns-connect": lambda: os.path.exists("look-up") and socket.socket().connect(("unlisted.test", 443)),
}

def run(way):
    if way.startswith("captured") or not os.path.exists("quiet"):
        WAYS[way]()
    return "passes"
"""


@pytest.mark.slow
def test_tls_and_name_look_ups_in_a_namespace_that_has_loopback_alone(project):
    if (
        not all(map(shutil.which, ("unshare", "ip", "openssl")))
        or subprocess.run(["unshare", "-rnm", "true"]).returncode
    ):
        pytest.skip("needs unprivileged Linux namespaces, ip and openssl")
    ways = [line.split('"')[1] for line in SECURE.splitlines() if '": lambda' in line]
    project.agent(SECURE)
    cases(project, ways)
    project.write("inside.py", INSIDE)
    project.write("hosts", "127.0.0.1 localhost\n192.0.2.1 service.test\n")
    project.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    script = """
        set -e
        ip link set lo up
        ip address add 192.0.2.1/32 dev lo
        mount --bind hosts /etc/hosts
        mount --bind resolv.conf /etc/resolv.conf
        openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=service.test \\
            -addext subjectAltName=DNS:service.test,DNS:localhost,IP:192.0.2.1
        exec "$0" inside.py
    """
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(REPOSITORY)}
    env |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), "cert.pem")
    command = ["unshare", "-rnm", "sh", "-c", script, sys.executable]
    done = subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    recorded, live, replayed, leaked = json.loads(done.stdout)
    assert (recorded, live) == ({way: "passed" if way.startswith(("captured", "dns")) else "error" for way in ways}, 10)
    assert replayed == {way: "passed" if way.startswith("captured") else "stale" for way in ways}
    assert leaked == 0
