import json

from tests.checks.checking import assert_verdicts

P, F = "passed", "failed"
ORDER = json.dumps(
    {
        "id": 1,
        "note": None,
        "a.b": 2,
        "café": 3,
        "to": {"zip": "010"},
        "items": [{"n": "x", "p": 5}, {"n": "y", "p": 20}],
    }
)


def test_json_path(project):
    rows = [
        ({"id": 1.0, "note": None, "a.b": 2, "to.zip": "010", "items.0.n": "x", "items[1].p": 20}, P, ""),
        ({"$.café": 3, "$['a.b']": 2, "$.items[-1].n": "y", "$..zip": "010"}, P, ""),
        ({"$.items[*].p": [5, 20], "$.items[?(@.p > 10)].n": "y", "$.items[?(@.p > 99)]": []}, P, ""),
        ({"gone": {"$exists": False}, "note": {"$exists": True}, "items": {"$contains": {"n": "y"}}}, P, ""),
        ({"$.items[*].p": {"$min": 5, "$max": 20}, "to.zip": {"$regex": "^0"}}, P, ""),
        ({"id": True, "note": None}, F, "expected id to be true, found 1", 0.5),
        ({"id": "1"}, F, 'expected id to be "1", found 1'),
        ({"gone": None}, F, "expected gone to be null, found it missing"),
        ({"$.gone": []}, F, "found it missing"),
        ({"$.id": [1]}, F, "expected $.id to be [1], found 1"),
        ({"note": {"$exists": False}}, F, "expected note to be missing, found null"),
        ({"$.items[*].p": 5}, F, "expected $.items[*].p to be 5, found 20"),
        ({"$.items[*].q": {"$max": 1}}, F, "found it missing"),
        ({"to": {}}, F, "expected no to.zip"),
    ]
    assert_verdicts(
        project,
        [
            *((ORDER, {"json_path": paths}, *rest) for paths, *rest in rows),
            (f"Run:\n```sh\nls\n```\nHere:\r\n```JSON\r\n{ORDER}\r\n```\nBye", {"json_path": {"id": 1}}, P, ""),
            ('```{"id": 1}```', {"json_path": {"id": 1}}, P, ""),
            ('```json\n{"id": "```"}\n```', {"json_path": {"id": "```"}}, P, ""),
            ('```json\n{"id": 1}\n```\nNo:\n```json\n{"id": 2\n```', {"json_path": {"id": 1}}, F, "expected JSON"),
            ('{"id": NaN}', {"json_path": {"gone": {"$exists": False}}}, F, "expected JSON"),
            ({"response": {"output": {"id": 1}}}, {"json_path": {"id": 1}}, P, ""),
        ],
    )


def test_json_schema_and_state(project):
    schema = {"$defs": {"n": {"type": "integer"}}, "properties": {"id": {"$ref": "#/$defs/n"}}, "required": ["id"]}
    project.write("order.json", json.dumps(schema))
    done = {"response": {"output": "ok", "state": {"cart": {"total": 3}, "changed": ["a.py"]}}}
    assert_verdicts(
        project,
        [
            (ORDER, {"json_schema": schema}, P, ""),
            ('{"id": true}', {"json_schema": "order.json"}, F, "at $.id, True is not of type 'integer'"),
            ("{}", {"json_schema": schema}, F, "'id' is a required property"),
            ("Sure!", {"json_schema": schema}, F, 'expected JSON, found "Sure!"'),
            ('"soon"', {"json_schema": {"format": "date-time"}}, F, "is not a 'date-time'"),
            (done, {"state": {"cart.total": 3, "changed": ["a.py"]}}, P, ""),
            (done, {"state": {"cart.total": 4}}, F, "expected cart.total to be 4, found 3"),
            ("ok", {"state": {"gone": {"$exists": False}}}, F, "found none"),
        ],
    )
