"""The recording file: what goes in comes out, and nothing long is stored twice."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aes.core.exchange import Exchange, Kind, Reply, Request
from aes.core.text import dumps
from aes.recording.file import MixedRecording, parse_recording, read_recording, recording_files, to_data
from aes.recording.take import Recording, Take
from tests.project import REPOSITORY

PROMPT = "\n".join(f"Rule {n}: be kind to the customer." for n in range(20))
IMAGE = "iVBOR" * 1000
TOOLS = [{"name": f"tool_{n}", "description": "Looks something up."} for n in range(9)]
LEAVES = st.sampled_from([None, True, 1, 1.0, "", "a", "\ud800\r\n", PROMPT, PROMPT + " More.", f"data:,{IMAGE}"])
KEYS = st.sampled_from(["a", "b", "$part", "tools", "text", "set", "keep"])
VALUES = st.recursive(LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=3), max_leaves=6)


def take_of(bodies):
    return Take(exchanges=tuple(Exchange(request=Request(body=body), reply=Reply(json=body)) for body in bodies))


def text_of(*takes):
    return json.dumps(to_data(Recording(takes=takes), ("suite", "case")), indent=1)


def parse(text):
    return parse_recording(text, Path("case.json"))


def conversation(calls, first=lambda call: PROMPT, window=1000):
    said = [{"role": "user", "content": f"message {n}"} for n in range(calls)]
    bodies = [
        {"messages": [{"content": first(call)}, *said[max(call - window, 0) : call + 1]], "tools": TOOLS}
        for call in range(calls)
    ]
    return Take(exchanges=tuple(Exchange(request=Request(body=body)) for body in bodies))


@given(st.lists(VALUES, min_size=1, max_size=4), st.lists(st.lists(st.integers(0, 3), max_size=6), max_size=5))
def test_what_is_written_is_read_back_exactly(values, choices):
    take = take_of({"system": PROMPT, "messages": [values[n % len(values)] for n in chosen]} for chosen in choices)
    assert dumps(parse(text_of(take, take)).takes) == dumps([take, take])


def test_every_recording_of_format_1_survives_the_new_format():
    folders = [REPOSITORY / "recordings", REPOSITORY / "tests/release/project/recordings"]
    recordings = [read_recording(file) for folder in folders for file in recording_files(folder)]
    assert len(recordings) > 10
    for old in recordings:
        assert dumps(parse(json.dumps(to_data(old)))) == dumps(old)


def test_a_prompt_and_its_tools_are_stored_once_with_a_line_for_each_line():
    text = text_of(*[conversation(4)] * 3)
    assert text.count("tool_3") == 1
    assert [line.strip() for line in text.splitlines() if "Rule 7" in line] == ['"Rule 7: be kind to the customer.",']


def test_an_image_is_stored_once_though_it_comes_bare_and_goes_in_a_url():
    shot = Exchange(request=Request(Kind.TOOL), reply=Reply(json={"base64": IMAGE}))
    shown = Exchange(request=Request(body={"url": f"data:image/png;base64,{IMAGE}"}))
    assert text_of(Take(exchanges=(shot, shown))).count(IMAGE) == 1


@pytest.mark.parametrize("manner", [{}, {"first": lambda call: f"Step {call}"}, {"window": 20}])
def test_a_message_is_stored_and_loaded_once_however_many_calls_carry_it(manner):
    text = text_of(conversation(60, **manner))
    assert text.count('"message 30"') == 1
    requests = [exchange.request for exchange in parse(text).takes[0].exchanges]
    assert any(message is requests[30].body["messages"][-1] for message in requests[45].body["messages"])


def test_a_line_from_another_recording_breaks_the_seal():
    with pytest.raises(MixedRecording, match="aes record"):
        parse(text_of(conversation(2)).replace("Rule 7: be kind", "Rule 7: be rude"))


def test_another_name_or_layout_does_not_break_the_seal():
    text = text_of(conversation(2))
    assert parse(json.dumps(json.loads(text) | {"id": "other"}, indent=4).replace("\n", "\r\n")) == parse(text)
