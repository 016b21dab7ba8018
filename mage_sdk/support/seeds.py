"""Derives independent random streams from one seed, the same on every machine."""

from hashlib import blake2b


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` into a seed. It has 48 bits, so that it survives JSON readers that hold it as a float."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=6).digest())
