"""Adapts any of OpenSpiel's games, as `openspiel:NAME`."""

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from mage_sdk.games.pictures import picture_of
from mage_sdk.games.protocol import Move, Observation, Picture
from mage_sdk.games.spiel import Mcts, Position, require_openspiel, spiel_game
from mage_sdk.support.errors import InvalidMove, MageError, unknown
from mage_sdk.support.specs import Spec, one_of

MOST_PAYOFFS_SHOWN = 27
_SEED = "rng_seed"
"""The parameter of the games that draw their chance events themselves."""
_SECRETS = {"dark_hex": r"\n\d+(?=\n)", "dark_chess": r" \d+(?= \d+$)"}
"""What a game's text tells of the opponent's hidden moves: how many were tried, and whether a pawn moved."""
_TRIAL = """
import sys, pyspiel
state = pyspiel.load_game(sys.argv[1]).new_initial_state()
for _ in range(20):
    str(state)
    if state.is_simultaneous_node():
        state.apply_actions([[*state.legal_actions(seat), -1][0] for seat in range(state.num_players())])
    elif not state.is_terminal():
        state.apply_action(state.legal_actions()[0])
"""


class OpenSpielState:
    def __init__(self, game: OpenSpielGame, state: Any, rng: Random) -> None:
        self._game, self._state, self._rng = game, state, rng
        self._paid = [0.0] * game.seats
        self._news: list[list[str]] = [[] for _ in range(game.seats)]
        self._advance()

    def observe(self, seat: int) -> Observation:
        game, state = self._game, self._state
        # Never str(state), which shows hidden cards.
        seen = state.information_state_string(seat) if game.info_state else state.observation_string(seat)
        if game.secret:
            seen = re.sub(game.secret, "", seen)
        view = Position(game.source, tuple(state.history())) if game.bots else None
        text = "\n".join([*self._news[seat], seen.rstrip()])
        return Observation(text, tuple(self._legal.get(seat, ())) or None, seen, view)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        chosen = {}
        for seat, legal in self._legal.items():
            if (action := moves[seat].action) is None or action not in legal:
                raise InvalidMove("it is not one of the listed actions", seat)
            chosen[seat] = legal[action]
            self._news[seat] = []
        if self._game.public:
            for seat in chosen:
                for other in set(range(self._game.seats)) - {seat}:
                    self._news[other].append(f"Player {seat} plays {moves[seat].action}.")
        if self._state.is_simultaneous_node():
            self._state.apply_actions([chosen.get(seat, -1) for seat in range(self._game.seats)])
        else:
            self._state.apply_action(*chosen.values())
        self._advance()
        before, self._paid = self._paid, self._state.returns()
        return [total - earlier for total, earlier in zip(self._paid, before, strict=True)]

    def succeeded(self, seat: int) -> bool:
        """Return whether the seat has succeeded.

        A single player needs the top reward, and a seat of a zero-sum game any gain. The middle of the range,
        which holds elsewhere, would count a fall from the cliff and miss a small pot of three seats.
        """
        low, high = self._game.reward_range
        if self._game.seats == 1:
            return not self.to_act and self._paid[seat] >= high - 1e-9 * (high - low)
        return self._paid[seat] > (0 if self._game.sums_to_zero else (low + high) / 2)

    def draw(self) -> Picture:
        return picture_of(str(self._state))

    def _advance(self) -> None:
        state = self._state
        while state.is_chance_node():
            outcomes, chances = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(self._rng.choices(outcomes, chances)[0])
        seats = range(self._game.seats) if state.is_simultaneous_node() else [state.current_player()]
        named = {} if state.is_terminal() else {seat: self._named_actions(seat) for seat in seats}
        self._legal = {seat: actions for seat, actions in named.items() if actions}
        self.to_act = tuple(self._legal)

    def _named_actions(self, seat: int) -> dict[str, int]:
        names = {
            action: " ".join(self._state.action_to_string(seat, action).split()).rstrip(
                self._game.secret_marks
            )
            for action in self._state.legal_actions(seat)
        }
        uses = Counter(names.values())
        return {name if name and uses[name] == 1 else f"{name}#{n}": n for n, name in names.items()}


