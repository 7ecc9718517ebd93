"""A step is all that a runner needs, beside the requests that it has prepared."""

import pytest
from msgspec.structs import replace

from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.engine.drafting.lookup import LookupDrafter
from prefixserve.workers.engine.drafting.speculator import Speculator
from prefixserve.workers.engine.warmup import synthetic_step
from support.adapters import save_adapter
from support.engines import answer, make_engine, make_request, run
from support.fake_runner import FixedCosts
from support.runner_pair import RunnerPair

PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def start(tiny_model):
    lora = {"folder": ".", "max_resident": 1}
    return lambda: make_engine(tiny_model, max_step_tokens=32, lora=lora)


def test_encoded_steps_give_the_same_results_on_a_second_runner(start, tiny_model, tmp_path):
    engine, other = start(), start()
    prediction = tuple(answer(other, PROMPT, 20).token_ids)
    engine.speculator = Speculator([LookupDrafter()], FixedCosts(), 5)
    pair = engine.runner = RunnerPair(engine.runner, other.runner)
    adapters = [save_adapter(tmp_path / str(seed), tiny_model, seed) for seed in range(2)]
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {7: 3.0}}
    requests = [
        make_request(PROMPT, 20, logprobs=3, **fields)
        for fields in [
            {"prediction": prediction},
            {"adapter": adapters[0], "temperature": 0.9, "n": 2, "top_p": 0.9, **penalties},
            {"adapter": adapters[1], "beams": Beams(2)},
            {"grammar": "start: /[a-m]{30}/", "temperature": 1.0, "token_ids": {2}},
            {"prompt_logprobs": True},
        ]
    ]
    assert not any(output.error for output in run(engine, *requests))

    chunks = [chunk for step in pair.steps for chunk in step.chunks]
    sampling_requests = [request for step in pair.steps for request in step.sampling_requests]
    assert {chunk.adapter for chunk in chunks} == {None, *(each.digest for each in adapters)}
    rows = [step.decodes for step in pair.steps]
    assert any(each.num_tokens > len(each) for each in rows), "no decoding row had drafts"
    constraints = [constraint for each in rows for constraint in each.constraints.values()]
    for field in ("history", "masks"):
        assert any(getattr(request, field) for request in sampling_requests)
        assert any(getattr(constraint, field) for constraint in constraints)
    assert any(step.copies for step in pair.steps) and any(
        step.prompt_logprobs_requests for step in pair.steps
    )


def test_a_result_outlasts_the_next_submission(start):
    runner = start().runner
    one = synthetic_step(runner.capacity, sequences=1, tokens=4)
    steps = [replace(one, chunks=[replace(one.chunks[0], tokens=[n] * 4)]) for n in (5, 90, 200)]
    in_turn = [runner.submit(step).result() for step in steps]
    futures = [runner.submit(step) for step in steps]
    assert [future.result() for future in futures] == in_turn
    assert in_turn[0] != in_turn[-1]
