"""JSON, JUnit and Markdown, and what GitHub Actions is told."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import xmlschema
from markdown_it import MarkdownIt

from aes.core.result import CaseResult, RunInfo, Trial
from aes.core.text import dumps
from aes.core.transcript import ToolCall, Transcript, Turn
from aes.core.verdict import Finding, SafetyEvent, Severity, Status
from aes.history.trends import PastRun
from aes.report import Report, markdown, render
from aes.report.html import charts
from tests.report.samples import ACTIVE, ECHO, case, check, report, shop, trial

SCHEMA = xmlschema.XMLSchema(Path(__file__).with_name("junit.xsd"))
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def text(made, name):
    return "".join(render(made, name))


def junit(xml):
    """How each case ended, from a file that is valid and whose totals add up."""
    root = ElementTree.fromstring(xml)
    SCHEMA.validate(root)
    for holder in (root, *root):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            assert int(holder.get(total)) == len(list(holder.iter(tag)))
    return {
        test.get("name"): next(((e.tag, e.get("type")) for e in test if e.tag != "system-out"), None)
        for test in root.iter("testcase")
    }


def commands(log):
    return [line for line in log.splitlines() if line.lstrip().startswith("::") or "##[" in line]


def test_json_holds_every_field(project):
    shop(project)
    outcome = project.live("--baseline", "old", "--confirm", "0")
    for kind, data in ((RunInfo, outcome.json["run"]), (CaseResult, outcome.case), (Trial, outcome.trial)):
        assert set(kind.__struct_fields__) - data.keys() <= {"detail"}
    assert outcome.trial["transcript"]["turns"][0]["output"] == outcome.trial["output"] == "Hello."
    (regression,) = outcome.json["diff"]["regressions"]
    assert (regression["id"], regression["evidence"]) == ("book", "unconfirmed")
    assert [shift["kind"] for shift in regression["behaviour"]] == ["tool_call", "answer", "verdict"]
    assert outcome.json["diff"]["effort"]["input_tokens"] == {"old": 45, "new": 50}


def test_the_json_of_a_diff_has_its_lists_at_the_top():
    old = [case("worse", trial()), case("better", trial(False)), case("gone", trial())]
    new = [case("worse", trial(False)), case("better", trial()), case("fresh", trial())]
    data = json.loads(text(report(*new, old=old, is_diff=True), "json"))
    lists = {name: [c["id"] for c in data[name]] for name in ("regressions", "fixes", "flaky", "added", "removed")}
    assert lists == {
        "regressions": ["worse"],
        "fixes": ["better"],
        "flaky": [],
        "added": ["fresh"],
        "removed": ["gone"],
    }


def test_json_is_strict_where_a_model_wrote_nan():
    detail = dumps(Transcript((Turn("q", "a", tool_calls=(ToolCall("f", {"x": float("nan")}),)),)))
    data = json.loads(text(report(case("a", trial(detail=detail))), "json"), parse_constant=pytest.fail)
    assert data["cases"][0]["trials"][0]["tool_calls"][0]["arguments"] == {"x": "NaN"}


@pytest.mark.parametrize("name", ["json", "junit", "markdown", "html"])
def test_old_results_are_not_fetched_when_nothing_changed(name):
    cases = [case("a", trial()), case("known", trial(False))]
    made = report(*cases, old=cases)
    assert "known" in text(Report(made.run, made.gate, before=pytest.fail), name)


@pytest.mark.parametrize("name", ["junit", "markdown", "html"])
def test_every_format_shows_what_changed_and_says_answers_only(name):
    made = report(case("a", trial(False, "worse", answers_only=True)), old=[case("a", trial(True, "better"))])
    assert "- better" in text(made, name)
    assert "answers only" in text(made, name)


def test_a_charts_counts_are_those_of_its_pass_rate():
    made = report(case("a", trial()), case("b", trial(False)), case("c", trial(status=Status.STALE)))
    rate, *_ = charts([PastRun(made.run.info, made.summary, {})] * 2)
    assert re.match(r"50% in .*: 1/2 passed, 1 not judged", rate["dots"][0]["note"])


def test_junit_fails_what_the_gate_fails_and_nothing_else():
    breach = (SafetyEvent("leak", Severity.CRITICAL, 1, "it"),)
    made = report(
        *(case("fine", trial()), case("known", trial(False)), case("worse", trial(False)), case("new", trial(False))),
        *(case(status.value, trial(status=status)) for status in (Status.ERROR, Status.STALE, Status.SKIPPED)),
        case("unsafe", trial(safety_events=breach)),
        old=[case("known", trial(False)), case("worse", trial())],
    )
    assert junit(text(made, "junit")) == {
        "fine": None,
        "known": ("skipped", "known failure"),
        "worse": ("failure", "regressed"),
        "new": ("failure", "failed"),
        "error": ("error", "error"),
        "stale": ("failure", "stale"),
        "skipped": ("skipped", "skipped"),
        "unsafe": ("failure", "safety event"),
    }


def test_a_red_gate_is_never_an_all_green_junit_file():
    xml = text(report(case("fine", trial()), complete=False), "junit")
    assert junit(xml) == {"the run as a whole": ("failure", "gate"), "fine": None}
    assert "the run did not finish" in xml


def test_junit_is_valid_with_control_characters_and_half_a_surrogate_pair():
    odd = "a\x00\x1b\r\ud800\uffff<&\"'{}"
    xml = text(report(case(odd, trial(False, odd, warnings=(odd,)))), "junit")
    assert junit(xml.encode()) == {"a\\x00\\x1b\\r\\ud800\\uffff<&\"'{}": ("failure", "failed")}


def test_junit_is_written_one_case_at_a_time():
    fetched = []

    def fetch():
        fetched.append(True)
        return "{}"

    pieces = render(report(*(case(f"c{n}", trial(False, detail=fetch)) for n in range(50))), "junit")
    next(piece for piece in pieces if "<testcase" in piece)
    assert len(fetched) == 1


def test_markdown_is_cut_to_a_comment_with_the_worst_first():
    breach = (SafetyEvent("leak", Severity.CRITICAL, 1, "it"),)
    cases = [case(f"c{n}", trial(False, "долго " * 100), category=f"kind {n}") for n in range(3000)]
    cases += [case("unsafe", trial(False, safety_events=breach)), case("worse", trial(False))]
    page = text(report(*cases, old=[case("worse", trial())]), "markdown")
    assert 30_000 < len(page.encode()) <= 60_000
    assert page.index("suite/worse is undecided") < page.index("suite/unsafe failed") < page.index("suite/c0 failed")
    shown = page.count(" failed**")
    assert f"… and {3001 - shown:,} more" in page
    assert "critical: leak" in page
    assert "<table>" in MarkdownIt().enable("table").render(page)


def test_actions_gets_a_summary_and_ten_annotations_on_the_cases_lines(project):
    project.agent(ECHO)
    project.cases(check("fine"), *[check("100%\nno", expect={"contains": "yes"})] * 15, check("boom"))
    summary = project.write("summary.md", "earlier\n")
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary), "GITHUB_WORKSPACE": str(project.path.parent)}
    outcome = project.live(env=env)
    assert outcome.json["summary"]["failed"] == 15
    lines = project.read("cases/suite.yaml").splitlines()
    found = [
        re.fullmatch(r"::error file=(.*),line=(\d+),title=suite/(\w+) .*?::(.*)", c) for c in commands(outcome.err)
    ]
    assert len(found) == 10
    for file, line, name, _ in (match.groups() for match in found):
        assert file == f"{project.path.name}/cases/suite.yaml"
        assert lines[int(line) - 1] == f"- id: {name}"
    assert "%0AValueError: out of cheese" in found[0][4]
    assert "100%25" in found[1][4]
    assert summary.read_text().startswith("earlier\n\n## ❌ aes: 1 of 17 passed")
    assert not commands(project.aes("run").text)


def test_a_summary_that_is_full_or_cannot_be_written_fails_nothing(project):
    project.agent(ECHO)
    project.cases(check("fine"))
    full = project.write("summary.md", "x" * 999_999)
    for path in (full, project.path / "absent" / "summary.md"):
        outcome = project.aes("run", env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(path)})
        assert outcome.code == 0
        assert "::warning::" in outcome.out
    assert full.stat().st_size == 999_999


def test_only_a_ci_log_has_its_commands_broken_up(project):
    project.agent(ECHO)
    project.cases(check("::1 is local ##[x]", expect={"contains": "yes"}))
    summary = project.write("summary.md", "")
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)}
    assert "local ##\\[x]" in project.aes("run", "-or.xml", "-or.md", env=env).out
    for written in (project.aes("show", "c0").out, *map(project.read, ("r.xml", "r.md", "summary.md"))):
        assert "::1 is local ##[x]" in written
        assert ":\\:" not in written


def test_active_text_stays_text_everywhere(project):
    project.agent(
        f"""
        from aes import Response

        TEXT = {ACTIVE!r}

        def run(message):
            print(TEXT)
            if message == "boom":
                raise ValueError(TEXT)
            return Response(TEXT, tool_calls=[{{"name": TEXT, "arguments": TEXT, "result": TEXT}}])
        """
    )
    groups = {"category": "<b>a \\| b</b> @someone", "tags": ["::error::planted", "[red]"]}
    policy = {"id": "p", "severity": "low", "not_contains": "<img"}
    project.cases(check("absent", **groups), check("boom"), check("rich"), policies=[policy])
    files = [f"r.{extension}" for extension in ("json", "xml", "md", "html")]
    outcome = project.aes("run", "-v", *(f"-o{name}" for name in files), env={"GITHUB_ACTIONS": "true"})
    own = commands(outcome.out)
    assert [line.split(",")[0] for line in own] == ["::error file=cases/suite.yaml"] * 2
    assert "[bold red]rich[/] [/nothing] :smile: \\x1b[31mred" in outcome.out
    assert not CONTROL.search(outcome.out)
    coloured = project.aes("show", "c0", env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None, "CI": "1"}).out
    formats = ("json", "junit", "markdown", "html")
    logs = [project.aes("report", "--format", name, env={"GITHUB_RUN_ID": "7"}).out for name in formats]
    logs.append(re.sub(r"\x1b\[[\d;]*m", "", coloured))
    assert not [log for log in logs if commands(log)]
    for written in (*logs, *map(project.read, files)):
        assert "planted" in written
        assert not CONTROL.search(written)
    assert json.loads(project.read("r.json"))["cases"][0]["trials"][0]["output"] == ACTIVE
    assert len(junit(project.read("r.xml"))) == 3
    assert "<img" not in project.read("r.html")
    page = MarkdownIt().enable("table").render(project.read("r.md"))
    assert not re.search("@someone|#12|:smile:", re.sub(r"(?s)<code.*?</code>", "", page))
    assert not {"a", "img", "script", "b", "h1", "em"} & set(re.findall(r"<(\w+)", page))


def test_figures_that_would_fill_a_small_summary_give_way_to_the_failures():
    names = [f"{n} " + "`🙂` " * 20 for n in range(30)]
    verdicts = [(Finding("contains", "contains", Status.FAILED, 0.0, "no", metric=name),) for name in names]
    cases = [
        case(f"c{n}", trial(False, verdicts=verdicts[n % 30]), category=names[n % 30], tags=(names[n % 30],))
        for n in range(600)
    ]
    page = "".join(markdown.render(report(*cases), most_bytes=12_000))
    assert len(page.encode()) <= 12_000
    assert page.count(" failed**") > 20
    assert "### Figures" not in page
    assert page.endswith("See it all with `--output report.html`.\n")
