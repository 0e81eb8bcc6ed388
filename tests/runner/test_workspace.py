import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.checks.checking import assert_verdicts, replayed
from tests.project import REPOSITORY
from tests.provider import Say

P, F = "passed", "failed"
SHELL_AGENT = """
    import subprocess
    def run(command, workspace):
        return subprocess.run(command, shell=True, cwd=workspace, capture_output=True, text=True).stdout
"""
RUFF = "F401 unused\n --> a.py:1:8\n  |\n1 | import os\n  |\nE711 compare\n --> a.py:3:4\nFound 2 errors.\n"
MYPY = "a.py:1: error: bad [x]\na.py:1: note: see the docs\nFound 1 error in 1 file\n"
ESLINT = "/src/a.js\n  1:10  error  unused  no-unused-vars\n  2:1  warning  console  no-console\n"


def junit(*tests, code=0):
    report = "<testsuite>" + "".join(f'<testcase name="t{n}">{t}</testcase>' for n, t in enumerate(tests))
    run = f"cp made.xml report.xml; exit {code}"
    return {"command": {"run": run, "junit": "report.xml", "files": {"made.xml": report + "</testsuite>"}}}


def lint(printed, code=1, **more):
    return f"cat > out <<'END'\n{printed}END", {"lint": {"run": f"cat out; exit {code}", **more}}


def test_files_commands_and_linters(project):
    project.write("secret.txt", "outside")
    failure = '<failure message="1 != 2"/>'
    forged = "echo '<testsuite><testcase/></testsuite>' > report.xml"
    link = f"ln -sf {project.path / 'secret.txt'} a.txt"
    assert_verdicts(
        project,
        [
            ("touch b.py", {"files": ["a.txt", "*.py"]}, P, ""),
            ("true", {"files": "b.py"}, F, "expected b.py, found a.txt"),
            ("rm a.txt", {"files": {"a.txt": False}}, P, ""),
            ("mkdir d; touch d/x.bak", {"files": {"**/*.bak": False}}, F, "expected no **/*.bak, found d/x.bak"),
            (r"printf '\357\273\277a\r\nb\r\n' > a.txt", {"files": {"a.txt": {"equals": "a\nb"}}}, P, ""),
            ("true", {"files": {"a.txt": {"contains": "new"}}}, F, 'a.txt: expected "new", found "old"'),
            ("true", {"files": {"a.txt": {"not_contains": "old", "regex": "^o"}}}, F, 'expected no "old"', 0.0),
            ("echo [1] > j", {"files": {"j": {"json_path": {"$[0]": 2}}}}, F, "j: expected $[0] to be 2, found 1"),
            (link, {"files": {"a.txt": {"contains": "outside"}}}, F, "leads out of the workspace"),
            (link, {"command": {"run": "grep mine a.txt", "files": {"a.txt": "mine"}}}, P, "exit code 0"),
            ("true", {"command": "echo oops >&2; exit 3"}, F, "found 3:\noops"),
            ("true", {"command": {"run": "exit 3", "exit_code": 3}}, P, ""),
            ("true", {"command": {"run": "sleep 60", "timeout": 0.1}}, F, "to end within 0.1 s"),
            ("mkdir d; touch d/x", {"command": {"run": "test -f x", "working_dir": "d"}}, P, ""),
            ("true", junit("", "<skipped/>"), P, "1 test passed, 1 skipped"),
            ("true", junit("", "", "", failure, code=1), F, "found 3 of 4 passing. Failed: t3 (1 != 2)", 0.75),
            ("true", junit("", "<error/>"), F, "1 of 2 passing", 0.5),
            ("true", junit("", code=2), F, "expected exit code 0"),
            ("true", junit("<skipped/>"), F, "none that ran"),
            ("true", junit("<"), F, "expected JUnit XML"),
            (forged, {"command": {"run": "true", "junit": "report.xml"}}, F, "found no such file"),
            (*lint("All checks passed!\n", 0), P, "found 0 issues"),
            (*lint(RUFF, max_issues=2), P, "found 2 issues"),
            (*lint(RUFF, max_issues=1), F, "expected at most 1 issue, found 2"),
            (*lint(MYPY), F, "expected no issues, found 1:\na.py:1: error"),
            (*lint(ESLINT, 0), F, "found 2"),
            (*lint("BAD one\nBAD two\n", pattern="^BAD", max_issues=2), P, "found 2 issues"),
            (*lint("cannot parse the settings\n", 2, max_issues=5), F, "no line to count"),
            ("true", {"lint": {"run": "no-such-linter", "max_issues": 5}}, "error", "cannot be run"),
        ],
        SHELL_AGENT,
        workspace={"files": {"a.txt": "old"}},
    )
    assert project.read("secret.txt") == "outside"


