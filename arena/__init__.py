"""Tournaments between agents and bots, and their ratings."""

from arena.checks.logs import verify
from arena.config.tournament import Config, load_config
from arena.play.tournament import Unfinished, run_tournament
from arena.rating.fit import Outcome, Rating, fit_ratings
from arena.rating.leaderboard import Leaderboard, elo_history, rate
from arena.reports.report import write_report
from arena.runs.folder import Run, load_run
from arena.runs.recorder import Recorder

__all__ = [
    "Config",
    "Leaderboard",
    "Outcome",
    "Rating",
    "Recorder",
    "Run",
    "Unfinished",
    "elo_history",
    "fit_ratings",
    "load_config",
    "load_run",
    "rate",
    "run_tournament",
    "verify",
    "write_report",
]
