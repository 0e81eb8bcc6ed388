"""The Python API, as the contract shows it."""

import asyncio
import datetime
import json
import pkgutil

import pytest

import aes
from aes import AesError, Case, Runner, load_cases
from aes.judge import Verdict
from aes.replay import Recorder
from aes.store import ResultStore


class Short:
    name = "short"

    def evaluate(self, response, expect):
        return Verdict(len(response) <= expect.metadata["most"], 1.0, f"{len(response)} characters")


def run(agent, cases, **options):
    runner = Runner(agent, **options)
    runner.register_judge(Short())
    return asyncio.run(runner.run_all(cases))


def test_a_runner_judges_loaded_cases_and_the_store_finds_regressions(in_project):
    in_project.cases(
        *(
            {"input": text, "expect": {"judge": "short", "metadata": {"most": 4}, "metric": "brevity"}}
            for text in ("ab", "abc")
        )
    )
    cases = load_cases("cases/suite.yaml")
    before, after = run(lambda text: text, cases, concurrency=4), run(lambda text: text * 2, cases)
    assert [(result.id, result.passed, result.score) for result in after] == [("c0", True, 1.0), ("c1", False, 0.0)]
    assert (after.summary()["failed"], after.metrics) == (1, {"brevity": 0.5})
    after.save("report.json")
    assert json.loads(in_project.read("report.json"))["cases"][1]["trials"][0]["output"] == "abcabc"
    store = ResultStore("history.sqlite")
    store.save(run_id="nightly", results=before)
    store.save(run_id="pr-447", results=after)
    assert store.regressions(run_id="pr-447", baseline_run_id="nightly") == ["c1"]


def test_a_runner_sees_model_calls_and_leaves_other_code_alone(in_project):
    from openai import OpenAI

    def agent(message):
        return (
            OpenAI()
            .chat.completions.create(model="m", messages=[{"role": "user", "content": message}])
            .choices[0]
            .message.content
        )

    (result,) = run(agent, [Case(id="a", input="hi", expect={"contains": "echo"})])
    assert (result.passed, result.trials[0].usage.input_tokens) == (True, 10)
    assert agent("outside") == "echo: outside"


def test_a_replayer_is_an_agent_and_an_unknown_question_is_stale(in_project):
    recorder = Recorder("recording.json")
    recorder.record("2+2?", "4")
    recorder.record({"n": 1}, {"twice": 2})
    recorder.save()
    replayer = Recorder.load("recording.json")
    assert [replayer("2+2?"), replayer("2+2?"), replayer({"n": 1})] == ["4", "4", {"twice": 2}]
    results = run(replayer, [Case(id=text, input=text, expect={"equals": 4}) for text in ("2+2?", "3+1?")], trials=2)
    assert [result.status for result in results] == ["passed", "stale"]
    assert results[0].answers_only


def test_mistakes_raise_before_anything_runs(in_project):
    with pytest.raises(AesError, match=r'(?s)unknown check "contain".*unknown judge "shrt"'):
        run(
            pytest.fail,
            [Case(id="a", input="x", expect={"contain": "x"}), Case(id="b", input="x", expect={"judge": "shrt"})],
        )


def test_no_exported_name_shadows_a_module():
    assert not set(aes.__all__) & {module.name for module in pkgutil.iter_modules(aes.__path__)}
    assert all(getattr(aes, name) for name in aes.__all__)


def test_a_case_may_hold_python_values(in_project):
    day = datetime.date(2030, 1, 2)
    case = Case(id="a", input={"on": day}, context={"tags": {"x"}}, expect={"equals": "2030"})
    (result,) = run(lambda message: str(message["on"].year), [case])
    assert (result.passed, result.trials[0].transcript.turns[0].input) == (True, {"on": "2030-01-02"})


def test_an_exception_that_is_falsy_is_still_a_crash(in_project):
    class Empty(Exception):
        def __len__(self):
            return 0

    def agent(message):
        if message == "second":
            raise Empty
        return "ok"

    (result,) = run(agent, [Case(id="a", turns=[{"user": "first", "expect": {"equals": "ok"}}, "second"])])
    assert (result.status, result.trials[0].fault) == ("error", "crash")
