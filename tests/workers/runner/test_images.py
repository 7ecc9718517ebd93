import copy
from hashlib import sha256
from itertools import count

import pytest

from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.common.protocol.requests import Beams, Media
from prefixserve.workers.engine.step import ImageKey
from support.adapters import save_adapter
from support.engines import ON_GPU, make_engine, make_request, merge, run
from support.images import TILE_TOKENS, Oracle, encoded, noise, turn
from support.runner_pair import RunnerPair
from support.tiered import reset_cache

exact = pytest.mark.skipif(ON_GPU, reason="a GPU's matrix products vary with the batch")
A, B = noise(1), noise(2)  # of the same size, and five tiles each
TILES = 5


@pytest.fixture(scope="module")
def oracle(tiny_vision_model):
    return Oracle(tiny_vision_model)


@pytest.fixture(scope="module")
def ask(oracle):
    """A request for one turn of texts and pictures, tokenized by transformers."""

    def request(*items, max_tokens=6, files=None, **fields):
        images = [item for item in items if not isinstance(item, str)]
        prompt = oracle.inputs([turn(*items)], images)["input_ids"][0].tolist()
        places = [at for at, token in enumerate(prompt) if token == oracle.processor.image_token_id]
        media = []
        for number, data in enumerate(files or map(encoded, images)):
            own = places[number * TILES * TILE_TOKENS :][: TILES * TILE_TOKENS]
            media.append(Media(sha256(data).digest(), own[0], own[-1] + 1 - own[0], data))
        return make_request(prompt, max_tokens, media=tuple(media), logprobs=0, **fields)

    return request


@pytest.fixture
def start(tiny_vision_model):
    """An engine whose `tiles` counts what its tower has begun. By default it recalls no image."""

    def engine(feature_cache_mb=0, **settings):
        settings = {"max_step_tokens": 256, "speculation": {"drafter": "none"}} | settings
        images = {"feature_cache_mb": feature_cache_mb}
        made = make_engine(tiny_vision_model, images=images, **settings)
        made.tiles = 0
        made.runner.images.tower.vision.embeddings.register_forward_hook(
            lambda *_: setattr(made, "tiles", made.tiles + 1)
        )
        return made

    return engine


@pytest.fixture
def steady_clock(monkeypatch):
    """Encoding is timed. With a second between readings, its share is equal on any machine."""
    ticks = count()
    monkeypatch.setattr("prefixserve.workers.engine.engine.perf_counter", ticks.__next__)


def one(engine, request):
    [output] = run(engine, request)
    assert output.error is None
    return output


def assert_matches(oracle, items, delta):
    images = [item for item in items if not isinstance(item, str)]
    tokens, logprobs = oracle.greedy(oracle.inputs([turn(*items)], images), 6)
    assert delta.token_ids == tokens
    assert [each.logprob for each in delta.logprobs] == pytest.approx(logprobs, abs=3e-4)


@pytest.mark.parametrize("device", ["cuda" if ON_GPU else "cpu", "reference"])
def test_a_batch_with_two_images_one_and_none_matches_transformers(start, ask, oracle, device):
    turns = [("Is", A, "like", B, "?"), (B, "What is it?"), ("Only text",)]
    outputs = run(start(device=device), *(ask(*items) for items in turns))
    for items, output in zip(turns, outputs, strict=True):
        assert_matches(oracle, items, output.deltas[0])


@exact
@pytest.mark.parametrize("settings", [{"max_step_tokens": 7}, {"threads": 2}])
def test_chunks_and_threads_change_nothing_and_each_image_is_encoded_once(start, ask, settings):
    whole, other = start(), start(**settings)
    assert one(other, ask(A, "and", B, "?")).deltas == one(whole, ask(A, "and", B, "?")).deltas
    assert other.tiles == 2 * TILES


def test_an_image_wholly_inside_the_hit_is_neither_decoded_nor_encoded(start, ask, oracle):
    engine, shared = start(), "A long enough shared question. "
    first = ask(A, shared + "One?")
    one(engine, first)
    second = ask(A, shared + "Two?")
    object.__setattr__(second.media[0], "data", b"")
    output = one(engine, second)
    assert output.prefill.cached_tokens >= first.media[0].offset + first.media[0].length
    assert engine.tiles == TILES
    assert_matches(oracle, (A, shared + "Two?"), output.deltas[0])


@pytest.mark.parametrize(("feature_cache_mb", "tiles"), [(0, 2 * TILES), (1, TILES)])
def test_a_hit_that_ends_inside_an_image_works(start, ask, oracle, feature_cache_mb, tiles):
    engine, second = start(feature_cache_mb), ask(A, "Two?")
    one(engine, ask(A, "One?"))
    output, [image] = one(engine, second), second.media
    assert image.offset < output.prefill.cached_tokens < image.offset + image.length
    assert engine.tiles == tiles
    assert_matches(oracle, (A, "Two?"), output.deltas[0])


def test_another_image_of_the_same_size_reuses_nothing(start, ask, oracle):
    engine, first, second = start(1), ask(A, "What?"), ask(B, "What?")
    assert first.prompt == second.prompt
    one(engine, first)
    output = one(engine, second)
    assert output.prefill.cached_tokens == 0
    assert_matches(oracle, (B, "What?"), output.deltas[0])


