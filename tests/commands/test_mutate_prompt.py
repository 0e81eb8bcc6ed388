"""`aes mutate --prompt` says which cases notice each line of a prompt."""

import os
import sys

import pytest

from tests.commands.test_blame import AGENT
from tests.project import REPOSITORY
from tests.rule_model import Shop

SOURCES = {
    "policy.md": ("Be polite.\r\n\r\nNever refund sales.\r\n", "open('policy.md').read()", [1, 3]),
    "rules.py": (
        'import os\nNAME = "Acme"\nTEXT = f"""Be polite at {NAME}, and say "hi".\n'
        'Don\'t shout."""\nTEXT += (\n    "\\nNever refund sales.\\n"\n)\n# Never refund sales.\n',
        "__import__('rules').TEXT",
        [3, 4, 6],
    ),
    "rules.yaml": (
        "role: You are a clerk.\nstyle: |\n  Be polite.\nrules:\n  - Never refund sales.\n  - Sign it.\n",
        "'{role}\\n{style}'.format(**(y := __import__('yaml').safe_load(open('rules.yaml')))) + '\\n'.join(y['rules'])",
        [1, 3, 5, 6],
    ),
    "rules.j2": (
        "You work for {{ name }} today.\n{% if name %}Be polite.\n{% endif %}\nNever refund sales.\n",
        "__import__('jinja2').Template(open('rules.j2').read()).render(name='Acme')",
        [1, 2, 4],
    ),
}


def recorded(project, name, *kinds):
    shop = Shop(project)
    shop.cases(*kinds)
    text, reading, _ = SOURCES[name]
    (project.path / name).write_bytes(text.encode())
    project.agent(f"{AGENT}\nPROMPT = {reading}\n")
    assert project.record("--no-verify").code == 0
    return shop


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_it_takes_out_the_lines_that_are_sent_and_no_syntax(project, name):
    recorded(project, name, "sales")
    outcome = project.aes("mutate", "--prompt", name, "--format", "json")
    lines = outcome.json["lines"]
    assert outcome.code == 0 and [line["line"] for line in lines] == SOURCES[name][2]
    for line in lines:
        assert (line["noticed_by"], line["undecided_by"]) == (["suite/sales"] * ("refund" in line["text"]), [])
    assert outcome.json["score"] == 1 / len(lines)
    assert (project.path / name).read_bytes() == SOURCES[name][0].encode()


@pytest.mark.slow
def test_a_dry_run_is_free_and_a_spent_budget_decides_nothing(project):
    shop = recorded(project, "policy.md", "sales")
    dry = project.aes("mutate", "--prompt", "policy.md", "--dry-run", offline=True)
    assert dry.code == 0 and "Taking out 2 lines for 1 case: about 8 live trials" in dry.out and "$" in dry.out
    spent = project.aes("mutate", "--prompt", "policy.md", "--max-cost", "0", offline=True)
    assert spent.code == 1 and "2 lines undecided" in spent.out and "0 of 2 lines" in spent.out
    low = project.aes("mutate", "--prompt", "policy.md", "--min-score", "0.6", "-o", ".aes/p.html")
    assert low.code == 1 and "policy.md:1 (3 tokens): Be polite." in low.out
    assert "suite/sales" in project.read(".aes/p.html").partition("Never refund sales.")[2]
    shop.model.ignores.add("sales")
    assert project.aes("mutate", "--prompt", "policy.md", "--format", "json").json["score"] == 0
    assert "hold a line of aes.toml" in project.aes("mutate", "--prompt", "aes.toml", offline=True).err
    assert project.aes("mutate", "--dry-run").code == 2


@pytest.mark.slow
def test_a_variable_that_a_trial_sets_reaches_the_library_that_it_then_imports(project, provider):
    recorded(project, "policy.md", "sales")
    project.write(".gitignore", "env/\n")
    project.write("env/site-packages/library.py", "import os\nMODE = os.getenv('MODE')")
    in_trial = "os.environ['MODE'] = 'set'\n    import library\n    return answer if library.MODE else 'Refused'"
    project.edit("agent.py", "return answer", in_trial)
    env = {"PYTHONPATH": os.pathsep.join(map(str, (REPOSITORY, project.path / "env/site-packages")))}
    asked = len(provider.seen)
    report = project.aes("mutate", "--prompt", "policy.md", "--format", "json", env=env, python=sys.executable).json
    assert [line["noticed_by"] for line in report["lines"]] == [[], ["suite/sales"]]
    assert report["trials"] == len(provider.seen) - asked
