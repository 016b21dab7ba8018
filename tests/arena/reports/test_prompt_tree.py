"""The replay's prompts are the logged ones, in a size that is linear in the number of turns."""

from random import Random

import pytest

from arena import Config, run_tournament
from arena.reports.pages import as_json
from arena.reports.prompt_tree import build_prompt_tree
from arena.reports.replays import Replays
from mage_sdk import FunctionModel
from mage_sdk.records import Call, Prompt, whole_prompts


@pytest.mark.parametrize("seed", range(5))
def test_the_tree_holds_every_prompt(seed):
    rng, calls = Random(seed), []
    while len(calls) < 60:
        prompt = Prompt(
            after=rng.randrange(len(calls)) if calls else None,
            shared_messages=rng.randrange(6),
            shared_characters=rng.randrange(3),
            messages=[("user", rng.choice(["ab", "cde"])) for _ in range(rng.randrange(3))],
        )
        if prompt.can_follow(calls, len(calls)):
            calls.append(Call.model_construct(prompt=prompt, reply=rng.choice(["fg", "hij"])))
    nodes, prompt_ends = build_prompt_tree(calls)
    for index, expected in zip(prompt_ends, whole_prompts(calls), strict=True):
        messages = []
        while index is not None:
            index, role, content = nodes[index]
            messages.insert(0, (role, content))
        assert messages == [(message.role, message.content) for message in expected]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_conversation_of_1000_turns_is_replayed(tmp_path, anyio_backend):
    players, opponents = {"agent": {"model": "any", "memory": "history"}}, {"random": {"bot": "random"}}
    config = Config(
        game="rps(rounds=1000)", matches=1, episodes=1, seat=1, players=players, opponents=opponents
    )
    model = FunctionModel(lambda request: "rock", chooses=True)
    replays = Replays.of_run(await run_tournament(config, tmp_path, models={"agent": model}))
    assert replays.kept == 1 and len(as_json(replays.data())) < 1_000_000
