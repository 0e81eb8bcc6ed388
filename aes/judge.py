"""The public import path of `Verdict`, for users' own judges. aes's checks are in `aes.checks`."""

from aes.core.verdict import Verdict

__all__ = ["Verdict"]
