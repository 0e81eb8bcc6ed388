import shutil

import pytest

from aes.data.result import RunInfo
from aes.diff.summary import summarise
from aes.report import save
from aes.store.recent import PastRun
from tests.report.browser import Browser
from tests.report.samples import ACTIVE, case, report, shop, trial

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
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


def test_old_and_new_side_by_side_with_a_trend(project, browser):
    shop(project)
    project.aes("run", "--baseline", "old", "-o", "report.html")
    browser.open(project.path / "report.html")
    assert browser.texts("h1") == ["1 of 2 passed, 1 failed."]
    assert browser.texts(".name") == ["suite/book", "suite/greet"]
    assert browser.texts("figcaption")[0] == "Pass rate 50%"
    assert browser.texts("circle")[0].startswith("100% in old: 2/2 passed")
    browser.click(".findings a", "suite/book")
    assert browser.texts(".trial h3") == ["Before passed", "Now failed"]
    assert browser.texts(".agent.differs .text") == ["Booked for 8.", "Booked for 9."]
    assert '"size": 9' in browser.texts(".tool .text")[1]
    assert 'expected "for 8"' in browser.texts(".verdict")[1]
    tops = browser.value("[...document.querySelectorAll('.trial')].map(e => e.offsetTop)")
    assert tops[0] == tops[1]


def test_5000_cases_can_be_searched_and_filtered(tmp_path, browser):
    cases = [
        case(f"c{n}", trial(n % 1000 != 999, f"Token{n}x " + "words " * 200), category=f"kind {n % 2}")
        for n in range(5000)
    ]
    save(report(*cases), tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    assert browser.value("document.querySelectorAll('*').length") < 2000
    assert browser.texts(".name")[:2] == ["suite/c999", "suite/c1999"]
    browser.click("#more")
    assert len(browser.texts(".name")) == 200
    browser.click("a[data-group]", "kind 1")
    assert browser.texts("#count") == ["2,500 of 5,000"]
    browser.type("#search", "WORDS token4321x")
    assert browser.texts(".name") == ["suite/c4321"]
    browser.click("#chips button", "failed")
    assert browser.texts(".name") == []
    browser.type("#search", "words")
    assert browser.texts("#count") == ["5 of 5,000"]


def test_each_trial_can_be_read(tmp_path, browser):
    save(report(case("a", trial(True, "first"), trial(False, "second"))), tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    browser.click(".case summary")
    assert browser.texts(".agent .text") == ["second"]
    browser.click(".tabs button", "Trial 1")
    assert browser.texts(".agent .text") == ["first"]


def test_markup_stays_text_and_fits_a_phone(tmp_path, browser):
    new = case(ACTIVE, trial(False, ACTIVE + "x" * 500, warnings=(ACTIVE,)), category=ACTIVE)
    trend = [PastRun(RunInfo("run", label=ACTIVE), summarise([new]), {})]
    save(report(new, old=[case(ACTIVE, trial())], earlier=lambda: trend), tmp_path / "report.html")
    browser.open(tmp_path / "report.html", width=390)
    browser.click(".findings a")
    assert "</script><script>window.planted = 1</script>" in browser.texts(".agent .text")[1]
    assert browser.value("[window.planted, document.images.length, document.scripts.length]") == [None, 0, 3]
    assert browser.value("document.documentElement.scrollWidth") <= 390


def test_light_and_dark(tmp_path, browser):
    def lightness():
        return browser.value(r"+getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]")

    save(report(case("a", trial())), tmp_path / "report.html")
    browser.open(tmp_path / "report.html", "light")
    assert lightness() > 200
    browser.open(tmp_path / "report.html", "dark")
    assert lightness() < 50
    browser.click("#theme")
    assert lightness() > 200
