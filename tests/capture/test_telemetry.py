"""Exporters' calls stay out of recordings, and calls that only look like theirs do not."""

EXPORTS = (
    "POST https://collector.example/v1/traces content-type=application/x-protobuf",
    "POST https://collector.example/ingest user-agent=OTel-OTLP-Exporter-Python/1.0",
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
    "GET https://api.smith.langchain.com/commits/shop/support/latest",
    "POST https://api.smith.langchain.com/runs/query",
    "PUT https://us.sentry.io/api/0/issues/7/",
    "POST https://us.posthog.com/api/projects/1/query/",
)


def test_a_change_to_a_call_is_stale_unless_an_exporter_makes_it(project):
    project.agent("""
        import httpx2

        client = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(200)), trust_env=False)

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
