"""An exchange over `torch.distributed`: NCCL between GPUs, and gloo between machines."""

from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .exchange import Exchange, Rank
from .interface import Kernels


class DistributedExchange(Exchange):
    """Runs each collective through `Kernels.call`, so that recordings and graphs include it."""

    def __init__(self, group: ProcessGroup, kernels: Kernels, splits_sums: bool = False) -> None:
        self.rank = Rank(group.rank(), group.size(), splits_sums)
        self._group = group
        self._call = kernels.call
        self._release_recordings = kernels.release_recordings

    def gather(self, local: Tensor, out: Tensor) -> None:
        self._call(partial(self._gather, local, out))

    def merge(self, x: Tensor) -> None:
        self._call(lambda: self._group.allreduce([x]).wait())

    def abandon(self) -> None:
        self._release_recordings()  # NCCL's abort waits for every graph that holds a collective.
        self._group.abort()

    def _gather(self, local: Tensor, out: Tensor) -> None:
        """All-gather the shards, padded to one width since the collective needs equal sizes."""
        rows, width = out.shape
        size = self.rank.size
        widest = -(-width // size)
        sent = torch.nn.functional.pad(local, (0, 1)) if local.shape[1] < widest else local
        parts = out.new_empty(size, rows, widest)
        self._group._allgather_base(parts.flatten(0, 1), sent.contiguous()).wait()
        if width % size == 0:
            out.unflatten(1, (size, widest)).copy_(parts.transpose(0, 1))
            return
        for index, part in enumerate(parts):
            columns = Rank(index, size).columns(out)
            columns.copy_(part[:, : columns.shape[1]])
