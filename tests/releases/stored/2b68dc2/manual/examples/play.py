"""Many matches at once on a local model: python examples/play.py [MODEL]"""

import sys
from statistics import fmean

import anyio

from mage_sdk import Agent, Bot, LocalModel, MetaEpisode, run_many


async def main(name: str) -> None:
    async with LocalModel(name) as model:
        agent = Agent(model, memory="history")
        plans = (
            MetaEpisode("kuhn", [agent, Bot("aggressive")], episodes=3, seed=seed) for seed in range(100)
        )
        async with run_many(plans) as transcripts:
            rewards = [transcript.rewards async for transcript in transcripts if not transcript.error]
    for episode in range(3):
        print(f"hand {episode + 1}: {fmean(match[episode][0] for match in rewards):+.2f} chips")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
