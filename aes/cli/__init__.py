"""The command line: arguments in, exit code out. Each command imports what it needs when it runs."""

import atexit
import contextlib
import importlib
import io
import os
import sys
from typing import Any, NoReturn

import click

from aes.errors import AesError
from aes.version import __version__

COMMANDS = {
    "init": "init",
    "run": "run",
    "record": "record",
    "validate": "validate",
    "diff": "diff",
    "baseline": "baseline",
    "show": "show",
    "history": "history",
    "report": "report",
    "recordings": "recordings",
    "review": "review",
    "calibrate": "calibrate",
    "promote": "promote",
    "import": "import_",
    "merge": "merge",
    "version": "version",
}
"""Each command's module in this package, which defines `command`."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"aes.cli.{COMMANDS[cmd_name]}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="aes %(version)s")
def cli() -> None:
    """Record an LLM agent once, replay it offline, and catch its regressions."""


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A pipe has no encoding of its own, and a locale of plain ASCII is one that was never set.
            own = stream.isatty() and stream.encoding.lower() not in ("ascii", "ansi_x3.4-1968")
            stream.reconfigure(encoding=stream.encoding if own else "utf-8", errors="backslashreplace")
    code = _exit_code()
    # An agent's hung thread must not keep the process alive, so the wait for threads is skipped.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _exit_code() -> int:
    try:
        returned: Any = cli.main(prog_name="aes", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return 2
    except AesError as error:
        from aes.data.text import printable

        click.echo(printable(str(error)), err=True)
        return 2
    except (click.Abort, KeyboardInterrupt):
        return 130
    except Exception:  # A fault of aes's own must still end the process, whatever threads are running.
        sys.excepthook(*sys.exc_info())
        return 1
    return returned if isinstance(returned, int) else 0