def test_another_salt_shares_neither_blocks_nor_features(start, ask):
    engine = start(1)
    one(engine, ask(A, "What?", salt="one"))
    assert one(engine, ask(A, "What?", salt="two")).prefill.cached_tokens == 0
    assert engine.tiles == 2 * TILES


def test_a_cache_reset_drops_the_features_too(start, ask):
    engine = start(1)
    one(engine, ask(A, "What?"))
    reset_cache(engine, None)
    assert one(engine, ask(A, "What?")).prefill.cached_tokens == 0
    assert engine.tiles == 2 * TILES


def test_a_second_image_is_the_only_one_encoded(start, ask, oracle):
    engine, text = start(), "This is the first of them. "
    one(engine, ask(A, text))
    output = one(engine, ask(A, text, B, "And this?"))
    assert engine.tiles == 2 * TILES
    assert_matches(oracle, (A, text, B, "And this?"), output.deltas[0])


def test_a_burst_about_one_image_encodes_it_once(start, ask):
    engine = start(1)
    run(engine, *(ask(f"{number}:", A, "?") for number in range(4)))
    assert engine.tiles == TILES


@exact
@pytest.mark.parametrize("fields", [{"n": 2, "temperature": 1.0}, {"beams": Beams(2)}])
def test_preempted_forks_with_images_answer_as_alone(start, ask, steady_clock, fields):
    requests = [ask(image, "What?", max_tokens=60, **fields) for image in (A, B)]
    roomy, tight = start(), start(kv_cache_gb=20 * 16 * 1024 / 2**30)
    alone = [one(roomy, request).deltas for request in requests]
    assert [output.deltas for output in run(tight, *requests)] == alone
    assert tight.stats.preemptions > 0


def test_others_decode_while_an_image_is_encoded(start, ask, steady_clock):
    engine, text, image, merged = start(), ask("Text", max_tokens=1500), ask(A, "What?"), {}
    for request in (image, text):
        engine.add(engine.prepare(request))
    while engine.tiles < TILES:
        merge(merged, engine.step())
    assert len(merged[text.id].deltas[0].token_ids) > 1
    assert image.id not in merged


def test_a_cancelled_request_is_encoded_no_further(start, ask, steady_clock):
    engine, request = start(), ask(A, "and", B, "?")
    engine.add(engine.prepare(request))
    while not engine.tiles:
        engine.step()
    engine.cancel(request.id)
    one(engine, ask("Text"))
    assert engine.tiles == 1
    assert engine.load().blocks_used == 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encoded(B)[:3000], "Image 2 cannot be decoded: image file is truncated"),
        (encoded(noise(size=(60, 10))), "Image 2 needs 48 image tokens, but the prompt has 80"),
    ],
    ids=["truncated", "of another size"],
)
def test_a_bad_image_fails_only_its_own_request(start, ask, oracle, data, message):
    engine = start()
    bad, good = run(engine, ask(A, "and", B, "?", files=[encoded(A), data]), ask(A, "What?"))
    assert isinstance(bad.error, InvalidRequest) and message in bad.error.message
    assert_matches(oracle, (A, "What?"), good.deltas[0])
    assert engine.load().blocks_used == 0


def test_an_image_token_outside_an_image_is_an_ordinary_token(start, ask, oracle):
    assert_matches(oracle, ("An <image> tag",), one(start(), ask("An <image> tag")).deltas[0])


def test_an_adapter_of_the_decoder_works_with_images(start, ask, oracle, tmp_path):
    adapted = copy.copy(oracle)
    adapted.model = copy.deepcopy(oracle.model)  # PEFT adapts it in place
    adapter = save_adapter(tmp_path, adapted.model, target_modules=r".*text_model.*[qv]_proj")
    output = one(start(lora={"folder": "."}), ask(A, "What?", adapter=adapter))
    assert_matches(adapted, (A, "What?"), output.deltas[0])


@exact
def test_steps_with_images_give_the_same_results_on_a_second_runner(start, ask, steady_clock):
    engine = start(max_step_tokens=50)
    pair = engine.runner = RunnerPair(engine.runner, start(max_step_tokens=50).runner)
    outputs = run(engine, ask(A, "and", B, "?", n=2), ask("See", B, "!"), ask("Text"))
    assert not any(output.error for output in outputs)
    named = [rows for step in pair.steps for chunk in step.chunks for rows in chunk.images]
    assert len({rows.image for rows in named}) == 2 and any(rows.first for rows in named)


def test_features_are_let_go_once_they_are_fed(start, ask):
    engine, request = start(), ask(A, "What?", max_tokens=50)
    engine.add(engine.prepare(request))
    key = ImageKey("", request.media[0].digest, TILES * TILE_TOKENS)
    while engine.runner.images.recall(key) is None:
        assert not engine.step()
    while not engine.step():
        pass
    assert engine.runner.images.recall(key) is None


def test_an_adapter_of_the_tower_is_refused(start, ask, oracle, tmp_path):
    adapter = save_adapter(tmp_path, copy.deepcopy(oracle.model), target_modules=["q_proj"])
    with pytest.raises(InvalidRequest, match=r"holds \S+vision_model"):
        start(lora={"folder": "."}).prepare(ask(A, "What?", adapter=adapter))
