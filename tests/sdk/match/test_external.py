"""An agent that was built elsewhere holds a seat: a function, a player, a pydantic-ai agent or a program."""

import json
import sys
import threading
import time
from collections import Counter
from queue import SimpleQueue

import anyio
import anyio.to_thread
import psutil
import pytest

from mage_sdk import ExternalAgent, GymGame, MageError, MetaEpisode, ModelError, Move, load_game, run_many
from tests.support.commands import ROOT

pytestmark = pytest.mark.anyio

GREETS = "import json, os, subprocess, sys, time\ninput(); print('{\"protocol\": 1}', flush=True)\n"
STARTS_A_CHILD = """
child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
open("pids", "w").write(f"{os.getpid()} {child.pid}")
"""


def program(code, folder, **limits):
    return ExternalAgent(command=[sys.executable, "-S", "-c", code], cwd=folder, **limits)


def actions_of(transcript, seat=0):
    return [m.action for e in transcript.episodes for s in e.steps for m in s.moves if m.seat == seat]


async def all_of(plans):
    async with run_many(plans) as transcripts:
        return [transcript async for transcript in transcripts]


async def assert_gone(folder):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    assert len(pids) == 2
    with anyio.fail_after(10):
        while any(map(lives, pids)):  # noqa: ASYNC110
            await anyio.sleep(0.01)


class Counting:
    """Throws rock first, and paper ever after."""

    def __init__(self):
        self.heard, self.throws = [], 0

    async def act(self, observation):
        assert self.heard[0].startswith(load_game("rps(rounds=2)").rules(0))
        self.throws += 1
        return Move("rock" if self.throws == 1 else "paper")

    async def reject(self, reason):
        return Move(None)

    def observe(self, text, reward=0.0):
        self.heard.append(text)

    async def end_episode(self, reward=0.0, outcome="", *, reflect=True):
        pass


async def test_a_function_is_told_the_rules_and_the_last_episodes_result():
    turns = []

    async def bold(turn):
        turns.append(turn)
        return "I like my chances.\n<action>Call</action>"

    match = await MetaEpisode("kuhn", ["aggressive", bold], episodes=2, seed=3).run()
    assert match.players == ["aggressive", "bold"] and actions_of(match, 1) == ["bet", "bet"]
    first, second = turns
    assert (
        first.rules
        == load_game("kuhn").rules(1) + "\nYou play 2 episodes against one opponent, on new deals."
    )
    assert (first.seat, first.episode, second.episode, first.news) == (1, 0, 1, "")
    assert second.news == f"{match.episodes[0].outcomes[1]}\nScore {match.rewards[0][1]:+g}"
    assert second.prompt.startswith(f"{second.news}\n{second.observation.text}\nActions: pass, bet\n")


async def counting(turn):
    turn.state["throws"] = turn.state.get("throws", 0) + 1
    await anyio.sleep(0.001)
    return "rock" if turn.state["throws"] == 1 else "paper"


@pytest.mark.parametrize("source", [counting, Counting, Counting()], ids=["function", "class", "object"])
async def test_each_seat_of_each_match_has_its_own_state(source):
    agent = ExternalAgent(source)
    matches = await all_of(MetaEpisode("rps(rounds=2)", [agent, agent], episodes=2, seed=n) for n in range(6))
    assert [actions_of(m, seat) for m in matches for seat in (0, 1)] == [["rock", *["paper"] * 3]] * 12


async def test_an_invalid_move_is_retried_with_its_reason_and_then_forfeits():
    faults = []

    async def stubborn(turn):
        faults.append(turn.fault)
        return [None, "raise", Move("raise")][len(faults) - 1]

    match = await MetaEpisode("kuhn", [stubborn, "nash"], episodes=1).run()
    assert faults == [None, "it names no legal action", "it names no legal action"]
    assert match.episodes[0].forfeits == [0] and match.rewards == [[-2, 2]]


async def test_the_games_own_refusals_spend_retries_too():
    faults = []

    async def lost(turn):
        faults.append(turn.fault)
        return "sideways"

    await MetaEpisode("textarena:Nim-v0", [ExternalAgent(lost, retries=1)] * 2, episodes=1).run()
    assert len(faults) == 2 and faults[0] is None and "format" in faults[1]


