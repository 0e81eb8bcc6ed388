"""Running cases from a program."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from msgspec import to_builtins

from aes.cases.load import load
from aes.checks.judging import Planner
from aes.checks.registry import add_judge, new_judges
from aes.core.case import Case
from aes.core.errors import AesError, Diagnostic, InvalidInput
from aes.core.result import Run, Source
from aes.gate.decision import decide
from aes.gate.summary import summarise
from aes.report import Report, save
from aes.runner.options import Host, ProgramObjects, SessionOptions
from aes.runner.run import ended, new_run
from aes.runner.session import Session
from aes.settings import load_settings


def load_cases(*paths: str | os.PathLike[str]) -> list[Case]:
    """Return the cases in these files and folders, or else the project's. An `AesError` lists every mistake."""
    settings = load_settings()
    return load([Path(path) for path in paths], settings, Planner(settings, None))


class Results(Run):
    """One result for each case, in order. Each has `id`, `passed`, `score`, `status`, `reason` and `trials`."""

    def summary(self) -> dict[str, Any]:
        """The figures of the JSON report's `summary`."""
        return cast(dict[str, Any], to_builtins(summarise(self)))

    @property
    def metrics(self) -> dict[str, float | None]:
        """The score of each `metric` that the checks name."""
        return {name: group.score for name, group in summarise(self).metrics.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a report, in the format that the file's extension names."""
        save(Report(self, decide(self, None)), Path(path))


class Runner:
    """Runs an agent live and judges it. Whatever is not given comes from the project's settings.

    `judge_model` is a model's name, or a function from a prompt to the reply, as JSON text or data.
    """

    def __init__(
        self,
        agent: Any = None,
        *,
        concurrency: int | None = None,
        trials: int | None = None,
        timeout: float | None = None,
        mode: str | None = None,
        tools: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]] = (),
        judge_model: str | Callable[..., Any] | None = None,
    ) -> None:
        function = judge_model if callable(judge_model) else None
        flags = {"concurrency": concurrency, "trials": trials, "timeout": timeout, "mode": mode}
        self._settings = load_settings(flags | {"judge_model": None if function else judge_model})
        named = tools if isinstance(tools, Mapping) else {tool.__name__: tool for tool in tools}
        self._given = ProgramObjects(agent, new_judges(), named, function)

    def register_judge(self, judge: Any) -> None:
        """Make a judge available to this runner's cases as `judge: NAME`."""
        add_judge(self._given.judges, judge)

    async def run_all(self, cases: Iterable[Case]) -> Results:
        """Run the cases, and return their results in order.

        A mistake in the cases raises `AesError` before anything runs. An agent's error is a result.
        """
        cases = list(cases)
        if not cases:
            raise AesError("there are no cases to run.")
        options = SessionOptions(self._settings, Source.LIVE, Host.PROGRAM)
        info = new_run(options)
        started = time.monotonic()
        with Session(options, self._given) as session:
            _check(cases, session.resources.planner)
            session.prepare(cases)
            with session.resources.watchdog.running(asyncio.get_running_loop()):
                results = await session.run_all(cases)
        return Results(ended(info, started), results)


def _check(cases: list[Case], planner: Planner) -> None:
    diagnostics = []
    seen = set()
    for case in cases:
        messages = [message for _, message in planner.plan(case).mistakes]
        if case.key in seen:
            messages.append(f'two cases have the id "{case.id}". Rename one.')
        seen.add(case.key)
        diagnostics += [Diagnostic(message, case.file or f"case {case.id}", case.line) for message in messages]
    if diagnostics:
        raise InvalidInput(diagnostics)
