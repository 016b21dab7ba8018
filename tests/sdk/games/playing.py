"""Plays games through the interface that a match uses."""

from random import Random

import anyio

from mage_sdk import MetaEpisode, Move, load_game
from mage_sdk.match.dealer import task_arguments


def start(spec, seed=0):
    game = load_game(spec)
    return game.start(Random(seed), *task_arguments(game, seed))


def play(state, *actions):
    """For games in which one seat moves at a time. Returns the rewards of each step."""
    return [list(state.step({state.to_act[0]: Move(action)})) for action in actions]


def episode(spec, players, seed=0):
    return anyio.run(MetaEpisode(spec, players, episodes=1, seed=seed).run).episodes[0]
