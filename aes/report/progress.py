"""The progress bar, on standard error and only for a terminal."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aes.core.debugger import TERMINAL
from aes.core.result import CaseResult
from aes.core.verdict import Status


@contextmanager
def progress(total: int, title: str = "") -> Iterator[Callable[[CaseResult], None]]:
    """Show a bar for so many cases, and give the function to call with each result. The bar leaves no trace."""
    if not sys.stderr.isatty() or TERMINAL.is_in_use:
        yield lambda case: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", "red"),
    )
    not_passed = 0
    with (
        open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace") as terminal,
        Progress(
            *columns,
            console=Console(file=terminal),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar,
        TERMINAL.shared_with(bar.stop),
    ):
        task = bar.add_task("", total=total)

        def advance(case: CaseResult) -> None:
            nonlocal not_passed
            if case.status not in (Status.PASSED, Status.SKIPPED):
                not_passed += 1
            bar.update(task, advance=1, description=f"{not_passed} not passed" if not_passed else "")

        yield advance
