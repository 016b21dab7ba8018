import random
import sys
from contextlib import suppress
from itertools import product
from random import Random

import anyio
import numpy
import pyspiel
import pytest

from arena.checks.games import check
from mage_sdk import Agent, InvalidMove, MageError, MetaEpisode, load_game
from mage_sdk.games.registry import COLLECTIONS
from mage_sdk.games.textarena import catalogue
from mage_sdk.support.specs import Spec
from tests.sdk.games.playing import episode, play, start
from tests.support.toys import scripted


@pytest.mark.parametrize(
    "spec",
    [
        *(
            f"openspiel:{name}"
            for name in ["catch", "hanabi", "oh_hell", "negotiation", "matching_pennies_3p", "blackjack"]
        ),
        "openspiel:misere(game='nim')",
        "openspiel:repeated_game(stage_game='matrix_pd', num_repetitions=3)",
        *(
            f"textarena:{name}-v0"
            for name in ["Countdown", "UltimateTexasHoldem", "IteratedStagHunt", "SecretMafia"]
        ),
    ],
)
@pytest.mark.slow
def test_a_sample_of_the_sweep(spec):
    finding = check(load_game(spec), playthroughs=2)
    assert finding.flaw is None and finding.playthroughs == 2


@pytest.mark.parametrize("name", ["connect_four", "oshi_zumo", "cliff_walking", "matching_pennies_3p"])
def test_the_moves_of_a_match_earn_the_same_in_openspiel(name):
    game = pyspiel.load_game(name)
    played, state = episode(f"openspiel:{name}", ["random"] * game.num_players()), game.new_initial_state()
    for step in played.steps:
        actions = [state.string_to_action(move.seat, move.action) for move in step.moves]
        state.apply_actions(actions) if state.is_simultaneous_node() else state.apply_action(*actions)
    assert state.is_terminal() and played.rewards == state.returns()


@pytest.mark.parametrize(
    ("name", "sights"), [("kuhn_poker(players=3)", 4), ("liars_dice", 6), ("leduc_poker", 6)]
)
def test_a_first_sight_depends_on_the_seats_own_card_alone(name, sights):
    assert len({repr(start(f"openspiel:{name}", seed).observe(0)) for seed in range(100)}) == sights


def test_the_dealers_card_and_a_check_in_the_dark_stay_hidden():
    assert "Dealer: Cards: ??" in start("openspiel:blackjack", 1).observe(0).text
    for name in ("dark_chess", "misere(game='dark_chess')"):
        state = start(f"openspiel:{name}")
        play(state, "e4", "f6")
        assert "Qh5" in state.observe(*state.to_act).actions


def test_a_small_pot_is_a_success_and_a_fall_from_the_cliff_is_none():
    poker = start("openspiel:leduc_poker(players=3)")
    assert play(poker, "Raise", "Fold", "Fold")[-1] == [2, -1, -1]
    assert [poker.succeeded(seat) for seat in range(3)] == [True, False, False]
    fall, walk = start("openspiel:cliff_walking"), start("openspiel:cliff_walking")
    play(fall, "RIGHT"), play(walk, "UP")
    assert not fall.to_act and not fall.succeeded(0) and not walk.succeeded(0)
    play(walk, *["RIGHT"] * 7, "DOWN")
    assert walk.succeeded(0)


def test_a_hidden_move_is_not_announced_and_an_open_one_is():
    hidden, shown = start("openspiel:phantom_ttt"), start("openspiel:tic_tac_toe")
    play(hidden, "x(1,1)"), play(shown, "x(1,1)")
    assert "x" not in hidden.observe(1).text
    assert shown.observe(1).text == "Player 0 plays x(1,1).\n...\n.x.\n..."


def test_a_bare_grid_is_drawn_in_tiles_and_a_framed_one_stays_text():
    assert [len(row) for row in start("openspiel:connect_four").draw().rows] == [7] * 6
    for spec in ("textarena:TicTacToe-v0", "textarena:Nim-v0", "openspiel:backgammon"):
        picture = start(spec).draw()
        assert picture.labels and not any(picture.rows)


def test_a_matrix_game_shows_its_table():
    assert "\nCooperate, Defect: 0, 10\n" in load_game("openspiel:matrix_pd").rules(0)


def test_mcts_beats_random_play_at_connect_four():
    assert all(
        episode("openspiel:connect_four", ["random", "mcts"], seed).successes == [1] for seed in range(3)
    )


def moves(pattern, *parts):
    return [pattern.format(*values) for values in product(*parts)]


