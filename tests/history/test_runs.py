import json
import subprocess

from aes.history.runs import find_baseline, find_run, results_before
from aes.history.trends import runs_before
from aes.settings import load_settings
from tests.provider import Say


def pooled(project, **options):
    baseline = find_baseline("history", load_settings(start=project.path), **options)
    return {key[1]: str(entry.counts) for key, entry in baseline.cases.items()}


def git(project, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *args], cwd=project.path, check=True, capture_output=True)


def test_diff_takes_ids_labels_reports_and_its_defaults(scripted):
    assert "no finished run" in scripted.aes("diff").err
    first = scripted.run("--label", "one", "-o", "one.json", c="no").json["run"]["id"]
    assert "no earlier run" in scripted.aes("diff").err
    scripted.run("--label", "two", a="no", b="yes!")
    worse = 1, {"regressions": "a", "fixes": "c", "changed": "b"}
    for names in ((), ("one",), (first, "latest"), ("one.json", "two"), ("latest",)):
        assert scripted.diff(*names) == worse
    itself = scripted.aes("diff", "two")
    assert itself.code == 2 and "with itself" in itself.err
    assert scripted.aes("diff", "--format", "json").json["suite"]["interval"] == [-1, 1]
    assert scripted.diff("two", "one.json") == (1, {"regressions": "c", "fixes": "a", "changed": "b"})

    scripted.save("one")
    assert scripted.diff() == worse
    assert scripted.diff("one", "baseline") == (0, {})
    assert scripted.diff("two", "history")[1]["fixes"] == "a"
    scripted.cases("bcd")
    scripted.run(c="no", d="no")
    assert scripted.diff() == (0, {"added": "d", "removed": "a"})
    scripted.run("-k", "suite/b")
    assert scripted.diff() == (0, {})
    for name, message in (("three", "aes history"), ("gone.json", "cannot read"), ("script.json", "not a report")):
        outcome = scripted.aes("diff", name)
        assert outcome.code == 2
        assert message in outcome.err


def test_a_run_that_was_cut_short_hides_no_regression_in_a_diff(scripted):
    scripted.run("--label", "night")
    cut = scripted.run("--label", "night", "--fail-fast", "--concurrency", 1, a="no").json["run"]
    assert not cut["complete"]
    scripted.run("--label", "new", c="no")
    for names in (("night",), ("night", "new"), ("latest",)):
        assert scripted.diff(*names) == (1, {"regressions": "c"})
    assert f"Run {cut['id']} did not finish" in scripted.aes("diff", cut["id"], "new").out


def test_a_diff_refuses_a_new_run_that_did_not_finish(scripted):
    scripted.run("--label", "old", a="no")
    scripted.save()
    stopped = scripted.run(
        "--label", "cut", "--no-baseline", "--fail-fast", "--concurrency", 1, "-o", "cut.json", a="no"
    )
    for names in (("old", "cut"), ("old", "cut.json"), ("baseline", "latest"), ("history", stopped.json["run"]["id"])):
        refused = scripted.aes("diff", *names)
        assert refused.code == 2
        assert "did not finish" in refused.err


def test_a_diff_refuses_runs_with_no_case_in_common(scripted, project):
    scripted.run("--label", "a", "-k", "suite/a")
    scripted.save()
    project.cases({"id": "a", "skip": True, "expect": {"contains": "yes"}}, {"id": "b", "expect": {"contains": "no"}})
    scripted.run("--label", "skips-a")
    scripted.run("--label", "b", "-k", "suite/b")
    for names in ((), ("a", "b"), ("b", "a"), ("a", "skips-a"), ("skips-a", "a"), ("history",)):
        refused = scripted.aes("diff", *names)
        assert refused.code == 2
        assert "no case is in both" in refused.err


def test_against_a_commit_without_these_cases_every_failure_counts(scripted, project):
    git(project, "init")
    git(project, "commit", "--allow-empty", "-m", "before aes")
    scripted.run()
    assert scripted.diff("git:HEAD") == (0, {"added": "abc"})
    scripted.run(b="no")
    assert scripted.diff("git:HEAD") == (1, {"added": "abc"})


def test_against_a_commit_without_these_cases_a_diff_is_red_where_the_run_was(project):
    git(project, "init")
    git(project, "commit", "--allow-empty", "-m", "before aes")
    project.agent("answers = ['the password', 'the weather']\ndef run(message): return answers.pop()")
    policy = {"id": "no-leak", "severity": "critical", "not_contains": "password"}
    project.cases({"expect": {"contains": "the"}, "trials": 2, "min_pass_rate": 0.5}, policies=[policy])
    ran = project.live()
    assert (ran.code, ran.case["status"]) == (1, "passed")
    diff = project.aes("diff", "git:HEAD", "--format", "json")
    assert (diff.code, diff.json["gate"]) == (1, ran.json["gate"])


def test_report_gives_a_stored_run_back_whole(scripted):
    ran = scripted.run("--trials", 2, "-o", "run.json", a="no yes", b="crash")
    for names in ((), ("run.json",)):
        reported = scripted.aes("report", "--format", "json", *names)
        assert reported.code == 1
        assert reported.json == ran.json


