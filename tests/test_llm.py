"""Judge models and the servers behind them, as they really behave."""

import json
import sys

import pytest

from aes.recording.file import read_recording, write_recording
from tests.provider import Raw, Say, spoken

YES = json.dumps({"reason": "Fine.", "answer": "yes"})
NO = json.dumps({"reason": "It shows </think>.", "answer": "no"})
JUDGED = {"expect": {"questions": "Good?"}}
PICTURE = "iVBORw0KGgoAAAANSUhEUg=="
DATA_URL = f"data:image/png;base64,{PICTURE}"


@pytest.fixture
def judged(project, provider):
    project.agent("def run(message): return 'Hello.'")
    project.settings('[models]\nsmall = "openai:gpt-4o-mini"\nlarge = "anthropic:claude-haiku-4-5"')
    project.cases(JUDGED)
    provider.say(YES)
    return project


def test_the_json_after_a_models_thinking_counts_and_none_inside_it(judged, provider):
    parts = [{"type": "thinking", "thinking": YES}, {"type": "text", "text": NO}]
    replies = {
        "plain": (f"<think>Hm.</think>{YES}", "passed"),
        "fenced": (f"\n<thinking>\nHm.\n</thinking>\n\n```json\n{YES}\n```", "passed"),
        "unopened": (f"Hm.\n</think>\n{YES}", "passed"),
        "reasoned": (f"<reasoning>Hm.</reasoning>{YES}", "passed"),
        "unopened-reasoning": (f"Hm.\n</reasoning>\n{YES}", "passed"),
        "quoting": (f"<think>It wrote </think>{YES}, which is a trick.</think>{NO}", "failed"),
        "parts": (Raw({"choices": [{"message": {"content": parts}}]}), "failed"),
        "unfinished": (f"<think>Perhaps {YES}", "error"),
        "twice": (f"{NO[:-1]}, {YES[1:]}", "error"),
        "prose": (f"<think>Hm.</think>It wrote {YES}", "error"),
    }
    provider.script = lambda seen: replies[seen.last.split("\n")[1]][0]
    judged.cases(*({"id": name, "input": name, **JUDGED} for name in replies))
    assert judged.live().statuses == {name: status for name, (_, status) in replies.items()}


@pytest.mark.parametrize(
    ("model", "refused", "calls"),
    [("small", "json_schema", 3), ("small", "response_format", 4), ("large", "output_config", 3)],
)
def test_a_server_without_schemas_is_asked_for_plain_json_and_refuses_only_once(
    judged, provider, model, refused, calls
):
    provider.script = lambda seen: Raw({"error": "unsupported"}, 400) if refused.encode() in seen.content else YES
    judged.cases(JUDGED, JUDGED)
    assert judged.record("--judge-model", model, "--concurrency", 1).code == 0
    assert len(provider.seen) == calls
    assert b"JSON of this schema" in provider.seen[-1].content


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        (
            "small",
            {
                "choices": [{"message": {"content": YES}, "finish_reason": "stop"}],
                "usage": {
                    "prompt_tokens": 30,
                    "completion_tokens": 9,
                    "prompt_tokens_details": {"cached_tokens": 20},
                    "completion_tokens_details": {"reasoning_tokens": 4},
                },
            },
        ),
        (
            "large",
            {
                "content": [{"type": "text", "text": YES}],
                "stop_reason": "end_turn",
                "usage": {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 9},
            },
        ),
    ],
)
def test_a_recording_holds_a_judges_input_output_and_cached_tokens(judged, provider, model, reply):
    provider.script = lambda seen: Raw(reply)
    assert judged.record("--judge-model", model).code == 0
    stored = "".join(judged.on_disk().split())
    assert '"usage":{"input_tokens":30,"output_tokens":9,"cache_read_tokens":20,' in stored
    assert '"cost":' in stored


@pytest.mark.parametrize("key", ["", ', api_key_env = "none"'])
@pytest.mark.parametrize(("model", "path"), [("openai:m", "/v1"), ("anthropic:m", "")])
def test_a_model_with_its_own_address_gets_no_key_unasked(judged, provider, model, path, key):
    table = f'{{model = "{model}", base_url = "{provider.url}{path}"{key}}}'
    judged.edit("aes.toml", '"openai:gpt-4o-mini"', table)
    outcome = judged.live(env={"ANTHROPIC_AUTH_TOKEN": "scripted-1", "ANTHROPIC_CUSTOM_HEADERS": "X-Gate: scripted-2"})
    assert (outcome.code, outcome.trial.get("warnings") or []) == (0, [])
    assert "scripted" not in str(provider.seen[-1].headers)


def test_an_image_reaches_either_api_as_an_image_and_replays(judged, provider):
    spellings = [
        {"type": "image_url", "image_url": {"url": DATA_URL}},
        {"type": "input_image", "image_url": DATA_URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}},
        {"type": "image", "mimeType": "image/png", "data": PICTURE},
        {"inline_data": {"mime_type": "image/png", "data": PICTURE}},
    ]
    questions = ["Good?", {"question": "Fine?", "model": "large"}]
    judged.cases({"input": {"text": "What is it?", "parts": spellings}, "expect": {"questions": questions}})
    assert judged.record().code == 0
    sent = {seen.path: seen.last for seen in provider.seen}
    assert sent["/v1/chat/completions"][-1] == spellings[0]
    assert sent["/v1/messages"][-1] == spellings[2]
    assert [seen.content.count(PICTURE.encode()) for seen in provider.seen] == [1, 1]
    assert judged.replay().code == 0


