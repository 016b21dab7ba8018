"""A small house and a small shop in the benchmarks' formats. They are model-written."""

import json
from pathlib import Path

import pytest

from tests.support.commands import ROOT

DOMAIN = """
(define (domain house)
 (:requirements :adl)
 (:types agent spot furniture thing)
 (:predicates (near ?a - agent ?s - spot) (stands ?r - furniture ?s - spot) (lies ?o - thing ?r - furniture)
              (carries ?a - agent ?o - thing) (laden ?a - agent))
 (:action GotoLocation :parameters (?a - agent ?old - spot ?new - spot ?r - furniture)
  :precondition (and (near ?a ?old) (stands ?r ?new) (not (near ?a ?new)))
  :effect (and (not (near ?a ?old)) (near ?a ?new)))
 (:action lift :parameters (?a - agent ?s - spot ?o - thing ?r - furniture)
  :precondition (and (near ?a ?s) (stands ?r ?s) (lies ?o ?r) (not (laden ?a)))
  :effect (and (not (lies ?o ?r)) (carries ?a ?o) (laden ?a)))
 (:action drop :parameters (?a - agent ?s - spot ?o - thing ?r - furniture)
  :precondition (and (near ?a ?s) (stands ?r ?s) (carries ?a ?o))
  :effect (and (lies ?o ?r) (not (carries ?a ?o)) (not (laden ?a)))))
"""
PROBLEM = """
(define (problem errand) (:domain house)
 (:objects me - agent door west east wall - spot mug_bar_a pen_bar_a - thing
           shelf_bar_a shelf_bar_b sink_bar_a_bar_sinkbasin - furniture)
 (:init (near me door) (stands shelf_bar_a west) (stands shelf_bar_b east)
        (stands sink_bar_a_bar_sinkbasin wall)
        (lies mug_bar_a shelf_bar_a) (lies pen_bar_a shelf_bar_b))
 (:goal (lies THING_bar_a sink_bar_a_bar_sinkbasin)))
"""
TEXTS = {
    "intro": [{"rhs": "-= A house =-\n\nPut the THING in the sink."}],
    "list_empty": [{"rhs": "nothing"}],
    "list_last_separator": [{"rhs": " and "}],
    "arrived": [{"rhs": "The {r.name} holds [{o.name | lies(o:thing, r:furniture)}]."}],
    "lifted": [{"rhs": "You lift the {o.name}."}],
    "dropped": [{"rhs": "You drop the {o.name}."}],
}
GRAMMAR = f'''
grammar :: """{json.dumps(TEXTS)}""";
action GotoLocation {{ template :: "go to {{r}}"; feedback :: "#arrived#"; }}
action lift {{ template :: "take {{o}} from {{r}}"; feedback :: "#lifted#"; }}
action drop {{ template :: "move {{o}} to {{r}}"; feedback :: "#dropped#"; }}
'''


def write_task(root, split, name, thing, **changes):
    file = root / "json_2.1.1" / split / name / "trial_1" / "game.tw-pddl"
    file.parent.mkdir(parents=True)
    task = {"pddl_domain": DOMAIN, "pddl_problem": PROBLEM, "grammar": GRAMMAR, "solvable": True} | changes
    file.write_text(json.dumps(task).replace("THING", thing))
    return file


def write_house(root):
    for split, things in {"train": ["mug", "pen"], "valid_seen": ["mug"], "valid_unseen": ["pen"]}.items():
        for thing in things:
            write_task(root, split, f"carry-{thing}", thing)
    return root


def listing(asin, name, pricing="$15.00", **options):
    return {
        "asin": asin,
        "name": name,
        "full_description": f"All about the {name}.",
        "small_description": ["Light", "Strong"],
        "pricing": pricing,
        "customization_options": {key: [{"value": v} for v in values] for key, values in options.items()}
        or "",
        "query": name.split()[-1],
        "product_category": "Home \u203a Things",
    }


LISTINGS = [
    listing(
        "B000000001", "Steel Kettle", "$21.00$29.00", Color=["Red", "Black/White"], Size=["1 l", "2 l", "3 l"]
    ),
    listing("B000000002", "Wool Blanket", "$1,250.00", Width=["2", "3"], Length=["2", "4"]),
    *(listing(f"B0000001{number:02}", f"Caf\u00e9 Spoon {number}") for number in range(60)),
]
NOTES = {
    asin: {"attributes": [wish], "instruction": f"Find me {wish} {what}", "instruction_attributes": [wish]}
    for asin, wish, what in [("B000000001", "cordless", "kettles"), ("B000000002", "hand made", "blankets")]
}


def write_shop(root, listings=LISTINGS):
    root.mkdir(exist_ok=True)
    (root / "items_shuffle_1000.json").write_text(json.dumps(listings, ensure_ascii=False), "utf-8")
    (root / "items_ins_v2_1000.json").write_text(json.dumps(NOTES))
    return root


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    return write_shop(write_house(tmp_path_factory.mktemp("t\u00e2ches et donn\u00e9es")))


@pytest.fixture
def tasks(task_folder, monkeypatch):
    """Points both benchmarks, and the cache, at our own tasks."""
    for variable in ("ALFWORLD_DATA", "WEBSHOP_DATA", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(task_folder))
    return task_folder


def samples(name) -> Path:
    if not (folder := ROOT.parent / "shared" / "data" / name).is_dir():
        pytest.skip(f"the benchmark's own samples are not at {folder}")
    return folder
