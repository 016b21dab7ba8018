"""The ranks that learn together, and what they exchange. A process on its own is a group of one."""

import atexit
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pickle import PicklingError
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from mage_sdk import MageError
from trainer.distributed.ranks import rank_and_size

LONGEST_WAIT = timedelta(days=7)
"""The others wait through all of the first one's play. A death is noticed at once, by torchrun."""
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe")


@dataclass(frozen=True)
class ProcessGroup:
    """This rank's view of the group. Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of_this_process(cls) -> Self:
        return cls(*rank_and_size())

    def broadcast(self, message: object) -> None:
        """Send `message` from rank 0 to every other rank."""
        try:
            if self.size > 1:
                dist.broadcast_object_list([message], src=0, group=_message_group())
        except (PicklingError, AttributeError, TypeError) as error:
            raise MageError(f"under torchrun, define each loss term at the top of a file: {error}") from None

    def receive(self) -> Any:
        """Wait for rank 0's next broadcast, and return it."""
        messages = [None]
        dist.broadcast_object_list(messages, src=0, group=_message_group())
        return messages[0]

    def gather[Item](self, own: Item) -> list[Item]:
        """Return what each rank gave, in the order of the ranks."""
        everyones = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(everyones, own, group=_message_group())
        return everyones

    def share[Item](self, items: Sequence[Item], cost: Callable[[Item], int]) -> list[Item]:
        """Split `items` over the ranks so that their costs are even, and return this rank's share."""
        loads, costs, own = [0] * self.size, list(map(cost, items)), []
        for index in sorted(range(len(items)), key=costs.__getitem__, reverse=True):
            rank = loads.index(min(loads))
            loads[rank] += costs[index]
            if rank == self.rank:
                own.append(index)
        return [items[index] for index in sorted(own)]

    def all_reduce_gradients(self, weights: Sequence[Tensor]) -> None:
        """Sum the gradients over the ranks. A weight that none used keeps none, and so takes no step."""
        if self.size == 1:
            return
        used = zip(*self.gather([weight.grad is not None for weight in weights]), strict=True)
        sums = []
        for weight, users in zip(weights, used, strict=True):
            if any(users):
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                sums.append(dist.all_reduce(weight.grad, async_op=True))
        for pending in sums:
            pending.wait()

    def take_device(self, name: str) -> None:
        """Make `name` mean a GPU of this process's own, on this thread."""
        if self.size == 1 or name == "cpu":
            return
        if name not in ("auto", "cuda") or (name == "auto" and torch.backends.mps.is_available()):
            raise MageError("agent.device: under torchrun, give 'cpu', or 'cuda' for a GPU each")
        if gpus := torch.cuda.device_count():
            if (processes := int(os.environ["LOCAL_WORLD_SIZE"])) > gpus:
                raise MageError(f"{processes} processes need a GPU each, and this machine has {gpus}")
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


@cache
def _message_group() -> dist.ProcessGroup:
    """Return the connections that carry one command's messages.

    A gloo thread that still holds a message when Python exits aborts the process. Only freeing its group
    waits for it, and torch's own modules keep the default group alive, so messages have a group apart.
    """
    group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
    assert isinstance(group, dist.ProcessGroup)  # every rank is a member
    return group


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Connect to the other ranks. The connections stay open, as torchrun's rendezvous serves only once."""
    if not dist.is_initialized():
        if os.environ["MASTER_ADDR"] in ("127.0.0.1", "localhost"):  # gloo would listen on the host's name
            for _, interface in socket.if_nameindex():
                if interface in ("lo", "lo0"):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=LONGEST_WAIT)
        atexit.register(dist.destroy_process_group)
    group = ProcessGroup.of_this_process()
    try:
        _message_group()
        yield group
    except BaseException as error:
        atexit.unregister(dist.destroy_process_group)  # it may wait for processes that wait for this one
        if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            raise MageError(f"process {group.rank} stops, because another has ended") from None
        raise
    dist.destroy_process_group(_message_group())
    _message_group.cache_clear()
