"""How an engine keeps a pipeline's stages busy. The fuzz checks its answers."""

import pytest

from prefixserve.workers.common.protocol.worker_info import Capacity
from support.engines import make_request, run
from support.fake_runner import FixedCosts, fake_engine


def steps_of(stages, *requests, costs=None):
    """Run the requests. Return each step, with how many others were in flight when it was sent."""
    capacity = Capacity(2048, 32, 256, 999, 4, (None,))
    engine = fake_engine(capacity, costs=costs, stages=stages)
    runner = engine.runner
    runner.asynchronous = True
    submit, sent = runner.submit, []
    runner.submit = lambda step: sent.append((step, len(runner.queue))) or submit(step)
    outputs = run(engine, *requests)
    alone = run(fake_engine(capacity), *requests)
    assert [each.deltas for each in outputs] == [each.deltas for each in alone]
    assert [each.prefill.logprobs for each in outputs] == [each.prefill.logprobs for each in alone]
    return sent


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("samples", [1, 12], ids=["requests", "samples of one request"])
def test_decoding_sequences_are_shared_evenly_among_a_step_for_each_stage(stages, samples):
    requests = [make_request([1, 2], 30, 1.0, samples, seed=seed) for seed in range(12 // samples)]
    steady = steps_of(stages, *requests)[3 * stages : -3 * stages]
    assert {(len(step.decodes), ahead) for step, ahead in steady} == {(12 // stages, stages - 1)}


@pytest.mark.parametrize("scored", [False, True])
def test_a_long_prompts_chunks_follow_each_other_through_the_stages(scored):
    request = make_request([1, 2, 3] * 400, 1, logprobs=1, prompt_logprobs=scored)
    assert [ahead for _, ahead in steps_of(3, request)] == [0, 1, 2, 2, 2]


@pytest.mark.parametrize(("stages", "chunks"), [(2, [48] * 4 + [8]), (4, [32] * 6 + [8])])
def test_a_prompt_that_would_fit_one_step_is_cut_so_that_the_stages_share_it(stages, chunks):
    """A step's fixed cost is that of 10 tokens, so chunks of sqrt(2000 / (stages - 1)) are best."""
    steps = steps_of(stages, make_request([1, 2] * 100, 1), costs=FixedCosts(0.1, 0.01))
    assert [len(step.chunks[0].tokens) for step, _ in steps] == chunks
