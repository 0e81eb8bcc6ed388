"""Checks, and the judges that decide them. Start with `check`, which says what one is.

`plan` turns a case's `expect` into checks, by the names in `registry`. `judging` runs them on a conversation and
adds their verdicts up. The checks that a model decides are in `model`.
"""
