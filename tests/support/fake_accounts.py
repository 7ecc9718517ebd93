"""Between a fake engine's steps, each reference to a block has a holder."""

from .fake_tiers import held_by_tiers


def assert_references_are_exact(engine):
    held = held_by_tiers(engine.tiers, 0)
    counted = [held.get(block, 0) for block in range(engine.scheduler.pool.size)]
    for seq_group in engine.scheduler.running:
        for sequence in seq_group.sequences:
            for block in (b for blocks in sequence.table.groups for b in blocks if b >= 0):
                counted[block] += 1
    assert counted == engine.scheduler.pool.references, "a block's references have no holders"


def assert_nothing_is_held(cache, capacity):
    assert cache.blocks.used == 0, "an idle engine holds blocks"
    if capacity.states:
        assert cache.states.used == 0 and len(cache.states.free_rows) == capacity.log_rows
        assert not cache.states.wanted and not cache._prompt_blocks
