"""A bot for `textarena:Nim-v0`. TextArena lists no actions, so a bot reads the text."""

import re
from random import Random

from mage_sdk import Observation


def nibbler(observation: Observation, rng: Random) -> str:
    """Takes one object from some pile."""
    sizes = dict(re.findall(r"pile (\d+): (\d+)", observation.text))
    return f"[{rng.choice([pile for pile, size in sizes.items() if size != '0'])} 1]"
