def test_what_is_recorded_replays_without_a_key(project):
    project.agent()
    project.cases({"expect": {"contains": "echo"}}, {"turns": ["a", "b"], "expect": {"equals": "echo: b"}})
    assert project.record().code == 0
    assert project.replay().statuses == {"c0": "passed", "c1": "passed"}
