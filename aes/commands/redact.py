"""`aes redact`: today's secrets and `redact` patterns, applied to all that aes has stored.

Each file is replaced in one step, and redacting twice changes nothing more. So after a kill, nothing is lost, and
running the command again finishes the work. A take keeps its id, by which the baseline knows it.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from aes.agents.loading import FailedImport
from aes.capture.policy import Replay
from aes.capture.shared import SharedCalls
from aes.checks.human import labels_path, labels_text, read_labels
from aes.commands.options import chosen_cases, document_options, emit, paths_argument, read_filters
from aes.commands.recordings import all_files
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.files import shown, write_text
from aes.core.imports import user_traceback
from aes.core.result import ErrorKind, Key, Source, Trial
from aes.core.text import count
from aes.gate.baseline import behaviour
from aes.history.baseline import baseline_path, read_baseline, write_baseline
from aes.history.redaction import ResultRedactor, rewrite_history
from aes.history.replaced import forget_replaced
from aes.providers import KEY_VARIABLES
from aes.recording.file import SHARED_FILE, names_in, read_recording, recording_path, write_recording
from aes.recording.lookup import Rules, alias_choices
from aes.recording.match import MACHINE_PREFIX
from aes.recording.take import Choices, Recording, Take
from aes.redaction.redactor import PROJECT, Redactor, hide_texts
from aes.report.document import Document, Level, Paragraph, titled_list
from aes.report.wording import case_name
from aes.runner.case import case_result
from aes.runner.options import SessionOptions
from aes.runner.resources import Resources
from aes.runner.selection import Filters
from aes.runner.session import Session
from aes.runner.trial import run_trial
from aes.settings import load_settings


class _EveryCheck(tuple[str, ...]):
    """A `passed_unredacted` that contains every check, so that a replay shows which pass on the redacted text."""

    def __contains__(self, token: object) -> bool:
        return True


@click.command("redact")
@paths_argument
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only recordings of cases with this tag. May repeat.")
@click.option("-k", "keywords", multiple=True, metavar="TEXT", help="Only recordings whose suite/id holds this.")
@document_options
def command(**flags: Any) -> int:
    """Hide today's secrets and `redact` patterns in the stored recordings, labels, baseline and history.

    Nothing is called or paid for. Exits with 1 if a file could not be redacted, or a case must be recorded again.
    """
    settings = load_settings()
    with Session(SessionOptions(settings, Source.REPLAY)) as session:
        has_cases = flags["paths"] or settings.cases_path.exists()
        cases = chosen_cases(session, flags) if has_cases else []
        by_path = {recording_path(settings.recordings_path, case.key): case for case in cases}
        paths = set(filter(Path.exists, by_path))
        if read_filters(flags) == Filters():
            paths.update(all_files(settings))
        document = _RedactRun(session, by_path).redact(paths)
    forget_replaced(settings)
    return emit(document, flags)


class _RedactRun:
    """One run of the command."""

    def __init__(self, session: Session, cases: Mapping[Path, Case]) -> None:
        self._session = session
        self._settings = session.settings
        self._cases = cases
        self._shared = session.resources.shared
        self._shared_path = self._settings.recordings_path / SHARED_FILE
        self._rules = self._shared.rules
        self._results = ResultRedactor(self._settings, self._rules.secrets)
        self._files: list[Path] = []
        """Those that were rewritten, apart from the history."""
        self._runs = 0
        """How many runs of the history changed."""
        self._problems: list[str] = []
        """Files that could not be redacted, and cases that no longer replay as they did."""
        self._behaviours: dict[tuple[Key, str | None], str] = {}
        """For the takes that changed, by their case and their digest."""
        self._with_patterns: dict[tuple[str, ...], Resources] = {}

    def redact(self, paths: set[Path]) -> Document:
        """Redact these recordings and all other stored files. If it raises `AesError`, nothing was changed."""
        readable = list(filter(self._learn_from, sorted({*paths, self._shared_path})))
        changing = [path for path in readable if path != self._shared_path and self._is_changed(path)]
        self._import_agents([self._cases[path] for path in changing if path in self._cases])
        self._session.complete(self._session.for_each(changing, self._redact_recording))
        # Those replays needed the shared calls and the labels as they were.
        for step in (self._redact_shared, self._redact_labels, self._redact_baseline, self._redact_history):
            with self._noting_problems():
                step()
        return self._describe()

    def _describe(self) -> Document:
        files = sorted(map(shown, self._files))
        blocks = titled_list("Needs your attention", sorted(set(self._problems)), Level.BAD)
        blocks += titled_list("Rewritten", files)
        conclusion = "Nothing was redacted." if self._problems else "There was nothing to hide."
        if files or self._runs:
            blocks.append(Paragraph("Earlier commits, and reports that were written before, still hold the old text."))
            conclusion = f"Redacted {count(len(files), 'file')} and {count(self._runs, 'run')} of the history."
        data = {"schema": 1, "files": files, "runs": self._runs, "problems": sorted(self._problems)}
        return Document("aes redact", conclusion, Level.BAD if self._problems else Level.GOOD, blocks, data=data)

    @contextlib.contextmanager
    def _noting_problems(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except AesError as error:
            self._problems.append(f"{prefix}{error}")

    def _import_agents(self, cases: Sequence[Case]) -> None:
        """Raise `AesError` if an agent cannot be imported: once the real text is gone, no check can pass on it."""
        self._session.prepare(cases)
        for setup in self._session.resources.agents.setups.values():
            if isinstance(setup.agent, FailedImport):
                trace = self._rules.redactor().text(user_traceback(setup.agent.error, self._settings.root))
                raise AesError(f"importing the agent failed, so nothing was redacted:\n{trace}")

    def _learn_from(self, path: Path) -> bool:
        """Note the credentials that a recording names, which any other file may hold too. False if it is unread."""
        recording = None
        with self._noting_problems("Not redacted: "):
            recording = read_recording(path)
        redactor = self._rules.redactor()
        for take in recording.takes if recording else ():
            redactor.exchanges(take.exchanges)
        return recording is not None

    def _is_changed(self, path: Path) -> bool:
        recording = read_recording(path)
        return recording is not None and self._redacted(recording) != recording

    def _redacted(self, recording: Recording) -> Recording:
        def redactor(choices: Choices) -> Redactor:
            return self._rules.redactor(recording.salt, choices).without(path=PROJECT)

        return replace(
            recording,
            takes=tuple(_redacted_take(take, redactor(take.recorded_choices)) for take in recording.takes),
            breaches=tuple(hide_texts(event, redactor({})) for event in recording.breaches),
        )

    async def _redact_recording(self, path: Path) -> None:
        old = read_recording(path)
        assert old
        new = self._redacted(old)
        takes = [self._with_aliases(was, now, old.salt) for was, now in zip(old.takes, new.takes, strict=True)]
        case = self._cases.get(path)
        if case and not case.skip:
            trials = []
            for position, was in enumerate(old.takes):
                takes[position], trial = await self._keep_verdicts(case, old.salt, was, takes[position])
                trials.append(trial)
            self._behaviours[case.key, new.digest()] = behaviour(case_result(case, trials))
        names = names_in(path)
        with self._noting_problems():
            write_recording(path, replace(new, takes=tuple(takes)), names[-1] if names else None)
            self._files.append(path)

    def _with_aliases(self, old: Take, new: Take, salt: str) -> Take:
        """Return the new take, with its own placeholders for the values that came to it from shared replies."""
        shared = self._shared.tape
        redactor = self._rules.redactor(salt, old.recorded_choices)
        _redacted_take(old, redactor)
        aliases = alias_choices(redactor, shared.redactor, shared.recorded.exchanges)
        return replace(new, recorded_choices=new.recorded_choices | aliases)

    async def _keep_verdicts(self, case: Case, salt: str, old: Take, new: Take) -> tuple[Take, Trial]:
        """Return the new take, on which the checks that passed on the real text pass too, and its replay."""
        as_recorded = self._as_recorded(old)
        before = (await run_trial(as_recorded, case, as_recorded.planner.plan(case), Replay(old), salt)).trial
        after = await self._session.run_trial(case, Replay(replace(new, passed_unredacted=_EveryCheck())), salt)
        was_unjudged = bool(before.drift) or before.fault not in (None, ErrorKind.JUDGE)
        if was_unjudged or _verdicts(before) != _verdicts(after.trial):
            why = "it did not replay, so its checks were not run" if was_unjudged else "its checks need the hidden text"
            self._problems.append(
                f"{case_name(case.key)} is redacted, and must be recorded again: {why}. Run: aes record"
            )
            return new, after.trial
        passed = {*old.passed_unredacted, *after.judging.passed_unredacted}
        acted = after.trial.behaviour if before.behaviour == old.behaviour else old.behaviour
        return replace(new, passed_unredacted=tuple(sorted(passed)), behaviour=acted), after.trial

    def _as_recorded(self, take: Take) -> Resources:
        """Return resources with only those patterns that the take was redacted with already."""
        patterns = tuple(
            pattern
            for pattern in self._settings.redact
            if _redacted_take(take, Redactor(None, [re.compile(pattern)], "", {})) == take
        )
        if patterns not in self._with_patterns:
            rules = Rules(self._settings.model_copy(update={"redact": list(patterns)}))
            shared = SharedCalls(rules, Source.REPLAY, self._session.options.salt)
            self._with_patterns[patterns] = replace(self._session.resources, shared=shared)
        return self._with_patterns[patterns]

    def _redact_shared(self) -> None:
        """Redact `shared.json`, and list in it each variable whose value a request held, for replay to fill in."""
        old = self._shared.saved
        new = self._redacted(old)
        variables = self._rules.secrets.variables.difference(KEY_VARIABLES) if self._files else set()
        new = replace(new, credentials=tuple(sorted({*new.credentials, *variables})))
        if new != old:
            write_recording(self._shared_path, new)
            self._files.append(self._shared_path)

    def _redact_labels(self) -> None:
        path = labels_path(self._settings)
        old = list(read_labels(path).values())
        new = [label.redacted(self._results.redactor_of((label.suite, label.id))) for label in old]
        if new != old:
            write_text(path, labels_text(new))
            self._files.append(path)

    def _redact_baseline(self) -> None:
        path = baseline_path(self._settings)
        baseline = read_baseline(path)
        if baseline is None:
            return
        entries = {
            key: replace(entry, behaviour=self._behaviours.get((key, entry.takes), entry.behaviour))
            for key, entry in self._results.baseline(baseline).cases.items()
        }
        if entries != baseline.cases:
            write_baseline(path, entries)
            self._files.append(path)

    def _redact_history(self) -> None:
        history = self._session.history
        self._runs = rewrite_history(history, self._results)
        for copy in history.path.parent.glob(f"{history.path.name}.damaged-*"):
            self._problems.append(f"Not redacted: {shown(copy)} is a damaged history. Delete it.")


def _redacted_take(take: Take, redactor: Redactor) -> Take:
    exchanges = redactor.exchanges(take.exchanges)
    choices = {
        name: redactor.text(value) if name.startswith(MACHINE_PREFIX) else value
        for name, value in take.recorded_choices.items()
    }
    answers = tuple(map(redactor.value, take.answers))
    if exchanges != take.exchanges:
        choices |= redactor.choices()
    return replace(take, answers=answers, recorded_choices=choices, exchanges=exchanges)


def _verdicts(trial: Trial) -> list[object]:
    """Return a trial's outcome for comparing, without people's labels, which are redacted afterwards."""
    judged = [(finding.check, finding.status) for finding in trial.verdicts if finding.judge != "human"]
    return [bool(trial.drift), trial.fault, *judged]
