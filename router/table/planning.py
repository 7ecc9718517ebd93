"""Decides which models wake, sleep, take over and leave.

These functions only edit a table, so every router can run them and any router may die.
"""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from ...configs.keys import ConfigError
from .entries import MAIN, Entry, Phase, Resources, Role, Table

MIN_TURN_S = (
    2.0  # a busy model keeps its resources for this long, or for as long as it took to start
)
_ROUNDING = 1e-6
_UNITS = {"memory": "GiB of `memory_gb`", "GPU": "GPUs", "CPU": "CPUs"}


@dataclass(frozen=True)
class RouterStatus:
    """What one router has to say about one entry."""

    keeps: bool = False  # it has requests there, or may send one at any moment
    wants: bool = False  # its requests are waiting for the entry's workers
    admitted_at: float = 0.0  # the `woke_at` of the last waking in which it was let in
    ready: bool = False  # it is linked to a worker that can answer
    error: str = ""  # why it cannot serve the entry


@dataclass(frozen=True)
class ServeStatus:
    """What Serve has reported. The collections hold the ids of routers or of entries."""

    running_routers: frozenset[str] = frozenset()
    dead_routers: frozenset[str] = frozenset()
    deployed: frozenset[str] = frozenset()
    stopped: frozenset[str] = frozenset()
    start_errors: Mapping[str, str] = field(default_factory=dict)


def new_id() -> str:
    return secrets.token_hex(6)


def own_applications(entry_id: str, deployments: Iterable[str]) -> list[tuple[str, str]]:
    """Give each deployment an application of its own, so that changing it restarts no other."""
    return [(f"{entry_id}-{index}", name) for index, name in enumerate(deployments)]


def adopt(table: Table, build: str, configured: Sequence[Entry], now: float) -> None:
    """Take in the models of a new deploy. Those that the route loaded under other names stay."""
    if table.build == build:
        return
    table.build = build
    names = {name for entry in configured for name in entry.names}
    for entry in table.entries:
        if entry.config_digest or names.intersection(entry.names):
            entry.role = Role.RETIRED
        if any(application == MAIN for application, _ in entry.deployments):
            entry.deployments = []  # Serve has given them to the new deploy, or removes them
    for position, entry in enumerate(configured):
        added = replace(entry, deployed=True, added_at=now, holders=[], waiters={}, prepared=[])
        if not entry.on_demand:
            added.phase = Phase.AWAKE
            added.woke_at = now
            added.ready_at = now
        table.entries.insert(position, added)


def check_room(entries: Sequence[Entry], capacity: Resources) -> None:
    """Raise `ConfigError` unless each of `entries` fits beside those that never sleep."""
    resident = [entry for entry in entries if not entry.on_demand]
    for entry in entries:
        others = [other for other in resident if other is not entry]
        for resource in _lacking(entry, others, capacity):
            raise ConfigError(
                f"{entry.name} needs {entry.needs[resource]:.3g} {_UNITS[resource]}, but there are "
                f"{capacity[resource]:g}, of which the models that are not `on_demand` take "
                f"{_usage(others)[resource]:.3g}"
            )


def record_router_statuses(
    table: Table, router: str, statuses: Mapping[str, RouterStatus], now: float
) -> None:
    """Make a router a holder or a waiter of each entry, or neither."""
    for entry in table.entries:
        status = statuses.get(entry.id, RouterStatus())
        held = router in entry.holders
        wants = status.wants and entry.role != Role.RETIRED
        # A router for which the entry was woken keeps its hold until it has let its requests in.
        awaits_turn = held and status.admitted_at != entry.woke_at
        holds = status.keeps or (wants and (entry.phase == Phase.AWAKE or awaits_turn))
        if holds and not held:
            entry.holders.append(router)
        elif held and not holds:
            entry.holders.remove(router)
            entry.used_at = now
        if wants and entry.phase != Phase.AWAKE and not awaits_turn:
            entry.waiters.setdefault(router, now)
        else:
            entry.waiters.pop(router, None)
        if status.ready and entry.is_starting:
            entry.ready_at = now
            entry.error = ""
        if entry.role == Role.LOADING:
            if status.error:
                table.fail(entry, status.error)
            elif status.ready and router not in entry.prepared:
                entry.prepared.append(router)


def record_serve_status(table: Table, serve_status: ServeStatus, now: float) -> None:
    """Take in what Serve has reported, and let an entry serve once every router is ready for it."""
    for entry in list(table.entries):
        for router in serve_status.dead_routers:
            entry.waiters.pop(router, None)
            if router in entry.holders:
                entry.holders.remove(router)
                entry.used_at = now
        entry.deployed = entry.deployed or entry.id in serve_status.deployed
        if entry.phase == Phase.STOPPING and entry.id in serve_status.stopped:
            entry.phase = Phase.ASLEEP
        if entry.is_starting and (error := serve_status.start_errors.get(entry.id)):
            _fail_start(table, entry, error)
        all_prepared = entry.prepared and serve_status.running_routers.issubset(entry.prepared)
        if entry.role == Role.LOADING and serve_status.running_routers and all_prepared:
            take_over(table, entry)


