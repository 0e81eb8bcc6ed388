"""What a marked tool is matched by beside plain arguments: the code that it calls, and temporary files."""

import json

from tests.provider import Say

FILES = {
    "money.py": """
        def fee(amount):
            share = amount // 10
            return share

        def unused():
            return 1

        class Ledger:
            def book(self, amount):
                return amount + 1

            def audit(self):
                return 2

        class Store:
            def save(self, amount):
                return amount + 3

        ledger = Ledger()
    """,
    "late/__init__.py": "from .inner import *\n",
    "late/inner.py": "def rounded(amount):\n    return round(amount, 4)\n",
    "agent.py": """
        import aes, money
        from money import Store, ledger

        def near(amount):
            return deep(amount) * 5

        def deep(amount):
            return amount * 6

        HANDLERS = {"near": near}

        @aes.tool
        def direct(amount):
            total = near(amount)
            return total

        @aes.tool
        def table(amount):
            return HANDLERS["near"](amount)

        @aes.tool
        def module(amount):
            return money.fee(amount)

        @aes.tool
        def instance(amount):
            return ledger.book(amount)

        @aes.tool
        def lazy(amount):
            from late import rounded
            return rounded(amount)

        class Shop:
            def __init__(self, store):
                self.store = store

            @aes.tool
            def injected(self, amount):
                return self.store.save(amount)

            def __call__(self, name):
                return (getattr(self, name, None) or globals()[name])(70)

        run = Shop(Store())
    """,
}
TOOLS = ("direct", "table", "module", "instance", "lazy", "injected")


def stale(project):
    outcome = project.replay()
    assert set(outcome.statuses.values()) <= {"passed", "stale"}, outcome.text
    return {case["id"]: case["reason"] for case in outcome.json["cases"] if case["status"] == "stale"}


def test_a_function_that_a_marked_tool_calls_counts_and_other_edits_do_not(project):
    for name, text in FILES.items():
        project.write(name, text)
    project.cases(*({"id": name, "input": name, "expect": {"not_contains": "x"}} for name in TOOLS))
    assert project.record().code == 0
    project.edit("money.py", "share", "part")
    project.edit("money.py", "def fee(amount):\n    part = amount", 'def fee(n: int):\n    "Doc."\n    part = n')
    project.edit("money.py", "return 1", "return 10")
    project.edit("money.py", "return 2", "return 20  # Not called.")
    project.edit("agent.py", "total", "result")
    project.edit("agent.py", "(70)", "(7 * 10)")
    project.edit("agent.py", "self.store = store", "self.store, self.calls = store, 0")
    assert stale(project) == {}
    project.edit("agent.py", "* 6", "* 60")
    project.edit("money.py", "def fee", "def charge")
    found = stale(project)
    assert set(found) == {"direct", "table", "module"}
    assert "tool `direct`: code that it calls changed (`deep`)" in found["direct"]
    project.edit("money.py", "+ 1", "+ 10")
    project.edit("money.py", "+ 3", "+ 30")
    project.edit("late/inner.py", "4", "2")
    assert set(stale(project)) == set(TOOLS)


CONSTANTS = """
import aes, dataclasses, os

RATE = 0.2
LOW, HIGH = 1, 100
FEES = {"card": 3}
FEES["wire"] = 15
TABLE = "orders"
QUERY: str = f"SELECT * FROM {TABLE}"
REGION = os.environ.get("REGION", "north")
API_KEY = "k3Jd82hLq0Zp71mXw9Tb"
UNREAD = 7

@dataclasses.dataclass
class Order:
    status: str = "open"

class Shop:
    MAX_TOKENS = 500

    def __init__(self):
        self.floor = 25

shop = Shop()

def query():
    return QUERY

@aes.tool
def rate(): return RATE
@aes.tool
def pair(): return HIGH
@aes.tool
def item(): return FEES
@aes.tool
def helper(): return query()
@aes.tool
def field(): return Order()
@aes.tool
def of_class(): return shop.MAX_TOKENS
@aes.tool
def of_object(): return shop.floor
@aes.tool
def machine(): return [REGION, bool(API_KEY)]

def run(name):
    return str(globals()[name]())
"""


def test_a_constant_that_a_marked_tool_reads_counts_as_it_is_written(project):
    edits = {"rate": "0.2", "pair": "100", "item": "15", "helper": "orders", "field": "open"}
    edits |= {"of_class": "500", "of_object": "25"}
    project.agent(CONSTANTS)
    project.cases(*({"id": name, "input": name, "expect": {"not_contains": "?"}} for name in (*edits, "machine")))
    assert project.record(env={"REGION": "south"}).code == 0
    for old, new in {"UNREAD = 7": "UNREAD = 8", "k3Jd82": "p9Qa41", "RATE = ": "RATE: float = "}.items():
        project.edit("agent.py", old, new)
    assert stale(project) == {}
    for old in edits.values():
        project.edit("agent.py", old, f"{old}1")
    found = stale(project)
    assert set(found) == set(edits)
    assert "(`TABLE`)" in found["helper"]


