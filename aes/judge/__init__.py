"""Checks, and the judges that decide them. Start with `check`, which says what one is.

`plan` turns a case's `expect` into checks, by the names in `registry`. `judging` runs them on a conversation and
adds their verdicts up. The checks themselves are in `checks` (decided by code or a person) and `model`.
"""

from aes.data.verdict import Verdict

__all__ = ["Verdict"]
