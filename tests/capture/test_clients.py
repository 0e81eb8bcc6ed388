"""Every client library, put through the same traffic."""

import gzip
import hashlib
import importlib
import json
import sys
import time

import pytest

from tests.provider import Raw

CLIENTS = ("httpx", "httpx2", "httpx2-async", "requests", "urllib3", "urllib", "http.client", "aiohttp")
BINARY = bytes(range(256)) * 600
SSE = {"content-type": "text/event-stream"}

AGENT = r"""
import asyncio, gzip, hashlib, http.client, io, os, urllib.request
import aiohttp, httpx, httpx2, requests, urllib3

BASE = os.environ["ANTHROPIC_BASE_URL"]
BINARY = bytes(range(256)) * 600
LINES = 1

def first(lines):
    return b"".join(line.encode() if isinstance(line, str) else line for _, line in zip(range(LINES), lines)).strip()

def with_httpx(library, method, url, body, headers, partly):
    with library.Client(follow_redirects=True) as c, c.stream(method, url, content=body, headers=headers) as r:
        return r.status_code, r.headers, first(r.iter_lines()) if partly else r.read()

async def with_async_httpx(method, url, body, headers, partly):
    body = body.read() if hasattr(body, "read") else body
    client = httpx2.AsyncClient(follow_redirects=True)
    async with client, client.stream(method, url, content=body, headers=headers) as r:
        lines = r.aiter_lines()
        content = first([await anext(lines) for _ in range(LINES)]) if partly else await r.aread()
        return r.status_code, r.headers, content

def with_requests(method, url, body, headers, partly):
    with requests.request(method, url, data=body, headers=headers, stream=partly) as r:
        return r.status_code, r.headers, first(r.iter_lines()) if partly else r.content

def with_urllib3(method, url, body, headers, partly):
    pool = urllib3.PoolManager(retries=urllib3.Retry(read=0, connect=0))
    r = pool.request(method, url, body=body, headers=headers, preload_content=not partly)
    return r.status, r.headers, first(r) if partly else r.data

def with_urllib(method, url, body, headers, partly):
    try:
        r = urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method))
    except urllib.error.HTTPError as error:
        r = error
    with r:
        content = first(r) if partly else r.read()
    return r.status, r.headers, gzip.decompress(content) if r.headers["content-encoding"] else content

def with_http_client(method, url, body, headers, partly):
    connection = http.client.HTTPConnection(BASE.removeprefix("http://"))
    connection.request(method, url.removeprefix(BASE), body, headers)
    r = connection.getresponse()
    if "location" in r.headers:  # On the same connection.
        r.read()
        connection.request(method, r.headers["location"])
        r = connection.getresponse()
    with r:
        content = first(r) if partly else r.read()
    return r.status, r.headers, gzip.decompress(content) if r.headers["content-encoding"] else content

async def with_aiohttp(method, url, body, headers, partly):
    async with aiohttp.ClientSession() as s, s.request(method, url, data=body, headers=headers) as r:
        content = first([await r.content.readline() for _ in range(LINES)]) if partly else await r.read()
        return r.status, r.headers, content

CLIENTS = {
    "httpx": lambda *a: with_httpx(httpx, *a), "httpx2": lambda *a: with_httpx(httpx2, *a),
    "httpx2-async": lambda *a: asyncio.run(with_async_httpx(*a)), "aiohttp": lambda *a: asyncio.run(with_aiohttp(*a)),
    "requests": with_requests, "urllib3": with_urllib3, "urllib": with_urllib, "http.client": with_http_client,
}

def run(message):
    client, method, path = message.split()
    body, headers = None, {}
    if method == "PUT":
        body = io.BytesIO(BINARY)
    if method == "PATCH":
        body, headers = gzip.compress(b'{"a": 1}', mtime=os.getpid()), {"content-encoding": "gzip"}
    try:
        status, headers, content = CLIENTS[client](method, BASE + path, body, headers, path == "/partly")
    except Exception as error:
        return type(error).__name__
    if path == "/gzip" and "content-encoding" not in headers:
        assert int(headers["content-length"]) == len(content)
    text = hashlib.sha256(content).hexdigest() if path == "/binary" else content.decode()
    return f"{status} {headers['content-length'] if method == 'HEAD' else text}"
"""

