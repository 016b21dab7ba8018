"""Run folders that exist already, as something to learn from."""

import warnings
from collections.abc import Iterator, Sequence

from arena import Run
from arena._internal import PlayerConfig
from mage_sdk import MageError, MageWarning, Transcript
from mage_sdk._internal import same_weights, unknown, weights_of


def player_in(runs: Sequence[Run], player: str) -> PlayerConfig:
    """Return the player's config in the first run. Every run must have that name."""
    if not runs:
        raise MageError("give one or more run folders")
    for run in runs:
        if player not in run.config.everyone:
            raise MageError(f"{run.folder}: {unknown('player', player, run.config.everyone)}")
    return runs[0].config.everyone[player]


def each_match_once(runs: Sequence[Run], player: str) -> Iterator[Transcript]:
    """Yield the matches for an update. An application repeats no deal, so its episodes share a baseline."""
    stale = 0
    for run, transcript in matches_of(runs, player):
        pinned = run.manifest.policies.get(player)
        if not run.is_recording:
            yield transcript
        elif pinned and not all(same_weights(call.policy, pinned) for call in transcript.calls):
            stale += 1
        else:
            yield transcript.model_copy(update={"deal": 0})
    if stale:
        warnings.warn(f"{stale:,} episodes have calls of other weights, and are left out", MageWarning, 1)


def matches_of(runs: Sequence[Run], player: str) -> Iterator[tuple[Run, Transcript]]:
    """Yield the player's matches. One that two runs hold is refused, since it would count twice."""
    seen = set()
    for run in runs:
        for transcript in run.transcripts():
            if player in transcript.players:
                if (key := (transcript.match, weights_of(run.manifest.policies.get(player, "")))) in seen:
                    raise MageError(
                        f"{run.folder} repeats the match {transcript.match}; give each run its own seed"
                    )
                seen.add(key)
                yield run, transcript
