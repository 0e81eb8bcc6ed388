"""The commands of `aes`: each module or package holds one command's flags and work, as its `command`.

Start at `run.py`. `aes.cli` lists the commands. `options.py` declares the options that several share, and `output.py`
sends out their reports.
"""
