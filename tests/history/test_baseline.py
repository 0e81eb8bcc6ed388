import json

import pytest


def counts(line):
    return line["passes"], line["trials"]


def test_a_first_baseline_holds_known_failures_and_a_worse_one_needs_a_reason(scripted):
    assert scripted.run(a="no").code == 1
    assert "3 cases, 1 known failure" in scripted.save().out
    assert scripted.run(a="no").code == 0
    before = scripted.baseline

    scripted.cases("abcd")
    assert scripted.run(a="no", b="no", d="no").code == 1
    refused = scripted.aes("baseline", "save")
    assert refused.code == 2
    assert "suite/b: passed" in refused.err and "suite/d: is new" in refused.err and "suite/a" not in refused.err
    assert scripted.aes("baseline", "save", "--accept", " ").code == 2
    assert scripted.baseline == before

    assert "worse result for 2 cases" in scripted.save("--accept", "Größe \x1b[31m").out
    assert scripted.run(a="no", b="no").code == 0
    scripted.save()
    assert [line.get("accepted") for line in scripted.baseline.values()] == [None, "Größe \x1b[31m", None, None]
    shown = scripted.aes("baseline", "show").out
    assert "Größe \\x1b[31m" in shown and "suite/c" not in shown

    assert scripted.aes("baseline", "clear").code == 0
    assert "aes baseline save" in scripted.aes("baseline", "show").err
    assert scripted.run(a="no").code == 1


def test_a_fall_of_the_whole_suite_needs_a_reason_though_every_case_passes(scripted, project):
    names = "abcdefgh"
    project.cases(
        *({"id": n, "input": n, "trials": 4, "min_pass_rate": 0.5, "expect": {"contains": "yes"}} for n in names)
    )
    scripted.run()
    scripted.save()
    fallen = scripted.run(**dict.fromkeys(names, "yes yes yes no"))
    assert (fallen.code, set(fallen.statuses.values())) == (1, {"passed"})
    assert "8 cases would be worse" in scripted.aes("baseline", "save").err
    scripted.save("--accept", "a cheaper model")
    assert scripted.run(**dict.fromkeys(names, "yes yes yes no")).code == 0


def test_errors_stale_cases_and_unfinished_runs_are_never_saved(scripted, project):
    scripted.run(a="crash")
    assert "suite/a: error" in scripted.aes("baseline", "save", "--accept", "why not").err
    project.replay()
    assert "suite/a: stale" in scripted.aes("baseline", "save").err
    report = scripted.run().json
    report["run"]["complete"] = False
    project.write("cut.json", json.dumps(report))
    assert "did not finish" in scripted.aes("baseline", "save", "cut.json").err
    assert not (project.path / "recordings/baseline.json").exists()


def test_a_filtered_run_keeps_the_other_cases_and_a_whole_one_drops_deleted_cases(scripted):
    scripted.run(a="no", b="no")
    scripted.save()
    scripted.run("-k", "suite/a")
    assert "Kept 2 cases" in scripted.save().out
    assert [line["status"] for line in scripted.baseline.values()] == ["passed", "failed", "passed"]
    scripted.cases("ac")
    scripted.run()
    assert "Removed 1 case" in scripted.save().out
    assert list(scripted.baseline) == ["a", "c"]


def test_failures_from_before_a_new_case_was_mended_never_lower_its_counts(scripted):
    scripted.cases("a")
    scripted.run()
    scripted.save()
    scripted.cases("abc")
    scripted.run("--trials", 3, b="no", c="yes no")
    scripted.run("--trials", 3)
    scripted.save()
    scripted.run("--trials", 3)
    scripted.save()
    # c was flaky from the start, so all its trials describe it.
    assert [counts(line) for line in scripted.baseline.values()] == [(10, 10), (6, 6), (8, 9)]


def test_history_never_excuses_a_new_case_by_its_failures_from_before_it_was_mended(scripted):
    scripted.cases("a")
    scripted.run()
    scripted.save()
    scripted.cases("ab")
    scripted.run("--trials", 60, b="no")
    scripted.run("--trials", 3)
    broken_again = scripted.run("--trials", 3, "--baseline", "history", b="no")
    assert broken_again.code == 1
    assert broken_again.json["diff"]["regressions"][0]["reason"].startswith("passed 3/3 before")


def test_counts_are_pooled_and_start_again_after_a_fix_or_an_accepted_fall(scripted, project):
    for _ in range(2):
        scripted.run("--trials", 3, b="no")
    scripted.run("--trials", 3)
    scripted.save()
    assert [counts(line) for line in scripted.baseline.values()] == [(9, 9), (3, 3), (9, 9)]
    assert scripted.baseline["a"]["sample"] == {"passes": 3, "trials": 3}

    assert scripted.run("--trials", 3, c="no").code == 1
    scripted.save("--accept", "meant")
    assert [counts(scripted.baseline[name]) for name in "ac"] == [(12, 12), (0, 6)]  # With the reruns that proved it.
    night = scripted.run("--trials", 3, "--baseline", "history", c="no")
    assert night.code == 0
    assert night.json["diff"]["known_failures"][0]["reason"].startswith("passed 0/6 before")

    # A colleague's machine has no history, and must not thin the file's counts.
    project.live("--trials", 3, env={"AES_DATABASE": "other.sqlite"})
    project.aes("baseline", "save", env={"AES_DATABASE": "other.sqlite"})
    assert counts(scripted.baseline["a"]) == (12, 12)

    # Saving its fix started c's history again, so its old failures do not excuse new ones.
    scripted.run("--trials", 3)
    scripted.save()
    again = scripted.run("--trials", 3, "--baseline", "history", c="no")
    assert again.json["diff"]["regressions"][0]["reason"] == "passed 6/6 before, 0/6 now"  # The fix had 3 reruns.


LINE = '{"suite": "suite", "id": "a", "status": "%s", "passes": %d, "trials": 1}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD", "merge conflicts"),
        ('{"format": 4, "cases": []}', "Upgrade aes"),
        ('{"format": 1, "cases": [' + LINE % ("passed", 5) + "]}", "damaged"),
        ('{"format": 1, "cases": [' + LINE % ("skipped", 0) + "]}", "damaged"),
        ('{"format": 1, "cases": [' + LINE % ("passed", 1) + "," + LINE % ("failed", 0) + "]}", "two lines"),
    ],
)
def test_a_bad_baseline_file_is_named(project, text, message):
    project.write("recordings/baseline.json", text)
    outcome = project.aes("baseline", "show")
    assert outcome.code == 2
    assert message in outcome.err
