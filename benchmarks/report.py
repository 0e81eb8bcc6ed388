"""How soon the HTML report of 2,000 cases of three calls opens in Chromium, and answers a search.

python -m benchmarks.report [CASES]
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.measure import AES, once
from benchmarks.speed import scripted_provider
from tests.report.browser import Browser, find_chromium

ROUNDS = 5
SEARCHES = ("question 1234", "on its way", "nothing has this")
"""One case, every case and none. The first of a round is also the page's first, which has the most to do."""
DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
SEARCH = """(async () => {{
    const box = document.getElementById("search");
    const started = performance.now();
    box.value = {text};
    box.dispatchEvent(new Event("input"));
    return await {drawn} - started;
}})()"""


def seconds_to_open(browser: Browser, page: Path) -> float:
    """From the start of navigation until the page has been drawn."""
    browser.open(page)
    return browser.value(DRAWN) / 1000


def seconds_to_search(browser: Browser, text: str) -> float:
    return browser.value(SEARCH.format(text=json.dumps(text), drawn=DRAWN)) / 1000


def measure(browser: Browser, page: Path, one_case: Path, cases: int) -> None:
    floors = []
    openings = []
    searches = []
    for _ in range(ROUNDS):
        floors.append(seconds_to_open(browser, one_case))
        openings.append(seconds_to_open(browser, page))
        assert browser.texts("#count") == [f"{cases:,} of {cases:,}"]
        searches.append(max(seconds_to_search(browser, text) for text in SEARCHES))
    opening = statistics.median(openings)
    print(f"Opening {cases:,} cases: {opening:.2f} s, {opening / statistics.median(floors):.1f} × a report of one")
    print(f"The slowest of three searches: {statistics.median(searches):.3f} s")


def main(cases: int = 2000) -> None:
    program = find_chromium()
    if not program:
        print("The report's benchmark needs Chromium, which is not installed.")
        return
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        folder = workloads.three_calls(name, cases)
        with scripted_provider() as env:
            once((*AES, "run", "--live", "-k", f"case-{cases - 1}", "-o", "one.html"), folder, env)
            once((*AES, "run", "--live", "-o", "report.html"), folder, env)
        page = folder / "report.html"
        prompts = page.read_text("utf-8").count('"You answer questions about orders.')
        print(f"The file has {page.stat().st_size / 1e6:.1f} MB. Copies of the prompt that all cases share: {prompts}")
        browser = Browser(program, profile)
        try:
            measure(browser, page, folder / "one.html", cases)
        finally:
            browser.close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
