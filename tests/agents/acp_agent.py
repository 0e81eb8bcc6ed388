"""A real ACP agent, which does as its prompt says."""

import asyncio
import json
import os
import subprocess
import sys
import urllib.request

import acp
from acp import schema

with open("started", "a") as file:
    file.write(f"{os.getpid()}\n")


def ask_model(text):
    body = {"model": "m", "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]}
    url, headers = os.environ["OPENAI_BASE_URL"] + "/chat/completions", {"content-type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


class Agent:
    turns = 0

    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **more):
        return schema.InitializeResponse(protocol_version=protocol_version)

    async def new_session(self, cwd, **more):
        return schema.NewSessionResponse(session_id="one")

    async def update(self, kind, /, **fields):
        note = schema.SessionNotification.model_validate(
            {"sessionId": "one", "update": {"sessionUpdate": kind, **fields}}
        )
        await self.client.session_update(session_id="one", update=note.update)

    async def use(self, tool):
        await self.update(
            "tool_call", toolCallId=tool, title=tool, kind=tool.partition("_")[0], rawInput={"path": "a.txt"}
        )
        options = [
            schema.PermissionOption(option_id=k, name=k, kind=k) for k in ("allow_always", "allow_once", "reject_once")
        ]
        call = schema.ToolCallUpdate(tool_call_id=tool)
        chosen = (await self.client.request_permission(session_id="one", tool_call=call, options=options)).outcome
        if chosen.option_id == "allow_once":
            content = [{"type": "content", "content": {"type": "text", "text": "done"}}]
            await self.update(
                "tool_call_update", toolCallId=tool, title="Finished", status="completed", content=content
            )
        else:
            await self.update("tool_call_update", toolCallId=tool, status="failed")
        return chosen.option_id

    async def prompt(self, session_id, prompt, **more):
        self.turns += 1
        text = prompt[0].text
        if text == "die":
            subprocess.Popen(["sleep", "60"])  # It keeps the pipes open.
            print("out of memory", os.environ["DB_PASSWORD"], file=sys.stderr, flush=True)
            os._exit(3)
        if text == "raise":
            raise RuntimeError("no quota")
        sys.stderr.write("noise\n" * 50_000)
        if text == "tools":
            answer = f"{await self.use('read_file')} {await self.use('delete_file')}"
        elif text.startswith("You play a user"):
            answer = json.dumps({"status": "goal" if self.turns > 2 else "continue", "message": f"line {self.turns}"})
        else:
            answer = ask_model(text) if text == "model" else f"turn {self.turns}: {text}"
        for piece in (answer[:3], answer[3:]):
            await self.update("agent_message_chunk", content={"type": "text", "text": piece})
        return schema.PromptResponse(stop_reason="end_turn")


async def serve():
    server = await asyncio.start_server(lambda reader, writer: acp.run_agent(Agent(), writer, reader), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(serve() if "tcp" in sys.argv else acp.run_agent(Agent()))
