"""A model turns a `Request` into a `Reply`.

`protocol` offers `Model`, which says what one must do. `local` offers `LocalModel`, `served/` offers
`ServedModel`, and `function` offers `FunctionModel`. None of the four imports another.
"""
