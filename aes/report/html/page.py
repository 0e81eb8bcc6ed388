"""One HTML file that needs no network: a template of `assets/`, with the styles and scripts inlined."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup, escape

from aes.core.text import spell_controls
from aes.report import figures
from aes.report.json import inert_json

_LOG_COMMAND = re.compile(r"(?m)^([^\S\n]*):(?=:)|#(?=#\[)")


def fill(template: str, scripts: Sequence[str], **values: Any) -> Iterator[str]:
    """The page, in pieces. Every value is escaped, and the browser runs no script but those named."""
    environment = Environment(
        loader=FunctionLoader(_asset),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: _escaped(value) if type(value) is str else value,
    )
    environment.filters |= {
        "as_lines": "\n".join,
        "embedded": _embedded,
        "in_address": _in_address,
        "with_code": _with_code,
        "score": figures.score,
        "seconds": figures.seconds,
    }
    theme_script = _asset("theme.js")
    script = '"use strict";\n' + "\n".join(map(_asset, scripts))
    return environment.get_template(template).generate(
        theme_script=Markup(theme_script),
        script=Markup(script),
        script_hashes=Markup(f"{_hash(theme_script)} {_hash(script)}"),
        **values,
    )


def _asset(name: str) -> str:
    return (files("aes.report.html") / "assets" / name).read_text("utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _escaped(text: str) -> Markup:
    """The file may be printed in a CI log, so a command is written with an entity. The page shows it as it was."""
    escaped = str(escape(spell_controls(text)))
    return Markup(_LOG_COMMAND.sub(lambda match: f"{match[0][:-1]}&#{ord(match[0][-1])};", escaped))


def _embedded(value: Any) -> Markup:
    """JSON that can stand in a `script` element."""
    return Markup(inert_json(value).replace("<", "\\u003c"))


def _in_address(text: str) -> str:
    return quote(text, errors="replace")


def _with_code(text: str) -> Markup:
    """Words between backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(_escaped(text))))
