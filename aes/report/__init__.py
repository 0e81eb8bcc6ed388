"""Renders results as terminal text, Markdown, HTML, JSON and JUnit.

Start at `document.py`. A `Document` is a list of blocks of plain text, and `terminal.py`, `markdown.py` and `html.py`
each render it and escape it for their format. `describe.py` turns a `Report`, which is a run with the gate's decision
on it, into a `Document`. A command that reports no run, such as `aes compare`, builds its own.

A new kind of block is one class in `document.py`, and one branch in `terminal._block`, in `markdown._block` and in
`assets/document.html`. A new section of a run's report is one function in `describe.py`.

- `report.py`: the `Report`, and the choice of a format.
- `stored.py`: the `Report` of a run that has ended, for `aes report`, `aes merge` and `aes diff`.
- `wording.py`: the words for a number, a case or a trial, which every format shares.
- `json.py`, `junit.py` and the run viewer of `html.py` list every case, so they read the `Report` itself.
- `actions.py`: the summary and annotations of GitHub Actions.
- `trials.py`: one trial step by step, for `aes show` and the viewer.
- `history.py`: what `aes history` and `aes baseline` print.
"""

from aes.report.report import Report, format_of, render, save

__all__ = ["Report", "format_of", "render", "save"]
