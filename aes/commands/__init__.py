"""The commands of `aes`: each module or package of a command's name has it as its `command`. `aes.cli` lists them.

Start at `run.py`, and go on to `running.py`, which has the steps that `aes run` and `aes record` share. `options.py`
has the shared options and prints the reports. `offline.py` replays cases for `aes mutate` and `aes faults`.
"""
