"""Many simulated conversations at once in one process, beside a bare loop on the same SDK.

    python -m benchmarks.conversations [CONVERSATIONS] [TURNS]

The provider is scripted, on loopback. It answers nobody until every conversation has a request waiting,
which shows that they do run at once. CPU time and memory are those of the whole measured process.
"""

import asyncio
import json
import resource
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import AES, once, write

AGENT = """
from openai import AsyncOpenAI

client = AsyncOpenAI()

async def run(message, history):
    messages = [{"role": "system", "content": "Be brief."}, *history, {"role": "user", "content": message}]
    return (await client.chat.completions.create(model="agent", messages=messages)).choices[0].message.content
"""

BARE_LOOP = """
import asyncio, json, sys
from openai import AsyncOpenAI
from agent import run

client = AsyncOpenAI()

async def converse(turns):
    history, seen = [], [{"role": "system", "content": "You play a user."}, {"role": "user", "content": "Begin."}]
    for turn in range(turns + 1):
        reply = (await client.chat.completions.create(model="player", messages=seen)).choices[0].message.content
        if turn < turns:
            message = json.loads(reply)["message"]
            answer = await run(message, history)
            assert "dollars" in answer
            history += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]
            seen += [{"role": "assistant", "content": reply}, {"role": "user", "content": answer}]

async def main(conversations, turns):
    await asyncio.gather(*(converse(turns) for _ in range(conversations)))

asyncio.run(main(*map(int, sys.argv[1:])))
"""


class Provider:
    def __init__(self, conversations: int) -> None:
        self.calls, self._conversations, self._all_waiting = 0, conversations, asyncio.Event()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                request = json.loads(await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))
                self.calls += 1
                if self.calls == self._conversations:
                    self._all_waiting.set()
                await self._all_waiting.wait()
                body = _completion(request["model"])
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n")
                writer.write(b"content-length: %d\r\n\r\n%b" % (len(body), body))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


def _completion(model: str) -> bytes:
    text = "Twelve dollars." if model == "agent" else json.dumps({"status": "continue", "message": "How much?"})
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    head = {"id": "1", "object": "chat.completion", "created": 1, "model": model}
    return json.dumps(head | {"choices": [choice], "usage": usage}).encode()


async def measure(name: str, command: list[object], folder: Path, conversations: int, turns: int) -> float:
    provider = Provider(conversations)
    async with await asyncio.start_server(provider.serve, "127.0.0.1", 0, backlog=4096) as server:
        env = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", "OPENAI_API_KEY": "none"}
        cost = await asyncio.to_thread(once, command, folder, env)
    expected = conversations * (2 * turns + 1)
    if provider.calls < expected:
        sys.exit(f"{name} made only {provider.calls:,} of {expected:,} calls.")
    print(f"{name}: {cost}, {provider.calls:,} calls ({expected:,} needed)")
    return cost.cpu


async def main(conversations: int = 1000, turns: int = 3) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 3 * conversations + 100), hard))
    simulate = {"persona": {"description": "A buyer"}, "goal": {"objective": "Learn the price", "max_turns": turns}}
    cases = [{"id": f"c{n}", "simulate": simulate, "expect": {"contains": "dollars"}} for n in range(conversations)]
    files = {
        "agent.py": AGENT,
        "bare.py": BARE_LOOP,
        "aes.toml": 'agent = "agent:run"\nsimulator_model = "openai:player"\ntimeout = 600\n',
        "suite.json": json.dumps({"cases": cases}),
    }
    print(f"{conversations:,} conversations of {turns} turns, all at once")
    with tempfile.TemporaryDirectory() as name:
        folder = write(name, files)
        command = [sys.executable, "bare.py", conversations, turns]
        bare = await measure("bare SDK", command, folder, conversations, turns)
        command = [*AES, "run", "--live", "suite.json", "--concurrency", conversations]
        ours = await measure("aes", command, folder, conversations, turns)
    print(f"aes takes {ours / bare:.2f} × the CPU time of the bare loop")


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
