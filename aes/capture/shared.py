"""The project-wide tape, for calls that belong to no one trial, and its file."""

import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from aes import providers
from aes.capture.group import TapeGroup
from aes.capture.policy import Replay, Reuse, TapePolicy
from aes.capture.soundness import Unanswered, unanswered
from aes.capture.tape import Tape
from aes.core.errors import Miss
from aes.core.exchange import Channel, Ending, Exchange, Kind, Request
from aes.core.files import locked
from aes.core.result import Drift, Key, Source
from aes.core.transcript import BlindSpot, ToolRun, unseen_model_call
from aes.providers.environment import PLACEHOLDER_KEY, fill_in, replay_variables
from aes.recording.file import SHARED_FILE, DamagedRecording, read_recording, recorded_needs, write_recording
from aes.recording.lookup import Rules, is_identical
from aes.recording.take import Recording, Take
from aes.redaction.redactor import is_undecoded

_UNOWNED = "a thread that belongs to no trial called a model, so that call is in no transcript"
_OWN_IT = "Hand work to such a thread through a ThreadPoolExecutor, or with contextvars.copy_context()"


class SharedTape(Tape):
    """Takes the calls made at import, by threads of no trial, and to `shared_requests`. A reply serves many times.

    While recording it is always live, even as cases are first replayed: a token that came from the
    recording would be cached by the agent, and then sent to the real service.
    """

    def __init__(self, rules: Rules, source: Source, salt: str) -> None:
        """Raises `DamagedRecording` in replay. Recording writes a damaged file anew."""
        self._path = rules.settings.recordings_path / SHARED_FILE
        self._saved = Recording(salt=salt, takes=(Take(),))
        self._is_damaged = False
        self._checked_for_additions = 0
        self._import_misses: Sequence[Drift] = ()
        self._import_error = ""
        self._looked_at = 0
        self._suspects: list[Exchange] = []
        """The calls that went out and are not known to have been answered."""
        try:
            if source is not Source.LIVE:
                self._saved = read_recording(self._path) or self._saved
        except DamagedRecording:
            if source is Source.REPLAY:
                raise
            self._is_damaged = True
        take = self._saved.takes[0]
        super().__init__(rules, Replay(take) if source is Source.REPLAY else Reuse(take), salt=self._saved.salt)
        self._group.share(self)

    @property
    def group(self) -> TapeGroup[Tape]:
        return self._group

    def open_trial(self, policy: TapePolicy, salt: str, key: Key | None = None) -> Tape:
        """A trial's tape. Until it is closed, whatever goes wrong on the shared one counts against it."""
        tape = Tape(self.rules, policy, salt=salt, key=key, group=self._group)
        self._group.add(tape)
        if self.unrecordable:
            tape.refuse_saving(self.unrecordable)
        if self._import_misses:
            tape.miss(Channel.AGENT, *self._import_misses)
        if self._import_error:
            tape.fail(self._import_error)
        return tape

    def end_imports(self) -> None:
        """What has missed so far did so as the agent was imported, which makes every trial stale."""
        self._import_misses = self.misses.get(Channel.AGENT, ())
        self._import_error = self.harness_error

    def play(self, channel: Channel, request: Request) -> tuple[Exchange, bool]:
        if providers.is_model_call(request) and not self.rules.is_shared(request.url):
            for tape in self._group.running:
                tape.warn(f"{_UNOWNED.capitalize()}. {_OWN_IT}.")
                tape.note_blind_spot(unseen_model_call(_UNOWNED, _OWN_IT, is_chat=providers.is_chat(request)))
        if request.kind is Kind.TOOL and "mcp" not in request.body:
            self._note_unowned_tool(request.url)
        return super().play(channel, request)

    def note_tool_run(self, run: ToolRun) -> None:
        self._note_unowned_tool(run.call.name)

    def _note_unowned_tool(self, name: str) -> None:
        for tape in self._group.running:
            tape.note_blind_spot(BlindSpot(f"a thread that belongs to no trial called {name}", _OWN_IT, names=(name,)))

    def miss(self, channel: Channel, *drifts: Drift) -> BaseException:
        """Nobody knows whose call it was, so every running trial is stale. The caller is never aborted."""
        for tape in self._group.running:
            tape.miss(Channel.AGENT, *drifts)
        return Miss(*super().miss(channel, *drifts).args)

    def fail(self, reason: str) -> None:
        super().fail(reason)
        for tape in self._group.running:
            tape.fail(reason)

    def failure(self) -> Unanswered | None:
        """A shared call that went out and got no answer. Nobody knows which trials needed it."""
        new = self.paid[self._looked_at :]
        self._looked_at += len(new)
        calls = [exchange for exchange in (*self._suspects, *new) if exchange.request.kind is Kind.HTTP]
        under_way = [exchange for exchange in calls if self._is_under_way(exchange)]
        failures = list(unanswered(self, (exchange for exchange in calls if not self._is_under_way(exchange))))
        self._suspects = [*(failure.exchange for failure in failures), *under_way]
        return failures[0] if failures else None

    def _is_under_way(self, exchange: Exchange) -> bool:
        period = self.period_of(exchange)
        return period is not None and period.end == math.inf

    def _use_up(self, recorded: Exchange) -> None:
        pass

    def _add(self, exchange: Exchange) -> None:
        if not self.is_offline:
            super()._add(exchange)

    def set_placeholder_keys(self) -> list[str]:
        """Give every missing variable that the recordings need a stand-in, and return the names that got one."""
        return fill_in(self._placeholders)

    @cached_property
    def _placeholders(self) -> dict[str, str]:
        needs = recorded_needs(self.rules.settings.recordings_path)
        return dict.fromkeys(self._saved.credentials, PLACEHOLDER_KEY) | replay_variables(needs)

    @property
    def saved(self) -> Recording:
        """What the file holds."""
        return self._saved

    def save(self) -> None:
        """Called before each case is saved, so that none reaches disk without the shared calls it needs."""
        self._save(lambda: () if self.failure() else self.redacted(), self.rules.secrets.variables)

    def save_additions(self) -> None:
        """For a case that stays as it is. Calls that the file lacks are added, and those that it has are left."""
        made = list(self._exchanges)
        if self.failure() or len(made) == self._checked_for_additions:
            return
        if not any(map(self._is_under_way, made)):
            self._checked_for_additions = len(made)
        is_new = [self._lookup.find(exchange.channel, exchange.request) is None for exchange in made]
        if any(is_new):
            self._save(lambda: itertools.compress(self.redacted(), is_new), self.rules.secrets.variables)

    def merge(self, other: Recording) -> None:
        """Add what a worker saved, perhaps on another machine."""
        self._save(lambda: other.takes[0].exchanges, other.credentials)

    def refuse_saving(self, reason: str) -> None:
        """Nobody knows which trials need the call."""
        super().refuse_saving(reason)
        for tape in self._group.running:
            tape.refuse_saving(reason)

    def _save(self, redacted: Callable[[], Iterable[Exchange]], credentials: Collection[str]) -> None:
        """Another `aes record` may have written the file since it was read. So it is read again, under a lock."""
        if _extended(self._saved, redacted(), credentials) == self._saved and not self._is_damaged:
            return
        with locked(self.rules.settings.root, "shared"):
            try:
                on_disk = read_recording(self._path)
            except DamagedRecording:
                on_disk = None
            if on_disk and on_disk.salt != self._saved.salt:  # Both began with no file, and the other came first.
                self._redactor = self.rules.redactor(on_disk.salt)
            recording = _extended(on_disk or self._saved, redacted(), credentials)
            if recording != on_disk:
                write_recording(self._path, recording)
        self._saved = recording
        self._is_damaged = False


def _extended(saved: Recording, exchanges: Iterable[Exchange], credentials: Iterable[str]) -> Recording:
    """With these calls in place of the same ones, and after all others."""
    kept = list(saved.takes[0].exchanges)
    for new in exchanges:
        if new.reply.ending is Ending.CANCELLED or is_undecoded(new.reply):
            continue
        same = next((at for at, old in enumerate(kept) if is_identical(old.request, new.request)), None)
        if same is None:
            kept.append(new)
        elif kept[same].reply != new.reply:
            kept[same] = new
    # Each case's recording names the providers' keys that were set.
    unnamed = [name for name in credentials if name not in providers.KEY_VARIABLES or not os.environ.get(name)]
    names = tuple(sorted({*saved.credentials, *unnamed}))
    return replace(saved, credentials=names, takes=(Take(exchanges=tuple(kept)),))
