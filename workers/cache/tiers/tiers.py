"""The KV tiers as the scheduler, the engine and its loop use them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from threading import Event
from time import monotonic

from ...common.protocol.events import CacheEvents, Rates, TierRate, TierStats
from ...common.protocol.requests import Request
from ..cache import Cache
from ..table import BlockTable
from .copying import Copier
from .loader import LoadRequest, PrefixLoader
from .tier import EndedRequest, Tier
from .tier_set import TierSet

_POLL_S = 0.1
_COPY_POLL_S = 0.001  # a copy to the device wakes nobody when it ends, so it is polled often
_CLOSING_PATIENCE_S = 5.0
_NO_RATES = Rates(0.0, 0.0, 0.0, 0.0)


class Tiers:
    """Loads the prefixes of waiting requests from a list of tiers, which starts empty.

    A `key` is any object that stands for one request. `rates` returns the engine's measured step
    costs, by which loading is compared with computing. Only the engine's thread may call this
    class, except for `stats`, `wake` and `interrupt`.
    """

    def __init__(
        self,
        cache: Cache,
        copier: Copier | None = None,
        rates: Callable[[], Rates] = lambda: _NO_RATES,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.cache = cache
        self.moves_pages = copier is not None  # without a copier, no tier can be added
        self.on_wake: Callable[[], None] = lambda: None  # the engine's loop sets this
        self.tier_set = TierSet(cache, copier, clock, self.wake)
        self.loader = PrefixLoader(self.tier_set, rates, self.interrupt)
        # The engine submits every step through this, as a step may overwrite evicted pages.
        self.submit_step = self.tier_set.submit_step
        self._tiers = self.tier_set.tiers
        self._woken = Event()

    def add(self, tier: Tier) -> None:
        """Append a tier that was built with `self.tier_set`. Add the nearest tier first."""
        self.tier_set.add(tier)
        tier.poll()

    @property
    def busy(self) -> bool:
        """Whether `poll` must be called again even if no request is left."""
        return bool(self.loader.transfers) or any(tier.busy for tier in self._tiers.values())

    @property
    def reserved(self) -> int:
        """How many of the available device blocks are promised to requests that are loading."""
        return self.loader.reserved

    @property
    def loading_s(self) -> float:
        """How long the loads that have begun should still take."""
        return sum([transfer.remaining_s for transfer in self.loader.transfers], 0.0)

    @property
    def rates(self) -> Mapping[str, TierRate]:
        """How fast each tier has lately been, nearest first."""
        if not self._tiers:
            return {}
        block_bytes = self.cache.full_attention_groups * self.tier_set.copier.page_bytes[0]
        token_bytes = block_bytes / self.cache.capacity.block_size
        rates = {}
        for name, tier in self._tiers.items():
            meter = self.tier_set.meters[name]
            rates[name] = TierRate(
                latency_s=meter.latency_s,
                token_s=token_bytes * meter.byte_s,
                token_bytes=token_bytes,
                reads_in_place=tier.reads_in_place,
                reads_from_peers=tier.reads_from_peers,
            )
        return rates

    @property
    def stats(self) -> dict[str, TierStats]:
        tiers = self._tiers.copy()  # the engine's thread may be adding one
        return {name: self.tier_set.meters[name].stats(tier.stats) for name, tier in tiers.items()}

    def expect(
        self,
        key: Hashable,
        request: Request,
        table: BlockTable,
        hashes: list[bytes],
        max_blocks: int,
    ) -> int:
        """Register a new request, and return how many blocks it should reuse, up to `max_blocks`.

        `table` and `hashes` are those of its first sequence, and go on growing as it runs.
        """
        return self.loader.add(key, LoadRequest(request, table, hashes, hashes[:max_blocks]))

    def forget(self, key: Hashable) -> None:
        """Unregister a request that has ended and released its blocks."""
        load = self.loader.remove(key)
        prompt_blocks = (len(load.request.prompt) - 1) // self.cache.capacity.block_size
        prompt_blocks = min(prompt_blocks, len(load.all_hashes))
        ended = EndedRequest(load.request, load.all_hashes, load.hashes, prompt_blocks)
        for tier in self._tiers.values():
            tier.on_request_end(ended)

    def must_wait_for_load(self, key: Hashable, hashes: Sequence[bytes], hits: int) -> bool:
        """Return whether a waiting request should wait for a load, and start one if that pays.

        The request may reuse the blocks with these `hashes`, and the device has the first `hits`.
        """
        return self.loader.must_wait_for_load(key, hashes, hits)

    def expected_blocks(self, key: Hashable, hits: int) -> int:
        """Return how many blocks a request will reuse: its `hits`, or more once a load fits."""
        return max(hits, self.loader.requests[key].expected_blocks)

    def loaded_s(self, key: Hashable) -> float:
        """Return how long a request's loads have taken."""
        return self.loader.requests[key].loaded_s

    def release_blocks(self) -> bool:
        """Unpin some device blocks for a running request. Return whether there were any."""
        if any(tier.release_blocks() for tier in self._tiers.values()):
            return True
        return self.loader.stop_newest_transfer()

    def poll(self) -> None:
        """Advance every tier and every load. Call this before each step is scheduled."""
        self.tier_set.poll()
        self.loader.poll()

    def wait(self) -> None:
        """Sleep briefly in place of a step, if the tiers are busy. `interrupt` ends the sleep."""
        if self.busy:
            copying = any(transfer.copying for transfer in self.loader.transfers)
            self._sleep(_COPY_POLL_S if copying else _POLL_S)

    def interrupt(self) -> None:
        """End the current or the next `wait`."""
        self._woken.set()

    def wake(self) -> None:
        """Have `poll` called soon, even if the engine is idle."""
        self.interrupt()
        self.on_wake()

    def drain_events(self) -> dict[str, CacheEvents]:
        """Return what has changed since the last call, for each tier in which anything has."""
        return self.tier_set.drain_events()

    def reset(self, tenant: str | None) -> Future[None]:
        """Remove one tenant's cached pages, or all, from the device and from every tier.

        Running requests keep their blocks. The future is done when the slowest tier has finished.
        """
        for transfer in self.loader.transfers:
            if tenant in (None, transfer.tenant):
                transfer.stop(discard=True)
        return _after_all(self.tier_set.clear(tenant))

    def close(self, flush: bool = True) -> None:
        """Close the tiers. With `flush`, first let them finish writing, unless they stall."""
        previous = 0
        progressed_s = monotonic()
        while flush and (unwritten := sum([tier.unwritten for tier in self._tiers.values()])):
            if unwritten != previous:
                previous = unwritten
                progressed_s = monotonic()
            elif monotonic() - progressed_s > _CLOSING_PATIENCE_S:
                break
            self._sleep(_POLL_S)
            self.tier_set.poll()
        for tier in self._tiers.values():
            tier.close()

    def _sleep(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()


def _after_all(futures: list[Future[None]]) -> Future[None]:
    """Return a future that is done when all of these are, or that fails as one of them did."""
    combined: Future[None] = Future()
    combined.set_running_or_notify_cancel()  # so that it cannot be cancelled

    def await_next(finished: Future[None] | None = None) -> None:
        if finished and (error := finished.exception()):
            combined.set_exception(error)
        elif futures:
            futures.pop().add_done_callback(await_next)
        else:
            combined.set_result(None)

    await_next()
    return combined
