"""Which idle blocks go first, on the device and in host memory."""

from itertools import count

from prefixserve.workers.cache.cache import Cache
from prefixserve.workers.common.protocol.worker_info import Capacity


class Traffic:
    def __init__(self, blocks):
        self.cache, self._names = Cache(Capacity(9999, 9, 999, blocks, 1)), count()

    def new(self, blocks):
        return [next(self._names).to_bytes(16) for _ in range(blocks)]

    def send(self, hashes, tenant=""):
        """Return how many blocks it reused."""
        table = self.cache.table(tenant)
        table.adopt(hashes[: (hits := table.match(hashes))])
        assert table.reserve(hits, len(hashes), [])
        table.commit(len(hashes), hashes)
        table.release()
        return hits


def test_a_flood_evicts_its_own_tenants_blocks_first_but_none_stay_for_ever():
    traffic = Traffic(200)
    traffic.send(quiet := traffic.new(20), "quiet")
    for _ in range(100):  # five times the cache
        traffic.send(traffic.new(10), "loud")
    assert traffic.cache.table().match(quiet) == 20
    for _ in range(5000):
        traffic.send(traffic.new(10), "loud")
    assert traffic.cache.table().match(quiet) < 5


def test_conversations_that_return_outlive_prompts_that_never_do():
    """Between two turns come more blocks than the cache has, so recency alone would hit none."""
    traffic = Traffic(400)
    chats = [traffic.new(10) for _ in range(4)]
    for chat in chats * 2:
        chat += traffic.new(1)
        traffic.send(chat)
    for _ in range(10):
        for _ in range(60):
            traffic.send(traffic.new(10))
        for chat in chats:
            chat += traffic.new(2)
            assert traffic.send(chat) == len(chat) - 2
