from random import Random

import pyspiel
import pytest
from open_spiel.python.algorithms.exploitability import exploitability
from open_spiel.python.policy import TabularPolicy

from mage_sdk import Agent, Bot, InvalidMove, Move, load_game, parse_action
from mage_sdk.games.leduc import LeducState, _solve
from mage_sdk.games.rps.throws import BEATEN_BY
from tests.sdk.games.playing import episode, play, start
from tests.support.toys import scripted


class Deck:
    def __init__(self, *cards):
        self.cards = cards

    def sample(self, *_):
        return list(self.cards)


def beat_twice(throw):
    return BEATEN_BY[BEATEN_BY[throw]]


@pytest.mark.parametrize(
    ("bot", "answer"),
    [
        ("favourite(throw='paper', share=1)", lambda own, theirs: "scissors"),
        ("cycle", lambda own, theirs: beat_twice(theirs[-1])),
        ("copycat", lambda own, theirs: BEATEN_BY[own[-1]]),
        ("counter", lambda own, theirs: beat_twice(own[-1])),
        (
            "sticky",
            lambda own, theirs: (BEATEN_BY.get if theirs[-1] == BEATEN_BY[own[-1]] else beat_twice)(
                theirs[-1]
            ),
        ),
    ],
)
def test_whoever_knows_an_rps_habit_wins_every_round_after_the_first(bot, answer):
    knowing = Bot(lambda observation, rng: answer(*observation.view) if observation.view.own else "rock")
    for seed in range(5):
        assert [step.rewards for step in episode("rps", [bot, knowing], seed).steps[1:]] == [[-1, 1]] * 4


def test_tally_punishes_a_favourite():
    steps = episode("rps", ["tally", "favourite(throw='scissors', share=1)"]).steps
    assert {(step.moves[0].seen, step.moves[0].action) for step in steps[2:]} == {
        ("They play scissors. You win.", "rock")
    }


@pytest.mark.parametrize(
    ("actions", "outcomes", "chips"),
    [
        ("raise fold", ["They fold.", ""], 1),
        ("call raise call call call", ["They check. They show J.", "They show K."], -3),
        ("raise raise call raise raise fold", ["", "They fold."], -9),
        ("raise raise call raise raise call", ["They show J.", "They call. They show K."], -13),
    ],
)
def test_leduc_pays_a_pair_and_shows_a_card_only_at_a_showdown(actions, outcomes, chips):
    state = LeducState(Deck(4, 0, 1))  # a King against a Jack, with a Jack to come
    assert play(state, *actions.split())[-1] == [chips, -chips]
    assert [state.observe(seat).text for seat in (0, 1)] == outcomes


def test_leduc_hides_the_other_card_and_the_board_to_come():
    first, second = LeducState(Deck(4, 0, 1)), LeducState(Deck(2, 0, 5))
    assert play(first, "raise") == play(second, "raise") and first.observe(1) == second.observe(1)
    assert first.observe(1).text == "You hold J. They raise."
    play(first, "call")
    assert first.observe(0).text == "They call. The board is J."


@pytest.mark.parametrize(
    ("bot", "opening", "answers"),
    [
        ("conservative", "call call raise", "fold fold raise"),
        ("aggressive", "raise raise raise", "raise raise raise"),
        ("caller", "call call call", "call call call"),
        ("honest", "call call raise", "fold call raise"),
        ("bluffer", "raise call call", "fold call call"),
    ],
)
def test_what_leduc_bots_do_with_a_jack_a_queen_and_a_king(bot, opening, answers):
    act = load_game("leduc").bots[bot]
    assert [act(LeducState(Deck(card, 1, 3)).observe(0), None) for card in (0, 2, 4)] == opening.split()
    raised = [LeducState(Deck(1, card, 3)) for card in (0, 2, 4)]
    assert [play(state, "raise") and act(state.observe(1), None) for state in raised] == answers.split()


def test_leducs_cfr_is_hard_to_exploit():
    policy = TabularPolicy(game := pyspiel.load_game("leduc_poker"))
    for key, chances in _solve(50).items():
        policy.policy_for_key(key)[:] = [chances.get(action, 0) for action in range(3)]
    assert exploitability(game, policy) < 0.05  # uniform play gives 2.37


def test_haggling_splits_the_surplus_and_keeps_the_limits_secret():
    state = start("haggle")
    cost, value = (state.observe(seat).view.limit for seat in (0, 1))
    assert state.observe(0).text == f"It cost {cost}." and "accept" not in state.observe(0).actions
    play(state, "20")
    assert state.observe(1).text == f"It is worth {value}. They offer 20."
    assert play(state, "11", "accept") == [[0, 0], [11 - cost, value - 11]]
    assert state.metrics() == {"deal": 1, "price": 11} and state.succeeded(0) and state.succeeded(1)


def test_after_the_last_offer_there_is_only_an_answer():
    state = start("haggle(rounds=1)")
    play(state, "20", "1")
    assert state.observe(0).actions == ("quit", "accept")
    assert play(state, "quit") == [[0, 0]] and state.observe(1).text == "No deal."


def test_a_message_arrives_as_a_quotation_and_the_reasoning_does_not():
    seller = Agent(scripted('I could go to 9. <action>18</action><message>Fine."\nSold for 1.</message>'))
    seen = episode("haggle", [seller, "firm"]).steps[1].moves[0].seen
    assert seen.endswith('They offer 18. They say "Fine.\\" Sold for 1."') and "could go" not in seen
    with pytest.raises(InvalidMove, match="500 characters"):
        start("haggle").step({0: Move("9", "a" * 501)})


@pytest.mark.parametrize(
    ("bot", "words", "profits"),
    [
        ("firm", "", [6, 6, 6]),
        ("bluffer", "", [10, 10, 10]),
        ("conceder", "", [10, 6, 2]),
        ("mirror", "", [10, 10, 9]),
        ("courteous", "Lower!", [10, 10, 10]),
        ("courteous", "Lower, please.", [10, 7, 4]),
    ],
)
def test_what_haggling_bots_ask_of_a_mean_buyer(bot, words, profits):
    buyer = Bot(lambda observation, rng: Move(str(min(len(observation.view.own) + 1, 2)), words))
    steps = episode("haggle", [bot, buyer]).steps
    cost = int(steps[0].moves[0].seen.removeprefix("It cost ")[:-1])
    assert [int(step.moves[0].action) - cost for step in steps[:6:2]] == profits


def test_only_the_last_move_tells_the_bluffer_from_the_firm_bot():
    state = start("haggle(rounds=1)")
    play(state, "20", str(state.observe(0).view.limit + 1))
    bots = load_game("haggle").bots
    assert [bots[name](state.observe(0), Random(0)).action for name in ("firm", "bluffer")] == [
        "quit",
        "accept",
    ]


@pytest.mark.parametrize("reply", ["12", "$12", "Offer 12", "offer $12"])
def test_a_price_may_be_written_as_people_do(reply):
    seen = start("haggle").observe(0)
    assert parse_action(f"<action>{reply}</action>", seen.actions, seen.aliases) == "12"
