"""The tutorial, followed as a reader would: its files, its edits and its commands, in order."""

import re
import shlex
import socket
import subprocess
import sys
import time

import pytest

from tests.project import REPOSITORY

BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```")
COMMAND = re.compile(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)")


def is_shown(printed, shown):
    return re.fullmatch("(?s:.*)".join(map(re.escape, shown.split("…\n"))), printed)


class Reader:
    def __init__(self, project, port):
        self.project = project
        self.port = port
        self.server = None
        self.exit_codes = []
        self.printed = []
        self.variables = {"OPENAI_API_KEY": None, "ANTHROPIC_API_KEY": None}
        for role in ("AUTHOR", "COMMITTER"):
            self.variables |= {f"GIT_{role}_NAME": "reader", f"GIT_{role}_EMAIL": "reader@example.com"}

    def follow(self, language, text):
        if language == "console":
            for command, shown in COMMAND.findall(text):
                printed = self.enter(command)
                assert is_shown(printed, shown), f"$ {command}\n{printed}"
                self.printed.append((command, printed))
        elif language == "diff":
            old, new = ("\n".join(re.findall(rf"(?m)^[{sign}](.*)", text)) for sign in "-+")
            self.project.edit("agent.py", old, new)
        elif language != "sh":  # That one installs aes.
            self.project.write(text.partition("\n")[0].removeprefix("# "), text)

    def enter(self, command):
        program, *arguments = shlex.split(command)
        if program == "export":
            self.variables.update(argument.split("=") for argument in arguments)
            return ""
        if program == "python":
            self.start_server(arguments[0])
            return ""
        if program == "aes":
            outcome = self.project.aes(*arguments, env=self.variables)
            self.exit_codes.append(outcome.code)
            return outcome.text
        environment = self.project.environment(env=self.variables)
        return subprocess.check_output(command, shell=True, cwd=self.project.path, env=environment, text=True)

    def start_server(self, script):
        self.server = subprocess.Popen([sys.executable, script], cwd=self.project.path, stderr=subprocess.DEVNULL)
        while self.server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.05)
        pytest.fail("the tutorial's server did not start")

    def stop_server(self):
        if self.server:
            self.server.kill()
            self.server.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_the_tutorial_prints_what_it_and_the_readme_show(project):
    (project.path / "aes.toml").unlink()
    reader = Reader(project, free_port())
    page = (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8").replace("8765", str(reader.port))
    *steps, gate = BLOCK.findall(page)
    try:
        for step in steps:
            reader.follow(*step)
    finally:
        reader.stop_server()
    reader.variables["OPENAI_API_KEY"] = None
    reader.follow(*gate)
    assert reader.exit_codes == [0, 0, 1, 1, 1, 0, 0, 0]

    _, loop = BLOCK.findall((REPOSITORY / "README.md").read_text(encoding="utf-8"))[0]
    in_order = iter(reader.printed)
    for command, shown in COMMAND.findall(loop):
        assert any(each == command and is_shown(printed, shown) for each, printed in in_order), command
