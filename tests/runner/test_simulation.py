import json

import pytest

MODELS = 'simulator_model = "openai:player"'


def simulated(objective, expect=None, persona=None, **goal):
    return {
        "id": objective,
        "simulate": {"persona": persona or {"description": "A buyer"}, "goal": {"objective": objective, **goal}},
        "expect": expect or {"contains": "echo"},
    }


def play(provider, user):
    """`user` maps the goal and the number of answers so far to the simulated user's reply."""

    def script(seen):
        if seen.body["model"] != "player":
            return f"echo: {seen.last}"
        messages = seen.body["messages"]
        goal = messages[0]["content"].partition("Your goal: ")[2].partition("\n")[0]
        reply = user(goal, len(messages) // 2 - 1)
        return reply if isinstance(reply, str) else json.dumps(reply)

    provider.script = script


def endings(outcome):
    return {case["id"]: (case["trials"][0]["ending"], case["trials"][0]["turns"]) for case in outcome.json["cases"]}


@pytest.fixture
def shop(project):
    project.agent()
    return project


def test_a_conversation_ends_at_the_goal_on_giving_up_or_at_the_limit_and_replays(shop):
    stops = {"met": ("goal", 2), "met-last": ("goal", 3), "quits": ("gave_up", 1), "eager": ("goal", 0)}

    def user(goal, answers):
        status, after = stops.get(goal, ("", 99))
        return {"status": status if answers >= after else "continue", "message": f"line {answers}"}

    play(shop.provider, user)
    shop.cases(*(simulated(name, max_turns=3) for name in [*stops, "endless"]))
    expected = stops | {"eager": ("goal", 1), "endless": ("max_turns", 3)}
    recorded = shop.record("--simulator-model", "openai:player")
    assert (recorded.code, endings(recorded)) == (0, expected)
    replayed = shop.replay()
    assert (replayed.code, endings(replayed)) == (0, expected)
    assert replayed.trial["usage"]["input_tokens"] == 20
