import pytest

from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.common.protocol.worker_info import Capacity
from support.engines import make_request, merge, run
from support.fake_runner import fake_engine

PROMPT = [0, 1, 2, 3, 4, 5] * 3


def engine_with(blocks=64, step_tokens=64, sequences=8, windows=(None,)):
    return fake_engine(Capacity(200, sequences, step_tokens, blocks, 4, windows))


def submit(engine, *requests):
    for request in requests:
        engine.add(engine.prepare(request))


def fed(engine):
    return [[len(chunk.tokens) for chunk in step.chunks] for step in engine.runner.steps]


def cached(engine, prompt, max_tokens=1, **fields):
    return run(engine, make_request(prompt, max_tokens, **fields))[0].prefill.cached_tokens


def test_a_running_sequence_decodes_while_a_long_prompt_is_fed_in_chunks():
    engine = engine_with(step_tokens=8)
    submit(engine, make_request([5], 5))
    engine.step()
    run(engine, make_request(PROMPT, 1))
    assert fed(engine) == [[1], [1, 7], [1, 7], [1, 4], [1]]


@pytest.mark.parametrize(("length", "hit"), [(16, 12), (17, 16), (4, 0)])
def test_a_hit_stops_short_of_the_prompts_last_token(length, hit):
    engine = engine_with()
    assert [cached(engine, PROMPT[:length]) for _ in range(2)] == [0, hit]


def test_generated_tokens_are_cached_for_the_next_turn():
    engine = engine_with()
    [first] = run(engine, make_request(PROMPT, 11))
    assert cached(engine, PROMPT + first.deltas[0].token_ids + [1, 2]) == 28


def test_another_salt_shares_no_block():
    engine = engine_with()
    assert [cached(engine, PROMPT, salt=salt) for salt in "aba"] == [0, 0, 16]


def test_a_burst_computes_its_shared_prefix_once():
    engine = engine_with()
    outputs = run(engine, *(make_request([*PROMPT, last], 1) for last in range(3)))
    assert [output.prefill.cached_tokens for output in outputs] == [0, 16, 16]
    assert fed(engine) == [[19], [3, 3]]


def test_a_prefix_outlives_its_suffix():
    engine = engine_with(blocks=6)
    cached(engine, PROMPT)
    cached(engine, [5] * 15)  # takes the two empty blocks and evicts two
    assert cached(engine, PROMPT) == 8


def test_samples_share_one_prefill_and_its_blocks():
    engine = engine_with()
    submit(engine, make_request(PROMPT, 2, temperature=1.0, n=3))
    engine.step()
    engine.step()
    assert fed(engine) == [[17], [1, 1, 1]]
    assert engine.scheduler.pool.used == 4 + 3


def test_pressure_preempts_the_newest_request_and_recomputing_is_no_cache_hit():
    engine, outputs = engine_with(blocks=7), {}
    old, new = make_request([1] * 7, 16), make_request([2] * 7, 16)
    submit(engine, old, new)
    while not engine.stats.preemptions:
        merge(outputs, engine.step())
    assert [seq_group.request for seq_group in engine.scheduler.running] == [old]
    while not engine.idle:
        merge(outputs, engine.step())
    assert outputs[new.id].prefill.cached_tokens == 0
    assert len(outputs[new.id].deltas[0].token_ids) == 16


def test_no_more_sequences_run_than_allowed():
    engine = engine_with(sequences=3)
    run(engine, *(make_request([first], 3, n=2) for first in range(3)))
    assert max(map(len, fed(engine))) == 2


@pytest.mark.parametrize("steps", [0, 1, 4], ids=["queued", "prefilling", "decoding"])
def test_cancelling_stops_the_work_and_frees_the_blocks(steps):
    engine, request = engine_with(step_tokens=8), make_request(PROMPT, 50, beams=Beams(2))
    submit(engine, request)
    for _ in range(steps):
        engine.step()
    engine.cancel(request.id)
    assert engine.idle and engine.step() == []
    assert engine.load().blocks_used == engine.load().prefill_tokens == 0


def test_a_windowed_group_gives_back_old_blocks_and_still_hits():
    engine = engine_with(blocks=200, windows=(None, 8))
    submit(engine, make_request(PROMPT * 5, 9))
    for _ in range(3):
        engine.step()
    assert engine.scheduler.pool.used == 23 + 3
    run(engine)
    assert cached(engine, PROMPT * 5) == 88


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (make_request([], 1), "prompt is empty"),
        (make_request([1] * 150, 51), "150 tokens and max_tokens is 51.* 200 tokens"),
        (make_request([1] * 30, 40), "needs 18 blocks.* has 16"),
        (make_request([1], 1, n=9), "n is 9.* at most 8"),
        (make_request([6], 1), "prompt holds a token id outside 0 to 5"),
        (make_request([1], 1, logit_bias={-1: 1.0}), "logit_bias"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused_at_the_door(request_, message):
    with pytest.raises(InvalidRequest, match=message):
        engine_with(blocks=16).prepare(request_)
