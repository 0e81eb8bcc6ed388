"""The project-wide tape, for calls that belong to no one trial, and its file."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from msgspec.structs import replace

from aes import providers
from aes.capture.policy import Action, Replay, Reuse, ReuseTools, Search, TapePolicy
from aes.capture.tape import HAND_OVER_WORK, Tape, TapeGroup
from aes.capture.writes import ImportWrites
from aes.core.exchange import Channel, Ending, Exchange, Kind, Request
from aes.core.files import locked
from aes.core.problem import Problem, ProblemKind, unseen_model_call, unseen_tool_call
from aes.core.result import Source
from aes.providers.environment import PLACEHOLDER_KEY, replay_variables
from aes.recording.file import SHARED_FILE, DamagedRecording, read_recording, recorded_needs, write_recording
from aes.recording.headers import Varied, have_same_marks, uncounted, with_any
from aes.recording.lookup import Lookup, Rules, is_identical
from aes.recording.take import Recording, Take
from aes.redaction.redactor import is_undecoded

_UNOWNED = "a thread that belongs to no trial called a model, so that call is in no transcript"


class _ForAllTrials(TapePolicy):
    """The shared tape's policy. Nobody knows whose call it takes, so its problems count against every running trial."""

    is_shared = True

    def __init__(self, inner: TapePolicy, group: TapeGroup, import_writes: ImportWrites) -> None:
        super().__init__(inner.take)
        self.live_channels = inner.live_channels
        self.reuses_tools = inner.reuses_tools
        self._inner = inner
        self._group = group
        self._import_writes = import_writes

    def decide(self, channel: Channel, request: Request, search: Search) -> Action:
        if providers.is_model_call(request) and not self._group.rules.is_shared(request.url):
            self._group.report_to_all(Problem(ProblemKind.WARNING, f"{_UNOWNED.capitalize()}. {HAND_OVER_WORK}."))
            self._group.report_to_all(unseen_model_call(_UNOWNED, HAND_OVER_WORK, is_chat=providers.is_chat(request)))
        if request.kind is Kind.TOOL and "mcp" not in request.body:
            self.on_tool_run(request.url)
        self._import_writes.note(request)
        return self._inner.decide(channel, request, search)

    def on_tool_run(self, name: str) -> None:
        self._group.report_to_all(
            unseen_tool_call(f"a thread that belongs to no trial called {name}", HAND_OVER_WORK, name)
        )

    def on_problem(self, problem: Problem) -> None:
        if problem.kind in (ProblemKind.MISS, ProblemKind.HARNESS, ProblemKind.UNRECORDABLE):
            self._group.report_to_all(problem)
        if problem.kind is ProblemKind.UNRECORDABLE:
            self._group.inherited.append(problem)


