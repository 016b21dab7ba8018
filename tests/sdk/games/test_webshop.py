import json
import os
from collections import Counter
from math import inf

import pytest

from mage_sdk import InvalidMove, MageError, load_game
from mage_sdk.games.webshop import index
from mage_sdk.games.webshop.game import WebShop
from mage_sdk.games.webshop.goals import Goal, score
from mage_sdk.games.webshop.products import Product
from tests.sdk.games.playing import episode, play, start
from tests.support.tasks import LISTINGS, samples, write_shop

NOUNS = "kettle tray spoon lid bowl basket cord cup bottle jar knob"
WANTED = Product(
    asin="A",
    title="kettle",
    prices=[20],
    attributes=["stainless steel", "cordless"],
    wanted_attributes=["stainless steel", "cordless"],
    query="kettles",
    categories=["Home", "Kitchen", "Kettles"],
)
OPTIONS = {"color": "dark red", "size": "large"}
UNRELATED = {"query": "other", "categories": ["Home", "Garden"]}


@pytest.mark.parametrize(
    ("bought", "chosen", "expected"),
    [
        ({}, ["dark red", "large"], 1),
        ({}, ["large"], 4 / 5),
        ({}, [], 3 / 5),
        ({}, ["red, dark", "LARGE size"], 1),  # token sets: order, case and added words do not count
        ({}, ["dark blue", "large"], 4 / 5),
        ({"prices": [30]}, ["dark red", "large"], 1),
        ({"prices": [30.01]}, ["dark red", "large"], 4 / 5),
        ({"attributes": []}, ["dark red", "large"], 3 / 5),
        ({"attributes": ["cordle"]}, [], 2 / 5),  # 2 * 6 / 14 is 86
        ({"attributes": ["cordlessxxx"]}, [], 1 / 5),  # 2 * 8 / 19 is 84
        ({"attributes": [], "title": "Cordless kettle"}, [], 2 / 5),
        ({"attributes": [], "features": ["Small", "Stainless Steel"]}, [], 2 / 5),
        ({"attributes": [], "description": "Cordless, in stainless steel."}, [], 3 / 5),
    ],
)
def test_the_share_of_attributes_options_and_price(bought, chosen, expected):
    assert score(Goal(WANTED, OPTIONS, 30), WANTED.model_copy(update=bought), chosen) == expected


@pytest.mark.parametrize(
    ("nouns", "bought", "expected"),
    [
        (4, UNRELATED, 1),  # t = 1/4
        (5, UNRELATED, 0.5),  # t = 0.2, which is not above 0.2
        (10, UNRELATED, 0.5),  # t = 0.1, which is not below 0.1
        (5, UNRELATED | {"query": "kettles"}, 1),
        (5, UNRELATED | {"categories": ["Kitchen", "Toys", "Home"]}, 1),
        (11, {}, 0.1),
        (4, {"title": "the blanket"}, 0),
    ],
)
def test_the_type_of_product(nouns, bought, expected):
    wanted = WANTED.model_copy(update={"title": "the very big " + " with ".join(NOUNS.split()[:nouns])})
    assert score(Goal(wanted, {}, inf), WANTED.model_copy(update=bought), []) == expected


def test_a_visit_to_every_page():
    state = start("webshop(split='all', goal=4, turns=20)")

    def after(action):
        assert play(state, action) == [[0]]
        return state.observe(0).text

    assert state.observe(0).actions is None
    wish, _, cap = state.observe(0).text.partition(", and price lower than ")
    assert wish == "Instruction: Find me cordless kettles with color: black | white, and size: 2 l"
    assert cap in ("40.00 dollars", "50.00 dollars", "60.00 dollars")
    assert after("search[zebra, the]") == "Nothing was found." and after("click[back to search]")
    assert after("Search[ kettles ]") == "Results 1 to 1 of 1:\nb000000001: Steel Kettle, $21.00 to $29.00"
    assert after("click[b000000001]").endswith("\ncolor: red, black | white\nsize: 1 l, 2 l, 3 l")
    assert after("click[red]") == "Chosen color: red."
    for section, text in [
        ("description", "All about"),
        ("features", "Light\nStrong"),
        ("reviews", "No reviews"),
    ]:
        assert text in after(f"click[{section}]") and "Chosen color: red." in after("click[< prev]")
    assert after("click[black | white]") and after("click[2 l]")
    assert play(state, "click[buy now]") == [[10]] and state.succeeded(0)