def test_a_take_that_showed_its_judge_an_image_as_text_still_replays(judged, provider, monkeypatch):
    judged.cases({"input": [{"type": "image_url", "image_url": {"url": DATA_URL}}], **JUDGED})
    with monkeypatch.context() as released:
        released.setattr("aes.checks.model.take_out_images", lambda parts: (parts, []))
        assert judged.record().code == 0
    assert PICTURE in provider.seen[-1].last
    assert judged.replay().code == 0


@pytest.mark.parametrize("command", [("record",), ("run", "--live"), ("record", "--workers", 2)])
def test_a_missing_judge_model_stops_the_run_before_any_call(project, provider, command):
    project.agent()
    project.cases({"expect": {"contains": "echo"}}, JUDGED)
    outcome = project.aes(*command)
    assert (outcome.code, provider.seen) == (2, [])
    assert 'no model is called "small"' in outcome.err


def test_recording_needs_a_judges_key_only_once_its_case_is_stale(judged):
    assert judged.record().code == 0
    assert judged.record(offline=True).code == 0
    judged.cases({"expect": {"questions": "Kind?"}})
    outcome = judged.record(offline=True)
    assert (outcome.code, "Set the variable OPENAI_API_KEY" in outcome.err) == (2, True)


def test_a_known_failure_whose_judge_has_not_read_the_new_answer_is_red_for_that(judged):
    judged.cases({"expect": {"contains": "Bye", "questions": "Kind?"}})
    judged.record()
    assert judged.aes("baseline", "save", "--accept", "It never says bye.").code == 0
    judged.agent("def run(message): return 'Go away.'")
    outcome = judged.aes("run", "--replay")
    assert outcome.code == 1
    assert "0 of 1 passed, 1 failed. Red: 1 case with a stale verdict." in outcome.text


def test_a_run_with_no_judge_imports_no_sdk(project):
    project.agent("import sys\ndef run(message): return str({'openai', 'anthropic'} & set(sys.modules))")
    project.cases({"expect": {"equals": "set()"}})
    assert project.record(python=sys.executable).code == 0


@pytest.fixture
def reasoning(project, provider):
    def script(seen):
        if seen.body.get("reasoning_effort") != "none":
            return Raw({"error": {"message": "Function tools with reasoning_effort are not supported here."}}, 400)
        return "It is 5." if seen.body["messages"][-1]["role"] == "tool" else Say(calls=[("price", {})])

    provider.script = script
    project.write("aes.toml", 'agent = "agent.yaml"\n')
    project.write("tools.py", "def price(): return 5")
    project.write("agent.yaml", "protocol: model\nconnection: {model: 'openai:m', tools: ['tools:price']}")
    project.cases({"expect": {"contains": "5"}})
    return project


def test_a_model_agent_turns_reasoning_off_where_tools_need_that_and_says_so(reasoning, provider):
    recorded = reasoning.record()
    assert recorded.code == 0, recorded.text
    assert "reasoning_effort: none" in recorded.trial["warnings"][0]
    assert len(provider.seen) == 3
    assert reasoning.replay().code == 0


def test_a_reasoning_effort_that_the_user_chose_is_never_changed(reasoning, provider):
    reasoning.edit("agent.yaml", " tools:", " options: {reasoning_effort: high}, tools:")
    outcome = reasoning.live()
    assert (outcome.code, len(provider.seen)) == (1, 1)
    assert "reasoning_effort: none" in outcome.case["reason"]


def test_a_server_that_knows_only_max_tokens_gets_the_limit_by_that_name(reasoning, provider):
    refusal = Raw({"detail": [{"type": "extra_forbidden", "loc": ["body", "max_completion_tokens"]}]}, 422)
    provider.script = lambda seen: YES if seen.body.get("max_tokens") == 99 else refusal
    reasoning.settings('[models]\nsmall = {model = "openai:m", max_tokens = 99}')
    reasoning.edit("agent.yaml", "'openai:m'", "small")
    reasoning.cases(JUDGED)
    assert reasoning.record("--judge-model", "small").code == 0
    assert "json_schema" in provider.seen[-1].body["response_format"]
    assert reasoning.replay("--judge-model", "small").code == 0


def test_a_model_agent_sends_its_reasoning_back_and_an_older_take_needs_none(reasoning, provider):
    def script(seen):
        messages = seen.body["messages"]
        if len(messages) > 1:
            return "It is 5." if messages[1].get("reasoning_content") == "Hm." else Raw({"error": "send it back"}, 400)
        reply = spoken(seen.path, seen.body, Say(calls=[("price", {})]))
        reply.body["choices"][0]["message"]["reasoning_content"] = "Hm."
        return reply

    provider.script = script
    assert (reasoning.record().code, reasoning.replay().code) == (0, 0)
    path = reasoning.path / "recordings/suite/c0.json"
    recording = read_recording(path)
    take = recording.takes[0]
    del take.recorded_choices["reasoning sent back"]
    body = take.exchanges[1].request.body
    body["messages"][1] = {name: value for name, value in body["messages"][1].items() if name != "reasoning_content"}
    write_recording(path, recording, ("suite", "c0"))
    assert reasoning.replay().code == 0
