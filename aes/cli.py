"""The command line: arguments in, exit code out.

`aes --help` is answered here, as loading click and the commands would take longer than all the rest.
"""

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, cast

if TYPE_CHECKING:
    import click

_GROUPS = {
    "Commands": {
        "init": "Start a project.",
        "record": "Record what is missing or stale, and judge it.",
        "run": "Run the cases and judge them.",
        "diff": "Compare two runs.",
        "blame": "Find the changed lines that make a case fail.",
    },
    "Look at results": {
        "show": "Show one case's transcript, tool calls and verdicts.",
        "report": "Report a stored run in any format.",
        "history": "Show pass rate, cost and latency over time.",
        "baseline": "Keep the results that later runs are compared with.",
    },
    "Write cases": {
        "validate": "Check the settings and case files.",
        "import": "Turn logs, traces and other tools' tests into cases.",
        "promote": "Turn a recorded simulation into a scripted case.",
    },
    "Test harder": {
        "compare": "Try another model, agent or setting against the current one.",
        "mutate": "Find the wrong answers and prompt lines that no check notices.",
        "faults": "See what the agent does when calls fail.",
    },
    "Review answers": {
        "review": "Judge the answers that await a person.",
        "calibrate": "Measure judge models against people's labels.",
    },
    "Upkeep": {
        "recordings": "Look at the recordings, or remove them.",
        "redact": "Hide today's secrets in stored recordings and history.",
        "merge": "Join the reports of a run's shards.",
        "version": "Print the version.",
    },
}
COMMANDS = {name: summary for group in _GROUPS.values() for name, summary in group.items()}
"""Each is the `command` of the module of its name in `aes.commands`."""

OVERVIEW = """\
Usage: aes [OPTIONS] COMMAND [ARGS]...

  Record an LLM agent once, replay it offline, and catch its regressions.

Options:
  --project DIR  Run as if started in DIR.
  --version      Show the version and exit.
  -h, --help     Show this message and exit. It also works after a command.

""" + "\n\n".join(
    "\n".join([f"{title}:", *(f"  {name:12}{summary}" for name, summary in group.items())])
    for title, group in _GROUPS.items()
)


def main(command: Callable[[], int] | None = None) -> NoReturn:
    """Run the command in `sys.argv`, or else this one, and end the process."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A pipe has no encoding of its own, and a locale of plain ASCII is one that was never set.
            has_its_own = stream.isatty() and stream.encoding.lower() not in ("ascii", "ansi_x3.4-1968")
            stream.reconfigure(encoding=stream.encoding if has_its_own else "utf-8", errors="backslashreplace")
    real_exit, pid = os._exit, os.getpid()
    code: int | None = None

    def end_process(status: int) -> NoReturn:
        """Replace `os._exit`, so that an agent which calls it cannot choose the exit code: 0 would be green."""
        if os.getpid() != pid:
            real_exit(status)
        if code is None:
            os.write(2, b"The agent ended aes with os._exit. Raise an exception there, or run with --workers 2.\n")
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        real_exit(1 if code is None else code)

    os._exit = end_process
    code = _exit_code(command)
    if not hasattr(atexit, "_run_exitfuncs"):  # Then `capture.patches` has let no agent run, so no thread hangs.
        sys.exit(code)
    # An agent's hung thread must not keep the process alive, so the wait for threads is skipped. Python has no public
    # way to run the exit functions without that wait.
    atexit._run_exitfuncs()
    end_process(code)


def serve_watch() -> NoReturn:
    """Run as the process of one replay of `aes run --watch`."""
    from aes.commands.watch import replay

    main(replay)


def _exit_code(command: Callable[[], int] | None) -> int:
    """Run the command, and return its code, which `gate.decision.exit_code` gives for any verdict.

    The codes here are for a command that reached none: 2 for a mistake of the user's, and 130 for an interruption.
    The gate may not have been imported by then.
    """
    if sys.argv[1:] in (["--help"], ["-h"]):
        with contextlib.suppress(BrokenPipeError):
            print(OVERVIEW)
        return 0
    import click

    from aes.core.errors import AesError
    from aes.core.progress import show_progress

    show_progress()
    try:
        returned = command() if command else command_group().main(prog_name="aes", standalone_mode=False)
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


def command_group() -> "click.Group":
    """Return `aes` as a click group, which imports only the command that it runs."""
    import importlib
    from pathlib import Path

    import click

    from aes.version import __version__

    class Commands(click.Group):
        def list_commands(self, ctx: click.Context) -> list[str]:
            return list(COMMANDS)

        def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
            if cmd_name not in COMMANDS:
                return None
            gc.disable()  # Importing builds objects that last, so collecting among them is wasted time.
            module = importlib.import_module(f"aes.commands.{'importing' if cmd_name == 'import' else cmd_name}")
            gc.freeze()
            gc.enable()
            return cast(click.Command, module.command)

        def get_help(self, ctx: click.Context) -> str:
            return OVERVIEW

    @click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
    @click.version_option(__version__, message="aes %(version)s")
    @click.option("--project", type=click.Path(exists=True, file_okay=False, executable=True, path_type=Path))
    def group(project: Path | None) -> None:
        """Enter the project before the command's own arguments are read, so that their paths start there too."""
        if project:
            os.chdir(project)
            os.environ["PWD"] = os.getcwd()

    return group
