"""Agents in any language: a command that reads its input and prints its answer, once for each turn.

A shell reports only its last command's status. In `agent | cat`, `agent; echo` and `echo "$(agent)"` that is 0,
whatever became of the agent. So a line is run with a trap that reports each part that fails. A failure that the line
itself handles, with `||` or `if`, does not count.
"""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any, Self

from aes.agents.base import Agent, History, Respond, TrialContext
from aes.capture import proxy
from aes.capture.current import TapeContext
from aes.capture.routes import BUNDLE_VARIABLES, NODE_HOOK, node_options
from aes.core import processes
from aes.core.errors import AesError
from aes.core.exchange import Channel
from aes.core.text import Variables, clip, dumps, quote
from aes.core.transcript import Response
from aes.core.workspace import Workspace

_NEEDS_A_SHELL = re.compile(r"[|&;<>$`*~\n]|^\s*\w+=")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`\\]*\"""")
_LINES_SHOWN = 20
_BROKEN_PIPE = 141
"""The status of a writer whose reader had enough, as with `head`."""
_MARK = "aes: a part of the line exited with status"
_MARKED = re.compile(rf"{_MARK} (\d+)\n")
_TRAP = f"""exec 9>&2; set -E -o pipefail; trap 'echo "{_MARK} $?" >&9' ERR; """
_LAUNCH = (
    # With these options bash reads a line as sh does.
    'command -v bash >/dev/null && exec bash --posix -O xpg_echo -c "$0$1" sh; '
    '(set -o pipefail) 2>/dev/null && exec sh -e -o pipefail -c "$1"; '
    'exec sh -e -c "$1"'
)


@dataclass(frozen=True)
class CommandAgent(Agent):
    command: Sequence[str]
    env: Variables

    @classmethod
    def from_line(cls, line: str) -> Self:
        """Return the agent for a line as it would be typed in a shell. Raises `AesError` for a mistake in it."""
        try:
            words = shlex.split(line.replace("\\", "\\\\") if sys.platform == "win32" else line)
        except ValueError as error:
            raise AesError(f"cannot read the command {quote(line)}: {str(error).lower()}.") from None
        if sys.platform != "win32" and _NEEDS_A_SHELL.search(_QUOTED.sub("", line)):
            words = ["sh", "-c", line]
        if not words:
            raise AesError('the agent\'s command is empty. Write one such as "cmd:node agent.js".')
        return cls(words, {})

    @asynccontextmanager
    async def open(self, trial: TrialContext) -> AsyncIterator[Respond]:
        workspace, root = trial.workspace, trial.settings.root
        folder = workspace.path if workspace else root
        is_beside_project = workspace and not workspace.engine
        command = _with_trap(_with_project_paths(self.command, root, folder) if is_beside_project else self.command)

        async def answer(message: Any, history: History) -> Response:
            env = {**through_proxy, "AES_PROJECT": str(root)}
            if workspace:
                env["AES_WORKSPACE"] = str(folder)
            with _visible_folder(workspace) as files:
                for name, value in (("history", history), ("context", trial.case.context)):
                    path = Path(files, f"{name}.json")
                    path.write_text(dumps(value), encoding="utf-8", errors="backslashreplace")
                    env[f"AES_{name.upper()}_FILE"] = str(path)
                line = workspace.contain(command, env) if workspace else command
                done = _with_first_failure(await processes.run(line, folder, env, trial.as_text(message)))
            if done.returncode:
                raise AesError(self._describe_failure(done))
            sys.stderr.write(done.stderr)
            return Response(done.stdout.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n"))

        with proxy_variables(trial, self.env) as through_proxy:
            yield answer

    def _describe_failure(self, done: CompletedProcess[str]) -> str:
        code = done.returncode
        how = f"exited with status {code}" if code > 0 else f"was ended by signal {-code}"
        printed = done.stderr.strip() or done.stdout.strip()
        tail = [clip(line, 500) for line in printed.splitlines()[-_LINES_SHOWN:]]
        return "\n".join([f"`{clip(shlex.join(self.command))}` {how}{':' if tail else '.'}", *tail])


@contextmanager
def proxy_variables(trial: TrialContext, env: Variables) -> Iterator[dict[str, str]]:
    """Yield the variables to add for an agent's process: its own `env`, and those that route it through the proxy."""
    route = proxy.open_route(TapeContext(trial.tape, Channel.AGENT), {**os.environ, **env})
    variables = {**env, **route.variables()}
    if not (trial.workspace and trial.workspace.engine):
        yield variables
        return
    route.is_for_container = True
    with _visible_folder(trial.workspace) as folder:
        bundle = shutil.copy(variables[BUNDLE_VARIABLES[0]], folder)
        options = node_options(env, str(shutil.copy(NODE_HOOK, folder)))
        yield variables | dict.fromkeys(BUNDLE_VARIABLES, str(bundle)) | {"NODE_OPTIONS": options}


def _visible_folder(workspace: Workspace | None) -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder that the agent can read. A container sees only the workspace."""
    return tempfile.TemporaryDirectory(prefix=".aes-", dir=workspace.path if workspace and workspace.engine else None)


def _with_project_paths(command: Sequence[str], root: Path, workspace: Path) -> list[str]:
    """Make the paths of the project's files absolute, so that a command in a workspace still finds its script."""

    def is_project_file(word: str) -> bool:
        return os.path.isfile(root / word) and not os.path.exists(workspace / word)

    return [
        str(root / word) if (index or "/" in word) and is_project_file(word) else word
        for index, word in enumerate(command)
    ]


def _with_trap(command: Sequence[str]) -> list[str]:
    """Have `sh -c LINE` or `bash -c LINE` report each part that fails. Any other command stays as it is."""
    shell = Path(command[0]).name if len(command) == 3 and command[1] == "-c" else ""
    if shell == "sh":
        return [command[0], "-c", _LAUNCH, _TRAP, command[2]]
    if shell == "bash":
        return [command[0], "-c", _TRAP + command[2]]
    return list(command)


def _with_first_failure(done: CompletedProcess[str]) -> CompletedProcess[str]:
    """Return the outcome with the status of the first part that the trap reported, and without those reports."""
    statuses = [int(status) for status in _MARKED.findall(done.stderr)]
    if not statuses:
        return done
    failures = [status for status in (*statuses, done.returncode) if status not in (0, _BROKEN_PIPE)]
    return CompletedProcess(done.args, failures[0] if failures else 0, done.stdout, _MARKED.sub("", done.stderr))
