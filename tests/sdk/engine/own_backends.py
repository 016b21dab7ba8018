"""Backends as a user would write them."""

from mage_sdk.engine.backends.rows import RowBackend


class Eager(RowBackend):
    attention = "eager"

    def why_not(self, config, context):
        return "its scores would not fit in memory" if context > 4096 else None


class Rounded(RowBackend):
    def __init__(self, bits=8):
        self.bits = bits

    def prepare(self, model):
        for weight in model.parameters():
            step = weight.abs().max() / 2 ** (self.bits - 1)
            weight.copy_((weight / step).round() * step)
