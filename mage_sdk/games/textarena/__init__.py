"""Adapts TextArena's games. `game` offers `TextArenaGame`.

`catalogue` finds a game, `env` isolates it, `workarounds` mends its play, and `repairs` mends its source.
"""