TRAFFIC = {
    "GET /plain?q=%C3%A9": "200 é",
    "GET /binary": f"200 {hashlib.sha256(BINARY).hexdigest()}",
    "PUT /size": f"200 {len(BINARY)}",
    "PATCH /plain": "200 é",
    "DELETE /empty": "204 ",
    "HEAD /plain": "200 2",
    "GET /missing": "404 no",
    "GET /gzip": "200 squeezed words",
    "GET /redirect": "200 é",
    "GET /stream": "200 data: é\n\ndata: 2\n\n",
    "GET /partly": "200 data: 1",
    "GET /lost-before": None,
    "GET /lost-during": None,
    "GET /lost-short": None,
}


def serve(seen):
    return {
        "/plain": Raw("é"),
        "/binary": Raw(BINARY, headers={"content-type": "image/png"}),
        "/size": Raw(str(len(seen.content))),
        "/empty": Raw(status=204),
        "/missing": Raw("no", status=404),
        "/gzip": Raw(gzip.compress(b"squeezed words"), headers={"content-encoding": "gzip"}),
        "/redirect": Raw(status=302, headers={"location": "/plain"}),
        "/stream": Raw([b"data: \xc3", b"\xa9\n", b"\ndata: 2\n\n"], headers=SSE),
        "/partly": Raw(["data: 1\n", "\n"], headers=SSE, pause=60),
        "/lost-before": Raw(drop=True),
        "/lost-during": Raw(["data: 1\n\n"], headers=SSE, drop=True),
        "/lost-short": Raw("abc", headers={"content-length": 10}, drop=True),
    }[seen.path.partition("?")[0]]


def outputs(outcome):
    return {case["id"]: case["trials"][0]["output"] or case["reason"] for case in outcome.json["cases"]}


@pytest.fixture(autouse=True, scope="module")
def _imported_once():
    for name in ("aiohttp", "httpx", "requests"):
        importlib.import_module(name)


def test_every_client_replays_what_it_saw_live(project, provider):
    provider.script = serve
    project.agent(AGENT)
    project.settings('expected_errors = ["*/lost-*"]\ntimeout = 30')
    wanted = {f"{client} {request}": answer for client in CLIENTS for request, answer in TRAFFIC.items()}
    tags = {name: ["edited"] * ("partly" in name or "PUT" in name) for name in wanted}
    project.cases(*({"id": n, "input": n, "tags": tags[n], "expect": {"not_contains": "zzz"}} for n in wanted))

    recorded = project.record("--no-verify")
    live = outputs(recorded)
    assert {name: live[name] if wanted[name] else None for name in live} == wanted
    assert not [name for name in live if not wanted[name] and live[name][0].isdigit()]
    assert not [case["id"] for case in recorded.json["cases"] if case["trials"][0].get("warnings")]
    stored = [path.read_text(encoding="utf-8") for path in project.path.glob("recordings/suite/*gzip*")]
    assert len(stored) == len(CLIENTS)
    assert all(text.count("squeezed words") == 2 and "content-encoding" not in text for text in stored)

    replayed = project.replay()
    assert outputs(replayed) == live
    assert replayed.code == 0

    project.edit("agent.py", "LINES = 1", "LINES = 3")
    project.edit("agent.py", "range(256)) * 600", "range(255, -1, -1)) * 600")
    edited = project.replay("--tag", "edited").json["cases"]
    stale = {case["id"]: case["reason"] for case in edited if case["status"] == "stale"}
    assert set(stale) == {name for name in wanted if tags[name]}
    assert all("read further" in reason for name, reason in stale.items() if "partly" in name)


