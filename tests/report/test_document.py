import json
import re

import click
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from msgspec.structs import replace

from aes.commands.options import document_options, emit
from aes.core.errors import AesError
from aes.report.document import Bullets, Code, Document, Grid, Heading, Level, Paragraph, Table
from tests.report.samples import ACTIVE, COMPARISON


@pytest.fixture
def emitted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(document, *args, summary=None):
        @click.command()
        @document_options
        def command(**options):
            raise SystemExit(emit(replace(document, data={"schema": 1, "text": ACTIVE}), options))

        env = {"FORCE_COLOR": None, "CI": "true", "GITHUB_ACTIONS": None, "GITHUB_STEP_SUMMARY": summary}
        return CliRunner().invoke(command, args, env=env, catch_exceptions=False)

    return invoke


def test_the_terminal_aligns_figures_and_ends_with_the_conclusion(emitted):
    outcome = emitted(COMPARISON)
    assert outcome.exit_code == 1
    assert "variant  pass rate  verdict\ncurrent        90%\nmini            8%  worse\n" in outcome.stdout
    assert "case          current  mini\nsuite/refund      3/3   0/3\nsuite/greet       3/3     -\n" in outcome.stdout
    assert outcome.stdout.endswith("\n\nmini is worse than current.\n")


def test_a_long_list_is_cut_unless_verbose(emitted):
    long = Document("aes x", "Done.", Level.GOOD, [Bullets([f"item {n}" for n in range(25)])])
    assert "item 9\n  … and 15 more" in emitted(long).stdout
    assert "item 24" in emitted(long, "--verbose").stdout


def test_each_file_gets_the_format_of_its_extension(emitted, tmp_path):
    emitted(COMPARISON, "-o", "w.json", "-o", "w.md", "-o", "w.html", summary="summary.md")
    assert json.loads((tmp_path / "w.json").read_text()) == {"schema": 1, "text": ACTIVE}
    assert "| suite/refund | 3/3 | 0/3 |" in (tmp_path / "w.md").read_text()
    assert "<h1>mini is worse than current.</h1>" in (tmp_path / "w.html").read_text()
    assert "`<code>refund</code>` was called" in (tmp_path / "w.html").read_text()
    assert (tmp_path / "summary.md").read_text().strip() == (tmp_path / "w.md").read_text().strip()


def test_there_is_no_junit(emitted):
    with pytest.raises(AesError, match=r"Use one of \.json, \.md, \.html"):
        emitted(COMPARISON, "-o", "w.xml")


def test_markdown_keeps_code_with_spaces_as_code(emitted):
    advice = Document("aes x", "Done.", Level.GOOD, [Bullets(['Add `contains: "@a b"`, or `x`'])])
    page = MarkdownIt().render(emitted(advice, "--format", "markdown").stdout)
    assert "<li>Add <code>contains: &quot;@a b&quot;</code>, or <code>x</code></li>" in page


def test_markdown_fits_a_comment(emitted):
    long = Document("aes x", "Done.", Level.GOOD, [Paragraph("word " * 200)] * 100)
    text = emitted(long, "--format", "markdown").stdout
    assert len(text.encode()) <= 60_000
    assert "there is no room" in text


def test_active_text_stays_text(emitted):
    blocks = [Heading(ACTIVE), Paragraph(ACTIVE), Bullets([ACTIVE]), Code(ACTIVE), Table([ACTIVE], [[ACTIVE]])]
    active = Document("aes x", ACTIVE, Level.BAD, [*blocks, Grid(["case", ACTIVE], [[ACTIVE, "-"]])])
    texts = {name: emitted(active, "--format", name).stdout for name in ("terminal", "json", "markdown", "html")}
    for text in texts.values():
        assert "planted" in text
        assert not re.search(r"(?m)^\s*::|##\[|[\x00-\x08\x1b\x9b\u202e]", text)
    assert "<img" not in texts["html"]
    page = MarkdownIt().enable("table").render(texts["markdown"])
    assert not {"a", "img", "script", "h1", "strong"} & set(re.findall(r"<(\w+)", page))
