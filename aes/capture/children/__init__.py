"""Noticing the processes that a trial starts, and giving each its route through `capture.proxy`.

`starts` deals with programs, and `forks` with copies of aes, as in a process pool. `of_tools` has
the tape for a marked tool's processes, and `pipes` notices a process that trials share.
"""
