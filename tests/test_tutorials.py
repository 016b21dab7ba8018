"""Every tutorial runs as it is written, and shows what it says. A tiny model stands in for SmolLM2.

A page's blocks run in order, in a folder that holds a copy of `examples/`:

- A `python` or `toml` block begins with a comment that names a file, and is saved as that file.
- Each line of a `sh` block is `arena ...`, `trainer ...` or `python FILE ...`, and must succeed.
  `pip install ...` is skipped.
- A `text` block is sample output.

Anything else fails.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from arena import load_run, rate
from tests.support.commands import ROOT, command, run_script
from tests.support.tiny import SMOLLM

pytestmark = pytest.mark.slow

TUTORIALS = {page.stem: page for page in sorted((ROOT / "docs/tutorials").glob("*.md"))}


@pytest.fixture(autouse=True)
def checkout(tiny, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (tmp_path / "examples").rglob("*.*"):
        path.write_text(path.read_text("utf-8").replace(SMOLLM, tiny), "utf-8")
    monkeypatch.chdir(tmp_path)


def follow(page):
    """Do what the Markdown in `page` says, and return all that its commands printed."""
    printed = ""
    for block in MarkdownIt().parse(page):
        if block.type not in ("fence", "code_block") or block.info == "text":
            continue
        if block.info == "sh":
            printed += "".join(map(run_line, block.content.replace("\\\n", "").splitlines()))
        elif block.info in ("python", "toml") and (name := re.match(r"# ([\w/-]+\.\w+)\n", block.content)):
            Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name[1]).write_text(block.content, "utf-8")
        else:
            pytest.fail(f"cannot follow this block:\n{block.content}")
    return printed


def run_line(line):
    outside_quotes = re.sub(r"'[^']*'|\"[^\"$`]*\"|(^|\s)#.*", "", line)
    if re.search(r"[|&;<>()$`*#]", outside_quotes):
        pytest.fail(f"cannot follow this line without a shell: {line}")
    match shlex.split(line, comments=True):
        case [] | ["pip", "install", *_]:
            return ""
        case ["arena" | "trainer" as program, *arguments]:
            return command(program, *arguments)[0]
        case ["python", file, *arguments] if Path(file).is_file():
            return run_script(file, arguments)
    pytest.fail(f"cannot follow this line: {line}")


def standings(folder):
    return {player.name: player for player in rate(load_run(folder)).players}


def bots_and_a_model_are_rated(printed):
    bots, smol = standings("runs/bots"), standings("runs/smol")["smol"]
    assert bots["nash"].elo_interval[0] > bots["random"].elo_interval[1]
    assert (smol.matches, smol.invalid_rate) == (80, 0)
    assert Path("runs/smol/report.html").is_file()


def the_last_hand_beats_the_control(printed):
    players = standings("runs/adapt-rated")
    trained, control = players["trained"].reward_intervals, players["trained (no memory)"].reward_intervals
    assert trained[-1][0] > max(control[-1][1], 0.125)
    assert trained[0][0] < control[0][1] and control[0][0] < trained[0][1]
    rated, *updates = (
        {transcript.deal for transcript in load_run(folder).transcripts()}
        for folder in ["runs/adapt-rated", *Path("runs/adapt/updates").iterdir()]
    )
    assert updates and rated.isdisjoint(set.union(*updates))


def the_scout_finds_the_habit(printed):
    players = standings("runs/penalty")
    assert players["scout"].gain_interval[0] > players["random"].gain_interval[1]
    assert players["scout"].rank_range == (1, 1)
    assert Path("runs/keeper/adapter/adapter_model.safetensors").is_file()


def the_seller_remembers_a_visit(printed):
    first, _, shown = printed.split("\n", 2)
    outcome = first.removeprefix("ada: ")
    assert shown.index(outcome) < shown.rindex("How much is the red one?")
    assert len(load_run("runs/visits").rows()) == 3
    assert Path("runs/seller/adapter/adapter_model.safetensors").is_file()


CLAIMS = {
    "first-tournament": bots_and_a_model_are_rated,
    "train-an-agent": the_last_hand_beats_the_control,
    "your-own-game": the_scout_finds_the_habit,
    "in-your-application": the_seller_remembers_a_visit,
}


@pytest.mark.parametrize("name", sorted({*TUTORIALS, *CLAIMS}))
def test_a_tutorial(name, tiny):
    printed = follow(TUTORIALS[name].read_text("utf-8").replace(SMOLLM, tiny))
    assert printed
    if name in CLAIMS:
        CLAIMS[name](printed)


@pytest.mark.parametrize(
    "page",
    [
        "```python\nprint(1)\n```",
        "```toml\n# not a file's name\n```",
        "```bash\narena list\n```",
        "```\narena list\n```",
        "    arena list",
        "```sh\nmake demo\n```",
        "```sh\npython -m arena list\n```",
        "```sh\npip install . && arena list\n```",
    ],
)
def test_what_cannot_be_followed_fails(page):
    with pytest.raises(pytest.fail.Exception, match="cannot follow"):
        follow(page)


@pytest.mark.parametrize("line", ["arena rate nowhere", "python fails.py"])
def test_a_command_that_fails_is_noticed(line):
    with pytest.raises(AssertionError):
        follow(f"```python\n# fails.py\nraise SystemExit(1)\n```\n```sh\n{line}\n```")
