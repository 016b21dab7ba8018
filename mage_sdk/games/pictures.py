"""Makes pictures for the games of other libraries, which draw themselves as text."""

import re

from mage_sdk.games.protocol import Picture, Tile

MOST_CELLS_ACROSS = 32
MOST_LINES = 40

_DRAWN = re.compile(r"[:\u2500-\u257f]|--")
"""Matches a label or a frame, which tiles would cut to pieces."""


def picture_of(text: str) -> Picture:
    """Draw text as a picture. A small, bare grid gets a tile for each character; all else stays text."""
    lines = [line.rstrip() for line in text.splitlines() if line.strip()][:MOST_LINES] or [""]
    width = max(map(len, lines))
    if len(lines) > 2 and width <= MOST_CELLS_ACROSS and not _DRAWN.search(text):
        return Picture([[Tile(character.strip()) for character in line.ljust(width)] for line in lines])
    return Picture([[] for _ in lines], labels=lines)
