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


def test_a_stale_simulation_is_explained_in_the_users_words(shop):
    play(shop.provider, lambda goal, answers: {"status": "continue", "message": "More?"})
    shop.settings(MODELS)
    shop.cases(simulated("buy", max_turns=2))
    shop.record()
    shop.edit("agent.py", "message.content", "message.content + '!'")
    assert shop.replay().case["reason"] == "the conversation shown to the simulated user changed"
    shop.edit("cases/suite.yaml", "A buyer", "A seller")
    assert shop.replay().case["reason"] == "the brief of the simulated user changed"


def test_the_user_knows_its_facts_and_sees_only_the_agents_answers(shop):
    play(shop.provider, lambda goal, answers: {"status": "continue", "message": "More?"})
    persona = {"description": "A buyer", "traits": ["curt"], "tells": {"team": 8}, "hides": {"budget": "$90"}}
    shop.settings(MODELS)
    shop.cases(simulated("buy", persona=persona, opening="Hello", max_turns=2))
    assert shop.record().code == 0
    sent = {
        name: [s.content.decode() for s in shop.provider.seen if s.body["model"] == name]
        for name in ("player", "gpt-4o-mini")
    }
    assert len(sent["player"]) == 2
    assert all(
        fact in sent["player"][-1] for fact in ("curt", "freely: team: 8", "for them: budget: $90", "echo: More?")
    )
    assert "Be brief" not in str(sent["player"])
    assert "questions" not in str(sent["player"]), "no judge is set up"
    assert "$90" not in str(sent["gpt-4o-mini"])
    shop.edit("cases/suite.yaml", "$90", "$95")
    assert shop.replay().statuses == {"buy": "stale"}
    shop.edit("cases/suite.yaml", "$95", "$90")
    shop.unseal("recordings/suite/buy.json")
    shop.edit("recordings/suite/buy.json", '"simulator prompt": "1"', '"simulator prompt": "99"')
    assert "Upgrade aes" in shop.replay().case["reason"]


def test_its_own_questions_are_few_shown_apart_and_never_count(shop):
    play(shop.provider, lambda goal, answers: {"status": "goal", "questions": ["A?", "A?", " ", "B?", "C?", "D?"]})
    script = shop.provider.script
    no = json.dumps({"reason": "It is not.", "answer": "no"})
    shop.provider.script = lambda seen: no if seen.body["model"] == "judge" else script(seen)
    shop.settings(f'{MODELS}\njudge_model = "openai:judge"')
    shop.cases(simulated("asks", opening="Hi"), simulated("quiet", opening="Hi", max_questions=0))
    assert shop.record().code == 0
    asks, quiet = (case["trials"][0] for case in shop.replay().json["cases"])
    assert (asks["status"], asks["score"], len(quiet["verdicts"])) == ("passed", 1, 1)
    assert [(v["status"], v["required"]) for v in asks["verdicts"] if v["aside"]] == [("failed", False)] * 3


def test_must_meet_fails_a_missed_goal_and_a_broken_user_is_an_error(shop):
    replies = {
        "met": {"status": "goal"},
        "quits": {"status": "gave_up"},
        "endless": {"status": "continue"},
        "mute": {"status": "continue", "message": " "},
        "prose": "The goal is met.",
    }
    play(shop.provider, lambda goal, answers: replies[goal])
    shop.settings(MODELS)
    shop.cases(*(simulated(n, opening="Hi", must_meet=True, max_turns=1 + (n == "mute")) for n in replies))
    outcome = shop.record()
    assert list(outcome.statuses.values()) == ["passed", "failed", "failed", "error", "error"]
    assert "the simulated user failed" in outcome.json["cases"][-1]["reason"]
    assert not (shop.path / "recordings/suite/prose.json").exists()


def test_a_simulator_that_is_not_set_up_is_found_before_the_agent_is_paid_for(shop):
    shop.cases(simulated("buy", opening="Hi"))
    for outcome in (shop.live(), shop.record()):
        assert outcome.code == 2
        assert outcome.err.startswith('no model is called "small"')
    assert not shop.provider.seen
