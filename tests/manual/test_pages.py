"""The manual's examples are real: their files validate, their programs run, and their links lead somewhere."""

import json
import re
import subprocess
import sys

import pytest

import aes
from aes.commands.mutate.mutants import MutantKind
from docs import generate
from tests.project import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
FILE = re.compile(r"(?ms)^```\w+\n# ([\w./-]+\.\w+)\n(.*?)^```")
TASKS = [
    "record-a-frameworks-agent",
    "test-an-agent-with-a-database",
    "test-a-coding-agent",
    "make-a-stale-case-fresh",
    "merge-branches",
    "deal-with-a-flaky-case",
    "switch-models",
    "turn-an-incident-into-a-case",
    "find-weak-checks",
    "debug-a-failure",
    "set-up-ci",
]


def files_of(page):
    return FILE.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if files_of(page)], ids=lambda page: page.name)
def test_a_pages_files_are_a_valid_project(project, page):
    project.cases({"expect": {"contains": "x"}})
    project.agent("def run(message): ...\ndef search(query): ...")
    for name, text in files_of(page):
        project.write(name, text)
    outcome = project.aes("validate")
    assert outcome.code == 0, outcome.text


def test_the_readmes_case_records_and_replays(project):
    for name, text in files_of(REPOSITORY / "README.md"):
        project.write(name, text)
    project.agent()
    project.provider.say("Paris.")
    assert project.record().code == 0
    assert project.replay().code == 0


def test_the_python_apis_program_runs(project):
    for name, text in files_of(REPOSITORY / "docs/reference/python.md"):
        project.write(name, text)
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=project.path, env=project.environment(), capture_output=True, text=True
    )
    assert done.stdout.endswith("['greeting']\n"), done.stderr


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Each relative link, as the file that it names and its anchor."""
    text = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / name).resolve() if name else page, anchor


def test_links_lead_somewhere():
    broken = [
        f"{page.relative_to(REPOSITORY)}: {target.name}#{anchor}"
        for page in [*PAGES, *REPOSITORY.glob("examples/*/README.md")]
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    linked = {target for target, _ in links_of(readme)}
    assert [page.name for page in manual if page.resolve() not in linked] == []


def test_pages_that_the_source_names_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in REPOSITORY.glob("aes/**/*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def test_the_reference_is_what_the_code_gives():
    outdated = [page.name for page in generate.PAGES if page.read_text("utf-8") != generate.current_text(page)]
    assert not outdated, f"Run: {generate.COMMAND} (a hand edit of a generated part belongs in the code's docstring)"


def test_every_generated_part_is_on_a_page():
    reference = "".join(page.read_text(encoding="utf-8") for page in generate.PAGES)
    assert [name for name in generate.PARTS if f"generate.py: {name} -->" not in reference] == []


def unnamed(names, page, *headings):
    """The names that stand in no code span of a reference page, or of its parts with these headings."""
    text = prose_of(REPOSITORY / "docs/reference" / page)
    if headings:
        parts = dict(re.findall(r"(?ms)^#+ (.*?)\n(.*?)(?=^#|\Z)", text))
        text = "".join(parts[heading] for heading in headings)
    spans = " ".join(re.findall(r"`([^`\n]+)`", text))
    return sorted(set(names) - set(re.findall(r"\w+", spans)))


def test_every_public_name_is_in_the_reference():
    assert unnamed(set(aes.__all__) - {"__version__"}, "python.md") == []


def test_the_fields_of_a_report_are_in_the_reference(project):
    project.agent()
    project.cases({"expect": {"contains": "echo"}})
    outcome = project.live()
    report = outcome.json
    parts = [report, report["run"], report["gate"], report["summary"], outcome.case, outcome.trial]
    assert unnamed(set().union(*parts, *outcome.trial["verdicts"]), "reports.md") == []


def fields_of(data, *skipped):
    """The keys at every depth, except below the skipped ones."""
    if isinstance(data, list):
        return {name for item in data for name in fields_of(item, *skipped)}
    if isinstance(data, dict):
        return set(data) | fields_of([value for name, value in data.items() if name not in skipped], *skipped)
    return set()


def test_the_fields_of_a_diff_are_in_the_reference(project):
    def commit():
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "record"]):
            subprocess.run([*git, *command], cwd=project.path, check=True, capture_output=True)

    project.agent()
    project.cases({"expect": {"contains": "hi"}}, {"expect": {"contains": "hi"}})
    project.record()
    project.aes("baseline", "save")
    commit()
    project.edit("cases/suite.yaml", "id: c1", "id: renamed")
    project.record()
    project.edit("agent.py", "Be brief", "Be curt")
    project.provider.script = lambda seen: "No."
    project.record()
    commit()
    report = project.aes("diff", "git:HEAD~1", "git:HEAD", "--format", "json").json
    assert report["causes"] and report["renamed"] and report["regressions"][0]["behaviour"]
    assert report["suite"] and report["effort"]
    assert unnamed(fields_of(report, "run", "summary"), "reports.md", "JSON", "aes diff") == []


def record_one_of_two_cases(project):
    project.agent()
    project.cases({"expect": {"not_contains": "sorry"}}, {"expect": {"contains": "echo"}})
    project.record("-k", "c0")


def test_the_fields_of_a_mutation_report_are_in_the_reference(project):
    record_one_of_two_cases(project)
    report = project.aes("mutate", "--format", "json", offline=True).json
    assert report["cases"][0]["survivors"] and report["left_out"]
    assert unnamed(fields_of(report), "reports.md", "aes mutate") == []


def test_the_fields_of_a_fault_report_are_in_the_reference(project):
    record_one_of_two_cases(project)
    report = project.aes("faults", "--fault", "empty_answer", "--format", "json", offline=True).json
    assert report["cases"][0]["faults"] and report["left_out"]
    assert unnamed(fields_of(report, "outcomes", "left_out"), "reports.md", "aes faults") == []
    assert unnamed(fields_of(report["left_out"]), "reports.md", "aes mutate") == []


def test_the_fields_of_a_comparison_are_in_the_reference(project):
    project.agent()
    project.provider.script = lambda seen: "Sorry." if seen.body["model"] == "other" else "Yes."
    project.cases({"expect": {"not_contains": "sorry", "critical": True}})
    report = project.aes("compare", "--model", "other", "--format", "json").json
    assert report["variants"][1]["critical_failures"] and report["comparisons"][0]["new_critical_failures"]
    assert unnamed(fields_of(report) - {"current", "other"}, "reports.md", "aes compare") == []


def test_the_fields_of_a_recording_are_in_the_reference(project):
    project.agent()
    project.cases({"expect": {"contains": "echo"}})
    project.record()
    recording = json.loads(project.read("recordings/suite/c0.json"))
    (take,) = recording["takes"]
    (exchange,) = take["exchanges"]
    assert unnamed([*recording, *take, *exchange, *exchange["request"], *exchange["reply"]], "file-formats.md") == []


def test_every_kind_of_mutant_is_in_the_reference():
    assert unnamed(MutantKind, "reports.md") == []


@pytest.mark.parametrize("name", TASKS)
def test_a_tasks_page_starts_with_its_commands(name):
    _title, first_block, *_ = (REPOSITORY / f"docs/how-to/{name}.md").read_text(encoding="utf-8").split("\n\n")
    assert first_block.startswith(("```sh\n", "```console\n"))
