import asyncio
import os
import socket
import threading
import time

import pytest

os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"
pytest.importorskip("a2a")

import a2a.client  # noqa: F401  Each forked `aes` then has it already.
import uvicorn
from a2a import helpers
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse

from tests.provider import Raw

TOKEN = "tok-0123456789-remote"


class Executor(AgentExecutor):
    def __init__(self):
        self.heard = {}

    async def execute(self, context, queue):
        text, heard = context.get_user_input(), self.heard.setdefault(context.context_id, [])
        heard.append(text)
        if text == "message":
            return await queue.enqueue_event(helpers.new_text_message(f"plain {TOKEN}"))
        if not context.current_task:
            await queue.enqueue_event(helpers.new_task_from_user_message(context.message))
        task = TaskUpdater(queue, context.task_id, context.context_id)

        def said(words):
            return task.new_agent_message([helpers.new_text_part(words)])

        await task.start_work(said("thinking"))
        if text == "fail":
            return await task.failed(said("no stock"))
        if text == "book":
            return await task.requires_input(said("Which day?"))
        if text == "hang":
            await asyncio.sleep(60)
        if data := helpers.get_data_parts(context.message.parts):
            await task.add_artifact([helpers.new_data_part({"twice": data[0]["n"] * 2})])
        else:
            answer = "+".join(heard) + " resumed" * bool(context.current_task)
            await task.add_artifact([helpers.new_text_part(answer[:2])], "a")
            await task.add_artifact([helpers.new_text_part(answer[2:])], "a", append=True)
        return await task.complete()

    async def cancel(self, context, queue):
        pass


@pytest.fixture
def remote(project):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    card = AgentCard(
        name="shop",
        capabilities=AgentCapabilities(streaming=True),
        supported_interfaces=[AgentInterface(url=f"{url}/rpc", protocol_binding="JSONRPC", protocol_version="1.0")],
    )
    handler = DefaultRequestHandler(Executor(), InMemoryTaskStore(), card)
    routes = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")])

    async def app(scope, receive, send):
        headers = dict(scope["headers"])
        project.streams += headers.get(b"accept") == b"text/event-stream"
        known = headers.get(b"authorization") == f"Bearer {TOKEN}".encode()

        async def noting():
            event = await receive()
            project.sent.append(event.get("body", b""))
            return event

        await (routes if known else PlainTextResponse("who are you?", 401))(scope, noting, send)

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="critical", timeout_graceful_shutdown=0))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    while thread.is_alive() and not server.started:  # A fork during its imports would inherit their locks, held.
        time.sleep(0.01)
    project.url, project.streams = url, 0
    project.sent = []
    project.write("aes.toml", 'agent = "remote.yaml"\n')
    project.write(
        "remote.yaml",
        """
        protocol: a2a
        connection:
          url: ${WHERE}
          streaming: ${STREAM:-true}
          auth: {type: bearer, value: "${LET_ME_IN}"}
        """,
    )
    yield project
    server.should_exit = True
    thread.join(5)


@pytest.mark.parametrize("streaming", [True, False])
def test_answers_are_recorded_and_replay_needs_no_variable(remote, streaming):
    remote.cases(
        {"turns": ["one", "message", "two"], "expect": {"equals": "one+message+two"}},
        {
            "turns": [{"user": "book", "expect": {"equals": "Which day?"}}, "Monday"],
            "expect": {"equals": "book+Monday resumed"},
        },
        {"input": {"n": 21}, "expect": {"equals": '{"twice": 42}'}},
    )
    recorded = remote.record(env={"WHERE": remote.url, "LET_ME_IN": TOKEN, "STREAM": str(streaming)})
    assert [case["reason"] for case in recorded.json["cases"]] == [""] * 3
    assert remote.streams == 6 * streaming
    assert TOKEN not in remote.on_disk() + recorded.text
    replayed = remote.replay()
    assert (replayed.code, replayed.trial["answers_only"]) == (0, True)


def test_failures_are_errors_that_name_their_cause(remote):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        interface = {"url": f"{remote.url}/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        remote.provider.say(Raw({"name": "elsewhere", "supportedInterfaces": [interface]}))
        places = {"down": f"http://127.0.0.1:{closed.getsockname()[1]}", "away": remote.provider.url}
        for name, url in places.items():
            remote.write(f"{name}.yaml", remote.read("remote.yaml").replace("${WHERE}", url))
        remote.write("stranger.yaml", remote.read("remote.yaml").replace("${LET_ME_IN}", "wrong"))
        others = ({"agent": f"{name}.yaml"} for name in ("down", "away", "stranger"))
        remote.cases(
            {"input": "fail"}, {"input": "hang", "timeout": 1}, *others, defaults={"expect": {"not_contains": "x"}}
        )
        outcome = remote.live(env={"WHERE": remote.url, "LET_ME_IN": TOKEN})
    assert set(outcome.statuses.values()) == {"error"}
    causes = ["ended as failed: no stock", "timed out", "Check that the agent is running", "credentials go only", "401"]
    for case, cause in zip(outcome.json["cases"], causes, strict=True):
        assert cause in case["reason"]


def test_the_server_chooses_the_context_id_and_later_turns_carry_it(remote):
    remote.cases({"turns": ["one", "two"], "expect": {"equals": "one+two"}})
    assert remote.live(env={"WHERE": remote.url, "LET_ME_IN": TOKEN}).code == 0
    assert [b"contextId" in body for body in remote.sent if b"parts" in body] == [False, True]
