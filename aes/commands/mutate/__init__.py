"""`aes mutate`: would the checks notice if the agent did something else? Start with `scoring`.

`mutants` alters a transcript, `suggestions` finds a check that would notice, and `writeup` tells the user.
"""
