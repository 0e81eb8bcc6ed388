"""Standard output, on which whatever is written stays text."""

import os
import sys
from collections.abc import Iterable

from aes.data.text import printable
from aes.data.verdict import Status

STATUS_STYLES = {Status.PASSED: "green", Status.SKIPPED: "dim", Status.FAILED: "red", Status.ERROR: "red"}
_SIGNS = {"- ": "red", "+ ": "green"}


class Screen:
    def __init__(self) -> None:
        self._file, self._console = sys.stdout, None
        self._unicode = (self._file.encoding or "utf-8").lower().startswith("utf")
        if self._file.isatty() or "FORCE_COLOR" in os.environ:
            from rich.console import Console

            console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
            self._console = console if console.color_system and not console.no_color else None

    def line(self, *parts: str | tuple[str, str], indent: int = 0) -> None:
        """Write texts, each alone or with its style. A line break inside one keeps the indent."""
        margin = " " * indent
        pairs = [(part, "") if isinstance(part, str) else part for part in (margin, *parts)]
        whole = "".join(text for text, _ in pairs)
        # Two harmless parts can add up to a CI command, so it is the whole line that counts.
        if not self._console or printable(whole) != whole:
            shown = self._fit(printable(whole), margin) + "\n"
        else:
            from rich.text import Text

            with self._console.capture() as captured:  # Left to print, rich would exit with 1 on a closed pipe.
                self._console.print(Text.assemble(*((self._fit(text, margin), style) for text, style in pairs)))
            shown = captured.get()
        self._file.write(shown)

    def details(self, lines: Iterable[str], indent: int) -> None:
        for line in lines:
            self.line((line, _SIGNS.get(line[:2], "")), indent=indent)

    def flush(self) -> None:
        self._file.flush()

    def _fit(self, text: str, margin: str) -> str:
        text = text.replace("\n", f"\n{margin}")
        return text if self._unicode else text.replace("…", "...")
