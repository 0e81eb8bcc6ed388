"""Edits that change a service's state while every request stays the same."""

import pytest

from tests.provider import Raw

SHOP = """
import os, aes, httpx2
from concurrent.futures import ThreadPoolExecutor

def call(method, path):
    return httpx2.request(method, os.environ["OPENAI_BASE_URL"] + path).text

@aes.tool
def add(item=None): ...

@aes.tool
def pay(): ...

{at_import}

def run(message):
    {first}
    {second}
    return "done"
"""
BOTH = "call('PUT', f'/{n}'); call('PUT', f'/{n}/points')"


def write_shop(project, first="pass", second="pass", at_import=""):
    project.provider.say(Raw({"ok": True}))
    project.agent(SHOP.format(first=first, second=second, at_import=at_import))
    project.cases({"expect": {"equals": "done"}})


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("call('POST', '/cart')", "call('POST', '/checkout')", "stale"),
        ("call('POST', '/cart')", "call('GET', '/cart')", "stale"),
        ("call('POST', '/api?do=charge')", "call('POST', '/api?do=ship')", "stale"),
        ("call('POST', '/shipping')", "call('GET', '/cart')", "stale"),
        ("add()", "pay()", "stale"),
        ("add('a')", "add('b')", "stale"),
        ("call('GET', '/cart')", "call('GET', '/prices')", "passed"),
    ],
)
def test_calls_that_change_places_are_stale_unless_both_read(project, first, second, status):
    write_shop(project, first, second)
    assert (project.record().code, project.replay().code) == (0, 0)
    write_shop(project, second, first)
    swapped = project.replay()
    assert (swapped.case["status"], "now comes before" in swapped.case["reason"]) == (status, status == "stale")
    assert (project.record().code, project.replay().code) == (0, 0)


@pytest.mark.parametrize(
    "shape",
    [
        "{}\n    add()\n    {}",
        "def both():\n        {}\n        {}\n    both()\n    both()",
        "for attempt in range(3):\n        {}\n        {}\n        break",
        "for name in 'ab':\n        {}\n        add(name)\n        {}",
        "for _ in range(2):\n        {}\n        {}",
        "call('GET', '/cart')\n    {}\n    {}",
    ],
)
def test_a_swap_is_stale_wherever_the_code_fixes_the_order(project, shape):
    calls = ["call('POST', '/cart' + locals().get('name', ''))", "call('GET', '/cart' + locals().get('name', ''))"]
    write_shop(project, shape.format(*calls))
    assert (project.record().code, project.replay().code) == (0, 0)
    write_shop(project, shape.format(*reversed(calls)))
    assert "now comes before" in project.replay().case["reason"]


@pytest.mark.parametrize(
    "calls",
    [
        "for name in NAMES:\n        call('POST', f'/{name}/open')\n        call('POST', f'/{name}/close')",
        "for name in NAMES:\n        call('POST', '/a') if name == 'a' else call('POST', '/b') if name == 'b' else add()",
        "def step(name):\n        call('POST', '/open')\n        call('POST', f'/{name}')\n    list(map(step, NAMES))",
        "def step(name):\n        if name == 'b': add()\n        if name == 'a': pay()\n    for name in NAMES: step(name)",
        "for name in NAMES:\n        if name == 'b': add()\n        if name == 'a': pay()",
        "for name in NAMES:\n        call('POST', f'/open?at={uuid.uuid4()}')\n        call('POST', f'/{name}')",
        "get = functools.cache(lambda name: call('GET', f'/{name}'))\n"
        "    for name in NAMES:\n        get(name == 'b')\n        call('POST', f'/{name}')",
        "for done, name in enumerate(NAMES):\n        add(name)\n        call('POST', f'/{name}')\n        call('POST', f'/{done}')",
        "once = functools.cache(pay)\n    def step(name):\n        add(name)\n        once()\n    list(map(step, NAMES))",
        "list(ThreadPoolExecutor(1).map(lambda name: call('POST', f'/{name}'), NAMES))",
    ],
)
def test_the_rounds_of_a_loop_and_the_jobs_of_a_pool_come_in_any_order(project, calls):
    write_shop(project, calls, at_import="import functools, uuid\nNAMES = 'cba'")
    project.settings('ignore = ["uuid"]')
    project.record()
    project.edit("agent.py", "'cba'", "'abc'")
    assert project.replay().statuses == {"c0": "passed"}


def test_a_swap_at_one_address_is_stale_on_a_machine_with_another_host(project):
    calls = ["call('POST', '/api?do=charge')", "call('POST', '/api?do=ship')"]
    elsewhere = {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}
    write_shop(project, *calls)
    assert (project.record().code, project.replay(env=elsewhere).code) == (0, 0)
    write_shop(project, *reversed(calls))
    assert "/api now comes before another, and" in project.replay(env=elsewhere).case["reason"]


def test_async_calls_that_change_places_are_stale(project):
    agent = "import aes\n@aes.tool\nasync def add(): ...\n@aes.tool\nasync def pay(): ...\nasync def run(message):\n"
    project.agent(agent + "    await add()\n    await pay()\n    return 'done'")
    project.cases({"expect": {"equals": "done"}})
    assert project.record().code == 0
    project.agent(agent + "    await pay()\n    await add()\n    return 'done'")
    assert project.replay().statuses == {"c0": "stale"}


def test_a_write_that_an_import_no_longer_makes_is_stale(project):
    write_shop(project, at_import="call('POST', '/index')")
    assert (project.record().code, project.replay().code) == (0, 0)
    write_shop(project)
    assert (
        "POST …/index was recorded as agent.py was imported, but is no longer made" in project.replay().case["reason"]
    )
    assert (project.record().code, project.replay().code) == (0, 0)


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("call('PUT', '/docs/1'); call('PUT', '/docs/2')", "call('PUT', '/docs/1')", "stale"),
        ("call('GET', '/health'); call('POST', '/seed')", "call('GET', '/health')", "stale"),
        ("call('POST', '/clear'); call('POST', '/seed')", "call('POST', '/seed'); call('POST', '/clear')", "stale"),
        ("[call('POST', f'/{n}') for n in 'ab']", "[call('POST', f'/{n}') for n in 'ba']", "passed"),
        (f"for n in 'ab': {BOTH}", f"for n in 'ba': {BOTH}", "passed"),
    ],
)
def test_the_number_and_the_fixed_order_of_an_imports_writes_count(project, before, after, status):
    write_shop(project, at_import=before)
    assert (project.record().code, project.replay().code) == (0, 0)
    write_shop(project, at_import=after)
    assert project.replay().statuses == {"c0": status}
    assert (project.record().code, project.replay().code) == (0, 0)


def test_a_write_that_only_a_first_import_makes_is_not_missed(project):
    write_shop(project, at_import="os.path.exists('indexed') or (call('POST', '/index'), open('indexed', 'w'))")
    assert (project.record().code, project.replay().code) == (0, 0)


def test_a_write_at_another_agents_import_is_not_missed(project):
    write_shop(project, at_import="call('POST', '/index')")
    project.write("other.py", "run = lambda message: 'done'")
    project.cases({"expect": {"equals": "done"}}, {"agent": "other:run", "expect": {"equals": "done"}})
    project.record()
    assert project.replay("-k", "c1").statuses == {"c1": "passed"}
