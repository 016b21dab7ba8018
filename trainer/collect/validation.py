"""Says when to validate, and turns a validation's matches into its line of metrics."""

from arena import Leaderboard, Run, rate
from arena._internal import GameConfig, control_of
from mage_sdk import Agent, ServedModel
from mage_sdk._internal import portable
from trainer.collect.exploitability import exploitability, has_exploitability, why_not_exact
from trainer.config.run import LEARNER, Config
from trainer.store.folder import TrainingFolder
from trainer.store.metrics import Metrics

CONTROL = control_of(LEARNER)
_REWARDS = {"reward_by_episode", "last", "last_interval", "by_opponent", "by_seat"}
_FIELDS = _REWARDS | {"reward_intervals", "gain", "invalid_rate"}


def validation_is_due(folder: TrainingFolder) -> bool:
    config, last = folder.recipe, folder.validations[-1]["update"] if folder.validations else 0
    if not (isinstance(config, Config) and config.validation) or last >= folder.done:
        return False
    every = config.validation.every
    return folder.done >= config.updates or folder.done // every > last // every


async def validation_metrics(run: Run, learner: Agent) -> Metrics:
    """Return the figures of a validation's `run`. Over several games, its rewards are scaled from 0 to 1."""
    board = rate(run)
    fields = _FIELDS | ({"pass_at", "pass_intervals"} if run.config.stop_on_success else set())
    if not board.games:
        return _figures(board, fields) | await _exploitability(learner, run.config.games[0])
    games = {portable(entry.game): entry for entry in run.config.games}
    by_game = {
        name: _figures(own, fields) | await _exploitability(learner, games[name])
        for name, own in board.games.items()
    }
    return _figures(board, fields) | {"by_game": by_game}


def _figures(board: Leaderboard, fields: set[str]) -> Metrics:
    players = {player.name: player for player in board.players}
    figures = players[LEARNER].model_dump(mode="json", include=fields)
    if board.controls and len(figures["reward_by_episode"]) > 1:
        figures["control"] = players[CONTROL].model_dump(mode="json", include=_REWARDS)
        figures["over_control"] = board.controls[0].model_dump(mode="json", include={"last", "last_interval"})
    return figures


async def _exploitability(learner: Agent, game: GameConfig) -> Metrics:
    if not has_exploitability(game.game):
        return {}
    if reason := why_not_exact(learner, game):
        return {"no_exploitability": reason}
    if isinstance(learner.model, ServedModel):
        return {"no_exploitability": "a served model does not give the chances of its moves"}
    return {"exploitability": await exploitability(learner, game)}
