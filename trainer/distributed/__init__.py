"""Shares training over torchrun's ranks: their process `group`, their `weights`, and their `errors`."""
