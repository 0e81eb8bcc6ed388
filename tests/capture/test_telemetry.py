"""Exporters' calls stay out of recordings, and calls that only look like theirs do not."""

from tests.provider import Raw

EXPORTS = (
    "POST https://collector.example/v1/traces content-type=application/x-protobuf",
    "POST https://collector.example/ingest user-agent=OTel-OTLP-Exporter-Python/1.0",
    "POST https://zipkin.example/api/v2/spans content-type=application/json",
    "POST https://api.openai.com/v1/traces/ingest",
    "POST https://langfuse.example/api/public/ingestion",
    "POST https://api.smith.langchain.com/runs/multipart",
    "GET https://api.smith.langchain.com/info",
    "PATCH https://api.smith.langchain.com/runs/7",
    "POST https://o1.ingest.sentry.io/api/42/envelope/",
    "POST https://us.i.posthog.com/batch/",
    "POST https://us.i.posthog.com/i/v1/analytics/events",
)
OWN_CALLS = (
    "GET https://shop.example/v1/logs",
    "POST https://shop.example/v1/metrics content-type=application/json",
    "GET https://shop.example/runs/batch",
    "GET https://zipkin.example/api/v2/spans",
    "POST https://shop.example/heartbeat",
    "GET https://api.smith.langchain.com/commits/shop/support/latest",
    "POST https://api.smith.langchain.com/runs/query",
    "PUT https://us.sentry.io/api/0/issues/7/",
    "POST https://us.posthog.com/api/projects/1/query/",
)


def test_a_change_to_a_call_is_stale_unless_an_exporter_makes_it(project):
    project.agent("""
        import httpx2

        httpx2.HTTPTransport.handle_request = lambda transport, request: httpx2.Response(200)
        client = httpx2.Client(trust_env=False)

        def run(message):
            method, url, *kind = message.split()
            response = client.request(method, url, params={"n": 1}, headers=dict(h.split("=") for h in kind))
            return str(response.status_code)
    """)
    project.cases(*({"input": call, "expect": {"equals": "200"}} for call in EXPORTS + OWN_CALLS))
    assert project.record().code == 0
    assert project.replay().code == 0
    project.edit("agent.py", '"n": 1', '"n": 2')
    assert list(project.replay().statuses.values()) == ["passed"] * len(EXPORTS) + ["stale"] * len(OWN_CALLS)


SENDER = """
import atexit, json, os, threading, time, urllib.request

def post(path, body):
    urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + path, json.dumps(body).encode())

def in_background(*args):
    thread = threading.Thread(target=post, args=args, daemon=True)
    thread.start()
    thread.join()
"""


def test_spans_as_json_and_heartbeats_are_dropped_but_other_background_calls_count(project, provider):
    project.agent(
        SENDER
        + """
in_background("/started", {"at": time.time()})

def run(message):
    post("/v1/traces", {"resourceSpans": [{"traceId": os.urandom(8).hex()}]})
    in_background("/pulse", {"at": time.time_ns()})
    in_background("/heartbeat", {"pid": os.getpid(), "at": time.time()})
    in_background("/refund", {"order": 7})
    return "done"
"""
    )
    project.cases({"expect": {"equals": "done"}})
    provider.say(*[Raw({})] * 5)
    assert project.record().code == 0
    assert len(provider.seen) == 5
    assert project.replay().code == 0
    project.edit("agent.py", '"order": 7', '"order": 8')
    assert project.replay().statuses == {"c0": "stale"}


def test_what_an_exit_handler_sends_goes_out_live_and_not_after_a_replay(project, provider):
    project.agent(SENDER + 'atexit.register(post, "/api/v2/spans", [])\nrun = lambda message: "done"')
    project.cases({"expect": {"equals": "done"}})
    provider.say(Raw({}))
    assert project.record().code == 0
    assert len(provider.seen) == 1
    replayed = project.replay()
    assert (replayed.code, len(provider.seen)) == (0, 1) and "Traceback" not in replayed.err
