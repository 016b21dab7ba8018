"""Plays matches.

`meta_episode` plans one and plays it, `dealer` starts each episode and `referee` applies the rules to it,
`many` runs thousands at once, and `blocking` does all that without `await`.
"""
