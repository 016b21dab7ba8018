"""Turns the arena's transcripts into samples with advantages."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from math import isfinite
from numbers import Real
from statistics import fmean
from time import perf_counter
from typing import Any

from arena import Run
from mage_sdk import MageError, Transcript
from mage_sdk._internal import MAX_REWARD, Call, choices_of, derive_seed, weights_of
from trainer.batch import Batch, Decision, Sample
from trainer.config.recipe import Recipe
from trainer.credit import Credit, CreditRule, Step, Trajectory, as_rule
from trainer.key_usage import mark_read

SAMPLE_NOTES = 3
LONGEST_SAMPLE_NOTE = 500
type Bonuses = Mapping[tuple[str, int], float]


@dataclass(frozen=True)
class Rollouts:
    """The matches that `Arena.play` has played. To learn from fewer, use `dataclasses.replace`.

    Attributes:
        transcripts: The matches.
        player: The learner's name in them.
        run: Their run folder, which `arena.rate` takes.
        config: The run's config, with the settings that the learner played under.
        credit: The one that `[credit]` names.
        seconds: How long they took.
    """

    transcripts: list[Transcript]
    player: str
    run: Run
    config: Recipe
    credit: Credit | CreditRule
    seconds: float


def with_advantages(
    rollouts: Rollouts, credit: Credit | CreditRule | None = None, *, bonuses: Bonuses | None = None
) -> Batch:
    """Turn the learner's calls into samples, each with the advantage that `credit` gives it.

    Args:
        rollouts: The matches. `[credit]`'s `group_by` sorts them into groups, and its `anchor` names states.
        credit: A `Credit`, or a function from a group's trajectories to an advantage for each of their steps.
            By default it is that of `[credit]`.
        bonuses: A method's own rewards for moves, each by the id of its match and its place among that
            transcript's `calls`. Credit finds one added to its step's reward and to its episode's total.
            The metrics leave them out.

    Returns:
        The batch, with metrics of the play.

    Raises:
        MageError: The matches cannot be trained on, `credit` does not give a number for each step, or a bonus
            is not a finite number for a move of the learner's.
    """
    if not isinstance(rollouts, Rollouts):
        raise MageError(f"with_advantages takes what `await arena.play(agent)` returns, not {rollouts!r:.60}")
    if credit is None or credit is rollouts.credit:
        mark_read(rollouts.config.credit, "rule")
    started = perf_counter()
    credit = credit or rollouts.credit
    batch = build_batch(rollouts.transcripts, rollouts.player, rollouts.config, credit, bonuses)
    batch.metrics["play_seconds"] = rollouts.seconds + perf_counter() - started
    return batch


@dataclass
class _Side:
    """One seat of one match."""

    transcript: Transcript
    seat: int
    calls: list[tuple[Call, list[int]]]

    @property
    def places(self) -> list[int]:
        """Those of its calls, among all of the transcript's."""
        return [index for index, call in enumerate(self.transcript.calls) if call.seat == self.seat]

    @property
    def rewards(self) -> list[float]:
        return [episode.rewards[self.seat] for episode in self.transcript.episodes]

    @property
    def opponents(self) -> tuple[str, ...]:
        names = (name for seat, name in enumerate(self.transcript.players) if seat != self.seat)
        return tuple(dict.fromkeys(names))  # a panel's opponent may hold several seats


