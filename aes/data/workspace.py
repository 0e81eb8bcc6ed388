"""A trial's own folder: how a case asks for one, and what agents and checks may do with it."""

from pathlib import Path
from typing import Protocol

from aes.data.fields import Form


class WorkspaceForm(Form):
    """A case's `workspace`."""


class Workspace(Protocol):
    @property
    def path(self) -> Path: ...
