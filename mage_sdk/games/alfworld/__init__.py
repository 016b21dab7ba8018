"""ALFWorld's household tasks, on TextWorld's PDDL engine.

`game` offers `AlfWorld`. `engine` runs TextWorld in processes of its own, and `workers` talks to them.
"""
