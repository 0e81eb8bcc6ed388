import asyncio
import contextlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from aes import Case, Runner
from aes.core.errors import AesError
from aes.history.database import connect
from aes.report.history import sparkline
from aes.store import ResultStore
from tests.project import REPOSITORY


def database(project):
    return contextlib.closing(sqlite3.connect(project.path / ".aes/history.sqlite", isolation_level=None))


def test_history_shows_trends_flaky_cases_and_when_a_case_first_failed(scripted, project):
    assert "no runs yet" in scripted.aes("history").out
    assert not (project.path / ".aes").exists()
    nights = [{}, {"b": "no"}, {"a": "no"}, {"a": "no", "b": "no"}]
    ids = [
        scripted.run("--label", f"\x1b[{n}m" * (not n) or "night", **a).json["run"]["id"] for n, a in enumerate(nights)
    ]
    text = scripted.aes("history").out
    assert re.search(r"pass rate +█▅▅▃ +100% → 33.3%", text)
    assert re.search(r"live trials:\n  suite/b +2/4 passed +█▁█▁\n$", text)
    assert "\\x1b[0m" in text

    story = scripted.aes("history", "a", "-n", 1).out
    assert f"First failed in run {ids[2]}" in story and f"aes diff {ids[1]} {ids[2]}" in story
    assert "never failed" in scripted.aes("history", "suite/c").out
    assert [run["status"] for run in scripted.aes("history", "b", "--format", "json").json["runs"]][2:] == [
        "passed",
        "failed",
    ]
    assert scripted.aes("history", "nothing").code == 2

    project.write("cases/other.yaml", project.read("cases/suite.yaml"))
    scripted.run()
    assert "other/a, suite/a" in scripted.aes("history", "a").err

    queries = re.findall(r"```sql\n(.*?)```", (REPOSITORY / "docs/history.md").read_text(encoding="utf-8"), re.S)
    with database(project) as connection:
        assert queries and all(connection.execute(query).fetchall() for query in queries)


def test_every_column_is_documented(tmp_path):
    page = (REPOSITORY / "docs/history.md").read_text(encoding="utf-8")
    with contextlib.closing(connect(tmp_path / "history.sqlite")) as connection:
        for table in ("runs", "cases", "trials"):
            section = page.partition(f"### `{table}`")[2].partition("\n#")[0]
            columns = [column[1] for column in connection.execute(f"PRAGMA table_info({table})")]
            assert [name for name in columns if f"`{name}`" not in section] == []


def test_only_a_perfect_rate_gets_the_full_bar():
    assert sparkline([0, 0.5, 0.999, 1, None], 1) == "▁▄▇█·"


def test_pruning_keeps_new_labelled_and_pooled_runs(scripted, project):
    live = scripted.run().json["run"]["id"]
    replays = [project.replay(*more).json["run"]["id"] for more in (["--label", "x"], ["--label", "x"], [], [])]
    assert "Deleted 2 runs" in scripted.aes("history", "--prune", 1).out
    assert [run["id"] for run in scripted.aes("history", "--format", "json").json["runs"]] == [live, *replays[1::2]]
    with database(project) as connection:
        assert connection.execute("SELECT count(*) FROM trials").fetchone() == (9,)


