"""Follows a released manual: runs its Python blocks and commands, and loads its TOML blocks.

Tournaments and training runs are cut to their smallest size, and a tiny model replaces each pretrained one.
"""

import re
import shlex
import tomllib
from importlib import import_module
from pathlib import Path

from markdown_it import MarkdownIt

from tests.releases import surface
from tests.support.commands import command, run_script
from tests.support.training import sets

NOT_OURS = re.compile(
    r"(make|pip|export|mv|curl|uvicorn|vllm|(VLLM|BENCHMARK)_\w+=\S+) |.* vllm serve "
    r"|python (-m (benchmarks|experiments|sglang)|convert_hf)"
)
"""Commands of other programs, and of the repository's own tools, which are not installed."""
PARSE_ONLY = re.compile(r"torchrun |--ray HOST|serving\.base_url|^arena check (openspiel|textarena)$")
"""Commands that need a cluster, an inference server or minutes. Other tests run these features."""
SCRIPT_ARGUMENTS = {
    "examples/heed.py": ["--updates=1"],
    "examples/heed_notes.py": ["--matches=40", "--passes=1"],
}


def follow_page(text, program):
    """Follow the blocks of the Markdown `text` in order. Its TOML blocks are configs of `program`."""
    for block in MarkdownIt().parse(text):
        if block.type != "fence":
            continue
        if filename := re.match(r"# ([\w/-]+\.(py|toml))\n", block.content):
            Path(filename[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(filename[1]).write_text(block.content, "utf-8")
        elif block.info == "python":
            Path("block.py").write_text(block.content, "utf-8")
            assert run_script("block.py", []), block.content
        elif block.info == "toml":
            load_toml_block(block.content, program)
        elif block.info == "sh":
            for line in block.content.replace("\\\n", "").splitlines():
                run_line(line)


def load_toml_block(text, program):
    """Validate a config, or a fragment of one, as a config of `program`."""
    settings = tomllib.loads(text)
    required = {} if "games" in settings else {"game": "kuhn"}
    if program == "trainer":
        required |= {"agent": {"model": "any"}}
    import_module(program).Config(**required | settings)


def run_line(line):
    if NOT_OURS.match(line):
        return
    # A synopsis is run without its optional parts, and with the first of its alternatives.
    line = re.sub(r" \[[^]]*\](\.\.\.)?|\.\.\.(\|\S+)?", "", line.partition(" #")[0]).strip()
    words = shlex.split(line, comments=True)
    match words:
        case []:
            pass
        case _ if PARSE_ONLY.search(line):
            program, name, *arguments = words[words.index("trainer") :] if "trainer" in words else words
            surface.parse(surface.commands()[f"{program} {name}"], arguments)
        case ["python", script, *arguments]:
            run_script(script, arguments + SCRIPT_ARGUMENTS.get(script, []))
        case _:
            command(*words, *sets(*get_size_overrides(words)))


def get_size_overrides(words):
    """Return the keys that cut the tournament or the training run of the command `words` short."""
    config = next((Path(word).read_text("utf-8") for word in words if word.endswith(".toml")), "")
    is_paper_recipe = any("examples/paper/" in word for word in words)
    match words:
        case ["arena", "run", *_] if is_paper_recipe:
            return ["matches=1", "defaults.max_tokens=4", "defaults.reflection.max_tokens=4"]
        case ["arena", "run", *_]:
            return [
                "matches=2",
                *["episodes=2", "max_turns=1"] * any("examples/games/" in word for word in words),
            ]
        case ["trainer", "run", *_]:
            keys = ["updates=1", "groups=2", "group_size=2"]
            keys += ["validation.matches=1"] * ("[validation]" in config)
            keys += ["playbook.matches=2"] * ("[playbook]" in config)
            keys += ["population.matches=1"] * ("[population]" in config)
            return (
                keys
                + ["max_turns=2", "agent.max_tokens=4", "agent.reflection.max_tokens=4"] * is_paper_recipe
            )
    return []
