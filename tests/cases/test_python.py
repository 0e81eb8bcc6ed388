CASES = """
import aes
from aes import case, examples, sentence
from aes.judge import Verdict

@sentence("the answer should start with")
def starts(response, args):
    return Verdict(response.startswith(args[0]))

@case("A greeting comes back", tags=["smoke"])
def greets(s):
    s.given("query", "hello").given("plan", "pro").when("the agent answers")
    s.then("the answer should start with", "hello pro").then("response length should be", 1, 20)

@aes.case
def every_sentence_counts(s):
    s.when("hello")
    for _ in range(5):
        s.then("response should contain hello")
    s.expect(contains="goodbye")

@case(min_score=0.5)
def scored(s):
    s.when("hello").then("response should contain hello").then("response should contain goodbye")

@case
@examples([{"word": "a", "wanted": "a"}, {"word": "b", "wanted": "c"}])
def named(s, word, wanted):
    s.given("query", word).then("the answer should mention", wanted)

@examples("rows.csv")
@case
def filled(s):
    s.given("query", "{{word}}").then("the answer should mention", "{{word}}")

@case
@examples("rows.csv")
def whole(s, row):
    s.given("query", row["word"] + "!").then("the answer should mention", "7!")
"""


def test_python_cases_are_found_and_run(project):
    project.agent("def run(message, context): return message + (' ' + context['plan'] if context else '')")
    project.write("cases/smoke.py", CASES)
    project.write("cases/rows.csv", "id,word\nseven,7\n")
    project.write("cases/a.yaml", "[{id: shared, input: hi, expect: {then: the answer should start with h}}]")
    outcome = project.live()
    assert outcome.statuses == {
        "shared": "passed",
        "greets": "passed",
        "every_sentence_counts": "failed",
        "scored": "passed",
        "named[a]": "passed",
        "named[b]": "failed",
        "filled[seven]": "passed",
        "whole[seven]": "passed",
    }
    assert outcome.json["cases"][1]["suite"] == "smoke"


def test_mistakes_in_python_cases_have_lines(project):
    project.write(
        "cases/a.py",
        """
        from aes import case

        @case
        def twice(s): s.when("hi").then("response should contain hi")

        @case(tag="x")
        def typo(s): s.when("hi").then("response should contain hi")

        @case
        def twice(s):
            s.when("hi")
            s.then("the answer shall rhyme")

        @case
        def raises(s):
            1 / 0
        """,
    )
    project.write("cases/b.py", "from aes import case\nimport nowhere\n")
    outcome = project.aes("validate")
    assert outcome.code == 2
    for expected in (
        'a.py:6: unknown key "tag"',
        'a.py:9: the id "twice" is already used at cases/a.py:3',
        'a.py:12: "then": no judge knows the sentence "the answer shall rhyme"',
        "a.py:16: the case raised",
        "b.py:2: importing the file failed",
    ):
        assert expected in outcome.err
