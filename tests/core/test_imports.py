import sys
from types import ModuleType

from aes.core.imports import IMPORTED


def module(file):
    made = ModuleType("made")
    made.__file__ = file
    return made


def own_files():
    return {variables["__file__"] for variables in IMPORTED.own() if variables["__name__"] == "made"}


def test_a_module_is_found_whatever_was_removed_since_the_last_look(monkeypatch):
    monkeypatch.setitem(sys.modules, "first", module("/app/first.py"))
    monkeypatch.setitem(sys.modules, "last", module("/app/last.py"))
    assert own_files() == {"/app/first.py", "/app/last.py"}

    del sys.modules["first"], sys.modules["last"]
    monkeypatch.setitem(sys.modules, "second", module("/app/second.py"))
    sys.modules["last"] = module("/app/last.py")
    assert own_files() == {"/app/second.py", "/app/last.py"}

    monkeypatch.setitem(sys.modules, "installed", module("/env/site-packages/installed.py"))
    assert own_files() == {"/app/second.py", "/app/last.py"} and IMPORTED.libraries()[-1] == "installed"
    sys.modules["first"] = module("/app/first.py")
    assert "/app/first.py" in own_files()
