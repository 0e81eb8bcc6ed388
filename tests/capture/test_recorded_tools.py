"""Tools that must not run again, and calls that belong to no one trial."""

import sqlite3

import pytest

from tests.provider import Raw, Say

SHOP = """
import contextlib, sqlite3

def refund(order, amount=10):
    with contextlib.closing(sqlite3.connect("shop.db", timeout=30)) as db, db:
        return {"receipt": db.execute("INSERT INTO refunds VALUES (?, ?)", (order, amount)).lastrowid}

TOOLS = {"refund": refund}
"""
AGENT = """
import functools, json, os, threading, httpx2
from openai import OpenAI
from shop import TOOLS

SERVICE = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
SYSTEM = httpx2.get(f"{SERVICE}/prompt").json()["text"]
client, lock = OpenAI(), threading.Lock()

@functools.cache
def token():
    data = {"client_secret": os.environ["SHOP_SECRET"]}
    return httpx2.post(f"{SERVICE}/oauth/token", data=data).json()["access_token"]

def run(message):
    with lock:
        headers = {"x-shop-token": token()}
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": message}]
    ask = lambda: client.chat.completions.create(model="m", messages=messages, extra_headers=headers).choices[0].message
    call = ask().tool_calls[0]
    result = TOOLS[call.function.name](**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    return ask().content
"""


def shop_service(seen):
    if seen.path == "/prompt":
        return Raw({"text": "You refund orders."})
    if seen.path == "/oauth/token":
        return Raw({"access_token": "live-token-5566"})
    assert seen.headers["x-shop-token"] == "live-token-5566"
    return seen.last if len(seen.body["messages"]) > 2 else Say(calls=[("refund", {"order": seen.last})])


def test_an_agent_that_writes_to_a_database_replays_without_writing(project):
    database = sqlite3.connect(project.path / "shop.db")
    database.execute("CREATE TABLE refunds (order_id, amount)")

    def refunds():
        return database.execute("SELECT count(*) FROM refunds").fetchone()[0]

    project.provider.script = shop_service
    project.write("shop.py", SHOP)
    project.agent(AGENT)
    project.settings('recorded_tools = ["shop:refund"]\nshared_requests = ["*/oauth/token"]')
    project.cases(*[{"expect": {"contains": "receipt"}}] * 4)
    secret = {"SHOP_SECRET": "shop-secret-7788"}
    recorded = project.record(env=secret)
    assert (recorded.code, refunds()) == (0, 4), recorded.text
    assert "live-token-5566" not in project.on_disk()
    assert "shop-secret-7788" not in project.on_disk()

    for arguments in ((), ("-k", "c3"), ("--workers", 2)):
        outcome = project.replay(*arguments)
        assert (outcome.code, refunds()) == (0, 4), outcome.text
    assert [call["name"] for call in outcome.trial["tool_calls"]] == ["refund"]

    project.edit(
        "shop.py", "def refund(order, amount=10):", 'def refund(\n order, amount = 10\n):\n    """Pay."""  # now'
    )
    assert project.replay().code == 0
    project.edit("shop.py", "(order, amount))", "(order, amount * 2))")
    assert project.replay().case["reason"] == "tool `refund`: code changed"
    assert project.record(env=secret).code == 0
    project.edit("agent.py", "/prompt", "/prompt?version=2")
    assert set(project.replay().statuses.values()) == {"stale"}
    assert refunds() == 8


def test_results_and_exceptions_come_back_with_their_types(project):
    project.agent("""
        import collections, dataclasses, datetime, decimal, enum, pathlib, uuid
        import aes, pydantic

        class Colour(enum.Enum):
            RED = 1
        class Line(pydantic.BaseModel):
            price: decimal.Decimal
            colour: Colour
        @dataclasses.dataclass(frozen=True)
        class Order:
            lines: tuple
            day: datetime.date
        class Refused(Exception):
            def __init__(self, code, *, why):
                super().__init__(f"{code}: {why}")
                self.code = code
        Pair = collections.namedtuple("Pair", "a b")
        VALUE = [Order((Line(price="1.10", colour=1),), datetime.date(2020, 1, 2)),
                {1: {b"x", b"\\xff"}}, Pair(1, None), uuid.UUID(int=1), {"$type": float("inf")}]

        def ran():
            with open("ran.log", "a") as log:
                log.write("x")
        @aes.tool
        def fetch(key):
            ran()
            return VALUE
        @aes.tool
        async def refuse():
            ran()
            raise Refused(7, why="closed")
        @aes.tool
        def rows():
            ran()
            yield from (1, 2)

        async def run(message):
            try:
                await refuse()
            except Refused as error:
                return [repr(fetch(message)) == repr(VALUE), error.code, str(error), list(rows())]
    """)
    project.cases({"expect": {"equals": '[true, 7, "7: closed", [1, 2]]'}})
    assert project.record().code == 0
    assert project.replay().code == 0
    assert project.read("ran.log") == "xxx"
    project.edit("agent.py", "fetch(message)", "fetch(message + '!')")
    assert project.replay().case["reason"] == "tool `fetch`: argument `key` changed"


