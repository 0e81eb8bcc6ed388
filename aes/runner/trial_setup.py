"""What is set up around a trial, from the outside in: its workspace, its clock and its fixtures."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from datetime import datetime

from aes.agents.fixtures import Fixture, open_fixtures
from aes.capture.current import assigned
from aes.capture.tape import Tape
from aes.capture.tool_files import FILES, ToolFiles
from aes.core import wall_clock
from aes.core.case import Case
from aes.core.exchange import Channel
from aes.core.fixtures import NO_FIXTURES, Fixtures
from aes.core.seeded_random import SEEDED_RANDOM, SeededRandom
from aes.core.workspace import Workspace
from aes.runner.workspace import open_workspace
from aes.settings import Settings


@asynccontextmanager
async def trial_setup(
    case: Case, fixtures: Sequence[Fixture], settings: Settings, tape: Tape, timeout: float
) -> AsyncIterator[tuple[Workspace | None, Fixtures]]:
    """Set up a trial, and yield its workspace and fixtures.

    Raises `AesError` for what cannot be set up, and for a fixture that cannot be torn down.
    """
    workspace = None
    values = NO_FIXTURES
    async with AsyncExitStack() as stack:
        if case.workspace is not None:
            workspace = await stack.enter_async_context(open_workspace(case, settings, tape, timeout))
            stack.enter_context(assigned({FILES: ToolFiles(workspace.root, tape.redactor)}))
        if settings.pick("clock", case.clock) == "recorded":
            stack.enter_context(_recorded_clock(tape))
        if fixtures:
            folder = workspace.path if workspace else None
            opened = open_fixtures(fixtures, case.context, folder, settings.root, timeout)
            values = await stack.enter_async_context(opened)
        yield workspace, values


@contextmanager
def _recorded_clock(tape: Tape) -> Iterator[None]:
    """Give the trial its take's time and random seed. A live trial starts now, but keeps the seed for reuse."""
    take = tape.recorded
    is_replayed = tape.replays(Channel.AGENT) and take.at
    start = datetime.fromisoformat(take.at) if is_replayed else tape.started.astimezone().replace(microsecond=0)
    seed = tape.choice("random seed", take.id or secrets.token_hex(8))
    with assigned({SEEDED_RANDOM: SeededRandom(seed)}), wall_clock.starting_at(start):
        yield
