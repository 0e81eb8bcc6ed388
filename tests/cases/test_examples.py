import pytest

SUITE = """
cases:
  - id: capital
    examples: %s
    input: What is the capital of {{country}}?
    expect: {contains: "{{city}}"}
"""
WANTED = {
    "capital[France]": ("What is the capital of France?", {"contains": "Paris"}),
    "capital[Perú]": ("What is the capital of Perú?", {"contains": "Lima, Lima"}),
}


def seen(cases):
    return {name: (case.input, case.expect) for name, case in cases.items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", 'country,city\nFrance,Paris\nPerú,"Lima, Lima"\n'),
        ("rows.csv", "\ufeffCountry ;CITY;notes\r\nFrance;Paris;a,b,c\r\n;;\r\n\r\nPerú;Lima, Lima;\r\n"),
        ("rows.csv", 'sep=,\nCapitals, 2024\n\ncity, country,,\n Paris , France,,\n"Lima, Lima", Perú,,\n'),
        ("rows.tsv", "country\tcity\nFrance\tParis\ncountry\tcity\nPerú\tLima, Lima"),
        ("rows.jsonl", '{"country": "France", "city": "Paris"}\n\n{"Country": "Per\\u00fa", "city": "Lima, Lima"}\n'),
        ("rows.yaml", "- {country: France, city: Paris}\n- {country: Perú, city: 'Lima, Lima'}"),
    ],
)
def test_rows_as_people_save_them(load, name, text):
    assert seen(load(SUITE % name, **{name: text})) == WANTED


def test_ids_survive_sorting_new_rows_and_a_changed_expectation(load):
    rows = ["{country: Côte d'Ivoire, city: a}", "{country: Côte d Ivoire, city: b}", "{country: Chad, city: c}"]
    before = {case.input: name for name, case in load(SUITE % f"[{', '.join(rows)}]").items()}
    changed = ["{country: Peru, city: d}", *(row.replace("city: ", "city: new ") for row in reversed(rows))]
    after = {case.input: name for name, case in load(SUITE % f"[{', '.join(changed)}]").items()}
    assert len(set(before.values())) == 3
    assert before.items() <= after.items()


def test_ids_come_from_an_id_column_or_a_placeholder_and_never_collide(load):
    assert list(load(SUITE % "[{id: fr, country: France, city: Paris}]")) == ["capital[fr]"]
    assert list(load(SUITE.replace("capital\n", "in-{{city}}\n") % "[{country: Chad, city: X}]")) == ["in-X"]
    twice = "[{country: Chad, city: X}, {country: Chad, city: Y}]"
    assert list(load(SUITE % twice)) == ["capital[Chad]", "capital[Chad~2]"]


def test_values_are_plain_text(load):
    row = r"[{country: '{{city}} \1 ${HOME} {% raw %}: [x', city: 010}]"
    [case] = load(SUITE % row).values()
    assert case.input == r"What is the capital of {{city}} \1 ${HOME} {% raw %}: [x?"
    assert case.expect == {"contains": "010"}


def test_numbers_reach_the_agent_as_text_and_checks_as_numbers(project):
    project.agent("def run(text): return {'doubled': int(text.strip()) * 2}")
    project.write("cases/rows.csv", "n,doubled\n2,4\n3,7\n")
    project.cases({"examples": "rows.csv", "input": "{{n}}", "expect": {"json_path": {"doubled": "{{doubled}}"}}})
    assert project.live().statuses == {"c0[2]": "passed", "c0[3]": "failed"}


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("rows.csv", "contry,city\nFrance,Paris", 'rows.csv:1: the header has no column "country". Did you mean'),
        ("rows.csv", "country,city\nPeru,Lima, Lima", "rows.csv:2: this row has 3 cells, and the header has 2"),
        ("rows.csv", "country,city\nFrance,Paris\nPeru", "rows.csv:3: this row has 1 cell,"),
        ("rows.csv", 'country,city\nFrance,"Paris\nPeru,Lima', "rows.csv:2: not valid CSV"),
        ("rows.csv", "country,city,City\na,b,c", 'rows.csv:1: two columns are named "city"'),
        ("rows.csv", "country,city\n", 'suite.yaml:3: "examples" has no rows'),
        ("rows.csv", "country,city\nFrance,\n", "(with the row at cases/rows.csv:2)"),
        ("rows.jsonl", '{"country": "a", "city": "b"}\n{"country": "a"', "rows.jsonl:2: not valid JSON"),
        ("rows.jsonl", '{"country": "a", "cty": "b"}', 'rows.jsonl:1: this row has no "city". Did you mean "cty"?'),
        ("rows.jsonl", "[" * 5000 + "]" * 5000, "rows.jsonl:1: nested deeper than the limit"),
        ("rows.xlsx", "PK", "Save them as CSV or JSONL"),
    ],
    ids=range(11),
)
def test_mistakes_in_rows(refusal, name, text, said):
    [line] = refusal(SUITE % name, **{name: text})
    assert said in line


def test_rows_that_nothing_uses_or_that_are_not_there(refusal):
    assert 'suite.yaml:3: there is no file "gone.csv"' in refusal(SUITE % "gone.csv")[0]
    assert "no `{{name}}` takes a value" in refusal("[{id: a, input: hi, examples: [{x: 1}], expect: {equals: a}}]")[0]


def test_a_small_file_cannot_fill_the_memory(refusal):
    suite = "[{id: a, examples: rows.csv, input: '%s', expect: {equals: a}}]" % ("{{x}}" * 1000)
    assert "expand past the limit" in refusal(suite, **{"rows.csv": "x\n" + "y" * 600_000})[0]


def test_a_column_can_say_which_rows_are_skipped(load):
    suite = "[{id: '{{n}}', input: hi, skip: '{{skip}}', examples: rows.csv, expect: {equals: a}}]"
    cases = load(suite, **{"rows.csv": "n,skip\na,FALSE\nb,0\nc,No\nd,\ne,true\nf,too slow"})
    assert [name for name, case in cases.items() if case.skip] == ["e", "f"]


def test_a_cell_that_repeats_its_columns_name_is_a_row(load):
    suite = "[{id: a, input: '{{word}}', examples: rows.csv, expect: {equals: a}}]"
    assert list(load(suite, **{"rows.csv": "word,note\nWord,a noun\nword,note\nrun,a verb"})) == ["a[Word]", "a[run]"]
