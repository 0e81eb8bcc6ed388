"""The options of the commands that only study recordings."""

import gc
from typing import TYPE_CHECKING, Any

from aes.cli.options import PACE, WHICH_CASES
from aes.cli.output import F

if TYPE_CHECKING:
    from aes.runner.selection import Filters
    from aes.settings import Settings

_SETTINGS = ("agent", "concurrency", "timeout")


def offline_options(command: F) -> F:
    for option in reversed((*WHICH_CASES, *PACE)):
        command = option(command)
    return command


def settings_and_filters(flags: dict[str, Any]) -> tuple["Settings", "Filters"]:
    gc.disable()  # `offline_session` turns it on again, once everything is loaded.
    from aes.runner.selection import Filters
    from aes.settings import load_settings

    settings = load_settings({name: flags[name] for name in _SETTINGS})
    return settings, Filters(paths=flags["paths"], tags=flags["tags"], keywords=flags["keywords"])
