"""The quick JSON parser, beside the standard one that it must agree with, and the alignment of lines."""

import json

import pytest

from aes.capture.http import request_body
from aes.core.text import aligned, loads

ODD = ["123456789012345678901234567890", "-0.0", "1E5", "1e400", "5e-324", '"\\ud800"', '{"a": 1, "b": 2, "a": 3}']


@pytest.mark.parametrize("text", [*ODD, "NaN", '"\ud800"'], ids=ascii)
def test_loads_gives_what_the_standard_parser_gives(text):
    assert repr(loads(text)) == repr(json.loads(text))


@pytest.mark.parametrize("text", ODD)
def test_a_request_is_read_as_the_standard_parser_reads_it(text):
    assert repr(request_body(f"[{text}]".encode(), "application/json")) == repr(("json", [json.loads(text)]))


@pytest.mark.parametrize("size", [10, 30_000])
def test_lines_are_aligned_around_each_change(size):
    old = [f"line {number}" for number in range(size)]
    new = ["first", *old[:3], *old[4:-2], "changed", old[-1]]
    stretches = aligned(old, new)
    assert [pair for pair in stretches if pair[0] != pair[1]] == [
        ([], ["first"]),
        ([old[3]], []),
        ([old[-2]], ["changed"]),
    ]
    assert [line for _, lines in stretches for line in lines] == new


def test_a_line_with_words_is_kept_before_any_blank_one():
    stretches = aligned(["gone", "", "kept", ""], ["kept", "", "new", ""])
    assert (["kept"], ["kept"]) in stretches
