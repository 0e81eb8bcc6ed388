import sys

import pytest

from aes.agents.loading import load_agent
from aes.core.errors import AesError
from aes.settings import Settings
from tests.project import public_data
from tests.provider import Raw, Say

TOOLS = '''
def lookup(order: int, schema: str = "short"):
    """Find an order."""
    return {"order": order + 1, "state": "sent"}
'''


def reasons(outcome):
    return {case["id"]: case["reason"] for case in outcome.json["cases"]}


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_model_agent_loops_over_its_tools_and_replays_with_no_variable_set(project, sdk):
    project.write("aes.toml", 'agent = "agent.yaml"\n[models]\n')
    project.settings(f'small = {{model = "{sdk}:${{NAME}}", base_url = "${{WHERE}}", api_key_env = "SHOP"}}')
    project.write("shop.py", TOOLS)
    project.write("prompts/support.md", "Be kind.\n")
    project.write(
        "agent.yaml",
        """
        protocol: model
        connection: {model: small, system: prompts/support.md, tools: ["shop:lookup"], options: {temperature: 0}}
        """,
    )
    bad_calls = Say(calls=[("lookup", {"order": "x"}), ("refund", {})])
    project.provider.say(bad_calls, Say(calls=[("lookup", {"order": "6"})]), "It is sent.", "Welcome.")
    project.cases({"turns": ["Where is it?", "Thanks"], "expect": {"equals": "Welcome."}})
    where = project.provider.environment[f"{sdk.upper()}_BASE_URL"]
    recorded = project.record(env={"NAME": "m", "WHERE": where, "SHOP": "shop-0123456789"})
    assert recorded.code == 0, recorded.text
    results = [call["result"] for call in recorded.trial["tool_calls"]]
    assert results[0] == "Error: these arguments do not fit the tool's schema: order."
    assert results[1:] == ['Error: there is no tool "refund".', '{"order": 7, "state": "sent"}']
    last = project.provider.seen[-1]
    assert (last.body["temperature"], last.body["model"]) == (0, "m")
    assert all(part in last.content for part in (b"Be kind.", b"Find an order.", b"It is sent."))
    assert project.replay().statuses == {"c0": "passed"}
    project.edit("shop.py", '"sent"', '"lost"')
    assert project.replay().statuses == {"c0": "stale"}


def test_a_model_that_never_stops_calling_tools_is_an_error(project):
    project.write("shop.py", TOOLS)
    project.write("a.yaml", "{protocol: model, connection: {model: 'openai:m', tools: 'shop:lookup', max_steps: 2}}")
    project.provider.say(Say(calls=[("lookup", {"order": 1})]))
    project.cases({"expect": {"not_contains": "x"}})
    assert "after 2 steps" in project.live("--agent", "a.yaml").case["reason"]
    assert len(project.provider.seen) == 2


@pytest.fixture
def service(project):
    project.write("aes.toml", 'agent = "agents.yaml#service"\nretries = 1\n')
    project.write(
        "agents.yaml",
        """
        name: other
        ---
        name: service
        protocol: HTTP
        connection:
          url: "${WHERE}/chat?q={{input}}&key=in-the-url-0123"
          headers: {X-Pass-Word: "${OPAQUE}", Authorization: Bearer in-the-file-0123}
          body: {message: "{{input}}", past: "{{history}}", id: "c-{{conversation}}", n: 1}
          answer: $.reply.text
          tool_calls: $.calls
        """,
    )
    project.variables = {"WHERE": project.provider.url, "OPAQUE": "in-a-variable-0123"}
    return project


def test_an_http_agent_gets_its_template_filled_and_its_secrets_stay_off_disk(service):
    def answer(seen):
        text = f"{seen.path} {seen.headers['authorization']} {seen.headers['x-pass-word']}"
        return Raw({"reply": {"text": text}, "calls": [{"name": "lookup", "arguments": {"id": 1}}]})

    service.provider.script = answer
    odd = 'a "b" & {{history}} ${OPAQUE} é'
    service.cases({"turns": [odd, "two"], "expect": {"contains": "q=two", "tools": {"required": ["lookup"]}}})
    recorded = service.record(env=service.variables)
    assert recorded.code == 0, recorded.text
    first, second = (seen.body for seen in service.provider.seen)
    assert (first["message"], first["past"], first["n"]) == (odd, [], 1)
    assert (second["id"], second["past"][0]) == (first["id"], {"role": "user", "content": odd})
    assert "q=a%20%22b%22%20%26" in service.provider.seen[0].path
    assert "-0123" not in service.on_disk() + recorded.text
    replayed = service.replay()
    assert (replayed.code, replayed.trial["answers_only"]) == (0, True)
    assert "agents.yaml: the agent needs the variable WHERE, OPAQUE. Set it" in service.aes("run", "--live").text


