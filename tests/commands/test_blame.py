"""`aes blame` names the changed lines that make a case fail, and nothing where it has no proof."""

import json

import pytest

from tests.provider import Say
from tests.rule_model import Shop

pytestmark = pytest.mark.slow

AGENT = '''
import json, os, urllib.request

PROMPT = """Be polite.
Never refund sales.
Sign with your name."""

def ask(message):
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": message}]
    body = json.dumps({"model": "gpt-4o-mini", "messages": messages}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"})) as reply:
        return json.load(reply)["choices"][0]["message"]

def run(message):
    answer = ask(message)["content"]
    return answer
'''


@pytest.fixture
def shop(project):
    shop = Shop(project)
    shop.cases("sales")
    return shop


def blame(project, *args, **options):
    return project.aes("blame", "sales", "--format", "json", *args, **options)


def named(outcome):
    assert outcome.code == 0, outcome.text
    return [(each["file"], each["line"], each["removed"], each["added"]) for each in outcome.json["culprits"]]


def test_the_command_that_a_red_recording_prints_names_the_dropped_line_among_reworded_ones(project, shop):
    shop.first_day()
    since = shop.git("rev-parse", "--short=7", "HEAD").strip()
    project.write("policy.md", "Be very polite.\nNever refund gifts!\nNever refund food!\nNever refund tickets!\n")
    red = project.aes("record", "-o", ".aes/red.md")
    assert "aes blame suite/sales" in red.out and "aes blame suite/sales" in project.read(".aes/red.md")
    shop.commit()
    outcome = project.aes("blame", "suite/sales", "-o", ".aes/b.json", "-o", ".aes/b.html")
    assert outcome.code == 0 and outcome.out.startswith(f"Searching 5 changes since {since}: about")
    assert "policy.md:2  - Never refund sales.\n" in outcome.out and "because of 1 of 5 changes." in outcome.out
    assert "With it: 0 of " in outcome.out and "Never refund sales." in project.read(".aes/b.html")
    assert not shop.git("status", "--porcelain")

    limited = blame(project, "--max-cost", "0.00001")
    assert (limited.code, limited.json["culprits"]) == (1, []) and limited.json["trials"] < 6


def test_a_committed_bug_is_blamed_offline_though_the_prompt_changed_and_parts_do_not_run(project, shop):
    project.agent(AGENT)
    shop.first_day()
    project.edit(
        "agent.py", "    return answer", "    answer = tidy(answer)\n    answer = answer[8:]\n    return answer"
    )
    project.edit("agent.py", "import json", "from texts import tidy\nimport json")
    project.write("texts.py", "def tidy(text):\n    return text.strip()\n")
    shop.commit()
    culprits = [("agent.py", 18, [], ["    answer = answer[8:]"])]
    assert named(blame(project, offline=True)) == culprits
    project.edit("agent.py", "Be polite.", "Be kind.")
    assert named(blame(project, offline=True)) == culprits


def test_either_of_two_causes_is_named_and_so_are_two_that_harm_only_together(project, shop):
    project.agent(AGENT.replace("return answer", "return answer[A * B :][C:]") + "A = 0\nB = 0\nC = 0\nD = 0\n")
    shop.first_day()
    for name in "ABCD":
        project.edit("agent.py", f"{name} = 0", f"{name} = 3")
    assert sorted(added for *_, added in named(blame(project, offline=True))) == [["A = 3"], ["B = 3"], ["C = 3"]]


def test_nothing_is_blamed_without_a_fall_from_the_old_version(project, shop):
    project.agent(AGENT)
    shop.first_day()
    assert "nothing changed since" in project.aes("blame", "sales", offline=True).out
    project.edit("cases/suite.yaml", "Refused", "Declined")
    assert "the old version fails too" in project.aes("blame", "sales", offline=True).out
    shop.cases("sales")
    project.edit("agent.py", "Be polite.", "Be kind.")
    steady = project.aes("blame", "sales")
    assert steady.code == 1 and "does not fail reliably" in steady.out
    shop.model.ignores.add("sales")
    assert "the old version fails too" in project.aes("blame", "sales").out
    assert 'Did you mean "sales"?' in project.aes("blame", "sale").err
    assert project.aes("blame", "sales", "--since", "nowhere").code == 2


def test_a_marked_tool_does_not_run_and_the_old_takes_answer_for_it(project, shop, provider, tmp_path_factory):
    ran = tmp_path_factory.mktemp("outside") / "ran"
    tools = f"""
import aes

@aes.tool
def act(what):
    open({str(ran)!r}, "a").write(what)
    return what

def run(message):
    return act(json.loads(ask(message)["tool_calls"][0]["function"]["arguments"])["what"])
"""
    project.agent(AGENT + tools)
    provider.script = lambda seen: Say(calls=[("act", {"what": shop.model(seen).partition(".")[0]})])
    shop.first_day()
    project.edit("agent.py", "Be polite.\nNever refund sales.", "Be kind.")
    assert project.record().code == 1
    ran.unlink()
    assert named(blame(project)) == [("agent.py", 4, ["Never refund sales."], [])]
    assert not ran.exists()


def test_a_cancelled_search_leaves_no_copy_of_the_project(shop, project, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("temporary")
    project.agent(
        AGENT + "\nimport subprocess\ndef run(message, run=run): return subprocess.run('true') and run(message)"
    )
    shop.first_day()
    assert project.record("--all", env={"TMPDIR": str(temporary)}).code == 0
    project.edit("agent.py", "Never refund sales.\n", "")
    process = project.start("blame", "sales", env={"TMPDIR": str(temporary)})
    project.provider.script = lambda seen: process.terminate() or "Refunded."
    process.communicate(timeout=100)
    assert (process.returncode, list(temporary.iterdir())) == (130, [])


def answers_in_json_if_asked(seen):
    system = seen.body["messages"][0]["content"]
    answer = "Refused" if "Never refund" in system else "Refunded"
    return json.dumps({"answer": answer}) if "JSON" in system else answer


def test_a_prompt_and_its_parser_that_change_together_are_not_blamed_for_the_old_answers(project, shop):
    project.agent(AGENT)
    project.provider.script = answers_in_json_if_asked
    shop.first_day()
    project.edit("agent.py", "Be polite.", "Answer in JSON.")
    project.edit("agent.py", "return answer", 'return json.loads(answer)["answer"]')
    harmless = blame(project)
    assert (harmless.code, harmless.json["culprits"]) == (1, [])
    project.edit("agent.py", "Never refund sales.\n", "")
    assert [removed for _, _, removed, _ in named(blame(project))] == [["Never refund sales."]]


def test_a_crash_beside_a_harmless_prompt_edit_is_blamed_alone(project, shop):
    project.agent(AGENT)
    shop.first_day()
    project.edit("agent.py", "Be polite.", "Be kind.")
    project.edit("agent.py", "return answer", "return answer.txt")
    calls = len(project.provider.seen)
    for options in ({"offline": True}, {}):
        assert [added for *_, added in named(blame(project, **options))] == [["    return answer.txt"]]
    assert len(project.provider.seen) == calls + 2