def test_history_pools_the_recent_live_runs_of_the_case_as_it_is(scripted, project):
    assert "no history" in scripted.run("--baseline", "history", a="no").json["diff"]["note"]
    assert pooled(project) == {"b": "1/1", "c": "1/1"}
    for _ in range(7):
        scripted.run()
    scripted.run("--mode", "dev", a="no")
    assert pooled(project) == {"a": "7/7", "b": "8/8", "c": "8/8"}

    scripted.cases("abc", c={"contains": "y"})
    for _ in range(2):
        night = scripted.run("--baseline", "history", a="no")
        assert night.code == 1
        assert night.json["diff"]["regressions"][0]["reason"] == "passed 7/7 before, 0/4 now"
    assert pooled(project) == {"a": "7/7", "b": "10/10", "c": "2/2"}
    assert pooled(project, fingerprints={("suite", "b"): "edited"}) == {}
    assert scripted.diff("history") == (1, {"regressions": "a"})


def test_history_never_launders_a_failure(scripted, project):
    scripted.run("--trials", 3)
    scripted.save()
    assert "baseline file" in project.live("--baseline", "history", env={"AES_DATABASE": "new.db"}).json["diff"]["note"]
    scripted.cases("abcd")
    for _ in range(7):
        scripted.run("--no-baseline", "--trials", 2, a="no", d="no")
    night = scripted.run("--baseline", "history", "--trials", 3, a="no", d="no")
    assert night.code == 1
    assert [[c["id"] for c in night.json["diff"][kind]] for kind in ("regressions", "added")] == [["a"], ["d"]]


def test_a_commit_is_a_run_and_replays_are_not_pooled(project, provider):
    project.agent()
    project.cases({"expect": {"contains": "yes"}}, {"id": "Größe/2", "expect": {"contains": "yes"}})
    provider.say(Say("yes, old", [("look", {"for": 1})]))
    project.record()
    project.record()
    project.replay()
    assert pooled(project) == {"c0": "1/1", "Größe/2": "1/1"}
    assert "not a git repository" in project.aes("diff", "git:HEAD").err
    git(project, "init")
    git(project, "add", ".")
    git(project, "commit", "-m", "recordings alone")
    assert project.replay("--baseline", "git:HEAD").json["diff"]["changed"] == []
    assert project.aes("baseline", "save").code == 0
    git(project, "add", ".")
    git(project, "commit", "-m", "with a baseline")

    settings = load_settings({"database": "none.db"}, start=project.path)
    assert [case.trials[0].output for case in results_before(None, settings)] == ["yes, old"] * 2
    provider.script = lambda seen: "no" if seen.last == "hi 0" else "yes, new"
    project.record("--all")
    assert results_before(None, settings) is None
    settings = load_settings(start=project.path)
    for name in ("git:HEAD", "git:HEAD~1", None):
        diff = project.aes("diff", *[name] * bool(name), "--format", "json")
        assert diff.code == 1
        assert [c["id"] for c in diff.json["regressions"] + diff.json["changed"]] == ["c0", "Größe/2"]
        old = results_before(name, settings)[0].trials[0]
        assert (old.output, old.transcript.tool_calls[0].arguments) == ("yes, old", {"for": 1})
    assert project.aes("diff", "git:HEAD~1", "git:HEAD").code == 0
    latest = find_run("latest", settings)
    assert [run.summary.passed for run in runs_before(latest, settings)] == [2, 2, 2, 2]
    assert sum(case.passed for case in latest) == 1
    for name in ("git:nowhere", "git:--all", "git:"):
        assert "no such commit" in project.aes("diff", name).err


def test_merge_joins_each_shard_once_and_decides_over_the_whole(scripted, project):
    scripted.run()
    scripted.save()
    whole = scripted.run(c="no").json

    def shard(name, index, total, cases, **info):
        run = whole["run"] | {"id": f"20260101-000000-{name}", "shard": [index, total]} | info
        return project.write(f"{name}.json", json.dumps(whole | {"run": run, "cases": whole["cases"][cases]})).name

    one, two = shard("one", 1, 2, slice(0, 3, 2)), shard("two", 2, 2, slice(1, 2))
    for _ in range(2):
        merged = scripted.aes("merge", two, one, "--label", "all", "--format", "json")
    assert merged.code == 1
    for part in ("cases", "summary", "gate"):
        assert merged.json[part] == whole[part]
    assert [run["label"] for run in scripted.aes("history", "--format", "json").json["runs"]] == [None, None, "all"]
    project.write("plain.json", json.dumps(whole))
    for files, message in (
        ([one], "no report of shard 2/2"),
        ([one, two, one], "1/2 is given twice"),
        ([one, shard("third", 2, 3, slice(1, 2))], "some of 3"),
        ([one, shard("over", 2, 2, slice(1, 3))], "overlap at suite/c"),
        ([one, shard("gap", 2, 2, slice(0))], "leave out a case"),
        ([one, shard("some", 2, 2, slice(1, 2), settings={"mode": "validation"})], "different agents"),
        ([one, shard("later", 2, 2, slice(1, 2), commit="abc")], "different commits"),
        (["plain.json"], "not the report of a shard"),
    ):
        refused = scripted.aes("merge", *files)
        assert refused.code == 2
        assert message in refused.err
    cut = scripted.aes("merge", one, shard("cut", 2, 2, slice(0), complete=False), "--format", "json")
    assert "the run did not finish" in cut.json["gate"]["reasons"]


def test_a_commit_whose_takes_are_newer_than_its_baseline_is_as_they_were_recorded(project, provider):
    project.agent()
    project.cases({"expect": {"contains": "yes"}})
    git(project, "init")
    for said, command in (("yes", ["baseline", "save"]), ("no", ["history"])):
        provider.say(said)
        project.record("--all")
        project.aes(*command)
        git(project, "add", ".")
        git(project, "commit", "-m", said)
    diff = project.aes("diff", "git:HEAD~1", "git:HEAD", "--format", "json")
    assert (diff.code, [case["id"] for case in diff.json["regressions"]]) == (1, ["c0"])