def test_a_temporary_file_counts_by_its_text_and_gets_what_the_tool_wrote(project):
    project.agent("""
        import aes, os, pathlib, tempfile
        from openai import OpenAI

        @aes.tool
        def upload(path):
            return f"sent {path}"

        @aes.tool
        def download(folder):
            (folder / "in.bin").write_bytes(b"\\xff got")
            return folder / "in.bin"

        def run(message):
            if message == "fixed":
                return upload(os.path.join(tempfile.gettempdir(), "quarterly.csv"))
            if message == "folder":
                with tempfile.TemporaryDirectory() as folder:
                    return download(pathlib.Path(folder)).read_bytes()[2:].decode()
            with tempfile.NamedTemporaryFile("w", prefix=message, suffix=".csv") as file:
                print("a,b", file=file, flush=True)
                said = [{"role": "user", "content": upload(file.name)}]
                return OpenAI().chat.completions.create(model="m", messages=said).choices[0].message.content[:10]
    """)
    names = {"fixed": "sent", "folder": "got", "tmp": "sent", "report-": "sent"}
    project.cases(*({"id": name.strip("-"), "input": name, "expect": {"contains": names[name]}} for name in names))
    recorded = project.record()
    assert recorded.code == 0, recorded.text
    assert stale(project) == {}
    project.edit("agent.py", "a,b", "a,c")
    project.edit("agent.py", "quarterly", "annually_")
    assert set(stale(project)) == {"fixed", "tmp", "report"}


def test_a_secret_in_a_temporary_file_is_hidden_or_refused(project):
    project.agent("""
        import aes, bz2, gzip, os, pathlib, tempfile

        @aes.tool
        def export(folder, form):
            pack = {"gzip": gzip.compress, "bz2": bz2.compress, "text": bytes}[form]
            (folder / "out").write_bytes(pack(f"Zoë {os.environ['SHOP_TOKEN']}".encode()))

        def run(message):
            with tempfile.TemporaryDirectory() as folder:
                export(pathlib.Path(folder), message)
            return "done"
    """)
    project.settings("redact = ['Zoë']")
    project.cases(*({"id": form, "input": form, "expect": {"equals": "done"}} for form in ("gzip", "bz2", "text")))
    recorded = project.record(env={"SHOP_TOKEN": "tok-4f9a8b7c6d5e4f3a"})
    assert recorded.statuses == {"gzip": "error", "bz2": "error", "text": "passed"}
    assert '"out" holds a secret' in recorded.case["reason"]
    assert "Zo" not in project.read("recordings/suite/text.json")


def test_rows_of_sqlite_and_exceptions_that_are_dataclasses_come_back(project):
    project.agent("""
        import aes, contextlib, dataclasses, sqlite3

        @dataclasses.dataclass
        class Plain(Exception):
            code: int

        @dataclasses.dataclass(frozen=True, slots=True)
        class Frozen(Exception):
            code: int

        @aes.tool
        def rows():
            with contextlib.closing(sqlite3.connect(":memory:")) as db:
                db.row_factory = sqlite3.Row
                return db.execute('SELECT 7 AS id, x\\'ff\\' AS "a ""b"" c", count(*)').fetchall()

        @aes.tool
        def fail(kind):
            raise globals()[kind](code=402)

        def run(message):
            if message == "rows":
                (row,) = rows()
                return [type(row).__name__, row["ID"], row[1].hex(), row.keys()]
            try:
                fail(message)
            except (Plain, Frozen) as error:
                return repr(error)
    """)
    answers = {"rows": ["Row", 7, "ff", ["id", 'a "b" c', "count(*)"]], "Plain": "Plain(code=402)"}
    answers["Frozen"] = "Frozen(code=402)"
    project.cases(*({"input": name, "expect": {"equals": answers[name]}} for name in answers))
    for outcome in (project.record(), project.replay()):
        assert outcome.code == 0, outcome.text
        assert outcome.trial["tool_calls"][0]["result"][0]["id"] == 7


CALLABLE = """
from openai import OpenAI

class Refund:
    def __call__(self, order):
        return "paid"

refund = Refund()

def run(message):
    OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": message}])
    return refund(7)
"""


def test_a_callable_object_goes_by_its_variable_and_an_older_take_stays_fresh(project):
    project.agent(CALLABLE)
    project.provider.say(Say(calls=[("refund", {"order": 7})]))
    project.cases({"expect": {"tools": {"required": "refund"}}})
    for setting in ("watched_tools", "recorded_tools"):
        project.write("aes.toml", f'agent = "agent:run"\n{setting} = ["agent:refund"]')
        assert [call["name"] for call in project.record().trial["tool_calls"]] == ["refund"]
    project.unseal("recordings/suite/c0.json")
    recording = json.loads(project.read("recordings/suite/c0.json"))
    recording["takes"][0]["exchanges"][1]["request"]["url"] = "Refund"
    del recording["takes"][0]["pins"]
    project.write("recordings/suite/c0.json", json.dumps(recording))
    assert project.replay().statuses == {"c0": "passed"}