def test_a_result_that_cannot_be_stored_is_named(project):
    project.agent(
        "import aes\n@aes.tool\ndef connect(): return object()\ndef run(message): return str(bool(connect()))"
    )
    project.cases({"expect": {"equals": "True"}})
    outcome = project.record()
    assert outcome.code == 1
    assert "the result of tool `connect` cannot be recorded" in outcome.case["reason"]
    assert not (project.path / "recordings/suite").exists()


def test_a_class_of_aes_is_found_under_the_module_that_an_earlier_release_had(project):
    project.agent(
        """
        import aes

        @aes.tool
        def ask(): return aes.Response("yes")

        @aes.tool
        def refuse(): raise aes.AesError("no")

        def run(message):
            try:
                refuse()
            except aes.AesError as error:
                return f"{ask().output} {error}"
        """
    )
    project.cases({"id": "old", "expect": {"equals": "yes no"}})
    assert project.record().code == 0
    project.edit("recordings/suite/old.json", "aes.core.transcript:Response", "aes.data.transcript:Response")
    project.edit("recordings/suite/old.json", "aes.core.errors:AesError", "aes.errors:AesError")
    project.unseal("recordings/suite/old.json")
    assert project.replay().case["status"] == "passed"


def test_a_marked_tool_is_an_ordinary_function_outside_aes():
    import aes

    assert aes.tool(lambda a, b=2: a + b)(1) == 3


def test_a_change_inside_an_argument_of_the_users_own_class_is_stale(project):
    project.agent("""
        import aes

        AMOUNT = 10

        class Slotted:
            __slots__ = ("amount",)
            def __init__(self): self.amount = AMOUNT

        class Private:
            def __init__(self): self._amount = AMOUNT

        class Nested:
            def __init__(self): self.name, self.total, self.itself = "order", Private(), self

        @aes.tool
        def refund(what): return "done"

        def run(message): return refund(globals()[message]())
    """)
    project.cases(*({"input": name, "expect": {"equals": "done"}} for name in ("Slotted", "Private", "Nested")))
    assert project.record().code == 0
    project.edit("agent.py", "AMOUNT = 10", "AMOUNT = 1000")
    assert list(project.replay().statuses.values()) == ["stale"] * 3


def test_a_change_to_an_argument_that_is_not_plain_data_is_stale(project):
    project.write("one.txt", "")
    project.write("two.txt", "")
    project.agent("""
        import dataclasses, io, aes, pydantic
        from email.mime.multipart import MIMEMultipart
        from email.mime.text import MIMEText
        from xml.etree.ElementTree import fromstring

        class Tagged(str):
            def __init__(self, text): self.language = "en"
        class User(pydantic.BaseModel): ...
        class Order(pydantic.BaseModel): ...
        @dataclasses.dataclass
        class Row:
            id: int
        class Priced:
            def __init__(self, amount): self.id, self._amount = 7, amount
            @property
            def amount(self): return self._amount
        class Stream(io.RawIOBase):
            def __init__(self, source): self.source = source
        def mail(text, to="a@shop.example"):
            message = MIMEMultipart(_subparts=[MIMEText(text)])
            message["To"] = to
            message.as_string()
            return message
        def up(): ...
        def down(): ...

        ARGUMENTS = {
            "bytes": (io.BytesIO(b"1"), io.BytesIO(b"2")),
            "text": (io.StringIO("1"), io.StringIO("2")),
            "file": (open("one.txt"), open("two.txt")),
            "subclass": (Tagged("1"), Tagged("2")),
            "model": (User, Order),
            "dataclass": (Row, User),
            "function": (up, down),
            "property": (Priced(1), Priced(2)),
            "mail": (mail("1"), mail("2")),
            "addressee": (mail("1"), mail("1", "b@shop.example")),
            "header": (mail("1", "boundary=1"), mail("1", "boundary=2")),
            "stream": (Stream(1), Stream(2)),
            "xml": (fromstring("<a><b>1</b></a>"), fromstring("<a><b>2</b></a>")),
        }

        @aes.tool
        def upload(what): return "done"

        def run(message): return upload(ARGUMENTS[message][0])
    """)
    kinds = ("bytes", "text", "file", "subclass", "model", "dataclass", "function")
    kinds += ("property", "mail", "addressee", "header", "stream", "xml")
    project.cases(*({"input": kind, "expect": {"equals": "done"}} for kind in kinds))
    assert project.record().code == 0
    assert project.replay().code == 0
    project.edit("agent.py", "[message][0]", "[message][1]")
    assert list(project.replay().statuses.values()) == ["stale"] * len(kinds)


