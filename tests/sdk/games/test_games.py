from fractions import Fraction
from itertools import permutations, product
from random import Random

import pyspiel
import pytest

from mage_sdk import Bot, MageError, MetaEpisode, Move, Observation, load_game
from mage_sdk.games.kuhn import Hand


class Stacked:
    """Stands in for a random stream: it deals these cards, and always draws this number."""

    def __init__(self, cards=None, number=None):
        self.cards, self.number = cards, number

    def sample(self, *_):
        return list(self.cards)

    def random(self):
        return self.number


def strategy(spec, game="kuhn"):
    made = Bot(spec).maker(load_game(game))()
    return getattr(made, "act", made)


def chance_of_bet(act, observation, points=60):
    """Exact for chances that are multiples of 1/points."""
    bets = sum(act(observation, Stacked(number=(n + 0.5) / points)) == "bet" for n in range(points))
    return Fraction(bets, points)


def best_response(spec, seat):
    """Tries all 64 pure strategies against the bot, through the game's own interface."""
    act, game = strategy(spec), load_game("kuhn")

    def value(cards, actions, plan):
        state, reward = game.start(Stacked(cards)), 0
        for action in actions:
            reward = state.step({state.to_act[0]: Move(action)})[seat]
        if not state.to_act:
            return Fraction(reward)
        observation = state.observe(state.to_act[0])
        bet = plan[observation.view] if state.to_act == (seat,) else chance_of_bet(act, observation)
        return sum(p * value(cards, [*actions, a], plan) for a, p in (("bet", bet), ("pass", 1 - bet)) if p)

    hands = [Hand(card, history) for card in "JQK" for history in (("", "pb"), ("p", "b"))[seat]]
    plans = (dict(zip(hands, bets, strict=True)) for bets in product((0, 1), repeat=6))
    return max(sum(value(cards, [], plan) for cards in permutations("JQK", 2)) / 6 for plan in plans)


@pytest.mark.parametrize(
    ("bot", "first", "second"),
    [
        ("conservative", "1/6", "1/3"),
        ("aggressive", "1/3", "1/3"),
        ("intermediate", "1/3", "1/6"),
        ("nash", "-1/18", "1/18"),
    ],
)
def test_best_responses_to_the_kuhn_bots(bot, first, second):
    assert (best_response(bot, 0), best_response(bot, 1)) == (Fraction(first), Fraction(second))


def test_cfr_is_near_an_equilibrium_and_its_greedy_form_is_not():
    assert abs(best_response("cfr", 0) + Fraction(1, 18)) < 0.01
    greedy = strategy("cfr(greedy=True)")
    hands = [Hand(card, history) for card in "JQK" for history in ("", "p", "b", "pb")]
    bets = {hand for hand in hands if greedy(Observation("", view=hand), None) == "bet"}
    assert bets == {Hand("K", history) for history in ("", "p", "b", "pb")} | {Hand("Q", "pb")}


@pytest.mark.parametrize(
    ("actions", "outcomes", "chips"),
    [
        ("pass pass", ["They pass. They show J.", "They show K."], 1),
        ("bet bet", ["They call. They show J.", "They show K."], 2),
        ("bet pass", ["They fold.", ""], 1),
        ("pass bet pass", ["", "They fold."], -1),
        ("pass bet bet", ["They show J.", "They call. They show K."], 2),
    ],
)
def test_a_card_is_shown_at_a_showdown_and_never_after_a_fold(actions, outcomes, chips):
    state = load_game("kuhn").start(Stacked("KJ"))
    for action in actions.split():
        rewards = state.step({state.to_act[0]: Move(action)})
    assert [state.observe(seat).text for seat in (0, 1)] == outcomes
    assert list(rewards) == [chips, -chips]


@pytest.mark.anyio
async def test_tictactoe_agrees_with_openspiel_and_perfect_never_loses():
    for seed, players in product(range(8), (["perfect", "random"], ["mcts(simulations=20)", "perfect"])):
        (episode,) = (await MetaEpisode("tictactoe", players, episodes=1, seed=seed).run()).episodes
        state = pyspiel.load_game("tic_tac_toe").new_initial_state()
        for step in episode.steps:
            state.apply_action(int(step.moves[0].action))
        assert state.is_terminal() and episode.rewards == state.returns()
        assert episode.rewards[players.index("perfect")] >= 0


@pytest.mark.anyio
async def test_pattern_takes_the_first_free_cell_of_its_order():
    transcript = await MetaEpisode("tictactoe", ["pattern(order=0)", "pattern(order=2)"], episodes=1).run()
    assert [step.moves[0].action for step in transcript.episodes[0].steps] == list("4103256")


def test_mcts_takes_a_win():
    state = load_game("tictactoe").start(Random(0))
    for cell in "0314":
        state.step({state.to_act[0]: Move(cell)})
    assert {strategy("mcts", "tictactoe")(state.observe(0), Random(seed)) for seed in range(5)} == {"2"}


@pytest.mark.parametrize(
    ("game", "bot", "message"),
    [
        ("khun", "nash", "unknown game 'khun'; did you mean 'kuhn'"),
        ("kuhn", "agressive", "did you mean 'aggressive'"),
        ("kuhn", "cfr(iteration=5)", "unknown argument 'iteration'; did you mean 'iterations'"),
        ("kuhn", "cfr(iterations=10**12)", "arguments are key=value"),
        ("kuhn", "cfr(iterations=1000000000)", "from 1 to 100,000"),
        ("kuhn", "cfr(iterations=print('run'))", "arguments are key=value"),
        ("kuhn", "cfr(5)", "arguments are key=value"),
        ("tictactoe", "pattern(order=6)", "from 0 to 5"),
        ("nowhere.py:Game", "nash", "nowhere.py: no such file"),
        ("kuhn" * 100, "nash", "unknown game"),
        ("kuhn" * 1000, "nash", "a spec may have"),
    ],
)
def test_a_bad_spec_names_its_cause(game, bot, message):
    with pytest.raises(MageError, match=message):
        MetaEpisode(game, [bot, "random"])


@pytest.mark.anyio
async def test_a_bot_from_a_file_lasts_for_one_meta_episode(tmp_path):
    file = tmp_path / "mes robots é" / "grudge.py"
    file.parent.mkdir()
    file.write_text(
        "class Grudger:\n"
        "    def __init__(self, patience): self.patience = patience\n"
        "    def act(self, observation, rng): return 'pass' if self.patience > 0 else 'bet'\n"
        "    def end_episode(self, reward, outcome): self.patience -= 1\n",
        encoding="utf-8-sig",
    )
    plan = MetaEpisode("kuhn", [f"{file}:Grudger(patience=2)", "conservative"])
    for _ in range(2):
        assert [e.steps[0].moves[0].action for e in (await plan.run()).episodes] == ["pass", "pass", "bet"]
    with pytest.raises(MageError, match="did you mean 'Grudger'"):
        MetaEpisode("kuhn", [f"{file}:Gruger", "nash"])


def test_a_game_comes_from_an_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "toys-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toys\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mage_sdk.games]\ncount = tests.support.toys:Count\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_game("count").seats == 3
