"""Writes a trained agent as one plain model, with a model card.

It offers `export`, in the file of that name. `merging` writes the weights, and `model_card` the README.
"""
