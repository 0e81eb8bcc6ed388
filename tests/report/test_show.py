from tests.report.samples import ECHO, SUPPORT, check, shop, support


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


def test_text_beside_a_tool_call_is_shown(project):
    support(project)
    assert 'model     Let me look.\ntool      lookup({"order": 7})\nresult ' in project.aes("show", "order").out


def test_requests_shows_what_is_new_in_each_call(project):
    support(project)
    assert "You help with orders." not in project.aes("show", "order").out
    out = project.aes("show", "order", "--requests").out
    assert "call 1    gpt-4o-mini, 10 tokens in, 5 out, $" in out
    assert (
        '          options   {"model": "gpt-4o-mini", "temperature": 0}\n'
        "          system    You help with orders.\n"
        "          offered   lookup: Finds an order.\n"
        '                    {"type": "object"}\n'
        "          user      Where is order 7?\n"
    ) in out
    assert (
        "          as before the options, system prompt and tools of call 1\n"
        "          as before the first message of call 1\n"
        "          assistant Let me look.\n"
        '          tool      lookup({"order": 7})\n'
        "          result    lookup: {"
    ) in out


def test_a_stale_trial_shows_the_request_that_changed(project):
    support(project)
    project.edit("agent.py", '"shipped"', '"lost"')
    assert project.replay().statuses == {"order": "stale"}
    out = project.aes("show", "order", "--requests").out
    _, found, changed = out.partition("call 2    ")
    assert found and '          result    lookup: {"status": "lost"' in changed


def test_a_refused_request_hides_what_its_recording_hid(project):
    project.agent(SUPPORT.replace('orders."', 'orders.\\nSign in with " + open("login.py").read()'))
    secret = project.write("login.py", "k9Qw27xLm4Zp81Rt").read_text()
    project.cases({"expect": {"contains": "echo"}})
    assert project.record(env={"SHOP_TOKEN": secret}).code == 0
    project.edit("agent.py", "You help", "You deal")
    outcome = project.replay()
    assert "Sign in with" in outcome.trial["transcript"]["system_prompts"][0]
    assert secret not in outcome.text + project.on_disk()


def test_requests_says_when_there_are_none(project):
    shop(project)
    assert "This trial has no request to show" in project.aes("show", "book", "--requests").out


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
