"""Says in plain words who is best, why a run stopped, and whether an agent is shown to use its memory."""

from collections.abc import Iterator

from arena.config.tournament import Margin, Until, control_of
from arena.rating.comparisons import Control
from arena.rating.leaderboard import Leaderboard
from arena.rating.standings import Standing
from arena.reports.tables import Figure


def conclusions(board: Leaderboard) -> Iterator[str]:
    """Yield the sentences on why a run with `until` stopped, and on who is best."""
    for game, own in (board.games or {"The game": board}).items():
        if own.general_sum:
            yield f"{game} is general-sum, so ranks follow own reward against the same opponents."
    if board.until and board.stopped:
        yield {
            "answered": "The run stopped once {}.",
            "cap": "The run reached its cap before {}; raise matches to go on.",
            "budget": "The run used up its budget before {}; raise it to go on.",
        }[board.stopped].format(_answer(board.until))
    if board.best:
        is_above_all = (board.players[0].name, board.players[0].rank_range) == (board.best, (1, 1))
        is_above_all &= all(player.rank_range for player in board.players)
        rivals = "" if is_above_all else " of the players, its opponents aside"
        caveat = " That is by its results against this field, which has a cycle." * bool(board.cycles)
        yield f"{board.best} is shown to be the best{rivals}.{caveat}"
    elif board.until == "best":
        yield "No player is shown to be the best."


def _answer(until: Until) -> str:
    if isinstance(until, Margin):
        return f"each player's rating was known to within {until.interval:g} points"
    return "the best player was known" if until == "best" else "the order of the players was known"


def verdicts(board: Leaderboard) -> Iterator[str]:
    """Yield the sentences on each agent that has a control, game by game."""
    for game, own in (board.games or {"": board}).items():
        controls, standings = {c.name: c for c in own.controls}, {p.name: p for p in own.players}
        for agent in own.players:
            if control_of(agent.name) not in standings or len(agent.reward_by_episode) < 2:
                continue
            subject = f"In {game}, {agent.name}" if game else agent.name
            if agent.name in controls:
                baseline = standings[control_of(agent.name)]
                yield from _verdict(subject, controls[agent.name], baseline, leads=agent.rank_range == (1, 1))
            else:
                yield f"{subject} cannot be compared with its control until both have met another player."


def _verdict(subject: str, control: Control, baseline: Standing, *, leads: bool) -> Iterator[str]:
    """Judge by the interval of the difference, which is the sharper since both had the same deals."""
    own = Figure(control.with_memory, "+z.2f", control.with_memory_interval)
    forgetful = Figure(control.without_memory, "+z.2f", control.without_memory_interval)
    subject += " leads the table. It" * leads
    comparison = f"{subject} earns {own} in its last episode, and {forgetful} without memory in its place."
    if (overall := f"{baseline.last:+z.2f}") != forgetful.parts()[0]:
        comparison += (
            " Both figures cover only the deals and opponents that the two have in common. The leaderboard "
            f"covers all matches of {baseline.name}, where it earns {overall}."
        )
    yield comparison
    low, high = control.last_interval
    finding = "these matches do not show that it adapts"
    if control.failed_matches:
        finding = f"no conclusion is drawn until {control.failed_matches:,} failed matches are finished"
    elif low > 0 or high < 0:
        finding = "it adapts" if low > 0 else "it plays worse with memory"
    conjunction = "but" if control.failed_matches else "so"
    yield f"Memory adds {Figure(control.last, '+z.2f', (low, high))}, {conjunction} {finding}."