def take_over(table: Table, entry: Entry) -> None:
    """Let a loaded entry serve, in place of any of its name."""
    if replaced := table.named(entry.name):
        replaced.role = Role.RETIRED
        table.entries.remove(entry)
        table.entries.insert(table.entries.index(replaced), entry)
    entry.role = Role.SERVING
    entry.prepared = []


def advance(table: Table, capacity: Resources, timeout_s: float, now: float) -> None:
    """Stop the entries that nobody needs, and wake those that routers wait for."""
    for entry in list(table.entries):
        is_late = entry.is_starting and now - entry.woke_at > timeout_s
        if is_late or (entry.role == Role.LOADING and now - entry.added_at > timeout_s):
            _fail_start(table, entry, f"it was not ready within loading.timeout_s, {timeout_s:g} s")
        if entry.has_workers and not entry.holders and _may_stop(entry, now):
            entry.phase = Phase.STOPPING
        if entry.role == Role.RETIRED and entry.phase == Phase.ASLEEP:
            table.entries.remove(entry)
    waiting = [entry for entry in table.with_role(Role.SERVING, Role.LOADING) if entry.waiters]
    for entry in sorted(waiting, key=lambda each: min(each.waiters.values())):
        if entry.phase != Phase.ASLEEP:
            continue
        if not _lacking(entry, _occupying(table), capacity):
            _wake(entry, now)
        elif _make_room(table, entry, capacity, now):
            return  # the room that comes free is this entry's, so later ones must not take it


def _may_stop(entry: Entry, now: float) -> bool:
    if entry.role == Role.RETIRED or entry.phase == Phase.YIELDING:
        return True
    is_idle = entry.idle_s is not None and now - entry.used_at >= entry.idle_s
    return is_idle and entry.role == Role.SERVING


def _wake(entry: Entry, now: float) -> None:
    entry.phase = Phase.AWAKE
    entry.woke_at = now
    entry.ready_at = 0.0
    entry.holders = sorted({*entry.holders, *entry.waiters})
    entry.waiters = {}


def _make_room(table: Table, entry: Entry, capacity: Resources, now: float) -> bool:
    """Have others give way to `entry`, and return whether it will fit once they have.

    Idle models go first, the least recently used of them before the others. Busy ones follow, each
    once it has had its turn. The model that `entry` replaces goes only if nothing else helps.
    """
    staying = [
        other
        for other in _occupying(table)
        if other.phase == Phase.AWAKE and other.role != Role.RETIRED
    ]
    candidates = sorted(
        (
            other
            for other in staying
            if other.role == Role.SERVING and (other.on_demand or other.name == entry.name)
        ),
        key=lambda other: (
            other.name == entry.name,
            bool(other.holders),
            other.woke_at if other.holders else other.used_at,
        ),
    )
    leaving = []
    for other in candidates:
        if any(other.needs.get(resource) for resource in _lacking(entry, staying, capacity)):
            staying.remove(other)
            leaving.append(other)
    if _lacking(entry, staying, capacity):
        return False
    for other in reversed(leaving):
        if not _lacking(entry, [*staying, other], capacity):
            staying.append(other)  # a larger model that was chosen after it makes enough room
        elif not other.holders:
            other.phase = Phase.STOPPING
        elif other.name == entry.name or _has_had_its_turn(other, now):
            other.phase = Phase.YIELDING
    return True


def _has_had_its_turn(entry: Entry, now: float) -> bool:
    turn_s = max(MIN_TURN_S, entry.ready_at - entry.woke_at)
    return bool(entry.ready_at) and now - entry.ready_at >= turn_s


def _fail_start(table: Table, entry: Entry, reason: str) -> None:
    """Retire an entry whose workers did not start. One that was serving is made again, asleep.

    Serve gives up for good on a deployment that keeps failing, so the next try needs new ones.
    """
    if entry.role == Role.SERVING:
        entry_id = new_id()
        again = replace(
            entry,
            id=entry_id,
            deployments=own_applications(entry_id, [name for _, name in entry.deployments]),
            phase=Phase.ASLEEP,
            deployed=False,
            holders=[],
            waiters={},
            prepared=[],
            error=reason,
        )
        table.entries.insert(table.entries.index(entry), again)
    if entry.role != Role.RETIRED:
        table.fail(entry, reason)


def _occupying(table: Table) -> list[Entry]:
    return [entry for entry in table.entries if entry.phase != Phase.ASLEEP]


def _usage(entries: Iterable[Entry]) -> Counter[str]:
    usage: Counter[str] = Counter()
    for entry in entries:
        usage.update(entry.needs)
    return usage


def _lacking(entry: Entry, others: Iterable[Entry], capacity: Resources) -> list[str]:
    """Return the resources of which `others` leave too little for `entry`."""
    used = _usage(others)
    return [
        resource
        for resource, amount in entry.needs.items()
        if amount and used[resource] + amount > capacity.get(resource, inf) + _ROUNDING
    ]
