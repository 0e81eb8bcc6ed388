"""The calls of takes that were paid for and not saved. The next `aes record` reuses those that still match.

They are kept redacted, under `.aes/`, which git ignores. Replay never reads them.
"""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from aes.capture.soundness import has_words
from aes.core.errors import AesError
from aes.core.files import scratch_folder
from aes.core.result import Key
from aes.recording.file import read_recording, recording_path, write_recording
from aes.recording.take import Recording, Take
from aes.redaction.redactor import is_undecoded
from aes.settings import Settings

_LONGEST_KEPT = timedelta(days=7)
"""An older answer would pass for one that the model has just given."""


def refused_folder(settings: Settings) -> Path:
    return settings.root / ".aes" / "refused"


class RefusedTakes:
    """The unsaved takes of one case. An error with their file is never raised, as it only costs the reuse."""

    def __init__(self, settings: Settings, key: Key) -> None:
        self._root = settings.root
        self._key = key
        self._path = recording_path(refused_folder(settings), key)

    def read(self) -> Recording | None:
        with contextlib.suppress(AesError, OSError):
            written = datetime.fromtimestamp(self._path.stat().st_mtime, UTC)
            if datetime.now(UTC) - written < _LONGEST_KEPT:
                return read_recording(self._path)
        return None

    def keep(self, takes: Sequence[Take], salt: str) -> bool:
        """Write these takes in place of any earlier ones. Return whether any call was written."""
        takes = [_reusable(take) for take in takes]
        if not any(take.exchanges for take in takes):
            return False
        with contextlib.suppress(AesError, OSError):
            scratch_folder(self._root)
            write_recording(self._path, Recording(salt=salt, takes=tuple(takes)), self._key)
            return True
        return False

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def _reusable(take: Take) -> Take:
    """Return the take with only its models' answers that are not empty, since nothing else is reused."""
    answered = (exchange for exchange in take.exchanges if exchange.billed and not is_undecoded(exchange.reply))
    answered = (exchange for exchange in answered if has_words(exchange) is not False)
    return Take(at=take.at, since=take.since, recorded_choices=take.recorded_choices, exchanges=tuple(answered))
