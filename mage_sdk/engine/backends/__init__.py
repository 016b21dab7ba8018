"""A backend decides how one kind of model on one kind of device is evaluated.

`base` offers `Backend`, and the `Runner` that generates replies on one. `tree` batches requests over a shared
KV cache. `padded` batches them side by side, for models with recurrent layers. `rows` evaluates one sequence
at a time, serves any architecture, and is the class that users extend. `trial` tells which of them can serve
a model, and the other modules are parts of the first two.
"""