@pytest.mark.parametrize("trouble", ["newer aes", "not a history", "locked", "permissions"])
def test_a_history_that_cannot_be_used_is_named_and_the_results_are_still_printed(
    scripted, project, monkeypatch, trouble
):
    scripted.run()
    scripted.save()
    monkeypatch.setattr("aes.history.database.LOCK_TIMEOUT", 0.05)
    with contextlib.ExitStack() as stack:
        with database(project) as connection:
            connection.execute({"newer aes": "PRAGMA user_version = 99"}.get(trouble, "SELECT count(*) FROM runs"))
            if trouble == "not a history":
                connection.execute("PRAGMA application_id = 0")
        if trouble == "permissions":
            project.settings('database = "agent.py/history.sqlite"')
        elif trouble == "locked":
            # In another process: SQLite's locks do not survive the fork that runs aes.
            locker = (
                "import sqlite3; c = sqlite3.connect('.aes/history.sqlite'); c.execute('BEGIN IMMEDIATE'); input('.')"
            )
            holder = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", locker], cwd=project.path, stdin=-1, stdout=-1)
            )
            holder.stdout.read(1)
            stack.callback(holder.communicate, b"\n")
        outcome = scripted.run("--baseline", "history", a="no")
    assert (outcome.code, outcome.statuses) == (1, {"a": "failed", "b": "passed", "c": "passed"})
    (warning,) = outcome.json["run"]["warnings"]
    assert trouble in warning and "not saved" in warning
    if trouble not in ("locked", "permissions"):
        assert trouble in outcome.json["diff"]["note"]
        for command in ("history", "diff"):
            refused = scripted.aes(command)
            assert refused.code == 2 and trouble in refused.err


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_read_only_project_still_gets_its_results(scripted, project):
    # Permissions bind root only once it has given up the capabilities that override them.
    bound = [] if os.geteuid() else ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]
    if bound and (not shutil.which("setpriv") or subprocess.run([*bound, "true"]).returncode):
        pytest.skip("root cannot give up its capabilities here")

    def run():
        command = [*bound, sys.executable, "-m", "aes", "run", "--live"]
        return subprocess.run(command, cwd=project.path, env=project.environment(), capture_output=True, text=True)

    scripted.run()
    scripted.save()
    paths = [project.path, *project.path.rglob("*")]
    try:
        for path in paths:
            path.chmod(0o555)
        read_only = run()
        (project.path / "recordings").chmod(0)
        unreadable = run()
    finally:
        for path in paths:
            path.chmod(0o755)
    assert (read_only.returncode, read_only.stderr) == (0, "")
    assert "3 of 3 passed" in read_only.stdout and "the history is read-only" in read_only.stdout
    assert unreadable.returncode == 2 and "baseline.json: cannot read" in unreadable.stderr


def test_a_history_outside_its_own_folder_hides_only_itself_from_git(scripted, project):
    project.settings('database = "recordings/history.sqlite"')
    scripted.run()
    scripted.save()
    listing = "git init -q && git ls-files --others --exclude-standard recordings"
    assert subprocess.check_output(listing, shell=True, cwd=project.path).split() == [b"recordings/baseline.json"]


def test_a_disk_that_fills_during_a_run_loses_no_result(project):
    pytest.importorskip("resource")
    project.agent("""
        import asyncio, resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

        async def run(message):
            await asyncio.sleep(0.3 if message == "hi 1" else 0)
            return message + " yes" * 50_000
    """)
    project.cases(*[{"expect": {"contains": "yes"}}] * 4)
    process = project.start("run", "--live", "--format", "json", "--concurrency", 1)
    report = json.loads(process.communicate(timeout=120)[0])
    assert process.returncode == 0
    assert [len(case["trials"][0]["output"]) for case in report["cases"]] == [200_004] * 4
    assert "full" in report["run"]["warnings"][0]
    assert "unfinished" in project.aes("history").out


def test_six_runs_and_a_diff_share_one_new_database(scripted, project):
    project.write("script.json", "{}")
    project.live("-o", "one.json", env={"AES_DATABASE": "other.sqlite"})
    processes = [project.start("run", "--live", "--format", "json") for _ in range(6)]
    processes.append(project.start("diff", "history", "one.json", "--format", "json"))
    for process in processes:
        out, err = process.communicate(timeout=120)
        if "diff" in process.args and "no case is in both" in err:  # It came before any run had finished.
            continue
        assert process.returncode == 0, err
        assert not json.loads(out)["run"]["warnings"] and "history.sqlite" not in out
    with database(project) as connection:
        assert connection.execute("SELECT count(*), sum(passed), sum(complete) FROM runs").fetchone() == (6, 18, 6)