OTHERS = r"""
import asyncio, io, os
import aiohttp, botocore.session, httpx, httpx2, openai, requests, urllib3

BASE = os.environ["ANTHROPIC_BASE_URL"]
FILE = b"\xff one\r\ntwo"

def upload_httpx():
    return httpx.post(BASE + "/size", data={"a": "é"}, files={"f": ("x.eml", FILE, "message/rfc822")}).status_code

def upload_requests():
    return requests.post(BASE + "/size", data={"a": "é"}, files={"f": ("x.bin", FILE)}).status_code

async def upload_aiohttp():
    async with aiohttp.ClientSession(BASE) as session:
        return (await session.post("/size", data={"a": "é", "f": io.BytesIO(FILE)})).status

async def upload_generated():
    async def pieces():
        yield FILE
        yield b"!"
    async with aiohttp.ClientSession(BASE) as session:
        return await (await session.post("/size", data=pieces())).text()

def upload_s3():
    s3 = botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=BASE)
    s3.put_object(Bucket="bucket", Key="k", Body=FILE)
    return s3.get_object(Bucket="bucket", Key="k")["Body"].read().decode()

def retry_requests():
    session = requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(3, status_forcelist=[503])))
    response = session.get(BASE + "/flaky")
    return [response.text, len(response.raw.retries.history)]

def retry_openai():
    raw = openai.OpenAI().chat.completions.with_raw_response.create(model="m", messages=[])
    return [raw.parse().choices[0].message.content, raw.retries_taken]

def layered():
    class OverRequests(httpx2.BaseTransport):
        def handle_request(self, request):
            return httpx2.Response(200, content=requests.get(str(request.url)).content)
    return httpx2.Client(transport=OverRequests()).get(BASE + "/layered").text

async def gives_up():
    async with aiohttp.ClientSession() as session:
        try:
            await asyncio.wait_for(session.get(BASE + "/slow"), 0.3)
        except TimeoutError:
            return "gave up"

def through_a_proxy():
    return requests.get(BASE + "/proxied", proxies={"http": BASE}).text

def refused_tunnel():
    try:
        requests.get(BASE.replace("http", "https") + "/tunnel", proxies={"https": BASE})
    except requests.ConnectionError:
        return "refused"

def shares_certificates():
    one, other, unchecked = (httpx.Client(verify=v)._transport._pool._ssl_context for v in (True, True, False))
    return [one is other, one is unchecked]

def run(name):
    value = globals()[name]()
    return str(asyncio.run(value) if asyncio.iscoroutine(value) else value)
"""


def test_uploads_retries_layers_and_botocore(project, provider):
    flaky = {
        "/flaky": [Raw(drop=True), Raw(status=503), Raw("at last")],
        "/v1/chat/completions": [Raw({}, status=429, headers={"retry-after-ms": 1}), "hello"],
    }

    def script(seen):
        time.sleep(5 * (seen.path == "/slow"))
        if seen.path in flaky:
            return flaky[seen.path].pop(0)
        return Raw("" if seen.method == "PUT" else str(len(seen.content)) if seen.content else "fine")

    provider.script = script
    wanted = {
        **dict.fromkeys(("upload_httpx", "upload_requests", "upload_aiohttp"), "200"),
        **dict.fromkeys(("upload_s3", "layered", "through_a_proxy"), "fine"),
        "upload_generated": "11",
        "retry_requests": "['at last', 2]",
        "retry_openai": "['hello', 1]",
        "gives_up": "gave up",
        "refused_tunnel": "refused",
        "shares_certificates": "[True, False]",
    }
    project.agent(OTHERS)
    project.settings('expected_errors = ["*/tunnel"]')
    project.cases(*({"id": name, "input": name, "expect": {"equals": answer}} for name, answer in wanted.items()))
    aws = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": "none", "AWS_SHARED_CREDENTIALS_FILE": "none"}
    keys = {"AWS_ACCESS_KEY_ID": "SCRIPTED0123456789", "AWS_SECRET_ACCESS_KEY": "scripted-0123456789"}
    assert outputs(project.record(env=aws | keys)) == wanted
    take = json.loads(project.read("recordings/suite/layered.json"))["takes"][0]
    assert len(take["exchanges"]) == 1
    aws |= dict.fromkeys(keys)
    assert outputs(project.replay(env=aws)) == wanted
    project.edit("agent.py", r"one\r\ntwo", r"one\ntwo")
    stale = {name for name, status in project.replay(env=aws).statuses.items() if status == "stale"}
    assert stale == {name for name in wanted if name.startswith("upload")}


def test_libraries_imported_after_aes_starts_and_an_aliased_httpx(project, provider):
    provider.say(Raw("fine"))
    project.agent("""
        import os, sys
        assert not {"aiohttp", "urllib3", "httpx", "httpx2"} & set(sys.modules)
        import httpx2
        httpx2.alias_httpx()
        import httpx, urllib.request, urllib3

        def run(message):
            url = os.environ["ANTHROPIC_BASE_URL"]
            return [httpx.get(url).text, urllib3.request("GET", url).data.decode(), urllib.request.urlopen(url).status]
    """)
    project.cases({"expect": {"contains": "fine"}})
    assert project.record(python=sys.executable).trial["output"] == '["fine", "fine", 200]'
    assert len(provider.seen) == len(json.loads(project.read("recordings/suite/c0.json"))["takes"][0]["exchanges"]) == 3
