"""The ways to reach an agent, and the fixtures that it is given.

Start with `base`, which says what the runner needs of an agent, and then read `python`. `loading` finds each case's
agent. `file` reads agent files, whose protocols are `command`, `model`, `http`, `a2a` and `acp`.
"""