def test_the_trials_of_a_killed_run_stay_readable_and_it_is_never_a_default(scripted, project):
    first = scripted.run().json["run"]["id"]
    second = scripted.run().json["run"]["id"]
    project.agent("""
        import asyncio

        answers = ["no"] * 3

        async def run(message):
            return answers.pop() if answers else await asyncio.sleep(600)
    """)
    with project.start("run", "--live", "--trials", 2, "--concurrency", 1) as process, database(project) as connection:
        deadline = time.monotonic() + 60
        while connection.execute("SELECT count(*) FROM trials").fetchone() < (9,) and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
    report = scripted.aes("report", "--format", "json")
    assert (report.code, report.statuses) == (1, {"a": "failed", "b": "skipped"})
    assert [[trial["output"] for trial in case["trials"]] for case in report.json["cases"]] == [["no", "no"], ["no"]]
    diff = scripted.aes("diff", "--format", "json").json
    assert (diff["against"], diff["run"]["id"]) == (f"run {first}", second)
    assert "did not finish" in diff["run"]["warnings"][0]
    assert "did not finish" in scripted.aes("baseline", "save").err
    assert project.replay("--baseline", "latest").json["diff"]["against"] == f"run {second}"


def test_the_result_store_works_inside_and_outside_an_event_loop(in_project):
    cases = [Case(id=name, input=name, expect={"contains": "yes"}) for name in "ab"]
    store = ResultStore("deep/history.sqlite")

    async def inside():
        store.save(run_id="nightly", results=await Runner(lambda message: "yes").run_all(cases))
        assert store.regressions(run_id="nightly", baseline_run_id="nightly") == []
        return await Runner(lambda message: "yes" if message == "a" else "no \ud800").run_all(cases)

    worse = asyncio.run(inside())
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: store.save(run_id="pr-447", results=worse), range(8)))
    assert store.regressions(run_id="pr-447", baseline_run_id="nightly") == ["b"]
    assert store.regressions(run_id="nightly", baseline_run_id="pr-447") == []
    with pytest.raises(AesError, match="has no run"):
        store.regressions(run_id="pr-447", baseline_run_id="weekly")
    for name in ("latest", 447):
        with pytest.raises(AesError, match="cannot be the id"):
            store.save(run_id=name, results=worse)


def test_a_number_that_the_history_cannot_hold_is_a_warning(project):
    project.agent("""
        from aes import Response

        def run(message):
            return Response("yes", usage={"input_tokens": 10**30, "output_tokens": 1})
    """)
    project.cases({"expect": {"contains": "yes"}})
    outcome = project.live()
    assert outcome.code == 0
    assert "cannot hold" in outcome.json["run"]["warnings"][0]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def alter(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


DAMAGE = {
    "not a database": lambda path: path.write_text("not a database " * 100),
    "cut short": lambda path: os.truncate(path, 5000),
    "overwritten pages": lambda path: overwrite(path, 4096, b"\xff" * (path.stat().st_size - 4096)),
    "a lost table": lambda path: alter(path, "DROP TABLE stored_trials"),
    "a result that is not JSON": lambda path: alter(path, "UPDATE cases SET result = '{'"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_history_is_set_aside_and_the_night_starts_a_new_one(scripted, project, damage):
    scripted.run()
    scripted.save()
    DAMAGE[damage](project.path / ".aes/history.sqlite")
    night = scripted.run("--baseline", "history")
    assert night.code == 0
    (kept,) = [path for path in project.path.glob(".aes/*.damaged-*") if not path.name.endswith(("-wal", "-shm"))]
    assert f"was damaged. It is kept as {kept.name}" in night.out
    with database(project) as connection:
        assert connection.execute("SELECT count(*) FROM trials").fetchone() == (3,)


def test_pruning_sets_a_damaged_history_aside(scripted, project):
    project.write(".aes/history.sqlite", "not a database " * 100)
    pruned = scripted.aes("history", "--prune", 60)
    assert (pruned.code, "was damaged" in pruned.out) == (0, True)
    assert [path.read_text() for path in project.path.glob(".aes/*.damaged-*")] == ["not a database " * 100]


def test_a_file_that_is_named_as_the_history_by_mistake_is_not_moved(scripted, project):
    project.write("notes.txt", "not a database " * 100)
    project.settings('database = "notes.txt"')
    assert "not saved" in scripted.run().json["run"]["warnings"][0]
    assert project.read("notes.txt") == "not a database " * 100
