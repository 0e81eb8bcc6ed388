"""What is kept between runs: the SQLite history and the baseline file."""

from aes.store.result_store import ResultStore

__all__ = ["ResultStore"]
