"""Programs whose results a release notes, and every later one must repeat.

Stored releases refer to these by name, so add to them, and change or remove none.
"""

from itertools import cycle

from mage_sdk import (
    Agent,
    ContextOverflow,
    FunctionModel,
    InvalidMove,
    Memory,
    MetaEpisode,
    Observation,
    Reflection,
    Reply,
    ServedModel,
    load_agent,
)
from tests.releases.storage import plain
from tests.support.server import StandIn, completion

ON_CPU = {"dtype": "float32", "device": "cpu"}
SHOP = "You sell bicycles."
LEFT, RIGHT, NOTE = "<action>left</action>", "I see. Action: right", "Hm. <remark>Go left.</remark>"
CUT = Reply("I would go", "function", truncated=True)


class Doors:
    """A game with few words, in which each seat takes `turns` doors."""

    reward_range = (-4.0, 4.0)

    def __init__(self, seats=1, turns=1, actions=("left", "right"), talk=False):
        self.seats, self.turns, self.actions, self.talk = seats, turns, actions, talk

    def rules(self, seat):
        return "Pick doors."

    def start(self, rng):
        return Hall(self, rng.randrange(100))


class Hall:
    def __init__(self, game, number):
        self.game, self.number, self.taken, self.heard = game, number, 0, ""

    @property
    def to_act(self):
        return (self.taken % self.game.seats,) if self.taken < self.game.seats * self.game.turns else ()

    def observe(self, seat):
        if not self.to_act:
            return Observation("You are out.")
        return Observation(f"Hall {self.number + self.taken}.{self.heard}", self.game.actions)

    def step(self, moves):
        ((mover, move),) = moves.items()
        if move.action == "wall":
            raise InvalidMove("that is a wall.")
        self.taken, self.heard = self.taken + 1, f" You hear: {move.message}" if move.message else ""
        paid = 1.0 if move.action == "left" else -0.5
        return [paid if seat == mover else 0.0 for seat in range(self.game.seats)]


def match(replies, game=None, *, rivals=(), chooses=False, room=None, plan=None, **settings):
    """The model cycles through `replies`, and a prompt of over `room` characters overflows its context."""

    async def play(saved):
        model, requests = _scripted(replies, chooses, room)
        agent = Agent(model, **saved | settings)
        players = [agent, *(agent if rival is Agent else rival for rival in rivals)]
        transcript = await MetaEpisode(
            game or Doors(), players, **{"episodes": 2, "seed": 5} | (plan or {})
        ).run()
        return {"requests": requests, "transcript": transcript}

    return play


def _scripted(replies, chooses=False, room=None):
    """A reply that is a number picks one of the request's choices."""
    requests, script = [], cycle(replies)

    def answer(request):
        requests.append(_request(request))
        if room and sum(len(message.content) for message in request.messages) > room:
            raise ContextOverflow("it is too long")
        if isinstance(reply := next(script), int):
            choice = request.choices[reply % len(request.choices)]
            return Reply(choice, "function", choice=choice)
        return reply

    return FunctionModel(answer, chooses=chooses), requests


def _request(request):
    return plain(request) | {"messages": _texts(request.messages)}


async def own_loop(saved):
    model, requests = _scripted(["70", "80", "90", "<remark>Ask for more.</remark>", "Hi.", "yes", "Fine."])
    player = Agent(model, **saved | {"decide": "reply"}).player(SHOP, seed=3)
    moves = [await player.act("Your price?"), await player.reject("too low"), await player.reject("")]
    moves.append(await player.reject("still too low"))
    player.observe("The buyer frowns.", reward=2)
    await player.end_episode(None, "No sale yet.")
    moves += [await player.act(""), await player.act("", ["yes", "no"])]
    await player.end_episode(-0.0)
    return {"requests": requests, "moves": moves, "memory": player.memory}


def served(kind, **settings):
    async def play(saved):
        with StandIn() as server:
            server.answer = lambda body: completion("left")
            async with ServedModel("any", base_url=server.url, server=kind) as model:
                agent = Agent(model, **saved | {"think": 6, "memory": "history"} | settings)
                transcript = await MetaEpisode(Doors(), [agent], episodes=2, seed=5).run()
        return {"sent": server.requests, "prompts": [_texts(prompt) for prompt in transcript.prompts()]}

    return play


def _texts(messages):
    return [[message.role, message.content] for message in messages]