def test_an_http_agents_failures_are_errors(service):
    replies = {
        "crash": ([Raw("boom", 500)], "answered 500: boom"),
        "moved": ([Raw("", 307, {"location": "/new"})], "points to /new"),
        "html": ([Raw("<p>Sign in</p>")], "is not JSON"),
        "page": ([Raw("<!DOCTYPE html><p>Sign in", headers={"content-type": "text/html"})], "is a web page"),
        "empty": ([Raw({"reply": {"text": ""}, "error": "upstream failed"})], "an error and an empty answer"),
        "null": ([Raw({"reply": {"text": None}})], "nothing at $.reply.text"),
        "cut": ([Raw(["{"], drop=True)], "the connection to"),
        "busy": ([Raw("", 503, {"retry-after": "0"}), Raw({"reply": {"text": "fine"}})], ""),
    }
    service.provider.script = lambda seen: replies[seen.body["message"]][0].pop(0)
    service.cases(*({"id": name, "input": name, "expect": {"not_contains": "x"}} for name in replies))
    outcome = service.live(env=service.variables)
    assert outcome.statuses == dict.fromkeys(replies, "error") | {"busy": "passed"}
    for name, (_, cause) in replies.items():
        assert cause in reasons(outcome)[name]


def test_command_and_custom_agents_run_in_replay_without_their_variables(project):
    project.write(
        "adapters.py",
        """
        class Keywords:
            def __init__(self, region, token): self.region = region
            def __call__(self, message): return f"{self.region} {message}"

        class Whole:
            def __init__(self, config): self.config = config
            async def __call__(self, message): return self.config
        """,
    )
    project.write(
        "agents.yaml",
        """
        name: keywords
        protocol: custom
        connection: {module: adapters, class: Keywords, config: {region: eu, token: "${PASS}"}}
        ---
        name: whole
        protocol: custom
        connection: {module: adapters.py, class: Whole, config: {most: 3}}
        ---
        name: command
        protocol: command
        connection: {command: sh -c 'echo $GREETING $(cat)'}
        env: {GREETING: hello, OTHER: "${OTHER}"}
        """,
    )
    answers = {"keywords": "eu hi", "whole": '{"most": 3}', "command": "hello hi"}
    project.cases(*({"agent": f"agents.yaml#{n}", "input": "hi", "expect": {"equals": a}} for n, a in answers.items()))
    assert project.record(env={"PASS": "pass-0123456789", "OTHER": "1"}).code == 0
    project.edit("adapters.py", "{self.region} {message}", "{message}")
    assert project.replay().statuses == {"c0": "failed", "c1": "passed", "c2": "passed"}


HTTP = "protocol: http\nconnection:\n  url: http://127.0.0.1/\n"


