"""Makes text from outside safe to write to a file."""


def storable(text: str) -> str:
    """Replace each lone surrogate with `?`. JSON can carry one in, and UTF-8 cannot hold it."""
    return text if text.isascii() else text.encode(errors="replace").decode()
