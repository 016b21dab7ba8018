"""WebShop, run in this process. `game` offers `WebShop`, which the other files serve."""
