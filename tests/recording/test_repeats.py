"""Each quick way with a conversation's earlier messages, beside the plain way that it must agree with."""

import json
import re
from datetime import datetime

from hypothesis import given
from hypothesis import strategies as st

from aes.capture.http import request_body
from aes.capture.policy import Live
from aes.capture.tape import Tape
from aes.core.exchange import Channel, Exchange, Reply, Request
from aes.core.text import digest, dumps, map_items
from aes.recording.lookup import Lookup, Rules
from aes.recording.match import Comparable, Ignore, Matcher
from aes.recording.repeats import MessageTable, common_items, is_same
from aes.recording.take import Take, take_id
from aes.redaction.redactor import CREDENTIAL, Redactor
from aes.redaction.secrets import Secrets
from aes.settings import Settings

SECRET = "late-0123456789abcdef"
PATTERN = r"ann@\w+|4242"
IGNORE = ["$.messages[0].name", "$..trace", r"re:id-\d"]
# Few values, so that equal parts are common, and many that Python takes for equal and JSON does not.
TEXTS = ["", "1", "ann@one", "ann@two", "id-1", "id-2", SECRET, CREDENTIAL, "é\ud800"]
SCALARS = st.sampled_from([None, True, False, 0, 1, 1.0, 0.0, -0.0, 4242, *TEXTS])
KEYS = st.sampled_from(["name", "trace", "ann@one", "id-1", "id-2", SECRET, CREDENTIAL])
JSON = st.recursive(SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=3), max_leaves=5)
MESSAGES = st.fixed_dictionaries({"role": st.just("user"), "content": SCALARS}, optional={"name": JSON})

LOOK_ALIKES = [{"content": 1, "role": "user"}, *({"role": "user", "content": one} for one in (1, 1.0, True))]


@st.composite
def conversations(draw):
    """Bodies that are made of the same few messages. Each is parsed anew, as one from the wire is.

    Some open with enough messages to be compared with the call before, and one of those may have been edited.
    """
    said = draw(st.lists(MESSAGES | st.just(CREDENTIAL), min_size=1, max_size=3))
    calls = st.fixed_dictionaries({"messages": st.lists(st.sampled_from(said), max_size=3)}, optional={"trace": JSON})
    bodies = draw(st.lists(calls, min_size=2, max_size=8))
    if draw(st.booleans()):
        for body in bodies:
            opening = [{"role": "user", "content": 1}] * 8
            opening[draw(st.integers(0, 7))] = draw(st.sampled_from(LOOK_ALIKES))
            body["messages"] = opening + body["messages"]
    return json.loads(json.dumps(bodies))


def asking(body):
    return Request(method="POST", url="http://127.0.0.1:9/v1/chat/completions", api="openai-chat", body=body)


def tape_with(bodies):
    tape = Tape(Rules(Settings(redact=[PATTERN])), Live())
    for body in bodies:
        tape.play(Channel.AGENT, asking(json.loads(json.dumps(body))))
    return tape


@given(st.lists(JSON, max_size=6))
def test_messages_of_a_table_are_one_object_just_where_their_json_is_the_same(items):
    values = items + [["a long list"] * 8 + [item, *items[:place]] for place, item in enumerate([*items, 1, True])]
    shared = MessageTable().share(json.loads(json.dumps(values)))
    assert dumps(shared) == dumps(values)
    for one, original in zip(shared, values, strict=True):
        for other in shared:
            assert (one is other) == is_same(original, other) == (dumps(one) == dumps(other))


@given(conversations(), st.integers(0, 7))
def test_requests_are_redacted_as_each_would_be_alone_whenever_a_secret_is_learned(bodies, learned_at):
    secrets = Secrets()
    redactor = Redactor(secrets, [re.compile(PATTERN)], "salt", {})
    shared = MessageTable().share(bodies)
    for number, body in enumerate(shared * 2):
        if number == learned_at:
            secrets.add(SECRET)
        assert dumps(redactor.request(asking(body)).body) == dumps(redactor.value(body))


@given(conversations(), st.lists(st.sampled_from([*IGNORE, "$.trace.name", "$.messages[?(@.name)]"]), unique=True))
def test_shared_requests_are_ignored_as_each_would_be_alone(bodies, entries):
    ignore = Ignore(Settings(ignore=entries))
    copying_all = Ignore(Settings(ignore=[*entries, "$..absent"]))
    table = MessageTable()
    for body in bodies:
        shared = table.share(body)
        assert dumps(ignore.body(shared, table)) == dumps(copying_all.body(body, MessageTable()))
        assert dumps(shared) == dumps(body)


