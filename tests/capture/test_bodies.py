"""A compressed reply is stored decoded, so that its secrets can be hidden."""

import sys

from tests.provider import Raw

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FETCHING = "import requests\ndef run(message): return str(len(requests.get('{}/in').content) > 0)"


def test_a_zstd_reply_of_several_frames_is_stored_decoded(project):
    frames = zstd.compress(b'{"note": "in view", "access_token": "Hunter2') + zstd.compress(b'-zstd-1"}')
    project.provider.say(Raw(frames, headers={"content-encoding": "zstd"}))
    project.agent(FETCHING.format(project.provider.url))
    project.cases({"expect": {"equals": "True"}})
    assert (project.record().code, project.replay().code) == (0, 0)
    recording = project.read("recordings/suite/c0.json")
    assert ("in view" in recording, "<aes:credential>" in recording, "Hunter2" in recording) == (True, True, False)


def test_a_reply_that_cannot_be_decoded_is_not_stored(project):
    project.provider.say(Raw(zstd.compress(b"access_token=Hunter2-1"), headers={"content-encoding": "packed"}))
    project.agent(FETCHING.format(project.provider.url))
    project.cases({"expect": {"equals": "True"}})
    assert "cannot hide the secrets in it" in project.record().case["reason"]
    project.settings("shared_requests = ['*/in']")
    assert project.record().code == 1
    assert not (project.path / "recordings").exists()
