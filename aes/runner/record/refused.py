"""The calls of takes that were paid for and not saved. The next `aes record` reuses those that still match.

They are kept redacted, under `.aes/`, which git ignores. Replay never reads them. An error with their file is never
raised, as it only costs the reuse.
"""

import contextlib
import time
from collections.abc import Sequence
from datetime import timedelta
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


def _path(settings: Settings, key: Key) -> Path:
    return recording_path(refused_folder(settings), key)


def read_refused(settings: Settings, key: Key) -> Recording | None:
    with contextlib.suppress(AesError, OSError):
        if time.time() - _path(settings, key).stat().st_mtime < _LONGEST_KEPT.total_seconds():
            return read_recording(_path(settings, key))
    return None


def keep_refused(settings: Settings, key: Key, takes: Sequence[Take], salt: str) -> bool:
    """Write these takes in place of any earlier ones. Return whether any call was written."""
    reusable = tuple(map(_reusable, takes))
    with contextlib.suppress(AesError, OSError):
        if any(take.exchanges for take in reusable):
            scratch_folder(settings.root)
            write_recording(_path(settings, key), Recording(salt=salt, takes=reusable), key)
            return True
    return False


def forget_refused(settings: Settings, key: Key) -> None:
    with contextlib.suppress(OSError):
        _path(settings, key).unlink()


def _reusable(take: Take) -> Take:
    """Return the take with only its models' answers that are not empty, since nothing else is reused."""
    answered = (exchange for exchange in take.exchanges if exchange.billed and not is_undecoded(exchange.reply))
    answered = (exchange for exchange in answered if has_words(exchange) is not False)
    return Take(at=take.at, since=take.since, recorded_choices=take.recorded_choices, exchanges=tuple(answered))
