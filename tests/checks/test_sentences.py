import json

SENTENCES = [
    ("The answer should mention PARIS", True),
    ('the answer should mention "is Paris".', True),
    ({"the answer should mention": ["Paris", "Rome"]}, False),
    ("response should contain: capital", True),
    ({"response should not contain": "paris"}, False),
    ({"response should not contain": "Rome"}, True),
    ({"response should match": "^The"}, True),
    ({"response length should be": [5, 21]}, True),
    ("response length should be between 5 and 20 characters", False),
    ("response length should be at least 22", False),
    ({"conversation length should be": [22, 23]}, True),
    ({"conversation length should be": [1, 22]}, False),
    ({"completion time should be under": 60}, True),
    ("response time should be under 1 ms", False),
    ("the answer should be: kind", True),
    ({"the conversation should be": "rude"}, False),
    ({"the answer should be shorter than": 30}, True),
    ({"the answer should be shorter than": 3}, False),
]
PLUGIN = """
from aes import sentence
from aes.judge import Verdict

@sentence("the answer should be shorter than")
def shorter(response, args):
    return Verdict(len(response) < args[0])
"""


def test_each_sentence_finds_its_judge(project):
    project.agent("import time\ndef run(message):\n    time.sleep(0.005)\n    return 'The capital is Paris.'")
    project.write("plugin.py", PLUGIN)
    project.settings('plugins = ["plugin"]\nmodels = {small = "openai:judge"}')
    project.provider.script = lambda seen: json.dumps({"reason": "x", "score": 0.6 if "kind" in seen.last else 0.5})
    project.cases(*({"input": "hi", "expect": {"then": [sentence]}} for sentence, _ in SENTENCES))
    assert list(project.live().statuses.values()) == ["passed" if passes else "failed" for _, passes in SENTENCES]
    assert len(project.provider.seen) == 2
    assert project.live("--mode", "dev").statuses["c14"] == "skipped"


def test_sentences_that_cannot_be_judged_are_load_errors(project):
    project.write(
        "cases/suite.yaml",
        """
        - id: a
          input: hi
          expect:
            then:
              - response should contains hi
              - response should contain:
              - response length should be: 5
              - completion time should be under: soon
              - response should not contain the word: x
              - response length should be 1,000
        """,
    )
    outcome = project.aes("validate")
    assert outcome.code == 2
    assert [line.split(":")[1] for line in outcome.err.splitlines()] == ["5", "6", "7", "8", "9", "10"]
    assert 'Did you mean "response should contain"?' in outcome.err
