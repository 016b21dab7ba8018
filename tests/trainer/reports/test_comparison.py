"""A report of several training runs, in a real browser."""

import json

import pytest

from tests.support.browser import DEVICES, fits_the_screen, on_each_device, saved_rows, visit
from trainer import Config
from trainer.reports.report import write_report
from trainer.store.manifest import Manifest

pytestmark = pytest.mark.slow


def trained(folder, entropies, game="kuhn", model="/home/jo/models/small", weights="w", **settings):
    config = Config(game=game, agent={"model": model}, **settings).model_dump(mode="json")
    manifest = Manifest(command="run", config=config, base_policy=weights, opponents={}, versions={})
    folder.mkdir()
    (folder / "training.json").write_text(manifest.model_dump_json())
    lines = (json.dumps({"update": n, "entropy": value}) + "\n" for n, value in enumerate(entropies, start=1))
    (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


def differences(page):
    rows = page.get_by_role("region", name="What differs").locator("tbody tr").all()
    return {key: values for key, *values in (row.locator("bdi").all_inner_texts() for row in rows)}


def lines(page):
    return [chart.locator(".legend bdi").all_inner_texts() for chart in page.locator(".chart").all()]


@on_each_device
def test_seeds_are_averaged_settings_are_compared_and_games_are_kept_apart(browser, tmp_path, device):
    folders = [
        trained(tmp_path / "a", [1, 2, 9], seed=1),
        trained(tmp_path / "b", [3, 8], seed=2, model="/mnt/copy/small"),
        trained(tmp_path / "fast", [5, 5], seed=1, optimizer={"learning_rate": 0.5}),
        trained(tmp_path / "leduc", [70, 80], game="leduc", seed=3),
    ]
    usual = str(Config(game="kuhn", agent={"model": "m"}).optimizer.rates.at(0))
    with visit(browser, write_report(folders), **device) as page:
        assert differences(page) == {
            "game": ["kuhn", "kuhn", "kuhn", "leduc"],
            "seed": ["1", "2", "1", "3"],
            "optimizer.learning_rate": [usual, usual, "0.5", usual],
        }
        assert page.locator(".chapter").all_inner_texts() == ["kuhn", "leduc"]
        assert lines(page) == [["mean of a, b (band: min to max of 2 seeds)", "fast"], ["leduc"]]
        page.locator(".band").wait_for(state="attached")
        assert "ends at update 2, since b" in page.inner_text(".warning") and fits_the_screen(page)
        points = [list(row.values())[1:] for row in saved_rows(page, "Entropy")]
        assert points[:2] == [["1", "2", "1", "3"], ["2", "5", "2", "8"]] and len(points) == 4


def test_only_other_seeds_of_the_same_weights_and_settings_are_averaged(browser, tmp_path):
    folders = [
        trained(tmp_path / "a", [1], seed=1),
        trained(tmp_path / "again", [1], seed=1),
        trained(tmp_path / "large", [1], seed=2, model="/home/jo/other/small", weights="other"),
        trained(tmp_path / "kl", [1], seed=3, loss={"kl": 0.25}),
        trained(tmp_path / "saved", [1], seed=4, checkpoint_every=7),
    ]
    with visit(browser, path := write_report(folders)) as page:
        assert lines(page) == [["mean of a, saved (band: min to max of 2 seeds)", "again", "large", "kl"]]
        assert differences(page)["agent.policy"] == ["w", "w", "other", "w", "w"]
    assert "/home/jo" not in path.read_text()


def test_a_setting_within_a_table_that_the_first_run_lacks_is_compared(browser, tmp_path):
    tables = {"a": None, "b": {"every": 2}, "c": {"every": 3}}
    folders = [trained(tmp_path / name, [1], snapshots=table) for name, table in tables.items()]
    with visit(browser, write_report(folders)) as page:
        assert [text.split(",")[0] for text in differences(page)["snapshots"]] == [
            "not set",
            "every = 2",
            "every = 3",
        ]
    with visit(browser, write_report(folders[::-1])) as page:
        assert differences(page)["snapshots.every"] == ["3", "2", "not set"]


def test_other_opponents_are_one_row_that_names_them_all(browser, tmp_path):
    panels = {"a": ("nash", "random"), "b": ("random", "aggressive", "conservative"), "c": ("nash", "random")}
    folders = [
        trained(tmp_path / run, [1], opponents={name: {"bot": name} for name in names})
        for run, names in panels.items()
    ]
    with visit(browser, write_report(folders)) as page:
        assert differences(page) == {"opponents": [", ".join(names) for names in panels.values()]}


def test_on_a_phone_short_texts_leave_room_for_the_figures(browser, tmp_path):
    with visit(browser, write_report([trained(tmp_path / "a", [1])]), **DEVICES["phone"]) as page:
        name, method = page.get_by_role("region", name="Runs").locator("tbody tr > *").all()[:2]
        assert name.bounding_box()["width"] + method.bounding_box()["width"] < 180


def test_a_band_over_seeds_is_not_labelled_as_an_interval(browser, tmp_path):
    directories = [trained(tmp_path / str(seed), [1], seed=seed) for seed in (1, 2)]
    for reward, directory in enumerate(directories):
        line = {"update": 1, "reward_by_episode": [reward], "reward_intervals": [[-9, 9]]}
        (directory / "validation.jsonl").write_text(json.dumps(line) + "\n")
    with visit(browser, write_report(directories)) as page:
        assert "95%" not in page.locator(".chart", has_text="Validation").inner_text()
        (row,) = saved_rows(page, "Validation")
        assert list(row.values()) == ["episode 1 (band: min to max of 2 seeds)", "1", "0.5", "0", "1"]
