"""What is kept between runs: the SQLite history and the baseline file."""

from aes.store.history import ResultStore

__all__ = ["ResultStore"]
