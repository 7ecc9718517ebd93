"""The model table's contents. The table outlives routers, so it is a stored format.

It is a JSON object with a `version`. Times are seconds since the epoch.
"""

from enum import StrEnum, auto
from typing import Any

import msgspec
from msgspec import Struct

VERSION = 1
MAIN = ""  # stands for the routers' own Serve application, where the config's models run
_FAILURES_KEPT = 32

Resources = dict[str, float]  # amounts of "memory" in GiB, of "GPU" and of "CPU"


class Role(StrEnum):
    """Whether requests can name an entry."""

    LOADING = auto()  # not yet: it is warming up, perhaps beside the model that it will replace
    SERVING = auto()
    RETIRED = auto()  # no longer: it finishes its requests, and then leaves the table


class Phase(StrEnum):
    """Whether an entry has workers."""

    ASLEEP = auto()
    AWAKE = auto()  # its workers are starting or running
    YIELDING = auto()  # it finishes its requests and takes no more, since its room is needed
    STOPPING = auto()  # its workers are leaving, and still hold their memory


class Entry(Struct, kw_only=True):
    """One generating model or encoder, with the Serve deployments that run it."""

    id: str
    key: str  # is like `id`, but stays when the entry is made again after a failed start
    names: list[str]  # the served name, and then its aliases and its configured adapters
    is_encoder: bool
    settings: dict[str, Any]
    config_digest: str = ""  # of its entry in the config file, and empty if the route loaded it
    deployments: list[tuple[str, str]]  # each one's application and name; prefill workers are last
    needs: Resources = {}
    on_demand: bool = False
    idle_s: float | None = None

    role: Role = Role.SERVING
    phase: Phase = Phase.ASLEEP
    deployed: bool = False  # whether Serve is known to have the deployments
    added_at: float = 0.0
    woke_at: float = 0.0
    ready_at: float = 0.0  # when the workers became ready, and 0 while they are starting
    used_at: float = 0.0  # when a router last gave up its hold
    # A router sends requests only while it is a holder, and workers stop only when there is none.
    holders: list[str] = []
    waiters: dict[str, float] = {}  # the routers that wait for it to wake, and since when
    prepared: list[str] = []  # the routers that are ready for a loading entry to serve
    error: str = ""  # why its last start failed

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def has_workers(self) -> bool:
        """Whether Serve should run its workers."""
        return self.phase in (Phase.AWAKE, Phase.YIELDING)

    @property
    def is_starting(self) -> bool:
        return self.has_workers and not self.ready_at


class Table(Struct, kw_only=True):
    """Every model of a server, in the order in which they are listed."""

    version: int = VERSION
    build: str = ""  # names the deploy whose config the table has taken in
    entries: list[Entry] = []
    failures: dict[str, str] = {}  # why the latest entries that failed did so, by their ids

    def get(self, entry_id: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.id == entry_id), None)

    def with_role(self, *roles: Role) -> list[Entry]:
        return [entry for entry in self.entries if entry.role in roles]

    def named(self, name: str, role: Role = Role.SERVING) -> Entry | None:
        return next((entry for entry in self.with_role(role) if entry.name == name), None)

    def fail(self, entry: Entry, reason: str) -> None:
        """Retire an entry, and keep the reason for those who wait for it."""
        entry.role = Role.RETIRED
        failures = [*self.failures.items(), (entry.id, reason)]
        self.failures = dict(failures[-_FAILURES_KEPT:])


class UnreadableTable(Exception):
    """The stored table is in a format that this release does not know."""


class _Versioned(Struct):
    version: int


def write_table(table: Table) -> bytes:
    return msgspec.json.encode(table)


def read_table(stored: bytes) -> Table:
    version = msgspec.json.decode(stored, type=_Versioned).version
    if version != VERSION:
        raise UnreadableTable(
            f"The model table is stored in format {version}, but this release reads format "
            f"{VERSION}. Upgrade prefixserve, or deploy under another application name."
        )
    return msgspec.json.decode(stored, type=Table)
