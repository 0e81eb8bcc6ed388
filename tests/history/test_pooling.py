"""What a new run takes from the history: pooled counts, and the cases that last failed."""

from aes.history.runs import find_baseline
from aes.settings import load_settings
from tests.provider import Raw


def pooled(project):
    baseline = find_baseline("history", load_settings(start=project.path))
    return {key[1]: str(entry.counts) for key, entry in baseline.cases.items()}


def test_only_runs_that_asked_for_the_recorded_model_are_pooled(project, provider):
    project.agent("""
        import os, openai

        def run(message):
            messages = [{"role": "user", "content": message}]
            reply = openai.OpenAI().chat.completions.create(model=os.environ.get("MODEL", "big"), messages=messages)
            return reply.choices[0].message.content
    """)
    project.cases({"expect": {"contains": "yes"}})
    provider.say("yes")
    project.record()
    project.live("--trials", 2)
    project.live("--trials", 4, env={"MODEL": "small"})
    assert pooled(project) == {"c0": "3/3"}

    # The name that answers may change. What was asked for has not, so the fall is judged against those runs.
    choice = {"message": {"role": "assistant", "content": "no"}, "finish_reason": "stop"}
    provider.say(Raw({"object": "chat.completion", "model": "big-2", "choices": [choice]}))
    night = project.live("--baseline", "history")
    assert night.json["diff"]["regressions"][0]["reason"].startswith("passed 3/3 before")


def test_last_failed_remembers_what_later_runs_left_out(scripted):
    scripted.run(a="no", b="no")
    scripted.run("-k", "suite/a")
    scripted.run("--shard", "1/999")
    again = scripted.run("--last-failed", b="no")
    assert (again.code, again.statuses) == (1, {"b": "failed"})


def test_last_failed_takes_a_new_case_and_no_pass_with_fewer_checks(scripted):
    scripted.run(a="no")
    scripted.run("--mode", "dev")
    scripted.cases("abcd")
    assert list(scripted.run("--last-failed").statuses) == ["a", "d"]
