"""`clock = "recorded"`: each trial's own wall clock and random numbers."""

import datetime
import json

from tests.provider import Raw

AGENT = """
import concurrent.futures, datetime as module, random, time
from datetime import date, datetime
from random import choice, random as fraction
from time import time as now

def read():
    time.sleep(0.01)
    years = [time.gmtime(now()).tm_year, time.gmtime().tm_year, datetime.now().year, date.today().year]
    return [*years, module.datetime.now(module.UTC).year]

def run(message):
    drawn = [fraction()]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        years = read() + pool.submit(read).result()
        drawn += [pool.submit(random.random).result(), choice(range(10**9))]
    return {"years": sorted(set(years)), "drawn": drawn}
"""


def backdate(project, name, year):
    """As if the take had been recorded in the middle of that year."""
    recording = json.loads(project.read(name))
    del recording["seal"]
    take = recording["takes"][0]
    for holder in (take, *take.get("exchanges", ())):
        holder["at"] = f"{year}-06-15T12:00:00+00:00"
    project.write(name, json.dumps(recording))


def outputs(outcome):
    found = [case["trials"][0]["output"] for case in outcome.json["cases"]]
    return [json.loads(each) if isinstance(each, str) else each for each in found]


def test_each_of_many_trials_has_its_takes_time_and_numbers(project):
    project.agent(AGENT)
    any_answer = {"expect": {"contains": "years"}}
    project.cases(*[any_answer] * 63, any_answer | {"clock": "real"}, defaults={"clock": "recorded"})
    recorded = outputs(project.record("--concurrency", 64))
    for n in range(64):
        backdate(project, f"recordings/suite/c{n}.json", 1975 + n % 40)
    replay = project.replay("--concurrency", 64)
    *replayed, real = outputs(replay)
    assert [each["years"] for each in replayed] == [[1975 + n % 40] for n in range(63)]
    assert [each["drawn"] for each in replayed] == [each["drawn"] for each in recorded[:63]]
    assert len({each["drawn"][0] for each in replayed}) == 63
    assert real["years"] == [datetime.date.today().year]
    assert real["drawn"] != recorded[63]["drawn"]


def test_a_marked_tool_and_a_retry_draw_none_of_the_trials_numbers(project):
    project.agent("""
        import random, aes
        from openai import OpenAI

        @aes.tool
        def roll():
            return random.random()

        def run(message):
            roll()
            for _ in range(2):
                messages = [{"role": "user", "content": f"{random.random()}"}]
                answer = OpenAI().chat.completions.create(model="m", messages=messages)
            return answer.choices[0].message.content
    """)
    project.provider.say(Raw({}, status=500), "fine")
    project.settings('clock = "recorded"')
    project.cases({"expect": {"equals": "fine"}})
    assert project.record().code == 0
    assert project.replay().code == 0


def test_an_old_take_matches_dates_that_the_agent_works_out_and_signing_keeps_real_time(project):
    project.agent("""
        import datetime, botocore.compat
        from openai import OpenAI

        def run(message):
            due = datetime.date.today() + datetime.timedelta(days=30)
            OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": f"due {due}"}])
            return str(botocore.compat.get_current_datetime().year)
    """)
    project.settings('clock = "recorded"')
    today = datetime.date.today()
    project.cases({"expect": {"equals": str(today.year)}})
    assert project.record().code == 0
    backdate(project, "recordings/suite/c0.json", 2020)
    project.edit("recordings/suite/c0.json", f"due {today + datetime.timedelta(days=30)}", "due 2020-07-15")
    assert project.replay(env={"TZ": "UTC"}).code == 0
    project.edit("aes.toml", '"recorded"', '"real"')
    assert project.replay().statuses == {"c0": "stale"}
