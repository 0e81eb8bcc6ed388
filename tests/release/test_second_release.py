"""Today's aes on the files of the second release. See the README beside this file."""

import json
import shutil
from pathlib import Path

import pytest

from tests.release.test_first_release import NO_ADDRESSES, assert_holds, ids, outcomes, recordings

STORED = Path(__file__).parent / "second"
REPORT = json.loads((STORED / "report.json").read_text(encoding="utf-8"))
AS_RECORDED = NO_ADDRESSES | {"SHOP_URL": "http://127.0.0.1:33161"}


@pytest.fixture
def released(project):
    shutil.copytree(STORED, project.path, dirs_exist_ok=True)
    return project


def test_it_replays_green_with_the_same_results_and_digests(released):
    outcome = released.replay(env=AS_RECORDED)
    assert outcome.code == 0, outcome.json["gate"]
    assert_holds(outcomes(outcome.json), outcomes(REPORT))
    assert ids(outcome.json["diff"]["known_failures"]) == ["known-failure"]
    assert recordings(released.path) == recordings(STORED)


def test_what_its_takes_do_not_hold_is_not_asked_of_them(released):
    released.edit("shop.py", '"acme"', '"globex"')
    released.edit("shop.py", "long-2025-08-07", "short-2026-01-01")
    released.edit("shop.py", "order * 2", "order + order")
    assert released.replay(env=AS_RECORDED).code == 0


def test_a_changed_prompt_is_still_noticed(released):
    released.edit("shop.py", "You sell", "You lend")
    outcome = released.replay("-k", "shop/service", env=AS_RECORDED)
    assert (outcome.code, outcome.statuses) == (1, {"service": "stale"})


def test_recording_again_pays_for_nothing_and_rewrites_no_file(released, provider):
    released.edit("shop.py", 'ask_the_shop("/catalogue")["sells"]', '"lamps"')  # It would be live while recording.
    outcome = released.record(env={"SHOP_URL": AS_RECORDED["SHOP_URL"], "SHOP_TOKEN": "scripted-shop-0123456789"})
    assert outcome.code == 0, outcome.json["gate"]
    assert not provider.seen
    assert recordings(released.path) == recordings(STORED)


@pytest.mark.parametrize("run", ["report.json", "release"])
def test_a_stored_run_is_read_whole(released, run):
    outcome = released.aes("report", run, "--format", "json")
    assert_holds(outcomes(outcome.json), outcomes(REPORT))
    for new, old in zip(outcome.json["cases"], REPORT["cases"], strict=True):
        assert_holds([trial["transcript"] for trial in new["trials"]], [trial["transcript"] for trial in old["trials"]])


def test_a_new_case_joins_its_baseline_and_no_line_is_lost(released):
    def lines():
        return json.loads(released.read("recordings/baseline.json"))["cases"]

    before = lines()
    released.write("cases/zoo.yaml", "cases: [{id: new, input: hi, agent: 'zoo:run', expect: {contains: hi}}]")
    released.write("zoo.py", "def run(message): return message")
    assert released.record("-k", "zoo/new", env=AS_RECORDED).code == 0
    assert (lines()[:-1], lines()[-1]["id"]) == (before, "new")
