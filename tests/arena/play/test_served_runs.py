"""Tournaments on the stand-in: faults, limits, budgets, and looking before paying."""

import json
import re
import threading
from collections import Counter
from random import Random

import anyio
import pandas
import pytest

from arena import Config, Unfinished, load_run, rate, run_tournament
from arena.cli.options import settings_from_flags
from arena.runs.identity import was_moved
from mage_sdk import FunctionModel, MageError, MageWarning
from mage_sdk.models.served.clients import OPENAI_URL
from tests.support import dialects
from tests.support.commands import command, contents, refusal, start, wait_until
from tests.support.providers import PROVIDERS, mock_providers
from tests.support.server import Crowd, StandIn, completion, error

BOTS = {name: {"bot": name} for name in ("nash", "random")}
TOKENS_A_CALL = 16


def config(server, served=("s",), settings=None, **keys):
    players = {name: {"model": name, "base_url": server.url, **(settings or {})} for name in served}
    return Config(**{"game": "kuhn", "matches": 10, "players": players | BOTS} | keys)


def flags(server, *keys):
    keys = ["players.s.model=m", f"players.s.base_url={server.url}", *keys]
    return ["--game", "kuhn", "--bot", "nash", *(f"--set={key}" for key in keys)]


def by_seed(body):
    rng = Random(json.dumps(body, sort_keys=True))
    return completion(f"{rng.random()} <action>{rng.choice(['pass', 'bet', 'bet', 'raise'])}</action>")


def untimed(run):
    return {t.match: t.model_dump(exclude={"calls": {"__all__": {"seconds"}}}) for t in run.transcripts()}


def using(**usage):
    status, reply, headers = completion("bet")
    return status, reply | {"usage": usage}, headers


def ledger(folder):
    entries = pandas.read_json(folder / "spending.jsonl", lines=True)
    return entries.prompt_tokens + entries.reply_tokens


@pytest.mark.anyio
@pytest.mark.slow
async def test_faults_in_a_fifth_of_the_replies_change_no_result(tmp_path, server, waits):
    faults = {
        "429": lambda: error(429, "slow down"),
        "500": lambda: error(500, "oops"),
        "timeout": lambda: released.wait(60) and None,
        "cut": lambda: None,
        "{}": lambda: (200, {}, {}),
        "html": lambda: (200, "<html>Bad gateway</html>", {"content-type": "text/html"}),
    }
    met, asked, released = Counter(), Counter(), threading.Event()

    def faulty(body):
        asked[body["seed"]] += 1
        rng = Random(f"{body['seed']} {asked[body['seed']]}")
        met[fault := rng.choice(list(faults)) if rng.random() < 0.2 else None] += 1
        return faults[fault]() if fault else by_seed(body)

    tournament = config(server, settings={"timeout": 0.5}, matches=12, concurrency=16)
    server.answer = by_seed
    clean = await run_tournament(tournament, tmp_path / "clean")
    server.answer = faulty
    try:
        shaken = await run_tournament(tournament, tmp_path / "shaken")
    finally:
        released.set()
    assert met.keys() == {*faults, None} and 0.15 < 1 - met[None] / met.total() < 0.25
    assert untimed(shaken) == untimed(clean) and len(untimed(clean)) == 72
    timings = {"players": {"__all__": {"latency", "latency_p95"}}}
    assert rate(shaken).model_dump(exclude=timings) == rate(clean).model_dump(exclude=timings)


@pytest.mark.anyio
async def test_a_stuck_player_holds_up_no_match_that_it_is_not_in(tmp_path):
    async def stuck(request):
        await others_are_done.wait()
        return "bet"

    def progress(done, total):
        if done == total // 2:
            others_are_done.set()

    others_are_done = anyio.Event()
    models = {"slow": FunctionModel(stuck), "quick": FunctionModel(lambda request: "bet")}
    players = {name: {"model": "given"} for name in models} | BOTS
    with anyio.fail_after(30):
        tournament = Config(game="kuhn", matches=20, concurrency=4, players=players)
        run = await run_tournament(tournament, tmp_path, models=models, progress=progress)
    assert ["slow" in t.players for t in run.transcripts()] == [False] * 120 + [True] * 120


@pytest.mark.anyio
async def test_an_agent_plays_no_more_matches_at_once_than_the_concurrency(tmp_path, server):
    server.answer = crowd = Crowd()
    await run_tournament(config(server, concurrency=3, episodes=1, matches=4), tmp_path)
    assert 1 < crowd.most <= 3


