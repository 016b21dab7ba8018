"""Sums up each update in a few lines for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from arena._internal import Figure, one_line
from mage_sdk import MageError
from trainer.config.run import LEARNER
from trainer.store.metrics import Metrics, own_numbers, read_metrics

WINDOW = 10
"""Rewards are means over so many updates, since those of one batch swing with its deals."""
MOST_EPISODES = 5
MOST_OPPONENTS = 6
MOST_OWN_METRICS = 4
_MEASURES = {"entropy": "entropy {:.2f}", "logprob_gap": "log-probability gap {:.0e}"}


class Summaries:
    """Describes the updates of the run in `folder` in turn. Those before a resume count in its means."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._recent: list[Metrics] = []
        self._has_explained = False

    def add(self, metrics: Metrics) -> str:
        """Take the metrics of the update that has just been stored, and return its lines."""
        update = metrics["update"]
        if not self._recent:
            with suppress(MageError):  # a damaged line must not stop the training
                self._recent = read_metrics(self._folder)
        self._recent = [line for line in self._recent if update - WINDOW < line["update"] < update] + [
            metrics
        ]
        lines = list(_lines(metrics, self._recent))
        if len(self._recent) > 1 and "reward_by_episode" in metrics and not self._has_explained:
            self._has_explained = True
            lines.insert(0, f"From here on, rewards are means over the last {WINDOW} updates.")
        return "\n".join(map(one_line, lines))


def _lines(metrics: Metrics, recent: Sequence[Metrics]) -> Iterator[str]:
    seconds = metrics.get("play_seconds", 0.0) + metrics.get("train_seconds", 0.0)
    parts = [f"update {metrics['update']:>3}"]  # a method of the user's may report none of the rest
    parts += _running_rewards(recent) if "reward_by_episode" in metrics else []
    parts += [form.format(metrics[key]) for key, form in _MEASURES.items() if key in metrics]
    parts += [f"{name} {value:.3g}" for name, value in own_numbers(metrics).items()][:MOST_OWN_METRICS]
    parts += ["no signal"] if metrics.get("signal_share") == 0 else []
    parts += [f"failed groups {metrics['failed_groups']}"] if "failed_groups" in metrics else []
    yield "  ".join([*parts, f"{seconds:.1f} s"])
    for game in _games(metrics):
        own = [_games(line)[game] for line in recent if game in _games(line)]
        yield f"  {game}: {'  '.join(_running_rewards(own))}"
    if "importance_weight" in metrics:
        weight, capped = metrics["importance_weight"], metrics["importance_capped_share"]
        yield f"  importance weight {weight:.3f}, capped for {capped:.1%} of tokens"
    if members := metrics.get("members"):
        ratings = ", ".join(f"{name} {member['elo']:.0f}" for name, member in members.items())
        yield f"  generation {metrics['generation']}: {ratings}"
    if isinstance(playbook := metrics.get("playbook"), dict) and "verdict" in playbook:
        yield from _playbook(playbook)
    if validation := metrics.get("validation"):
        for game, figures in validation.get("by_game", {"": validation}).items():
            yield from _validation(f"validation in {game}" if game else "validation", figures)


def _games(metrics: Metrics) -> dict[str, Metrics]:
    """Return each game's rewards. A method of the user's may keep something else under that name."""
    games = metrics["by_game"].items() if isinstance(metrics.get("by_game"), dict) else ()
    return {game: own for game, own in games if isinstance(own, dict) and "reward_by_episode" in own}


def _running_rewards(recent: Sequence[Metrics]) -> list[str]:
    rows = [line.get("reward_by_episode", []) for line in recent]
    means = [fmean(row[n] for row in rows if n < len(row)) for n in range(max(map(len, rows)))]
    parts = [f"{'scaled rewards' if _games(recent[-1]) else 'rewards'} {_rewards(means)}"]
    # What a learner wins from itself it also loses, so its seats say more than its mean.
    met_itself = any(LEARNER in line.get("reward_by_opponent", ()) for line in recent)
    if met_itself and (seats := recent[-1].get("reward_by_seat")):
        tables = [line.get("reward_by_seat", {}) for line in recent]
        parts.append(f"seats {_rewards([fmean(t[seat] for t in tables if seat in t) for seat in seats])}")
    return parts


def _playbook(result: Metrics) -> Iterator[str]:
    gain = f"  gain {Figure(result['gain'], '+z.2f', result['gain_interval'])}" if "gain" in result else ""
    yield f"  {result['verdict']}{gain}  lessons {result['lessons']}"
    for edit in result["edits"]:
        yield from (f"    {sign} {edit[key]}" for sign, key in (("-", "old"), ("+", "new")) if edit[key])


def _validation(title: str, figures: Metrics) -> Iterator[str]:
    parts = [f"  {title} {_rewards(figures['reward_by_episode'])}"]
    if pass_at := figures.get("pass_at"):
        parts.append(f"Pass@{len(pass_at)} {pass_at[-1]:.1%}")
    if lead := figures.get("over_control"):
        parts.append(f"over no memory {Figure(lead['last'], '+z.2f', lead['last_interval'])}")
    if "exploitability" in figures:
        parts.append(f"exploitability {figures['exploitability']:.3f}")
    yield "  ".join(parts)
    if opponents := figures.get("by_opponent"):
        hardest = sorted(opponents, key=lambda name: opponents[name]["last"])[:MOST_OPPONENTS]
        more = f" and {len(opponents) - len(hardest)} easier" if len(opponents) > len(hardest) else ""
        against = _lasts({name: opponents[name] for name in hardest}) + more
        seats = _lasts({f"seat {seat}": split for seat, split in figures["by_seat"].items()})
        yield f"    last episode: {against}; {seats}"


def _lasts(splits: Mapping[str, Metrics]) -> str:
    return ", ".join(f"{name} {split['last']:+z.2f}" for name, split in splits.items())


def _rewards(rewards: Sequence[float]) -> str:
    return " ".join(f"{reward:+z.2f}" for reward in rewards[-MOST_EPISODES:])
