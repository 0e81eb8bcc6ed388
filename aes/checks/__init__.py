"""The checks that judge an agent's work. Start with `check`, which says what one is.

`judging` turns a case's `expect` into checks, by the names in `registry`, runs them and adds their findings up. The
other modules hold the checks, by what they look at. A new check is a subclass of `Check` in one of them, with a line
in `registry.CHECKS`.
"""
