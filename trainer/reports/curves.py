"""Says which metrics a training report draws, and builds their charts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

from arena._internal import Chart, Series
from trainer.reports.seeds import Seeds


@dataclass(frozen=True)
class Curve:
    """Says which metric one chart shows, and how."""

    title: str
    key: str
    """A key of `load_metrics`. A `*` matches any name, and each name gets a line that `label` names."""
    unit: str
    """What the vertical axis measures."""
    note: str
    label: str = "{}"
    interval: tuple[str, ...] = ()
    most_lines: int = 8
    smooth: bool = True


def _validated(title: str, table: str, note: str, label: str = "{}") -> Curve:
    """Return the curve of the last episode's reward in this table of each validation."""
    ends = (f"validation/{table}/last_interval/{end}" for end in (1, 2))
    return Curve(title, f"validation/{table}/last", "reward", note, label, tuple(ends), smooth=False)


_MEAN, _LAST = "The mean over all episodes.", "The last episode's reward."
_EXPLOITABILITY = "What a best response wins in a first episode. An equilibrium has 0."
_ADAPTATION = "The mean in each episode of a match. Lines that part show adaptation."
CURVES = (
    Curve("Reward by episode", "reward_by_episode/*", "reward", _ADAPTATION, "episode {}"),
    Curve("Reward by opponent", "reward_by_opponent/*", "reward", _MEAN),
    Curve("Reward by seat", "reward_by_seat/*", "reward", _MEAN, "seat {}"),
    Curve("Reward in {}", "by_game/*/reward", "reward", _MEAN),
    Curve(
        "Validation",
        "validation/reward_by_episode/*",
        "reward",
        "Reward on deals kept out of training.",
        "episode {}",
        interval=("validation/reward_intervals/*/1", "validation/reward_intervals/*/2"),
        smooth=False,
    ),
    Curve(
        "Validation Pass@k",
        "validation/pass_at/*",
        "fraction",
        "The matches with a success in the first k episodes.",
        "Pass@{}",
        interval=("validation/pass_intervals/*/1", "validation/pass_intervals/*/2"),
        smooth=False,
    ),
    _validated("What memory adds", "over_control", "The last episode's reward, less that without memory."),
    Curve("Validation by opponent", "validation/by_opponent/*/last", "reward", _LAST, smooth=False),
    _validated("Validation by seat", "by_seat/*", _LAST, "seat {}"),
    _validated("Validation in {}", "by_game/*", _LAST),
    Curve("Exploitability", "validation/exploitability", "reward", _EXPLOITABILITY, smooth=False),
    Curve(
        "Exploitability in {}", "validation/by_game/*/exploitability", "reward", _EXPLOITABILITY, smooth=False
    ),
    Curve(
        "The population's Elo", "members/*/elo", "Elo", "After each generation.", most_lines=40, smooth=False
    ),
    Curve("Lessons", "playbook/lessons", "lessons", "In the playbook after each update.", smooth=False),
    Curve(
        "Gain of the edits",
        "playbook/gain",
        "reward",
        "Over the old lessons on new deals.",
        interval=("playbook/gain_interval/1", "playbook/gain_interval/2"),
        smooth=False,
    ),
    Curve("Entropy", "entropy", "nats", "How undecided the model is, at the tokens that were trained."),
    Curve("Signal", "signal_share", "share", "The groups in which one match did better than another."),
    Curve("KL", "kl", "nats", "How far the model has moved from the base model."),
    Curve(
        "Clipping", "clipped_share", "share", "The tokens whose ratio of new to old probability was clipped."
    ),
    Curve(
        "Log-probability gap",
        "logprob_gap_mean",
        "nats",
        "The mean distance between play's and the learner's.",
    ),
    Curve(
        "Importance weight", "importance_weight", "weight", "The mean, after the cap, for a server's tokens."
    ),
    Curve("Capped weights", "importance_capped_share", "share", "The tokens whose weight met the cap."),
    Curve("Invalid replies", "invalid_rate", "share", "The calls whose reply was invalid."),
    Curve("Loss", "loss", "loss", "What the optimiser lowers."),
    Curve("Loss terms", "loss_terms/*", "loss", "The parts of that sum, with their weights."),
    Curve("Gradient norm", "grad_norm", "norm", "Before clipping."),
)
"""A title with a `{}` is of a chart for each game, since games differ in their units."""


def charts_of(curve: Curve, recipes: Sequence[Seeds], width: int) -> Iterator[Chart]:
    """Yield those of a curve's charts that have a line. A point is the mean of `width` updates."""
    curves = [curve]
    if "{}" in curve.title and "*" in curve.key:
        games = dict.fromkeys(game for seeds in recipes for game in seeds.names_under(curve.key))
        curves = [_in_game(curve, game) for game in games]
    return (chart for own in curves if (chart := _chart(own, recipes, width)).series)


def _in_game(curve: Curve, game: str) -> Curve:
    key, *interval = (key.replace("*", game) for key in (curve.key, *curve.interval))
    return replace(curve, title=curve.title.format(game), key=key, interval=tuple(interval))


def _chart(curve: Curve, recipes: Sequence[Seeds], width: int) -> Chart:
    """One recipe's lines differ in colour. With several, recipes do, and their lines differ in dashes."""
    own = {number: names for number, seeds in enumerate(recipes) if (names := seeds.names_under(curve.key))}
    names, note = list(dict.fromkeys(chain(*own.values()))), curve.note
    if len(names) > curve.most_lines:
        half = curve.most_lines // 2
        names, note = names[:half] + names[-half:], f"{note} Only the first and the last {half} are drawn."
    series = []
    for number, (index, name) in product(own, enumerate(names)):
        seeds, keys = recipes[number], [key.replace("*", name) for key in (curve.key, *curve.interval)]
        parts = (seeds.name if recipes[1:] or not name else "", curve.label.format(name))
        pen = (index, 0) if len(recipes) == 1 and name else (number, len(names) - 1 - index)
        if points := seeds.points(keys, width if curve.smooth else 1):
            # A saved SVG, PNG or CSV has no note, so the line's name says what its band is.
            band = f" (band: min to max of {len(seeds.runs)} seeds)" if seeds.runs[1:] else ""
            series.append(Series(": ".join(filter(None, parts)) + band, points, *pen, band=bool(band)))
    if curve.interval and not all(line.band for line in series):
        note += " A single run's line has 95% intervals."
    if any(line.band for line in series):
        note += " For several seeds, a line is their mean, and its band goes from the lowest to the highest."
    return Chart(curve.title, "update", curve.unit, series, note)
