"""Teaches a small model to heed a strategy such as "Play rock.", but not which strategy is right.

    python examples/heed.py runs/two-layer/kuhn-model runs/two-layer/kuhn-heeding --game kuhn

Build the model with `two_layer.py --advice`, which makes a strategy few tokens, and so easier to learn.
It sees random play, with a random strategy in its prompt or with none. It learns to take the action that the
strategy names, and else any. Rewards play no part. The new model is in the folder `model` of the output.
"""

from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Annotated

import anyio
import typer

from mage_sdk import Agent, FunctionModel, MetaEpisode, Request, load_game
from trainer import Arena, Batch, Config, Sample, Session, cross_entropy, train

MATCHES = 32


@dataclass
class Heed:
    _actions: list[str] = field(default_factory=list, init=False)

    async def start(self, session: Session) -> None:
        requests = [request for seed in range(MATCHES) for request in await _random_play(session, seed, [])]
        self._actions = sorted({action for request in requests for action in request.choices or ()})

    async def update(self, session: Session, arena: Arena) -> dict[str, float]:
        rng = Random(f"{session.config.seed} {session.done}")
        groups = [await self._samples(session, rng) for _ in range(MATCHES)]
        return await session.step(Batch([group for group in groups if group]), cross_entropy())

    async def _samples(self, session: Session, rng: Random) -> list[Sample]:
        """The match itself ignores the strategy, so that no earlier move gives it away."""
        advised = rng.choice([None, *self._actions])
        samples = []
        for request in await _random_play(session, rng.getrandbits(32), [f"Play {advised}."] * bool(advised)):
            legal = request.choices or ()
            reply = advised if advised and advised in legal else rng.choice(legal)
            samples.append(session.encode(request.messages, reply))
        return samples


async def _random_play(session: Session, seed: int, lessons: list[str]) -> list[Request]:
    config, rng, requests = session.config, Random(seed), list[Request]()

    def answer(request: Request) -> str:
        requests.append(request)
        return rng.choice(request.choices or ["-"])

    game = str(config.game)
    agent = Agent(FunctionModel(answer, chooses=True), memory="history", playbook=lessons)
    players: list[Agent | str] = [agent, *["random"] * (load_game(game).seats - 1)]
    rng.shuffle(players)
    await MetaEpisode(game, players, episodes=config.episodes, deals=config.deals, seed=seed).run()
    return [request for request in requests if request.choices]


def main(
    model: Path,
    out: Path,
    game: Annotated[str, typer.Option(metavar="SPEC")] = "kuhn",
    episodes: Annotated[int, typer.Option(min=1)] = 3,
    updates: Annotated[int, typer.Option(min=1)] = 20,
    replay: Annotated[bool, typer.Option(help="Replay one deal in all of a match's episodes.")] = False,
) -> None:
    rate = {"start": 3e-3, "end": 3e-4, "updates": updates}
    config = {
        "game": game,
        "episodes": episodes,
        "deals": "replay" if replay else "fresh",
        "method": Heed(),
        "updates": updates,
        "agent": {"model": str(model), "memory": "history", "device": "cpu"},
        "optimizer": {"tune": "full", "learning_rate": rate, "minibatches": 4, "token_budget": 8192},
    }
    anyio.run(train, Config.model_validate(config), out)


if __name__ == "__main__":
    typer.run(main)
