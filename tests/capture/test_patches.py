"""The table of patches: it is true of the installed libraries, it is complete, and what is gone gives an error."""

import ast
import functools
import importlib
import importlib.util
import inspect
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from aes.capture.patches import PATCHES
from aes.core.imports import own
from tests.project import REPOSITORY
from tests.provider import Raw

MCP = {
    "mcp/client/stdio.py": "def stdio_client(): ...",
    "mcp/client/sse.py": "def sse_client(): ...",
    "mcp/client/streamable_http.py": "def streamable_http_client(): ...",
}
DSPY_CACHE = {"dspy/clients/cache.py": "class Cache: get = put = print"}
HTTPX = {
    "httpx/__init__.py": """
    class Client: _transport_for_url = handle_request = handle_async_request = print
    AsyncClient = HTTPTransport = AsyncHTTPTransport = Client
"""
}


def without(files, name):
    return {path: source for path, source in files.items() if name not in path}


def install(project, library, version, files):
    """Put a scripted version of a library in the project, ahead of any real one."""
    for path in [f"{library}/__init__.py", *files]:
        project.write(path, files.get(path, ""))
        project.path.joinpath(path).with_name("__init__.py").touch()
    if version:
        project.write(f"{library}-{version}.dist-info/METADATA", f"Name: {library}\nVersion: {version}\n")
    project.cases({"expect": {"equals": "fine"}})


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: f"{patch.module}:{patch.names.split()[0]}")
def test_a_row_is_true_of_the_installed_library(patch):
    assert callable(own(patch.by)) if ":" in patch.by else importlib.util.find_spec(patch.by)
    pytest.importorskip(patch.module.partition(".")[0])
    if patch.optional and sys.platform != "linux":
        pytest.skip("only Linux has every optional name")
    if "windows" in patch.module and sys.platform != "win32":
        source = Path(importlib.util.find_spec(patch.module).origin).read_text()
        assert all(f"    def {path.partition('.')[2]}(self, conn, " in source for path in patch.names.split())
        return
    for path in patch.names.split():
        of_module, _, of_instance = path.partition("().")
        found = functools.reduce(getattr, of_module.split("."), importlib.import_module(patch.module))
        assert not of_instance or f"self.{of_instance} = " in inspect.getsource(found)


@pytest.mark.parametrize(
    ("library", "version", "files", "imported", "missing"),
    [
        ("mcp", "2.9.0", without(MCP, "stdio"), "mcp", "the module mcp.client.stdio"),
        ("mcp", "2.9.0", MCP | {"mcp/client/sse.py": ""}, "mcp.client.sse", "mcp.client.sse.sse_client"),
        ("mcp", "1.8.0", without(MCP, "streamable"), "mcp", "the module mcp.client.streamable_http"),
        ("dspy", "4.0.0b1", DSPY_CACHE, "dspy", "the module dspy._vendor.lm15.transports._sync"),
        ("dspy", "3.3.1", {}, "dspy", "the module dspy.clients.cache"),
        ("httpx", "1.0", HTTPX, "httpx", "the module httpx._transports.default"),
        ("httpx", "1.0", {"httpx/__init__.py": "class Client: ..."}, "httpx", "httpx.Client._transport_for_url"),
    ],
)
def test_a_name_or_module_that_is_gone_stops_the_run(project, library, version, files, imported, missing):
    install(project, library, version, files)
    project.agent(f"import {imported}\ndef run(message): return 'fine'")
    outcome = project.aes("record", python=sys.executable)
    assert outcome.code == 2
    advice = f"Upgrade aes, or use an older version of {library}."
    assert f"aes cannot work with {library} {version}: {missing} is gone. {advice}" in outcome.err
    assert "Traceback" not in outcome.text


@pytest.mark.parametrize(
    ("library", "version", "files"),
    [
        ("mcp", "2.4.1", MCP),
        ("mcp", "1.7.1", without(MCP, "streamable")),
        ("mcp", "1.23.3", MCP | {"mcp/client/streamable_http.py": "def streamablehttp_client(): ..."}),
        ("mcp", None, {"mcp/tools.py": ""}),
        ("dspy", "3.3.1", DSPY_CACHE),
        ("dspy", "2.6.0", {}),
    ],
)
def test_an_older_library_or_the_users_own_package_is_no_false_alarm(project, library, version, files):
    install(project, library, version, files)
    modules = [library, *(path.removesuffix(".py").replace("/", ".") for path in files)]
    project.agent(f"import {', '.join(modules)}\ndef run(message): return 'fine'")
    assert project.record().statuses == {"c0": "passed"}


@pytest.mark.parametrize(
    "source",
    [
        "def run(message):\n    with suppress(Exception):\n        import mcp\n    return 'fine'",
        "with suppress(Exception):\n    import mcp\ndef run(message): return 'fine'",
    ],
    ids=["in a trial", "at import"],
)
def test_an_agent_that_swallows_the_error_is_not_green(project, source):
    install(project, "mcp", "2.9.0", without(MCP, "stdio"))
    project.agent(f"from contextlib import suppress\n{source}")
    outcome = project.aes("record")
    assert outcome.code != 0
    assert "mcp.client.stdio is gone" in " ".join(outcome.text.split())
    assert not (project.path / "recordings" / "suite").exists()


