"""Other versions of the project run their own code, and are judged by today's checks."""

import json
import subprocess
import sys
import venv

import pytest

from tests.project import Project

AGENT = """
import json, os, pathlib, urllib.request
PROMPT = {prompt}
def run(message):
    body = json.dumps({{"model": "m", "messages": [{{"role": "user", "content": PROMPT}}]}}).encode()
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
        return json.load(reply)["choices"][0]["message"]["content"] + " by old code"
"""
ASK = """
import json, sys
from aes.core.result import Source
from aes.runner.control import Control
from aes.runner.options import SessionOptions
from aes.runner.session import Session, into
from aes.runner.versions import CannotImport, Version
from aes.runner.warm import launcher
from aes.settings import load_settings

async def control(session, cases):
    control, results = Control(session), {}
    reasons = await control.find(cases)
    await control.run(enumerate(cases), into(results), reruns={case.key: 2 for case in cases})
    reasons = await control.find(cases)
    await control.stop()
    trials = [[trial.status, trial.output] for result in results.values() for trial in result.trials]
    return " ".join(reasons.values()) or trials

async def changes(session, cases):
    version, found = Version(session), []
    path = session.settings.root / "agent.py"
    for old, new in (("old rule", "one rule"), ("old rule", "two rule"), ("def", "fed"), (None, None)):
        await version.change({path: path.read_text().replace(old, new).encode()} if old else {})
        try:
            await version.run(enumerate(cases), into(results := {}), reruns={cases[0].key: 1})
            found.append(results[cases[0].key].trials[0].output)
        except CannotImport as error:
            found.append(str(error).splitlines()[-1].partition(":")[0])
    await version.stop()
    return found

settings = load_settings()
launcher().start_parent(settings.root, by_forking=True)
with Session(SessionOptions(settings, Source.LIVE)) as session:
    cases = session.load()
    session.use_baseline(None, cases)
    session.prepare(cases)
    found = session.complete(globals()[sys.argv[1]](session, cases))
print(json.dumps(found))
"""
OLD = [["passed", "echo: old rule by old code"]] * 2


def git(folder, *args):
    who = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    return subprocess.run(["git", *who, *args], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder):
    git(folder, "init", "-qb", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "work")


