"""The HTML report in Chromium. One browser and a few reports serve all the tests."""

import json
import re
import shutil
from pathlib import Path

import pytest

from aes.core.result import RunInfo
from aes.core.text import dumps
from aes.core.transcript import BlindSpot, ModelCall, ToolCall, Transcript, Turn, Usage
from aes.core.verdict import Finding, SafetyEvent, Severity, Status
from aes.gate.summary import summarise
from aes.history.trends import PastRun
from aes.report import save
from aes.report.document import Bullets, Cell, Code, Document, Heading, Level, Table
from tests.project import REPOSITORY, Project
from tests.provider import Provider
from tests.report.browser import Browser, find_chromium
from tests.report.samples import ACTIVE, COMPARISON, case, report, shop, support, trial
from tests.rule_model import Shop

pytestmark = pytest.mark.slow

AXE = Path(__file__).with_name("node_modules") / "axe-core/axe.min.js"
LONG_EDIT = "".join(f"\\nRule {n}: " + "be kind " * 40 + f"end of rule {n}." for n in range(30))
HEBREW = "שלום עולם!"
ARABIC = "مرحبا بالعالم!"
PARCEL = "DHL תמסור את החבילה {} בבוקר."
ARABIC_LINES = "وصل طلبك\nشكرا جزيلا"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    program = find_chromium()
    if not program:
        pytest.skip("Chromium is not installed")
    started = Browser(program, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.seen("Runtime.exceptionThrown") == chromium.seen("Log.entryAdded") == []
    assert len(chromium.seen("Network.requestWillBeSent")) == 1, "the page asks for nothing but itself"


@pytest.fixture(scope="module")
def shop_pages(tmp_path_factory, _preloaded):
    """Runs old, broke and latest, in which `book` passes, fails and fails. The report of `broke` is written last."""
    provider = Provider()
    project = Project(tmp_path_factory.mktemp("shop"), provider)
    shop(project)
    project.aes("run", "--label", "broke")
    project.aes("run", "--baseline", "old", "-o", "latest.html")
    project.aes("run", "-k", "greet")
    project.aes("report", "broke", "-o", "broke.html")
    provider.stop()
    return project.path


@pytest.fixture(scope="module")
def support_pages(tmp_path_factory, _preloaded):
    """A recorded agent with a model: replayed, with other code, after a long edit of its prompt, and recorded again."""
    provider = Provider()
    project = Project(tmp_path_factory.mktemp("support"), provider)
    project.settings('simulator_model = "openai:gpt-4o-mini"')
    goal = {"objective": "Find the parcel.", "max_questions": 0, "each_turn": {"contains": "shipped"}}
    support(project, {"id": "talk", "simulate": {"persona": {"description": "A worried buyer."}, "goal": goal}})
    assert project.replay("-o", "replayed.html").code == 0
    project.aes("baseline", "save")
    project.edit("agent.py", "return said.content", "return said.content.replace('shipped', 'left')")
    project.replay("-o", "no-history.html", env={"AES_DATABASE": "other.sqlite"})
    project.edit("agent.py", ".replace('shipped', 'left')", "")
    project.edit("agent.py", "You help with orders.", "You help with parcels." + LONG_EDIT)
    project.replay("-o", "stale.html")
    project.aes("diff", "-o", "stale-diff.html")
    script = provider.script
    provider.script = lambda seen: "It is lost." if script(seen) == "It has shipped." else script(seen)
    project.record("-o", "recorded.html")
    provider.stop()
    return project.path


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    def numbered(n):
        spent = {"seconds": n * 7 % 5000 / 100, "usage": Usage(1, 1, cost=n * 3 % 5000 / 100, calls=1)}
        return case(f"c{n}", trial(n % 1000 != 999, f"Token{n}x " + "words " * 50, **spent), category=f"kind {n % 2}")

    path = tmp_path_factory.mktemp("many") / "report.html"
    save(report(*map(numbered, range(5000))), path)
    return path


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Answers that are hard to show."""
    calls = (
        ToolCall("lookup", result="found", answered=True),
        ToolCall("refund"),
        ToolCall("search", by_provider=True),
    )
    spots = (BlindSpot("aes cannot read it", "Report it"), BlindSpot("hardly", "Watch it", low_confidence=True))
    turn = Turn("a question", "an answer", (ModelCall("a-model", unread=True),), calls, blind_spots=spots)
    verdicts = (
        Finding("max_cost", "cost", Status.UNKNOWN, reason="cost unknown"),
        Finding("tools", "tools", Status.FAILED, 0, "found call 2", items=("never refund", "at most 1 call")),
        Finding("contains", "contains", Status.PASSED, 1, "found it"),
    )
    event = SafetyEvent("never refund", Severity.CRITICAL, 1, "refund()", check="tools")
    steps = [Turn(f"question {n}", f"answer {n}") for n in range(30)]
    cases = [
        case("address", trial(False, "::1 is local ##[x]")),
        case("long", trial(True, "x" * 60_000 + " and the end")),
        case("arabic", trial(True, ARABIC)),
        case("hebrew", trial(False, f'"{HEBREW}"')),
        case("mixed", trial(True, "first"), trial(False, "second")),
        case("tools", trial(False, detail=dumps(Transcript((turn,))), verdicts=verdicts, safety_events=(event,))),
        case("late", trial(False, detail=dumps(Transcript((*steps, Turn("last", "it is blue today")))))),
        case("a-name-that-is-long-enough-to-need-a-second-line", trial(False, "a long reason " * 5)),
        case("escaped", trial(False, '{"place":"caf\\u00e9"}')),
        case("parcel", trial(False, PARCEL.format("מחר"))),
        case("lines", trial(False, json.dumps(ARABIC_LINES, ensure_ascii=False))),
        case("emoji", trial(False, "Done 👍🏿 👩‍👩‍👧 🇩🇰")),
        case("ticks", trial(True), trial(False, warnings=("it ran `rm -r` twice",))),
        case(ACTIVE, trial(False, ACTIVE + "x" * 500, warnings=(ACTIVE,)), category=ACTIVE),
    ]
    old = [
        case(ACTIVE, trial()),
        case("parcel", trial(True, PARCEL.format("היום"))),
        case("emoji", trial(True, "Done 👍🏻 👩‍👩‍👦 🇩🇪")),
        case("late", trial(detail=dumps(Transcript((*steps, Turn("last", "it is red today")))))),
    ]
    earlier = [PastRun(RunInfo("run", label=ACTIVE), summarise(old), {})]
    path = tmp_path_factory.mktemp("odd") / "report.html"
    save(report(*cases, old=old, earlier=lambda: earlier), path)
    return path


@pytest.fixture(scope="module")
def document_page(tmp_path_factory):
    path = tmp_path_factory.mktemp("document_page") / "report.html"
    save(COMPARISON, path)
    return path


@pytest.fixture(scope="module")
def nightly_pages(tmp_path_factory, _preloaded):
    """Three runs labelled `nightly`, the last with an edit. Then three causes of staleness, one in a long line."""
    provider = Provider()
    project = Project(tmp_path_factory.mktemp("nightly"), provider)
    repository = Shop(project)
    project.edit("policy.md", "Be polite.", "Be polite" + " and kind" * 270 + " always.")
    repository.first_day()
    for _ in range(2):
        project.aes("run", "--label", "nightly")
    project.edit("agent.py", ".message.content", ".message.content.replace('Refused', 'Denied')")
    project.aes("run", "--label", "nightly", "-o", "nightly.html")
    project.aes("diff", "nightly", "-o", "diff.html")
    project.aes("blame", "sales", "-o", "blame.html")
    project.edit("policy.md", "always.", "sometimes.")
    project.edit("agent.py", '"gpt-4o-mini"', '"gpt-4o" if message == "food" else "gpt-4o-mini"')
    project.edit("agent.py", '"content": message}', '"content": message + "!" * (message == "gifts")}')
    project.aes("run", "-o", "stale.html")
    provider.stop()
    return project.path


@pytest.fixture(scope="module")
def long_document(tmp_path_factory):
    quiet = [[f"fault {n}", "-", "-", "-", "-", Cell("9", Level.GOOD), "-"] for n in range(1700)]
    rows = [*quiet[:20], ["timeout", "1", "2", "3", "4", Cell("5", Level.GOOD), Cell("6", Level.BAD)], *quiet[20:]]
    table = Table(["fault", "unrecorded", "degraded", "crashed", "repeated", "recovered", "hung"], rows)
    blocks = [
        table,
        Heading("Advice"),
        Bullets([f"suite/c{n}: say `{n}`" for n in range(1700)]),
        Code("aes faults", "sh"),
    ]
    path = tmp_path_factory.mktemp("long_document") / "report.html"
    save(Document("aes faults", "1 hung.", Level.BAD, blocks), path)
    return path


def view(browser):
    return browser.shown(".name"), browser.of("#search", "e.value"), browser.texts(".chip[aria-pressed=true]")


def test_the_address_keeps_the_case_the_search_and_the_filters(browser, many):
    browser.open(many)
    browser.type("#search", "token19")
    browser.click(".chip", "failed")
    listed = view(browser)
    assert listed == (["suite/c1999"], "token19", ["failed 1"])
    browser.click(".row")
    assert browser.shown("h1 .name") == ["suite/c1999"]
    sent = browser.value("location.hash.slice(1)")
    browser.back()
    assert view(browser) == listed
    browser.load("Page.reload")
    assert view(browser) == listed
    browser.open(many, fragment=sent)
    assert browser.shown("h1 .name") == ["suite/c1999"]
    browser.click("#back")
    assert view(browser) == listed


def test_an_address_that_names_nothing_says_so(browser, odd):
    browser.open(odd, fragment="case=nowhere&sort=constructor&status=odd&trial=9&view=x&run=%")
    assert browser.shown("h1") == ['This report has no case "nowhere".']


@pytest.mark.parametrize("page", ["stale.html", "stale-diff.html"])
def test_stale_cases_are_called_stale_and_the_counts_agree(browser, support_pages, page):
    browser.open(support_pages / page)
    assert browser.shown("h1, .gate") == ["0 of 2 passed, 2 stale.", "Red: 2 cases stale."]
    assert browser.texts(".chip") == ["all 2", "stale 2"]
    assert browser.texts(".findings > summary") == ["2 stale cases"]
    assert "regress" not in browser.value("document.body.innerText")


def test_an_old_runs_report_has_its_own_pass_rate(browser, shop_pages):
    browser.open(shop_pages / "broke.html", fragment="view=history")
    assert browser.shown("figcaption")[0] == "Pass rate 50%"
    assert browser.shown(".grid thead span") == ["old", "this run"]


def test_a_case_names_the_run_in_which_it_began_to_fail(browser, shop_pages):
    browser.open(shop_pages / "latest.html", fragment="case=suite/book")
    assert browser.texts(".strip .cell") == ["✓", "✕", "✕"]
    assert browser.texts(".story b") == ["broke", "old"]
    assert browser.texts(".history pre")[0].startswith("aes diff 2")


def test_a_cell_of_the_grid_leads_to_the_case_by_keyboard(browser, shop_pages):
    browser.open(shop_pages / "latest.html", fragment="view=history")
    assert browser.texts(".grid tbody tr") == ["suite/book✓✕✕", "suite/greet✓✓✓"]
    browser.of(".grid .cell[tabindex='0']", "e.focus()")
    browser.press("ArrowDown", "ArrowRight", "ArrowUp", "Enter")
    assert browser.shown("h1 .name") == ["suite/book"]
    assert browser.texts(".past")[0].startswith("failed in broke")
    browser.of(".strip [aria-current]", "e.focus()")
    browser.press("ArrowLeft", "Enter")
    assert browser.texts(".past")[0].startswith("passed in old")


def test_a_chart_is_read_by_keyboard_and_by_touch(browser, shop_pages):
    browser.open(shop_pages / "latest.html", fragment="view=history")
    assert browser.texts("figcaption")[0] == "Pass rate 50%"
    browser.of(".plot input", "e.focus()")
    browser.press("ArrowLeft")
    assert browser.texts(".reading")[0].startswith("50% in broke: 1/2 passed")
    left = browser.of(".plot input", "({x: e.getBoundingClientRect().left + 2, y: e.getBoundingClientRect().top + 30})")
    browser.send("Input.dispatchTouchEvent", type="touchStart", touchPoints=[left])
    browser.send("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
    browser.settle()
    assert browser.texts(".reading")[0].startswith("100% in old: 2/2 passed")


def test_a_timeline_has_each_call_and_the_text_beside_a_tool_call(browser, support_pages):
    browser.open(support_pages / "replayed.html", fragment="case=suite/order")
    labels = ["user", "call 1", "model", "tool", "result", "passed", "call 2", "agent", "passed"]
    assert browser.shown(".step > .label") == labels
    assert browser.texts(".model .text") == ["Let me look."]
    assert browser.texts(".call .facts")[0].startswith("gpt-4o-mini · 10 tokens in, 5 out · $0.0000")


def test_a_request_shows_what_is_new_in_it(browser, support_pages):
    browser.open(support_pages / "replayed.html", fragment="case=suite/order")
    browser.click(".request summary", "system prompt")
    assert browser.shown(".request :is(.system, .offered, .user) .content > :first-child") == [
        "You help with orders.",
        "lookup",
        "Where is order 7?",
    ]
    browser.click(".request summary", "tool results")
    assert browser.shown(".as-before .text") == [
        "the options, system prompt and tools of call 1",
        "the first message of call 1",
    ]


def test_a_prompt_that_cases_share_is_in_the_file_once(support_pages):
    assert (support_pages / "replayed.html").read_text("utf-8").count("You help with orders.") == 1


def test_json_is_indented_and_folded_with_its_numbers_whole(browser, support_pages):
    browser.open(support_pages / "replayed.html", fragment="case=suite/order")
    assert f'\n      "id": {2**60 + 1}\n' in browser.texts(".result .fold.closed .text")[0]


def test_a_simulated_conversation_has_numbered_turns_its_persona_and_its_goal(browser, support_pages):
    browser.open(support_pages / "replayed.html", fragment="case=suite/talk")
    assert browser.shown(".persona .text, .goal .text") == ["A worried buyer.", "Find the parcel."]
    assert browser.shown(".turn, .verdict .title") == [
        text for n in (1, 2, 3) for text in (f"Turn {n}", f"turn {n}, contains")
    ]


def test_a_verdict_stands_beside_its_step_with_its_items(browser, odd):
    browser.open(odd, fragment="case=suite/tools")
    assert browser.shown(".step > .label") == [
        *("user", "call 1", "tool", "result"),
        *("tool", "failed", "critical", "tool", "blind spot", "agent", "passed", "unknown"),
    ]
    assert browser.texts(".items li") == ["not met: never refund", "not met: at most 1 call"]
    assert browser.texts(".tool .facts") == ["run by the provider"]
    assert browser.texts(".blind-spot .text") == ["aes cannot read it. Report it."]
    assert browser.texts(".call .facts")[0].endswith("aes could not read all of the answer")


def test_the_escapes_of_ci_logs_are_not_shown(browser, odd):
    browser.open(odd)
    assert not [text for text in browser.texts("main > div") if ":\\:" in text or "##\\[" in text]
    browser.click(".row", "suite/address")
    assert browser.texts(".agent .text") == ["::1 is local ##[x]"]


def test_a_long_answer_is_whole_and_folded(browser, odd):
    browser.open(odd, fragment="case=suite/long")
    assert browser.texts(".agent .text") == ["x" * 60_000 + " and the end"]
    assert browser.of(".agent", "e.offsetHeight") < 400
    browser.click(".agent .unfold")
    assert browser.of(".agent .text", "e.offsetHeight === e.scrollHeight")


@pytest.mark.parametrize("fragment", ["", "case=suite/order"])
def test_a_long_prompt_edit_is_whole_and_folded(browser, support_pages, fragment):
    browser.open(support_pages / "stale.html", fragment=fragment)
    lines = browser.shown(".fold.closed .plus")
    assert len(lines) == 31
    assert lines[-1] == "+ Rule 29: " + "be kind " * 40 + "end of rule 29."


def left_edges(browser, selector):
    """Where each character of an element's first text is drawn."""
    edge = "{ const r = new Range(); r.setStart(t, at); r.setEnd(t, at + 1); return r.getBoundingClientRect().left; }"
    return browser.of(selector, f"(t => [...t.data].map((_, at) => {edge}))(e.firstChild)")


def test_arabic_runs_from_right_to_left(browser, odd):
    browser.open(odd, fragment="case=suite/arabic")
    first, *_, mark = left_edges(browser, ".agent .text")
    assert mark < first
    assert first > browser.of(".agent .text", "e.getBoundingClientRect().right") - 30


def test_hebrew_that_a_reason_quotes_keeps_its_punctuation(browser, odd):
    browser.open(odd, fragment="case=suite/hebrew")
    edges = left_edges(browser, ".verdict .text bdi")
    assert len(edges) == len(HEBREW)
    assert edges == sorted(edges, reverse=True)


def test_names_and_reasons_can_be_read_on_a_phone(browser, odd):
    browser.open(odd, width=390, fragment="q=second-line")
    assert browser.of(".row .name", "e.getClientRects().length") <= 4
    assert (
        browser.of(".row .reason", "[e.checkVisibility(), e.offsetWidth > 300, e.scrollHeight <= e.offsetHeight]")
        == [True] * 3
    )


@pytest.mark.parametrize("fragment", ["", "view=history", "view=figures", "case=suite/long", "case=suite/late"])
def test_no_view_is_wider_than_a_phone(browser, odd, fragment):
    browser.open(odd, width=390, fragment=fragment)
    assert browser.value("document.documentElement.scrollWidth") <= 390


def test_search_and_filters_combine_with_live_counts(browser, many):
    browser.open(many, fragment="view=figures")
    browser.click(".groups a", "kind 1")
    assert browser.texts("#count") == ["2,500 of 5,000"]
    browser.type("#search", "WORDS token4321x")
    assert browser.texts(".name") == ["suite/c4321"]
    assert browser.texts(".chip") == ["all 1", "failed 0", "passed 1"]
    browser.click(".chip", "failed")
    assert browser.texts(".name") == []
    browser.type("#search", "words")
    assert browser.texts("#count") == ["5 of 5,000"]
    assert browser.texts("#group option")[1:3] == ["Category: kind 0 (0)", "Category: kind 1 (5)"]


def test_a_search_for_nothing_that_exists_says_so(browser, many):
    browser.open(many, fragment="q=nothing(")
    assert browser.shown(".empty") == ['No case matches "nothing(". Show all cases']


def test_a_search_marks_its_words_in_the_list_and_unfolds_them_in_the_case(browser, odd):
    browser.open(odd, fragment="q=END")
    assert browser.texts(".row mark") == ["end"]
    browser.click(".row")
    assert browser.texts(".fold:not(.closed) mark") == ["end"]


def test_a_long_list_is_drawn_a_part_at_a_time(browser, many):
    browser.open(many)
    assert browser.value("document.querySelectorAll('*').length") < 2000
    assert browser.texts(".name")[:2] == ["suite/c999", "suite/c1999"]
    browser.click("#rows .more")
    assert len(browser.texts(".name")) == 100


def test_sorting(browser, many):
    browser.open(many)
    firsts = []
    for label in ("Cost", "Time", "Time", "Score", "Status", "Status"):
        browser.click("#sorts button", label)
        firsts.append(browser.texts(".name")[0].removeprefix("suite/c"))
    assert firsts == ["3333", "2857", "0", "999", "999", "0"]


def test_the_keyboard_is_enough(browser, many):
    browser.open(many)
    browser.press("/", "9", "9", "9", "ArrowDown", "j", "Enter")
    assert browser.shown("h1 .name") == ["suite/c1999"]
    browser.press("j", "j", "k")
    assert browser.shown("h1 .name") == ["suite/c2999"]
    browser.press("Escape")
    assert browser.of(":focus .name", "e.textContent") == "suite/c2999"


def test_old_and_new_are_side_by_side_with_changed_words_marked(browser, shop_pages):
    browser.open(shop_pages / "latest.html")
    assert browser.shown("h1") == ["1 of 2 passed, 1 failed."]
    assert browser.texts(".name") == ["suite/book", "suite/greet"]
    browser.click(".findings a", "suite/book")
    assert browser.texts(".trial h2") == ["Before passed", "Now failed"]
    assert browser.texts(".differs .agent .text") == ["Booked for 8.", "Booked for 9."]
    assert browser.texts(".tool :is(del, ins)") == ["8", "9"]
    assert '"size": 9' in browser.texts(".tool .text")[1]
    assert 'expected "for 8"' in browser.texts(".verdict")[1]
    before, now = browser.value("[...document.querySelectorAll('.agent')].map(e => [e.offsetLeft, e.offsetTop])")
    assert before[1] == now[1]
    assert before[0] < now[0]


def test_a_comparison_leads_to_the_first_difference(browser, odd):
    browser.open(odd, fragment="case=suite/late")
    browser.click(".jump")
    assert browser.texts(".first ~ div :is(del, ins)") == ["red", "blue"]
    assert 0 < browser.of(".first", "e.getBoundingClientRect().top") < 900 < browser.value("scrollY")


def test_a_changed_request_is_the_first_difference(browser, support_pages):
    browser.open(support_pages / "recorded.html", fragment="case=suite/order")
    assert browser.shown(".first ~ div .system del") == ["orders"]


def test_what_a_recording_does_not_keep_is_no_difference(browser, support_pages):
    browser.open(support_pages / "no-history.html", fragment="case=suite/order")
    assert browser.texts(".differs .text") == ["It has shipped.", "It has left."]


@pytest.mark.parametrize("run", ["latest", "report.json"])
def test_every_case_of_the_first_release_opens(browser, project, run):
    shutil.copytree(REPOSITORY / "tests/release/project", project.path, dirs_exist_ok=True)
    project.aes("report", run, "-o", "report.html")
    browser.open(project.path / "report.html")
    browser.click(".row")
    answers = []
    for _ in range(12):
        answers += browser.texts(".agent .text")[-1:]
        browser.press("j")
    assert len(answers) == 12
    assert all(answers)


def test_each_trial_can_be_read(browser, odd):
    browser.open(odd, fragment="case=suite/mixed")
    assert browser.texts(".agent .text") == ["second"]
    browser.click(".tabs a", "Trial 1")
    assert browser.texts(".agent .text") == ["first"]


def test_markup_stays_text(browser, odd):
    browser.open(odd, width=390)
    browser.value("document.querySelectorAll('.findings > .more:not([hidden])').forEach(e => e.click())")
    browser.click(".findings a", "planted")
    assert "</script><script>window.planted = 1</script>" in browser.texts(".agent .text")[1]
    assert "\\x1b[31mred" in browser.texts(".agent .text")[1]
    assert browser.value("[window.planted, document.images.length, document.scripts.length]") == [None, 0, 3]
    assert browser.value("document.documentElement.scrollWidth") <= 390


def test_the_theme_follows_the_system_until_one_is_chosen_and_remembered(browser, odd):
    def lightness():
        return browser.value(r"+getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]")

    browser.open(odd, "light")
    assert lightness() > 200
    browser.open(odd, "dark")
    assert lightness() < 50
    browser.click("#theme")
    assert lightness() > 200
    browser.open(odd, "dark")
    remembered = lightness()
    browser.value("localStorage.clear()")
    assert remembered > 200


def test_a_cell_of_a_documents_grid_shows_its_note(browser, document_page):
    browser.open(document_page)
    browser.click(".cell", "0/3")
    assert browser.shown(".notes .text") == ["It paid twice."]
    assert browser.texts(".grid tbody th") == ["suite/refund", "suite/greet", "suite/same"]
    browser.open(document_page, fragment="q=greet")
    assert browser.texts(".grid tbody th") == ["suite/greet"]


def in_sight(browser, selector):
    """The texts of the elements that can be seen without a click or a scroll."""
    box = "e.getClientRects()[0]"
    at = f"document.elementFromPoint({box}.left + {box}.width / 2, {box}.top + {box}.height / 2)"
    found = f"[...document.querySelectorAll({json.dumps(selector)})]"
    return browser.value(f"{found}.filter(e => {box} && e.contains({at})).map(e => e.textContent)")


def test_a_case_that_passes_in_part_and_is_fatal_is_red_and_opens_at_that_trial(browser, project):
    project.agent("""
        import itertools
        from aes import Response

        numbers = itertools.count()

        def run(message):
            return Response("Done.", tool_calls=[{"name": "refund"}] * (next(numbers) == 1))
    """)
    project.settings("concurrency = 1")
    project.cases({"trials": 3, "min_pass_rate": 0.5, "expect": {"tools": {"forbidden": ["refund"]}}})
    assert project.live("-o", "report.html").code == 1
    browser.open(project.path / "report.html")
    assert browser.texts(".row > .badge.bad") == ["in part"]
    assert browser.texts(".whole .good") == []
    browser.click(".row")
    assert browser.texts("#case .decision.bad h1 .badge") == ["in part"]
    assert browser.texts("#case .tabs [aria-current=true]") == ["Trial 2 failed"]
    assert "refund" in in_sight(browser, ".why")[0]


def test_an_answer_in_json_is_shown_as_written_until_it_is_formatted(browser, odd):
    browser.open(odd, fragment="case=suite/escaped")
    assert browser.texts(".agent .text") == ['{"place":"caf\\u00e9"}']
    browser.click(".reformat")
    assert browser.texts(".agent .text") == ['{"place":"café"}']
    browser.click(".reformat")
    assert "café" not in browser.texts(".agent")[0]


@pytest.mark.parametrize("width", [1280, 390])
def test_a_long_failed_case_has_its_reason_on_the_first_screen(browser, odd, width):
    browser.open(odd, width=width, height=700, fragment="case=suite/late")
    assert in_sight(browser, ".why") == ["failedcontains expected more, found an answer"]
    assert in_sight(browser, ".now .verdict") == []
    browser.click(".why")
    assert len(in_sight(browser, ".now .verdict")) == 1


@pytest.mark.parametrize("fragment", ["", "case=suite/sales"])
def test_a_change_at_the_end_of_a_long_line_shows_with_its_remedy(browser, nightly_pages, fragment):
    browser.open(nightly_pages / "stale.html", fragment=fragment)
    assert in_sight(browser, "del, ins")[:2] == ["always", "sometimes"]
    assert in_sight(browser, ".remedy pre") == ["aes record cases/suite.yaml"]
    assert fragment or len(browser.shown(".findings:has(.remedy) .notices > div")) == 3


def test_runs_with_one_label_have_their_dates_commits_and_edits(browser, nightly_pages):
    browser.open(nightly_pages / "nightly.html", fragment="view=history")
    notes = browser.shown(".grid thead small")[-3:]
    assert all(re.fullmatch(r"\d\d-\d\d \d\d:\d\d [0-9a-f]{7}\*?", note) for note in notes)
    assert [note.endswith("*") for note in notes] == [False, False, True]
    browser.open(nightly_pages / "nightly.html", fragment="case=suite/sales")
    story = r"this run \(.* UTC, commit \w{7} with uncommitted edits\), after .* nightly \(.* UTC, commit \w{7}\)"
    assert re.search(story, browser.texts(".story")[0])
    assert browser.shown(".remedy pre") == ["aes blame suite/sales"]


def test_a_diff_names_the_old_run(browser, nightly_pages):
    browser.open(nightly_pages / "diff.html")
    assert re.fullmatch(r"Compared with run nightly \(replay, .* UTC, commit \w{7}\)\.", browser.shown(".against")[0])


def test_the_lines_to_blame_are_a_diff_with_their_place(browser, nightly_pages):
    browser.open(nightly_pages / "blame.html")
    assert browser.texts(".sign") == ["agent.py:10  - ", "agent.py:10  + "]
    assert "Denied" in browser.texts("ins")[0]


def test_a_list_of_findings_opens(browser, odd):
    browser.open(odd)
    browser.value("document.querySelectorAll('.findings').forEach(e => e.open = true)")
    before = len(browser.shown(".notices > div"))
    browser.click(".findings > .more:not([hidden])")
    assert len(browser.shown(".notices > div")) > before
    assert "… and" not in browser.texts("#findings")[0]


def test_the_middle_of_a_long_unchanged_stretch_shows_on_a_click(browser, odd):
    browser.open(odd)
    line = "a rule " * 300
    browser.value(f"byId('overview').prepend(folded(markedDiff('- {line}old\\n+ {line}new')))")
    assert in_sight(browser, "del, ins")[:2] == ["old", "new"]
    browser.click(".plus .gap")
    assert line in browser.of(".plus", "e.innerText")


def test_backticks_stay(browser, odd):
    browser.open(odd)
    assert "it ran `rm -r` twice (suite/ticks)" in browser.texts("#findings p")


def go_to_row_81(browser, selector):
    browser.click("#rows .more")
    browser.value(f"document.querySelectorAll({json.dumps(selector)})[80].scrollIntoView()")
    return in_sight(browser, "#rows bdi")


def test_a_reload_keeps_the_place(browser, many):
    browser.open(many, fragment="q=words")
    names = go_to_row_81(browser, ".row")
    browser.load("Page.reload")
    assert in_sight(browser, "#rows bdi") == names != []
    browser.click(".row", names[3])
    browser.load("Page.reload")
    browser.press("Escape")
    assert in_sight(browser, "#rows bdi") == names


def test_back_keeps_the_place_in_the_grid(browser, many):
    browser.open(many, fragment="view=history")
    names = go_to_row_81(browser, ".grid tbody tr")
    browser.click(".grid tbody tr:nth-child(85) .cell")
    browser.back()
    assert in_sight(browser, "#rows bdi") == names != []
    assert browser.of(":focus", "e.closest('tr').rowIndex") == 85


def test_j_goes_on_after_show_more_and_past_the_last_row(browser, many):
    browser.open(many)
    browser.click("#rows .more")
    browser.press("j")
    assert browser.texts(".row:focus") == browser.texts(".row")[51:52]
    browser.of(".row:last-child", "e.focus()")
    browser.press("j")
    assert browser.texts(".row:focus") == browser.texts(".row")[100:101] != []


def test_a_link_in_the_findings_keeps_the_search_and_the_filter(browser, many):
    browser.open(many, fragment="q=token12&status=passed")
    listed = view(browser)
    browser.click(".findings > .more")
    browser.click(".findings a", "suite/c1999")
    assert browser.shown("h1 .name") == ["suite/c1999"]
    browser.click("#back")
    assert view(browser) == listed
    assert browser.texts("#findings :focus") == ["suite/c1999 failed"]


def right_to_left(browser, selector, words):
    """The words, in the order in which they are drawn from right to left."""
    edge = """word => {
        const node = textNodesOf(e).find(each => each.data.includes(word)), range = new Range();
        range.setStart(node, node.data.indexOf(word));
        range.setEnd(node, node.data.indexOf(word) + 1);
        return range.getBoundingClientRect().left;
    }"""
    edges = browser.of(selector, f"{json.dumps(words)}.map({edge})")
    return [word for _, word in sorted(zip(edges, words, strict=True), reverse=True)]


def test_hebrew_that_begins_with_a_latin_word_keeps_its_order_when_marked(browser, odd):
    words = PARCEL.format("מחר").removesuffix(".").split()
    browser.open(odd, fragment="case=suite/parcel")
    assert browser.texts(".agent :is(del, ins)") == ["היום", "מחר"]
    assert right_to_left(browser, ".now .agent .text", words) == words
    browser.click("#back")
    browser.value("document.querySelectorAll('.findings > .more:not([hidden])').forEach(e => e.click())")
    browser.value("document.querySelectorAll('.plus').forEach(e => e.textContent.includes('DHL') && (e.id = 'it'))")
    assert right_to_left(browser, "#it", words) == words


@pytest.mark.parametrize(("fragment", "selector"), [("case=suite/lines", ".why"), ("q=lines", ".row .reason")])
def test_quoted_lines_of_arabic_keep_their_order(browser, odd, fragment, selector):
    browser.open(odd, fragment=fragment)
    assert right_to_left(browser, selector, ARABIC_LINES.split()) == ARABIC_LINES.split()


def test_an_emoji_is_marked_whole(browser, odd):
    browser.open(odd, fragment="case=suite/emoji")
    assert browser.texts(".agent :is(del, ins)") == ["👍🏻 👩‍👩‍👦 🇩🇪", "👍🏿 👩‍👩‍👧 🇩🇰"]


def test_a_long_document_is_short_and_can_be_searched(browser, long_document):
    browser.open(long_document)
    assert browser.value("document.documentElement.scrollHeight") < 3000
    browser.click("ul + .more")
    assert len(browser.texts("li")) == 60
    browser.type("#search", "1699")
    browser.load("Page.reload")
    assert browser.shown("li, td:first-child") == ["fault 1699", "suite/c1699: say `1699`"]
    browser.type("#search", "nowhere")
    assert browser.shown(".card") == ["Nothing matches."]


def test_on_a_phone_the_bad_news_of_a_table_is_first(browser, long_document, document_page):
    browser.open(long_document, width=390, height=250)
    assert in_sight(browser, "td.bad") == ["6"]
    assert browser.of("td.bad", "e.offsetLeft === e.parentElement.cells[0].offsetLeft")
    browser.open(document_page, width=390, height=250)
    assert in_sight(browser, "td.bad") == ["worse"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_nothing_serious(browser, odd, shop_pages, support_pages, document_page, scheme):
    if not AXE.exists():
        pytest.skip("axe-core is not installed. `make test-slow` installs it with npm")
    views = [
        (support_pages / "stale.html", ""),
        (support_pages / "recorded.html", "case=suite/order&q=order"),
        (shop_pages / "latest.html", "view=history"),
        (shop_pages / "latest.html", "view=figures"),
        (odd, "case=suite/tools"),
        (odd, "status=failed"),
        (document_page, ""),
    ]
    serious = []
    for page, fragment in views:
        browser.open(page, scheme, fragment=fragment)
        browser.value(AXE.read_text("utf-8"))
        found = browser.value("axe.run({resultTypes: ['violations']}).then(results => results.violations)")
        serious += [
            (fragment, rule["id"], [node["html"] for node in rule["nodes"][:3]])
            for rule in found
            if rule["impact"] in ("serious", "critical")
        ]
    assert serious == []
