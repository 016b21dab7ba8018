"""Lets only the first of torchrun's ranks that fails report its error."""

import os
from datetime import timedelta
from time import sleep

from trainer.distributed.ranks import rank_and_size

LONGEST_WAIT = timedelta(seconds=30)


def end_unless_first_to_fail() -> None:
    """Return if this rank is the first to fail. Any other has the same error, or one that follows from it."""
    if rank_and_size()[1] > 1 and _failures_so_far() > 1:
        # torchrun ends all ranks once one has ended, so this one must outlive the first one's report.
        sleep(LONGEST_WAIT.total_seconds())
        raise SystemExit(1)


def _failures_so_far() -> int:
    """Count this rank's failure in torchrun's store, which works even if the ranks have not yet connected."""
    import torch.distributed as dist

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        store = dist.TCPStore(*address, timeout=LONGEST_WAIT)  # type: ignore[attr-defined]
        return store.add(f"mage-sdk/failures/{os.environ['TORCHELASTIC_RESTART_COUNT']}", 1)
    except dist.DistError:  # its machine has gone, and an error is better said twice than never
        return 1
