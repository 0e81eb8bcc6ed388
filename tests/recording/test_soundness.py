"""A take is sound only if every model call in it was answered, whatever the agent made of the rest."""

import json
import random
import threading

import pytest

from tests import provider as scripted
from tests.provider import Raw, Say

NOT_RUDE = {"not_contains": "rude"}
SWALLOWS = """
from anthropic import Anthropic
from openai import OpenAI

def ask(api, stream, question):
    request = {"model": "m", "messages": [{"role": "user", "content": question}], "stream": stream}
    if api == "openai":
        reply = OpenAI(max_retries=0).chat.completions.create(**request)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
        return reply.choices[0].message.content
    reply = Anthropic(max_retries=0).messages.create(max_tokens=9, **request)
    if stream:
        return "".join(event.delta.text for event in reply if event.type == "content_block_delta")
    return reply.content[0].text

def run(message):
    api, kind, _ = message.split()
    try:
        return ask(api, kind == "stream", message)
    except Exception:
        return "Sorry, try later."
"""
ASYNC = """
import asyncio
from openai import AsyncOpenAI

client = AsyncOpenAI(max_retries=0)

async def ask(question, model="fast", system="Be brief."):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return (await client.chat.completions.create(model=model, messages=messages)).choices[0].message.content

async def read(question, model="fast", most=99):
    messages, text = [{"role": "user", "content": question}], ""
    async with await client.chat.completions.create(model=model, messages=messages, stream=True) as stream:
        async for chunk in stream:
            text += chunk.choices[0].delta.content or ""
            if len(text) >= most:
                break
    return text

async def swallowed(work):
    try:
        return await work
    except Exception:
        return "Sorry, try later."

async def race(*runners):
    done, pending = await asyncio.wait(map(asyncio.ensure_future, runners), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return done.pop().result()

async def gives_up(q): return await swallowed(asyncio.wait_for(ask(q, "hangs"), 1))
async def gives_up_midway(q): return await swallowed(asyncio.wait_for(read(q, "stalls"), 3))
async def second_refused(q): return await ask(q) + await swallowed(ask(q + " again", "missing"))
async def same_refused_afterwards(q): return await ask(q) + await swallowed(ask(q, "missing"))
async def guard_refused(q): return await swallowed(ask(q, "missing", "Is this safe?")) + await ask(q)
async def guard_hangs(q): return (await asyncio.gather(ask(q), swallowed(asyncio.wait_for(ask(q, "hangs", "Safe?"), 8))))[0]
async def fallback_refused(q): return await swallowed(ask(q, "limited")) + await swallowed(ask(q, "missing"))
async def one_of_two_refused(q): return "".join(await asyncio.gather(ask(q, "waits"), swallowed(ask(q, "missing"))))

async def no_model(q): return "Hello."
async def falls_back(q): return (await swallowed(ask(q, "limited")), await ask(q))[1]
async def replaces_missing(q): return (await swallowed(ask(q, "missing")), await ask(q))[1]
async def sdk_retries(q):
    messages = [{"role": "user", "content": q}]
    return (await AsyncOpenAI().chat.completions.create(model="once", messages=messages)).choices[0].message.content
async def races(q): return await race(ask(q, "hangs"), ask(q, "waits"))
async def races_streams(q): return await race(read(q, "stalls"), read(q, "waits"))
async def stops_reading(q): return await read(q, "stalls", most=4)

async def run(message):
    return await globals()[message](message)
"""
UNSOUND = ("gives_up", "gives_up_midway", "second_refused", "same_refused_afterwards", "guard_refused", "guard_hangs")
UNSOUND += ("fallback_refused", "one_of_two_refused")
SOUND = ("no_model", "falls_back", "replaces_missing", "sdk_retries", "races", "races_streams", "stops_reading")


def whole(seen):
    speak = scripted._anthropic if "/messages" in seen.path else scripted._openai
    return speak(seen.body, Say("A polite answer."))


