"""Says what a tournament is.

`file` reads TOML and `--set`, `tournament` and `player` hold the keys, and `schedule` lists the matches.
"""
