"""Running cases. Start with `session`, and then follow one case through `case`, `trial`, `transcribe` and `conclude`.

`run` adds the history and the gate, `record` does `aes record` for one case, and `workers` uses other processes.
"""