@pytest.mark.anyio
async def test_the_players_of_one_endpoint_share_its_strictest_limit(tmp_path, server):
    server.answer = crowd = Crowd(seconds=0.01)
    players = {name: {"model": name, "base_url": server.url} for name in "ab"}
    players["a"]["max_concurrency"] = 2
    await run_tournament(Config(game="kuhn", episodes=1, matches=8, players=players), tmp_path)
    assert crowd.most == 2


@pytest.mark.anyio
async def test_a_server_that_stays_away_has_its_player_set_aside(tmp_path, server, waits):
    server.answer_in_turn(completion("OK"), error(503, "down"))
    with pytest.raises(Unfinished, match=r"40 of 60 matches .* down \(for 0.05 s\)"):
        await run_tournament(config(server, settings={"patience": 0.05}, concurrency=2), tmp_path)
    assert rate(load_run(tmp_path)).errors == 2


@pytest.mark.anyio
async def test_the_first_call_finds_a_server_that_ignores_choices_or_refuses_a_setting(tmp_path, server):
    server.answer = dialects.vllm
    with pytest.raises(MageError, match="player s: its server ignores the limit to choices"):
        await run_tournament(config(server, settings={"server": "sglang"}), tmp_path)
    server.answer = dialects.openai
    with pytest.raises(MageError, match=r"player s: .* Unknown parameter: 'top_k'"):
        await run_tournament(config(server, settings={"top_k": 5}), tmp_path)
    run = await run_tournament(config(server, settings={"server": "openai"}, matches=1), tmp_path)
    assert [player.decide for player in rate(run).players if player.calls] == [["choose"]]


@pytest.mark.anyio
async def test_a_change_in_the_model_that_a_server_returns_is_flagged(tmp_path, server):
    server.answer_in_turn(completion("bet", model="gpt-june"))
    assert rate(await run_tournament(config(server, matches=1), tmp_path)).warnings == []
    server.answer_in_turn(completion("bet", model="gpt-july"))
    (warning,) = rate(await run_tournament(config(server, matches=2), tmp_path)).warnings
    assert "the model behind s changed" in warning and "gpt-july, gpt-june" in warning


@pytest.mark.anyio
@pytest.mark.parametrize(("action", "expected_best"), [("paper", "s"), ("scissors", "rock")])
async def test_a_player_with_several_models_is_not_ranked(tmp_path, server, action, expected_best):
    async def rate_after(matches, model):
        server.answer = lambda body: completion(f"<action>{action}</action>", model=model)
        served = {"model": "m", "base_url": server.url, "memory": "none", "decide": "generate"}
        players = {"s": served, "rock": {"bot": "favourite(throw='rock', share=1)"}}
        keys = Config(game="rps(rounds=1)", episodes=1, matches=matches, players=players)
        return rate(await run_tournament(keys, tmp_path))

    assert (await rate_after(8, "gpt-june")).best == expected_best
    board = await rate_after(9, "gpt-july")
    assert (board.best, [player.rank_range for player in board.players]) == (None, [(1, 2), (1, 2)])


@pytest.mark.anyio
@pytest.mark.parametrize("unit", ["tokens", "money"])
@pytest.mark.slow
async def test_a_budget_stops_on_a_whole_deal_and_counts_across_resumes(tmp_path, server, unit):
    def answer(body):  # as dear as a reply can be, so that what is held for a request is not far off
        status, reply, headers = completion("bet")
        return status, reply | {"usage": {"prompt_tokens": 300, "completion_tokens": 200}}, headers

    async def play(tokens):
        budget = {"budget_tokens": tokens} if unit == "tokens" else {"budget_money": tokens * 2.4 / 1e6}
        prices = {"prompt_price": 2, "reply_price": 3, "memory": "none"}
        with pytest.raises(Unfinished, match="the budget does not cover another deal") as raised:
            await run_tournament(config(server, "ab", prices, episodes=1, matches=30, **budget), tmp_path)
        assert 0.75 * tokens < 500 * len(server.requests) == ledger(tmp_path).sum() <= tokens
        paid = Counter(t.tags["round"] for t in raised.value.run.transcripts() if t.calls)
        assert paid == dict.fromkeys(range(len(paid)), 10)
        return rate(raised.value.run)

    server.answer = answer
    first, again, more = await play(40_000), await play(40_000), await play(80_000)
    assert first.matches == again.matches < more.matches and more.errors == 0
    agent = next(player for player in more.players if player.name == "a")
    assert agent.cost == pytest.approx(agent.calls * (300 * 2 + 200 * 3) / 1e6)


