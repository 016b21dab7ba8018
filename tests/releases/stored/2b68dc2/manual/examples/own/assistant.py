"""Seats a pydantic-ai agent, with its own tool and its own history. It needs the `pydantic-ai` extra."""

from pydantic_ai import Agent

from mage_sdk import Turn

assistant = Agent(instructions="You are a careful card player.")


@assistant.tool_plain
def pot_odds(pot: int, bet: int) -> float:
    """Return how often a call of `bet` must win to break even, when `pot` is already on the table."""
    return bet / max(pot + bet, 1)


async def play(turn: Turn, model: str) -> str:
    history = turn.state.get("history")
    result = await assistant.run(turn.prompt, model=model, instructions=turn.rules, message_history=history)
    turn.state["history"] = result.all_messages()
    return result.output
