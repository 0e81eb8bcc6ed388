"""A gate speaks only of what it measured. Each refusal stands beside its harmless neighbour."""

import pytest

from tests.commands.test_compare import GOOD, PLAIN_AGENT, compare
from tests.history.test_runs import git
from tests.provider import Raw


def commit(project):
    git(project, "init")
    git(project, "add", "--all")
    git(project, "commit", "--allow-empty", "--message", "Change")


@pytest.fixture
def plain(project):
    project.agent(PLAIN_AGENT)
    project.provider.say("good")
    project.cases(*[GOOD] * 6)
    return project


def test_shards_from_before_and_after_an_uncommitted_edit_are_not_merged(plain):
    def shard(number):
        plain.aes("run", "--live", "--shard", f"{number}/2", "-o", f"{number}.json", "-o", f"{number}.md")

    commit(plain)
    shard(1)
    shard(2)
    assert plain.aes("merge", "1.json", "2.json").code == 0
    assert "uncommitted" not in plain.aes("history").out

    plain.edit("agent.py", "import aes", "import aes, sys")
    shard(2)
    refused = plain.aes("merge", "1.json", "2.json")
    assert refused.code == 2
    assert "different uncommitted edits" in refused.err
    shard(1)
    assert plain.aes("merge", "1.json", "2.json", "-o", "r.html").code == 0
    assert "with uncommitted edits" in plain.aes("history").out
    assert "with uncommitted edits" in plain.read("r.html")


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_max_cost_stops_recording_at_a_model_with_no_price(plain, workers):
    plain.edit("agent.py", "gpt-4o-mini", "unlisted")
    stopped = plain.aes("record", "--max-cost", "5", "--workers", workers)
    assert (stopped.code, len(plain.provider.seen)) == (1, workers)
    assert "cannot count the calls of unlisted" in " ".join(stopped.text.split())
    assert plain.record().code == 0
    assert plain.record("--max-cost", "5").code == 0


def test_max_cost_goes_on_past_a_free_call(plain):
    free = "ask(message, '/files', purpose='x'); ask(message, '/api/chat', model='m', prompt='', stream=False)"
    plain.edit("agent.py", "    return ask(message)[", f"    {free}\n    return ask(message)[")
    plain.provider.script = lambda seen: Raw({"id": "file"}) if "files" in seen.path else "good"
    assert plain.record("--max-cost", "5").code == 0


def test_max_cost_stops_a_comparison_at_a_model_with_no_price(plain):
    stopped = plain.aes("compare", "--model", "unlisted", "--max-cost", "5")
    assert stopped.code == 1
    assert "cannot count the calls of unlisted" in " ".join(stopped.out.split())
    assert len(plain.provider.seen) <= 12


def test_a_comparison_is_red_for_a_case_that_crashes_under_both(plain):
    plain.edit("agent.py", "def run(message):\n", "def run(message):\n    assert message != 'hi 0'\n")
    outcome = compare(plain, "--model", "gpt-4.1-mini")
    assert outcome.code == 1
    assert outcome.json["comparisons"][0]["problem"] == "1 case ended in an error under both, such as suite/c0"


def test_a_variant_that_changed_nothing_gets_a_warning(plain):
    plain.edit("agent.py", "ask(message)[", "ask(message + os.getenv('TONE', ''))[")
    plain.cases(GOOD)
    plain.settings('[variants.misspelt]\nenv = {TOME = "!"}\n[variants.right]\nenv = {TONE = "!"}')
    (warning,) = compare(plain, "--variant", "misspelt", "--variant", "right").json["warnings"]
    assert warning.startswith("misspelt had no effect")


def test_a_diff_of_commits_heeds_min_pass_rate(plain):
    plain.cases(GOOD | {"trials": 4, "min_pass_rate": 0.5})
    for answers in (["good"], ["good", "good", "good", "bad"], ["good", "bad"], ["bad"]):
        plain.provider.say(*answers)
        plain.record("--all")
        commit(plain)
    codes = [plain.aes("diff", f"git:HEAD~{old}", f"git:HEAD~{new}").code for old, new in ((3, 2), (3, 1), (2, 0))]
    assert codes == [0, 1, 1]


def test_mutate_advises_recording_only_what_is_stale(plain):
    plain.record()
    plain.edit("agent.py", '    return ask(message)["', '    1 / (message != "hi 0")\n    return ask(message)["')
    crashed = plain.aes("mutate")
    assert crashed.code == 1
    assert "Mend the errors" in crashed.out
    assert "aes record" not in crashed.out
