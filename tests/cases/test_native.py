import json
import os
import sys

import pytest

ECHO = "def run(message): return message"
GOOD = "cases: [{id: a, input: hi, expect: {contains: hi}}]"


def test_every_mistake_is_named_at_once_with_its_line(project):
    project.write(
        "cases/suite.yaml",
        """
        default: {timeout: 5}
        cases:
          - id: indented
            input: hi
            expect:
            contains: hi
          - id: typo
            input: hi
            expect: {contain: hi}
          - id: doubled-key
            input: hi
            expect:
              contains: a
              contains: b
          - id: doubled-key
            input: hi
            expect: {equals: hi}
          - id: no-checks
            input: hi
          - id: too-deep
            input: hi
            expect:
              equals: hi
              tags: [smoke]
          - {id: wrong, input: hi, trials: many, tag: x, expect: {regex: "("}}
          - {id: two, input: hi, turns: [hi], expect: {equals: hi}}
          - {id: wrong, input: hi, trials: 0, expect: {equals: hi}}
        """,
    )
    project.write("cases/other.json", '{"cases": [\n  {"id": "a",}\n]}')
    outcome = project.aes("run")
    assert outcome.code == 2
    for expected in (
        "cases/other.json:2: not valid JSON",
        'suite.yaml:1: unknown key "default". Did you mean "defaults"?',
        'suite.yaml:6: "contains" is a check. Indent it under `expect`.',
        'suite.yaml:9: unknown check "contain". Did you mean "contains"?',
        'suite.yaml:14: the key "contains" is given twice',
        'suite.yaml:15: the id "doubled-key" is already used at cases/suite.yaml:10',
        'suite.yaml:18: case "no-checks" has no checks',
        'suite.yaml:24: "tags" belongs to the case',
        'suite.yaml:25: "trials": expected a whole number, found "many".',
        'suite.yaml:25: unknown key "tag". Did you mean "tags"?',
        'suite.yaml:25: "regex": "(" is not a regular expression',
        'suite.yaml:26: case "two" needs one of input, turns and simulate, but has input and turns',
        'suite.yaml:27: the id "wrong" is already used at cases/suite.yaml:25',
    ):
        assert expected in outcome.err


def test_a_mistake_in_what_cases_share_is_named_once_where_it_stands(refusal):
    lines = refusal("""
        defaults:
          timeout: soon
          expect: {not_contain: sorry}
        policies:
          - id: polite
            not_contain: idiot
        cases:
          - {id: a, input: hi, expect: {contains: hi}}
          - {id: b, input: hi, timeout: 5, expect: {contains: hi}}
          - {id: c, input: hi, timeout: 5, policies: [{id: own, equal: x}], expect: {contains: hi}}
    """)
    assert [line.split(":")[1] for line in lines] == ["2", "3", "6", "10"]


def test_defaults_add_tags_and_checks_and_give_way_otherwise(load):
    cases = load("""
        agent: a:b
        defaults: {timeout: 5, tags: all, input: hello, expect: {not_contains: sorry}}
        cases:
          - {id: a}
          - {id: b, turns: [hi], timeout: 9, agent: c:d, tags: [own], expect: {contains: hi}}
    """)
    a, b = cases.values()
    assert (a.input, a.timeout, a.agent, a.tags, a.expect) == ("hello", 5, "a:b", ["all"], [{"not_contains": "sorry"}])
    assert (b.input, b.timeout, b.agent, b.tags) == (None, 9, "c:d", ["own", "all"])
    assert b.expect == [{"contains": "hi"}, {"not_contains": "sorry"}]


def test_scalars_are_the_text_as_typed(project):
    typed = ["no", "010", "1.10", "12:30", "1e3", "0x1F", "2024-01-02", "1_000", "True", "391", ".5", "${HOME}"]
    project.agent(ECHO)
    lines = [f"  - id: {text}\n    input: '{text}'\n    expect:\n      equals: {text}\n" for text in typed]
    lines += [f"  - id: in {text}\n    input: {text}\n    expect:\n      equals: '{text}'\n" for text in typed]
    project.write("cases/suite.yaml", "cases:\n" + "".join(lines))
    assert project.live().statuses == dict.fromkeys([*typed, *(f"in {text}" for text in typed)], "passed")


