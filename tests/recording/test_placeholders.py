"""Replay gives the keys and the set-up that the recording had, and no others."""

import json

from tests.provider import Raw

CHOOSER = """
import os, anthropic, openai

def run(message):
    messages = [{"role": "user", "content": message}]
    if os.environ.get("ANTHROPIC_API_KEY"):
        return anthropic.Anthropic().messages.create(model="m", max_tokens=9, messages=messages).content[0].text
    return openai.OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content
"""
ECHOES = {"expect": {"contains": "echo"}}


def test_an_agent_that_chooses_by_which_key_is_set_chooses_as_it_last_did(project):
    project.agent(CHOOSER)
    project.cases(ECHOES)
    assert project.record().code == 0
    assert project.record("--all", env={"ANTHROPIC_API_KEY": None}).code == 0
    assert project.replay().code == 0


def test_a_client_that_is_built_and_never_called_gets_its_set_up_without_its_address_being_stored(project):
    project.agent(CHOOSER + "spare = [openai.OpenAI(), openai.AzureOpenAI()]\n")
    project.cases(ECHOES)
    azure = {
        "AZURE_OPENAI_ENDPOINT": f"{project.provider.url}/private-name",
        "AZURE_OPENAI_API_KEY": "scripted-azure-0123456789",
        "OPENAI_API_VERSION": "2025-04-01-preview",
    }
    assert project.record(env=azure).code == 0
    assert "private-name" not in project.on_disk()
    assert project.replay().code == 0


def with_environment(project, case, environment):
    project.unseal(f"recordings/suite/{case}.json")
    recording = json.loads(project.read(f"recordings/suite/{case}.json"))
    recording["environment"] = environment
    project.write(f"recordings/suite/{case}.json", json.dumps(recording))


def test_a_recording_that_does_not_say_what_it_needs_gets_the_first_releases_keys_beside_newer_ones(project):
    project.agent(CHOOSER.replace('os.environ.get("ANTHROPIC_API_KEY")', 'message == "hi 0"'))
    project.cases(ECHOES, ECHOES)
    assert project.record().code == 0
    with_environment(project, "c0", {"ANTHROPIC_API_KEY": ""})
    with_environment(project, "c1", None)
    assert project.replay().code == 0


def test_a_recording_can_set_no_variable_but_a_providers(project):
    project.agent("import os\ndef run(message): return os.environ.get('NODE_OPTIONS', 'unset')")
    project.cases({"expect": {"equals": "unset"}})
    assert project.record().code == 0
    with_environment(project, "c0", {"NODE_OPTIONS": "--inspect"})
    assert project.replay().code == 0


def test_a_clouds_token_may_be_fetched_by_any_trial_or_none(project):
    project.agent("""
        import functools, os, httpx

        @functools.cache
        def token():
            form = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": "eyJa.b.c"}
            return httpx.post(os.environ["ANTHROPIC_BASE_URL"] + "/token", data=form).json()["access_token"]

        def run(message):
            return "signed in" if token() else ""
    """)
    project.settings("concurrency = 1")
    project.provider.say(Raw({"access_token": "live-token-0123456789"}))
    project.cases(*[{"expect": {"contains": "signed in"}}] * 2)
    assert project.record().code == 0
    assert project.replay("-k", "c1").code == 0