@pytest.fixture
def models(project):
    """Each model of the provider behaves as its name says."""
    release = threading.Event()

    def script(seen):
        model = seen.body["model"]
        alike = [other for other in project.provider.seen if other.last == seen.last]
        if model == "hangs":
            release.wait(60)
        if model == "waits":  # Until its rival is under way.
            while len([other for other in project.provider.seen if other.last == seen.last]) < 2:
                release.wait(0.02)
            release.wait(0.3)
        if model == "stalls":
            return Raw(["".join(whole(seen).body[:3])], headers={"content-type": "text/event-stream"}, pause=30)
        if model == "missing":
            return Raw({"error": {"message": "no such model"}}, 404)
        if model == "limited" or (model == "once" and len(alike) == 1):
            return Raw({}, 429, {"retry-after-ms": "1"})
        return "A polite answer."

    project.provider.script = script
    project.settings("retries = 0")
    project.agent(ASYNC)
    yield project
    release.set()


def test_a_call_with_no_answer_is_an_error_that_names_the_setting_and_is_not_saved(models):
    models.cases(*({"id": name, "input": name, "expect": NOT_RUDE} for name in UNSOUND))
    outcome = models.record()
    assert outcome.statuses == dict.fromkeys(UNSOUND, "error")
    assert all("expected_errors" in case["reason"] for case in outcome.json["cases"])
    assert not list(models.path.glob("recordings/suite/*"))


def test_retries_fallbacks_races_and_streams_that_are_closed_early_stay_green(models):
    models.cases(*({"id": name, "input": name, "expect": NOT_RUDE} for name in SOUND))
    for outcome in (models.record(), models.replay()):
        assert outcome.statuses == dict.fromkeys(SOUND, "passed"), [case["reason"] for case in outcome.json["cases"]]


def test_a_take_is_stale_once_its_error_is_no_longer_expected(models):
    models.cases({"input": "second_refused", "expect": NOT_RUDE})
    models.settings('expected_errors = ["404 */chat/completions"]')
    assert (models.record().code, models.replay().code) == (0, 0)
    models.edit("aes.toml", "404 ", "400 ")
    case = models.replay().case
    assert case["status"] == "stale"
    assert "was not answered" in case["reason"]


def damaged(reply, rng):
    """The reply spoilt in one way, and whether it may still be a whole answer."""
    text = "".join(reply.body) if isinstance(reply.body, list) else json.dumps(reply.body)
    kind = rng.choice(["cut", "cut", "cut", "dropped", "emptied", "status", "type", "page", "error"])
    if kind in ("cut", "dropped"):
        kept = text[: rng.randrange(1, len(text))]
        has_ended = '"finish_reason": "stop"' in kept or '"stop_reason": "end_turn"' in kept
        return Raw([kept], headers=reply.headers, drop=kind == "dropped"), has_ended and isinstance(reply.body, list)
    if kind == "emptied":
        return Raw(rng.choice(["", "{}", "[]", "null", "\n\n", "data: [DONE]\n\n"]), headers=reply.headers), False
    if kind == "status":
        return Raw(text, rng.choice([204, 302, 400, 401, 404, 409, 418, 422, 500, 529]), reply.headers), False
    if kind == "type":
        return Raw(text, headers={"content-type": rng.choice(["text/html", "text/plain", "image/png"])}), True
    if kind == "page":
        return Raw("<html><h1>Sign in</h1></html>", headers={"content-type": "text/html"}), False
    return Raw({"error": "upstream failed"}), False


def test_no_damaged_reply_is_green_or_changes_a_good_recording_unless_it_is_still_whole(project):
    inputs = [f"{api} {kind} {n}" for api in ("openai", "anthropic") for kind in ("plain", "stream") for n in range(20)]
    project.agent(SWALLOWS)
    project.settings("retries = 0")
    project.cases(*({"id": text.replace(" ", "-"), "input": text, "expect": NOT_RUDE} for text in inputs))
    project.provider.script = whole
    assert project.record("--no-verify").code == 0
    before = {path.stem: path.read_text() for path in project.path.glob("recordings/suite/*.json")}
    may_be_whole = {}

    def script(seen):
        reply, may_be_whole[seen.last.replace(" ", "-")] = damaged(whole(seen), random.Random(seen.last))
        return reply

    project.provider.script = script
    for outcome in (project.live(), project.record("--all")):
        for case in outcome.json["cases"]:
            name = case["id"]
            if case["status"] == "passed":
                assert may_be_whole[name], name
            else:
                assert case["status"] == "error", name
                assert project.read(f"recordings/suite/{name}.json") == before[name]
        assert list(outcome.statuses.values()).count("error") > 60


