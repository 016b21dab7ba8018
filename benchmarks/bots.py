"""Random bots at tic-tac-toe: the arena with its log, and TextArena's loop with none."""

from random import Random
from tempfile import TemporaryDirectory
from time import perf_counter

from arena import Config, run_tournament
from benchmarks.timing import Timing


async def ours(matches: int) -> Timing:
    players = {name: {"bot": "random"} for name in "ab"}
    config = Config.model_validate(
        {"game": "tictactoe", "matches": matches // 2, "players": players}
    ).resolved()
    with TemporaryDirectory() as folder:
        started = perf_counter()
        run = await run_tournament(config, folder)
        seconds = perf_counter() - started
        return Timing(sum(len(episode.steps) for t in run.transcripts() for episode in t.episodes), seconds)


def textarena_loop(matches: int, game: str = "TicTacToe-v0-raw") -> Timing:
    """The raw game is its quickest: no wrapper joins the observations into text."""
    import textarena

    env, rng, turns = textarena.make(game), Random(0), 0
    started = perf_counter()
    for _ in range(3 * matches):
        env.reset(num_players=2)
        done = False
        while not done:
            env.get_observation()
            board = env.state.game_state["board"]
            done, _ = env.step(f"[{rng.choice([n for n in range(9) if not board[n // 3][n % 3]])}]")
            turns += 1
        env.close()
    return Timing(turns, perf_counter() - started)