class OpenSpielGame:
    """OpenSpiel's game of this name. The arguments are its parameters."""

    def __init__(self, name: str, /, **parameters: Any) -> None:
        require_openspiel()
        import pyspiel

        self._parameters = _checked_parameters(name, parameters)
        self.source: str = pyspiel.game_parameters_to_string(self._parameters)
        game = _load_after_trial(self.source) if parameters else _load_quietly(self.source)
        kind = game.get_type()
        self._title: str = kind.long_name
        self._draws_itself = kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC
        if self._draws_itself and _SEED not in kind.parameter_specification:
            raise MageError("it draws its chance events itself, and takes no seed")
        if not (kind.provides_observation_string or kind.provides_information_state_string):
            raise MageError("it has no text for what a player sees")

        self._payoffs = _payoffs(game) if kind.information == kind.Information.ONE_SHOT else ""
        self.seats: int = game.num_players()
        self.reward_range: tuple[float, float] = (game.min_utility(), game.max_utility())
        self.sums_to_zero: bool = kind.utility == kind.Utility.ZERO_SUM
        self.zero_sum: bool = self.sums_to_zero or kind.utility == kind.Utility.CONSTANT_SUM
        self.max_turns: int = game.max_game_length()
        self.public: bool = kind.information != kind.Information.IMPERFECT_INFORMATION
        # With all in sight or no rival, an information state is a list of numbers; in blackjack, one that
        # gives away the dealer's card.
        self.info_state: bool = kind.provides_information_state_string and not (
            kind.provides_observation_string and (self.public or self.seats == 1)
        )
        self.secret = next((secret for key, secret in _SECRETS.items() if key in self.source), None)
        self.secret_marks = "+#" if "dark_chess" in self.source else ""
        """Marks cut from a move's name, which would tell that it checks a king who is out of sight."""
        searchable = self.public and kind.dynamics == kind.Dynamics.SEQUENTIAL and not self._draws_itself
        self.bots = {"mcts": Mcts} if searchable and kind.reward_model == kind.RewardModel.TERMINAL else {}

    @staticmethod
    def names() -> list[str]:
        require_openspiel()
        import pyspiel

        return sorted(pyspiel.registered_names())

    def rules(self, seat: int) -> str:
        low, high = self.reward_range
        role = f" as player {seat} of players 0 to {self.seats - 1}" if self.seats > 1 else ""
        return f"You play {self._title}{role}. Scores run from {low:g} to {high:g}.{self._payoffs}"

    def start(self, rng: Random) -> OpenSpielState:
        import pyspiel

        if self._draws_itself:
            seeded = pyspiel.game_parameters_to_string(self._parameters | {_SEED: rng.randrange(1, 2**31)})
            return OpenSpielState(self, pyspiel.load_game(seeded).new_initial_state(), rng)
        return OpenSpielState(self, spiel_game(self.source).new_initial_state(), rng)


def _load_after_trial(source: str) -> Any:
    """Load a game after trying it in a subprocess.

    OpenSpiel checks few of its arguments, and a board of no rows would take our process down with it.
    """
    status = subprocess.run([sys.executable, "-P", "-c", _TRIAL, source], capture_output=True).returncode
    if status not in (0, 1):
        raise MageError("OpenSpiel crashes with these arguments")
    game = _load_quietly(source)  # first, as its error names the cause
    if status:
        raise MageError("OpenSpiel cannot play it with these arguments")
    return game


def _load_quietly(source: str) -> Any:
    """Load a game and deal once, with standard error silenced.

    OpenSpiel prints each error from C++ as it raises it, and checks some arguments only at the deal.
    """
    terminal = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        spiel_game(source).new_initial_state()
        return spiel_game(source)
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)


def _payoffs(game: Any) -> str:
    """Return the payoff table of a small game of one move, for its rules. No observation shows it."""
    start, seats = game.new_initial_state(), range(game.num_players())
    if not start.is_simultaneous_node() or game.num_distinct_actions() ** len(seats) > MOST_PAYOFFS_SHOWN:
        return ""
    lines = ["", "The players' actions, and their scores:"]
    for actions in product(*map(start.legal_actions, seats)):
        (end := start.clone()).apply_actions(actions)
        names = ", ".join(map(start.action_to_string, seats, actions, strict=True))
        lines.append(f"{names}: {', '.join(f'{score + 0.0:g}' for score in end.returns())}")
    return "\n".join(lines)


def _checked_parameters(name: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Check the parameters, and return them as OpenSpiel takes them. Its own errors print pages of text."""
    import pyspiel

    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    if name not in kinds:
        raise MageError(unknown("OpenSpiel game", name, kinds))
    kind, defaults = kinds[name], kinds[name].parameter_specification
    if kind.dynamics == kind.Dynamics.MEAN_FIELD:
        raise MageError("it is a mean-field game, with a crowd in place of seats")
    if name == "crossword":
        raise MageError("it lists no actions")
    if not kind.default_loadable and not parameters:
        raise MageError(f"it needs arguments, from: {', '.join(defaults)}")
    checked: dict[str, Any] = {"name": name}
    for key, value in parameters.items():
        wanted = type(defaults[one_of("argument", key, defaults)])
        if wanted is dict and isinstance(value, str):  # the game that this one wraps
            inner = Spec.parse(value)
            value = _checked_parameters(inner.name, inner.arguments)
        elif wanted is float and type(value) is int:
            value = float(value)
        elif wanted is dict or type(value) is not wanted:
            raise MageError(
                f"{key} must be of type {'str' if wanted is dict else wanted.__name__}, not {value!r}"
            )
        checked[key] = value
    return checked
