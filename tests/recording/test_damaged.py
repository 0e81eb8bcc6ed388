"""Recordings that are JSON of the right shape, and still cannot be served."""

import json
from pathlib import Path

import pytest

from aes.recording.file import DamagedRecording, parse_recording


def parse(take=(), exchange=(), reply=()):
    exchanges = [{"request": {"url": "http://127.0.0.1/"}, "reply": {"status": 200, **dict(reply)}, **dict(exchange)}]
    return parse_recording(json.dumps({"format": 1, "takes": [{"exchanges": exchanges, **dict(take)}]}), Path("r.json"))


@pytest.mark.parametrize(
    "damage",
    [
        {"reply": {"layout": "A"}},
        {"reply": {"layout": " "}},
        {"reply": {"base64": "A"}},
        {"exchange": {"at": "x"}},
        {"take": {"at": "\ud800"}},
        {"take": {"since": "x"}},
    ],
)
def test_it_is_refused_when_it_is_read(damage):
    assert parse().takes[0].exchanges[0].reply.status == 200
    with pytest.raises(DamagedRecording, match="is not a recording"):
        parse(**damage)


def test_a_judges_damaged_reply_is_an_error_with_a_remedy(project):
    project.agent("def run(message): return message")
    project.provider.say('{"reason": "It is.", "answer": "yes"}')
    project.cases({"expect": {"questions": "Is it a greeting?", "model": "openai:m"}})
    assert project.record().code == 0
    project.unseal("recordings/suite/c0.json")
    project.edit("recordings/suite/c0.json", '"answer": "yes"', '"answer": "maybe"')
    case = project.replay().case
    assert case["status"] == "error"
    assert "recorded reply is damaged" in case["reason"]
