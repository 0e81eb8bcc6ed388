"""The HTML report: one file that needs no network.

Start at `run.py`, which fills the template. `cases.py` and `trend.py` make its data, and `page.py` inlines the
styles and scripts of `assets/`. The cases are JSON in the page, and its scripts draw them when they are asked for.
"""
