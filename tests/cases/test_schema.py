import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from aes.cases.schema import case_schema
from tests.project import REPOSITORY


@pytest.fixture(scope="module")
def schema():
    Draft202012Validator.check_schema(described := case_schema())
    return Draft202012Validator(described)


def test_the_example_suites_and_the_docs_fit(schema):
    texts = [path.read_text("utf-8") for path in (REPOSITORY / "cases").glob("*.yaml")]
    for page in ("reference/cases", "reference/checks", "how-to/judge-with-a-model", "how-to/simulate-a-user"):
        texts += re.findall(r"(?s)```yaml\n(# cases/.*?)```", (REPOSITORY / f"docs/{page}.md").read_text("utf-8"))
    assert len(texts) > 4
    for text in texts:
        schema.validate(yaml.load(text, yaml.CSafeLoader))


@pytest.mark.parametrize(
    "mistake", [{"contains": "x"}, {"expect": {"contain": "x"}}, {"trials": 0}, {"expect": {"tools": {"require": "x"}}}]
)
def test_mistakes_do_not_fit(schema, mistake):
    case = {"id": 1, "input": "hi", "expect": {"equals": 391}}
    assert schema.is_valid({"cases": [case]})
    assert not schema.is_valid({"cases": [case | mistake]})
