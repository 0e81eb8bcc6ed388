"""Freeing large requests soon after they are sent.

An httpx response refers to itself, and holds its request. Only the cycle collector frees the two, and that counts
objects, not bytes: it would let hundreds of copies of a long conversation gather.
"""

import gc
import time

_LARGE = 50_000
_WORTH_COLLECTING = 8_000_000
"""Bytes."""
_WORK_FOR_A_COLLECTION = 20
"""A collection takes longer in a larger process, so the next one waits until so many times as much was worked."""


class _Garbage:
    def __init__(self) -> None:
        self._bytes = 0
        self._not_before = 0.0

    def expect(self, size: int) -> None:
        """Note the bytes of a request, and collect those before it once they are many."""
        if size < _LARGE:
            return
        self._bytes += size
        if self._bytes >= _WORTH_COLLECTING and gc.isenabled() and (began := time.process_time()) >= self._not_before:
            self._bytes = 0
            gc.collect()
            self._not_before = began + (time.process_time() - began) * _WORK_FOR_A_COLLECTION


GARBAGE = _Garbage()