def build_batch(
    transcripts: Iterable[Transcript],
    player: str,
    recipe: Recipe,
    credit: Credit | CreditRule | None = None,
    bonuses: Bonuses | None = None,
) -> Batch:
    """Group the player's matches by game, opponent and seat, so that each opponent has its own baseline."""
    if credit is None:
        mark_read(recipe.credit, "rule")
    group_by, rule = recipe.credit.group_by, as_rule(credit or recipe.credit.chosen())
    groups: dict[Hashable, list[_Side]] = {}
    # Sorted, so that the order in which matches happened to end does not change the sums.
    matches = sorted(transcripts, key=lambda transcript: transcript.match)
    for transcript in matches:
        for seat, name in enumerate(transcript.players):
            if name == player and not transcript.error:
                side = _Side(transcript, seat, _trainable_calls(transcript, seat))
                deal = None if group_by == "opponent" else transcript.deal
                opponents = None if group_by == "mixed" else side.opponents
                groups.setdefault((transcript.game, transcript.deals, opponents, seat, deal), []).append(side)
    sides = [side for group in groups.values() for side in group]
    played = {call.policy for side in sides for call, _ in side.calls}
    policies = sorted(set(map(weights_of, played)))
    if not policies:
        raise MageError(f"the logs hold no finished match in which {player} called a model")
    if len(policies) > 1:
        raise MageError(
            f"{player} played under several policies ({', '.join(policies)}); an update needs one"
        )
    if len(groups) == len(sides):
        raise MageError(
            "every group has one member, so nothing has a baseline; "
            "play with repeats above 1, or add --set credit.group_by=opponent"
        )
    if bonuses is not None:
        _check_bonuses(bonuses, sides)

    samples, alone = [], 0
    for group in groups.values():
        trajectories = [_trajectory(side, recipe, bonuses) for side in group]
        anchors = Counter(step.baseline for trajectory in trajectories for step in trajectory.steps)
        alone += sum(count == 1 for count in anchors.values())
        samples.append(
            [
                sample
                for side, advantages in zip(group, checked_advantages(rule, trajectories), strict=True)
                for (call, prompt), index, advantage in zip(side.calls, side.places, advantages, strict=True)
                if (call.kind == "play" or recipe.loss.reflections)
                and (sample := _sample(call, prompt, advantage, side.transcript, index))
            ]
        )
    if not any(samples):
        raise MageError(f"{player} had nothing to decide: every token in the logs was forced")
    id_ = f"{derive_seed(policies[0], *(transcript.match for transcript in matches)):012x}"
    served = any(call.distribution == "server" for side in sides for call, _ in side.calls)
    return Batch([group for group in samples if group], policies[0], id_, _metrics(sides, alone), served)


def checked_advantages(rule: CreditRule, group: Sequence[Trajectory]) -> list[list[float]]:
    """Return what `rule` gives `group`, if that is a finite number for each step."""
    given = rule(group)
    with suppress(TypeError, ValueError):
        rows = [list(map(float, row)) for row in given]
        if list(map(len, rows)) == [len(each.steps) for each in group] and isfinite(sum(map(sum, rows))):
            return rows
    raise MageError(
        f"credit must give each trajectory a list, with a finite number for each step: {given!r:.80}"
    )


def _check_bonuses(bonuses: Bonuses, sides: Sequence[_Side]) -> None:
    if not isinstance(bonuses, Mapping):
        raise MageError(f"bonuses must be a dictionary of numbers by (match, call), not {bonuses!r:.60}")
    moves = {
        (side.transcript.match, place)
        for side in sides
        for place in side.places
        if side.transcript.calls[place].kind == "play"
    }
    for move, bonus in bonuses.items():
        if move not in moves:
            raise MageError(
                f"a bonus is for {move!r:.60}, which is not the (match, call) of a learner's move"
            )
        if not (isinstance(bonus, Real) and abs(bonus) <= MAX_REWARD):
            raise MageError(f"a bonus must be a number within ±{MAX_REWARD:g}, not {bonus!r:.60}")


def _trainable_calls(transcript: Transcript, seat: int) -> list[tuple[Call, list[int]]]:
    calls = []
    for call, prompt in zip(transcript.calls, transcript.prompt_ids(), strict=True):
        if call.seat == seat:
            where = f"{transcript.players[seat]} in match {transcript.match}"
            if not (prompt and call.token_ids and call.logprobs and call.distribution):
                raise MageError(f"{where} has no token ids and probabilities to train on; play a local model")
            if call.distribution == "server" and call.decide == "choose":
                raise MageError(
                    f"{where} was held to choices by a server's grammar, which cannot be trained on"
                )
            if call.decide == "score":
                raise MageError(
                    f"{where} drew whole actions, which a loss over tokens cannot train; "
                    "use agent.decide = 'choose', or method = 'sac-glam'"
                )
            if call.sampling.temperature == 0:
                raise MageError(f"{where} played at temperature 0, which leaves no probability to raise")
            calls.append((call, prompt))
    return calls


def _trajectory(side: _Side, recipe: Recipe, bonuses: Bonuses | None) -> Trajectory:
    if abs(largest := max(side.rewards, key=abs, default=0.0)) > MAX_REWARD:  # as an old log may be
        game = side.transcript.game
        raise MageError(f"{game} paid {largest:.3g}, which is too large to train on; scale down its rewards")
    limits = {"play": recipe.agent.max_tokens, "reflect": recipe.agent.reflection.max_tokens}
    steps, rewards, totals = [], _call_rewards(side), side.rewards
    if bonuses:
        for index, place in enumerate(side.places):
            bonus = bonuses.get((side.transcript.match, place), 0.0)
            rewards[index] += bonus
            totals[side.transcript.calls[place].episode] += bonus
    for (call, prompt), reward in zip(side.calls, rewards, strict=True):
        anchor: Hashable = call.anchor
        if recipe.credit.anchor != "state":
            anchor = tuple(prompt) if recipe.credit.anchor == "prompt" else (call.episode, anchor)
        length = 0.0 if call.decide == "choose" else len(call.token_ids or ()) / limits[call.kind]
        steps.append(Step(call.kind, call.episode, anchor, reward, call.valid, length, call.role))
    return Trajectory(steps, totals)


