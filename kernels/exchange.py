"""How the ranks of a tensor parallel worker share out a width, and join their parts again."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Rank:
    index: int = 0
    size: int = 1  # of its group

    def share(self, count: int) -> range:
        """Shares differ in length by at most one. Of too few, neighbours get the same."""
        first = count * self.index // self.size
        return range(first, max(first + 1, count * (self.index + 1) // self.size))

    def can_share(self, heads: int, groups: int) -> bool:
        """Whether every rank gets as many heads, which are whole groups or lie in one."""
        return heads % self.size == 0 and 0 in (groups % self.size, self.size % groups)

    def columns(self, x: Tensor) -> Tensor:
        share = self.share(x.shape[1])
        return x[:, share.start : share.stop]


class Exchange(ABC):
    """Operations like those of `Kernels`, which all ranks launch in the same order."""

    rank: Rank

    @abstractmethod
    def gather(self, own: Tensor, out: Tensor) -> None:
        """Fill `out` with each rank's share of its columns. `own` may be this rank's, in place."""

    @abstractmethod
    def merge(self, x: Tensor) -> None:
        """In place, add up the ranks' `x`. Only one has anything but zeros in a row."""

    @abstractmethod
    def abandon(self) -> None:
        """From any thread: stop waiting for the others. Later operations give any values."""
