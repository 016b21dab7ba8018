"""Stores runs.

`folder` reads a run folder, `writer` starts or resumes one, and `recorder` writes an application's episodes
as one. `identity` decides whether two players, games or runs are the same.
"""
