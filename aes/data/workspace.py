"""A trial's own folder: how a case asks for one, and what agents and checks may do with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from aes.data.fields import Form


class WorkspaceForm(Form):
    """A case's `workspace`."""


class Workspace(Protocol):
    @property
    def path(self) -> Path: ...

    def contain(self, command: Sequence[str], env: Mapping[str, str]) -> Sequence[str]:
        """The command line that runs a program here: as it is, or inside the trial's container.

        `env` holds the variables that it needs beyond its surroundings', and the caller also sets them for
        the process that it starts. This machine's loopback is reachable either way.
        """
        ...
