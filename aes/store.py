"""The public API of the history."""

import os
from pathlib import Path

from msgspec.structs import replace

from aes.core.errors import AesError
from aes.core.result import Run
from aes.gate.baseline import from_run
from aes.gate.decision import compare, without_confirmation
from aes.history.database import RESERVED, History


class ResultStore:
    """A history file. The methods are not coroutines, and work in any thread and inside an event loop."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()

    def save(self, run_id: str, results: Run) -> None:
        """Keep what `Runner.run_all` returned under this id, in place of any results that it had."""
        if not isinstance(run_id, str) or not run_id or run_id in RESERVED:
            raise AesError(f'"{run_id}" cannot be the id of a run. Choose another text.')
        if not isinstance(results, Run):
            raise AesError(f"results must be what Runner.run_all returned, not a {type(results).__name__}.")
        History(self._path).save(Run(replace(results.info, id=run_id), results))

    def regressions(self, run_id: str, baseline_run_id: str) -> list[str]:
        """Return the ids of the cases that are worse in one run than in the other."""
        diff = compare(from_run(self._load(baseline_run_id)), without_confirmation(self._load(run_id)))
        return [case_id for _, case_id in diff.regressions]

    def _load(self, run_id: str) -> Run:
        history = History(self._path)
        if (number := history.find(str(run_id))) is None:
            raise AesError(f'{self._path} has no run "{run_id}". Save it first.')
        return history.load(number)
