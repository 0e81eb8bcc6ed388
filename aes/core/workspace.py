"""A trial's own folder: how a case asks for one, and what agents and checks may do with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import AfterValidator, Field, model_validator

from aes.core.fields import Form, Many, Text, Word, typed


def _inside(name: str) -> str:
    path = PureWindowsPath(name)  # Reads both kinds of separator.
    if path.anchor or ".." in path.parts:
        raise ValueError(f'"{name}" leads out of the workspace. Write a relative path without ".."')
    return name


def _has_words(command: str) -> str:
    if not command.strip():
        raise ValueError("the command is empty. Write one, or remove it")
    return command


InnerPath = Annotated[Word, AfterValidator(_inside)]
ShellCommand = Annotated[Word, AfterValidator(_has_words)]


class Contents(Form):
    """Files to put into a workspace."""

    copy_from: Many[Word] = Field(default_factory=list)
    """Paths from the project root. A file keeps its name, and a folder gives what it holds."""
    files: dict[InnerPath, Text] = Field(default_factory=dict)
    """Names, each with its text."""


class WorkspaceForm(Contents):
    """A case's `workspace`. `true` asks for an empty one."""

    setup: Many[ShellCommand] = Field(default_factory=list)
    """Shell commands that run before the agent. If one fails, the trial is an error."""
    teardown: Many[ShellCommand] = Field(default_factory=list)
    """Shell commands that run last, also after a failed setup, a crash, a timeout or Ctrl-C. A failure is a warning."""
    working_dir: InnerPath = "."
    """The folder in which the agent and all commands start. Files are still named from the top."""
    isolation: Literal["none", "docker", "podman"] = "none"
    """`docker` gives each trial a container, with `podman` if there is no `docker`. `podman` asks for that one."""
    image: Annotated[str, Field(pattern=r"^\w\S*$")] | None = None
    """The container's image. It needs `sh` and `tail`."""

    @model_validator(mode="before")
    @classmethod
    def _empty(cls, value: Any) -> Any:
        return {} if typed(value) is True else value

    @model_validator(mode="after")
    def _image_goes_with_isolation(self) -> Self:
        if self.isolation != "none" and not self.image:
            raise ValueError(f"`isolation: {self.isolation}` needs an `image`, such as python:3.12")
        if self.isolation == "none" and self.image:
            raise ValueError("`image` is used only in a container. Add `isolation: docker`")
        return self


class Workspace(Protocol):
    @property
    def root(self) -> Path:
        """The temporary folder, from which files are named."""
        ...

    @property
    def path(self) -> Path:
        """Where the agent and commands start: `working_dir` within the root."""
        ...

    def contain(self, command: Sequence[str], env: Mapping[str, str]) -> Sequence[str]:
        """The command line that runs a program here: as it is, or inside the trial's container.

        `env` holds the variables that it needs beyond its surroundings', and the caller also sets them for
        the process that it starts. This machine's loopback is reachable either way.
        """
        ...

    def fill(self, contents: Contents) -> None:
        """Put files in, over any that are there."""
        ...

    async def shell(self, command: str, folder: str = ".") -> tuple[int, str]:
        """Run a shell command in a folder under `path`, for its exit code and all that it printed."""
        ...


def within(root: Path, name: str | Path) -> Path | None:
    """A path under the root, or None where a link leads out of it."""
    path = (root / name).resolve()
    return path if path.is_relative_to(root) else None
