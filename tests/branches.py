"""A project in a real git repository."""

import json
import subprocess

AGENT = """
from pathlib import Path

from openai import OpenAI

client = OpenAI()

def ask(prompt, message):
    messages = [{"role": "system", "content": Path(prompt).read_text()}, {"role": "user", "content": message}]
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content

def run(message):
    return ask("sell.txt", message) + " / " + ask("check.txt", message)
"""
ECHO = {"expect": {"contains": "echo"}}


class Repository:
    """Its agent makes two calls that do not depend on each other, with the prompts `sell.txt` and `check.txt`."""

    def __init__(self, project):
        self.project = project
        project.agent(AGENT)
        project.write("sell.txt", "".join(f"Selling rule {n}: be kind to the customer.\n" for n in range(12)))
        project.write("check.txt", "".join(f"Checking rule {n}: look at every price.\n" for n in range(12)))
        self.git("init", "--initial-branch", "main")

    def git(self, *args, conflicts=False):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "core.editor=true"]
        done = subprocess.run(["git", *settings, *args], cwd=self.project.path, capture_output=True, text=True)
        assert done.returncode == int(conflicts), done.stdout + done.stderr
        return done.stdout

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--message", "Change")

    def record(self, *args, save=False):
        """Record, which must be green, and commit."""
        outcome = self.project.aes("record", *args)
        assert outcome.code == 0, outcome.text
        if save:
            assert self.project.aes("baseline", "save").code == 0
        self.commit()

    def paid_for(self, *args):
        """The outcome of `aes record`, and how many calls it paid for."""
        before = len(self.project.provider.seen)
        outcome = self.project.aes("record", *args)
        return outcome, len(self.project.provider.seen) - before

    def stored(self, name):
        return json.loads(self.project.read(f"recordings/{name}.json"))

    def files(self):
        return {path: path.read_bytes() for path in self.project.path.glob("recordings/**/*.json")}
