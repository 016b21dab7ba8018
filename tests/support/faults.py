"""Games and bots that hang or fail, and a disk that fills."""

import os
import resource
import time
from contextlib import contextmanager
from pathlib import Path

import anyio
import anyio.lowlevel

from mage_sdk import Observation


@contextmanager
def room_for(size):
    """No file grows past `size` bytes, in this process or one that it starts. It works for any user."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def sleep():
    time.sleep(3600)


def spin():
    while True:
        try:  # noqa: SIM105
            sum(range(100))
        except Exception:
            pass


def fail():
    raise ValueError("a bad deal")


class Dice:
    """The higher pick wins. FAULT, such as `spin 0.1`, says what it does on what share of its deals."""

    seats = 2
    reward_range = (-1.0, 1.0)

    def __init__(self, blocks=False):
        self.blocks = blocks

    def rules(self, seat):
        return "Pick a number."

    def start(self, rng):
        return Throw(rng.random())


class Throw:
    def __init__(self, luck):
        self.luck, self.to_act = luck, (0, 1)

    def observe(self, seat):
        return Observation(f"Luck {self.luck}.", list("123456"))

    def step(self, moves):
        fault, share = os.environ.get("FAULT", "none 0").split()
        if self.luck < float(share):
            if mark := os.environ.get("FAULT_MARK"):
                Path(mark).touch()
            {"sleep": sleep, "spin": spin, "fail": fail}[fault]()
        self.to_act = ()
        lead = (moves[0].action > moves[1].action) - (moves[0].action < moves[1].action)
        return [lead, -lead]


async def patient(observation, rng):
    await anyio.lowlevel.checkpoint()
    return rng.choice(observation.actions)


def chatty(observation, rng):
    print("thinking " * 20, flush=True)
    return rng.choice(observation.actions)
