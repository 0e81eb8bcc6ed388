"""A trial's temporary folder."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aes.data.case import Case
from aes.data.workspace import Workspace
from aes.errors import AesError
from aes.replay.tape import Tape
from aes.settings import Settings


@asynccontextmanager
async def open_workspace(case: Case, settings: Settings, tape: Tape, timeout: float) -> AsyncIterator[Workspace]:
    """Raises `AesError` where the folder cannot be set up."""
    raise AesError("workspaces are not built yet")
    yield