@given(conversations(), st.booleans(), st.booleans())
def test_the_match_is_the_one_that_comparing_whole_requests_finds(bodies, redacts, ignores):
    rules = Rules(Settings(redact=[PATTERN] if redacts else [], ignore=IGNORE if ignores else []))
    redactor = rules.redactor()
    plain = rules.redactor().without(secrets=True).value
    unused = [Exchange(request=asking(plain(body))) for body in bodies[::2]]
    lookup = Lookup(Take(exchanges=tuple(unused)), rules, redactor, 0)
    matcher = Matcher([], [datetime.now().astimezone()], model_api=True)
    for body in reversed(bodies):
        new = Comparable(asking(plain(body)), rules.ignore).shape
        identical = [old for old in unused if dumps(old.request.body) == dumps(body)]
        alike = [
            old for old in unused if not list(matcher.differences(Comparable(old.request, rules.ignore).shape, new))
        ]
        request = lookup.deduplicated(asking(body))
        found = lookup.find(Channel.AGENT, request)
        assert dumps(request.body) == dumps(body)
        assert found is next(iter(identical + alike), None)
        if found:
            lookup.use_up(found)
            unused = [old for old in unused if old is not found]


@given(conversations(), st.lists(JSON, max_size=3))
def test_a_takes_id_is_the_digest_of_its_whole_exchanges(bodies, others):
    table = MessageTable()
    exchanges = [Exchange(request=asking(table.share(body)), reply=Reply(json=others)) for body in bodies + others]
    digests = sorted(digest(dumps([exchange.request.body, exchange.reply])) for exchange in exchanges)
    assert take_id(tuple(exchanges)) == digest("".join(digests))


@given(JSON | st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.text(), st.booleans())
def test_a_body_is_parsed_as_the_standard_library_parses_it(value, escaped):
    text = json.dumps([value], ensure_ascii=escaped).encode(errors="backslashreplace")
    assert dumps(request_body(text, "application/json")) == dumps(["json", json.loads(text)])


def test_ignoring_a_field_of_one_message_leaves_it_in_an_equal_message():
    message = {"role": "user", "name": "ann"}
    without_ignored = Ignore(Settings(ignore=IGNORE)).body({"messages": [message, message]}, MessageTable())
    assert without_ignored == {"messages": [{"role": "user"}, message]}


def test_a_change_under_any_of_several_ignored_keys_is_seen():
    rules = Rules(Settings(ignore=["date"]))

    def sales(year, first):
        return asking({"sales": {f"{year}-01-01": first, f"{year}-01-02": 7}})

    lookup = Lookup(Take(exchanges=(Exchange(request=sales(2020, 5)),)), rules, rules.redactor(), 0)
    assert lookup.find(Channel.AGENT, lookup.deduplicated(sales(2021, 5)))
    assert not lookup.find(Channel.AGENT, lookup.deduplicated(sales(2021, 9)))


def test_keys_that_are_hidden_alike_keep_their_values():
    secrets = Secrets()
    secrets.add(SECRET)
    secrets.add("other-9876543210fedcba")
    body = {SECRET: 1, "other-9876543210fedcba": 2, f"{CREDENTIAL} (#2)": 3}
    hidden = Redactor(secrets, [], "salt", {}).request(asking(body)).body
    assert hidden == {CREDENTIAL: 1, f"{CREDENTIAL} (#2)": 2, f"{CREDENTIAL} (#2) (#2)": 3}


def test_a_tape_holds_an_earlier_message_once():
    first = {"role": "user", "content": "I am ann@one"}
    tape = tape_with([{"messages": [first]}, {"messages": [first, {"role": "user", "content": "Hello?"}]}])
    for earlier, later in (tape.exchanges, tape.redacted()):
        assert later.request.body["messages"][0] is earlier.request.body["messages"][0]


def test_a_secret_that_is_learned_late_is_hidden_in_earlier_calls():
    tape = tape_with([{"messages": [{"role": "user", "content": f"Use {SECRET}"}]}] * 2)
    assert SECRET in dumps(tape.redacted())
    tape.play(Channel.AGENT, Request(method="POST", url="http://127.0.0.1:9/login", body={"password": SECRET}))
    assert SECRET not in dumps(tape.redacted())


@given(st.lists(st.sampled_from(LOOK_ALIKES), max_size=30), st.integers(0, 30), st.lists(st.sampled_from(LOOK_ALIKES)))
def test_the_common_start_of_two_lists_is_what_comparing_each_item_finds(old, kept, added):
    new = old[: kept // 2] + json.loads(json.dumps(old[kept // 2 : kept] + added))
    differing = (place for place, (was, now) in enumerate(zip(old, new, strict=False)) if dumps(was) != dumps(now))
    assert common_items(old, new) == next(differing, min(len(old), len(new)))


def test_a_conversation_that_grows_is_changed_only_in_its_new_messages():
    messages = [{"n": number} for number in range(20)]
    memo, changed = {}, []

    def change(message):
        changed.append(message["n"])
        return message["n"]

    assert map_items(messages[:10], change, memo) == list(range(10))
    assert map_items(messages, change, memo) == list(range(20))
    assert map_items([*messages[:9], {"n": 99}], change, memo) == [*range(9), 99]
    assert changed == [*range(20), 99]
