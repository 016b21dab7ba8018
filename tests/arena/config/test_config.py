import shutil
from collections import Counter

import pytest

from arena import Config, load_config
from arena.config.schedule import count_matches, fixtures
from mage_sdk import MageError
from tests.support.commands import TOYS

GOOD = 'game = "kuhn"\nmatches = 4\n[players."Zoë 一"]\nbot = "nash"\n[players.b]\nbot = "random"\n'


def bots(*names):
    return {name: {"bot": "random"} for name in names}


def load(tmp_path, text, *overrides):
    (path := tmp_path / "my config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_works_as_editors_save_it(tmp_path, encoding, newline):
    assert list(load(tmp_path, GOOD.replace("\n", newline).encode(encoding)).players) == ["Zoë 一", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matchs = 4\n" + GOOD, "unknown key 'matchs'; did you mean 'matches'"),
        (
            GOOD + "[players.c]\nmodel = 'm'\nmemroy = 'none'",
            "players.c: unknown key 'memroy'; did you mean 'memory'",
        ),
        (GOOD + "[defaults.reflection]\nmax_token = 1", "defaults.reflection: .* did you mean 'max_tokens'"),
        (GOOD.replace("players", "player"), "did you mean 'players'"),
        (GOOD.replace("kuhn", "khun"), "game: unknown game 'khun'; did you mean 'kuhn'"),
        (GOOD.replace("random", "randon"), "players.b: unknown bot 'randon'"),
        (GOOD.replace("4", '"4"'), 'matches: should be a valid integer, not "4"'),
        (GOOD.replace("4", "true"), "matches: should be a valid integer"),
        (GOOD.replace("4", "1_000_000_000"), "matches: should be less than or equal to 10000000"),
        (GOOD + "temperature = 0.5", "players.b: the key 'temperature' does not apply to a bot"),
        (GOOD + "[players.c]", "players.c: give it a bot, a model or an agent"),
        (GOOD + "[players.c]\nmodel = 'm'\napi_key_env = 'K'", "does not apply to a local model"),
        (GOOD + "[players.c]\nagent = 'nowhere'", "holds no trained agent"),
        (GOOD + "[opponents.b]\nbot = 'nash'", "both a player and an opponent"),
        (GOOD[: GOOD.index("[players.b")], "needs at least 2"),
        (GOOD + "bot = ", "not valid TOML.*"),
        (GOOD.replace("一", "").encode("cp1252"), "line 3 is not UTF-8"),
        ("#" * 2_000_000, "may have 1,000,000 bytes"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_names_the_file_the_key_and_the_cause(tmp_path, text, message):
    with pytest.raises(MageError, match=f"my config.toml.*{message}"):
        load(tmp_path, text)


def test_set_changes_any_key(tmp_path):
    config = load(tmp_path, GOOD, "matches=9", "deals=replay", "players.'c.d'.bot=cfr(iterations=5)")
    assert (config.matches, config.deals, config.players["c.d"].bot) == (9, "replay", "cfr(iterations=5)")
    with pytest.raises(MageError, match="--set takes KEY=VALUE"):
        load(tmp_path, GOOD, "matches")


def test_paths_start_from_the_file_but_typed_ones_from_the_working_folder(tmp_path, monkeypatch):
    for folder in ("here", "here/m", "m"):
        (tmp_path / folder).mkdir()
    shutil.copy(TOYS, tmp_path)
    monkeypatch.chdir(tmp_path / "here")
    config = load(tmp_path, 'game = "toys.py:Guess"\n[players.a]\nmodel = "m"', "players.b.model=./m")
    assert config.games[0].game == f"{tmp_path}/toys.py:Guess"
    assert [player.model for player in config.players.values()] == [f"{tmp_path}/m", f"{tmp_path}/here/m"]


def test_defaults_reach_only_the_players_that_they_fit():
    players = {"l": {"model": "m", "memory": "none"}, "s": {"model": "m", "base_url": "http://127.0.0.1/v1"}}
    defaults = {"memory": "history", "dtype": "float32", "timeout": 5}
    config = Config(game="kuhn", defaults=defaults, players=players | bots("b")).resolved()
    local, served, bot = config.model_dump()["players"].values()
    assert (local["memory"], local["dtype"], "timeout" in local) == ("none", "float32", False)
    assert (served["memory"], served["timeout"], "dtype" in served) == ("history", 5, False)
    assert bot == {"bot": "random"}
    assert config.resolved() == config


def test_every_pair_meets_on_the_same_deals_from_both_seats_deal_by_deal():
    config = Config(game="kuhn", matches=4, players=bots(*"abc")).resolved()
    schedule = list(fixtures(config))
    assert len({fixture.match for fixture in schedule}) == len(schedule) == count_matches(config) == 24
    assert len({fixture.deal for fixture in schedule}) == 4
    for start in range(0, 24, 6):
        assert len({fixture.deal for fixture in schedule[start : start + 6]}) == 1
        assert {"".join(f.players) for f in schedule[start : start + 6]} == {
            "ab",
            "ba",
            "ac",
            "ca",
            "bc",
            "cb",
        }


@pytest.mark.parametrize("seats", ["all", "alternate"])
def test_a_panel_is_met_by_weight_in_each_seat(seats):
    panel = {name: {"bot": "random", "weight": weight} for name, weight in (("x", 1), ("y", 3))}
    config = Config(game="kuhn", matches=400, seats=seats, players=bots(*"ab"), opponents=panel).resolved()
    met = Counter("".join(fixture.players) for fixture in fixtures(config))
    quarter = 100 if seats == "all" else 50
    assert met.total() == count_matches(config) and "ab" not in met
    assert [met[pair] for pair in ("ax", "xa", "ay", "ya")] == pytest.approx(
        [quarter] * 2 + [3 * quarter] * 2, abs=3
    )
    assert (met["ax"], met["ya"]) == (met["bx"], met["yb"])


def test_a_tournament_past_the_limit_is_refused_before_it_is_listed():
    with pytest.raises(MageError, match="the limit is 10,000,000"):
        count_matches(Config(game="kuhn", matches=10**7, players=bots(*"abc")).resolved())