@pytest.mark.parametrize("name", ["atexit._run_exitfuncs", "sys._current_frames"])
def test_a_private_name_that_python_has_lost_stops_only_what_runs_an_agent(project, name):
    project.write("site/sitecustomize.py", f"import atexit, sys\ndel {name}")
    project.agent("def run(message): return 'fine'")
    project.cases({"expect": {"equals": "fine"}})
    options = {"python": sys.executable, "env": {"PYTHONPATH": f"{REPOSITORY}:{project.path / 'site'}"}}
    outcome = project.aes("record", **options)
    assert outcome.code == 2
    assert outcome.err.startswith(f"aes cannot work with Python {platform.python_version()}: {name} is gone.")
    assert project.aes("--help", **options).code == 0


def test_a_private_attribute_that_instances_have_lost_is_an_error_of_the_case(project):
    project.agent("""
        import os, aiohttp

        async def run(message):
            async with aiohttp.ClientSession() as session:
                del session._middlewares
                await session.get(os.environ["ANTHROPIC_BASE_URL"])
    """)
    project.cases({"expect": {"equals": "fine"}})
    case = project.record().case
    assert case["status"] == "error"
    assert re.search(r"aiohttp [\d.]+: aiohttp.ClientSession._middlewares is gone", case["reason"])


def test_a_library_that_is_imported_a_second_time_is_patched_again(project, provider):
    provider.say(Raw("fine"))
    project.agent("""
        import os, sys
        from unittest import mock

        with mock.patch.dict(sys.modules):
            import httpx
        import httpx

        def run(message):
            return httpx.get(os.environ["ANTHROPIC_BASE_URL"]).text
    """)
    project.cases({"expect": {"equals": "fine"}})
    for command in (project.record, project.replay):
        assert command(python=sys.executable).statuses == {"c0": "passed"}


PRIVATE = re.compile(r"_(?!_|aes_)[A-Za-z]\w*")
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}
TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr", "private_attribute", "import_module"}
SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in sorted((REPOSITORY / "aes").rglob("*.py"))}
IN_TABLE = {word for patch in PATCHES for word in re.findall(r"\w+", f"{patch.module} {patch.names}")}


def is_own_object(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own_object(node.value):
            yield node.attr


def foreign_private_names(tree, defined_in_aes=frozenset()):
    """The private names that a file uses and does not define. Its classes may inherit some from other files."""
    defined_here = set(defined_names(tree))
    used = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_inherited = is_own_object(node.value) and node.attr in defined_in_aes
            used += [] if is_inherited else [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            used.append(ast.unparse(node).partition(" as ")[0])
        elif isinstance(node, ast.Call):
            used += [keyword.arg or "" for keyword in node.keywords]
            if ast.unparse(node.func).rpartition(".")[2] in TAKE_A_NAME:
                used += [str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)]
    words = {word for text in used for word in re.findall(r"\w+", text)}
    return set(filter(PRIVATE.fullmatch, words)) - defined_here - OF_NAMED_TUPLES


def replaced_names(tree):
    """The names that a file assigns in a module or class which it imports from another library."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    foreign = [node for node in imports if not ast.unparse(node).split()[1].startswith("aes")]
    imported = {(alias.asname or alias.name).partition(".")[0] for node in foreign for alias in node.names}
    stored = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {node.attr for node in stored if ast.unparse(node).partition(".")[0] in imported}


def test_every_private_name_of_another_library_is_in_the_table():
    defined = {name for tree in SOURCES.values() for name in defined_names(tree)}
    unlisted = {str(path): foreign_private_names(tree, defined) - IN_TABLE for path, tree in SOURCES.items()}
    assert {file: names for file, names in unlisted.items() if names} == {}


def test_every_name_that_is_replaced_in_another_library_is_in_the_table():
    unlisted = {str(path): replaced_names(tree) - IN_TABLE for path, tree in SOURCES.items()}
    assert {file: names for file, names in unlisted.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "sys._hidden()",
        "self._hidden",
        "import a._hidden",
        "from a._hidden import b",
        "from a import _hidden",
        "getattr(a, '_hidden', None)",
        "importlib.import_module('a._hidden')",
        "SimpleNamespace(_hidden=1)",
    ],
)
def test_the_scan_finds_each_way_to_use_a_private_name(source):
    assert foreign_private_names(ast.parse(source)) == {"_hidden"}


def test_the_scan_finds_a_replaced_name():
    assert replaced_names(ast.parse("import time\ntime.sleep = print\nown.value = 1")) == {"sleep"}


def test_no_parameter_that_aes_gives_a_wrapper_can_clash_with_a_callers_keyword():
    """urllib passes `context=` for HTTPS."""
    clashing = [
        f"{path.name}: {node.name}"
        for path in (REPOSITORY / "aes/capture").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and node.args.kwarg
        if {"context", "real"} & {parameter.arg for parameter in node.args.args}
    ]
    assert clashing == []


def test_a_function_that_was_imported_by_name_before_capture_is_patched_too(project):
    install(project, "mcp", "2.4.1", MCP)
    program = """
from mcp.client.stdio import stdio_client as connect
from aes.capture import patches
patches.install()
import mcp.client.stdio
assert connect is mcp.client.stdio.stdio_client and hasattr(connect, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", program], cwd=project.path, env=project.environment(), check=True)
