"""Holds what the games on OpenSpiel share. OpenSpiel is imported only when one of them is played."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from random import Random
from typing import Any

from mage_sdk.games.protocol import Observation
from mage_sdk.support.errors import MageError
from mage_sdk.support.specs import whole_number


def require_openspiel() -> None:
    """Raise a `MageError` unless OpenSpiel is installed. Games and bots call this when they are built."""
    if not find_spec("pyspiel"):
        raise MageError(
            "it needs OpenSpiel, which is not installed and has no wheel for Python 3.15; "
            "install mage-sdk on Python 3.14"
        )


@cache
def spiel_game(name: str) -> Any:
    import pyspiel

    return pyspiel.load_game(name)


@dataclass(slots=True)
class Position:
    """What a bot sees in a game of perfect information. `Observation.actions` is in OpenSpiel's order."""

    game: str
    history: tuple[int, ...]

    def state(self) -> Any:
        """Return a new OpenSpiel state at this position, which the caller may change."""
        state = spiel_game(self.game).new_initial_state()
        for action in self.history:
            state.apply_action(action)
        return state


class Mcts:
    """OpenSpiel's tree search: UCT 1.4, one random rollout a leaf, solver on."""

    blocks = True

    def __init__(self, simulations: int = 100) -> None:
        # The first simulation only visits the root, and leaves no move to pick.
        self.simulations = whole_number("simulations", simulations, 2, 1_000_000)

    def act(self, observation: Observation, rng: Random) -> str:
        import pyspiel

        if not isinstance(observation.view, Position) or observation.actions is None:
            raise MageError("mcts plays only OpenSpiel games of perfect information")
        state = observation.view.state()
        search = pyspiel.MCTSBot(
            state.get_game(),
            pyspiel.RandomRolloutEvaluator(1, rng.getrandbits(31)),
            uct_c=1.4,
            max_simulations=self.simulations,
            max_memory_mb=1000,
            solve=True,
            seed=rng.getrandbits(31),
            verbose=False,
        )
        place: int = state.legal_actions().index(search.step(state))
        return observation.actions[place]