class AnyText:
    def reset(self, seed=None):
        return "Answer the customer.", {}

    def step(self, action):
        return "Done.", 0.0, True, False, {}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Refund approved.\nAction: none needed.", None),
        ("I checked. My final answer is no.\nCall us.", None),
        ('{"action": "refund", "amount": 30}', None),
        ("It costs \\boxed{30}, with tax.", None),
        ("See <answer>42</answer> in the form.", None),
        ("<think>Hm.</think>Refund approved.", "Refund approved."),
        ("As the prompt asks: <action>refund</action>", "refund"),
    ],
)
async def test_without_listed_actions_only_an_action_tag_shortens_the_answer(answer, expected):
    transcript = await MetaEpisode(GymGame(AnyText), [ExternalAgent(lambda turn: answer)], episodes=1).run()
    assert actions_of(transcript) == [expected or answer]


async def test_a_message_reaches_a_game_of_talk():
    async def polite(turn):
        return "<message>Good day.</message> <action>quit</action>"

    match = await MetaEpisode("haggle", [polite, "firm"], episodes=1).run()
    assert match.episodes[0].steps[0].moves[0].message == "Good day."


async def test_a_plain_function_leaves_the_event_loop_free():
    both = threading.Barrier(2, timeout=30)

    def waits_for_another_match(turn):
        both.wait()
        return "rock"

    agent = ExternalAgent(waits_for_another_match)
    matches = await all_of(MetaEpisode("rps(rounds=1)", [agent, "cycle"], seed=n) for n in range(2))
    assert [match.error for match in matches] == [None, None]


async def test_each_agent_keeps_to_its_own_limit_whichever_seat_it_holds():
    inside, most = Counter(), Counter()

    def limited(name, limit):
        async def play(turn):
            inside[name] += 1
            most[name] = max(most[name], inside[name])
            await anyio.sleep(0.002)
            inside[name] -= 1
            return "bet"

        return ExternalAgent(play, max_concurrency=limit)

    one, three = limited("one", 1), limited("three", 3)
    tables = [[three, "nash"]] * 4 + [[one, three], [three, one], [one, one]] * 4
    with anyio.fail_after(60):
        matches = await all_of(MetaEpisode("kuhn", table, seed=n) for n, table in enumerate(tables))
    assert most == {"one": 1, "three": 3} and not any(match.error for match in matches)


async def raises(turn):
    raise KeyError("card")


async def waits(turn):
    await anyio.sleep_forever()


async def spins(turn):
    while True:
        pass


def dawdles(turn):
    while True:
        time.sleep(0.01)


async def counts(turn):
    return 3


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (raises, r"KeyError: 'card' \(.*test_external.py, line"),
        (waits, "it did not return within the timeout of 0.2 seconds"),
        (spins, "it did not return within the timeout of 0.2 seconds"),
        (dawdles, "it did not return within the timeout of 0.2 seconds"),
        (counts, "it must return a text, a Move or None, not 3"),
    ],
)
async def test_a_fault_is_a_models_error_and_no_loss(function, cause):
    plan = MetaEpisode("kuhn", [ExternalAgent(function, timeout=0.2), "nash"], time_limit=60)
    threads = set(threading.enumerate())
    with pytest.raises(ModelError, match=f"^the agent {function.__name__}: {cause}"):
        await plan.run()
    assert not any(thread.name == "mage-blocking" for thread in set(threading.enumerate()) - threads)


async def test_threads_that_outlive_their_timeout_count_toward_the_thread_limit(monkeypatch):
    monkeypatch.setattr("mage_sdk.support.calls.GRACE_SECONDS", 0)
    monkeypatch.setattr(anyio.to_thread.current_default_thread_limiter(), "total_tokens", 2)
    answers, threads = SimpleQueue(), []

    def blocked(turn):
        threads.append(threading.current_thread())
        return answers.get()

    agent = ExternalAgent(blocked, timeout=0.2)
    plans = [MetaEpisode("kuhn", [agent, "nash"], episodes=1, seed=seed) for seed in range(3)]
    matches = await all_of(plans) + await all_of(plans)
    live_count = sum(thread.is_alive() for thread in threads)
    for _ in range(10):
        answers.put("pass")
    for thread in threads:
        thread.join()
    assert live_count <= 2 and all("within the timeout" in match.error.message for match in matches)
    assert (await plans[0].run()).error is None


@pytest.mark.parametrize("method", ["start_match", "observe", "act", "close"])
@pytest.mark.parametrize("seat", [0, 1])
async def test_a_failure_names_the_external_agents_seat(method, seat):
    players = [Counting, Counting]
    players[seat] = type("Faulty", (Counting,), {method: lambda *_: 1 / 0})
    (match,) = await all_of([MetaEpisode("rps(rounds=2)", players)])
    assert match.error.seat == seat and "ZeroDivisionError" in match.error.message


