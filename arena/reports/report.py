"""Writes a tournament, a recording or files of outcomes as one HTML page."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

from arena.rating.leaderboard import rate_outcome_files, rate_results
from arena.rating.pooling import players_of, pooled
from arena.rating.results import read_results
from arena.reports.board_view import BoardView, Kind, what_plays
from arena.reports.pages import render_page, write_page
from arena.reports.replays import Replays
from arena.reports.tables import boards
from arena.reports.verdicts import conclusions, verdicts
from arena.runs.erasure import write_erasable_report
from arena.runs.folder import REPORT_FILE, Run

_TEMPLATE = Path(__file__).parent / "pages" / "tournament.html"


def write_report(
    run: Run | Sequence[Run],
    *,
    anchor: str | None = None,
    without: Collection[str] = (),
    games: Iterable[str] = (),
    matches: Iterable[str] = (),
) -> Path:
    """Write a leaderboard, its charts and replays of its matches as one HTML page that works offline.

    Args:
        run: A run, or a sequence of runs to rate as one.
        anchor: The player to hold at an Elo of 1000. By default, the mean rating is 1000.
        without: The names of players whose matches are left out.
        games: The specs of games of your own, which are loaded so that the replay can call their `draw`. A
            log alone cannot make us run code.
        matches: The ids of matches that the replay must hold, even where it has only a sample.

    Returns:
        The path of `report.html` in the first run's folder. An earlier report there is replaced.

    Raises:
        MageError: The runs cannot be rated, as in `rate`, or have no such game or match.
    """
    without, games, matches = map(_listed, (without, games, matches))
    runs = pooled(run, without)
    recordings = [run.folder for run in runs if run.is_recording]
    render = partial(_render_report, runs, anchor, without, games, matches)
    return write_erasable_report(runs[0].folder, recordings, render)


def _render_report(
    runs: Sequence[Run],
    anchor: str | None,
    without: Collection[str],
    games: Iterable[str],
    matches: Iterable[str],
) -> str:
    results = read_results(runs, without)
    overall, replays = rate_results(runs, results, anchor), Replays(runs, results, games, matches)
    pens = {name: place for place, name in enumerate(replays.names)}
    *of_games, of_all = boards(overall).items()
    versions = {f"{name} {version}": None for run in runs for name, version in run.manifest.versions.items()}
    kind: Kind = "Recording" if all(run.is_recording for run in runs) else "Tournament"
    return render_page(
        _TEMPLATE,
        [*replays.names, *replays.games],
        title=" + ".join(run.folder.resolve().name for run in runs),
        kind=kind,
        warnings=overall.warnings,
        findings=[*conclusions(overall), *verdicts(overall)],
        without=without,
        overall=overall,
        boards=[BoardView(title, board, results, pens, kind) for title, board in [of_all, *of_games]],
        pens=pens,
        what_plays={name: what_plays(player) for name, player in players_of(runs).items()},
        replays=replays,
        versions=", ".join(versions),
    )


def write_outcomes_report(
    paths: Sequence[Path], anchor: str | None, without: Collection[str], columns: Sequence[str] = ()
) -> Path:
    """Write the leaderboard of CSV files of outcomes beside the first of them, and return the page's path."""
    board = rate_outcome_files(paths, anchor, without, columns)
    pens = {player.name: place for place, player in enumerate(board.players)}
    return write_page(
        _TEMPLATE,
        paths[0].with_suffix(f".{REPORT_FILE}"),
        pens,
        title=" + ".join(path.name for path in paths),
        kind="Outcomes",
        warnings=board.warnings,
        findings=list(conclusions(board)),
        without=without,
        overall=board,
        boards=[BoardView("", board, None, pens, "Outcomes")],
        pens=pens,
        what_plays={},
        replays=None,
    )


def _listed(texts: Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)
