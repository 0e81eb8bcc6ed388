import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aes import providers
from aes.capture.current import TapeContext
from aes.capture.http import request_body, start
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.core.exchange import Channel
from aes.recording.lookup import Rules
from aes.settings import Settings

RULES = Rules(Settings())


def recorded(chunks, headers):
    tape = Tape(RULES, Live())
    request = b'{"model": "m", "messages": [], "stream": true}'
    call = start(TapeContext(tape, Channel.AGENT), "POST", "http://127.0.0.1/v1/chat/completions", [], request)
    call.begin(200, headers.items())
    for chunk in chunks:
        call.feed(chunk)
    call.end()
    return tape.exchanges[0]


@given(st.lists(st.text(), min_size=1, max_size=5), st.sampled_from(["\n", "\r\n"]), st.booleans(), st.data())
def test_a_stream_records_and_decodes_the_same_however_it_is_cut(words, newline, zipped, data):
    deltas = [{"choices": [{"index": 0, "delta": {"content": word}}]} for word in words]
    events = [*(json.dumps(delta, ensure_ascii=False) for delta in deltas), "[DONE]"]
    plain = "".join(f"data: {event}{newline * 2}" for event in events).encode()
    sent = gzip.compress(plain, mtime=0) if zipped else plain
    headers = {"content-type": "text/event-stream"} | ({"content-encoding": "gzip"} if zipped else {})
    cuts = sorted(data.draw(st.lists(st.integers(0, len(sent)), max_size=40)))

    exchange = recorded([sent[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], headers)

    assert exchange.reply == recorded([plain], {"content-type": "text/event-stream"}).reply
    assert b"".join(exchange.reply.chunks()) == plain
    assert providers.read_call(exchange).text == "".join(words)


@given(st.binary() | st.text().map(str.encode) | st.sampled_from([b'{"a": NaN}', b'{"a": 1.0e0}', b'["\\ud800"]']))
def test_any_body_comes_back_byte_for_byte(content):
    assert b"".join(recorded([content], {}).reply.chunks()) == content


def test_an_encoding_that_cannot_be_undone_keeps_its_header():
    reply = recorded([b"\xff\x00"], {"content-encoding": "compress"}).reply
    assert (reply.headers, reply.chunks()) == ({"content-encoding": "compress"}, [b"\xff\x00"])


@pytest.mark.parametrize("other", [b"Subject: b\r\n\r\nhi", b"Subject: a\n\nhi", b"Subject: a\r\n\r\nhi\r\n"])
def test_an_upload_counts_byte_for_byte_but_its_boundary_does_not(other):
    def upload(boundary, content):
        head = b'Content-Disposition: form-data; name="f"\r\nContent-Type: message/rfc822'
        body = b"--%b\r\n%b\r\n\r\n%b\r\n--%b--\r\n" % (boundary, head, content, boundary)
        return request_body(body, f"multipart/form-data; boundary={boundary.decode()}")

    message = b"Subject: a\r\n\r\nhi"
    assert upload(b"one", message) == upload(b"two", message) != upload(b"one", other)
