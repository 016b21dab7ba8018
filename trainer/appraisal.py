"""Keeps what an update made of its matches beside their logs, for the replay."""

from collections.abc import Callable, Sequence
from functools import cache
from math import ceil, exp
from pathlib import Path
from statistics import fmean

from arena._internal import Advantages, TrainedCall
from mage_sdk import Transcript
from mage_sdk._internal import Call, TokenIds
from trainer.advantages import Rollouts
from trainer.batch import Batch, Sample
from trainer.optim.forks import Score, choice_probabilities
from trainer.store.disk import writing

MOST_MATCHES = 1000
MATCHES_FOR_ONE_SCORED = 32
"""The log gives the probabilities of two choices. More need the model, so only a few matches get those."""
MOST_SCORED = 8
DIGITS = 5

type Decode = Callable[[TokenIds], str]
type Trained = list[tuple[Transcript, list[Sample]]]


class Appraisal:
    """One update's advantages and probabilities, by the run folder that has the matches."""

    def __init__(self) -> None:
        self._notes: dict[Path, Advantages] = {}

    async def add(
        self, batch: Batch, played: Sequence[Rollouts], decode: Decode, score: Score | None
    ) -> None:
        """Note the samples that came from `played`. Without `score`, the weights that played are gone."""
        by_match: dict[str | None, list[Sample]] = {}
        for sample in batch.samples:
            by_match.setdefault(sample.match, []).append(sample)
        for rollouts in played:
            found = [
                (t, by_match.get(t.match, [])) for t in sorted(rollouts.transcripts, key=lambda t: t.match)
            ]
            if trained := [(t, own) for t, own in found if _came_from(own, t)][:MOST_MATCHES]:
                notes = self._notes.setdefault(rollouts.run.folder, Advantages())
                await _note(notes, trained, cache(decode), score)

    def write(self) -> None:
        for folder, notes in self._notes.items():
            with writing(folder):
                notes.write(folder)


async def _note(notes: Advantages, trained: Trained, decode: Decode, score: Score | None) -> None:
    """Add these matches to `notes`. A call that several steps train keeps the advantage of the last."""
    scored = min(ceil(len(trained) / MATCHES_FOR_ONE_SCORED), MOST_SCORED) if score else 0
    to_score = []
    for number, (transcript, samples) in enumerate(trained):
        calls = notes.matches.setdefault(transcript.match, {})
        for sample in samples:
            assert sample.call is not None
            call, note = (
                transcript.calls[sample.call],
                calls.setdefault(sample.call, TrainedCall(advantage=0)),
            )
            note.advantage = float(f"{fmean(d.advantage for d in sample.decisions):.{DIGITS}g}")
            if call.decide == "choose" and len(call.choice_ids or ()) == 2:
                note.probabilities = _by_action(call, _of_two(call), decode)
            elif call.decide == "choose" and len(call.choice_ids or ()) > 2 and number < scored:
                to_score.append((note, call, sample))
    if score and to_score:
        found = await choice_probabilities(
            [(call, _before_choice(call, s)) for _, call, s in to_score], score
        )
        for (note, call, _), probabilities in zip(to_score, found, strict=True):
            note.probabilities = _by_action(call, probabilities, decode)


def _came_from(samples: Sequence[Sample], transcript: Transcript) -> bool:
    """Return whether these are calls of this very match. An update that plays twice uses an id twice."""

    def is_logged(sample: Sample) -> bool:
        if sample.call is None or sample.call >= len(transcript.calls):
            return False
        call = transcript.calls[sample.call]
        drawn = set(zip(call.token_ids or (), call.logprobs or (), strict=False))
        return bool(sample.decisions) and all((d.token, d.logprob) in drawn for d in sample.decisions)

    return bool(samples) and all(map(is_logged, samples))


def _drawn(call: Call) -> list[int]:
    return (call.token_ids or [])[call.restricted_from :]


def _of_two(call: Call) -> list[float]:
    chance = min(exp(sum((call.logprobs or [])[call.restricted_from :])), 1.0)
    return [chance if choice == _drawn(call) else 1 - chance for choice in call.choice_ids or ()]


def _before_choice(call: Call, sample: Sample) -> list[int]:
    """Return the ids of the prompt and of any reasoning."""
    return sample.row[: (call.prompt_tokens or 0) + (call.restricted_from or 0)]


def _by_action(call: Call, probabilities: Sequence[float], decode: Decode) -> dict[str, float]:
    """Name each choice by its text, without the cue that all of them start with or their end token."""
    cue = decode(tuple(_drawn(call)[:-1])).rpartition(call.action or " ")[0]
    names = (decode(tuple(choice[:-1])).removeprefix(cue) for choice in call.choice_ids or ())
    return {name: round(chance, DIGITS) for name, chance in zip(names, probabilities, strict=True)}