def test_an_argument_that_can_be_read_only_once_is_named(project):
    project.agent("import aes\n@aes.tool\ndef save(rows): return sum(rows)\ndef run(_): return save(n for n in (1, 2))")
    project.cases({"expect": {"equals": "3"}})
    outcome = project.record()
    assert outcome.code == 1
    assert "an argument of tool `save` cannot be compared" in outcome.case["reason"]
    assert "Pass a list" in outcome.case["reason"]
    assert not (project.path / "recordings/suite").exists()


def test_the_smallest_change_to_a_tools_code_is_stale(project):
    changes = (("text[1:]", "text[:1]"), ("text.replace('a', '')", "text.replace('', 'a')"), ("[text, '']", "[text]"))

    def write(side):
        tools = "".join(f"@aes.tool\ndef t{n}(text): return {pair[side]}\n" for n, pair in enumerate(changes))
        project.agent(f"import aes\n{tools}def run(message): return globals()[message]('ab') and 'done'")

    write(0)
    project.cases(*({"input": f"t{n}", "expect": {"equals": "done"}} for n in range(len(changes))))
    assert project.record().code == 0
    write(1)
    assert list(project.replay().statuses.values()) == ["stale"] * len(changes)


def test_a_tool_is_known_by_its_own_name_and_code_however_it_is_wrapped(project):
    project.agent("""
        import aes, functools

        AMOUNT = 1

        def logged(function):
            def wrapper(*args): return function(*args)
            return wrapper

        @aes.tool
        @logged
        def wrapped(n): return n + 10

        def add(a, b): return a + b

        class Pay:
            async def __call__(self, n): return n + 10
            @aes.tool
            @classmethod
            def back(cls, n): return n + 10

        def nested():
            def helper(n): return n + 10
            @aes.tool
            def again(n): return again(n - 1) if n else helper(n)
            return again

        TOOLS = {"wrapped": wrapped, "add": aes.tool(functools.partial(add, AMOUNT)), "Pay": aes.tool(Pay()),
                 "back": Pay.back, "again": nested()}

        def run(message): return TOOLS[message](1)
    """)
    names = ["wrapped", "add", "Pay", "back", "again"]
    project.cases(*({"input": name, "expect": {"tools": {"required": [name]}}} for name in names))
    assert (project.record().code, project.replay().code) == (0, 0)
    project.edit("agent.py", "+ 10", "+ 20")
    project.edit("agent.py", "AMOUNT = 1", "AMOUNT = 2")
    assert list(project.replay().statuses.values()) == ["stale"] * len(names)


def test_default_values_time_zones_and_os_errors_come_back_whole(project):
    project.agent("""
        import aes, collections, datetime, zoneinfo

        class Refused(OSError):
            def __init__(self, *args, response=None): super().__init__(*args)

        @aes.tool
        def fetch():
            return collections.defaultdict(list), datetime.datetime(2024, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo"))
        @aes.tool
        def refuse(): raise Refused("503 Server Error")

        def run(message):
            found, day = fetch()
            try:
                refuse()
            except OSError as error:
                return f"{found['none']} {day + datetime.timedelta(180):%z} {error}"
    """)
    project.cases({"expect": {"equals": "[] +0200 503 Server Error"}})
    assert (project.record().code, project.replay().code) == (0, 0)


def test_a_failed_shared_request_never_replaces_a_recording(project):
    project.provider.script = lambda seen: Raw({})
    project.agent(
        f"import httpx2\ndef run(message): return str(httpx2.get('{project.provider.url}/config').is_success)"
    )
    project.settings('shared_requests = ["*/config"]')
    project.cases({"expect": {"regex": "True|False"}})
    assert project.record().code == 0
    saved = project.read("recordings/suite/c0.json")
    project.provider.script = lambda seen: Raw({}, status=503)
    outcome = project.record("--all")
    assert outcome.code == 1
    assert "a shared request failed" in outcome.case["reason"]
    assert project.read("recordings/suite/c0.json") == saved


@pytest.mark.parametrize("how", ["mark", "setting"])
@pytest.mark.parametrize(
    ("body", "call"), [("return 'paid'", "await pay()"), ("yield 'paid'", "[each async for each in pay()][0]")]
)
def test_an_async_tool_or_generator_does_not_run_in_replay(project, how, body, call):
    project.agent(f"""
        import aes

        {"@aes.tool" * (how == "mark")}
        async def pay():
            open("ran", "a").write("x")
            {body}

        async def run(message):
            return {call}
    """)
    project.settings('recorded_tools = ["agent:pay"]' * (how == "setting"))
    project.cases({"expect": {"equals": "paid", "tools": ["pay"]}})
    assert (project.record().code, project.replay().code, project.read("ran")) == (0, 0, "x")
