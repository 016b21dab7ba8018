"""Small games that try each power of the game protocol."""

import threading

from mage_sdk import FunctionModel, InvalidMove, Observation


def scripted(*replies, **options):
    """A model that gives these replies in turn, and then repeats the last. It keeps its `requests`."""
    requests = []

    def answer(request):
        requests.append(request)
        return replies[min(len(requests), len(replies)) - 1]

    model = FunctionModel(answer, **options)
    model.requests = requests
    return model


def text_of(messages):
    return "\n".join(message.content for message in messages)


class Toy:
    reward_range = (0.0, 1.0)

    def rules(self, seat):
        return f"You are seat {seat} in {type(self).__name__}."

    def start(self, rng):
        return self.State(rng)


class Guess(Toy):
    """One seat and no list of actions: find a digit. A miss costs 0.1."""

    seats = 1
    reward_range = (-1.0, 1.0)
    max_turns = 3

    class State:
        def __init__(self, rng):
            self.secret, self.hint, self.to_act = rng.randrange(10), "Guess a digit.", (0,)

        def observe(self, seat):
            return Observation(self.hint, view=self.secret)

        def step(self, moves):
            if not moves[0].action.isdecimal():
                raise InvalidMove("a guess is a digit")
            if int(moves[0].action) != self.secret:
                self.hint = "No."
                return [-0.1]
            self.hint, self.to_act = "Right.", ()
            return [1.0]


class Endless(Guess):
    max_turns = 10**9


class Count(Toy):
    """Three seats in turn add 1 or 2, and whoever reaches 5 wins."""

    seats = 3

    class State:
        def __init__(self, rng):
            self.total, self.to_act = 0, (0,)

        def observe(self, seat):
            return Observation(f"The total is {self.total}.", ["1", "2"])

        def step(self, moves):
            (seat,) = self.to_act
            self.total += int(moves[seat].action)
            self.to_act = () if self.total >= 5 else ((seat + 1) % 3,)
            return [float(not self.to_act and other == seat) for other in range(3)]


class Pennies(Toy):
    """Simultaneous moves: seat 0 wins if they match."""

    seats = 2
    reward_range = (-1.0, 1.0)

    class State:
        def __init__(self, rng):
            self.to_act, self.shown = (0, 1), None

        def observe(self, seat):
            return Observation(f"They showed {self.shown[1 - seat]}." if self.shown else "Show a side.")

        def step(self, moves):
            for seat, move in moves.items():
                if move.action not in ("heads", "tails"):
                    raise InvalidMove("show heads or tails", seat)
            self.to_act, self.shown = (), [moves[0].action, moves[1].action]
            return [1.0, -1.0] if self.shown[0] == self.shown[1] else [-1.0, 1.0]


class Offer(Toy):
    """Seat 0 makes an offer, perhaps with a message, and seat 1 answers it."""

    seats = 2
    talk = True

    class State:
        def __init__(self, rng):
            self.to_act, self.heard = (0,), "Make an offer."

        def observe(self, seat):
            return Observation(self.heard, ["yes", "no"] if seat else ["low", "high"])

        def step(self, moves):
            if 0 in moves:
                self.to_act, self.heard = (1,), f"They offer {moves[0].action}, and say: {moves[0].message}"
                return [0.0, 0.0]
            self.to_act = ()
            return [float(moves[1].action == "yes")] * 2


class SilentOffer(Offer):
    talk = False


class Blocking(Toy):
    """Says that it blocks, holds a resource, and notes the threads that it ran on."""

    seats = 1
    blocks = True

    def __init__(self):
        self.threads, self.open = set(), 0

    def start(self, rng):
        game = self
        game.open += 1

        class State(Guess.State):
            def step(self, moves):
                game.threads.add(threading.current_thread())
                return super().step(moves)

            def close(self):
                game.open -= 1

        return State(rng)


def peek(observation, rng):
    return str(observation.view)


def heads(observation, rng):
    return "heads"
