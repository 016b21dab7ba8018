"""Words the warnings on a leaderboard."""

from collections.abc import Iterator, Sequence, Set
from itertools import combinations
from unicodedata import normalize

from arena.rating.results import Results
from arena.rating.standings import Standing
from arena.runs.folder import PENDING, Run

MANY_FORFEITS = 0.1
"""The share of a player's episodes from which a board warns of its forfeits."""


def of_matches(runs: Sequence[Run], results: Results) -> Iterator[str]:
    """Yield a warning for each kind of match that is missing, or does not count."""
    recorded = sum(run.is_recording * (results.matches.run == index).sum() for index, run in enumerate(runs))
    played = len(results.matches) + results.copies + results.left_out - recorded
    if played < (scheduled := sum(run.manifest.scheduled for run in runs)):
        at_most = "at most " * any(run.config.until is not None for run in runs)
        yield f"only {played:,} of {at_most}{scheduled:,} matches have been played"
    if waiting := sum(1 for run in runs if run.is_recording for _ in (run.folder / PENDING).glob("*.json")):
        yield f"episodes that wait for their reward are left out: {waiting:,}"
    if own := results.is_self_play[results.matches.table].sum():
        yield f"{own:,} matches are of a player against itself, and move no rating"
    if results.copies:
        yield f"{results.copies:,} matches are in several folders, and count once"


def of_spellings(names: Sequence[str]) -> Iterator[str]:
    """Yield a warning for each name that may be another one, typed in another way."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            yield f"{first} and {name} are rated as two players; if they are one, spell them alike"


def of_cycle(cycle: Sequence[str], game: str | None = None) -> str:
    circle = ", which beats ".join([*cycle[1:], cycle[0]])
    return (
        f"the results{f' in {game}' if game else ''} have a cycle, which no one scale of Elo fits: "
        f"{cycle[0]} beats {circle}; read the pairs, and the Nash averages"
    )


def of_strangers(players: Sequence[Standing], by_game: Sequence[Set[str]]) -> Iterator[str]:
    """Yield a warning that names the highest two players who are rated on one scale, and share no game."""
    for a, b in combinations(players, 2):
        is_compared = a.component is not None and a.component == b.component
        if is_compared and not any({a.name, b.name} <= names for names in by_game):
            yield (
                f"{a.name} and {b.name} have no game in common, so neither is ranked above the other "
                "on the overall board; read each game's board"
            )
            return


def describe_unconfirmed_best(leader: str | None, failure_count: int) -> Iterator[str]:
    if leader is not None:
        yield (
            f"{leader} leads in the finished matches, but {failure_count:,} failed matches could change "
            "that, so no player is named best; see errors.jsonl for the cause, and resume the run"
        )


def of_forfeits(player: Standing, episodes: int) -> str | None:
    if player.forfeits < MANY_FORFEITS * episodes:
        return None
    remedy = "`arena show` has its replies"
    if not player.invalid_rate:  # an external agent's calls are not logged
        remedy = "have it print its answers, since the log has none that was refused"
    if player.truncated_rate:
        remedy = f"{player.truncated_rate:.0%} of its replies were cut off, so raise its max_tokens"
    count = f"{player.forfeits:,} of its {episodes:,} episodes"
    return f"{player.name} forfeited {count}, so its figures say little of how it plays; {remedy}"


def of_players(players: Sequence[Standing], only_errors: Sequence[str]) -> Iterator[str]:
    sets: dict[int, list[str]] = {}
    for player in players:
        if player.component is not None:
            sets.setdefault(player.component, []).append(player.name)
    if len(sets) > 1:
        listed = "; ".join(", ".join(names) for names in sets.values())
        yield f"these sets of players never met, so ratings compare only within a set: {listed}"
    agents = {player.name: "+".join(player.decide) for player in players if player.decide}
    if len(set(agents.values())) > 1:
        listed = ", ".join(f"{name} by {way}" for name, way in agents.items())
        yield f"players decide in different ways, and only 'choose' rules out invalid replies: {listed}"
    for player in players:
        if len(player.policies) > 1:
            listed = ", ".join(policy.removeprefix("served:") for policy in player.policies[:5])
            yield f"the model behind {player.name} changed, so it is not ranked; its figures mix {listed}"
        if player.uncounted_calls:
            share = f"{player.uncounted_calls:,} of the {player.calls:,} calls of {player.name}"
            yield f"the server gave no usage for {share}, so its tokens and cost leave them out"
    if only_errors:
        yield f"these players have errors and no finished match: {', '.join(only_errors)}"
