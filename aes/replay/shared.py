"""The project-wide tape, for calls that belong to no one trial."""

import os
from collections.abc import Iterable

from msgspec.structs import replace

from aes.data.exchange import Ending, Exchange
from aes.data.result import Drift, Source
from aes.redaction.secrets import PLACEHOLDER_KEY, PROVIDER_KEYS
from aes.replay.faults import provider_fault
from aes.replay.match import is_identical
from aes.replay.recording import SHARED_FILE, DamagedRecording, read_recording, write_recording
from aes.replay.rules import Rules
from aes.replay.take import Recording, Take
from aes.replay.tape import EVERYTHING, Tape


class SharedTape:
    """While recording it is always live, even as cases are first replayed: a token that came from the
    recording would be cached by the agent, and then sent to the real service."""

    def __init__(self, rules: Rules, source: Source, salt: str) -> None:
        self._rules, self._path = rules, rules.settings.recordings_path / SHARED_FILE
        self.saved = Recording(salt=salt, takes=(Take(),))
        self._must_write = False
        self.import_misses: list[Drift] = []
        """What missed while the agent was imported, which makes every trial stale."""
        try:
            self.saved = (source is not Source.LIVE and read_recording(self._path)) or self.saved
        except DamagedRecording:
            if source is Source.REPLAY:
                raise
            self._must_write = True
        live = () if source is Source.REPLAY else EVERYTHING
        self.tape = rules.shared = Tape(rules, self.saved.takes[0], live, salt=self.saved.salt)

    def set_placeholder_keys(self) -> list[str]:
        """Give every missing credential a stand-in, and return the names that got one."""
        names = [name for name in {*PROVIDER_KEYS, *self.saved.credentials} if not os.environ.get(name)]
        os.environ.update(dict.fromkeys(names, PLACEHOLDER_KEY))
        return names

    def save(self) -> None:
        """Called before each case is saved, so that none reaches disk without the shared calls it needs."""
        self._add(() if provider_fault(self.tape) else self.tape.redacted(), self._rules.secrets.variables)

    def merge(self, other: Recording) -> None:
        """Add what another process saved, which a third may have written over."""
        self._must_write = other != Recording(salt=other.salt, takes=(Take(),))
        self._add(other.takes[0].exchanges, other.credentials)

    def _add(self, exchanges: Iterable[Exchange], credentials: Iterable[str]) -> None:
        kept = list(self.saved.takes[0].exchanges)
        for new in exchanges:
            same = next((at for at, old in enumerate(kept) if is_identical(old.request, new.request)), None)
            if new.reply.ending is Ending.CANCELLED:
                continue
            if same is None:
                kept.append(new)
            elif kept[same].reply != new.reply:
                kept[same] = new
        names = tuple(sorted({*self.saved.credentials, *credentials}.difference(PROVIDER_KEYS)))
        recording = replace(self.saved, credentials=names, takes=(Take(exchanges=tuple(kept)),))
        if recording != self.saved or self._must_write:
            write_recording(self._path, recording)
            self.saved, self._must_write = recording, False
