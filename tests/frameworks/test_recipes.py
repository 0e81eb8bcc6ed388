"""The recipes in examples/frameworks, each in its own environment, against the scripted provider."""

import json
import re
import shutil
import socket
import subprocess
import time

import pytest

from tests.project import REPOSITORY
from tests.provider import Raw, Say

pytestmark = pytest.mark.slow

ORDERS = range(100, 106)
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def environment(name):
    python = REPOSITORY / ".venvs" / name / "bin" / "python"
    if not python.exists():
        pytest.skip(f".venvs/{name} is not built from examples/frameworks/requirements-{name}.txt")
    return python


def clerk(seen):
    """Looks up the order that the user names, and then repeats what the tool said."""
    last = json.dumps((seen.body.get("input") or seen.body.get("messages") or seen.body["contents"])[-1])
    found = re.search(r"Order \d+ is \w+\.", last)
    arguments = None if found else {"order": int(re.search(r"order (\d+)", last)[1])}
    if "contents" in seen.body:
        part = {"text": found[0]} if found else {"functionCall": {"name": "order_status", "args": arguments}}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        return Raw({"candidates": [candidate], "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5}})
    if "input" not in seen.body:
        return Say(found[0]) if found else Say(calls=[("order_status", arguments)])
    n = len(seen.body["input"])
    if found:
        content = [{"type": "output_text", "text": found[0], "annotations": []}]
        item = {"type": "message", "id": f"msg_{n}", "role": "assistant", "content": content}
    else:
        item = {"type": "function_call", "call_id": f"call_{n}", "name": "order_status"}
        item |= {"id": f"fc_{n}", "arguments": json.dumps(arguments)}
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    head = {"id": f"resp_{n}", "object": "response", "created_at": 1, "model": seen.body["model"], "usage": usage}
    return Raw(head | {"status": "completed", "output": [item | {"status": "completed"}]})


@pytest.fixture
def shop(project):
    shutil.copytree(REPOSITORY / "examples" / "frameworks", project.path, dirs_exist_ok=True)
    project.cases(*({"id": f"o{n}", "input": f"Where is order {n}?", "expect": {"contains": f"{n}"}} for n in ORDERS))
    project.provider.script = clerk
    return project


@pytest.fixture
def http_server(shop):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [environment("frameworks"), "mcp_server.py", str(port)]
    server = subprocess.Popen(command, cwd=shop.path, env=shop.environment(env=QUIET))
    server.url = f"http://127.0.0.1:{port}/mcp"
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.1)
    yield server
    server.kill()
    server.wait()


def runner(shop, agent, python="frameworks", **env):
    def run(command, *args):
        options = ("--agent", agent, "--concurrency", "8", "--timeout", "200")
        return command(*options, *args, python=environment(python), env=QUIET | env)

    return run


def assert_each_case_has_its_own_call(outcome):
    assert set(outcome.statuses.values()) == {"passed"}, [case["reason"] for case in outcome.json["cases"]]
    assert outcome.code == 0
    trials = {case["id"]: case["trials"][0] for case in outcome.json["cases"]}
    for n in ORDERS:
        (call,) = trials[f"o{n}"]["tool_calls"]
        assert (call["name"], call["arguments"]) == ("order_status", {"order": n})
        assert f"Order {n} is" in str(call["result"])
        assert trials[f"o{n}"]["usage"]["input_tokens"] == 20


def assert_stale(outcome, cause):
    assert set(outcome.statuses.values()) == {"stale"}, outcome.statuses
    assert cause in outcome.case["reason"]


@pytest.mark.parametrize(
    ("agent", "python", "model"),
    [
        ("with_openai_agents:run", "frameworks", "gpt-4o-mini"),
        ("with_pydantic_ai:Conversation", "frameworks", "gpt-4o-mini"),
        ("with_langgraph:run", "frameworks", "gpt-4o-mini"),
        ("with_litellm:run", "litellm", "gpt-4o-mini"),
        ("with_litellm:run", "litellm", "anthropic/claude-haiku-4-5"),
    ],
)
def test_a_recipe_replays_and_notices_a_new_prompt(shop, agent, python, model):
    run = runner(shop, agent, python, SHOP_MODEL=model, ANTHROPIC_API_BASE=shop.provider.url)
    assert_each_case_has_its_own_call(run(shop.record))
    assert_each_case_has_its_own_call(run(shop.replay))
    shop.edit("shop.py", "You answer", "You ignore")
    assert_stale(run(shop.replay), "the system prompt changed")


@pytest.mark.parametrize("agent", ["with_mcp:run", "with_mcp:run_shared"])
def test_mcp_on_stdio_replays_without_starting_the_server(shop, agent):
    run = runner(shop, agent)
    shop.edit("mcp_server.py", "import sys\n", "import sys\nopen('started', 'w').close()\n")
    assert_each_case_has_its_own_call(run(shop.record))
    (shop.path / "started").unlink()
    assert_each_case_has_its_own_call(run(shop.replay))
    assert run(shop.replay, "-k", "o105").statuses == {"o105": "passed"}
    assert not (shop.path / "started").exists()
    shop.edit("mcp_server.py", "add_tool(order_status)", "add_tool(order_status, description='Cancel an order.')")
    assert_stale(run(shop.replay), "code changed")


@pytest.mark.parametrize("agent", ["with_mcp:run", "with_mcp:run_shared"])
def test_mcp_on_http_replays_with_the_server_gone(shop, http_server, agent):
    run = runner(shop, agent, SHOP_MCP_URL=http_server.url)
    assert_each_case_has_its_own_call(run(shop.record))
    http_server.kill()
    assert_each_case_has_its_own_call(run(shop.replay))
    elsewhere = runner(shop, agent, SHOP_MCP_URL="http://127.0.0.1:9/mcp")
    assert elsewhere(shop.replay, "-k", "o105").statuses == {"o105": "passed"}


def test_an_mcp_servers_variable_counts_if_the_code_sets_it(shop):
    shop.edit("with_mcp.py", '["mcp_server.py"]', '["mcp_server.py"], "env": {**os.environ, "READ_ONLY": "1"}')
    assert runner(shop, "with_mcp:run", SHLVL="1", EDITOR="vi")(shop.record, "-k", "o105").code == 0
    run = runner(shop, "with_mcp:run", SHLVL="0", CI="true")
    assert run(shop.replay, "-k", "o105").code == 0
    shop.edit("with_mcp.py", '"READ_ONLY": "1"', '"READ_ONLY": "0"')
    assert run(shop.replay, "-k", "o105").case["reason"] == "the variable READ_ONLY of an MCP server changed"


def test_an_mcp_call_that_is_sent_again_for_input_is_one_call(shop):
    shop.write(
        "asking.py",
        """
        from mcp.server import MCPServer
        from mcp.server.mcpserver import Context
        from mcp.types import InputRequiredResult

        server = MCPServer("shop", log_level="WARNING")

        @server.tool()
        def refund(order: int, context: Context) -> str | InputRequiredResult:
            return "Refunded." if context.request_state else InputRequiredResult(request_state="asked")

        server.run()
        """,
    )
    shop.agent("""
        import sys
        from mcp import Client, StdioServerParameters
        from mcp.client.stdio import stdio_client

        async def run(message):
            async with Client(stdio_client(StdioServerParameters(command=sys.executable, args=["asking.py"]))) as client:
                for _ in range(2):
                    result = await client.call_tool("refund", {"order": 7})
                return result.content[0].text
    """)
    shop.cases({"expect": {"equals": "Refunded."}})
    run = runner(shop, "agent:run")
    for outcome in (run(shop.record), run(shop.replay)):
        assert [call["result"] for call in outcome.trial["tool_calls"]] == ["Refunded.", "Refunded."], outcome.text


def test_mcp_through_pydantic_ai(shop, http_server):
    shop.edit("with_pydantic_ai.py", "tools=[order_status]", f"toolsets=[MCPToolset({http_server.url!r})]")
    shop.edit("with_pydantic_ai.py", "from shop", "from pydantic_ai.mcp import MCPToolset\nfrom shop")
    run = runner(shop, "with_pydantic_ai:Conversation")
    assert_each_case_has_its_own_call(run(shop.record))
    http_server.kill()
    assert_each_case_has_its_own_call(run(shop.replay))


def test_mcp_1_with_no_model(shop, http_server):
    shop.agent(f"""
        import re
        from mcp import ClientSession
        from mcp.client.streamable_http import streamablehttp_client

        async def run(message):
            async with streamablehttp_client({http_server.url!r}) as (read, write, _):
                async with ClientSession(read, write) as session:
                    await session.initialize()
                    await session.list_resources()
                    order = int(re.search(r"\\d+", message)[0])
                    return (await session.call_tool("order_status", {{"order": order}})).content[0].text
    """)
    run = runner(shop, "agent:run", "litellm")
    assert run(shop.record, "cases/suite.yaml").code == 0
    http_server.kill()
    called = run(shop.replay, "cases/suite.yaml").trial["tool_calls"]
    assert [(c["name"], c["arguments"], c["result"]) for c in called] == [
        ("order_status", {"order": 100}, "Order 100 is shipped.")
    ]
    shop.edit("agent.py", '"order": order', '"order": order + 1')
    assert_stale(run(shop.replay, "cases/suite.yaml"), "argument `order` changed")


def test_the_gemini_sdk_calls_tools_by_itself(shop):
    shop.agent(f"""
        from google import genai
        from shop import INSTRUCTIONS, order_status

        client = genai.Client(api_key="scripted-key", http_options={{"base_url": {shop.provider.url!r}}})

        def run(message):
            config = {{"system_instruction": INSTRUCTIONS, "tools": [order_status]}}
            return client.models.generate_content(model="gemini-2.5-flash", contents=message, config=config).text
    """)
    run = runner(shop, "agent:run")
    assert_each_case_has_its_own_call(run(shop.record))
    assert_each_case_has_its_own_call(run(shop.replay))


def test_openai_2_streams_and_is_stale_when_the_prompt_changes(shop):
    shop.agent("""
        import openai

        assert openai.__version__.startswith("2.")
        client = openai.OpenAI()

        def run(message):
            messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": message}]
            for chunk in client.chat.completions.create(model="gpt-4o-mini", messages=messages, stream=True):
                yield chunk.choices[0].delta.content or ""
    """)
    shop.provider.script = lambda seen: seen.last
    run = runner(shop, "agent:run", "litellm")
    assert run(shop.record, "cases/suite.yaml").code == 0
    replayed = run(shop.replay, "cases/suite.yaml")
    assert (replayed.code, replayed.trial["output"]) == (0, "Where is order 100?")
    shop.edit("agent.py", "Be brief.", "Be long.")
    assert_stale(run(shop.replay, "cases/suite.yaml"), "the system prompt changed")


def test_an_allowed_stdio_server_runs_in_replay(shop):
    shop.settings('allow_hosts = ["stdio"]')
    run = runner(shop, "with_mcp:run_shared")
    assert_each_case_has_its_own_call(run(shop.record))
    shop.edit("shop.py", "Order {order} is", "Order {order} was")
    assert_stale(run(shop.replay), "the result of `order_status` changed")
