"""Cases and rows that would be passed over, or misread, without a word."""

import pytest

ECHO = "def run(message): return message"
STRAYS = {
    "more.jsonl": '{"id": "a", "input": "hi", "expect": {"contains": "x"}}\n',
    "deep/more.ndjson": '\ufeff{"id":"a","turns":["hi"],"expect":{"contains":"x"}}\r\n',
    "more.csv": "Input;Expected answer\nhi;x\n",
    "more.tsv": "id\tinput\texpect\ra\thi\tx\r",
    "prompts.jsonl": '{"id": "a", "prompt": "hi", "expect": {"contains": "x"}}\n',
    "scripts.jsonl": '{"id": "a", "conversation": [{"content": "hi"}], "expected_behavior": ["Greets"]}\n',
    "more.toml": '[[cases]]\nid = "a"\ninput = "hi"\n[cases.expect]\ncontains = "x"\n',
    "more.yaml.txt": "cases:\n  - id: a\n    input: hi\n    expect: {contains: x}\n",
    "more.ymal": "- {id: a, input: hi, expect: {contains: x}}\n",
    "more": "cases:\n  - id: a\n    input: hi\n    expect: {contains: x}\n",
    "more.md": "---\nexpect: {contains: x}\n---\nhi\n",
}


def test_a_file_that_looks_like_cases_and_would_not_run_is_refused(project):
    project.agent(ECHO)
    project.cases({"expect": {"contains": "hi"}})
    for name, text in STRAYS.items():
        project.write(f"cases/{name}", text)
    outcome = project.aes("validate")
    assert outcome.code == 2
    assert [name for name in STRAYS if f"cases/{name}: this looks like cases" not in outcome.text] == []


def test_rows_in_use_and_other_files_are_not_refused(project):
    project.agent(ECHO)
    project.cases({"input": "{{input}}", "examples": "rows.csv", "expect": {"contains": "{{expected}}"}})
    files = {
        "rows.csv": "input,expected\nhi,hi\n",
        "own.csv": "input,expected\nhi,hi\n",
        "own.py": "import aes\nROWS = 'own.csv'\n@aes.case\ndef one(c): c.given('query', 'hi').expect(contains='hi')",
        "_drafts.jsonl": STRAYS["more.jsonl"],
        "suite.yaml.bak": STRAYS["more"],
        "labelled.jsonl": '{"input": "hi", "output": "ho", "label": true}',
        "README.md": f"# Cases\n\n```yaml\n{STRAYS['more']}```",
    }
    for name, text in files.items():
        project.write(f"cases/{name}", text)
    outcome = project.aes("validate")
    assert outcome.code == 0, outcome.text


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("rows.csv", "q\none\n<<<<<<< HEAD\ntwo\n=======\nthree\n>>>>>>> branch\n", 3),
        ("rows.csv", "<<<<<<< HEAD\nq\none\n=======\nq\ntwo\n>>>>>>> branch\n", 1),
        ("rows.csv", "q,note\r\none,a\r\n=======,\r\ntwo,b\r\n", 3),
        ("rows.tsv", "q\tnote\none\ta\n||||||| base\n", 3),
        ("rows.jsonl", '{"q": "one"}\n>>>>>>> 1a2b3c (A commit)\n', 2),
    ],
)
def test_a_table_with_conflict_markers_is_refused_with_the_line(project, name, text, line):
    project.agent(ECHO)
    project.cases({"input": "{{q}}", "examples": name, "expect": {"not_contains": "x"}})
    project.write(f"cases/{name}", text)
    outcome = project.aes("validate")
    assert outcome.code == 2
    assert f"{name}:{line}: this line is git's mark of a merge conflict" in outcome.text


def test_a_quoted_cell_may_hold_conflict_markers(project):
    project.agent(ECHO)
    project.cases({"input": "{{q}}", "examples": "rows.csv", "expect": {"contains": "======="}})
    project.write("cases/rows.csv", 'q\n"Resolve:\n<<<<<<< HEAD\na\n=======\nb\n>>>>>>> c"\n')
    assert project.live().code == 0


def test_a_cell_that_spells_a_list_forbids_each_of_its_items(project):
    project.agent("import aes\ndef run(message): return aes.Response('I cancel', tool_calls=[{'name': 'cancel'}])")
    cells = ['"[""refund"", ""cancel""]"', "\"['refund', 'cancel']\"", '"[“refund”, “cancel”]"', '"[""cancel""]"']
    project.write("cases/rows.csv", "id,banned\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells)))
    expects = [
        {"tools": {"forbidden": "{{banned}}"}},
        {"tools": {"forbidden": ["delete", "{{banned}}"]}},
        {"not_contains": "{{banned}}"},
    ]
    project.cases(*({"examples": "rows.csv", "expect": expect} for expect in expects))
    assert list(project.live().statuses.values()) == ["failed"] * 12
