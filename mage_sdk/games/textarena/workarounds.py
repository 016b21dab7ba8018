"""Works around the games of TextArena 0.7.4 that are at fault, or differ from the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mage_sdk.games.textarena.decisions import read_answer, read_bids, read_choice, read_decisions


def _keep_boards_private(env: Any) -> None:
    """Hide the board from the other seat. Stratego sends both the one with the mover's pieces face up."""
    for seat, news in env.state.observations.items():
        if seat != env.state.current_player_id or env.state.done:
            news[:] = [message for message in news if message[2].name != "GAME_BOARD"]


def _draw_when_full(env: Any) -> None:
    """End in a draw when no cell is free. UltimateTicTacToe goes on if a small board was drawn."""
    boards = env.state.game_state["board"]
    if not env.state.done and not any(" " in row for board in boards for row in board):
        env.state.set_draw(reason="No cell is free, so the game is a draw.")


def _default_message_type(env: Any) -> None:
    """Supply an argument that CharacterConclave leaves out, or it would crash on the first move."""
    from textarena import ObservationType

    add = type(env.state).add_observation
    env.state.add_observation = partial(add, env.state, observation_type=ObservationType.GAME_MESSAGE)


def _charge_regret(env: Any) -> None:
    """Make regret a cost. Bandit pays it as the reward, so that the worst button earns most."""
    if env.state.done:
        regret = env.state.rewards[0]
        env.state.set_outcome(-regret or 1.0, f"You chose {'a worse' if regret else 'the best'} button.")


@dataclass(frozen=True)
class Workarounds:
    """What one game needs to play correctly. The defaults suit a game that needs nothing."""

    after_turn: Callable[[Any], None] = lambda env: None
    """Runs after the deal and after every move."""
    read_move: Callable[[Any, str], str] = lambda env, action: action
    """Returns an action as the game wants it, or refuses one for which the game would play a default."""
    refusals: tuple[type[Exception], ...] = ()
    """What the game raises on some illegal moves, in place of refusing them."""
    reward_range: tuple[float, float] = (-1.0, 1.0)
    slow_deal: bool = False
    """Whether a deal takes a second or more, and so is cached for the replays and the rest of the group."""


WORKAROUNDS = {
    "Bandit": Workarounds(_charge_regret),
    "CharacterConclave": Workarounds(_default_message_type),
    "Chess": Workarounds(refusals=(ValueError,)),
    "IteratedPrisonersDilemma": Workarounds(read_move=partial(read_choice, ("cooperate", "defect"))),
    "IteratedStagHunt": Workarounds(read_move=partial(read_choice, ("stag", "hare"))),
    "Klondike": Workarounds(reward_range=(0.0, 52.0)),
    "RushHour": Workarounds(slow_deal=True),
    "Set": Workarounds(reward_range=(0.0, 20.0)),
    "SimpleBlindAuction": Workarounds(read_move=read_bids),
    "SimpleNegotiation": Workarounds(read_move=read_answer),
    "Sokoban": Workarounds(slow_deal=True),
    "Stratego": Workarounds(_keep_boards_private, refusals=(TypeError,)),
    "ThreePlayerIPD": Workarounds(read_move=read_decisions),
    "UltimateTicTacToe": Workarounds(_draw_when_full),
}
