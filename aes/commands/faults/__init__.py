"""`aes faults`: what does the agent do when things break? Start with `trials`.

`injections` chooses what to break, `policy` breaks it, `waiting` skips the back-off, and `writeup` tells the user.
"""