def test_a_paused_turn_that_is_taken_for_the_answer_draws_a_warning(project):
    project.agent(SWALLOWS)
    project.cases({"input": "anthropic plain 1", "expect": NOT_RUDE})
    project.provider.script = lambda seen: Raw(whole(seen).body | {"stop_reason": "pause_turn"})
    assert "pause_turn" in project.live().trial["warnings"][0]


def test_a_failed_shared_request_is_an_error_in_a_live_run(project):
    project.agent(f"""
        import httpx2
        def run(message):
            return str(httpx2.get("{project.provider.url}/config").is_success)
    """)
    project.settings('shared_requests = ["*/config"]\nretries = 0')
    project.cases({"expect": NOT_RUDE})
    project.provider.say(Raw({}, 503))
    case = project.live().case
    assert case["status"] == "error"
    assert "a shared request failed" in case["reason"]
    project.provider.say(Raw({}, 404))
    assert project.live().code == 0


def test_a_take_with_no_model_call_never_replaces_one_that_had_some(project):
    project.agent(SWALLOWS)
    project.cases({"input": "openai plain 1", "expect": NOT_RUDE})
    assert project.record().code == 0
    before = project.read("recordings/suite/c0.json")
    project.edit("agent.py", "return ask(", "return asq(")
    for flags in ((), ("--all",), ("--refresh",)):
        case = project.record(*flags).case
        assert case["status"] == "error"
        assert "delete recordings/suite/c0.json" in case["reason"]
        assert project.read("recordings/suite/c0.json") == before
    (project.path / "recordings/suite/c0.json").unlink()
    assert project.record().code == 0


def test_a_take_with_embeddings_alone_never_replaces_one_with_an_answer(project):
    project.agent(SWALLOWS.replace("    try:", "    OpenAI().embeddings.create(model='m', input=message)\n    try:"))
    project.provider.script = lambda seen: Raw({"data": [{"embedding": [0.5]}]}) if "embed" in seen.path else "Hello."
    project.cases({"input": "openai plain 1", "expect": NOT_RUDE})
    assert project.record().code == 0
    before = project.read("recordings/suite/c0.json")
    project.edit("agent.py", "return ask(", "return asq(")
    assert project.record().case["status"] == "error"
    assert project.read("recordings/suite/c0.json") == before


def test_a_moderation_and_a_model_with_no_decoder_must_be_answered_too(project):
    project.agent(f"""
        import httpx2
        def run(message):
            httpx2.post("{project.provider.url}/v1/" + message.split()[0], json=dict(model="m", input=message))
            return "Hello."
    """)
    replies = {
        "moderations missing": Raw({}, 404),
        "moderations page": Raw("<html>Sign in</html>", headers={"content-type": "text/html"}),
        "generate detail": Raw({"detail": "Not authenticated"}),
        "generate errors": Raw({"success": False, "errors": ["no capacity"]}),
        "generate words": Raw("Error: upstream timed out", headers={"content-type": "text/plain"}),
        "generate prose": Raw("Error codes are in the manual.", headers={"content-type": "text/plain"}),
        "generate answered": Raw({"success": True, "errors": [], "result": "Hello."}),
        "moderations answered": Raw({"results": [{"flagged": False}]}),
    }
    project.provider.script = lambda seen: replies[seen.last]
    project.cases(*({"input": text, "expect": NOT_RUDE} for text in replies))
    assert list(project.live().statuses.values()) == ["error"] * 5 + ["passed"] * 3
