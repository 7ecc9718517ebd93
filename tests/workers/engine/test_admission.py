import random

import pytest

from prefixserve.workers.common.protocol.requests import Adapter, Media
from prefixserve.workers.common.protocol.worker_info import Capacity
from support.engines import make_request
from support.fake_runner import fake_engine

CAPACITY = Capacity(200, 64, 512, 999, 4)


def adapter(name):
    return Adapter(name, name.encode(), "")


def add(engine, prompt=(1,), max_tokens=30, **fields):
    request = make_request(prompt, max_tokens, **fields)
    engine.add(engine.prepare(request))
    return request.id


def answered(engine):
    return {output.request_id for output in engine.step()}


def test_prompts_of_about_one_length_start_in_the_order_of_their_arrival():
    engine = fake_engine(Capacity(200, 1, 64, 99, 4))
    ids = [add(engine, [1] * length, 1) for length in (3, 1, 2)]
    assert [answered(engine) for _ in ids] == [{each} for each in ids]


def test_a_policy_alone_decides_the_order():
    def shortest_first(prompts, step_tokens):
        return sorted(prompts, key=lambda each: len(each.request.prompt))

    engine = fake_engine(Capacity(200, 1, 64, 99, 4), admission=shortest_first)
    long, short, middle = (add(engine, [1] * length, 1) for length in (3, 1, 2))
    assert [answered(engine) for _ in range(3)] == [{short}, {middle}, {long}]


def test_a_request_that_waits_for_an_adapter_slot_is_passed_by_all_but_one_adapter():
    engine = fake_engine(CAPACITY, max_adapters=2)
    a, b, _, base, _, more_b = (
        add(engine, adapter=name and adapter(name)) for name in ("a", "b", "c", None, "a", "b")
    )
    assert answered(engine) == {a, b, base, more_b}


@pytest.mark.parametrize("slots", [1, 2, 3])
@pytest.mark.parametrize("seed", range(5))
def test_an_endless_stream_for_the_resident_adapters_starves_no_other(slots, seed):
    engine, rng, longest = fake_engine(CAPACITY, max_adapters=slots), random.Random(seed), 12

    def busy_step():
        for name in rng.sample("abc"[:slots], slots):
            add(engine, max_tokens=rng.randint(2, longest), adapter=adapter(name))
        return answered(engine)

    for _ in range(20):
        busy_step()
    rare = add(engine, adapter=adapter("rare"))
    assert any(rare in busy_step() for _ in range(longest))


def test_a_request_that_waits_for_its_images_is_passed_and_keeps_its_adapter_slot():
    engine = fake_engine(CAPACITY, max_adapters=1)
    image = add(engine, [1] * 5, adapter=adapter("a"), media=(Media(b"image", 0, 3),))
    add(engine, adapter=adapter("b"))
    text = add(engine)
    assert [answered(engine) for _ in range(4)] == [{text}] * 3 + [{text, image}]


def test_a_request_that_waits_for_a_block_being_computed_is_passed():
    engine = fake_engine(CAPACITY)
    first, follower, unrelated = (add(engine, [token] * 9) for token in (1, 1, 2))
    assert [answered(engine) for _ in range(2)] == [
        {first, unrelated},
        {first, follower, unrelated},
    ]


@pytest.mark.parametrize(
    "large", [{"n": 4}, {"prompt": [2] * 28}], ids=["in sequences", "in blocks"]
)
def test_small_requests_do_not_pass_a_large_one_that_does_not_fit_yet(large):
    engine = fake_engine(Capacity(200, 4, 64, 8, 4), admission=lambda prompts, _: prompts)
    first = add(engine, [1] * 5, 3)
    add(engine, max_tokens=2, **large)
    add(engine)
    assert [answered(engine) for _ in range(3)] == [{first}] * 3
