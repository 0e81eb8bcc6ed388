"""Agents in any language: a command that reads its input and prints its answer, once for each turn."""

import re
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

from aes.agents import shell
from aes.agents.base import Agent, History, Respond, TrialContext
from aes.agents.routing import is_contained, routed
from aes.core import processes
from aes.core.errors import AesError
from aes.core.text import clip, dumps, quote
from aes.core.transcript import Response
from aes.settings import Settings

_NEEDS_A_SHELL = re.compile(r"[|&;<>$`*~\n]|^\s*\w+=")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`\\]*\"""")
_LINES_SHOWN = 20


def from_line(line: str, settings: Settings) -> "CommandAgent":
    """The agent for a line as it would be typed in a shell."""
    try:
        words = shlex.split(line.replace("\\", "\\\\") if sys.platform == "win32" else line)
    except ValueError as error:
        raise AesError(f"cannot read the command {quote(line)}: {str(error).lower()}.") from None
    if sys.platform != "win32" and _NEEDS_A_SHELL.search(_QUOTED.sub("", line)):
        words = ["sh", "-c", line]
    return CommandAgent(words, settings)


class CommandAgent(Agent):
    def __init__(
        self, command: Sequence[str], settings: Settings, env: Mapping[str, str] = MappingProxyType({})
    ) -> None:
        if not command:
            raise AesError('the agent\'s command is empty. Write one such as "cmd:node agent.js".')
        self._command = list(command)
        self._root = settings.root
        self._env = env

    @asynccontextmanager
    async def open(self, trial: TrialContext) -> AsyncIterator[Respond]:
        workspace = trial.workspace
        folder = workspace.path if workspace else self._root
        in_container = is_contained(workspace)
        command = self._command if in_container or not workspace else self._seen_from(folder)

        command = shell.watched(command)

        async def answer(message: Any, history: History) -> Response:
            told = {"history": history, "context": trial.case.context}
            with _as_files(told, folder if in_container else None) as files:
                env = {**through_proxy, **files, "AES_PROJECT": str(self._root)}
                if workspace:
                    env["AES_WORKSPACE"] = str(folder)
                line = workspace.contain(command, env) if workspace else command
                done = shell.with_first_failure(await processes.run(line, folder, env, trial.as_text(message)))
            if done.code:
                raise AesError(self._failure(done))
            sys.stderr.write(done.err)
            return Response(done.out.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n"))

        with routed(trial, self._env) as through_proxy:
            yield answer

    def _seen_from(self, workspace: Path) -> list[str]:
        """The command, with the project's own files (its script, above all) still in reach."""

        def is_ours(word: str) -> bool:
            try:
                return (self._root / word).is_file() and not (workspace / word).exists()
            except OSError:  # Too long to be a path.
                return False

        return [
            str(self._root / word) if (index or "/" in word) and is_ours(word) else word
            for index, word in enumerate(self._command)
        ]

    def _failure(self, done: processes.Completed) -> str:
        how = f"exited with status {done.code}" if done.code > 0 else f"was ended by signal {-done.code}"
        tail = [clip(line, 500) for line in (done.err.strip() or done.out.strip()).splitlines()[-_LINES_SHOWN:]]
        return "\n".join([f"`{clip(shlex.join(self._command))}` {how}{':' if tail else '.'}", *tail])


@contextmanager
def _as_files(values: Mapping[str, Any], inside: Path | None) -> Iterator[dict[str, str]]:
    """Variables that name JSON files. A container sees only the workspace, so for one they are put there."""
    with tempfile.TemporaryDirectory(prefix=".aes-", dir=inside) as folder:
        paths = {name: Path(folder, f"{name}.json") for name in values}
        for name, path in paths.items():
            path.write_text(dumps(values[name]), encoding="utf-8", errors="backslashreplace")
        yield {f"AES_{name.upper()}_FILE": str(path) for name, path in paths.items()}
