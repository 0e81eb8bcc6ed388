"""A model that stopped early, an agent that forgot to answer, and a thread that crashed, with harmless neighbours."""

import typing

import pytest
from anthropic.types import StopReason
from openai.types.chat.chat_completion import Choice

from aes import providers
from tests import provider as scripted
from tests.provider import Raw, Say

NOT_RUDE = {"not_contains": "rude"}
AGENT = """
from openai import OpenAI

def ask(question, system="Help."):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return OpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message

def run(message):
    said = ask(message).content
    if message.endswith("again"):
        said = ask(f"In short: {message}").content
    if message.endswith("other"):
        said = ask(f"In short: {message}", "Translate.").content
    return said or ""
"""


def stopping(seen):
    """The question's first word is the stop reason, and its second the answer. A shorter question is answered."""
    if seen.last.startswith("In short"):
        return "Fine."
    stop, text, *_ = seen.last.split()
    return Raw({"choices": [{"message": {"content": None if text == "-" else text}, "finish_reason": stop}]})


def test_the_good_stop_reasons_are_those_of_the_sdks_that_mean_finished():
    for api, known, good in (
        ("openai-chat", Choice.model_fields["finish_reason"].annotation, {"stop", "tool_calls", "function_call"}),
        ("anthropic-messages", StopReason, {"end_turn", "stop_sequence", "tool_use"}),
    ):
        assert set(typing.get_args(known)).intersection(providers.DECODERS[api].good_stops) == good


def test_an_empty_answer_that_stopped_early_is_an_error_unless_it_is_expected_or_asked_again(project):
    project.agent(AGENT)
    project.provider.script = stopping
    errors = ["length -", "content_filter -", "never_heard_of -", "length <think>Hm", "length - other"]
    passes = ["length - again", "stop -", "length Half", "stop Whole"]
    project.cases(*({"input": each, "expect": NOT_RUDE} for each in errors + passes))
    recorded = project.record()
    assert list(recorded.statuses.values()) == ["error"] * 5 + ["passed"] * 4
    assert 'set expected_errors = ["length"]' in recorded.case["reason"]
    replayed = project.replay().json["cases"]
    assert [case["status"] for case in replayed] == ["stale"] * 5 + ["passed"] * 4
    assert ['stopped with "length"' in str(case["trials"]) for case in replayed[5:]] == [False, False, True, False]

    project.settings('expected_errors = ["length"]')
    assert [name for name, status in project.record().statuses.items() if status != "passed"] == ["c1", "c2"]
    assert [name for name, status in project.replay().statuses.items() if status != "passed"] == ["c1", "c2"]


@pytest.mark.parametrize("stop", ["length", "stop"])
def test_an_empty_answer_does_not_replace_a_good_recording(project, stop):
    project.agent(AGENT)
    project.cases({"expect": NOT_RUDE})
    project.record()
    good = project.read("recordings/suite/c0.json")
    project.edit("agent.py", "Help.", "Help them.")
    project.provider.say(Raw({"choices": [{"message": {"content": ""}, "finish_reason": stop}]}))
    refused = project.record()
    assert (refused.code, refused.case["status"]) == (1, "error")
    assert project.read("recordings/suite/c0.json") == good
    project.provider.say("Fine.")
    assert project.record().code == 0


def test_an_agent_that_only_acts_may_end_without_words(project):
    project.agent(
        AGENT.replace("    said = ask(message).content\n", "    ask(message)\n    said = ask('Go on').content\n")
    )
    project.cases({"expect": {"tools": ["book"]}})
    for ending in ("Done.", ""):
        project.provider.say(Say(calls=[("book", {})]), ending)
        assert project.record("--all").code == 0


def test_a_forgotten_return_is_an_error_where_the_answer_is_checked(project):
    project.agent(AGENT.replace('return said or ""', "pass"))
    project.provider.say(Say(calls=[("book", {})]))
    acts = {"expect": {"tools": ["book"]}}
    project.cases({"expect": NOT_RUDE}, acts, acts | {"policies": {"id": "polite", **NOT_RUDE}})
    recorded = project.record()
    assert list(recorded.statuses.values()) == ["error", "passed", "passed"]
    assert "the agent returned None" in recorded.case["reason"]


@pytest.mark.parametrize("replay", ["calls", "answers"])
def test_a_thread_that_crashes_makes_its_trial_an_error(project, replay):
    project.agent("""
        import sys, threading

        def work(how):
            if how == "exits":
                sys.exit()
            return 1 / (how == "works")

        def run(message):
            thread = threading.Thread(target=work, args=[message], daemon=message == "daemon")
            thread.start()
            thread.join()
            return "ok"
    """)
    project.cases(
        *({"input": how, "expect": NOT_RUDE, "replay": replay} for how in ("crashes", "daemon", "works", "exits"))
    )
    recorded = project.record()
    assert list(recorded.statuses.values()) == ["error", "error", "passed", "passed"]
    assert "a thread of the agent raised ZeroDivisionError" in recorded.case["reason"]
    assert 'File "agent.py", line 6' in recorded.trial["traceback"]


def test_a_total_counts_beyond_its_parts_and_only_a_listed_tier_has_a_price(project):
    extras = {
        "total": {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 5015}},
        "ultrafast": {"service_tier": "ultrafast"},
        "default": {"service_tier": "default"},
        "listed": {"model": "gpt-5", "service_tier": "default"},
        "flex": {"model": "gpt-5", "service_tier": "flex"},
    }
    project.agent()
    project.provider.script = lambda seen: Raw(
        scripted.spoken(seen.path, seen.body, Say("ok")).body | extras[seen.last]
    )
    project.cases(*({"input": name, "expect": {"max_tokens": 100, "max_cost": 1}} for name in extras))
    outcome = project.live()
    assert list(outcome.statuses.values()) == ["failed", "error", "passed", "passed", "passed"]
    listed, flex = (case["trials"][0]["usage"]["cost"] for case in outcome.json["cases"][3:])
    assert flex == pytest.approx(listed / 2)
    assert "found 5,015 tokens" in outcome.case["reason"]


def test_a_judges_cache_writes_are_counted_and_priced(project):
    answer = Say('{"reasoning": "fine", "answer": "yes"}')
    project.agent("def run(message): return message")
    project.settings('judge_model = "anthropic:claude-haiku-4-5"')
    project.cases({"expect": {"questions": "Is it polite?"}})
    costs = []
    for written in (0, 1000):
        usage = {"usage": {"input_tokens": 10, "output_tokens": 5, "cache_creation_input_tokens": written}}
        project.provider.script = lambda seen, more=usage: Raw(
            scripted.spoken(seen.path, seen.body, answer).body | more
        )
        used = project.live().trial["judge_usage"]
        assert used["input_tokens"] == 10 + written
        costs.append(used["cost"])
    assert costs[1] - costs[0] == pytest.approx(1000 * 1.25e-6)
