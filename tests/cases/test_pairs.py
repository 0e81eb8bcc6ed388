from aes import load_cases

PERSONAS = """
personas:
  - {id: cfo, name: Finance chief, description: Counts every cent., goals: [price, discount], hides: {team: 8}}
  - {id: dev, description: In a hurry., goals: [price]}
"""
GOALS = """
goals:
  - {id: price, objective: Learn the price., tags: [money], expect: {contains: "12"}}
  - {id: discount, objective: Get 40% off., max_turns: 3, each_turn: {not_contains: 40%}}
  - {id: unused, objective: Nobody wants this., expect: {contains: x}}
"""
FILES = {"personas.yaml": PERSONAS, "goals.yaml": GOALS}
NAMED = "personas: personas.yaml\ngoals: goals.yaml\n"


def pairs(cases):
    return {name: (case.suite, case.simulate.persona.id, case.simulate.goal.id) for name, case in cases.items()}


def test_only_the_listed_pairs_run(load):
    cases = load(NAMED + "defaults: {trials: 2}", **FILES)
    assert list(cases) == ["cfo.price", "cfo.discount", "dev.price"]
    case = cases["cfo.price"]
    assert (case.suite, case.trials, case.tags, case.simulate.persona.hides) == ("suite", 2, ["money"], {"team": 8})


def test_personas_that_a_suite_names_run_there_alone(load):
    assert {case.suite for case in load(NAMED, **FILES).values()} == {"suite"}
    assert len(load_cases()) == 3


def test_cases_choose_a_pair_a_persona_or_all(load):
    suite = """cases:
      - {id: one, simulate: {persona: cfo, goal: discount}}
      - {id: each, simulate: {persona: dev}}
      - {id: inline, simulate: {persona: {description: Shy.}, goal: {objective: Leave.}}, expect: {contains: bye}}
      - {id: every, simulate: all}
    """
    assert {name: pair[1:] for name, pair in pairs(load(NAMED + suite, **FILES)).items()} == {
        "one": ("cfo", "discount"),
        "each[price]": ("dev", "price"),
        "inline": ("user", "goal"),
        "every[cfo.price]": ("cfo", "price"),
        "every[cfo.discount]": ("cfo", "discount"),
        "every[dev.price]": ("dev", "price"),
    }


def test_personas_that_no_suite_names_run_with_the_goals_beside_them(load):
    assert pairs(load(**FILES))["dev.price"] == ("personas", "dev", "price")


def test_mistakes_point_into_the_file_that_holds_them(refusal):
    files = {
        "personas.yaml": PERSONAS.replace("goals: [price]", "goals: [prise]").replace("hides", "hidden"),
        "goals.yaml": GOALS.replace("max_turns: 3", "max_turns: 0"),
    }
    suite = NAMED + "cases:\n  - {id: a, simulate: {persona: cf0, goal: price}}\n  - {id: b, simulate: yes}"
    assert refusal(suite, **files) == [
        'cases/goals.yaml:3: "max_turns": expected 1 or more, found 0.',
        'cases/personas.yaml:2: unknown key "hidden". Did you mean "hides"?',
        'cases/personas.yaml:3: unknown goal "prise". Did you mean "price"?',
        'cases/suite.yaml:4: unknown persona "cf0". Did you mean "cfo"?',
        'cases/suite.yaml:5: "simulate" takes a `persona` and a `goal`, or the word all.',
    ]


def test_a_goals_check_keeps_its_line(refusal):
    files = FILES | {"goals.yaml": GOALS.replace("not_contains", "not_contain")}
    assert refusal(NAMED, **files) == ['cases/goals.yaml:3: unknown check "not_contain". Did you mean "not_contains"?']


def test_a_pair_that_is_not_listed_and_a_cast_with_no_pairs_are_refused(refusal):
    [line] = refusal(NAMED + "cases: [{id: a, simulate: {persona: dev, goal: unused}}]", **FILES)
    assert 'does not list the goal "unused"' in line
    [line] = refusal(NAMED, **FILES | {"personas.yaml": "personas: [{id: a, description: Shy.}]"})
    assert "no persona lists a goal" in line
