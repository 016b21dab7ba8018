"""Sokoban on generated levels. `game` offers `Sokoban`, and `rooms` makes and solves the levels."""
