"""The gate and its statistics, as pure functions: results and a baseline go in, and a decision comes out.

Start at `gate.decide`. It asks `certain` for the regressions that need no statistics, and `noise` about the rest.
`baseline` is what a run is compared with. `summary` and `behaviour` give reports their figures and their
differences, and `stats` holds the estimators and exact tests.
"""
