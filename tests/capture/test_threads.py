import json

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
