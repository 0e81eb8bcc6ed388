"""The control: the old agent, taken from git and asked again, for cases whose recordings have changed."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from msgspec import Struct

from aes.capture.current import use_tape
from aes.capture.policy import Replay
from aes.core.case import Case
from aes.core.errors import AesError
from aes.core.exchange import Kind
from aes.core.git import GIT_FAILED, blob_texts, run_git
from aes.core.problem import ProblemKind
from aes.core.result import Key, Source
from aes.core.verdict import Status
from aes.history.baseline import readable_recording
from aes.history.runs import Commit
from aes.recording.file import parse_recording, recording_path
from aes.recording.take import Recording
from aes.runner.options import Host
from aes.runner.resources import OnTrial, Resources
from aes.runner.session import Deliver, Session, Work
from aes.runner.trial import run_trial
from aes.runner.versions import CannotImport, Version
from aes.runner.warm import note_libraries

_MOST_COMMITS = 2000
_COMMIT = "Commit the recordings and the baseline together with the code that they were recorded from."


class Control(Struct, dict=True):
    """Finds and runs the old agent of each case. It is an `Executor`, does nothing until asked, and must be stopped.

    A case's control is the newest commit that holds the takes which the baseline names, and replays them. A later one
    may hold them too, with the edit that made them stale, or with a bug, which would then excuse itself. So the takes
    that passed must pass there. Without `must_pass`, that is not asked where the case was edited or a fall accepted.
    """

    _session: Session
    must_pass: bool = False
    commits: dict[Key, str] = {}
    """The commit of each case that has a control."""
    _reasons: dict[Key, str] = {}
    _versions: dict[str, Version] = {}

    async def find(self, cases: Sequence[Case]) -> dict[Key, str]:
        """Look for the cases' controls, offline. For each that has none, return why, and how to get one."""
        to_try = defaultdict(list)
        for case in (case for case in cases if case.key not in self.commits and case.key not in self._reasons):
            try:
                with use_tape(None):
                    old, commits = self._candidates(case)
                for commit in commits:
                    to_try[commit].append((case, old))
            except AesError as error:
                self._reasons[case.key] = str(error)
        for commit in sorted(to_try, key=lambda commit: self._history.index(commit)):
            if olds := [(case, old) for case, old in to_try[commit] if case.key not in self.commits]:
                await self._try(commit, olds)
        return {case.key: self._reasons[case.key] for case in cases if case.key not in self.commits}

    async def run(
        self, work: Work, deliver: Deliver, on_trial: OnTrial | None = None, reruns: Mapping[Key, int] | None = None
    ) -> None:
        """Run live trials of the old agents. A case whose control is lost gets no result, and `find` then says why."""
        by_commit = defaultdict(list)
        for position, case in work:
            by_commit[self.commits.get(case.key)].append((position, case))
        for commit, part in by_commit.items():
            try:
                if commit:
                    await self._versions[commit].run(part, deliver, on_trial, reruns)
            except AesError as error:
                for key in [key for key, each in self.commits.items() if each == commit]:
                    self._reasons[key] = _unusable(self.commits.pop(key), error)

    async def stop(self) -> None:
        while self._versions:
            await self._versions.popitem()[1].stop()

    async def _try(self, commit: str, olds: Sequence[tuple[Case, Recording]]) -> None:
        """Make the commit the control of those cases whose old takes it replays."""
        jobs = [partial(_why_it_does_not_replay, case, old, self._unfit(case, old)) for case, old in olds]
        try:
            if commit not in self._versions:
                note_libraries(self._session.settings.root)
                self._versions[commit] = Version(self._session, commit)
            whys = await self._versions[commit].ask([case for case, _ in olds], jobs, Source.REPLAY)
        except AesError as error:
            whys = [error] * len(olds)
        for (case, _), why in zip(olds, whys, strict=True):
            if why:
                self._reasons[case.key] = _unusable(commit, f"{why} {self._advice}" if isinstance(why, str) else why)
            else:
                self.commits[case.key] = commit
        if commit in self._versions and commit not in self.commits.values():
            await self._versions.pop(commit).stop()

    def _unfit(self, case: Case, old: Recording) -> set[Status]:
        """Return the statuses that rule a commit out, if a take has one there and was not recorded with it."""
        entry = self._session.options.baseline_entry(case.key)
        is_accepted = entry and entry.takes == old.digest() and entry.sample.passes < old.counts.passes
        may_fail = not self.must_pass and (is_accepted or (entry and entry.fingerprint != case.fingerprint()))
        return {Status.STALE, Status.ERROR, *([] if may_fail else [Status.FAILED])}

    def _candidates(self, case: Case) -> tuple[Recording, list[str]]:
        """Return the case's old takes, and the commits to try. Raises `AesError` with why there are none."""
        entry = self._session.options.baseline_entry(case.key)
        if self._session.options.host is Host.PROGRAM:
            raise AesError("An agent that a program gives cannot be taken from git. Use the command `aes`.")
        if not (entry and entry.takes):
            raise AesError("The baseline names no takes of this case. Save it from a recording: aes baseline save")
        try:
            old, commits = self._holding(case, entry.takes)
            # A green recording rewrites the baseline, and may not have been committed.
            committed = None if old else self._committed_takes.get((case.key, entry.fingerprint))
            if committed:
                old, commits = self._holding(case, committed)
        except GIT_FAILED:
            raise AesError(f"The project is in no git commit, so its old agent is gone. {_COMMIT}") from None
        if not old:
            raise AesError(f"No commit holds the baseline's takes of this case. {self._advice}")
        if any(exchange.request.kind is Kind.ANSWER for take in old.takes for exchange in take.exchanges):
            raise AesError(
                "Only this agent's answers are recorded, so aes cannot tell that a commit still runs the old one. "
                'Record its model calls, with replay = "calls".'
            )
        # Each try costs a replay, so the gaps between them double.
        return old, [commit for at, commit in enumerate(commits[:-1]) if not at & (at - 1)] + commits[-1:]

    def _holding(self, case: Case, takes: str) -> tuple[Recording | None, list[str]]:
        """Return the recording with these takes, and the commits that hold it under any name that the case has had."""
        settings = self._session.settings
        now = readable_recording(settings, case.key)
        for key in (case.key, *(now.formerly if now else ())):
            path = recording_path(settings.recordings_path, key)
            name = os.path.relpath(path, settings.root).replace(os.sep, "/")
            asked = "".join(f"{commit}:./{name}\n" for commit in self._history).encode()
            blobs = run_git(settings.root, "cat-file", "--batch-check=%(objectname)", given=asked).splitlines()
            for blob in dict.fromkeys(blob for blob in blobs if not blob.endswith(b"missing")):
                with contextlib.suppress(AesError):
                    recording = parse_recording(blob_texts(settings.root, [blob])[0] or "", path)
                    if recording.digest() == takes:
                        return recording, [self._history[at] for at, held in enumerate(blobs) if held == blob]
        return None, []

    @cached_property
    def _history(self) -> list[str]:
        """The commits up to `HEAD`, newest first."""
        root = self._session.settings.root
        return run_git(root, "rev-list", "--date-order", f"--max-count={_MOST_COMMITS}", "HEAD").decode().split()

    @cached_property
    def _advice(self) -> str:
        """How to get a control where no commit has the old agent."""
        with use_tape(None):
            is_shallow = run_git(self._session.settings.root, "rev-parse", "--is-shallow-repository") == b"true\n"
        fetch = "Fetch the rest with `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."
        return f"This clone is shallow. {fetch}" if is_shallow else _COMMIT

    @cached_property
    def _committed_takes(self) -> dict[tuple[Key, str], str | None]:
        baseline = Commit("git:HEAD", self._session.settings).baseline
        return {(key, entry.fingerprint): entry.takes for key, entry in (baseline.cases if baseline else {}).items()}


async def _why_it_does_not_replay(case: Case, old: Recording, unfit: set[Status], resources: Resources) -> str:
    """Replay old takes in a version's process. A question that only today's judges ask is no fault of the agent."""
    for take in old.takes:
        attempt = await run_trial(resources, case, resources.planner.plan(case), Replay(take), old.salt)
        is_judges = attempt.problem and attempt.problem.kind is ProblemKind.JUDGE_MISS
        if attempt.trial.status in unfit - {take.status} and not is_judges:
            return f"that version does not replay its own takes: {attempt.trial.reason.rstrip('.')}."
    return ""


def _unusable(commit: str, why: AesError | str) -> str:
    cause = f"that version cannot be imported: {why}" if isinstance(why, CannotImport) else why
    return f"Commit {commit[:7]} holds the baseline's takes, but {cause}"
