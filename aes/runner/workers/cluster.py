"""Workers on a Dask cluster.

A Dask worker lives through many runs, and would keep the agent's old code in memory. So it only hosts a
worker process of aes's own, started for this run.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from aes.capture.current import use_tape
from aes.core.errors import AesError
from aes.runner.workers.process import Batch, Message, WorkerDied, WorkerProcess

_hosted: dict[str, WorkerProcess] = {}


@contextlib.contextmanager
def cluster_workers(address: str, run_id: str) -> Iterator[list["ClusterWorker"]]:
    """One worker for each thread of the cluster. Dask's own connections are no part of any trial."""
    try:
        from distributed import Client
    except ImportError:
        raise AesError('--cluster needs Dask. Install aes with its extra: pip install "./aes[cluster]"') from None
    try:
        with use_tape(None):
            client: Any = Client(address, timeout=10, set_as_default=False)  # type: ignore[no-untyped-call]
            client.wait_for_workers(1, timeout=30)
            hosts = [host for host, threads in client.nthreads().items() for _ in range(threads)]
    except (OSError, ValueError) as error:
        raise AesError(f"no Dask scheduler with workers answers at {address}: {error}") from None
    try:
        yield [ClusterWorker(client, host, f"{run_id}/{number}") for number, host in enumerate(hosts)]
    finally:
        client.close()


class ClusterWorker:
    def __init__(self, client: Any, host: str, name: str) -> None:
        self._client, self._host, self._name = client, host, name

    def run(self, batch: Batch) -> Iterator[Message]:
        from distributed import KilledWorker

        future = self._client.submit(
            _run, self._name, batch, pure=False, workers=[self._host], allow_other_workers=True
        )
        try:
            while not self._finished(future):
                pass
            messages, death = future.result()
        except KilledWorker as error:
            raise WorkerDied(str(error)) from None
        yield from messages
        if death:
            raise death

    def stop(self) -> None:
        with contextlib.suppress(Exception):  # A host that has gone has taken its process with it.
            self._client.run(_stop, self._name, on_error="ignore")

    def _finished(self, future: Any) -> bool:
        try:
            future.exception(timeout=5)
        except TimeoutError:
            try:
                self._client.wait_for_workers(1, timeout=60)
            except Exception as error:
                raise AesError(f"the cluster has had no worker for a minute: {error}") from None
            return False
        except Exception as error:
            raise AesError(f"the cluster was lost: {error!r}. Continue the run with --resume.") from None
        return True


def _run(name: str, batch: Batch) -> tuple[list[Message], WorkerDied | None]:
    if not batch.folder.is_dir():
        raise AesError(f"a Dask worker has no folder {batch.folder}. Workers need the project at the same path.")
    messages: list[Message] = []
    try:
        for message in _hosted.setdefault(name, WorkerProcess()).run(batch):
            messages.append(message)
    except WorkerDied as death:
        return messages, death
    return messages, None


def _stop(name: str) -> None:
    if name in _hosted:
        _hosted.pop(name).stop()
