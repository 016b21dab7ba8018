"""A script for torchrun: the `trainer` commands in a JSON file, so that one start serves them all."""

import json
import sys
from pathlib import Path

from trainer.cli import main

for arguments in json.loads(Path(sys.argv[1]).read_text()):
    sys.argv = ["trainer", *arguments]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise
