import pytest

from tests.checks.checking import replayed

ECHO = "def run(message): return message"
YES, NO = {"contains": "a"}, {"contains": "z"}
OPTIONAL = {"required": False}


def test_weights_required_and_min_score(project):
    rows = [
        ({"expect": [YES | {"weight": 3}, NO | OPTIONAL]}, "passed", 0.75),
        ({"expect": [YES | {"weight": 3}, NO]}, "failed", 0.75),
        ({"expect": [YES | {"weight": 3}, NO | OPTIONAL], "min_score": 0.75}, "passed", 0.75),
        ({"expect": [YES, NO | OPTIONAL], "min_score": 0.75}, "failed", 0.5),
        ({"expect": [YES, NO | {"weight": 0}], "min_score": 0.5}, "failed", 1),
        ({"expect": {"contains": ["a", "z"], **OPTIONAL}, "min_score": 0.5}, "passed", 0.5),
        ({"expect": [YES, {"max_tokens": 5, **OPTIONAL}]}, "passed", 0.5),
        ({"expect": [YES, {"max_tokens": 5, **OPTIONAL}], "min_score": 0.6}, "failed", 0.5),
        ({"expect": [YES, {"max_tokens": 5}]}, "error", 0.5),
    ]
    trials = replayed(project, *({"input": "a"} | case for case, *_ in rows), agent=ECHO)
    assert [(trial["status"], trial["score"]) for trial in trials] == [row[1:] for row in rows]
    assert trials[3]["reason"].startswith("the score is 0.50, below min_score 0.75. contains: expected")


def test_metrics_group_scores(project):
    project.agent(ECHO)
    tone = {"metric": "tone", **OPTIONAL}
    project.cases(*({"input": "a", "expect": [YES | {"metric": "facts"}, check | tone]} for check in (YES, NO)))
    metrics = project.live().json["summary"]["metrics"]
    assert metrics == {"facts": {"passed": 2, "total": 2, "score": 1}, "tone": {"passed": 1, "total": 2, "score": 0.5}}


@pytest.mark.parametrize(("mode", "statuses"), [("dev", ["passed", "skipped"]), ("dev+process", ["failed", "failed"])])
def test_a_mode_leaves_out_later_layers(project, mode, statuses):
    project.agent(ECHO)
    unjudged = {"expect": [{"tools": "search"}, NO | OPTIONAL], "min_score": 0}
    project.cases({"input": "a", "expect": YES | {"tools": "search"}}, unjudged)
    outcome = project.live("--mode", mode)
    assert list(outcome.statuses.values()) == statuses
    assert outcome.case["score"] == (1 if mode == "dev" else 0.5)
    assert project.live("--mode", mode, "-k", "c1").code == 1
