"""The faults that the simulation injects."""

from prefixserve.workers.common.protocol.errors import Unavailable

from .clients import TENANTS

SILENCE_S = 5.0  # the silence after which a router gives up on a worker
_SHELTER = 0.1  # The first slot gets this fraction of the faults, so that some caches grow old.


class Faults:
    """Injects random faults. `often` names one to make as common as kills."""

    def __init__(self, fleet, often=None):
        self.ends_at = 0.0  # of the last lasting fault
        self._fleet = fleet
        self._world = fleet.world
        self._rng = fleet.world.rng
        self._weights = {
            self.kill: 56,
            self.kill_several: 6,
            self.vanish: 1,
            self.crash: 1,
            self.stall: 1,
            self.freeze: 2,
            self.drain: 6,
            self.partition: 3,
            self.slow_link: 4,
            self.reset_link: 4,
            self.garble_pages: 3,
            self.break_disk: 3,
            self.empty_caches: 2,
            self.freeze_router: 1,
            self.kill_router: 0.4,
        }
        if often:
            self._weights[getattr(self, often)] = self._weights[self.kill]

    def inject(self):
        [fault] = self._rng.choices(list(self._weights), self._weights.values())
        workers = [each for each in self._fleet.workers if each.handshake]
        if weights := [self._exposure(each) for each in workers]:
            fault(*self._rng.choices(workers, weights))

    def kill(self, worker, vanish=False):
        self._world.note("kill", worker.name)
        self._world.counts["kill of a busy worker"] += worker.server.requests > 0
        self._fleet.kill(worker, vanish)

    def kill_several(self, worker):
        for each in self._fleet.serving:
            if each is worker or self._rng.random() < 0.6:
                self.kill(each)

    def vanish(self, worker):
        self._world.note("vanished machine", worker.name)
        self.kill(worker, vanish=True)

    def crash(self, worker):
        self._lasting("engine crash", worker)
        worker.loop.crashes = True
        worker.loop.cancel("nothing")  # This wakes an idle engine, so that it crashes now.

    def stall(self, worker):
        limit_s = self._fleet.failover.stall_timeout_s
        worker.loop.stall_s = self._lasting("engine stall", worker, noticed_s=limit_s)
        worker.loop.cancel("nothing")

    def freeze(self, worker):
        self._freeze(worker.process, self._lasting("freeze", worker))

    def drain(self, worker):
        if not worker.retired:
            self._lasting("drain", worker)
            self._fleet.drain(worker, self._rng.choice([0.2, 5.0]))

    def partition(self, worker):
        until = self._world.now + self._lasting("partition", worker)
        for path in self._paths(worker):
            path.cut_until = max(path.cut_until, until)

    def slow_link(self, worker):
        until = self._world.now + self._lasting("slow link", worker, ails=False)
        for path in self._paths(worker):
            path.slow_until, path.slow_s = until, self._rng.choice([0.05, 0.5, 2.0])

    def reset_link(self, worker):
        if worker.process.sockets:
            self._world.note("link reset", worker.name)
            self._rng.choice(worker.process.sockets).reset()

    def garble_pages(self, worker):
        until = self._world.now + self._lasting("garbling", worker, ails=False)
        for other in self._fleet.workers:
            self._fleet.network.path(worker.process, other.process).garbles_until = until

    def break_disk(self, worker):
        if disk := self._fleet.disks.get(worker.slot):
            self._world.note("broken disk", worker.name)
            disk.failure_rate = 1.0

    def empty_caches(self, worker):
        async def reset():
            try:
                await router.dispatcher.reset_cache(self._rng.choice([None, TENANTS[0].id]))
            except Unavailable:
                self._world.note("unconfirmed cache reset", router.name)
            else:
                self._world.note("cache reset", router.name)

        router = self._rng.choice(self._fleet.routers)
        router.process.create_task(reset())

    def freeze_router(self, worker):
        router = self._rng.choice(self._fleet.routers)
        self._freeze(router.process, self._lasting("router freeze", router, ails=False))

    def kill_router(self, worker):
        if len(self._fleet.routers) > 1:
            router = self._rng.choice(self._fleet.routers)
            self._world.note("router kill", router.name)
            waiting = sum(client.is_waiting for client in router.clients)
            self._world.counts["stream of a killed router"] += waiting
            self._fleet.kill_router(router)

    def _exposure(self, worker):
        """Return a worker's weight as the next victim. Busy workers are the likeliest."""
        if worker.ailing_until > self._world.now:
            return 0.005
        return (0.02 + worker.server.requests) * (1 if worker.slot else _SHELTER)

    def _lasting(self, kind, victim, ails=True, noticed_s=SILENCE_S):
        """Record a lasting fault, and return its duration.

        The fault is as likely to be brief as to last about `noticed_s`, after which it is detected.
        If it `ails`, the victim is mostly spared other faults meanwhile.
        """
        shortest_s, longest_s = self._rng.choice([(0.05, 1.5), (noticed_s - 0.5, noticed_s + 3)])
        seconds = self._rng.uniform(shortest_s, longest_s)
        self._world.note(kind, victim.name, round(seconds, 3))
        self.ends_at = max(self.ends_at, self._world.now + seconds)
        if ails:
            victim.ailing_until = self._world.now + seconds + 1
        return seconds

    def _freeze(self, process, seconds):
        process.freeze()
        self._fleet.process.call_later(seconds, process.thaw)

    def _paths(self, worker):
        others = [each for each in self._fleet.routers + self._fleet.workers if each is not worker]
        chosen = [each for each in others if self._rng.random() < 0.6]
        return [self._fleet.network.path(worker.process, each.process) for each in chosen]
