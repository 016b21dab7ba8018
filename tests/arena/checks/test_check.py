"""Each check is shown a game with the fault that it is there to find."""

import random
from itertools import cycle

import pytest
import typer

from arena.checks.games import check
from arena.cli.check import check_command
from mage_sdk import InvalidMove, MageError, MetaEpisode, Observation
from tests.support.commands import ROOT, TOYS


class Walk:
    """Sound, until one of its methods is replaced: three steps of 1 or 2, from a random start."""

    seats = 1
    reward_range = (0.0, 6.0)

    def rules(self, seat):
        return "Walk."

    def start(self, rng):
        state = type(self)()
        state.path, state.to_act = [rng.randrange(1000)], (0,)
        return state

    def observe(self, seat):
        return Observation(str(self.path), ["1", "2"])

    def step(self, moves):
        self.path.append(int(moves[0].action))
        self.to_act = (0,) if len(self.path) < 4 else ()
        return [self.path[-1]]


def shared_start(self, rng, path=[]):  # noqa: B006
    state = Walk.start(self, rng)
    path[:], state.path = state.path, path
    return state


def refuse_two(self, moves):
    if moves[0].action == "2":
        raise InvalidMove("too far")
    return Walk.step(self, moves)


def refuse_late(self, moves):
    self.path.append(0)
    raise InvalidMove("no")


def fickle(observation, rng, moves=cycle("12")):  # noqa: B008
    return next(moves)


@pytest.mark.parametrize(
    ("methods", "flaw"),
    [
        ({"step": lambda self, moves: [0]}, "has not ended after 10,000 steps"),
        ({"start": lambda self, rng: Walk.start(self, random)}, "one seed gives two results"),
        ({"start": shared_start}, "states share something"),
        ({"step": refuse_two}, "refuses the listed action '2': too far"),
        ({"reward_range": (0, 2)}, "outside its reward_range of 0 to 2"),
        ({"observe": lambda self, seat: Observation(str(self.path and self.path.pop()))}, "observe changes"),
        ({"observe": lambda self, seat: Observation(str(self.path)), "step": refuse_late}, "after changing"),
        ({"observe": lambda self, seat: Observation("", ["1", "1"])}, "different texts"),
        ({"observe": lambda self, seat: "text"}, "must return an Observation"),
        ({"step": lambda self, moves: 1 / 0}, "raises ZeroDivisionError: division by zero ("),
        ({"step": lambda self, moves: setattr(self, "to_act", (1,)) or [0]}, "to_act is (1,)"),
        ({"draw": lambda self: "picture"}, "must return a Picture"),
        ({"metrics": lambda self: {"far": "very"}}, "finite numbers"),
        ({"start": lambda self, rng: None}, "start must return a state, and its NoneType lacks to_act"),
        ({"step": lambda self, moves: setattr(self, "to_act", 0) or [0]}, "to_act must be a tuple of seats"),
        ({"observe": lambda self, seat: Observation("", ["1"], (1, 2))}, "an anchor must be a text"),
        ({"bots": {"leaper": lambda seen, rng: "0"}}, "a bot plays '0', which is not one of the actions"),
        ({"bots": {"fickle": fickle}}, "a bot plays one seed in two ways"),
        ({"pool": {"randon": 1}}, "in its pool, unknown bot 'randon'"),
    ],
)
def test_a_fault_is_found(methods, flaw):
    assert check(Walk()).flaw is None
    assert flaw in check(type("Faulty", (Walk,), methods)()).flaw


@pytest.mark.parametrize(
    "attribute",
    [{"rules": "Walk."}, {"max_turns": None}, {"max_turns": 0}, {"bots": [max]}, {"pool": ["random"]}],
)
def test_an_attribute_of_the_wrong_kind_is_refused_before_play(attribute):
    with pytest.raises(MageError, match=f"{next(iter(attribute))} must be"):
        MetaEpisode(type("Faulty", (Walk,), attribute)(), ["random"])


def run(*arguments, **options):
    with pytest.raises(typer.Exit) as end:
        check_command(*arguments, **options)
    return end.value.exit_code


@pytest.mark.slow
def test_the_example_passes_and_a_bot_can_lead_the_way(capsys):
    assert run(f"{ROOT}/examples/nim.py:Nim") == 0
    assert "10 of 10 playthroughs ended by the rules" in capsys.readouterr().out
    assert run(f"{TOYS}:Pennies", playthroughs=2, bot=[f"{TOYS}:heads"]) == 0
    assert "1 of 2 playthroughs ended by the rules; the others" in capsys.readouterr().out
    with pytest.raises(MageError, match="did you mean 'kuhn'"):
        check_command("khun")


def test_a_game_that_depends_on_the_order_of_a_set_fails(tmp_path, capsys):
    source = (ROOT / "examples/nim.py").read_text().replace("stones are left.", "{set('abcdefghijklmnop')}")
    (tmp_path / "nim.py").write_text(source)
    assert run(f"{tmp_path}/nim.py:Nim") == 1
    assert "another result in a new process" in capsys.readouterr().out
