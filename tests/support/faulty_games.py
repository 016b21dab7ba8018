"""Games that go wrong in training."""

from itertools import count
from pathlib import Path
from threading import Event

from mage_sdk import Observation


class Coin:
    """The player calls a coin that mostly shows heads."""

    seats = 1

    def __init__(self, stake=1.0):
        self.reward_range = (-stake, stake)

    def rules(self, seat):
        return "Call the coin."

    def start(self, rng):
        return Toss(self, rng.random())

    def before_paying(self, deal):
        pass


class Toss:
    def __init__(self, game, deal):
        self.game, self.deal, self.to_act = game, deal, (0,)

    def observe(self, seat):
        return Observation("Your call.", ["heads", "tails"])

    def step(self, moves):
        self.game.before_paying(self.deal)
        self.to_act = ()
        return [self.game.reward_range[(moves[0].action == "heads") == (self.deal < 0.8)]]


class Flaky(Coin):
    """It raises in one episode of every hundred."""

    episodes = count(1)

    def before_paying(self, deal):
        if next(self.episodes) % 100 == 0:
            raise RuntimeError("the coin rolled away")


class Cursed(Coin):
    """Each empty file in `curses` takes the next deal, which from then on does as the file's suffix says."""

    def __init__(self, curses):
        super().__init__()
        self.curses = Path(curses)

    def before_paying(self, deal):
        files = {file: file.read_text() for file in sorted(self.curses.iterdir())}
        for wanted in (str(deal), ""):
            if curse := next((file for file, taken in files.items() if taken == wanted), None):
                curse.write_text(str(deal))
                getattr(self, curse.suffix[1:])()
                return

    def raises(self):
        raise RuntimeError("this deal is cursed")

    def hangs(self):
        Event().wait()
