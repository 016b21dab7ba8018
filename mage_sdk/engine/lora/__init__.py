"""Reads and writes LoRA adapters, and applies any of them to any tokens of a pass.

`adapter` offers `Adapter`, `read_adapter` and `write_adapter`. `projections` offers `Projections`, which adds
adapters to a model's linear layers without merging them.
"""
