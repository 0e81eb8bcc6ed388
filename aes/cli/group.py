"""Handing the arguments to a command, which imports what it needs when it runs."""

import importlib
import keyword
import os
import sys
from pathlib import Path
from typing import Any

import click

from aes.cli.overview import COMMANDS, OVERVIEW
from aes.core.errors import AesError
from aes.version import __version__


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name
        command: click.Command = importlib.import_module(f"aes.cli.{module}").command
        return command

    def get_help(self, ctx: click.Context) -> str:
        return OVERVIEW


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="aes %(version)s")
@click.option("--project", type=click.Path(exists=True, file_okay=False, executable=True, path_type=Path))
def cli(project: Path | None) -> None:
    """This runs before the command's own arguments are read, so that their paths start in the project too."""
    if project:
        os.chdir(project)
        os.environ["PWD"] = os.getcwd()


def exit_code() -> int:
    """Run the command in `sys.argv`. A mistake of the user's gives 2, and an interruption 130."""
    try:
        returned: Any = cli.main(prog_name="aes", standalone_mode=False)
    except click.ClickException as error:
        if isinstance(error, click.NoSuchOption) and error.option_name == "--project":
            error = click.UsageError("--project goes before the command: aes --project DIR COMMAND", error.ctx)
        error.show()
        return 2
    except AesError as error:
        from aes.core.text import printable

        click.echo(printable(str(error)), err=True)
        return 2
    except (click.Abort, KeyboardInterrupt):
        return 130
    except Exception:  # A fault of aes's own must still end the process, whatever threads are running.
        sys.excepthook(*sys.exc_info())
        return 1
    return returned if isinstance(returned, int) else 0
