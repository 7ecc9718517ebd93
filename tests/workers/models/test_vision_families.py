"""Each vision family against transformers, and the promise with M-RoPE and two-way attention."""

import pytest

from prefixserve.configs.images import ImageSettings
from prefixserve.router.frontend.images.files import ImageFile
from prefixserve.router.frontend.images.vision import Vision
from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.common.protocol.requests import Progress
from prefixserve.workers.models.vision import cpu_modules
from support.backends import CUDA, backend
from support.engines import ON_GPU, answer, make_request, merge, run
from support.images import encoded, noise
from support.vision_families import FAMILIES, ServedFamily

exact = pytest.mark.skipif(ON_GPU, reason="a GPU's matrix products vary with the batch")
WIDE, TALL, TINY = noise(1, (101, 37)), noise(2, (23, 61)), noise(3, (5, 7))
TURN = ("Is ", WIDE, TALL, " like\n", TINY, "?")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    made = {}

    def of(name):
        if name not in made:
            made[name] = ServedFamily(name, tmp_path_factory.mktemp(name))
        return made[name]

    return of


@pytest.mark.parametrize("name", FAMILIES)
def test_several_images_of_awkward_sizes_match_transformers(served, name):
    served(name).assert_matches(served(name).engine(), TURN)


@pytest.mark.parametrize("kernels", ["reference", CUDA])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_other_back_ends_match_transformers(served, name, kernels):
    settings = {"max_step_tokens": 64, "max_running_sequences": 2, "graphs": {"enabled": False}}
    engine = served(name).engine(kernels=backend(kernels), **settings)
    served(name).assert_matches(engine, (noise(4, (9, 25)), "?"), max_tokens=2)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_a_router_counts_the_processors_tokens_for_any_size(served, name):
    sizes = [(1, 1), (12, 12), (20, 4), (199, 1), (2, 300), (44, 36), (49, 50), (333, 777)]
    for size in sizes:
        if name == "mistral3" and max(size) > 48 * min(size):
            continue  # its processor rounds such an image down to nothing
        picture = noise(size=size)
        expected = served(name).oracle.inputs(picture)["input_ids"][0].tolist()
        assert served(name).prompt(picture)[0] == expected, size


@exact
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_chunks_batches_hits_drafts_and_failover_change_no_bit(served, name):
    family = served(name)
    whole = family.engine()
    [expected] = run(whole, family.request(*TURN, max_tokens=12))
    [tokens] = [delta.token_ids for delta in expected.deltas]

    chunked = family.engine(max_step_tokens=29, speculation={"drafter": "ngram"})
    others = [make_request(range(5, 40), 30), family.request(TALL, "Hm", max_tokens=30, n=2)]
    request = family.request(*TURN, max_tokens=12, prediction=tuple(tokens))
    assert run(chunked, *others, request)[-1].deltas == expected.deltas

    # The hit ends inside the second image, which then has another text after it.
    partial = family.engine(max_step_tokens=32, images={"feature_cache_mb": 0})
    run(partial, family.request(*TURN[:3], "Other"))
    [output] = run(partial, family.request(*TURN, max_tokens=12))
    assert output.prefill.cached_tokens > 0 and output.deltas == expected.deltas

    resumed = family.request(*TURN, max_tokens=12, resume=(Progress(tuple(tokens[:5])),))
    [rest] = run(whole, resumed)[0].deltas
    assert (rest.token_ids, rest.logprobs) == (tokens[5:], expected.deltas[0].logprobs[5:])


@exact
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_text_has_the_same_bits_with_images_off_and_after_an_image(served, name):
    seeing, blind = served(name).engine(), served(name).engine(images={"max_count": 0})
    run(seeing, served(name).request(*TURN))
    assert answer(seeing, range(5, 99), logprobs=2) == answer(blind, range(5, 99), logprobs=2)


@exact
def test_a_large_tile_is_encoded_a_head_at_a_time_with_the_same_bits(served, monkeypatch):
    family = served("qwen2_5_vl")
    [expected] = run(family.engine(), family.request(WIDE, "?"))
    monkeypatch.setattr(cpu_modules, "_LARGE_TILE", 8)
    assert run(family.engine(), family.request(WIDE, "?"))[0].deltas == expected.deltas


def test_a_two_way_image_waits_for_room_in_a_step_and_is_refused_if_none_has_it(served):
    family = served("gemma3")
    engine = family.engine(max_step_tokens=26)
    texts = [make_request([5 + n, 6], 8 + n) for n in range(4)]
    assert not any(output.error for output in run(engine, *texts, family.request(TALL, "?")))
    with pytest.raises(InvalidRequest, match=r"has 25 tokens.* max_step_tokens is 24"):
        family.engine(max_step_tokens=24).prepare(family.request(TALL, "?"))


def test_a_budget_shrinks_an_image_and_a_sliver_is_refused(served):
    for name in ("qwen3_vl", "gemma4", "mistral3"):
        family = served(name)
        vision = Vision.of(family.checkpoint, ImageSettings(max_tokens=6))
        file = ImageFile(encoded(WIDE), b"", *WIDE.size, False)
        text, tokenize = family.oracle.text(WIDE), family.checkpoint.tokenizer.encode
        prompt, media = vision.prompt(text, [file], tokenize)
        assert 0 < prompt.count(family.checkpoint.config.image_token_id) <= 6
        assert answer(family.engine(), prompt, 1, media=media).token_ids
    with pytest.raises(InvalidRequest, match="Image 1 has 201 x 1 pixels"):
        served("qwen3_vl").prompt(noise(size=(201, 1)))


def test_requests_go_on_when_a_weight_update_replaces_the_tower(served):
    family = served("qwen3_vl")
    engine, other = family.engine(max_step_tokens=16), family.engine()
    running, waiting = (family.request(image, "?") for image in (WIDE, TALL))
    expected = [output.deltas[0].token_ids for output in run(other, running, waiting)]
    engine.add(engine.prepare(running))
    while not engine.scheduler.running:
        engine.step()
    engine.add(engine.prepare(waiting))
    engine.runner.images = family.engine().runner.images
    merged = {}
    while not engine.idle:
        merge(merged, engine.step())
    assert [merged[each.id].deltas[0].token_ids for each in (running, waiting)] == expected
