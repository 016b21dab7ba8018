"""A game that only a useful note can win."""

from mage_sdk import Observation


class Secret:
    """Name the door with the prize. Only the end of an episode tells where it was, and in other words."""

    seats = 1
    reward_range = (0.0, 1.0)
    max_turns = 1

    def rules(self, seat):
        return "Open the door with the prize."

    def start(self, rng):
        return State(rng.randrange(2))


class State:
    def __init__(self, prize):
        self.prize, self.to_act = prize, (0,)

    def observe(self, seat):
        if self.to_act:
            return Observation("Two doors.", ["L", "R"])
        return Observation(("It was on the left.", "It was on the right.")[self.prize])

    def step(self, moves):
        self.to_act = ()
        return [float(moves[0].action == "LR"[self.prize])]
