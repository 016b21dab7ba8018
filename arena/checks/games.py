"""Checks the invariants that every game must keep."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass
from hashlib import blake2b
from itertools import zip_longest
from random import Random
from traceback import extract_tb
from typing import Any

from arena.checks.playthrough import Flaw, Playthrough, play, refusal, snapshot, started
from mage_sdk import Bot, Game, InvalidMove, MageError, Move, Picture, State, Tile, load_game
from mage_sdk._internal import (
    Factory,
    checked_metrics,
    checked_rewards,
    describe,
    finished,
    new_bot,
    task_arguments,
)
from mage_sdk.match.referee import check_totals

ACTIONS_TRIED = 12
"""How many listed actions are tried at one turn of each playthrough, beside those that are played."""
TWO_RESULTS = (
    "one seed gives two results; draw every chance event from rng, "
    "and change nothing that the game or a class holds"
)


@dataclass
class Finding:
    """The result of checking one game."""

    playthroughs: int = 0
    ended: int = 0
    """Those that ended by the rules. The others met the cap on turns, or found no move that is accepted."""
    flaw: str | None = None
    fingerprint: str = ""


def check(game: Game, playthroughs: int = 10, bots: Sequence[str] = ()) -> Finding:
    """Play `game` several times, and stop at the first invariant that it breaks.

    The playthroughs take turns among random play, `bots`, and those of the game's own bots that do not block.
    """
    finding = Finding()
    own = [name for name, bot in getattr(game, "bots", {}).items() if not getattr(bot, "blocks", False)]
    makers = [None, *(Bot(bot).maker(game) for bot in bots)]
    for name in own:
        with suppress(MageError):  # it needs arguments, or a shorter game
            makers.append(Bot(name).maker(game))
    try:
        for spec in getattr(game, "pool", {}):
            Bot(spec).maker(game)
    except MageError as error:
        return Finding(flaw=f"in its pool, {error}")
    earlier: list[Playthrough] = []
    for seed in range(playthroughs):
        try:
            make = makers[seed % len(makers)]
            record = _play_checked(game, seed, make)
            _check_replays(game, [record], TWO_RESULTS)
            _check_replays(game, [record, *earlier, record], "its states share something")
            _check_task_lasts(game, record)
            if make and _play_checked(game, seed, make).moves != record.moves:
                raise Flaw("a bot plays one seed in two ways; it must draw from its rng alone")
            _check_listed_actions(game, record)
        except Exception as fault:
            finding.flaw = f"with seed {seed}, {_describe_fault(fault)}"
            break
        earlier = [record]
        finding.playthroughs += 1
        finding.ended += not record.snapshots[-1][0]
        finding.fingerprint = finding.fingerprint or _fingerprint(record)
    return finding


def differ_in_new_process(fingerprints: Mapping[str, str]) -> list[str]:
    """Return the specs whose first playthrough differs in a new process, where sets have another order."""
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    done = subprocess.run(
        [sys.executable, "-P", "-c", "import arena.checks.games as g; g.print_fingerprints()"],
        input=json.dumps(list(fingerprints)),
        env=os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise MageError(f"the check in a new process failed: {done.stderr.strip().rpartition(chr(10))[2]}")
    theirs = json.loads(done.stdout.splitlines()[-1])
    return [spec for spec, ours in fingerprints.items() if theirs[spec] != ours]


def print_fingerprints() -> None:
    fingerprints = dict.fromkeys(json.load(sys.stdin), "")
    with redirect_stdout(sys.stderr):
        for spec in fingerprints:
            with suppress(Exception), started(game := load_game(spec), 0) as state:
                fingerprints[spec] = _fingerprint(play(game, state, 0))
    print(f"\n{json.dumps(fingerprints)}")


def _play_checked(game: Game, seed: int, make_bot: Factory | None) -> Playthrough:
    bots = [new_bot(make_bot, seed) for _ in range(game.seats)] if make_bot else []
    with started(game, seed) as state:
        record = play(game, state, seed, bots)
        _check_ending(game, state, record)
        for seat, bot in enumerate(bots):
            if hasattr(bot, "observe_end") and (not state.to_act or seat in state.to_act):
                finished(bot.observe_end(state.observe(seat)))
    return record


def _check_ending(game: Game, state: State, record: Playthrough) -> None:
    totals = [sum(rewards[seat] for rewards in record.rewards) for seat in range(game.seats)]
    if not record.stuck:
        check_totals(totals, record.rewards, game)
    for seat in range(game.seats):
        if not isinstance(game.rules(seat), str):
            raise Flaw(f"rules must return a text, not {game.rules(seat)!r}")
        getattr(state, "succeeded", bool)(seat)
    checked_metrics(getattr(state, "metrics", dict)())
    if draw := getattr(state, "draw", None):
        picture = draw()
        if not (
            isinstance(picture, Picture)
            and all(isinstance(tile, Tile) for row in picture.rows for tile in row)
            and len(picture.labels) in (0, len(picture.rows))
        ):
            raise Flaw("draw must return a Picture with rows of Tiles, and a label for each row or none")


def _check_replays(game: Game, records: Sequence[Playthrough], flaw: str) -> None:
    """Replay all the playthroughs at once, a step of each in turn, and raise `flaw` if one differs."""
    with ExitStack() as stack:
        states = [stack.enter_context(started(game, record.seed)) for record in records]
        replays = [_replay(game, state, record) for state, record in zip(states, records, strict=True)]
        for step, agreed in enumerate(zip_longest(*replays, fillvalue=True)):
            if not all(agreed):
                raise Flaw(f"{flaw} (a replay differs after {step} steps)")


def _check_task_lasts(game: Game, record: Playthrough) -> None:
    """Replay a playthrough twice on one task, which the episodes of a match share."""
    if task := task_arguments(game, record.seed):
        for _ in range(2):
            with started(game, record.seed, task) as state:
                if not all(_replay(game, state, record)):
                    raise Flaw("an episode changes the task, which must stay as draw_task returned it")


def _replay(game: Game, state: State, record: Playthrough) -> Iterator[bool]:
    yield snapshot(game, state) == record.snapshots[0]
    for moves, rewards, after in zip(record.moves, record.rewards, record.snapshots[1:], strict=True):
        try:
            yield checked_rewards(state.step(moves), game.seats) == rewards and snapshot(game, state) == after
        except InvalidMove:
            yield False


def _check_listed_actions(game: Game, record: Playthrough) -> None:
    if not record.moves:
        return
    rng = Random(record.seed)
    turn = rng.randrange(min(len(record.moves), 100))
    seat, _, actions, _ = rng.choice(record.snapshots[turn][1:])
    for action in rng.sample(actions, min(len(actions), ACTIONS_TRIED)):
        with started(game, record.seed) as state:
            for moves in record.moves[:turn]:
                state.step(moves)
            moves = {**record.moves[turn], seat: Move(action)}
            try:
                state.step(moves)
            except InvalidMove as invalid:
                raise refusal(moves, invalid, "the listed action") from None


def _fingerprint(record: Playthrough) -> str:
    content: list[Any] = [record.snapshots, record.rewards]
    return blake2b(json.dumps(content).encode(), digest_size=16).hexdigest()


def _describe_fault(fault: Exception) -> str:
    if isinstance(fault, Flaw | MageError):
        return str(fault)
    frame = extract_tb(fault.__traceback__)[-1]
    return f"it raises {describe(fault)} ({frame.filename}, line {frame.lineno})"
