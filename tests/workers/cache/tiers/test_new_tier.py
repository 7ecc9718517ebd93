"""A tier that the project has never heard of needs one class and one row."""

from dataclasses import replace

from prefixserve.workers.building import tiers as building
from prefixserve.workers.cache.tiers.copying import CopiedRead, PageBatch
from prefixserve.workers.cache.tiers.meter import Speed
from prefixserve.workers.cache.tiers.tier import Source, Tier
from support.engines import make_request, run
from support.tiered import tiered_engine


class DictionaryTier(Tier):
    """Keeps the pages of every request that has ended in a dictionary."""

    name = "dictionary"
    speed = Speed(0.0, 1e9)
    chunk_bytes = 1 << 20

    def __init__(self, tier_set, settings, identity):
        super().__init__()
        self.block_map = [set() for _ in tier_set.cache.block_map]
        self._tier_set = tier_set
        self._rows = {}

    def source(self, fetch):
        return Source(self, self._read)

    def on_request_end(self, ended):
        pages = [
            page for page in self._tier_set.probe.pages(ended.hashes) if page not in self._rows
        ]
        for chunk, read in self._tier_set.export(pages):
            for page, row in zip(chunk, read.result().memory, strict=True):
                self._rows[page] = row
                self.block_map[page[1]].add(page[0])
                self.changes.note_page(page, stored=True)

    def clear(self, tenant):
        for page in self._rows:
            self.block_map[page[1]].remove(page[0])
            self.changes.note_page(page, stored=False)
        self._rows.clear()

    def _read(self, pages):
        memory = self._tier_set.copier.allocate(0, len(pages))
        memory[:] = [self._rows[page] for page in pages]
        return CopiedRead(PageBatch(memory, range(len(pages))))


def test_a_new_tier_gives_hits_with_equal_answers_and_is_reported(tiny_model, monkeypatch):
    request = make_request(list(range(3, 68)), 6, 1.0, logprobs=5)
    [expected] = run(tiered_engine(tiny_model), request)
    monkeypatch.setattr(building, "TIER_BUILDERS", [*building.TIER_BUILDERS, DictionaryTier])
    engine = tiered_engine(tiny_model, kv_host_gb=0.01)

    def run_on_an_empty_device():
        engine.tiers.cache.clear()
        engine.runner.cache.zero_()
        [output] = run(engine, replace(request))
        assert output.deltas == expected.deltas
        return output.prefill.cached_tokens

    assert [run_on_an_empty_device() for _ in range(2)] == [0, 64]

    hashes = engine.worker_info.identity.prompt_hashes(request)
    assert list(engine.tiers.drain_events()["dictionary"].stored) == list(hashes)
    assert list(engine.load().tier_rates) == ["host", "dictionary"]
    assert engine.stats.tiers["dictionary"].hit_tokens == 64

    engine.tiers.reset(None).result(0)
    assert run_on_an_empty_device() == 0
