"""Checks, and the judges that decide them."""

from aes.data.verdict import Verdict

__all__ = ["Verdict"]
