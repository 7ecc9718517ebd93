"""What a worker tells the routers about its cache and its load."""

from collections.abc import Mapping
from dataclasses import dataclass, field

HOST, DISK, PEER = "host", "disk", "peer"  # the tiers beyond the device, nearest first


@dataclass(frozen=True, slots=True)
class Rates:
    """A step's duration as the worker has measured it: the sum of these four terms."""

    step_s: float
    token_s: float  # for each token fed
    pair_s: float  # for each (prefill token, earlier token) pair
    context_s: float  # for each token of context that a decoding sequence reads


@dataclass(frozen=True, slots=True)
class TierRate:
    """How long a load from a tier takes, until its blocks are on the device."""

    latency_s: float
    token_s: float
    token_bytes: float = 0.0

    def seconds(self, tokens: int) -> float:
        return self.latency_s + tokens * self.token_s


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
    tier_rates: Mapping[str, TierRate] = field(default_factory=dict)  # of each tier that it has
    loading_s: float = 0.0  # how long the loads that have begun should still take


@dataclass(frozen=True, slots=True)
class TierStats:
    """The first two are as of now, and 0 for `PEER`, whose stores are what peers fetched here."""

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
class Stats:
    """Counted since the engine started."""

    steps: int = 0
    sequences: int = 0  # summed over steps
    batch_sizes: dict[int, int] = field(default_factory=dict)  # steps, by the next power of two
    busy_s: float = 0.0
    drafts: int = 0
    accepted_drafts: int = 0
    preemptions: int = 0
    evictions: int = 0
    tiers: dict[str, TierStats] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class CacheEvents:
    """The net change in published blocks since the previous batch, so no hash is in both lists."""

    stored: tuple[bytes, ...] = ()
    removed: tuple[bytes, ...] = ()


@dataclass(frozen=True, slots=True)
class Report:
    """A link's first is a snapshot: what its events have stored is all that the worker holds."""

    worker_id: str
    events: CacheEvents  # on the device
    load: Load
    tier_events: Mapping[str, CacheEvents] = field(
        default_factory=dict
    )  # a block may be in several
