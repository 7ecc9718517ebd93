"""What a worker tells the routers about its cache and its load."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .requests import Tenant

# These names are labels for metrics and people. Routing knows a tier only by its `TierRate`.
HOST = "host"
DISK = "disk"
PEER = "peer"
BUILT_IN_TIERS = (HOST, DISK, PEER)  # nearest first


@dataclass(frozen=True, slots=True)
class Rates:
    """The worker's measured cost model. A step's duration is the sum of these four terms."""

    step_s: float
    token_s: float  # for each token fed
    pair_s: float  # for each (prefill token, earlier token) pair
    context_s: float  # for each token of context that a decoding sequence reads


@dataclass(frozen=True, slots=True)
class TierRate:
    """How long a load from a tier takes until its blocks are on the device, and how it reads."""

    latency_s: float
    token_s: float
    token_bytes: float = 0.0
    reads_in_place: bool = False  # its blocks lie in host memory, and go to peers without a read
    reads_from_peers: bool = False  # it holds no blocks, and fetches those of other workers

    def seconds(self, tokens: int) -> float:
        return self.latency_s + tokens * self.token_s


@dataclass(frozen=True, slots=True)
class Backlog:
    """One tenant's prompts at a worker that have no first token yet."""

    weight: float
    requests: int = 0
    tokens: int = 0  # uncached

    @classmethod
    def extend(cls, backlogs: dict[str, "Backlog"], tenant: Tenant, tokens: int) -> None:
        """Add one prompt to its tenant's backlog. A server without keys keeps no backlogs."""
        if tenant.id:
            before = backlogs.get(tenant.id) or cls(tenant.weight)
            backlogs[tenant.id] = cls(tenant.weight, before.requests + 1, before.tokens + tokens)


@dataclass(frozen=True, slots=True)
class Load:
    """Everything a worker has accepted and not finished, from all routers."""

    running: int  # requests
    waiting: int  # requests
    prefill_tokens: int  # uncached tokens still to feed, running or waiting
    prefill_pairs: int  # (token, earlier token) pairs among those
    decoding: int  # sequences
    context_tokens: int  # held by the decoding sequences
    blocks_used: int  # referenced, not merely cached
    blocks_total: int
    rates: Rates
    adapters: frozenset[bytes] = frozenset()  # digests of the resident ones
    prefilling: frozenset[str] = frozenset()  # ids of the requests that `prefill_tokens` covers
    step_tokens: int = 8192  # the most that one step feeds
    max_sequences: int = 256
    tier_rates: Mapping[str, TierRate] = field(default_factory=dict)  # by tier, for those it has
    loading_s: float = 0.0  # how long the loads that have begun should still take
    backlogs: Mapping[str, Backlog] = field(default_factory=dict)  # by tenant

    @property
    def peer_rate(self) -> TierRate | None:
        """How fast the worker fetches blocks from its peers, or None if it cannot."""
        for rate in self.tier_rates.values():
            if rate.reads_from_peers:
                return rate
        return None


@dataclass(frozen=True, slots=True)
class TierStats:
    """One tier's gauges (the first two fields) and counters.

    For `PEER` the gauges are 0, and `stored_bytes` counts what peers have fetched from here.
    """

    bytes_held: int = 0
    bytes_total: int = 0
    loads: int = 0
    hit_tokens: int = 0  # loaded rather than computed
    loaded_bytes: int = 0
    load_s: float = 0.0  # summed over loads
    stored_bytes: int = 0
    evictions: int = 0
    failures: int = 0  # reads and writes that failed, were corrupt or timed out


@dataclass(frozen=True, slots=True)
class DrafterStats:
    """One drafter's tokens, counted by their position among a sequence's drafts in a step."""

    verified: tuple[int, ...] = ()
    accepted: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Stats:
    """An engine's counters, since it started."""

    steps: int = 0
    sequences: int = 0  # summed over steps
    # The number of steps for each batch size, which is rounded up to a power of two.
    batch_sizes: dict[int, int] = field(default_factory=dict)
    busy_s: float = 0.0
    drafts: int = 0
    accepted_drafts: int = 0
    preemptions: int = 0
    evictions: int = 0
    tiers: dict[str, TierStats] = field(default_factory=dict)
    drafters: dict[str, DrafterStats] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class CacheEvents:
    """The net change in published blocks since the previous batch, so no hash is in both lists."""

    stored: tuple[bytes, ...] = ()
    removed: tuple[bytes, ...] = ()


@dataclass(frozen=True, slots=True)
class Report:
    """A worker's cache events and load.

    The first report on a link is a snapshot: its events list all the blocks that the worker holds.
    """

    worker_id: str
    events: CacheEvents  # on the device
    load: Load
    # By tier. A block may be in several tiers at once.
    tier_events: Mapping[str, CacheEvents] = field(default_factory=dict)
