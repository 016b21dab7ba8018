"""Plays a tournament from a plain test."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio

from arena import Config, Unfinished, run_tournament


def play(folder, models=None, **settings):
    """On a thread of its own, since an open browser keeps an event loop running on this one."""
    tournament = partial(run_tournament, Config(**settings), folder, models=models)
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(anyio.run, tournament).result()
        except Unfinished as unfinished:
            return unfinished.run