@pytest.mark.anyio
async def test_a_budget_holds_when_costs_leap_or_go_unreported(tmp_path, server):
    silent = (200, completion("bet")[1] | {"usage": None}, {})
    server.answer_in_turn(*[completion("bet")] * 8, silent)
    with pytest.raises(Unfinished, match="budget"):
        await run_tournament(config(server, budget_tokens=20_000), tmp_path)
    most = sum(len(json.dumps(body["messages"])) + body["max_tokens"] for body in server.requests[8:])
    assert 10_000 < most < ledger(tmp_path).cumsum().max() <= 20_000
    assert rate(load_run(tmp_path)).errors == 0


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("answer", "extra_body", "least"),
    [
        (using(prompt_tokens=10, completion_tokens=5, total_tokens=210), None, 210),
        (using(prompt_tokens=0, completion_tokens=0), None, 256),
        (error(504, "the model took too long"), None, 256),
        (using(), {"n": 8}, 8 * 256),
        (using(), {"n_predict": 5000}, 5000),
    ],
)
async def test_what_may_have_been_billed_is_counted(tmp_path, server, waits, answer, extra_body, least):
    server.answer_in_turn(answer, completion("bet"))
    await run_tournament(config(server, settings={"extra_body": extra_body}, matches=1), tmp_path)
    assert ledger(tmp_path)[:2].sum() >= least


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("answer", "max_tokens"), [(using(prompt_tokens=300, completion_tokens=200), 20_000), (using(), 256)]
)
@pytest.mark.slow
async def test_a_budget_buys_whole_deals_if_requests_are_held_at_far_more_than_they_show(
    tmp_path, server, answer, max_tokens
):
    server.answer_in_turn(answer)
    for sittings, tokens in enumerate((40_000, 60_000), start=1):
        settings = {"max_tokens": max_tokens, "memory": "none"}
        with pytest.raises(Unfinished, match="budget") as raised:
            await run_tournament(config(server, "s", settings, matches=30, budget_tokens=tokens), tmp_path)
        paid = [transcript for transcript in raised.value.run.transcripts() if transcript.calls]
        assert len(server.requests) == sum(len(transcript.calls) for transcript in paid) + sittings
        assert set(Counter(transcript.tags["round"] for transcript in paid).values()) == {4}


@pytest.mark.anyio
async def test_a_cheap_game_says_nothing_of_what_a_dear_one_costs(tmp_path, server):
    server.answer = lambda body: using(prompt_tokens=10 if "Kuhn" in str(body) else 400, completion_tokens=1)
    games = [{"game": "kuhn", "episodes": 1}, {"game": "rps", "episodes": 1}]
    players = {"s": {"model": "s", "base_url": server.url, "memory": "none"}, "random": {"bot": "random"}}
    tournament = Config(games=games, players=players, matches=30, budget_tokens=40_000)
    with pytest.raises(Unfinished, match="budget") as raised:
        await run_tournament(tournament, tmp_path)
    paid = [transcript for transcript in raised.value.run.transcripts() if transcript.calls]
    assert len(server.requests) == sum(len(transcript.calls) for transcript in paid) + 1
    assert set(Counter(transcript.tags["round"] for transcript in paid).values()) == {4}


