import asyncio

from aes import Case, Runner
from aes.judge import Verdict

PLUGIN = """
import asyncio, os
import httpx
from aes import register_judge
from aes.judge import Verdict

def judge(name):
    return lambda evaluate: register_judge(type(name, (), {"name": name, "evaluate": evaluate}))

@judge("short")
def _(self, response, expect):
    return Verdict(len(response) <= expect.metadata["most"], 1.0, f"{len(response)} characters")

@judge("turns")
async def _(self, response, expect, transcript, context):
    await asyncio.sleep(0)
    return Verdict(len(transcript.turns) == context, reason=expect.rubric)

@judge("remote")
def _(self, response, expect):
    body = {"model": "m", "messages": [{"role": "user", "content": expect.rubric}]}
    try:
        httpx.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body).raise_for_status()
    except Exception:
        pass
    return Verdict(True)

judge("raises")(lambda self, response, expect: 1 / 0)
judge("bare")(lambda self, response, expect: True)
judge("wild")(lambda self, response, expect: Verdict(True, 7))
judge("share")(lambda self, response, expect: Verdict(0.1))
judge("lazy")(lambda self, response, expect: Verdict(word in response for word in ["absent"]))
judge("unsure")(lambda self, response, expect: Verdict(None, reason="cannot tell"))
"""


def test_a_plugins_judges(project):
    project.agent("def run(message): return {'said': message}")
    project.write("mine.py", PLUGIN)
    project.settings('plugins = ["mine"]')
    table = {
        "fits": ({"judge": "short", "metadata": {"most": 99}}, "passed", ""),
        "long": ({"judge": "short", "metadata": {"most": 3}}, "failed", "13 characters"),
        "async": ({"judge": "turns", "rubric": "two turns"}, "passed", ""),
        "raises": ({"judge": "raises"}, "error", "ZeroDivisionError"),
        "bare": ({"judge": "bare"}, "error", "must return an aes.judge.Verdict"),
        "wild": ({"judge": "wild"}, "error", "from 0 to 1"),
        "share": ({"judge": "share"}, "error", "Give True, False or None"),
        "lazy": ({"judge": "lazy"}, "error", "Give True, False or None"),
        "unsure": ({"judge": "unsure"}, "error", "cannot tell"),
    }
    project.cases(*({"id": k, "turns": ["a", "b"], "context": 2, "expect": row[0]} for k, row in table.items()))
    for case in project.live().json["cases"]:
        assert case["status"] == table[case["id"]][1] and table[case["id"]][2] in case["reason"], case
        assert case["status"] != "failed" or case["score"] == 0

    project.cases({"expect": {"judge": "remote", "rubric": "one"}})
    assert project.record().code == 0 and project.replay().code == 0
    project.cases({"expect": {"judge": "remote", "rubric": "two"}})
    assert project.replay().case["status"] == "stale"

    project.cases({"expect": {"judge": "shrot"}})
    outcome = project.aes("validate")
    assert outcome.code == 2 and 'Did you mean "short"?' in outcome.err


def test_a_runners_own_judge(in_project):
    class Loud:
        name = "loud"

        def evaluate(self, response, expect):
            return Verdict(response.isupper(), 1.0, response)

    runner = Runner(lambda message: message)
    runner.register_judge(Loud())
    cases = [Case(id=text, input=text, expect={"judge": "loud"}) for text in ("HI", "hi")]
    assert [result.passed for result in asyncio.run(runner.run_all(cases))] == [True, False]