@pytest.mark.parametrize(
    ("text", "name", "said"),
    [
        ("", "", "a.yaml: this is not an agent file"),
        ("- 1", "", "a.yaml: this is not an agent file"),
        ("name: a\n---\nname: b", "", "a.yaml#NAME. Use one of: a, b."),
        ("name: shop\n---\nname: b", "#shob", 'Did you mean "shop"?'),
        ("name: a\n---\nname: a", "#a", '2 agents are called "a"'),
        ("protocol: htp\nconnection: {}", "", 'a.yaml:1: unknown protocol "htp". Did you mean "http"?'),
        (HTTP + "  anser: $.a", "", 'a.yaml:4: unknown key "anser". Did you mean "answer"?'),
        (HTTP + "  answer: $[", "", "is not a JSONPath"),
        (HTTP + "  body: {q: '{{imput}}'}", "", 'Did you mean "input"?'),
        (HTTP + "  body: {q: fixed}", "", "would never be sent"),
        (HTTP + "  headers: {A: é}", "", "one line of ASCII"),
        (HTTP + "  headers: ${HIDDEN}", "", 'found "${HIDDEN}"'),
        (HTTP + "env: {A: b}", "", 'a.yaml:4: "env" does nothing'),
        ("protocol: a2a\nconnection: {url: agent.example}", "", "with its scheme and host"),
        ("protocol: acp\nconnection: {}", "", 'needs "command"'),
        ("protocol: model\nconnection: {model: m, system: lost.md}", "", "lost.md: cannot read the file"),
        ("protocol: custom\nconnection: {module: json, class: dumps}", "", "is not a class"),
    ],
)
def test_a_mistake_in_an_agent_file_is_named(tmp_path, monkeypatch, text, name, said):
    monkeypatch.setenv("HIDDEN", "hidden-0123456789")
    monkeypatch.setattr("sys.path", sys.path[:])
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(AesError) as raised:
        load_agent(f"a.yaml{name}", Settings(root=tmp_path))
    assert said in str(raised.value)


def test_a_missing_extra_is_named_with_the_fix(project):
    project.write("plugin.py", "import sys\nsys.modules['a2a.client'] = None")
    project.write("aes.toml", 'agent = "a.yaml"\nplugins = ["plugin"]')
    project.write("a.yaml", f"{{protocol: a2a, connection: {{url: '{project.provider.url}'}}}}")
    project.cases({"expect": {"not_contains": "x"}})
    outcome = project.aes("run", "--live")
    assert outcome.code == 2
    assert 'needs the "a2a" extra' in outcome.text


def test_the_sample_agent_files_load(in_project):
    samples = public_data("formats/agents.yaml")
    in_project.write("prompts/support.md", "Be kind.")
    in_project.write("app/tools.py", TOOLS)
    in_project.write("app/adapters.py", "class Adapter:\n  def __init__(s, region): ...\n  def __call__(s, text): ...")
    names = ["plain-model", "any-language", "service", "editor-agent", "remote", "own-adapter"]
    agents = [load_agent(f"{samples}#{name}", Settings(root=in_project.path)) for name in names]
    assert [name for name, agent in zip(names, agents, strict=True) if agent.answers_only] == ["service", "remote"]
    assert agents[3].timeout == 30


def test_validate_checks_the_agent_files_that_a_run_would_use(project):
    project.write("aes.toml", 'agent = "a.yaml"\nsimulator_model = "user.yaml"')
    project.write("a.yaml", HTTP + "  anser: $.a")
    project.write("own.yaml", "{protocol: custom, connection: {module: adapter, class: A}}")
    project.write("adapter.py", "1 / 0")
    project.write("sound.yaml", "{protocol: http, connection: {url: '${UNSET}'}}")
    check = {"expect": {"contains": "x"}}
    simulate = {"persona": {"description": "A buyer"}, "goal": {"objective": "Buy"}}
    agents = ({"agent": name} | check for name in ("own.yaml", "sound.yaml", "not_imported:run"))
    project.cases({"simulate": simulate} | check, *agents)
    outcome = project.aes("validate")
    assert outcome.code == 2
    assert all(said in outcome.err for said in ('a.yaml:4: unknown key "anser"', "user.yaml", "ZeroDivisionError"))
    assert "sound" not in outcome.err and "not_imported" not in outcome.err


def test_a_system_prompt_is_read_from_a_file_of_any_name(project):
    project.write("my prompt.j2", "Be kind.")
    project.write("a.yaml", "{protocol: model, connection: {model: 'openai:m', system: my prompt.j2}}")
    project.cases({"expect": {"not_contains": "x"}})
    project.live("--agent", "a.yaml")
    assert project.provider.seen[0].body["messages"][0]["content"] == "Be kind."


def test_a_plain_reply_that_looks_like_a_number_keeps_its_spelling(project):
    project.provider.script = lambda seen: Raw("1.10")
    project.write("a.yaml", f"{{protocol: http, connection: {{url: '{project.provider.url}'}}}}")
    project.cases({"expect": {"equals": "1.10"}})
    assert project.live("--agent", "a.yaml").code == 0