def test_calls_that_a_kill_left_in_flight_stay_counted(tmp_path, server):
    released = threading.Event()
    server.answer = lambda body: completion("OK") if len(server.requests) == 1 else released.wait(60) and None
    arguments = ["run", *flags(server, "concurrency=5"), "--out", tmp_path]
    with start("arena", *arguments) as process:
        try:
            wait_until(lambda: len(server.requests) == 6, process)
        finally:
            process.kill()
            released.set()
    used = ledger(tmp_path).sum()
    assert used > 5 * 256
    _, message = command("arena", *arguments, f"--set=budget_tokens={used + 100}", status=1)
    assert f"{used:,} of {used + 100:,} tokens" in message and len(server.requests) == 6


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["budget_money=5"], "needs the prompt_price and reply_price of s"),
        (["budget_tokens=9999", "players.s.extra_body.max_tokens=-1"], "the extra_body of s lifts it"),
        (["players.s.prompt_price=1"], "players.s: give both"),
        (["players.s.cache_write_price=1"], "cache_write_price = 1 requires a prompt_price"),
        (["players.t.model=qwen3", "players.t.server=vllm"], "players.t: base_url is required for server"),
        (["players.s.decide=choose"], "players.s: only a server of a known kind"),
        (["players.s.server=openai", "defaults.top_k=5"], "players.s: this kind of server has no top_k"),
        (["players.s.omit=['sead']"], "players.s: omit: unknown field 'sead'; did you mean 'seed'?"),
        (["budget_tokens=9999", "players.s.omit=['max_tokens']"], "a budget needs a limit on replies"),
        (["players.s.server=anthropic", "players.s.decide=choose"], "can be held to choices"),
        (["players.s.api_key_env=sk-secret"], "names a variable, which is not set"),
    ],
)
def test_a_mistake_about_a_served_player_costs_no_call(tmp_path, server, keys, cause):
    assert cause in refusal("arena", "run", *flags(server, *keys), "--out", tmp_path)
    assert server.requests == [] and contents(tmp_path) == {}


def test_a_dry_run_shows_the_prompt_that_is_then_sent(tmp_path, server):
    arguments = [
        "run",
        *flags(server, "matches=3", "concurrency=1"),
        "--model",
        "./absent",
        "--out",
        tmp_path,
    ]
    shown, _ = command("arena", *arguments, "--dry-run")
    assert "18 matches on 3 deals" in shown and re.search(r"kuhn +s v nash +3", shown)
    assert "Answer with your action." in shown  # the local model's, which was not loaded
    assert server.requests == [] and contents(tmp_path) == {}
    arguments = [argument for argument in arguments if argument not in ("--model", "./absent")]
    shown, _ = command("arena", *arguments, "--dry-run")
    command("arena", *arguments)
    sent = "\n".join(f"[{m['role']}] {m['content']}" for m in server.requests[1]["messages"])
    assert sent.split() == shown.partition("first prompt:")[2].split()


def test_a_dry_run_warns_of_a_key_that_is_not_set(server, monkeypatch):
    arguments = ["run", *flags(server, "players.s.api_key_env=STAND_IN_KEY"), "--dry-run"]
    shown, warned = command("arena", *arguments)
    assert "first prompt" in shown and "player s could not play" in warned and "STAND_IN_KEY" in warned
    monkeypatch.setenv("STAND_IN_KEY", "a key")
    assert command("arena", *arguments) == (shown, "") and server.requests == []


def test_a_server_may_move_and_another_model_behind_it_is_warned_of(tmp_path, server):
    def run(address, out, *keys):
        return command("arena", "run", *flags(address, *keys), "--out", tmp_path / out)

    run(server, "a", "matches=1")
    run(server, "b", "matches=1", "seed=1")
    with StandIn() as moved:
        shown, warned = run(moved, "a", "matches=2")
        assert "4 matches, 0 errors" in shown and moved.requests and not warned
        assert rate([load_run(tmp_path / name) for name in "ab"]).matches == 6
        moved.answer = lambda body: completion("bet", model="stand-in-2")
        assert "the model behind s changed" in run(moved, "a", "matches=3")[1]
        renamed = flags(moved, "matches=3", "players.s.model=other")
        assert 'players.s.model was "m"' in refusal("arena", "run", *renamed, "--out", tmp_path / "a")


def test_openais_address_is_no_move_since_it_changes_the_kind_of_server():
    assert not was_moved(("players", "s", "base_url"), "http://127.0.0.1:8000/v1", OPENAI_URL)


def test_a_pilot_projects_what_the_whole_run_then_uses_and_is_kept(tmp_path, server):
    keys = ["matches=20", "players.s.prompt_price=1000", "players.s.reply_price=2000"]
    arguments = ["run", *flags(server, *keys), "--out", tmp_path]
    shown, _ = command("arena", *arguments, "--pilot", 4)
    assert {t.tags["round"] for t in load_run(tmp_path).transcripts()} == {0, 1, 2, 3}
    assert re.search(r"32 matches are left: 0:00:\d\d if .* 0:0\d:\d\d at the pilot's pace", shown)
    calls, tokens, cost = re.search(
        r"\ns +(\d+) +([\d,]+).*? (\d+\.\d\d)", shown.partition("Projected")[2]
    ).groups()
    command("arena", *arguments)
    (agent,) = (player for player in rate(load_run(tmp_path)).players if player.calls)
    assert (int(calls), tokens, cost) == (
        agent.calls,
        f"{agent.calls * TOKENS_A_CALL:,}",
        f"{agent.cost:.2f}",
    )
    assert len(server.requests) == agent.calls + 2
    assert "pilot must be a whole number from 1 to 20" in refusal("arena", *arguments, "--pilot", 21)


