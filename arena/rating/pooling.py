"""Checks that several run folders can be rated as one: a name must mean the same in all of them."""

from collections.abc import Collection, Iterator, Sequence

from arena.config.player import PlayerConfig
from arena.runs.folder import Run
from arena.runs.identity import Change, Identity, shown
from mage_sdk import MageError
from mage_sdk._internal import portable


def pooled(runs: Run | Sequence[Run], without: Collection[str] = ()) -> list[Run]:
    """Return the runs as a list, once they have been found to agree on all but the players `without`."""
    listed = [runs] if isinstance(runs, Run) else list(runs)
    if not listed:
        raise MageError("give one or more run folders")
    first: dict[str, tuple[Run, Identity]] = {}
    for run in listed:
        for subject, identity in _identities(run, without):
            earlier, before = first.setdefault(subject, (run, identity))
            for change in before.differences(identity):
                _object_to(change, subject, f"{earlier.folder} and {run.folder}")
    return listed


def players_of(runs: Sequence[Run]) -> dict[str, PlayerConfig]:
    """Return every run's players by name. Where prices differ, the last folder's hold."""
    return {name: player for run in runs for name, player in run.config.everyone.items()}


def _object_to(change: Change, subject: str, folders: str) -> None:
    path, old, new = change
    what = f"{'.'.join((subject, *path))} is {shown(old)} in one, and {shown(new)} in the other"
    hint = "; if the edit left the results valid, resume the older run with accept_code_changes=true"
    raise MageError(f"{folders} cannot be rated together: {what}{hint * ('source' in path)}")


def _identities(run: Run, without: Collection[str]) -> Iterator[tuple[str, Identity]]:
    config, policies, sources = run.config, run.manifest.policies, run.manifest.sources
    for entry in config.games:
        settings = entry.model_dump(exclude={"opponents", "guests"})
        settings["stop_on_success"] = config.stop_on_success
        yield f"games.{portable(entry.game)}", Identity(settings, sources=sources)
    for name, player in config.everyone.items():
        if name not in without:
            dtype = run.manifest.dtypes.get(name)
            yield f"players.{name}", Identity.of_player(player, policies.get(name), sources, dtype)
