"""The project-wide tape, for calls that belong to no one trial."""

import os
import secrets
from dataclasses import replace

from aes.data.exchange import Ending
from aes.data.result import Drift, Source
from aes.replay.faults import provider_fault
from aes.replay.match import is_identical
from aes.replay.recording import SHARED_FILE, DamagedRecording, read_recording, write_recording
from aes.replay.rules import Rules
from aes.replay.secrets import PLACEHOLDER_KEY, PROVIDER_KEYS
from aes.replay.take import Recording, Take
from aes.replay.tape import EVERYTHING, Tape


class SharedTape:
    """While recording it is always live, even as cases are first replayed: a token that came from the
    recording would be cached by the agent, and then sent to the real service."""

    def __init__(self, rules: Rules, source: Source) -> None:
        self._rules, self._path = rules, rules.settings.recordings_path / SHARED_FILE
        self._old = Recording(salt=secrets.token_hex(8), takes=(Take(),))
        self._damaged = False
        self.import_misses: list[Drift] = []
        """What missed while the agent was imported, which makes every trial stale."""
        try:
            self._old = (source is not Source.LIVE and read_recording(self._path)) or self._old
        except DamagedRecording:
            if source is Source.REPLAY:
                raise
            self._damaged = True
        live = () if source is Source.REPLAY else EVERYTHING
        self.tape = rules.shared = Tape(rules, self._old.takes[0], live, salt=self._old.salt)

    def set_placeholder_keys(self) -> list[str]:
        """Give every missing credential a stand-in, and return the names that got one."""
        names = [name for name in {*PROVIDER_KEYS, *self._old.credentials} if not os.environ.get(name)]
        os.environ.update(dict.fromkeys(names, PLACEHOLDER_KEY))
        return names

    def as_recorded(self) -> Recording:
        """The old exchanges, with this run's added or in their place."""
        old = self._old.takes[0]
        kept = list(old.exchanges)
        for new in () if provider_fault(self.tape) else self.tape.redacted():
            same = [at for at, exchange in enumerate(kept) if is_identical(exchange.request, new.request)]
            if not same:
                kept.append(new)
            elif kept[same[0]].reply != new.reply and new.reply.ending is Ending.WHOLE:
                kept[same[0]] = new
        credentials = {*self._old.credentials, *self._rules.secrets.variables}.difference(PROVIDER_KEYS)
        return replace(self._old, credentials=tuple(sorted(credentials)), takes=(Take(exchanges=tuple(kept)),))

    def save(self) -> None:
        """Safe to call after every case: a case's recording must never reach disk without what it needs."""
        recording = self.as_recorded()
        if recording != self._old or self._damaged:
            write_recording(self._path, recording)
            self._old, self._damaged = recording, False