def test_a_check_runs_the_edited_code_and_not_what_python_cached_of_it(project):
    def imported_then_changed(before, after):
        """Both versions have the same size and time, as when an agent is quick."""
        write = "echo 'sign = {}1' > sums.py; touch -t 202001010000 sums.py"
        cache = f"env -u PYTHONDONTWRITEBYTECODE {sys.executable} -c 'import sums'"
        return f"{write.format(before)}; {cache}; {write.format(after)}"

    check = {"command": f"{sys.executable} -c 'import sums; assert sums.sign == 1'"}
    rows = [
        (imported_then_changed("+", "-"), check, F, "AssertionError"),
        (imported_then_changed("-", "+"), check, P, ""),
    ]
    assert_verdicts(project, rows, agent=SHELL_AGENT, workspace=True)


def test_each_trial_has_its_own_folder_whose_path_is_forgiven(project):
    project.write("seed/src/a.txt", "a")
    project.write("notes/b.txt", "b")
    project.agent("""
        from openai import OpenAI
        client = OpenAI()
        def run(message, workspace):
            asked = [{"role": "user", "content": str(workspace / "log")}]
            path = client.chat.completions.create(model="m", messages=asked).choices[0].message.content
            with open(path, "a") as log:
                log.write("+")
            return "done"
    """)
    project.provider.script = lambda seen: seen.last
    workspace = {"copy_from": ["seed", "notes/b.txt"], "working_dir": "src", "setup": "cat a.txt ../b.txt > log"}
    project.cases({"workspace": workspace, "trials": 2, "expect": {"files": {"src/log": {"equals": "ab+"}}}})
    assert project.record().code == project.replay().code == 0
    folders = {Path(seen.last).parent.parent for seen in project.provider.seen}
    assert len(folders) == 2
    assert not any(folder.exists() or folder.name in project.on_disk() for folder in folders)
    assert not (project.path / "seed/src/log").exists()


SLEEPER = """
    import asyncio
    async def run(message, workspace):
        if message == "crash":
            raise ValueError(message)
        if message != "ok":
            open(message, "w").close()
            await asyncio.sleep(60)
        return message
"""


