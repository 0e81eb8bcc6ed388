import json

from aes import providers


def request(session="1", system="Linux 6.1", folder="-tmp-a", prompt="Be brief.", user=None):
    environment = f"# Environment\n - Shell: bash\n - OS Version: {system}\n"
    body = {
        "model": "claude-haiku-4-5",
        "system": f"{prompt} Notes are in /home/me/.claude/projects/{folder}/memory.",
        "messages": [{"role": "user", "content": environment}],
        "metadata": {"user_id": user or json.dumps({"device_id": session, "session_id": session})},
    }
    return providers.comparable_body("anthropic-messages", body)


def test_the_session_and_the_machine_do_not_count():
    assert request() == request(session="2", system="Darwin 25", folder="-tmp-b")


def test_the_prompt_still_counts():
    assert request() != request(prompt="Be kind.")


def test_nothing_is_forgiven_for_another_client():
    assert request(user="ann") != request(user="ann", system="Darwin 25")
