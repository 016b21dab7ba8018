from math import isfinite, log10
from random import Random

import choix
import numpy as np
import pytest
from scipy import optimize, special, stats

from arena import Outcome, fit_ratings
from arena.rating.fit import ELO_PER_LOGIT, Fit, Outcomes, track_elo
from arena.rating.intervals import mean_of
from benchmarks.coverage import CHAINS, WORLDS, coverage, measure_chain_coverage, synthetic
from mage_sdk import MageError


def series(a, b, wins, losses):
    return [Outcome(a, b, 1.0)] * wins + [Outcome(a, b, 0.0)] * losses


def width(rating):
    return rating.high - rating.low


def test_75_to_25_is_191_elo_with_the_binomial_interval():
    ratings = fit_ratings(series("a", "b", 75, 25))
    assert ratings["a"].elo - ratings["b"].elo == pytest.approx(400 * log10(3), abs=0.5)
    assert ratings["a"].elo + ratings["b"].elo == pytest.approx(2000)
    anchored = fit_ratings(series("a", "b", 75, 25), anchor="b")
    assert (anchored["b"].elo, width(anchored["b"])) == (1000, 0)
    assert width(anchored["a"]) == pytest.approx(2 * 1.96 * 173.7 / (100 * 0.75 * 0.25) ** 0.5, rel=0.03)


def test_the_fit_is_the_optimum_that_a_general_solver_finds():
    rng = Random(0)
    outcomes = [Outcome(*rng.sample("abcd", 2), rng.choice([0, 0.5, 1, 1])) for _ in range(60)]

    def cost(elo):
        leads = (
            np.array([elo["abcd".index(o.a)] - elo["abcd".index(o.b)] for o in outcomes]) / 400 * np.log(10)
        )
        scores = np.array([o.score for o in outcomes])
        fit = scores @ special.log_expit(leads) + (1 - scores) @ special.log_expit(-leads)
        return -fit + (elo @ elo) / 2 / 1000**2

    best = optimize.minimize(cost, np.zeros(4), method="Powell", tol=1e-12).x
    ratings = fit_ratings(outcomes)
    assert [ratings[name].elo for name in "abcd"] == pytest.approx(1000 + best - best.mean(), abs=0.01)


