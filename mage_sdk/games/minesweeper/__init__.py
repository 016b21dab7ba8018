"""Minesweeper on generated boards. `game` offers `Minesweeper`, and `field` makes and analyses the boards."""