def test_a_bill_that_is_not_known_is_not_shown_as_nothing(tmp_path, server):
    server.answer = lambda body: using() if body["model"] == "m" else completion("bet")
    prices = ["defaults.prompt_price=1000", "defaults.reply_price=1000"]
    keys = [*prices, "players.t.model=t", f"players.t.base_url={server.url}"]
    shown, warned = command("arena", "run", *flags(server, *keys), "--out", tmp_path, "--pilot", 1)
    projected = {name: rest for name, *rest in map(str.split, shown.split("─\n")[-1].splitlines()[:3])}
    assert projected["s"][1:] == projected["all"][1:] == ["unknown"] * 2 and float(projected["t"][-1]) > 0
    (silent,) = (player for player in rate(load_run(tmp_path)).players if player.name == "s")
    assert silent.cost is None and f"no usage for {silent.calls} of the {silent.calls} calls of s" in warned
    assert re.search(r"\ns .* unknown +unknown +unknown", command("arena", "rate", tmp_path)[0])


@pytest.mark.parametrize(
    "reply", [completion("<think>Well", "length"), completion(None, "length", reasoning_content="Well")]
)
def test_the_first_call_finds_a_model_that_reasons_past_its_limit(tmp_path, server, reply):
    server.answer_in_turn(reply)
    _, said = command("arena", "run", *flags(server), "--out", tmp_path, status=2)
    assert "error: player s: its reasoning used up max_tokens = 256" in said
    assert len(server.requests) == 1 and not (tmp_path / "run.json").exists()


def test_a_pilot_projects_no_bill_from_only_some_of_its_calls(tmp_path, server):
    server.answer_in_turn(completion("OK"), using(), completion("bet"))
    keys = ["defaults.prompt_price=1000", "defaults.reply_price=1000"]
    shown, _ = command("arena", "run", *flags(server, *keys), "--out", tmp_path, "--pilot", 2)
    assert re.search(r"\ns +[\d,]+ +unknown +unknown", shown.partition("Projected")[2])


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_hosted_model_plays_with_no_config_file(tmp_path, monkeypatch, provider):
    sent = mock_providers(monkeypatch)
    players = ["--model", f"{provider}:maker/big:free", "--bot", "nash"]
    arguments = ["run", "--game=kuhn", *players, "--set=matches=1", "--out", tmp_path]
    shown, warned = command("arena", *arguments)
    assert "2 matches, 0 errors" in shown and not warned
    assert {json.loads(request.content)["model"] for request in sent} == {"maker/big:free"}
    run = load_run(tmp_path)
    assert run.config.players["big:free"].base_url == PROVIDERS[provider][0]
    assert all(player.forfeits == 0 for player in rate(run).players)
    assert "4 matches, 0 errors" in command("arena", *arguments, "--set=matches=2")[0]
    assert "secret-of" not in str(contents(tmp_path))


def test_a_hosted_model_beside_a_config_takes_neither_its_address_nor_its_key(tmp_path, monkeypatch):
    sent = mock_providers(monkeypatch)
    (file := tmp_path / "mine.toml").write_text(f"""
        game = "kuhn"
        matches = 1
        defaults = {{ base_url = "{PROVIDERS["mistral"][0]}", api_key_env = "MISTRAL_API_KEY" }}
        players.small.model = "small"
    """)
    command("arena", "run", file, "--model", "anthropic:claude", "--out", tmp_path / "run")
    assert {(request.url.host, request.headers["authorization"]) for request in sent} == {
        ("api.mistral.ai", "Bearer secret-of-mistral"),
        ("api.anthropic.com", "Bearer secret-of-anthropic"),
    }


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("antropic:claude", "unknown provider 'antropic'; did you mean 'anthropic'?"),
        ("vllm:qwen", "vllm has no usual address"),
        ("Anthropic:", "give the model's name"),
        ("anthropic:claude", "the variable ANTHROPIC_API_KEY, which is not set"),
        ("azure:mine", "needs a base_url, or the variable AZURE_OPENAI_ENDPOINT"),
    ],
)
def test_a_mistake_about_a_provider_is_named(tmp_path, monkeypatch, model, cause):
    sent = mock_providers(monkeypatch)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT")
    assert cause in refusal("arena", "run", "--game=kuhn", "--model", model, "--bot=nash", "--out", tmp_path)
    assert sent == []


