"""Checks that a game keeps the protocol (`games`), and that a log follows the rules (`logs`)."""
