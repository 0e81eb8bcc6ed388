import json

import pytest

AGENT = """
import json, pathlib

SCRIPT = json.loads(pathlib.Path("script.json").read_text())

async def run(message):
    answers = SCRIPT.get(message, ["yes"])
    answers.append(answers.pop(0))
    if answers[-1] == "crash":
        raise RuntimeError("scripted")
    return answers[-1]
"""


class Scripted:
    """A project whose cases a, b and c expect "yes", of an agent that answers as it is told and calls nothing."""

    def __init__(self, project):
        self.project, self.aes = project, project.aes
        project.agent(AGENT)
        self.cases("abc")

    def cases(self, ids, **expects):
        self.project.cases(*({"id": n, "input": n, "expect": expects.get(n, {"contains": "yes"})} for n in ids))

    def run(self, *args, **answers):
        """Each keyword is a case's answers, which it gives in turn."""
        self.project.write("script.json", json.dumps({name: text.split() for name, text in answers.items()}))
        return self.project.live(*args)

    def save(self, *args):
        saved = self.aes("baseline", "save", *args)
        assert saved.code == 0, saved.text
        return saved

    @property
    def baseline(self):
        return {line["id"]: line for line in json.loads(self.project.read("recordings/baseline.json"))["cases"]}

    def diff(self, *args):
        """The exit code, and the ids in each list of the diff that has any."""
        outcome = self.aes("diff", "--format", "json", *args)
        diff = outcome.json
        kinds = ("regressions", "fixes", "flaky", "changed", "added", "removed")
        return outcome.code, {kind: "".join(c["id"] for c in diff[kind]) for kind in kinds if diff[kind]}


@pytest.fixture
def scripted(project):
    return Scripted(project)
