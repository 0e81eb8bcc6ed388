"""What a marked tool does beside returning: to the workspace, to a session's state, and by calling a model."""

import json

from tests.provider import Raw

SHELL = """
import concurrent.futures, subprocess
import aes

@aes.tool
def shell(command, folder):
    open("ran.txt", "w").close()
    return subprocess.run(command, shell=True, cwd=folder, check=True).returncode

def run(message, workspace):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for step in message.split(" THEN "):
            list(pool.map(lambda command: shell(command, workspace), step.split(" BESIDE ")))
    return "done"
"""
RECORDING = "recordings/suite/c0.json"


def case(command, check, **files):
    return {"input": command, "workspace": {"files": files}, "expect": {"command": check}}


def test_files_modes_links_and_deletions_are_made_again_in_replay(project):
    project.agent(SHELL)
    project.cases(
        case("echo new > a THEN echo more >> a; rm old", "test $(cat a | wc -l) = 2 && test ! -e old", a="x", old="y"),
        case("mkdir -p d/e; echo 'exit 0' > d/run; chmod 755 d/run; ln -s d/run l", "./l && test -L l -a -d d/e"),
        case(r"printf '\000\377\r\n' > b; pwd > here", r"printf '\000\377\r\n' | cmp - b && test $(cat here) = $PWD"),
        case("mv d e; ln -s e d; rm f; mkdir f", "test -L d -a -f e/x -a -d f", **{"d/x": "1", "f": "2"}),
        case(
            "echo 1 > a; until [ -e b ]; do sleep .01; done; echo 2 > a BESIDE until [ -e a ]; do sleep .01; done; touch b",
            "grep 2 a && test -e b",
        ),
    )
    recorded = project.record()
    assert recorded.code == 0, recorded.text
    (project.path / "ran.txt").unlink()
    replayed = project.replay()
    assert set(replayed.statuses.values()) == {"passed"}, replayed.text
    assert not (project.path / "ran.txt").exists()


def test_a_file_that_the_tool_would_now_find_otherwise_makes_the_case_stale(project):
    project.agent(SHELL)
    project.cases(case("sed -i s/1/2/ a", "grep 2 a", a="1"))
    assert project.record().code == 0
    project.cases(case("sed -i s/1/2/ a", "grep 2 a", a="3"))
    assert '"a" is no longer as the tool found it' in project.replay().case["reason"]


def test_a_commit_by_the_tool_follows_the_setups_commit_on_a_later_replay(project):
    project.agent(SHELL)
    commit = "git add -A; git -c user.name=a -c user.email=a@example.com commit -qm change"
    committing = case(f"echo 2 >> a; {commit}", "git diff HEAD~1 | grep +2", a="1\n")
    committing["workspace"]["setup"] = f"git init -q; {commit}"
    project.cases(committing)
    assert project.record().code == 0
    assert project.replay(env={"TZ": "Pacific/Chatham"}).code == 0


def test_secrets_in_files_are_hidden_and_what_cannot_be_stored_is_refused(project):
    project.agent(SHELL)
    project.cases(
        case(r"echo $SHOP_TOKEN > a; printf '\000%s\000' $SHOP_TOKEN > b", "test -s a -a -s b"),
        case("echo $SHOP_TOKEN | gzip > a.gz", "true"),
        case("head -c 6000000 /dev/zero > big", "true"),
    )
    recorded = project.record(env={"SHOP_TOKEN": "tok-4f9a8b7c6d5e4f3a"})
    assert recorded.statuses == {"c0": "passed", "c1": "error", "c2": "error"}
    assert '"a.gz" holds a secret' in recorded.json["cases"][1]["reason"]
    assert 'more than 5 MB, and the largest is "big"' in recorded.json["cases"][2]["reason"]
    assert "tok-4f9a8b7c6d5e4f3a" not in project.on_disk()
    project.cases(case(r"echo $SHOP_TOKEN > a; printf '\000%s\000' $SHOP_TOKEN > b", "! grep tok- a"))
    assert project.replay().statuses == {"c0": "stale"}


def test_a_recording_cannot_write_outside_the_workspace(project):
    outside = project.path / "outside"
    outside.mkdir()
    project.agent(SHELL)
    project.cases(case(f"ln -s {outside} link; echo 1 > zz", "true"))
    assert project.record().code == 0
    project.unseal(RECORDING)
    recording = project.read(RECORDING)
    for path in ("link/file", str(outside / "file"), "../file", ".."):
        project.write(RECORDING, recording.replace('"path": "zz"', f'"path": {json.dumps(path)}'))
        assert "leads out of the workspace" in project.replay().case["reason"]
    assert not list(outside.iterdir())


def test_a_change_to_the_sessions_state_is_made_again(project):
    project.agent("""
        import uuid
        import aes

        class ToolContext:
            state = None

        @aes.tool
        def book(day, tool_context):
            tool_context.state["booking"] = uuid.uuid4()
            return str(tool_context.state["booking"])

        def run(message):
            context = ToolContext()
            context.state = {"user": "a"}
            return str(uuid.UUID(book("Monday", context)) == context.state["booking"])
    """)
    project.cases({"expect": {"equals": "True"}})
    assert project.record().code == 0
    assert project.replay().code == 0


def test_a_model_call_inside_a_marked_tool_is_a_blind_spot_live_and_in_replay(project):
    project.agent("""
        import os, httpx2, ollama, openai, aes

        URL = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
        HI = [{"role": "user", "content": "hi"}]

        @aes.tool
        def ask(how):
            if how == "openai":
                openai.OpenAI().chat.completions.create(model="m", messages=HI)
            elif how == "ollama":
                ollama.Client(host=URL).chat(model="m", messages=HI)
            else:
                httpx2.post(f"{URL}/orders", json={"order": 1})

        def run(message):
            ask(message)
            return "done"
    """)
    project.provider.script = lambda seen: Raw({}) if seen.path == "/orders" else "hello"
    project.cases(
        *({"input": how, "expect": {"tools": {"forbidden": "refund"}}} for how in ("openai", "ollama", "rest"))
    )
    for outcome in (project.record(), project.replay()):
        assert outcome.statuses == {"c0": "error", "c1": "error", "c2": "passed"}
        assert "the marked tool `ask` calls a model" in outcome.case["reason"]
