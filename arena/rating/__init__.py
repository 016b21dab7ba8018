"""Rates players from their logs. It offers `rate`, `elo_history` and `fit_ratings`.

`results` reads the logs, or `outcome_files`, into columns, `comparisons` turns those into outcomes, and `fit`
fits Elo to them. `payoffs` compares players in single-player and general-sum games. For a run with `until`,
`sequential` does the fit, and `questions` says who must play on. `ranking` names the best player, unless the
matches of `failures` could change it. `standings` and `splits` sum up each player, `cycles` finds what Elo
hides, `cautions` words the warnings, and `leaderboard` puts every figure together.
"""
