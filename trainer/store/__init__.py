"""Stores a training run: its `folder`, its `checkpoints` and its `metrics`.

A resume checks the newest checkpoint's `integrity` and the config's `changes`, and may `rewind` to an older
checkpoint. `disk` words the error of a full disk.
"""