def ask(project, what="control", python=sys.executable, env=None):
    command = [python, "-P", "-c", ASK, what]
    done = subprocess.run(command, cwd=project.path, env=project.environment(env=env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def record(project, file="agent.py", prompt="'old rule'", end="", expect=None, **options):
    project.write(file, AGENT.format(prompt=prompt) + end)
    project.cases({"expect": expect or {"contains": "old rule"}})
    assert project.record("--no-verify", **options).code == 0
    assert project.aes("baseline", "save", **options).code == 0


def edit(project, file="agent.py"):
    project.write(file, project.read(file).replace("old ", "new "))


def test_the_control_is_the_old_agent_and_the_checkout_is_left_alone(project):
    project.write(".gitignore", "local.txt\nnode_modules\n")
    project.write("local.txt", "ule")
    project.write("node_modules/dependency/name", "d r")
    project.write("prompt.txt", "ol")
    record(
        project, prompt="''.join(open(n).read() for n in ('prompt.txt', 'node_modules/dependency/name', 'local.txt'))"
    )
    commit(project.path)
    edit(project)
    git(project.path, "add", "agent.py")
    project.write("prompt.txt", "new")
    before = git(project.path, "status", "--porcelain", "--ignored"), (project.path / ".git/index").read_bytes()
    assert ask(project) == OLD
    assert before[1] == (project.path / ".git/index").read_bytes()
    assert before[0] == git(project.path, "status", "--porcelain", "--ignored")


def test_the_control_is_found_behind_a_squash_merge_and_a_committed_edit_in_a_subfolder(project):
    top, inner = project.path, Project(project.path / "services/bot", project.provider)
    commit(top)
    git(top, "switch", "-qc", "feature")
    record(inner)
    commit(top)
    git(top, "switch", "-q", "main")
    git(top, "merge", "--squash", "feature")
    commit(top)
    git(top, "branch", "-D", "feature")
    edit(inner)
    commit(top)
    assert ask(inner) == OLD

    git(top, "clone", "-q", "--depth=1", top.as_uri(), "shallow")
    assert "fetch-depth: 0" in ask(Project(top / "shallow/services/bot", project.provider))


def test_the_control_outlives_a_baseline_that_is_not_committed(project):
    record(project)
    commit(project.path)
    record(project, prompt="'old rule, reworded'")
    edit(project)
    assert ask(project) == OLD


FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "bot":
            return importlib.util.spec_from_file_location(name, {init!r})
sys.meta_path.append(Finder)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["path", "finder", "copy"])
@pytest.mark.parametrize("agent", ["bot.agent:run", "cmd:{python} -m bot.agent"])
def test_an_installed_project_never_gives_todays_code(project, tmp_path_factory, kind, agent):
    """The two kinds of editable install are laid out as setuptools does it. Only the code changes, not the prompt."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    python, site = str(home / "bin/python"), next(home.glob("lib/*/site-packages"))
    (site / "libraries.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    package = project.write("src/bot/__init__.py", "").parent
    if kind == "path":
        (site / "bot.pth").write_text(str(package.parent))
    elif kind == "finder":
        (site / "bot_finder.py").write_text(FINDER.format(init=str(package / "__init__.py")))
        (site / "bot.pth").write_text("import bot_finder")
    else:
        (site / "bot").mkdir()
        (site / "bot/__init__.py").touch()
        (site / "bot/agent.py").write_text(AGENT.format(prompt="'old rule'") + MAIN)
        (site / "bot-1.dist-info").mkdir()
        (site / "bot-1.dist-info/METADATA").write_text("Name: bot\nVersion: 1\n")
        (site / "bot-1.dist-info/RECORD").write_text("bot/agent.py,,\n")
        (site / "bot-1.dist-info/direct_url.json").write_text(
            json.dumps({"url": project.path.as_uri(), "dir_info": {}})
        )
    project.write("aes.toml", f'agent = "{agent.format(python=python)}"')
    record(project, "src/bot/agent.py", end=MAIN, python=python)
    commit(project.path)
    project.edit("src/bot/agent.py", "old code", "new code")
    found = ask(project, python=python)
    assert "pip install -e" in found if kind == "copy" else found == OLD


MAIN = "if __name__ == '__main__':\n    print(run(''))\n"


def test_a_file_that_is_read_by_its_absolute_path_gives_no_control(project):
    prompt = project.write("prompt.txt", "old rule")
    record(project, prompt=f"open({str(prompt)!r}).read()")
    commit(project.path)
    edit(project, "prompt.txt")
    assert "reads today's prompt.txt by an absolute path" in ask(project)


def test_a_command_that_runs_todays_build_gives_no_control(project):
    project.write(".gitignore", "dist\n")
    project.write("aes.toml", 'agent = "cmd:dist/agent"')
    project.write("dist/agent", "#!/bin/sh\necho old rule\n").chmod(0o755)
    record(project)
    commit(project.path)
    assert "dist/agent is today's build" in ask(project)
    project.write("aes.toml", 'agent = "cmd:sh source"')
    project.write("source", project.read("dist/agent"))
    commit(project.path)
    edit(project, "source")
    assert ask(project) == [["passed", "old rule"]] * 2


def test_todays_judge_sees_the_old_agents_state(project):
    judge = """
        import agent, aes, wanted
        from aes.judge import Verdict
        @aes.register_judge
        class Own:
            name = "own"
            def evaluate(self, response, expect):
                return Verdict(agent.PROMPT == "old rule" and wanted.PASSES)
    """
    project.write("judges.py", judge)
    project.write("wanted.py", "PASSES = True")
    project.settings('plugins = ["judges"]')
    record(project, expect={"judge": "own"})
    commit(project.path)
    edit(project)
    assert ask(project) == OLD
    project.write("wanted.py", "PASSES = False")
    assert "does not replay its own takes: own" in ask(project)


def test_an_edited_judge_in_the_agents_own_module_gives_no_control(project):
    project.settings('plugins = ["agent"]')
    judge = (
        "import aes, aes.judge\n@aes.sentence('it holds')\ndef holds(response, args): return aes.judge.Verdict(True)\n"
    )
    record(project, end=judge, expect={"then": "it holds"})
    commit(project.path)
    project.edit("agent.py", "Verdict(True)", "Verdict(False)")
    assert 'the judge "it holds" has changed' in ask(project)


def test_without_git_or_recorded_calls_there_is_no_control(project):
    project.settings('replay = "answers"')
    record(project)
    assert "in no git commit" in ask(project, env={"GIT_CEILING_DIRECTORIES": str(project.path.parent)})
    commit(project.path)
    assert "Only this agent's answers are recorded" in ask(project)


def test_versions_differ_by_chosen_lines_and_one_may_not_import(project):
    commit(project.path)
    record(project)
    rules = [f"echo: {rule} rule by old code" for rule in ("one", "two", "old")]
    assert ask(project, "changes", env={"PYTHONDONTWRITEBYTECODE": None}) == [*rules[:2], "SyntaxError", rules[2]]


def test_a_commit_can_be_compared(project):
    record(project)
    commit(project.path)
    edit(project)
    outcome = project.aes("compare", "--variant", "git:HEAD", "--format", "json")
    assert [(each["name"], each["pass_rate"]) for each in outcome.json["variants"]] == [("current", 0), ("git:HEAD", 1)]
    unknown = project.aes("compare", "--variant", "git:nowhere")
    assert (unknown.code, "git knows no such commit" in unknown.err) == (2, True)
