"""Uses each public name of the release, and prints what it found as JSON."""

import asyncio
import json
from pathlib import Path

import aes
import aes.pytest_plugin
from aes.cli import main
from aes.judge import Verdict
from aes.replay import Recorder, Replayer
from aes.store import ResultStore


class Short:
    name = "short"

    def evaluate(self, response, expect):
        return Verdict(len(response) <= expect.metadata["most"], 1.0, f"{len(response)} characters")


@aes.register_judge
class Sighted:
    name = "sighted"

    async def evaluate(self, response, expect, transcript, context):
        turn = transcript.turns[0]
        calls = sorted((call.name, call.arguments, call.result) for call in transcript.tool_calls)
        seen = [turn.input, turn.text, turn.reasoning, turn.state, turn.metadata["by"], calls, context]
        return Verdict(passed=True, score=0.5, reason=json.dumps(seen))


@aes.tool
def double(number: int) -> int:
    return number * 2


def lookup(order: int) -> str:
    return "sent"


async def reporting(message, transcript, execute_tool):
    transcript.add_reasoning("Look it up.")
    state = await execute_tool("lookup", order=double(3))
    usage = {"input_tokens": 3, "output_tokens": 4, "cost": 0.5}
    return aes.Response(output=state, tool_calls=[], usage=usage, state={"open": 0}, metadata={"by": "hand"})


def judged(agent, cases, **options):
    runner = aes.Runner(agent, **options)
    runner.register_judge(Short())
    return asyncio.run(runner.run_all(cases))


def says_yes(prompt):
    return {"reason": "Scripted.", "answer": "yes"}


found = {"entry points": [callable(main), isinstance(aes.__version__, str)]}
found["loaded"] = [case.id for case in aes.load_cases("cases/written.py")]

greeting = [aes.Case(id="greeting", input="Hi", expect={"judge": "short", "metadata": {"most": 9}, "metric": "size"})]
if not Path("answers.json").exists():
    recorder = Recorder("answers.json")
    recorder.record("Hi", "Hello!")
    recorder.save()
replayer = Recorder.load("answers.json")
found["replayer"] = [isinstance(replayer, Replayer), replayer("Hi")]

before = judged(replayer, greeting)
after = judged(lambda message: "Hello there, friend!", greeting, concurrency=2, trials=2, timeout=60)
found["results"] = [[r.id, r.status, r.passed, r.score, len(r.trials)] for r in (*before, *after)]
found["reason"] = "20 characters" in after[0].reason and isinstance(after[0].suite, str)
found["summary"] = [after.summary()["failed"], before.metrics]
after.save("saved.json")
found["saved"] = json.loads(Path("saved.json").read_text(encoding="utf-8"))["cases"][0]["trials"][0]["output"]

store = ResultStore("store.sqlite")
store.save(run_id="nightly", results=before)
store.save(run_id="pr-447", results=after)
found["regressions"] = store.regressions(run_id="pr-447", baseline_run_id="nightly")

order = aes.Case(
    id="order", input="Where?", context="eu", expect=[{"judge": "sighted"}, {"questions": ["Is it sent?"]}]
)
(result,) = judged(reporting, [order], mode="validation", tools=[lookup], judge_model=says_yes)
trial = result.trials[0]
found["trial"] = [trial.status, trial.output, trial.usage.input_tokens, trial.usage.cost, trial.transcript.output]
found["judge saw"] = json.loads(trial.verdicts[0].reason)

try:
    aes.load_cases("missing.yaml")
except aes.AesError as error:
    found["error"] = "missing.yaml" in str(error)

print(json.dumps(found))
