import json

from aes.data import jsonpath
from tests.project import public_data


def test_a_path_is_right_or_refused_on_the_rfc_9535_suite():
    right = 0
    for case in json.loads(public_data("data/jsonpath/cts.json").read_text(encoding="utf-8"))["tests"]:
        try:
            jsonpath.compiled(case["selector"])
        except ValueError as error:
            assert "Use names" in str(error) or "Write plain names" in str(error)
            continue
        assert not case.get("invalid_selector"), case["name"]
        found = json.dumps(jsonpath.find(case["selector"], case["document"]))
        assert found in map(json.dumps, case.get("results", [case.get("result")])), case["name"]
        right += 1
    assert right >= 200
