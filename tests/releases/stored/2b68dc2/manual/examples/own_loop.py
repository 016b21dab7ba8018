"""An agent in an application's own loop, with a memory that is saved: python examples/own_loop.py [MODEL]"""

import sys

import anyio

from mage_sdk import Agent, LocalModel, Memory, Reflection

RULES = "You sell used bicycles. Each cost you 35. Accept or reject each offer."


async def main(name: str) -> None:
    async with LocalModel(name) as model:
        agent = Agent(model, memory="both", reflection=Reflection(max_tokens=24))
        saved = Memory().model_dump_json()
        for offer in (30, 45):
            player = agent.player(RULES, recall=Memory.model_validate_json(saved), seed=0)
            move = await player.act(f"The buyer offers {offer}.", actions=["accept", "reject"])
            sold = move.action == "accept"
            await player.end_episode(
                reward=offer - 35 if sold else 0, outcome="Sold." if sold else "No sale."
            )
            saved = player.memory.model_dump_json()
            print(f"offer {offer}: {move.action}; notes: {player.memory.reflections}")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
