"""Which of torchrun's processes this is. It imports no torch."""

import os


def rank_and_size() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    # Schedulers set RANK and WORLD_SIZE for jobs of other kinds too, so only torchrun's count.
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