def test_search_gives_the_best_50_by_tens():
    state = start("webshop")
    play(state, "search[caf\u00e9 spoons 59]")
    assert state.observe(0).actions[:2] == ("click[b000000159]", "click[b000000100]")
    play(state, *["click[next >]"] * 4)
    assert state.observe(0).text.startswith("Results 41 to 50 of 50")
    assert state.observe(0).actions[10:] == ("click[< prev]", "click[back to search]")
    with pytest.raises(InvalidMove, match="listed"):
        play(state, "search[kettle]")


@pytest.mark.parametrize(("partial", "reward"), [(False, 0), (True, 5)])
def test_only_a_full_score_is_paid_unless_asked(partial, reward):
    state = start(f"webshop(split='all', goal=6, partial_credit={partial})")
    assert "price" not in state.observe(0).text  # no cap lies above $1,250
    assert play(state, "search[blanket]", "click[b000000002]", "click[buy now]")[-1] == [reward]
    assert state.metrics() == {"score": 0.5} and not state.succeeded(0)


def test_the_shopper_buys_each_of_our_goals_though_two_options_share_a_value():
    assert all(episode(f"webshop(split='all', goal={goal})", ["shopper"]).successes for goal in range(10))


def test_the_splits_divide_the_goals():
    train, test, both = (
        {start(f"webshop(split={split!r})", seed).observe(0).text for seed in range(80)}
        for split in ("train", "test", "all")
    )
    assert (len(train), len(test)) == (8, 2) and train | test == both


def test_goals_are_drawn_evenly():
    drawn = Counter(start("webshop(split='train')", seed).observe(0).text for seed in range(800))
    assert len(drawn) == 8 and all(70 <= count <= 130 for count in drawn.values())  # 100 ± 3 deviations


def test_the_index_is_kept_until_the_files_change(tmp_path, monkeypatch):
    monkeypatch.setenv("WEBSHOP_DATA", str(write_shop(tmp_path)))
    assert WebShop(split="all").goals == 10
    index._open.cache_clear()
    with monkeypatch.context() as patch:
        patch.delattr(index, "read_products")
        assert WebShop(split="all").goals == 10
    write_shop(tmp_path, LISTINGS[1:])
    assert WebShop(split="all").goals == 4


def test_a_damaged_index_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    WebShop()
    index._open.cache_clear()
    os.truncate(next(tmp_path.rglob("products.jsonl")), 100)
    with pytest.raises(MageError, match="delete it"):
        WebShop()


def test_files_as_editors_save_them(tmp_path, monkeypatch):
    monkeypatch.setenv("WEBSHOP_DATA", str(write_shop(tmp_path)))
    text = json.dumps([*LISTINGS, LISTINGS[0]], indent=2, ensure_ascii=False)
    (tmp_path / "items_shuffle_1000.json").write_text(f"\n{text}\n", "utf-8-sig", newline="\r\n")
    assert WebShop(split="all").goals == 10


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no items_shuffle.json or .* setup.sh"),
        ("<html>", "should be JSON"),
        (json.dumps(LISTINGS)[:900], "not whole JSON"),
        (json.dumps([LISTINGS[0], {"asin": "B1"}]), "product 2: the key 'name' is missing"),
        (json.dumps(LISTINGS[2:]), "no product in .* has an instruction"),
    ],
    ids=["missing", "a web page", "cut short", "no name", "no goals"],
)
def test_missing_or_damaged_data_says_what_to_do(content, message, tmp_path, monkeypatch):
    monkeypatch.setenv("WEBSHOP_DATA", str(write_shop(tmp_path)))
    file = tmp_path / "items_shuffle_1000.json"
    file.write_text(content) if content else file.unlink()
    with pytest.raises(MageError, match=message):
        load_game("webshop")


def test_each_of_the_benchmarks_sample_goals_can_be_bought(monkeypatch):
    monkeypatch.setenv("WEBSHOP_DATA", str(samples("webshop")))
    shop = load_game("webshop(split='all')")
    assert shop.goals == 501
    for number in range(shop.goals):
        goal, state = shop.index.goal(number), start(f"webshop(split='all', goal={number})")
        play(state, f"search[{goal.product.title}]", f"click[{goal.product.asin.lower()}]")
        for name, value in goal.options.items():
            play(
                state,
                next(
                    a for a in state.observe(0).actions if a in (f"click[{value}]", f"click[{name}: {value}]")
                ),
            )
        assert play(state, "click[buy now]") == [[10]] and state.metrics() == {"score": 1}


def test_the_picture_marks_what_is_wanted_and_keeps_long_texts_out_of_tiles():
    state = start("webshop(split='all', goal=6)")
    play(state, "search[blanket kettle]")
    picture = state.draw()
    marks = [tile.text for (tile,) in picture.rows]
    assert len(marks) == len(picture.labels) > 1 and marks.count("✓") == 1 == len(marks) - marks.count("✗")