EVERY_MOVE = {
    "GuessTheNumber-v0": moves("[{}]", range(1, 21)),
    "TowerOfHanoi-v0": moves("[{} {}]", "ABC", "ABC"),
    "Blackjack-v0": ["[hit]", "[stand]"],
    "Nim-v0": moves("[{} {}]", range(3), range(1, 6)),
    "ConnectFour-v0": moves("[col {}]", range(7)),
    "ReverseTicTacToe-v0": moves("[{}]", range(9)),
    "KuhnPoker-v0": ["[check]", "[bet]", "[call]", "[fold]"],
    "ThreePlayerTicTacToe-v0": moves("[{}]", range(25)),
    "ThreePlayerGOPS-v0": moves("[{}]", [*"AJQK", *range(2, 11)]),
    "LiarsDice-v0-small(seats=4)": ["[call]", *moves("[bid: {}, {}]", range(1, 4), range(1, 7))],
}


def play_out(state, candidates, seed):
    """Tries the candidates in random order at each turn. Returns those accepted, and the last rewards."""
    rng, accepted = Random(seed), []
    while state.to_act:
        for action in rng.sample(candidates, len(candidates)):
            with suppress(InvalidMove):
                (rewards,) = play(state, action)
                accepted.append(action)
                break
        else:
            pytest.fail(f"no legal move follows {accepted}")
    return accepted, rewards


@pytest.mark.parametrize("name", EVERY_MOVE)
def test_legal_moves_reach_the_same_true_end_in_plain_textarena(name):
    import textarena

    accepted, rewards = play_out(start(f"textarena:{name}", 7), EVERY_MOVE[name], 7)
    env = textarena.make(name.partition("(")[0])
    env.reset(num_players=len(rewards), seed=Random(7).getrandbits(31))
    env.state.set_invalid_move = lambda *_, **__: pytest.fail("TextArena refuses a move")
    assert [env.step(action)[0] for action in accepted] == [False] * (len(accepted) - 1) + [True]
    assert env.close()[0] == dict(enumerate(rewards))


def test_a_single_player_succeeds_only_with_the_whole_reward():
    state = start("textarena:TowerOfHanoi-v0")
    assert play(state, "A C", "A B", "C B", "A C", "B A", "B C", "A C")[-1] == [1] and state.succeeded(0)
    state = start("textarena:GuessTheNumber-v0", 2)
    _, (reward,) = play_out(state, EVERY_MOVE["GuessTheNumber-v0"], 0)
    assert 0 < reward < 1 and not state.succeeded(0)


@pytest.mark.parametrize("name", ["Blackjack-v0", "IteratedStagHunt-v0-randomized"])
def test_the_global_streams_are_neither_used_nor_moved(name):
    def texts(noise):
        random.seed(noise), numpy.random.seed(noise)
        state, seen = start(f"textarena:{name}", 3), []
        while state.to_act:
            seen.append(state.observe(state.to_act[0]).text)
            play(state, "[hit] [stag]")
        assert random.random() == Random(noise).random()
        assert numpy.random.random() == numpy.random.RandomState(noise).random()
        return seen

    assert texts(1) == texts(2)


def test_the_opponent_gets_the_action_alone_and_an_invalid_move_is_asked_again():
    first = scripted("[9 9]", "Not [0 1], my secret plan is <action>[2 5]</action>", "<action>1 4</action>")
    second = scripted("<action>[0 3]</action>")
    plan = MetaEpisode("textarena:Nim-v0", [Agent(first), Agent(second)], episodes=1)
    assert anyio.run(plan.run).rewards == [[1, -1]]
    assert "out of range" in first.requests[1].messages[-1].content
    heard = second.requests[0].messages[-1].content
    assert 'Player 0: "[2 5]"' in heard and "secret" not in heard and "9 9" not in heard


def test_a_deal_that_is_kept_gives_states_that_share_nothing():
    spec = "textarena:Sokoban-v0(num_boxes=1)"
    first, second = start(spec), start(spec)
    opening = second.observe(0)
    play_out(first, ["up", "down", "left", "right"], 0)
    assert first.observe(0) != opening == second.observe(0) == start(spec).observe(0)


def test_stratego_shows_a_player_its_own_board_only():
    state = start("textarena:Stratego-v0")
    play(state, state.observe(0).text.rpartition("Available Moves: ")[2].split(", ")[0])
    assert state.observe(1).text.count("Current Board") == 1


def test_ultimate_tictactoe_is_drawn_when_no_cell_is_free():
    state = start("textarena:UltimateTicTacToe-v0")
    _, rewards = play_out(state, moves("[{} {}]", range(9), range(9)), 4)
    assert rewards == [0, 0] and "No cell is free" in state.observe(0).text


