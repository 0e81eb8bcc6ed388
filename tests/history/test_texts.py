"""Long texts are stored once, and every query gives what it would give were they stored whole."""

import functools
import itertools
import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aes.core.result import CaseResult, Drift, Run, RunInfo, Source, Trial
from aes.core.text import dumps
from aes.core.verdict import Status
from aes.history.database import History, connect
from aes.recording.repeats import stored_column
from tests.release.test_first_release import STORED

PROMPT = "Be brief, and say “please”.\n" * 700
LEAVES = st.sampled_from([None, 1.5, "", '"', "\\", "\0", "\ud800", "#1", "😀" * 200, 'a"\\' * 99, PROMPT[:600]])
KEYS = st.sampled_from(["turns", "tool_lists", "drift", "k" * 200])
OBJECTS = st.dictionaries(KEYS, st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=6))


def run_of(name, transcripts, drift=()):
    trials = (Trial(Status.PASSED, Source.REPLAY, drift=drift, detail=text) for text in transcripts)
    cases = [CaseResult("suite", f"c{n}", Status.PASSED, trials=(trial,), position=n) for n, trial in enumerate(trials)]
    return Run(RunInfo(name, source=Source.REPLAY), cases)


def contents(path):
    """As any SQLite client sees them."""
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [connection.execute(f"SELECT * FROM {table}").fetchall() for table in ("runs", "cases", "trials")]


def version(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


@pytest.fixture(scope="module")
def lasting_history(tmp_path_factory):
    with closing(History(tmp_path_factory.mktemp("texts") / "history.sqlite")) as history:
        yield history


@pytest.fixture
def released(tmp_path):
    return shutil.copy(STORED / "history.sqlite", tmp_path / "history.sqlite")


@given(OBJECTS, st.sampled_from([None, 1]), st.sampled_from([None, -7]))
def test_a_transcript_comes_back_character_for_character(lasting_history, value, indent, cut):
    text = json.dumps(value, ensure_ascii=False, indent=indent)[:cut].encode(errors="backslashreplace").decode()
    lasting_history.save(run_of("run", [text]))
    assert lasting_history.query("SELECT transcript FROM trials") == [(text,)]


def test_prompts_tools_options_and_drift_are_stored_once_for_all_cases_and_runs(tmp_path):
    shared = {
        "system_prompts": ["prompt-mark " * 20],
        "tool_lists": [{f"tool{n}": {"description": "tool-mark"} for n in range(20)}],
        "request_options": [{f"option{n}": "option-mark" for n in range(20)}],
    }
    drift = (Drift("the system prompt changed", uncut=("+ drift-mark, and then some more words",) * 20),)
    with closing(History(tmp_path / "history.sqlite")) as history:
        for name in "abc":
            transcripts = [dumps({"turns": [{"input": f"{name}{n}"}]} | shared) for n in range(3)]
            history.save(run_of(name, transcripts, drift))
        assert history.load(3)[2].trials[0].drift == drift
    with closing(sqlite3.connect(history.path)) as connection:
        stored = "".join(connection.iterdump())
    assert [stored.count(mark) for mark in ("prompt-mark", "tool-mark", "option-mark", "drift-mark")] == [20] * 4


def test_pruning_frees_the_texts_of_deleted_runs_and_no_others(tmp_path):
    old, new = (dumps({"turns": [{"input": f"{word} " * 50}], "system_prompts": [PROMPT]}) for word in ("stale", "new"))
    with closing(History(tmp_path / "history.sqlite")) as history:
        history.save(run_of("old", [old]))
        history.save(run_of("new", [new]))
        assert history.prune(1) == 1
        assert history.query("SELECT transcript FROM trials") == [(new,)]
    assert b"stale stale" not in history.path.read_bytes()


def test_the_first_releases_history_is_converted_with_every_value_as_it_was(released):
    before = contents(released)
    with closing(connect(released)) as connection:
        assert connection.execute("SELECT count(*) FROM texts").fetchone() > (0,)
    assert (version(released), contents(released)) == (2, before)


def test_a_users_own_view_still_reads_whole_transcripts(released):
    with closing(sqlite3.connect(released)) as connection:
        connection.execute("CREATE VIEW mine AS SELECT transcript FROM trials")
        before = connection.execute("SELECT * FROM mine").fetchall()
    with closing(connect(released)) as connection:
        assert connection.execute("SELECT * FROM mine").fetchall() == before


def test_a_read_only_history_of_the_first_release_is_read_as_it_is(released, monkeypatch):
    real = sqlite3.connect  # File permissions do not bind root.
    monkeypatch.setattr(sqlite3, "connect", lambda path, **options: real(f"file:{path}?mode=ro", uri=True, **options))
    with closing(History(released)) as history:
        assert history.load(history.find("latest"))[0].trials[0].transcript.turns
    assert version(released) == 1


def convert_until_killed(path, steps):
    """In a child process, which is killed after so many of SQLite's own steps. Returns whether it was."""
    if child := os.fork():
        return os.WIFSIGNALED(os.waitpid(child, 0)[1])
    try:
        real = sqlite3.connect
        taken = itertools.count()

        def doomed(*args, **options):
            connection = real(*args, **options)
            connection.execute("PRAGMA cache_size = 1")  # So that half-done work reaches the disk.
            kill = functools.partial(os.kill, os.getpid(), signal.SIGKILL)
            connection.set_progress_handler(lambda: next(taken) >= steps and kill(), 1)
            return connection

        sqlite3.connect = doomed
        connect(path).close()
    finally:
        os._exit(0)


def test_a_kill_during_the_conversion_leaves_the_history_whole(released, tmp_path):
    before = contents(released)
    versions = set()
    for steps in itertools.count(0, 400):
        path = shutil.copy(released, tmp_path / f"{steps}.sqlite")
        if not convert_until_killed(path, steps):
            break
        versions.add(version(path))
        assert contents(path) == before
        connect(path).close()
        assert (version(path), contents(path)) == (2, before)
    assert versions == {1, 2}


@given(st.lists(st.tuples(st.sampled_from(["a", '"', "\\", "é"]), st.sampled_from([0, 1, 98, 99, 197, 198, 600]))))
def test_exactly_the_long_strings_become_texts(pieces):
    strings = [letter * times for letter, times in pieces]
    texts = {}
    stored_column(dumps(["z" * 600, *strings]), texts)
    stored = {text for text in texts.values() if text.startswith('"')}
    assert stored == {written for written in map(dumps, ["z" * 600, *strings]) if len(written) >= 200}
