import json

import pytest

from aes.core import jsonpath
from tests.project import public_data
from tests.provider import Raw


def test_a_path_is_right_or_refused_on_the_rfc_9535_suite():
    right = 0
    for case in json.loads(public_data("data/jsonpath/cts.json").read_text(encoding="utf-8"))["tests"]:
        if not case["selector"].startswith("$"):  # To aes, that is a plain name.
            continue
        try:
            jsonpath.validate(case["selector"])
        except ValueError as error:
            assert "Use names" in str(error) or "Write plain names" in str(error)
            continue
        assert not case.get("invalid_selector"), case["name"]
        found = json.dumps(jsonpath.find(case["selector"], case["document"]))
        assert found in map(json.dumps, case.get("results", [case.get("result")])), case["name"]
        right += 1
    assert right >= 200


DATA = {"café": 1, "where": 2, "a-b": 3, "true": 4, "items": [{"n": 1}, {"n": 20}], "by": {"x": {"n": 30}}}


@pytest.mark.parametrize(
    ("path", "values"),
    [
        ("$.café", [1]),
        ("$.where", [2]),
        ("$.a-b", [3]),
        ("$.true", [4]),
        ("$.items[-1].n", [20]),
        ("$.items[?(@.n > 10)]", [{"n": 20}]),
        ("$.by[?(@.n > 10)]", [{"n": 30}]),
        ("$..n", [1, 20, 30]),
    ],
)
def test_a_path_that_a_check_accepts_means_the_same_to_ignore_and_to_an_http_agent(path, values):
    assert jsonpath.find(jsonpath.validate(path), DATA) == values
    assert jsonpath.find(jsonpath.validate(path, lenient=True), DATA, lenient=True) == values
    assert [holder[key] for holder, key in jsonpath.places(path, DATA)] == values


@pytest.mark.parametrize(
    ("path", "values"),
    [("items[*].n", [1, 20]), ("items[-1].n", [20]), ("$.items.`len`", [2]), ("$.items[?(n = 1)].n", [1])],
)
def test_a_path_that_only_the_library_reads_still_works_where_it_is_lenient(path, values):
    assert jsonpath.find(jsonpath.validate(path, lenient=True), DATA, lenient=True) == values


def test_ignore_and_an_http_agents_file_take_a_name_that_the_library_refuses(project):
    project.settings('ignore = ["$.café"]')
    connection = {"url": project.provider.url, "answer": "where.0", "tool_calls": "$.café"}
    project.write("bot.yaml", json.dumps({"protocol": "http", "connection": connection}))
    project.provider.script = lambda seen: Raw({"where": ["here"], "café": []})
    project.cases({"agent": "bot.yaml", "expect": {"equals": "here"}})
    assert project.live().code == 0
