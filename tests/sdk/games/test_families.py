"""Bots that are drawn for each deal, and bots that follow a whole match."""

from collections import Counter
from itertools import product
from random import Random
from statistics import mean, pvariance

import anyio
import pytest

from arena.checks.games import check
from mage_sdk import Agent, Bot, MetaEpisode, Observation, load_game
from mage_sdk.agents.bots import new_bot
from mage_sdk.games.kuhn import Hand
from mage_sdk.games.rps.generated import Generated
from mage_sdk.games.rps.throws import THROWS, WholeMatchBot
from tests.sdk.games.playing import play, start
from tests.support.toys import scripted


def run(*arguments, **keywords):
    return anyio.run(MetaEpisode(*arguments, **keywords).run)


def thrown(transcript, seat):
    return [step.moves[seat].action for episode in transcript.episodes for step in episode.steps]


def spy(log):
    class Spy:
        def start_match(self, rng):
            log.append(("drawn", rng.random()))

        def act(self, observation, rng):
            log.append(("noise", rng.random()))
            return observation.actions[0]

        def observe_end(self, observation):
            log.append(("end", observation))

        def end_episode(self, reward, outcome):
            log.append(("outcome", outcome))

    return Bot(Spy)


def logged(log, kind):
    return [value for name, value in log if name == kind]


def test_a_deal_meets_one_draw_from_either_seat_and_the_noise_is_the_matchs_own():
    log = []
    run("kuhn", [spy(log), "nash"], deal=7, seed=1)
    run("kuhn", ["random", spy(log)], deal=7, seed=2, deals="replay", on_event=str)
    run("kuhn", [spy(log), "nash"], deal=7, seed=3)
    run("kuhn", [spy(log), "nash"], deal=8, seed=4)
    first, second, third, other = logged(log, "drawn")
    assert first == second == third != other and log[0][0] == "drawn"
    assert len(set(logged(log, "noise"))) == len(logged(log, "noise"))


def test_a_bot_sees_the_last_move_and_then_the_outcome():
    log = []
    run("rps(rounds=2)", [spy(log), "favourite(throw='paper', share=1)"], episodes=2, on_event=str)
    assert [name for name, _ in log] == ["drawn", *["noise", "noise", "end", "outcome"] * 2]
    for end in logged(log, "end"):
        assert end.view == (("rock",) * 2, ("paper",) * 2) and end.actions is None


def test_after_a_cut_or_a_forfeit_only_a_seat_that_was_to_move_is_shown_the_game():
    first, second, forfeited = [], [], []
    run("kuhn", [spy(first), spy(second)], episodes=1, max_turns=1)
    assert logged(first, "end") == [] and logged(second, "end")[0].view.history == "p"
    run("kuhn", [Agent(scripted("nonsense"), memory="none"), spy(forfeited)], episodes=1)
    assert forfeited[1:] == [("outcome", "Another player forfeits.")]
    assert logged(first, "outcome") == logged(second, "outcome") == ["No turns are left."]


@pytest.mark.parametrize("max_turns", [None, 2])
def test_a_whole_match_bot_is_told_each_round_once_through_cuts_and_forfeits(max_turns):
    told = []

    class Listener(WholeMatchBot):
        def record(self, own, theirs):
            told.append((THROWS[own], THROWS[theirs]))

        def throw(self, rng):
            return rng.randrange(3)

    replies = [f"<action>{word}</action>" for word in ["rock", "no", "no", *THROWS * 3]]
    agent = Agent(scripted(*replies), memory="none", retries=0)
    match = run("rps(rounds=3)", [Bot(Listener), agent], episodes=5, max_turns=max_turns)
    assert [episode.forfeits for episode in match.episodes] == [[1], [1], [], [], []]
    assert told == list(zip(thrown(match, 0), thrown(match, 1), strict=True))


