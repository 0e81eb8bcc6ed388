"""A write-up as one page, in the look of a run's report."""

from collections.abc import Iterator, Sequence

from aes.report.document import Block, Document, Heading
from aes.report.html.page import fill


def render(writeup: Document) -> Iterator[str]:
    cards = [[(type(block).__name__, block) for block in card] for card in _cards(writeup.blocks)]
    return fill("writeup.html", ["elements.js", "grid.js", "writeup.js"], writeup=writeup, cards=cards)


def _cards(blocks: Sequence[Block]) -> list[list[Block]]:
    """Each heading begins a card."""
    cards: list[list[Block]] = []
    for block in blocks:
        if isinstance(block, Heading) or not cards:
            cards.append([])
        cards[-1].append(block)
    return cards
