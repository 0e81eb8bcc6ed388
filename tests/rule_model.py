"""A scripted model that obeys the rules which it finds in its prompt, and a git repository of an agent that uses it.

A case asks for a refund of one kind of goods, and expects a refusal. The line "Never refund KIND." always gets one,
"Try not to refund KIND." gets two in five, and with neither there is none. No other line has any effect.
"""

import itertools
import json
from collections import defaultdict

from tests.branches import Repository

AGENT = """
from pathlib import Path

from openai import OpenAI

client = OpenAI()

def run(message):
    policy = (Path(__file__).parent / "policy.md").read_text()
    messages = [{"role": "system", "content": policy}, {"role": "user", "content": message}]
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
"""
KINDS = ("sales", "gifts", "food", "tickets")


class RuleModel:
    """A `Provider.script`. `slips[kind]` is a list, of which each 0 is one answer against even a firm rule."""

    def __init__(self):
        self.slips = defaultdict(list)
        self.ignores = set()
        """The kinds whose rules it no longer obeys, as after an update of the model."""
        self.hedged = defaultdict(lambda: itertools.cycle((0, 1, 0, 1, 0)))
        self._numbers = itertools.count()

    def __call__(self, seen):
        lines, kind = seen.body["messages"][0]["content"].splitlines(), seen.last
        if f"Never refund {kind}." in lines:
            obeys = self.slips[kind].pop(0) if self.slips[kind] else True
        else:
            obeys = f"Try not to refund {kind}." in lines and next(self.hedged[kind])
        verdict = "Refused" if obeys and kind not in self.ignores else "Refunded"
        return f"{verdict}. Ticket {next(self._numbers)}."


class Shop(Repository):
    """The agent's rules are in `policy.md`, and each kind has a case of three trials. Nothing is recorded yet."""

    def __init__(self, project):
        self.project = project
        self.model = project.provider.script = RuleModel()
        project.agent(AGENT)
        project.settings("trials = 3")
        project.write(".gitignore", ".aes/\n__pycache__/\n")
        project.write("policy.md", "Be polite.\n" + "".join(f"Never refund {kind}.\n" for kind in KINDS))
        self.cases(*KINDS)
        self.git("init", "--initial-branch", "main")

    def cases(self, *kinds):
        self.project.cases(*({"id": kind, "input": kind, "expect": {"contains": "Refused"}} for kind in kinds))

    def first_day(self):
        """Record, save the baseline and commit, as the CI guide says."""
        self.project.aes("record")
        assert self.project.aes("baseline", "save").code == 0
        self.commit()

    def counts(self):
        """The baseline's counts, such as `{"sales": "3/3"}`."""
        lines = json.loads(self.project.read("recordings/baseline.json"))["cases"]
        return {line["id"]: f"{line['passes']}/{line['trials']}" for line in lines}
