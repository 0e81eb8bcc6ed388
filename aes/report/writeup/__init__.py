"""What a command other than a run has found, said once and shown in the terminal, in Markdown or in HTML.

Start at `blocks.py`. A command builds a `Writeup`, and gives it to `aes.commands.output.emit_writeup` with its JSON.
"""

from aes.report.tone import Tone, tone_of_share
from aes.report.writeup.blocks import Block, Bullets, Cell, Code, Grid, GridRow, Heading, Paragraph, Table, Writeup

__all__ = [
    "Block",
    "Bullets",
    "Cell",
    "Code",
    "Grid",
    "GridRow",
    "Heading",
    "Paragraph",
    "Table",
    "Tone",
    "Writeup",
    "tone_of_share",
]