def test_order_and_names_change_nothing():
    rng = Random(1)
    outcomes = [Outcome(*rng.sample("abc", 2), rng.random(), n // 4) for n in range(60)]
    rename = dict(zip("abc", "zxy", strict=True))
    changed = fit_ratings(
        [Outcome(rename[o.b], rename[o.a], 1 - o.score, o.cluster) for o in rng.sample(outcomes, 60)]
    )
    for name, rating in fit_ratings(outcomes).items():
        assert vars(changed[rename[name]]) == pytest.approx(vars(rating))


@pytest.mark.parametrize("scores", [[1.0] * 10, [0.5] * 10, [1.0], [0.5]])
def test_little_evidence_gives_finite_ratings_and_wide_intervals(scores):
    for rating in fit_ratings([Outcome("a", "b", score) for score in scores]).values():
        assert isfinite(rating.low) and isfinite(rating.high) and width(rating) > 60


def test_copies_of_a_match_in_one_cluster_add_no_certainty():
    scores = [Random(n).choice([0.0, 1.0]) for n in range(40)]
    once = fit_ratings([Outcome("a", "b", score, n) for n, score in enumerate(scores)])
    copied = fit_ratings([Outcome("a", "b", score, n) for n, score in enumerate(scores)] * 10)
    assert width(copied["a"]) == pytest.approx(width(once["a"]), rel=0.02)


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(("deals", "least", "most"), [(10, 0.90, 1), (50, 0.93, 0.97)])
@pytest.mark.slow
def test_intervals_cover_known_strengths_when_deals_are_correlated(world, deals, least, most):
    assert least <= coverage(WORLDS[world], deals, tournaments=2000)[0] <= most


def test_the_prior_does_not_shrink_a_chain_of_checkpoints():
    outcomes = [outcome for n in range(59) for outcome in series(str(n + 1), str(n), 60, 40)]
    last = fit_ratings(outcomes, anchor="0")["59"]
    assert last.elo == pytest.approx(1000 + 59 * 400 * log10(60 / 40), abs=3)
    assert width(last) == pytest.approx(2 * 1.96 * ELO_PER_LOGIT * (59 / 24) ** 0.5, rel=0.04)


def test_a_long_chain_of_unbeaten_checkpoints_converges_to_equal_steps():
    outcomes = [outcome for n in range(199) for outcome in series(str(n + 1), str(n), 20, 0)]
    ratings = fit_ratings(outcomes)
    steps = np.diff([ratings[str(n)].elo for n in range(1, 199)])
    assert steps == pytest.approx(steps[0]) and 900 < steps[0] < 1100


@pytest.mark.parametrize(("player_count", "tournaments"), [(20, 300), (150, 60)])
def test_intervals_cover_true_ratings_on_a_chain_with_few_matches_per_pair(player_count, tournaments):
    assert min(measure_chain_coverage(CHAINS[1], player_count, tournaments, seed=2)) >= 0.93


def test_rank_ranges_hold_when_players_are_all_but_equal():
    close = synthetic(0.01, lambda draw, chance: 1.0 * (draw < chance))
    assert 0.95 <= coverage(close, 50, tournaments=500)[1] < 1


def test_ratings_agree_with_an_outside_library():
    rng, names = Random(3), "abcdef"
    pairs = [rng.sample(range(6), 2) for _ in range(3000)]
    wins = [(a, b) if rng.random() < special.expit((a - b) / 2) else (b, a) for a, b in pairs]
    ratings = fit_ratings(Outcome(names[winner], names[loser], 1.0) for winner, loser in wins)
    ours = np.array([ratings[name].elo - 1000 for name in names]) / ELO_PER_LOGIT
    same_prior = choix.opt_pairwise(6, wins, alpha=(ELO_PER_LOGIT / 1000) ** 2 / 2, tol=1e-10)
    assert ours == pytest.approx(same_prior, abs=0.01 / ELO_PER_LOGIT)
    assert ours == pytest.approx(choix.ilsr_pairwise(6, wins), abs=0.5 / ELO_PER_LOGIT)


def test_the_chance_of_being_above_is_near_the_exact_posterior_and_ranks_follow_it():
    fit = Fit(Outcomes.of(series("a", "b", 55, 45) + series("b", "c", 90, 10) + series("x", "y", 5, 5)))
    chances = fit.chances_above()
    assert chances[0, 1] == pytest.approx(stats.beta(55, 45).sf(0.5), abs=0.01) == 1 - chances[1, 0]
    assert np.isnan(chances[0, 3])
    assert fit.rank_ranges() == {"a": (1, 2), "b": (1, 2), "c": (3, 3), "x": (1, 2), "y": (1, 2)}


def test_sets_that_never_met_are_kept_apart():
    ratings = fit_ratings(series("a", "b", 9, 1) + series("c", "d", 5, 5))
    assert (
        ratings["a"].component == ratings["b"].component != ratings["c"].component == ratings["d"].component
    )
    assert vars(ratings["a"]) == pytest.approx(vars(fit_ratings(series("a", "b", 9, 1))["a"]))


@pytest.mark.parametrize(
    "outcome", [Outcome("a", "a", 1), Outcome("a", "b", 2), Outcome("a", "b", float("nan"))]
)
def test_an_impossible_outcome_is_refused(outcome):
    with pytest.raises(MageError, match="two different players and a score from 0 to 1"):
        fit_ratings([outcome])


def test_tracked_elo_follows_the_classic_rule():
    first, second = track_elo(Outcomes.of(series("a", "b", 1, 1)))
    assert first == {"a": 1008, "b": 992}
    assert second["a"] == pytest.approx(1008 - 16 / (1 + 10 ** (-16 / 400)))


def test_a_clustered_mean_has_the_t_interval_of_its_cluster_means():
    means = [0.1, 0.5, -0.3, 0.9, 0.2]
    _, interval = mean_of(np.add.outer(means, (-1, 1)).ravel(), np.arange(5).repeat(2), -2, 2)
    assert interval == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval())


def test_equal_values_do_not_make_a_mean_certain():
    _, (low, high) = mean_of(np.zeros(10), np.arange(10), 0, 1)
    assert (low, high) == pytest.approx(stats.binomtest(0, 10).proportion_ci())
