"""What a RUN on the command line names."""

from aes.data.result import Run
from aes.diff.baseline import Baseline, from_run
from aes.errors import AesError
from aes.files import shown
from aes.settings import Settings
from aes.store.baseline import baseline_path, read_baseline
from aes.store.history import History

RESERVED = ("latest", "baseline", "history")


def find_run(name: str, settings: Settings) -> Run:
    history = History(settings.database_path)
    if not history.path.exists() or (number := history.find(name)) is None:
        raise AesError(f'there is no run "{name}" in {shown(history.path)}. List the runs with: aes history')
    return history.load(number)


def find_baseline(name: str | None, settings: Settings) -> Baseline | None:
    """With no name, the baseline file if there is one."""
    if name not in (None, "baseline"):
        return from_run(find_run(str(name), settings))
    baseline = read_baseline(baseline_path(settings))
    if name and not baseline:
        raise AesError(f"there is no {shown(baseline_path(settings))}. Make one with: aes baseline save")
    return baseline
