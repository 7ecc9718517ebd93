"""How tensor parallel ranks shard a dimension, and the collectives that join their shards."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Rank:
    """One member of a tensor parallel group. The default is a worker with a single rank."""

    index: int = 0
    size: int = 1  # the number of ranks in the group
    # Whether a sum may be split among the ranks. That saves collectives, and changes its last bits.
    splits_sums: bool = False

    def shard(self, count: int) -> range:
        """Return the indices below `count` that this rank holds.

        Shards differ in length by at most one. If there are fewer items than ranks, neighbouring
        ranks hold the same item.
        """
        first = count * self.index // self.size
        return range(first, max(first + 1, count * (self.index + 1) // self.size))

    def can_shard(self, heads: int, groups: int) -> bool:
        """Whether `heads` divide evenly, with each rank holding whole groups or part of one."""
        if heads % self.size:
            return False
        return groups % self.size == 0 or self.size % groups == 0

    def columns(self, x: Tensor) -> Tensor:
        """Return a view of this rank's shard of the columns of `x`."""
        shard = self.shard(x.shape[1])
        return x[:, shard.start : shard.stop]


class Exchange(ABC):
    """The collectives of one rank. All ranks must launch them in the same order.

    Like the operations of `Kernels`, they can be recorded and replayed.
    """

    rank: Rank

    @abstractmethod
    def gather(self, local: Tensor, out: Tensor) -> None:
        """All-gather: fill `out` with every rank's shard of its columns.

        `local` is this rank's shard, and may be the matching view of `out`.
        """

    @abstractmethod
    def merge(self, x: Tensor) -> None:
        """All-reduce: sum the ranks' `x` in place.

        Unless the ranks split sums, only one rank may have values other than zero in each row, so
        that the order of the sum changes no bit.
        """

    @abstractmethod
    def abandon(self) -> None:
        """Stop waiting for the other ranks. Later collectives give undefined values.

        Any thread may call this.
        """
