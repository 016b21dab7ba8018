"""Repeated rock-paper-scissors: the `game` with its simple bots, a `generated` family, and `roshambo`."""