def test_a_local_model_stays_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "openai:copy").mkdir()
    players = settings_from_flags(None, "kuhn", ["openai:copy"], None, None)["players"]
    resolved = Config(game="kuhn", players=players | BOTS, defaults={"server": "openai"}).resolved()
    assert resolved.players["openai:copy"].kind == "local"


def test_toml_removes_fields_and_that_is_part_of_the_run(tmp_path, server):
    keys = ["matches=1", "players.s.extra_body.user=me"]
    omitting = ["run", *flags(server, *keys, "defaults.omit=['seed', 'top_p']"), "--out", tmp_path]
    assert command("arena", *omitting) == command("arena", *omitting)
    assert {key for body in server.requests for key in body} == {
        *("model", "messages", "max_tokens", "temperature", "user")
    }
    assert "players.s.omit was" in refusal("arena", "run", *flags(server, *keys), "--out", tmp_path)


@pytest.mark.anyio
@pytest.mark.parametrize("fault", [error(200, "upstream died", 502), completion("", "error")])
async def test_an_error_inside_a_200_is_never_rated(tmp_path, server, waits, fault):
    server.answer_in_turn(completion("OK"), fault)
    with pytest.raises(Unfinished, match="the server gave up on the reply") as raised:
        await run_tournament(config(server, settings={"attempts": 2}, matches=1), tmp_path)
    board = rate(raised.value.run)
    assert (board.matches, board.errors) == (2, 4) and not any(p.forfeits for p in board.players)


@pytest.mark.anyio
async def test_a_reply_that_ran_out_in_a_400_stays_counted(tmp_path, server):
    spent = error(400, "Could not finish the message because max_tokens or model output limit was reached.")
    server.answer_in_turn(completion("OK"), spent, completion("bet"))
    with pytest.warns(MageWarning, match="raise max_tokens"):
        run = await run_tournament(config(server, matches=1, concurrency=1), tmp_path)
    assert rate(run).errors == 0 and ledger(tmp_path)[2:4].sum() > 256


@pytest.mark.anyio
async def test_ollama_is_sent_few_requests_at_once(tmp_path, server):
    server.answer = crowd = Crowd()
    settings = {"server": "ollama", "decide": "generate"}
    await run_tournament(config(server, settings=settings, episodes=1, matches=6), tmp_path)
    assert 1 < crowd.most <= 4
    assert (
        config(server, settings=settings | {"max_concurrency": 9}).resolved().players["s"].max_concurrency
        == 9
    )


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("cache_write_price", "billed_price"), [(None, 1250), (2000, 2000)])
async def test_budget_money_counts_cache_writes_across_resumes(
    tmp_path, server, cache_write_price, billed_price
):
    usage = {
        "prompt_tokens": 300,
        "completion_tokens": 5,
        "prompt_tokens_details": {"cache_write_tokens": 300},
    }
    server.answer_in_turn(completion("bet", usage=usage))
    prices = {
        "prompt_price": 1000,
        "reply_price": 0,
        "cache_write_price": cache_write_price,
        "memory": "none",
    }
    for _ in range(2):
        with pytest.raises(Unfinished, match="budget") as raised:
            await run_tournament(
                config(server, settings=prices, episodes=1, matches=30, budget_money=15), tmp_path
            )
        assert 7 < len(server.requests) * 300 * billed_price / 1e6 <= 15
    assert {call.cache_write_tokens for t in raised.value.run.transcripts() for call in t.calls} == {300}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_header_value_is_in_no_file_of_a_run(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WORKSPACE", "wrkspc_secret")
    server.answer_in_turn(completion("wrkspc_secret <action>bet</action>"))
    await run_tournament(config(server, settings={"header_env": {"x-key": "WORKSPACE"}}, matches=1), tmp_path)
    assert {headers["x-key"] for headers in server.headers} == {"wrkspc_secret"}
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"WORKSPACE" in stored and b"wrkspc_secret" not in stored