class Locked(Counting):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, "either a function, a player or a spec, or a command"),
        ({"source": 3}, "is a function, a player or a spec, not 3"),
        ({"source": lambda observation, rng: ""}, "takes one Turn"),
        ({"source": dict}, "dict is not a player: it has no method act"),
        ({"source": Locked()}, "cannot be copied for each match .*; give its class"),
        ({"source": counting, "max_concurrency": 0}, "max_concurrency: should be greater than or equal to 1"),
        ({"source": counting, "cwd": "."}, "this agent has none"),
        ({"command": "python agent.py"}, "a list of words"),
        ({"command": ["./no-such-agent"]}, "is no program that can be run"),
    ],
)
def test_a_mistake_is_refused_before_any_match(keywords, cause):
    with pytest.raises(MageError, match=cause):
        ExternalAgent(**keywords)


async def test_the_example_program_plays_as_its_code_says():
    agent = ExternalAgent(command=[sys.executable, "program.py"], cwd=ROOT / "examples/own")
    match = await MetaEpisode("kuhn", [agent, "conservative"], episodes=20).run()
    openings = {(e.steps[0].moves[0].seen, e.steps[0].moves[0].action) for e in match.episodes}
    assert openings == {("You hold J.", "pass"), ("You hold Q.", "pass"), ("You hold K.", "bet")}


async def test_all_that_a_program_is_sent(tmp_path):
    code = """
import json, sys
with open("heard", "w") as heard:
    for line in sys.stdin:
        heard.write(line)
        turn = json.loads(line).get("id")
        answers = {1: {"action": "lizard"}, 2: {"reply": "So <action>paper</action>"}}
        if '"end"' not in line:
            print(json.dumps({"id": turn, **answers[turn]} if turn else {"protocol": 1}), flush=True)
"""
    game = "rps(rounds=1)"
    match = await MetaEpisode(game, [program(code, tmp_path), "favourite(share=1)"], episodes=1).run()
    start, turn, retry, end = map(json.loads, (tmp_path / "heard").read_text().splitlines())
    assert type(start.pop("seed")) is int
    assert start == {"type": "start", "protocol": 1, "rules": load_game(game).rules(0), "seat": 0}
    assert "Actions: rock, paper, scissors" in turn.pop("prompt")
    seen, throws = match.episodes[0].steps[0].moves[0].seen, ["rock", "paper", "scissors"]
    assert turn == dict(type="turn", id=1, episode=0, text=seen, actions=throws, news="", fault=None)  # noqa: C408
    assert (retry["id"], retry["fault"]) == (2, "it names no legal action")
    assert end == {"type": "end", "episode": 0, "reward": 1.0, "outcome": match.episodes[0].outcomes[0]}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            "input(); 1 / 0",
            "exited with status 1 before it answered; .*ZeroDivisionError: division by zero'$",
        ),
        ("print('Loading\\x1b[2J')", r"it wrote 'Loading\\x1b\[2J', which is no JSON object"),
        ("sys.stdout.buffer.write(b'\\xff\\n')", "which is no JSON object"),
        ("print('[' * 10**5)", "which is no JSON object"),
        ("sys.stdout.write('x' * 10**7)", "a line of over 1,000,000 bytes"),
        ('print(\'{"id": 7, "action": "bet"}\')', 'must answer with {"id": 1, '),
        ('print(\'{"id": 1, "action": 3}\')', 'must answer with {"id": 1, '),
        pytest.param("time.sleep(600)", "within the timeout of 3 seconds", marks=pytest.mark.slow),
    ],
)
async def test_a_faulty_program_is_an_error_and_leaves_no_process(code, cause, tmp_path):
    agent = program(GREETS + STARTS_A_CHILD + code, tmp_path, timeout=3 if "sleep" in code else 60)
    with pytest.raises(ModelError, match=cause):
        await MetaEpisode("kuhn", [agent, "nash"]).run()
    await assert_gone(tmp_path)


async def test_a_program_of_another_protocol_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r'must answer "start" with {"protocol": 1}, not {"protocol": 2}'):
        await MetaEpisode("kuhn", [program("print('{\"protocol\": 2}')", tmp_path), "nash"]).run()


async def test_a_cancelled_match_leaves_no_process(tmp_path):
    agent = program(GREETS + STARTS_A_CHILD + "open('ready', 'w'); time.sleep(600)", tmp_path)
    async with run_many([MetaEpisode("kuhn", [agent, "nash"])]):
        while not (tmp_path / "ready").exists():  # noqa: ASYNC110
            await anyio.sleep(0.01)
    await assert_gone(tmp_path)