class Points:
    """Stands in for an rng, and gives the middles of `count` equal parts of 0 to 1."""

    def __init__(self, count):
        self.random = ((n + 0.5) / count for n in range(count)).__next__


def test_kuhns_family_has_six_independent_beta_chances_that_serve_both_seats():
    make, draws = Bot("generated").maker(load_game("kuhn")), []
    for deal in range(600):
        bot, chances = new_bot(make, deal), {}
        for card, history in product("JQK", ("", "p", "b", "pb")):
            seen, points = Observation("", view=Hand(card, history)), Points(20)
            chances[card, history] = mean(bot.act(seen, points) == "bet" for _ in range(20))
        assert all(chances[c, ""] == chances[c, "p"] and chances[c, "b"] == chances[c, "pb"] for c in "JQK")
        draws.append([chances[card, history] for card in "JQK" for history in ("", "b")])
    for column in zip(*draws, strict=True):
        assert mean(column) == pytest.approx(0.5, abs=0.06)
        assert pvariance(column) == pytest.approx(1 / (4 * 1.4), abs=0.015)  # that of Beta(0.2, 0.2)
    assert pvariance(map(sum, draws)) == pytest.approx(6 / (4 * 1.4), rel=0.2)


@pytest.mark.parametrize(
    ("before", "shares"),
    [
        ("", {"call": 1 / 2, "raise": 1 / 2}),
        ("raise", {"fold": 1 / 3, "call": 1 / 3, "raise": 1 / 3}),
        ("raise raise", {"fold": 1 / 3, "call": 2 / 3}),
    ],
)
def test_leducs_family_favours_no_action_and_each_member_has_habits(before, shares):
    make, state, rng = Bot("generated").maker(load_game("leduc")), start("leduc"), Random(0)
    play(state, *before.split())
    seen, bots = state.observe(state.to_act[0]), [new_bot(make, deal) for deal in range(1000)]
    pairs = [(bot.act(seen, rng), bot.act(seen, rng)) for bot in bots]
    counts = Counter(first for first, _ in pairs)
    assert {action: count / 1000 for action, count in counts.items()} == pytest.approx(shares, abs=0.05)
    assert mean(first == second for first, second in pairs) > 0.7  # 0.75 under Dirichlet(0.2, 0.2, 0.2)


def test_rps_family_is_half_counters_which_beat_a_constant_throw_and_half_tables_which_draw():
    results = []
    for deal in range(600):
        bot, rng, won = new_bot(Generated, deal), Random(deal), 0
        for _ in range(40):
            bot.record(throw := bot.throw(rng), 0)
            won += (0, 1, -1)[throw]
        results.append((bot._counts, won / 40))
    assert mean(counts for counts, _ in results) == pytest.approx(0.5, abs=0.06)
    # Half have noise, of a quarter on average, and a counter misses once in each new context.
    assert 0.75 < mean(won for counts, won in results if counts) < 0.875
    assert mean(won for counts, won in results if not counts) == pytest.approx(0, abs=0.1)


def test_rps_family_plays_alike_however_a_match_is_cut_into_episodes():
    for seed in range(30):
        one = run("rps(rounds=12)", ["generated", "random"], episodes=1, seed=seed)
        many = run("rps(rounds=1)", ["generated", "random"], episodes=12, seed=seed)
        assert thrown(one, 0) == thrown(many, 0)


def test_the_check_finds_a_family_that_draws_from_elsewhere():
    shared = Random(0)

    class Loose:
        def start_match(self, rng):
            self.throws = shared.choices(THROWS, k=5)

        def act(self, observation, rng):
            return self.throws.pop()

    game = type("Faulty", (type(load_game("rps")),), {"bots": {"loose": Loose}, "pool": {}})()
    assert "a bot plays one seed in two ways" in check(game).flaw


@pytest.mark.parametrize("game", ["kuhn", "leduc", "rps"])
def test_no_family_is_in_a_default_pool(game):
    assert "generated" in load_game(game).bots and "generated" not in load_game(game).pool
