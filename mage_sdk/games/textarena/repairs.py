"""Imports the games of TextArena 0.7.4 that Python cannot parse. Their files stay as they are."""

import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

REPAIRS = {
    "Klondike": {
        'elif self.state.game_state["turn': 'if not self.state.done and self.state.game_state["turn'
    },
}


def import_repaired(name: str, file: Path, repairs: dict[str, str]) -> None:
    source = file.read_text("utf-8")
    for old, new in repairs.items():
        source = source.replace(old, new)
    code = compile(source, file, "exec")
    spec, package = spec_from_file_location(name, file), find_spec(name.rpartition(".")[0])
    assert spec and package
    sys.modules[package.name] = module_from_spec(package)  # not run, as it may import the faulty file
    module = module_from_spec(spec)
    exec(code, vars(module))
    sys.modules[name] = module
