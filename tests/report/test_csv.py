import csv

ANSWERS = ['=HYPERLINK("x")', " +1", "@me", "-2", 'two\nlines, "café"', "\x1b[31mred", "word " * 20_000]


def test_a_row_for_each_trial_whose_text_no_spreadsheet_runs(project):
    project.agent(f"def run(number):\n    return {ANSWERS!r}[number]\n")
    cases = ({"input": number, "expect": {"contains": "café"}} for number in range(len(ANSWERS)))
    project.cases(*cases, {"skip": "later", "expect": {"contains": "x"}})
    for _ in range(2):  # Its own file may be replaced.
        assert project.live("--trials", "2", "-o", "results.csv").code == 1
    with (project.path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, strict=True))
    assert [(row["id"], row["trial"]) for row in rows[:3]] == [("c0", "1"), ("c0", "2"), ("c1", "1")]
    assert all(None not in row and None not in row.values() for row in rows)
    outputs = [row["output"] for row in rows[:-1:2]]
    assert outputs[:6] == [*(f"'{answer}" for answer in ANSWERS[:4]), ANSWERS[4], r"\x1b[31mred"]
    assert len(outputs[6]) < 32_767
    assert [(row["status"], row["is_red"]) for row in rows[7:9]] == [("failed", "True"), ("passed", "False")]
    assert (len(rows), rows[-1]["status"], rows[-1]["reason"]) == (15, "skipped", "later")


def test_a_report_never_replaces_a_suites_rows(project):
    project.agent("def run(message):\n    return message\n")
    project.write("rows.csv", "word\nhi\n")
    project.cases({"input": "{{word}}", "expect": {"contains": "hi"}, "examples": "rows.csv"})
    assert project.live("-o", "rows.csv").code == 2
    assert project.read("rows.csv") == "word\nhi\n"
