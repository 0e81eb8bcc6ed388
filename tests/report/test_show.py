from tests.report.samples import ECHO, check, shop


def test_a_transcript_with_its_tool_calls_and_verdicts(project):
    shop(project)
    project.aes("run")
    assert (
        'user      for 8\ntool      book({"team": {"size": 9}, "day": "Monday"})\nresult    booked\n'
        'agent     Booked for 9.\n\nfailed    contains: expected "for 8", found "Booked for 9."\n\n'
        "printed   looking it up\n"
    ) in project.aes("show", "book").out
    older = project.aes("show", "suite/book", "--run", "old")
    assert older.code == 0
    assert "Booked for 8." in older.out


def test_every_trial_and_the_traceback(project):
    project.agent(ECHO)
    project.cases(check("boom", trials=2))
    project.aes("run")
    out = project.aes("show", "c0").out
    assert "Trial 2 of 2 error" in out
    assert 'File "agent.py", line 3' in out


def test_a_name_that_finds_no_one_case(project):
    project.agent(ECHO)
    project.cases(check("a", id="refund"))
    project.write("cases/other.yaml", project.read("cases/suite.yaml"))
    assert project.aes("show", "refund").code == 2
    project.aes("run")
    for name, remedy in [("refund", "other/refund, suite/refund"), ("refnd", 'Did you mean "refund"?')]:
        outcome = project.aes("show", name)
        assert outcome.code == 2
        assert remedy in outcome.err
