import re
import signal
import subprocess
import sys
from io import StringIO
from time import sleep

import anyio
import pytest

from mage_sdk import MetaEpisode
from mage_sdk.agents.bots import Bot
from tests.support.commands import TOYS, command, refusal
from tests.support.server import completion


@pytest.fixture
def play(monkeypatch):
    def typing(lines, *arguments):
        monkeypatch.setattr("sys.stdin", StringIO("".join(f"{line}\n" for line in lines)))
        return command("arena", "play", *arguments)[0]

    return typing


def test_a_person_earns_what_a_bot_with_the_same_moves_earns(play):
    out = play(
        ["raise", "", "BET", "call", "bet."], "--game", "kuhn", "--bot", "nash", "--seat", 2, "--seed", 5
    )
    same = anyio.run(MetaEpisode("kuhn", ["nash", Bot(lambda observation, rng: "bet")], seed=5).run)
    assert [float(n) for n in re.findall(r"You earn (\S+)\.", out)] == [second for _, second in same.rewards]
    assert out.count("none of the actions") == 1
    assert out.count("You hold") == 3 and all(
        episode.steps[1].moves[0].seen in out for episode in same.episodes
    )


def test_the_agents_reflections_come_only_at_the_end_and_stay_text(play, server, tmp_path):
    server.answer_in_turn(completion("secret \x1b[2J[red] <action>bet</action>"))
    (config := tmp_path / "c.toml").write_text(
        f'game = "kuhn"\nplayers.n.bot = "nash"\nplayers.s = {{ model = "m", base_url = "{server.url}" }}'
    )
    during, after = play(["bet"] * 3, config, "--against", "s").split("In all you earn")
    assert "secret" not in during and after.count(r"s reflected: secret \x1b[2J[red]") == 2
    assert "--against: n, s" in refusal("arena", "play", config)


def test_a_single_player_is_told_why_a_move_is_invalid_and_may_leave(play):
    out = play(["x", "y", "z", "w"], "--game", f"{TOYS}:Guess")
    assert out.count("a guess is a digit") == 4 and "In all you earn +0" in out


def test_a_person_can_talk(play, server):
    server.answer_in_turn(completion("<action>yes</action>"))
    keys = ["episodes=1", "players.s.model=m", f"players.s.base_url={server.url}"]
    play(["low", "take it"], "--game", f"{TOYS}:Offer", *(f"--set={key}" for key in keys))
    assert "and say: take it" in server.requests[-1]["messages"][-1]["content"]


def test_one_ctrl_c_leaves_the_table():
    argv = [sys.executable, "-u", "-m", "arena", "play", "--game", "kuhn", "--bot", "nash"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            while process.stdout.read(1) not in (">", ""):
                pass
            sleep(0.5)  # Python misses a signal that comes between its prompt and its read
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 0 and "In all you earn" in process.stdout.read()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "needs an opponent"), (["--bot=nash", "--seat=3"], "1 to 2")]
)
def test_a_mistake_gets_one_line(flags, cause):
    assert cause in refusal("arena", "play", "--game", "kuhn", *flags)
