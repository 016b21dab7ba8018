"""What `trainer run` prints for each update."""

import json

from tests.support.browser import NASTY
from trainer.reports.terminal import Summaries


def line(update):
    return {"update": update, "reward_by_episode": [update, -update]}


def test_rewards_are_means_of_the_last_ten_updates_also_after_a_resume(tmp_path):
    unbroken = Summaries(tmp_path)
    shown = [unbroken.add(line(update)) for update in range(1, 13)]
    assert shown[0] == "update   1  rewards +1.00 -1.00  0.0 s"
    assert shown[1].endswith("over the last 10 updates.\nupdate   2  rewards +1.50 -1.50  0.0 s")
    assert shown[11] == "update  12  rewards +7.50 -7.50  0.0 s"
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line(n)) + "\n" for n in range(1, 13)))
    assert Summaries(tmp_path).add(line(12)).endswith("\n" + shown[11])


def test_a_validation_names_the_hardest_opponents_as_text(tmp_path):
    names = ["two\nlines", *NASTY, "easiest"]
    validation = {
        "reward_by_episode": [0.1, 0.3],
        "over_control": {"last": 0.2, "last_interval": [0.1, 0.3]},
        "exploitability": 0.0625,
        "by_opponent": {name: {"last": n} for n, name in reversed(list(enumerate(names)))},
        "by_seat": {"1": {"last": 0.25}, "2": {"last": 0.35}},
    }
    _, totals, splits = Summaries(tmp_path).add({"update": 1, "validation": validation}).split("\n")
    assert totals == "  validation +0.10 +0.30  over no memory +0.20 [+0.10, +0.30]  exploitability 0.062"
    assert splits.startswith("    last episode: two\\nlines +0.00, ") and "\x1b" not in splits
    assert splits.endswith(" +5.00 and 2 easier; seat 1 +0.25, seat 2 +0.35")


def test_a_methods_own_metric_may_have_one_of_our_newer_names(tmp_path):
    assert Summaries(tmp_path).add({"update": 1, "by_game": {"kuhn": 0.5}}).startswith("update   1")