class SharedCalls:
    """The calls made at import, by threads of no trial, and to `shared_requests`: their tape, and `shared.json`.

    While recording, the tape is live even as cases are first replayed. A token that came from the recording would
    be cached by the agent, and then sent to the real service.
    """

    def __init__(self, rules: Rules, source: Source, salt: str, *, reuses_tools: bool = False) -> None:
        """Raises `DamagedRecording` in replay. Recording writes a damaged file anew."""
        self.rules = rules
        self.saved = Recording(salt=salt, takes=(Take(),))
        """What the file holds."""
        self._path = rules.settings.recordings_path / SHARED_FILE
        self._is_damaged = False
        self._checked_for_additions = 0
        try:
            if source is not Source.LIVE or reuses_tools:
                self.saved = read_recording(self._path) or self.saved
        except DamagedRecording:
            if source is Source.REPLAY:
                raise
            self._is_damaged = True
        take = self.saved.takes[0]
        self.group = TapeGroup(rules)
        self.import_writes = ImportWrites(rules)
        live = ReuseTools(Reuse(take), ()) if reuses_tools else Reuse(take)
        policy = _ForAllTrials(Replay(take) if source is Source.REPLAY else live, self.group, self.import_writes)
        self.tape = self.group.shared = Tape(rules, policy, self.saved.salt, group=self.group)

    def answer_from(self, take: Take) -> None:
        """From now on, look for calls in this take."""
        tape = self.tape
        varied = tape.lookup.varied
        tape.lookup = Lookup(take, self.rules, tape.redactor, tape.started.timestamp())
        tape.lookup.varied = varied

    def forget_answers(self) -> bool:
        """Have a chat model asked afresh, although the file holds its answer. Return whether it holds any."""
        take = self.saved.takes[0]
        kept = tuple(exchange for exchange in take.exchanges if not providers.is_chat(exchange.request))
        if has_answers := len(kept) < len(take.exchanges):
            self.answer_from(replace(take, exchanges=kept))
        return has_answers

    def end_imports(self) -> None:
        """Make what went wrong as the agents were imported count against every trial."""
        kinds = (ProblemKind.MISS, ProblemKind.HARNESS)
        self.group.inherited += [problem for problem in list(self.tape.problems) if problem.kind in kinds]

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """A stand-in for each variable that the recordings need, such as a key."""
        needs = recorded_needs(self.rules.settings.recordings_path)
        return dict.fromkeys(self.saved.credentials, PLACEHOLDER_KEY) | replay_variables(needs)

    def save(self) -> None:
        """Write the file. Call it before each case is saved, so that none lacks the shared calls that it needs."""
        self._save(lambda: () if self.group.shared_failure() else self.tape.redacted(), self.rules.secrets.variables)

    def save_additions(self) -> None:
        """Add the calls that the file lacks, and leave those that it has. For a case whose recording is kept."""
        made = list(self.tape.exchanges)
        if self.group.shared_failure() or len(made) == self._checked_for_additions:
            return
        if not any(map(self.tape.is_under_way, made)):
            self._checked_for_additions = len(made)
        found = (self.tape.lookup.find(exchange.channel, exchange.request) for exchange in made)
        is_new = [old is None or not have_same_marks(old, new) for old, new in zip(found, made, strict=True)]
        if any(is_new):
            self._save(lambda: itertools.compress(self.tape.redacted(), is_new), self.rules.secrets.variables)

    def spare_calls(self) -> list[Exchange]:
        """Return the first calls that trials have made, redacted. A new process may make one in any trial."""
        answered = [exchange for exchange in self.group.first_calls if 200 <= exchange.reply.status < 400]
        return list(self.tape.redactor.exchanges(answered))

    def follow_check(self, cached: Iterable[Exchange], varied: Varied) -> None:
        """Save what a check replay found: the redacted calls that a process makes once, and the headers that vary."""
        saved = self.saved.takes[0].exchanges
        found = [*cached, *(with_any(saved[position], names) for position, names in varied.items())]
        self._save(lambda: found, self.rules.secrets.variables)

    def merge(self, other: Recording) -> None:
        """Add what a worker saved, perhaps on another machine."""
        self._save(lambda: other.takes[0].exchanges, other.credentials)

    def _save(self, redacted: Callable[[], Iterable[Exchange]], credentials: Collection[str]) -> None:
        """Read the file again under a lock, as another `aes record` may have written it, and add these calls."""
        if _extended(self.saved, redacted(), credentials) == self.saved and not self._is_damaged:
            return
        with locked(self.rules.settings.root):
            try:
                on_disk = read_recording(self._path)
            except DamagedRecording:
                on_disk = None
            if on_disk and on_disk.salt != self.saved.salt:  # Both began with no file, and the other came first.
                self.tape.redactor = self.rules.redactor(on_disk.salt)
            recording = _extended(on_disk or self.saved, redacted(), credentials)
            if recording != on_disk:
                write_recording(self._path, recording)
        self.saved = recording
        self._is_damaged = False


def _extended(saved: Recording, exchanges: Iterable[Exchange], credentials: Iterable[str]) -> Recording:
    """Return the recording with these calls. Each replaces an identical request, or goes at the end."""
    kept = list(saved.takes[0].exchanges)
    for new in exchanges:
        if new.reply.ending is Ending.CANCELLED or is_undecoded(new.reply):
            continue
        identical = (at for at, old in enumerate(kept) if is_identical(old.request, new.request))
        same = next((at for at in identical if have_same_marks(kept[at], new)), None)
        new = replace(new, wait=0.0)  # A call keeps its first times, which a later timeout need not fit.
        if same is None:
            kept.append(new)
        else:
            old = kept[same]
            newer = new if old.reply != new.reply or (old.marks is None and new.marks is not None) else old
            kept[same] = replace(with_any(newer, uncounted(old) + uncounted(new)), cached=old.cached or new.cached)
    # Each case's recording names the providers' keys that were set.
    unnamed = [name for name in credentials if name not in providers.KEY_VARIABLES or not os.environ.get(name)]
    names = tuple(sorted({*saved.credentials, *unnamed}))
    return replace(saved, credentials=names, takes=(Take(exchanges=tuple(kept)),))
