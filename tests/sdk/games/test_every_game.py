import subprocess
import sys

import anyio
import pytest

from arena.checks.games import check
from mage_sdk import Agent, FunctionModel, InvalidMove, MageError, MetaEpisode, Move, Picture, load_game
from mage_sdk.agents.bots import bots_of
from mage_sdk.games.registry import GAMES, is_built_in
from tests.sdk.games.playing import start
from tests.support.toys import text_of

SPECS = [*GAMES, "openspiel:goofspiel(num_cards=3)", "textarena:IteratedMatchingPennies-v0"]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.slow
def test_it_passes_the_check(spec):
    finding = check(load_game(spec), playthroughs=8)
    assert finding.flaw is None and finding.ended


@pytest.mark.parametrize("spec", SPECS)
def test_nonsense_is_refused_and_changes_nothing(spec):
    state = start(spec)
    before = [state.observe(seat) for seat in state.to_act], state.draw()
    with pytest.raises(InvalidMove):
        state.step({seat: Move("nonsense") for seat in state.to_act})
    assert before == ([state.observe(seat) for seat in state.to_act], state.draw())
    assert isinstance(before[1], Picture) and before[1].rows


@pytest.mark.anyio
@pytest.mark.parametrize(("name", "bot"), [(name, bot) for name in GAMES for bot in bots_of(GAMES[name])])
async def test_every_bot_plays_every_seat_the_same_way_for_one_seed(name, bot):
    spec = "webshop(free_search=False)" if (name, bot) == ("webshop", "random") else name
    plan = MetaEpisode(spec, [bot] * load_game(spec).seats, seed=3)
    assert await plan.run() == await plan.run()


@pytest.mark.parametrize("name", [name for name, game in GAMES.items() if game.seats > 1])
def test_a_pool_names_bots_and_its_weights_add_up(name):
    pool = load_game(name).pool
    assert sum(pool.values()) == pytest.approx(1)
    assert all(MetaEpisode(name, [bot, bot]) for bot in pool)


@pytest.mark.parametrize("memory", ["reflection", "history", "both", "none"])
@pytest.mark.parametrize("spec", SPECS)
def test_every_memory_mode(spec, memory):
    def answer(request):
        free = (
            "[heads]"
            if "textarena" in spec
            else "<action>quit</action>"
            if spec == "haggle"
            else "search[kettle]"
        )
        if "<remark>" in request.messages[-1].content:
            return "<remark>Remember this.</remark>"
        return request.choices[0] if request.choices else free

    seats = load_game(spec).seats
    agent = Agent(FunctionModel(answer, chooses=True), memory=memory)
    transcript = anyio.run(MetaEpisode(spec, [agent] * seats, episodes=2).run)
    assert all(call.valid for call in transcript.calls)
    calls = zip(transcript.calls, transcript.prompts(), strict=True)
    prompt = next(prompt for call, prompt in calls if call.kind == "play" and call.episode == 1)
    assert ("Remember this." in text_of(prompt)) == (memory in ("reflection", "both"))
    assert (len(prompt) > 2) == (memory in ("history", "both"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sokoban(size=12, boxes=4)", "the limit is 300,000"),
        ("sokoban(size=5, boxes=1, min_moves=21)", "too rare"),
        ("sokoban(min_moves=22)", "min_moves must be a whole number from 1 to 21"),
        ("sokoban(split='tset')", "unknown split 'tset'; did you mean 'test'"),
        ("minesweeper(mines=13)", "from 1 to 12"),
        ("minesweeper(size=9, mines=27, turns=1)", "too rare"),
        ("rps(rounds=0)", "rounds must be"),
        ("alfworld(split='test')", "unknown split 'test'"),
        ("alfworld(task=2)", "from 0 to 1"),
        ("webshop(free_search='no')", "True or False"),
        ("openspiel", "as openspiel:NAME"),
        ("openspeil:chess", "did you mean 'openspiel'"),
        ("openspiel:ches", "did you mean 'chess'"),
        ("openspiel:go(bord_size=5)", "did you mean 'board_size'"),
        ("openspiel:go(board_size='5')", "board_size must be of type int"),
        ("openspiel:go(board_size=99)", "up to 19"),
        ("openspiel:connect_four(rows=0)", "with these arguments"),
        ("openspiel:goofspiel(num_cards=0)", "with these arguments"),
        ("openspiel:misere", "needs arguments, from: game"),
        ("openspiel:mfg_garnet", "mean-field"),
        ("openspiel:crossword", "lists no actions"),
        ("textarena:Nim", "did you mean 'Nim-v0'"),
        ("textarena:Nim-v0(pile=[1])", "did you mean 'piles'"),
        ("textarena:Nim-v0(seats=3)", "has to be 2"),
        ("textarena:UsedCarNegotiation-v0", "does not ship the files"),
    ],
)
def test_a_bad_spec_gets_one_line_with_its_cause(spec, message, capfd):
    with pytest.raises(MageError, match=message) as refusal:
        load_game(spec)
    assert "\n" not in str(refusal.value) and capfd.readouterr() == ("", "")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "bm25s", None)
    with pytest.raises(MageError, match=r"pip install '.\[webshop\]'"):
        load_game("webshop(turns=99)")


def test_what_is_built_in():
    assert all(map(is_built_in, SPECS))
    assert not any(map(is_built_in, ["nim.py:kuhn", "mine", "openspiel.py:openspiel:go", "other:go"]))
    assert is_built_in("textarena:Nim-v0(piles=[1, 2])") and not is_built_in("textarena:Nim-v0(piles=['a'])")
    assert not is_built_in("openspiel:efg_game(filename='private')")


def test_no_game_loads_its_libraries_until_it_is_used():
    heavy = {"pyspiel", "textarena", "textworld", "bm25s", "textblob", "rapidfuzz", "ijson", "numpy"}
    code = f"import sys, mage_sdk; mage_sdk.load_game('sokoban'); print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
