"""Creates a recording with tool calls and two playbook runs, on a scripted server."""

import re
from random import Random

import anyio

from arena import Recorder
from mage_sdk import Agent, FunctionModel, Playbook
from tests.releases.plays import SHOP
from tests.support.commands import command
from tests.support.server import StandIn, completion

CONFIGS = {
    "playbook": """game = "kuhn"
method = "playbook"
episodes = 1
groups = 4
concurrency = 1
budget_tokens = 1_000_000
opponents.aggressive.bot = "aggressive"
playbook.matches = 30
agent = { model = "any", memory = "none" }
""",
    "recording-playbook": """method = "playbook"
groups = 2
group_size = 2
playbook = { recording = "./tool-recording", matches = 0 }
agent.model = "any"
""",
}
LESSONS = ("Bet with K or Q.", "Pass with J.")


def answer_request(body):
    """As the editor, add the first missing entry of `LESSONS`. As the player, follow the lessons."""
    system, prompt = body["messages"][0]["content"], body["messages"][-1]["content"]
    if system.startswith("You keep a playbook"):
        return completion(next(f"<add>{lesson}</add>" for lesson in LESSONS if lesson not in prompt))
    card = re.search(r"You hold (\w)", str(body["messages"]))  # absent from the preflight request
    advice = card and re.search(rf"(Bet|Pass) with [^.]*{card[1]}", system)
    action = advice[1].lower() if advice else Random(body["seed"]).choice(["bet", "pass"])
    return completion(f"<action>{action}</action>")


def train_playbook(root, name, update_count):
    with StandIn() as server:
        server.answer = answer_request
        overrides = (f"--set=agent.base_url={server.url}", f"--set=updates={update_count}")
        command("trainer", "run", root / f"{name}.toml", "--out", root / name, *overrides)
    return Playbook.load(root / name / "playbook.md").lessons


def count_stock(colour: str) -> int:
    """Count the bicycles of one colour."""
    return {"red": 1}[colour]


async def record_tool_calls(root, subject, colour, reward):
    """Record one episode with a tool call, which fails unless `colour` is red. Return the player."""
    replies = [f'<tool_call>{{"name": "count_stock", "arguments": {{"colour": "{colour}"}}}}</tool_call>']
    replies += ["It is 95.", "<remark>Check the stock.</remark>"]
    model = FunctionModel(lambda request: replies.pop(0))
    agent = Agent(model, tools=[count_stock], decide="reply", playbook=["Greet the customer."])
    player = agent.player(SHOP, seed=1, record=True)
    await player.act(f"How much is the {colour} one?")
    await player.end_episode(reward, "Sold.")
    recorder = Recorder(root / "tool-recording", agent, name="seller", reward_range=(0, 60))
    recorder.add(player.last_episode, subject=subject)
    return player


def make_files(root):
    for subject, colour, reward in (("buyer-0", "red", 40), ("buyer-1", "blue", 5)):
        anyio.run(record_tool_calls, root, subject, colour, reward)
    for name, text in CONFIGS.items():
        (root / f"{name}.toml").write_text(text, "utf-8")
        assert train_playbook(root, name, 1) == LESSONS[:1]
