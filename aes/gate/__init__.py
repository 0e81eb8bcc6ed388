"""The gate and its statistics, as pure functions: results and a baseline go in, and a decision comes out.

Start at `gate.decide`. It asks `certain` for the regressions that need no statistics, `noise` about each other
case, and `drop` about the suite as a whole. Before that, `reruns` plans the further trials that those two need.

`baseline` is what a run is compared with, and `pooling` gives it history's counts. `summary` and `behaviour` give
reports their figures and their differences, and `stats` holds the estimators and exact tests.
"""
