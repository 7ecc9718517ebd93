"""A worker's tiers, as its scheduler, its loop and its peers use them."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from threading import Event
from time import monotonic
from typing import NamedTuple

from ...common.protocol.events import DISK, HOST, PEER, CacheEvents, Rates, TierRate, TierStats
from ...common.protocol.peers import Peer, Prefix
from ...common.protocol.requests import Request
from ..cache import Cache
from ..pool import Page
from ..table import BlockTable
from .copying import Copier, Read, Source
from .device_only import DeviceOnly
from .disk.tier import DiskStore
from .hand_over import HandOver
from .loader import LoadRequest, PrefixLoader
from .meter import Speed, TierMeter
from .recent import RecentPrefixes
from .tier_set import Pins, TierSet

LEASE_S = 10.0  # how long a prefill's blocks wait for the worker that should fetch them
HOST_SPEED = Speed(0.0, 5e9)  # until it is measured
_POLL_S, _COPY_POLL_S = 0.1, 0.001
_CLOSING_PATIENCE_S = 5.0
_HAND_OVER_SHARE = 0.25  # of the device's idle blocks, a draining peer's may displace so many


class _Lease(NamedTuple):
    pins: Pins
    ends_at_s: float


class Tiers(DeviceOnly):
    """Only the engine's thread may call it, but for `stats`, `wake` and `interrupt`."""

    moves_pages = True

    def __init__(
        self,
        cache: Cache,
        copier: Copier,
        rates: Callable[[], Rates],
        host_bytes: int = 0,
        store: DiskStore | None = None,
        *,
        host_speed: Speed = HOST_SPEED,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        super().__init__(cache)
        self.places = places = TierSet(cache, copier, host_bytes, store)
        self._clock, self._woken = clock, Event()
        self._meters = {HOST: TierMeter(host_speed, clock)} if HOST in places.block_map else {}
        if store:
            self._meters[DISK], store.wake = TierMeter(store.speed, clock), self.wake
        self._loader = PrefixLoader(places, self._meters, rates, clock)
        self._recent = RecentPrefixes(2 * (cache.blocks.size + places.host.pools[0].size))
        self._leases: deque[_Lease] = deque()
        self._hand_overs: list[HandOver] = []
        self._clearings: list[Future[None]] = []
        self.poll()

    @property
    def busy(self) -> bool:
        return bool(self._loader.transfers or self._leases or self._hand_overs)

    @property
    def reserved(self) -> int:
        return self._loader.reserved

    @property
    def loading_s(self) -> float:
        return sum([transfer.remaining_s for transfer in self._loader.transfers], 0.0)

    @property
    def rates(self) -> Mapping[str, TierRate]:
        capacity = self.cache.capacity
        groups = capacity.windows.count(None) or 1  # a window's blocks do not grow with the prefix
        token_bytes = groups * self.places.copier.page_bytes[0] / capacity.block_size
        return {tier: meter.rate(token_bytes) for tier, meter in self._meters.items()}

    @property
    def stats(self) -> dict[str, TierStats]:
        host, disk = self.places.host, self.places.disk
        kept = {HOST: host.stats, DISK: disk.store.stats if disk else TierStats()}
        meters = self._meters.copy()
        return {tier: meter.stats(kept.get(tier, TierStats())) for tier, meter in meters.items()}

    def expect(
        self, key: Hashable, request: Request, table: BlockTable, hashes: list[bytes], most: int
    ) -> int:
        return self._loader.expect(key, LoadRequest(request, table, hashes, hashes[:most]))

    def loaded_s(self, key: Hashable) -> float:
        return self._loader.claims[key].loaded_s

    def forget(self, key: Hashable) -> None:
        claim, places = self._loader.forget(key), self.places
        request, hashes = claim.request, claim.all_hashes
        prompt = hashes[: (len(request.prompt) - 1) // self.cache.capacity.block_size]
        if request.prefill_only and (pages := places.probe.pages(claim.hashes)):
            if self.cache.find(pages[-1]) is not None:
                self._leases.append(_Lease(Pins(self.cache, pages), self._clock() + LEASE_S))
        elif PEER in self._meters:
            self._recent.add(request.tenant.id, hashes, len(prompt))
        if places.disk:
            used = places.probe.pages(prompt) + places.probe.pages(hashes)
            places.disk.refresh(dict.fromkeys(used))

    def holds_back(self, key: Hashable, hashes: Sequence[bytes], hits: int) -> bool:
        transfers = len(self._loader.transfers)
        waits = self._loader.holds_back(key, hashes, hits)
        if len(self._loader.transfers) > transfers:
            self.interrupt()
        return waits

    def expected_blocks(self, key: Hashable, hits: int) -> int:
        return max(hits, self._loader.claims[key].depth)

    def give_way(self) -> bool:
        if self._leases:
            self._leases.popleft().pins.release()
            return True
        for transfer in reversed(self._loader.transfers):
            if transfer.pins.blocks:
                transfer.stop()
                return True
        return False

    def poll(self) -> None:
        places = self.places
        places.save_evicted()
        places.host.settle()
        if places.disk:
            self._clearings = [clearing for clearing in self._clearings if not clearing.done()]
            self._loader.disk_is_clearing = bool(self._clearings)
            places.disk.poll(places.gather)
        while self._leases and self._leases[0].ends_at_s <= self._clock():
            self._leases.popleft().pins.release()
        self._loader.poll()
        for hand_over in self._hand_overs[:]:
            hand_over.advance()
            if hand_over.done.done():
                self._hand_overs.remove(hand_over)
            elif not any(transfer.buffered_bytes for transfer in self._loader.transfers):
                self.interrupt()

    def save_evicted(self) -> None:
        self.places.save_evicted()

    def wait(self) -> None:
        if self.busy:
            copying = any(transfer.copying for transfer in self._loader.transfers)
            self._woken.wait(_COPY_POLL_S if copying else _POLL_S)
            self._woken.clear()

    def interrupt(self) -> None:
        self._woken.set()

    def wake(self) -> None:
        """Have `poll` called soon, even if the engine is idle."""
        self.interrupt()
        self.on_wake()

    def drain_events(self) -> dict[str, CacheEvents]:
        self.places.save_evicted()
        if self.places.disk:
            self.places.disk.hear()
        logs = {HOST: self.places.host, DISK: self.places.disk}
        events = {tier: held.changes.drain() for tier, held in logs.items() if held}
        return {tier: each for tier, each in events.items() if each.stored or each.removed}

    def reset(self, tenant: str | None) -> Future[None]:
        self.places.save_evicted()
        for transfer in self._loader.transfers:
            if tenant in (None, transfer.tenant):
                transfer.stop(discard=True)
        for hand_over in self._hand_overs:
            hand_over.prefixes.clear()
        self._recent.clear(tenant)
        self.places.host.clear(tenant)
        cleared = super().reset(tenant)
        if self.places.disk:
            self._clearings.append(cleared := self.places.disk.store.clear(tenant))
            self._loader.disk_is_clearing = True
        return cleared

    def close(self, flush: bool = True) -> None:
        if not (disk := self.places.disk):
            return
        unwritten, moved_s = 0, monotonic()
        while flush and disk.unwritten and monotonic() - moved_s < _CLOSING_PATIENCE_S:
            self._woken.wait(_POLL_S)
            self._woken.clear()
            self.places.save_evicted()
            disk.poll(self.places.gather)
            if unwritten != (unwritten := disk.unwritten):
                moved_s = monotonic()
        disk.store.close()

    def join_peers(self, source_at: Callable[[Peer], Source], speed: Speed) -> None:
        self._loader.source_at, self._meters[PEER] = source_at, TierMeter(speed, self._clock)

    def export(self, pages: Sequence[Page]) -> list[tuple[list[Page], Read]]:
        """For a peer: as many of the leading pages as are here."""
        self.places.save_evicted()
        parts = list(self.places.gather(pages))
        self._meters[PEER].stored_bytes += sum([self.places.size_of(run) for run, _ in parts])
        for lease in [lease for lease in self._leases if lease.pins.pages[-1] in pages]:
            self._leases.remove(lease)
            lease.pins.release()
        return parts

    def hottest(self, index: int, shares: int, most_blocks: int) -> list[Prefix]:
        """A share of the latest conversations that are still here, latest first."""
        prefixes, tiers = [], list(self.places.block_map)
        for prefix in list(self._recent)[index::shares]:
            if 0 < (depth := self.places.match(prefix.hashes, tiers)) <= most_blocks:
                prefixes.append(Prefix(prefix.tenant, prefix.hashes[:depth]))
                most_blocks -= depth
        return prefixes

    def spare_blocks(self) -> int:
        """How long a draining peer's prefixes may be, together."""
        device, host = self.cache.blocks, self.places.host.pools[0]
        spare = max(device.empty + host.empty, int(_HAND_OVER_SHARE * device.available))
        return spare // (self.cache.capacity.windows.count(None) or 1)

    def take_over(self, peer: Peer, prefixes: Sequence[Prefix]) -> Future[None]:
        self._hand_overs.append(hand_over := HandOver(self._loader, peer, prefixes))
        for prefix in reversed(prefixes):
            self._recent.add(prefix.tenant, prefix.hashes, len(prefix.hashes))
        return hand_over.done