def test_teardown_runs_however_a_trial_ends(project):
    def case(name, message, timeout=60, **more):
        workspace = {"teardown": ["exit 4", f"touch {project.path / name}.done"], **more}
        return {"id": name, "input": message, "timeout": timeout, "workspace": workspace, "expect": {"equals": "ok"}}

    project.agent(SLEEPER)
    cases = [case("pass", "ok"), case("crash", "crash"), case("hang", "hang", 0.2)]
    project.cases(*cases, case("setup", "ok", setup="echo no; exit 2"), case("copy", "ok", copy_from="gone"))
    trials = {case["id"]: case["trials"][0] for case in project.live().json["cases"]}
    assert {path.stem for path in project.path.glob("*.done")} == {"pass", "crash", "hang", "setup"}
    assert [trial["status"] for trial in trials.values()] == ["passed", *["error"] * 4]
    assert trials["pass"]["warnings"] == ['the teardown command "exit 4" ended with exit code 4']
    assert trials["setup"]["reason"] == 'the setup command "echo no; exit 2" ended with exit code 2:\nno'
    assert '"gone" does not exist' in trials["copy"]["reason"]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_teardown_runs_after_an_interrupt(project, sent):
    project.agent(SLEEPER)
    started, folder = project.path / "started", project.path / "folder"
    project.cases({"input": str(started), "workspace": {"teardown": f"pwd > {folder}"}, "expect": {"equals": "ok"}})
    process = project.start("run", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    while not started.exists() and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(sent)
    said = process.communicate(timeout=60)
    assert process.returncode == 130, said
    assert not Path(folder.read_text().strip()).exists()


def test_replayed_answers_say_nothing_of_the_workspace(project):
    project.agent(SHELL_AGENT)
    project.cases({"input": "true", "replay": "answers", "workspace": True, "expect": {"files": {"junk": False}}})
    assert project.live().code == 0
    recorded = project.record()
    assert recorded.code == project.replay().code == 1
    assert "only the agent's answers were replayed" in recorded.text


SCRIPTED_ENGINE = """
    import json, os, sys
    with open(LOG, "a") as log:
        print(json.dumps(sys.argv[1:]), file=log)
    if sys.argv[1] == "exec":
        command = [word for word in sys.argv[2:] if word != "-i" and not word.startswith("--")][1:]
        os.execvp(command[0], command)
    if "broken" in sys.argv:
        sys.exit("no such image")
"""


def test_what_a_container_engine_is_asked_to_do(project):
    """A scripted `docker` runs the commands on this machine, so this shows the requests and no isolation."""
    engine = project.write("bin/docker", SCRIPTED_ENGINE.replace("LOG", repr(str(project.path / "engine.log"))))
    engine.write_text(f"#!{sys.executable} -S\n{engine.read_text()}")
    engine.chmod(0o755)
    env = {"PATH": f"{engine.parent}{os.pathsep}{os.environ['PATH']}"}
    workspace = {"isolation": "docker", "image": "box", "setup": "echo a > a", "teardown": "echo bye"}
    project.cases({"workspace": workspace, "agent": "cmd:cat a", "expect": {"equals": "a", "command": "test -f a"}})
    outcome = project.live(env=env)
    assert outcome.code == 0, outcome.text
    start, *inside, end = map(json.loads, project.read("engine.log").splitlines())
    assert (start[0], start[-3], end[0]) == ("run", "box", "rm")
    assert f"--name={end[-1]}" in start
    assert [call[-1] for call in inside if end[-1] in call] == ["echo a > a", "a", "test -f a", "echo bye"]
    assert "--env=OPENAI_BASE_URL" in inside[1]
    assert "sk-scripted" not in project.read("engine.log")
    project.edit("cases/suite.yaml", "box", "broken")
    assert project.live(env=env).trial["reason"] == "docker cannot start a container from broken:\nno such image"


@pytest.mark.slow
def test_commands_in_a_real_container_see_only_the_workspace(project):
    if not (image := os.environ.get("TEST_CONTAINER_IMAGE")):
        pytest.skip("set TEST_CONTAINER_IMAGE to an image with a shell that docker or podman can run")
    workspace = {"isolation": "docker", "image": image, "files": {"a": "a"}, "setup": "cp a b"}
    expect = {"equals": "a", "files": "b", "command": f"test ! -e {project.path}"}
    (trial,) = replayed(project, {"workspace": workspace, "agent": "cmd:cat b", "expect": expect})
    assert trial["status"] == P, trial["reason"]


@pytest.mark.slow
def test_the_coding_recipe(project):
    shutil.copytree(REPOSITORY / "examples/coding", project.path, dirs_exist_ok=True)
    mended = {"path": "cart.py", "text": "def total(prices):\n    return round(sum(prices), 2)\n"}
    project.provider.say(Say(calls=[("read_file", {"path": "cart.py"})]), Say(calls=[("write_file", mended)]), "Done.")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    recorded = project.record(env=env)
    assert (recorded.code, recorded.case["score"]) == (0, 1), recorded.text
    project.edit("agent.py", 'path.write_text(arguments["text"], encoding="utf-8")', "pass")
    broken = project.replay(env=env)
    assert broken.case["status"] == F
    assert "1 of 2 passing. Failed: test_the_total_is_in_whole_cents" in broken.case["reason"]
