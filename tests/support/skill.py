"""Games whose true ratings are known: a bot says its chance of success, and the game draws it."""

from mage_sdk import MageError, Observation


class Solo:
    seats = 1
    reward_range = (0.0, 1.0)

    def rules(self, seat):
        return "Say your chance."

    def start(self, rng):
        return Throw([rng.random() for _ in range(self.seats)])


class Unlucky(Solo):
    def start(self, rng):
        return Throw([1.0])


class Duel(Solo):
    seats = 2


class Contest(Duel):
    """A zero-sum `Duel`: the players split a reward of 1 by the difference of their successes."""

    def start(self, rng):
        return ContestState([rng.random(), rng.random()])


class Trio(Solo):
    seats = 3


class Throw:
    def __init__(self, luck):
        self.to_act, self.luck = tuple(range(len(luck))), luck

    def observe(self, seat):
        return Observation("Your chance?")

    def step(self, moves):
        self.to_act = ()
        return [float(luck < float(moves[seat].action)) for seat, luck in enumerate(self.luck)]


class ContestState(Throw):
    def step(self, moves):
        first, second = super().step(moves)
        return [(1 + first - second) / 2, (1 + second - first) / 2]


class Donation(Duel):
    """General-sum: a gift of x, from 0 to 1, pays the giver x and the other player 3x."""

    reward_range = (0.0, 4.0)

    def start(self, rng):
        return DonationState([0, 0])


class DonationState(Throw):
    def step(self, moves):
        self.to_act = ()
        first, second = (float(moves[seat].action) for seat in (0, 1))
        return [first + 3 * second, second + 3 * first]


class Skilled:
    def __init__(self, chance):
        self.chance = chance

    def act(self, observation, rng):
        return str(self.chance)


def raise_error(observation, rng):
    raise MageError("the bot failed")


def game(name):
    return f"{__file__}:{name}"


def bots(**chances):
    return {name: {"bot": f"{__file__}:Skilled(chance={chance})"} for name, chance in chances.items()}
