"""What must hold once the faults have ended and every client has its answer."""

from collections import Counter

from prefixserve.router.routing.index import PrefixIndex

from ..fake_accounts import assert_nothing_is_held
from ..fake_tiers import assert_tiers_hold_nothing, block_maps
from .fleet import ROUTERS


def is_at_rest(fleet):
    busy = [
        not each.engine.idle or each.engine.tiers.busy or each.server._tasks
        for each in fleet.workers
    ]
    sockets = [len(each.process.sockets) for each in fleet.workers]
    return fleet.is_whole and not any(busy) and sockets == [ROUTERS] * fleet.size


def describe(fleet):
    """Describe each worker and router, to show why the fleet does not come to rest."""
    lines = [
        f"{each.name}: {each.engine.load()}, tiers busy: {each.engine.tiers.busy}, "
        f"{len(each.server._tasks)} tasks, {len(each.process.sockets)} sockets"
        for each in fleet.workers
    ]
    for router in fleet.routers:
        held = {each.id: list(each.requests) for each in router.dispatcher.connections()}
        lines.append(f"{router.name}: {held}")
    return "\n".join(lines)


def check(fleet):
    for worker in fleet.workers:
        _check_worker(worker)
    for router in fleet.routers:
        _check_reservations(router)
        _check_index(router, fleet.workers)
        _check_counters(router)


def _check_worker(worker):
    engine, server = worker.engine, worker.server
    assert not server.requests, f"{worker.name} counts requests that have ended"
    assert len(server._routers) == ROUTERS, f"{worker.name} writes to routers that have gone"
    assert engine.scheduler.idle
    assert_nothing_is_held(engine.scheduler.cache, engine.worker_info.capacity)
    assert_tiers_hold_nothing(engine.tiers)


def _check_reservations(router):
    dispatcher, balancer = router.dispatcher, router.dispatcher.balancer
    assert not dispatcher._parked and not balancer._snapshots
    assert balancer._ledgers.keys() == {each.id for each in dispatcher.connections()}
    for worker in dispatcher.connections():
        load = balancer._ledgers[worker.id].load
        reserved = worker.requests, balancer.in_flight(worker.id), load.waiting, load.blocks_used
        reserved += load.running, load.prefill_tokens, balancer.index.in_flight_blocks(worker.id)
        assert not any(reserved), f"{router.name} has reservations at {worker.id}: {reserved}"


def _check_index(router, workers):
    """Check that the router's index lists exactly the blocks that each worker's tiers hold."""
    index, truth = router.dispatcher.balancer.index, PrefixIndex()
    truth._shifts = index._shifts
    for worker in workers:
        for tier, groups in block_maps(worker.engine.tiers).items():
            truth.store(worker.name, groups[0], tier)
            if worker.engine.worker_info.capacity.states:
                truth.store(worker.name, groups[-1], tier)
    assert index._holders == truth._holders, f"the index of {router.name} is wrong"


def _check_counters(router):
    """Check the metrics against the clients. One that left may not have read all its tokens."""
    counted = Counter()
    for family in router.registry.collect():
        for sample in family.samples:
            counted[sample.name.removeprefix("prefixserve_")] += sample.value
    left = [each for each in router.clients if each.outcome == "cancelled"]
    read = sum(each.tokens for each in router.clients)
    unread = sum(len(a.token_ids) for each in left for a in each.expected)
    unread -= sum(each.tokens for each in left)
    assert counted["requests_total"] == len(router.clients), "requests are miscounted"
    assert read <= counted["generation_tokens_total"] <= read + unread, "tokens are miscounted"
