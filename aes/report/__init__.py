"""Results as something to read: terminal text, JSON, JUnit, Markdown and HTML.

Start at `report.py`. A `Report` is a run with the gate's decision on it, and `formats.py` hands it to a renderer.
What the renderers say is worded once, for all of them:

- `figures.py`: the run as a whole, in numbers.
- `notices.py`: which cases to tell of, worst first.
- `reasons.py`: why one case stands as it does.
- `steps.py`: what happened in one trial.

Those words are plain text. Each renderer escapes them for its own format.

A command that reports no run, such as `aes compare`, says what it found as a `writeup`.
"""

from aes.report.formats import format_of, render, save
from aes.report.report import Report

__all__ = ["Report", "format_of", "render", "save"]
