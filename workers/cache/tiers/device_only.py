"""What a scheduler and its loop ask of the tiers, as answered for a cache that has none."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import TypeVar

from ...common.protocol.events import CacheEvents, TierRate, TierStats
from ...common.protocol.requests import Request
from ..cache import Cache
from ..table import BlockTable

Step = TypeVar("Step")
Result = TypeVar("Result")


class DeviceOnly:
    """A key names a request."""

    moves_pages = False

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.on_wake: Callable[[], None] = lambda: None

    @property
    def busy(self) -> bool:
        """Whether to poll again, even if no request is left."""
        return False

    @property
    def reserved(self) -> int:
        """Available blocks that admission must leave alone."""
        return 0

    @property
    def loading_s(self) -> float:
        return 0.0

    @property
    def rates(self) -> Mapping[str, TierRate]:
        return {}

    @property
    def stats(self) -> dict[str, TierStats]:
        return {}

    def expect(
        self, key: Hashable, request: Request, table: BlockTable, hashes: list[bytes], most: int
    ) -> int:
        """Tell of a request, and of its first sequence's table and hashes, which go on growing.

        Return how many blocks it should reuse, of the `most` that it may.
        """
        return table.match(hashes[:most])

    def forget(self, key: Hashable) -> None:
        """The request has ended, and released its blocks."""

    def loaded_s(self, key: Hashable) -> float:
        """How long the request's loads have taken."""
        return 0.0

    def holds_back(self, key: Hashable, hashes: Sequence[bytes], hits: int) -> bool:
        """Whether a request that the device has `hits` blocks for should wait for more."""
        return False

    def expected_blocks(self, key: Hashable, hits: int) -> int:
        """Those hits, or what the request can load once it has room."""
        return hits

    def give_way(self) -> bool:
        """A running request lacks blocks. Let go of some, and say whether there were any."""
        return False

    def poll(self) -> None:
        """Before a step is scheduled."""

    def save_evicted(self) -> None:
        """Before a step is submitted."""

    def submit_step(self, submit: Callable[[Step], Result], step: Step) -> Result:
        """Return `submit(step)`, once the evicted blocks that the step overwrites are safe."""
        self.save_evicted()
        return submit(step)

    def wait(self) -> None:
        """In place of a step, when there was none to run. It ends soon, or at `interrupt`."""

    def interrupt(self) -> None:
        """From any thread."""

    def drain_events(self) -> dict[str, CacheEvents]:
        return {}

    def reset(self, tenant: str | None) -> Future[None]:
        """Forget one tenant's blocks, or all. Running requests keep theirs."""
        self.cache.clear(tenant)
        cleared: Future[None] = Future()
        cleared.set_result(None)
        return cleared

    def close(self, flush: bool = True) -> None:
        """To `flush` is to finish writing to the disk, unless it has stalled."""