def _call_rewards(side: _Side) -> list[float]:
    """Give each move what came before the player's next one. The last also gets the rest of the total."""
    rewards = [0.0] * len(side.calls)
    moves: dict[int, list[int]] = {}
    for index, (call, _) in enumerate(side.calls):
        if call.kind == "play":
            moves.setdefault(call.episode, []).append(index)
    for number, indices in moves.items():
        episode = side.transcript.episodes[number]
        start = 0
        for index, following in pairwise(indices):
            end = side.calls[following][0].step or 0
            rewards[index] = sum(step.rewards[side.seat] for step in episode.steps[start:end])
            start = end
        rewards[indices[-1]] = episode.rewards[side.seat] - sum(rewards[index] for index in indices[:-1])
    return rewards


def _sample(
    call: Call, prompt: list[int], advantage: float, transcript: Transcript, place: int
) -> Sample | None:
    tokens, logprobs = call.token_ids or [], call.logprobs or []
    start = len(tokens) if call.restricted_from is None else call.restricted_from
    choices = choices_of(tuple(map(tuple, call.choice_ids or ())))
    decisions = []
    for index, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
        allowed = choices.allowed(tokens[start:index]) if index >= start else None
        if allowed == () and call.decide == "lead":  # the content, after the forced tag
            start, allowed = len(tokens), None
        if call.allowed_ids and (guided := call.allowed_ids[index]):
            allowed = tuple(guided)
        if allowed is not None and token not in allowed:
            raise MageError(f"a log is damaged: the reply {call.reply[:40]!r} is none of its call's choices")
        if allowed is None or len(allowed) > 1:
            decisions.append(
                Decision(
                    len(prompt) + index - 1,
                    token,
                    logprob,
                    allowed,
                    call.sampling,
                    advantage,
                    call.role or call.kind,
                )
            )
    if not decisions:
        return None
    row = prompt + tokens[: decisions[-1].position + 1 - len(prompt)]
    return Sample(row, decisions, transcript.match, place, _news(call, transcript.calls))


def _news(call: Call, calls: Sequence[Call]) -> range:
    """Return what a prompt adds to the call before it. A fresh start or a tool's result is not predicted."""
    prompt = call.prompt
    if prompt.after is None or calls[prompt.after].tool_calls:
        return range(0)
    earlier = calls[prompt.after].prompt
    if prompt.shared_messages != earlier.shared_messages + len(earlier.messages) + 1:
        return range(0)
    return range(max(prompt.shared_ids, 1), prompt.shared_ids + len(prompt.ids or ()))


def _metrics(sides: Sequence[_Side], alone: int) -> dict[str, Any]:
    calls = [call for side in sides for call, _ in side.calls]
    notes = [call.action[:LONGEST_SAMPLE_NOTE] for call in calls if call.kind == "reflect" and call.action]
    rewards = [side.rewards for side in sides]
    by_opponent: dict[str, list[float]] = {}
    longest: dict[str, int] = {}
    for side in sides:
        longest[side.transcript.game] = max(longest.get(side.transcript.game, 0), len(side.rewards))
        by_opponent.setdefault(", ".join(side.opponents), []).extend(side.rewards)
    return {
        "matches": len(sides),
        "calls": len(calls),
        "reward": fmean(reward for row in rewards for reward in row),
        # An episode that only some games have would look like adaptation.
        "reward_by_episode": [
            fmean(r[n] for r in rewards if n < len(r)) for n in range(min(longest.values()))
        ],
        "reward_by_opponent": {name: fmean(values) for name, values in sorted(by_opponent.items()) if name},
        "invalid_rate": fmean(not call.valid for call in calls),
        "truncated_rate": fmean(call.truncated for call in calls),
        "reply_tokens": fmean(len(call.token_ids or ()) for call in calls),
        "alone_share": alone / len(calls),
        "reflections": notes[:: len(notes) // SAMPLE_NOTES or 1][:SAMPLE_NOTES],
    }
