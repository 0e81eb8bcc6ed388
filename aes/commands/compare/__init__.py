"""`aes compare`: the project as it is against its variants, live. Nothing is stored.

Start at `rounds.compare`. `choosing` says what is compared, `evidence` what the trials show, and `writeup` prints it.
"""
