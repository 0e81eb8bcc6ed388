"""Running a line in a shell, so that no program in it fails unnoticed.

A shell reports only its last command's status. In `agent | cat`, `agent; echo` and `echo "$(agent)"` that is 0,
whatever became of the agent. A failure that the line itself handles, with `||` or `if`, is the line's business.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath

from aes.core.processes import Completed

_BROKEN_PIPE = 141
"""The status of a writer whose reader had enough, as with `head`."""
_MARK = "aes: a part of the line exited with status"
_MARKED = re.compile(rf"{_MARK} (\d+)\n")
_WATCH = f"""exec 9>&2; set -E -o pipefail; trap 'echo "{_MARK} $?" >&9' ERR; """
_LAUNCH = (
    # With these options bash reads a line as sh does.
    'command -v bash >/dev/null && exec bash --posix -O xpg_echo -c "$0$1" sh; '
    '(set -o pipefail) 2>/dev/null && exec sh -e -o pipefail -c "$1"; '
    'exec sh -e -c "$1"'
)


def watched(command: Sequence[str]) -> list[str]:
    """The same command. If it is `sh -c LINE` or `bash -c LINE`, `with_first_failure` can tell how its parts ended."""
    shell = PurePath(command[0]).name if len(command) == 3 and command[1] == "-c" else ""
    if shell == "sh":
        return [command[0], "-c", _LAUNCH, _WATCH, command[2]]
    if shell == "bash":
        return [command[0], "-c", _WATCH + command[2]]
    return list(command)


def with_first_failure(done: Completed) -> Completed:
    """The outcome of a `watched` command, with the status of the first part that failed."""
    statuses = [int(status) for status in _MARKED.findall(done.err)]
    if not statuses:
        return done
    failures = [status for status in (*statuses, done.code) if status not in (0, _BROKEN_PIPE)]
    return Completed(failures[0] if failures else 0, done.out, _MARKED.sub("", done.err))
