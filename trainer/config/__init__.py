"""Says what a training run is. A `recipe` says how to learn, and a `run` adds what to play."""
