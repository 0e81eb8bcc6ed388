"""Seeded properties of the tape and the recording file."""

import json
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from aes.capture.current import TapeContext
from aes.capture.http import start
from aes.capture.policy import Live, Replay
from aes.capture.tape import Tape
from aes.core.exchange import Channel
from aes.recording.file import DamagedRecording, parse_recording, read_recording, recording_path, write_recording
from aes.recording.lookup import Rules
from aes.recording.match import both_current
from aes.recording.take import Recording, Take
from aes.settings import Settings

SCALARS = st.none() | st.booleans() | st.integers(-(10**6), 10**6) | st.text(max_size=12) | st.just("x" * 300)
JSON = st.recursive(
    SCALARS,
    lambda v: st.lists(v, max_size=4) | st.dictionaries(st.text("abc", max_size=2), v, max_size=4),
    max_leaves=12,
)
URL = "http://127.0.0.1:9/v1/chat/completions"


def send(tape, body):
    return start(TapeContext(tape, Channel.AGENT), "POST", URL, [], json.dumps({"data": body}).encode())


def replaying(path, pairs):
    rules = Rules(Settings())
    tape = Tape(rules, Live())
    for body, content in pairs:
        call = send(tape, body)
        call.begin(200, [("content-type", "application/json")])
        call.feed(content)
        call.end()
    write_recording(path, Recording(takes=(Take(exchanges=tape.redacted()),)))
    return Tape(rules, Replay(read_recording(path).takes[0]))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "case.json"


@given(st.lists(st.tuples(JSON, st.binary(max_size=20) | JSON.map(lambda v: json.dumps(v).encode())), max_size=5))
def test_what_is_recorded_replays_byte_for_byte(path, pairs):
    pairs = [(["padding " * 40, body], content) for body, content in pairs]
    tape = replaying(path, pairs)
    assert [b"".join(send(tape, body).reply.chunks()) for body, _ in pairs] == [content for _, content in pairs]
    assert tape.close().problems == ()


@given(JSON, JSON, JSON)
def test_any_change_to_a_request_is_a_miss(path, around, old, new):
    assume(json.dumps(old, sort_keys=True) != json.dumps(new, sort_keys=True))
    tape = replaying(path, [([around, old], b"{}")])
    assert send(tape, [around, new]).reply.status == 400
    assert tape.is_stale


def test_a_damaged_recording_is_named_and_never_crashes(path):
    replaying(path, [(["a" * 300], b"{}"), (["a" * 300, "b"], b"text")])
    text = path.read_text()
    for length in range(len(text) - 2):
        with pytest.raises(DamagedRecording, match="aes record"):
            parse_recording(text[:length], path)


@given(st.lists(st.text(min_size=1, max_size=300) | st.sampled_from(["A", "a", "..", "con", "a/b", "a."]), unique=True))
def test_case_ids_get_safe_and_distinct_file_names(path, ids):
    files = [recording_path(path.parent, ("suite", case_id)) for case_id in ids]
    assert all(file.parent == path.parent / "suite" and len(file.name.encode()) < 120 for file in files)
    assert len({file.name.casefold() for file in files}) == len(ids)
    assert "con.json" not in {file.name for file in files}


THEN = datetime(2026, 3, 6, 23, 30, tzinfo=timezone(timedelta(hours=-5)))
NOW = datetime(2026, 11, 21, 9, 5, tzinfo=timezone(timedelta(hours=-5)))


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d", "%m/%d/%Y", "%d.%m.%Y", "%B %d, %Y", "%d %b %Y", "%A", "%H:%M", "%I:%M %p", "%Y-%m-%dT%H:%M:%S%z"],
)
def test_only_the_time_of_the_recording_may_become_now(spelling):
    def forgiven(old, new):
        return both_current(old.strftime(spelling), new.strftime(spelling), [THEN], [NOW])

    assert forgiven(THEN, NOW)
    assert forgiven(THEN.astimezone(UTC), NOW.astimezone(UTC))
    assert not forgiven(THEN - timedelta(days=2, minutes=11), NOW)
    assert not forgiven(THEN, NOW + timedelta(days=2, minutes=11))