ONCE, THRICE = {"episodes": 1}, {"episodes": 3}
NOTES = Reflection(choices=["Go left.", "Go right."])
SCRIPTED = {
    **{
        f"memory {memory}": match(
            [LEFT, NOTE, RIGHT, "Just a note."] if memory in ("reflection", "both") else [LEFT, RIGHT],
            memory=memory,
            plan=THRICE,
        )
        for memory in ("reflection", "history", "both", "none")
    },
    "decide generate": match([LEFT, RIGHT], Doors(turns=2), chooses=True, decide="generate", plan=ONCE),
    "decide choose": match([0, NOTE, 1], chooses=True, decide="choose"),
    "decide reply": match(["left", NOTE, "<think>Hm.</think>Right."], decide="reply"),
    "think": match([0, NOTE, 1], chooses=True, think=5),
    "sampling": match([LEFT], temperature=0.5, top_p=0.9, top_k=3, thinking=False, max_tokens=9, plan=ONCE),
    "own words": match(
        [LEFT, NOTE], system="Be bold.", instruction="Pick.", reflection=Reflection(instruction="And?")
    ),
    "talk": match(
        [f"<message>Follow me.</message>{LEFT}"], Doors(2, talk=True), rivals=[Agent], chooses=True, plan=ONCE
    ),
    "notes held to choices": match([0, 1], chooses=True, reflection=NOTES),
    "notes read as choices": match([LEFT, "go right"], reflection=NOTES),
    "invalid replies": match(["up", "", CUT, LEFT], retries=3, plan=ONCE),
    "a move that the game refuses": match(["<action>wall</action>", LEFT], Doors(actions=None), plan=ONCE),
    "own loop with reject": own_loop,
    "forfeits": match(["up"], Doors(2), rivals=[Agent], retries=0),
    "three seats on one deal": match(
        [LEFT], Doors(3), rivals=["random", "random"], memory="none", plan={"deals": "replay"}
    ),
    "a lost turn": match(["up", LEFT], retries=0, plan=ONCE),
    "five lost turns": match(["up"], retries=0, plan=ONCE),
    "the cap on turns": match([LEFT, NOTE], Doors(turns=3), plan={"max_turns": 1}),
    "folding notes": match([LEFT, NOTE, RIGHT, "All so far."], memory_episodes=2, plan={"episodes": 4}),
    "folding both": match([LEFT, NOTE], memory="both", memory_episodes=2, plan=THRICE),
    "halving history": match([LEFT, RIGHT], memory="history", memory_episodes=2, plan={"episodes": 4}),
    "overflow of turns": match([LEFT], Doors(turns=4), room=170, plan=ONCE),
    "overflow of notes": match([LEFT, "A long note. " * 8], room=440, plan={"episodes": 4}),
    **{
        f"game {game}": match([1, 0], game, rivals=rivals, chooses=True, memory="history", plan=plan)
        for game, rivals, plan in [
            ("kuhn", ["random"], None),
            ("leduc", ["random"], ONCE),
            ("tictactoe", ["random"], ONCE),
            ("rps", ["random"], ONCE | {"max_turns": 2}),
            ("sokoban", [], ONCE | {"max_turns": 2}),
            ("minesweeper", [], ONCE | {"max_turns": 2}),
        ]
    },
    "game haggle": match(["<action>accept</action>"], "haggle", rivals=["random"], retries=1, plan=ONCE),
    **{f"served think on {kind}": served(kind) for kind in ("openai", "vllm", "llama.cpp")},
}
"""Each takes the settings of a saved agent."""


async def saved_settings(root):
    """The pupil sets little but its way to decide, which is put back to the default."""
    async with load_agent(root / "imitated", **ON_CPU) as agent:
        return agent.settings() | {"decide": None, "memory": "reflection"}


async def saved_agent(source):
    async with load_agent(source, **ON_CPU) as agent:
        transcript = await MetaEpisode("kuhn", [agent, "random"], episodes=2, seed=1).run()
        return {"settings": agent.settings(), "transcript": transcript}


async def local_thinking(agent, seed):
    """Two moves, so that the second prompt holds the first thought."""
    events = []
    player = agent.player(SHOP, seed=seed, on_event=events.append)
    for offer in ("70?", "80?"):
        await player.act(offer, ["yes", "no"])
    return [event.reply for event in events if event.kind == "call"]


def thinker(root, thinking):
    return load_agent(root / "imitated", think=6, thinking=thinking, **ON_CPU)


async def going_on(agent, memory):
    """Finish the episode of a saved memory. Returns the player, and its calls."""
    events = []
    recall = Memory.model_validate_json(memory)
    player = agent.player(SHOP, recall=recall, seed=2, record=True, on_event=events.append)
    await player.act("The buyer offers 90.", ["accept", "refuse"])
    await player.end_episode(5, "Sold.")
    calls = [{"request": event.request, "reply": event.reply} for event in events if event.kind == "call"]
    return player, {"calls": calls, "memory": player.memory}
