import json

import pytest

from tests.provider import Raw


def test_64_cases_through_one_client_and_one_pool_never_mix(project):
    project.agent("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from openai import OpenAI

        client, pool, everyone = OpenAI(), ThreadPoolExecutor(6), threading.Barrier(64)

        def ask(text):
            reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])
            return reply.choices[0].message.content

        def run(message):
            everyone.wait(60)
            return " ".join(pool.map(ask, [f"<{message}>a", f"<{message}>b"]))
    """)
    project.cases(*({"input": str(n), "expect": {"equals": f"echo: <{n}>a echo: <{n}>b"}} for n in range(64)))
    project.settings("concurrency = 64")
    assert project.record("--all", "--no-verify").code == 0
    for n in range(64):
        exchanges = json.loads(project.read(f"recordings/suite/c{n}.json"))["takes"][0]["exchanges"]
        assert [f"<{n}>" in json.dumps(exchange["reply"]) for exchange in exchanges] == [True, True]
    assert project.replay().code == 0


def test_every_kind_of_thread_keeps_its_trial_and_what_it_prints(project, provider):
    project.agent("""
        import asyncio, contextvars, os, queue, threading, urllib.request
        from concurrent.futures import ThreadPoolExecutor
        from multiprocessing.pool import ThreadPool

        executor, pool, loop = ThreadPoolExecutor(1), ThreadPool(1), asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        theirs = contextvars.ContextVar("theirs", default="not carried")

        def run(kind):
            done, go = queue.Queue(), threading.Event()
            theirs.set("carried")

            def ask(*_):
                print("printed by", kind)
                urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/" + kind).read()
                done.put(theirs.get())

            async def in_executor():
                await loop.run_in_executor(None, ask)

            {
                "thread": lambda: threading.Thread(target=lambda: threading.Timer(0, ask).start()).start(),
                "executor": lambda: executor.submit(ask),
                "callback": lambda: executor.submit(go.wait).add_done_callback(fn=ask),
                "map": lambda: pool.map(ask, [1]),
                "apply": lambda: pool.apply_async(func=ask),
                "loop": lambda: asyncio.run_coroutine_threadsafe(in_executor(), loop),
            }[kind]()
            go.set()
            return done.get(timeout=20)
    """)
    provider.say(Raw("fine"))
    kinds = ("thread", "executor", "callback", "map", "apply", "loop")
    project.cases(*({"id": kind, "input": kind, "expect": {"equals": "not carried"}} for kind in kinds))
    recorded = project.record()
    assert recorded.code == 0, recorded.text
    assert "printed by" not in recorded.err
    for kind in kinds:
        (exchange,) = json.loads(project.read(f"recordings/suite/{kind}.json"))["takes"][0]["exchanges"]
        assert exchange["request"]["url"].endswith(kind)


def test_a_thread_that_calls_after_its_case_has_ended_is_refused_and_laid_at_its_door(project, provider):
    project.agent("""
        import os, threading, urllib.request

        go, threads = threading.Event(), []

        def late():
            go.wait()
            urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/late")

        def run(message):
            if message == "a":
                threads.append(threading.Thread(target=late))
                threads[0].start()
            else:
                go.set()
                threads[0].join()
            return "done"
    """)
    project.cases(*({"id": name, "input": name, "expect": {"equals": "done"}} for name in "ab"))
    outcome = project.live("--concurrency", "1")
    assert not provider.seen
    assert outcome.statuses["b"] == "passed" and "/late" not in json.dumps(outcome.json["cases"][1])
    assert "/late" in outcome.text
    assert "Traceback" not in outcome.text


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_a_worker_of_another_trial_is_a_blind_spot_and_a_pool_of_clients_is_not(project, provider, kind):
    project.agent("""
        import asyncio, functools, queue, threading
        from openai import AsyncOpenAI, OpenAI

        def ask(client, message):
            reply = client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": message}])
            return reply

        jobs, tasks, clients = queue.Queue(), asyncio.Queue(), queue.Queue()
        clients.put(OpenAI())
        both, both_tasks = threading.Barrier(2), asyncio.Barrier(2)

        def serve():
            while True:
                message, done = jobs.get()
                ask(OpenAI(), message)
                done.set()

        async def serve_tasks():
            while True:
                message, done = await asyncio.wait_for(tasks.get(), 100)
                await ask(AsyncOpenAI(), message)
                done.set()

        def threaded(message):
            if message == "owner":
                threading.Thread(target=serve, daemon=True).start()
            jobs.put((message, done := threading.Event()))
            done.wait()
            return str(both.wait())

        async def with_task(message):
            worker = message == "owner" and asyncio.create_task(serve_tasks())
            await tasks.put((message, done := asyncio.Event()))
            await done.wait()
            return str(await both_tasks.wait())

        borrowed = threading.Barrier(2)

        def borrowing(message):
            ask(client := clients.get(), message)
            clients.put(client)
            return str(borrowed.wait())
    """)
    project.edit("agent.py", "queue.Queue()", f"queue.{kind}()")
    roles = [(agent, role) for agent in ("threaded", "with_task", "borrowing") for role in ("owner", "guest")]
    expect = {"tools": {"forbidden": "refund"}}
    project.cases(*({"id": f"{a}-{role}", "agent": f"agent:{a}", "input": role, "expect": expect} for a, role in roles))
    cases = project.live("--concurrency", "6").json["cases"]
    blind = {case["id"]: case["reason"] for case in cases if case["status"] != "passed"}
    assert set(blind) == {"threaded-guest", "with_task-guest"}
    assert all("another trial started" in reason for reason in blind.values())


@pytest.mark.parametrize("start", ["Thread(target=later, daemon=True)", "Thread(target=later)", "Timer(0.3, ask)"])
def test_a_late_call_of_the_last_case_is_seen(project, start):
    project.agent(f"""
        import os, threading, time, urllib.request

        def ask():
            urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/late")

        def later():
            time.sleep(0.3)
            ask()

        def run(message):
            os.environ.get("QUIET") or threading.{start}.start()
            threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()
            return "done"
    """)
    project.cases({"expect": {"equals": "done"}})
    project.settings("concurrency = 2")
    assert project.record(env={"QUIET": "1"}).code == 0
    assert "after the case had ended" in project.replay().case["reason"]


@pytest.mark.parametrize("late", ["refund()", "1 / 0"])
def test_a_tool_or_a_crash_after_the_trial_is_not_green(project, late):
    project.agent(f"""
        import threading

        def refund(): ...

        def run(message):
            threading.Timer(0.2, lambda: {late}).start()
            return "echo"
    """)
    project.settings('watched_tools = ["agent:refund"]')
    project.cases({"expect": {"contains": "echo"}})
    outcome = project.live()
    assert (outcome.code, "after the case had ended" in outcome.case["reason"]) == (1, True)