@pytest.mark.parametrize("options", [{}, {"ensure_ascii": False}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_json_means_what_it_means_to_a_json_parser(load, options):
    value = {"text": "😀 é \\ud83d \u2028 \x85 \t / # : no", "n": [1, -2.5, 1e20, True, None], "quoted": "12"}
    text = json.dumps([{"id": "a", "input": value, "expect": {"contains": "x"}}], **options)
    assert load(**{"suite.json": text})["a"].input == value


@pytest.mark.parametrize("saved", [lambda b: b"\xef\xbb\xbf" + b, lambda b: b.replace(b"\n", b"\r\n")])
def test_a_file_saved_on_windows_reads_the_same(load, in_project, saved):
    clean = load("cases:\n  - id: a\n    input: |\n      one\n      two\n    expect: {contains: é}\n")
    path = in_project.path / "cases/suite.yaml"
    path.write_bytes(saved(path.read_bytes()))
    assert load() == clean


def test_anchors_merges_and_several_documents(load):
    cases = load("""
        x-base: &base {input: hi, expect: {contains: hi}}
        cases: [{<<: *base, id: a, input: own}]
        ---
        - {id: b, input: !!str 12, expect: {contains: hi}}
    """)
    assert {name: case.input for name, case in cases.items()} == {"a": "own", "b": "12"}


def test_a_tag_is_never_ignored(refusal):
    [line] = refusal("cases:\n  - id: a\n    input: !include big.txt\n    expect: {contains: x}")
    assert line.startswith('cases/suite.yaml:3: the YAML tag "!include" is not supported')


def test_cyrillic_and_emoji_under_an_ascii_locale(project):
    project.agent(ECHO)
    project.write("cases/набор.yaml", "cases: [{id: привет, input: мир 🌍, expect: {contains: луна}}]")
    locale = {"LC_ALL": "C", "LANG": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    outcome = project.aes("run", "--output", "report.json", env=locale, python=sys.executable)
    assert outcome.code == 1
    assert "1 failed" in outcome.out
    assert "мир 🌍" in project.read("report.json")
    assert json.loads(project.read("report.json"))["cases"][0]["suite"] == "набор"


def test_true_and_an_empty_mapping_ask_for_a_workspace(load):
    cases = load("""
        defaults: {input: hi, expect: {files: out.txt}}
        cases: [{id: a, workspace: true}, {id: b, workspace: {}}]
    """)
    assert cases["a"].workspace is not None
    assert cases["a"].workspace == cases["b"].workspace


def test_what_lies_among_the_cases_is_not_taken_for_a_suite(load):
    files = {
        "agent.yaml": "name: a\nprotocol: command\nconnection: {command: [cat]}",
        "goals.yaml": "goals: [{id: g, objective: Ask.}]",
        "a_rows.json": '[{"id": "r", "input": "hi"}]',
        "shape.json": '{"type": "object"}',
        "fixture/package.json": '{"name": "cart"}',
        "fixture/broken.yaml": "a: [",
        "fixture/cart.py": "raise SystemExit('imported')",
        "README.md": "# Our cases",
        "_draft.yaml": "nonsense",
    }
    suite = """
        cases:
          - {id: a, input: "{{input}}", examples: a_rows.json, expect: {json_schema: cases/shape.json}}
          - {id: b, input: hi, workspace: {copy_from: cases/fixture}, expect: {files: cart.py}}
    """
    assert list(load(suite, **files)) == ["a[r]", "b"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("stray.yaml", "name: something", "this is not a suite, and no suite uses it"),
        ("stray.json", '[{"question": "hi"}]', "this is not a suite, and no suite uses it"),
        ("stray.yaml", "case:\n  - id: a", 'unknown key "case". Did you mean "cases"?'),
        ("stray.yaml", "# nothing", "the file is empty"),
        ("stray.json", "", "the file is empty"),
        ("stray.yaml", "cases: []", "one or more cases"),
        ("stray.yaml", "cases: [", "not valid YAML"),
        ("stray.yaml", "cases:\n  - id:\xa0a\n    input: hi", "no-break space"),
        ("stray.json", "```json\n[]\n```", "Remove the ``` lines"),
    ],
)
def test_no_file_is_skipped_silently(refusal, name, text, said):
    [line] = refusal(GOOD, **{name: text})
    assert line.startswith(f"cases/{name}")
    assert said in line


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_linked_folders_are_read_once(load, in_project):
    in_project.write("elsewhere/more.yaml", GOOD.replace("id: a", "id: b"))
    load(GOOD)
    (in_project.path / "cases/linked").symlink_to("../elsewhere")
    (in_project.path / "cases/circle").symlink_to(".")
    assert {case.key for case in load().values()} == {("suite", "a"), ("linked/more", "b")}


LAUGHS = "x-0: &a0 [ha]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 12))
WIDE = "x-a: &a [" + "1, " * 2000 + "]\ndefaults: {context: [" + "*a, " * 1000 + "]}\ncases: [" + "{id: a}, " * 9 + "]"


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.yaml", LAUGHS, "aliases expand past the limit"),
        ("a.yaml", "cases: " + "[" * 100_000, "deeper than the limit of 100 levels"),
        ("a.json", "[" * 100_000, "deeper than the limit of 100 levels"),
        ("a.yaml", "cases: &a [*a]", "no anchor &a ends before this"),
        ("a.yaml", WIDE, "expand past the limit of 10,000,000 values"),
        ("a.yaml", "cases:\n" + "- x\n" * 5000, "reading stopped at 1,000 mistakes"),
    ],
    ids=["aliases", "yaml depth", "json depth", "cycle", "defaults", "mistakes"],
)
def test_limits(refusal, name, text, said):
    assert said in refusal(**{name: text})[-1]


def test_a_file_past_the_size_limit_is_not_read(refusal, in_project):
    os.truncate(in_project.write("cases/big.yaml", GOOD), 65 * 2**20)
    assert refusal() == ["cases/big.yaml: the file is larger than the limit of 64 MB. Split it."]


def test_copying_the_whole_project_hides_no_broken_suite(refusal):
    [line] = refusal("[{id: a, input: hi, workspace: {copy_from: .}, expect: {files: a}}]", **{"b.yaml": "cases: ["})
    assert line.startswith("cases/b.yaml")


def test_a_doubled_policy_id_is_refused(refusal):
    policies = "policies:\n- {id: p, contains: a}\n- {id: p, contains: b}\n"
    assert refusal(policies + GOOD) == ['cases/suite.yaml:3: two policies have the id "p". Rename one.']


def test_a_file_of_goals_that_has_only_its_description_yet_is_no_mistake(load):
    cases = load("cases: [{id: a, input: hi, expect: {contains: hi}}]", **{"goals.yaml": "description: to come"})
    assert list(cases) == ["a"]