def test_the_bandits_best_button_earns_most():
    paid = {}
    for button in ("red", "blue", "green", "yellow", "purple"):
        state = start("textarena:Bandit-v0")
        paid[button] = play_out(state, [button], 0)[1]
    chances = state._isolated.env.state.game_state["ground_truth"]
    assert sorted(paid, key=paid.get) == sorted(chances, key=chances.get) and max(paid.values()) == [1]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Hangman", "word lists"),
        ("SpellingBee", "word lists"),
        ("Debate", "hosted model"),
        ("BabyAiText", "BabyAI"),
    ],
)
def test_a_game_that_reaches_outside_is_refused_before_it_is_imported(name, reason, monkeypatch):
    for importer in ("import_module", "resolve_name"):
        monkeypatch.setattr(catalogue, importer, pytest.fail)
    with pytest.raises(MageError, match=reason):
        load_game(f"textarena:{name}-v0")
    assert f"textarena.envs.{name}.env" not in sys.modules


def test_every_name_can_be_written_as_a_spec():
    specs = [f"{key}:{name}" for key, collection in COLLECTIONS.items() for name in collection.names()]
    assert len(specs) > 350 and [Spec.parse(spec).name for spec in specs] == specs


def seen_after(name, *actions):
    state = start(f"openspiel:{name}")
    play(state, *actions)
    return state.observe(*state.to_act)


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("dark_hex", ["a1", "a1", "b2"], ["a1", "c3"]),
        ("misere(game='dark_hex')", ["a1", "a1", "b2"], ["a1", "c3"]),
        ("dark_hex_ir", ["a1", "a1", "b2"], ["a1", "c3"]),
        ("phantom_ttt", ["x(0,0)", "o(0,0)", "o(1,1)"], ["x(0,0)", "o(2,2)"]),
        ("phantom_ttt_ir", ["x(0,0)", "o(0,0)", "o(1,1)"], ["x(0,0)", "o(2,2)"]),
        ("phantom_go", ["B a1", "W a1", "W c3"], ["B a1", "W e5"]),
        ("latent_ttt", ["x(0,0)"], ["x(1,1)"]),
        ("dark_chess", ["e4"], ["Nf3"]),
        ("kriegspiel", ["e2e4"], ["g1f3"]),
    ],
)
def test_the_opponents_hidden_moves_and_failed_tries_leave_no_trace(name, one, other):
    assert seen_after(name, *one) == seen_after(name, *other)


def test_dark_hex_shows_the_tries_where_its_rules_do():
    name = "dark_hex(obstype='reveal-numturns')"
    assert seen_after(name, "a1", "a1", "b2") != seen_after(name, "a1", "c3")


def at_the_decision(name):
    state = start(f"textarena:{name}-v0")
    while state._state.game_state["phase"] == "conversation":
        play(state, "Defect? Stag? Let us talk.")
    return state


@pytest.mark.parametrize(
    ("name", "action", "key", "played"),
    [
        ("IteratedPrisonersDilemma", "Defect", "decisions", "defect"),
        ("IteratedPrisonersDilemma", "cooperate.", "decisions", "cooperate"),
        ("IteratedPrisonersDilemma", "I will not defect: [Cooperate]", "decisions", "cooperate"),
        ("IteratedStagHunt", "Stag", "decisions", "stag"),
        ("ThreePlayerIPD", "1 defect, 2 cooperate", "decisions", {1: "defect", 2: "cooperate"}),
        ("SimpleBlindAuction", "Bid on Item 0: 150", "player_bids", {0: 150}),
        ("SimpleBlindAuction", "I pass.", "player_bids", {}),
    ],
)
def test_a_move_without_brackets_is_played_and_not_the_games_default(name, action, key, played):
    play(state := at_the_decision(name), action)
    assert state._state.game_state[key][0] == played


@pytest.mark.parametrize(
    ("name", "action"),
    [
        ("IteratedPrisonersDilemma", "Betray"),
        ("IteratedPrisonersDilemma", "I will not defect"),
        ("IteratedPrisonersDilemma", "[Cooperate], not [Defect]"),
        ("IteratedStagHunt", "Deer"),
        ("ThreePlayerIPD", "Defect"),
        ("ThreePlayerIPD", "[0 defect]"),
        ("ThreePlayerIPD", "[1 cooperate], and defect against the other"),
        ("SimpleBlindAuction", "150 on item 0"),
        ("SimpleBlindAuction", "[Bid on Item 0: 150] [Item 1: 20]"),
    ],
)
def test_a_move_that_the_game_cannot_read_is_invalid_and_no_default_is_played(name, action):
    state = at_the_decision(name)
    with pytest.raises(InvalidMove, match="write"):
        play(state, action)
    assert state.to_act == (0,)


def test_an_unclear_acceptance_is_not_played_as_a_refusal():
    play(state := start("textarena:SimpleNegotiation-v0"), "[Offer: 1 Wheat -> 1 Ore]")
    with pytest.raises(InvalidMove, match="Accept"):
        play(state, "I accept")
    play(state, "Accept")
    assert "accepted the trade" in state.observe(0).text
