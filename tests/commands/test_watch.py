"""`aes run --watch` gives, after each change, the verdict of a new `aes run`."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from pathlib import Path

import psutil
import pytest

from tests.runner.test_workers import AGENT

pytestmark = pytest.mark.slow

GREEN, RED = "1 passed", "1 failed"


class Watcher:
    def __init__(self, project, *args, **options):
        self.process = project.start("run", "--watch", *args, stderr=subprocess.STDOUT, **options)
        self.deadline = threading.Timer(150, self.process.kill)
        self.deadline.start()

    def read(self, until="Watching for changes"):
        """What is printed up to the line that holds this text."""
        shown = ""
        while until not in shown:
            line = self.process.stdout.readline()
            assert line, shown
            shown += line
        return shown

    def close(self):
        self.deadline.cancel()
        self.process.send_signal(signal.SIGINT)
        return self.process.communicate(timeout=60)[0]


@pytest.fixture
def watch(project):
    started = []

    def start(*args, **options):
        started.append(Watcher(project, *args, **options))
        return started[-1]

    yield start
    for watcher in started:
        if watcher.process.returncode is None:
            watcher.close()


def recorded(project, source, *cases, **options):
    project.agent(source)
    project.cases(*cases or [{"expect": {"contains": "yes"}}])
    assert project.record("--no-verify", **options).code == 0


def test_each_kind_of_edit_is_seen_and_no_model_is_called(project, provider, watch):
    project.write("app/words.py", "WORD = 'yes'")
    project.write("prompt.md", "Be brief.")
    ask = AGENT.replace("def run", "def ask")
    recorded(
        project, f"from app.words import WORD\n{ask}\ndef run(_):\n    return ask(open('prompt.md').read()) and WORD"
    )
    calls = len(provider.seen)
    watcher = watch("-o", "report.json", env={"PYTHONDONTWRITEBYTECODE": None})
    assert GREEN in watcher.read()

    words = project.path / "app/words.py"
    before = words.stat()
    words.write_text("WORD = 'nay'")
    os.utime(words, ns=(before.st_atime_ns, before.st_mtime_ns))  # Its bytecode looks fresh.
    assert RED in watcher.read()
    assert json.loads(project.read("report.json"))["cases"][0]["status"] == "failed"

    recording = project.read("recordings/suite/c0.json")
    for change, expected in [
        (lambda: words.write_text("WORD = ("), "SyntaxError"),
        (words.unlink, "No module named 'app.words'"),
        (lambda: words.write_text("WORD = 'yes'"), GREEN),
        (lambda: project.write("prompt.md", "Be long."), "1 stale"),
        (lambda: project.write("prompt.md", "Be brief."), GREEN),
        ((project.path / "recordings/suite/c0.json").unlink, "1 stale"),
        (lambda: project.write("recordings/suite/c0.json", recording), GREEN),
        (lambda: project.settings("timeoutt = 5"), 'Did you mean "timeout"'),
        (lambda: project.edit("aes.toml", "timeoutt", "timeout"), GREEN),
        (lambda: project.cases({"expect": {"contains": "maybe"}}), RED),
    ]:
        change()
        assert expected in watcher.read()
    assert len(provider.seen) == calls


def test_an_editable_install_and_a_new_or_upgraded_package_are_seen(project, watch, tmp_path_factory):
    home, checkout = tmp_path_factory.mktemp("environment"), tmp_path_factory.mktemp("my-packages", numbered=False)
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    recorded(project, "def run(message):\n    return 'yes'")
    project.agent("import editable, installed\ndef run(message):\n    return editable.START + installed.END")
    (checkout / "editable.py").write_text("START = 'y'")
    watcher = watch(python=home / "bin/python")
    assert "No module named 'editable'" in watcher.read()
    for file, text, expected in [
        (packages / "editable.pth", str(checkout), "No module named 'installed'"),
        (packages / "installed.py", "END = 'es'", GREEN),
        (checkout / "editable.py", "START = 'r'", RED),
        (checkout / "editable.py", "START = 'y'", GREEN),
        (packages / "installed.py", "END = 'et'", RED),
    ]:
        file.write_text(text)
        assert expected in watcher.read()


def test_a_variable_that_the_project_sets_reaches_a_library_that_reads_it_at_import(project, watch):
    source = "import os\n{}\nimport openai\ndef run(message):\n    return openai.api_version or 'yes'"
    recorded(project, source.format(""))
    watcher = watch()
    assert GREEN in watcher.read()
    project.agent(source.format("os.environ['OPENAI_API_VERSION'] = 'other'"))
    assert RED in watcher.read()


def test_last_times_failures_come_first(project, watch):
    recorded(project, "def run(message):\n    return 'yes'", *[{"expect": {"contains": "yes"}}] * 3)
    project.agent("def run(message):\n    return 'no' if message == 'hi 2' else 'yes'")
    watcher = watch()
    assert RED in watcher.read()
    project.agent("def run(message):\n    return 'no'")
    shown = watcher.read()
    assert shown.index("suite/c2") < shown.index("suite/c0") < shown.index("suite/c1")


@pytest.mark.parametrize(
    ("writes", "replays"),
    [("open(f'{uuid.uuid4()}.py', 'w').close()", [1, 1]), ("os.system('date +%N >> agent.log')", [3, 1])],
)
def test_an_agent_that_writes_files_sets_off_no_endless_replays(project, watch, writes, replays):
    recorded(project, f"import os, uuid\ndef run(message):\n    {writes}\n    return 'yes'")
    watcher = watch()
    first = watcher.read()
    project.edit("agent.py", "'yes'", "'no'")
    second = watcher.read()
    assert [first.count(GREEN), second.count(RED)] == replays
    assert "agent.py changed." in second
    assert "Replaying" not in watcher.close()


def test_an_edit_during_a_replay_is_replayed_too(project, watch, tmp_path_factory):
    go = tmp_path_factory.mktemp("signals") / "go"
    recorded(project, "def run(message):\n    return 'yes'")
    project.agent(
        f"import os, time\ndef run(_):\n    while not os.path.exists('{go}'): time.sleep(0.01)\n    return 'yes'"
    )
    watcher = watch()
    watcher.read(until="Replaying")
    project.edit("agent.py", "'yes'", "'no'")
    go.touch()
    shown = watcher.read()
    assert shown.index(GREEN) < shown.index(RED)


@pytest.mark.parametrize("is_busy", [False, True])
def test_ctrl_c_leaves_no_process_behind(project, watch, is_busy):
    recorded(project, "def run(message):\n    return 'yes'")
    if is_busy:
        child = f"[{sys.executable!r}, '-c', 'import time; print(\"waiting\", flush=True); time.sleep(100)']"
        project.agent(f"import subprocess\ndef run(message):\n    subprocess.run({child})")
    watcher = watch()
    watcher.read(until="waiting" if is_busy else "Watching")
    others = psutil.Process(watcher.process.pid).children(recursive=True)
    assert len(others) >= (3 if is_busy else 1)
    watcher.close()
    assert watcher.process.returncode == 130
    limit = time.monotonic() + 10
    while alive := [each for each in others if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < limit, [each.cmdline() for each in alive]
        time.sleep(0.05)


def test_it_refuses_to_run_live(project):
    outcome = project.aes("run", "--watch", "--live")
    assert (outcome.code, "--watch only replays" in outcome.err) == (2, True)


def test_a_folder_that_was_replaced_is_still_watched(project, watch):
    project.write("prompts/answer.txt", "yes")
    recorded(project, "def run(_):\n    return open('prompts/answer.txt').read()")
    project.write(".aes/prompts/answer.txt", "yes again")
    watcher = watch()
    assert GREEN in watcher.read()
    (project.path / "prompts").rename(project.path / ".aes/old")
    (project.path / ".aes/prompts").rename(project.path / "prompts")
    assert GREEN in watcher.read()
    project.write("prompts/answer.txt", "no")
    assert RED in watcher.read()


def test_a_library_that_is_no_longer_imported_is_gone(project, watch):
    recorded(project, "import xml.dom.minidom\ndef run(_):\n    return xml.dom.minidom and 'yes'")
    watcher = watch()
    assert GREEN in watcher.read()
    project.edit("agent.py", "import xml.dom.minidom", "import xml")
    assert "has no attribute 'dom'" in watcher.read()
    project.edit("agent.py", "import xml", "import xml.dom.minidom")
    assert GREEN in watcher.read()
