"""Sleep and weight updates on the CUDA back end, against the same engine awake or a fresh one."""

import gc
from concurrent.futures import Future
from hashlib import sha256
from unittest import mock

import pytest
import torch

from prefixserve.workers.building import assembly, offload
from prefixserve.workers.common.protocol.control import SLEEP_PARTS, Weights
from prefixserve.workers.common.protocol.requests import Media
from prefixserve.workers.models.checkpoint import ModelError
from prefixserve.workers.serving.training.weight_updates import WeightUpdates
from support.adapters import save_adapter
from support.backends import ON_GPU, backend
from support.checkpoints import HYBRID, save_tiny_model
from support.engines import answer, make_engine
from support.fake_runner import FixedCosts
from support.images import Oracle, encoded, noise, turn

SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
PROMPT = list(range(10, 50 if ON_GPU else 14))
MIB = 2**20
on_gpu = pytest.mark.skipif(not ON_GPU, reason="emulation has no device memory, and is slow")


class Worker:
    """An engine, and a stand-in for its loop that runs each command at once."""

    def __init__(self, model, folder, **settings):
        graphs = {"batch_sizes": (1,), "token_counts": (1, 4) if ON_GPU else (1,)}
        sizes = {"max_step_tokens": 48 if ON_GPU else 4, "max_running_sequences": 2}
        defaults = sizes | {"graphs": graphs, "speculation": {"drafter": "none"}}
        kernels = None if ON_GPU else backend("emulated-float32")
        with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts()):
            self.engine = make_engine(model, kernels, dtype="float32", **defaults | settings)
        self.updates = WeightUpdates(self, folder / "copies")

    @property
    def worker_info(self):
        return self.engine.worker_info

    def execute(self, command, slow):
        future = Future()
        future.set_result(command.run(self.engine))
        return future

    def logprobs(self, prompt=PROMPT, **fields):
        delta = answer(self.engine, prompt, 8 if ON_GPU else 2, logprobs=0, **fields)
        return [entry.logprob for entry in delta.logprobs]

    def sleep(self, level, parts=SLEEP_PARTS):
        self.updates.move_to(self.updates.current, level, parts)

    def update(self, folder):
        weights = Weights(sha256(folder.encode()).hexdigest(), folder)
        self.updates.make_room()
        try:
            self.updates.stage(weights)
        except ModelError:
            self.sleep(0)
            raise
        self.updates.move_to(weights, 0, ())

    def held_bytes(self):
        """Returns the sizes of the KV cache's memory, and of that of the embeddings."""
        runner = self.engine.runner
        decoder = getattr(runner, "decoder", None)
        table = decoder.embeddings.input.data if decoder else torch.empty(0)
        return [each.untyped_storage().nbytes() for each in (runner.cache, table)]


def same(logprobs):
    return pytest.approx(logprobs, abs=1e-3)


def saved(folder, **fields):
    return [save_tiny_model(folder / f"{seed}", seed=seed, **SHAPE | fields) for seed in (1, 2)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("steps"), num_hidden_layers=1)


def test_each_part_sleeps_and_wakes_by_itself(models, tmp_path):
    worker = Worker(models[0], tmp_path)
    expected, awake = worker.logprobs(), worker.held_bytes()
    for level in (1, 2):
        worker.sleep(level)
        assert worker.held_bytes() == [0, 0]
        worker.sleep(level, ["kv_cache"])
        assert worker.held_bytes() == [0, awake[1]]
        worker.sleep(0)
        assert worker.held_bytes() == awake
        assert worker.logprobs() == same(expected)


def test_an_update_takes_the_caches_room_and_a_failed_one_gives_it_back(models, tmp_path):
    expected = Worker(models[1], tmp_path).logprobs()
    # This cache is smaller than the weights, which must therefore leave the device too.
    worker = Worker(models[0], tmp_path, kv_cache_gb=4e-5, max_context_tokens=64)
    before = worker.logprobs()
    with pytest.raises(ModelError, match="not a folder"):
        worker.update(str(tmp_path / "missing"))
    assert worker.logprobs() == same(before) != expected
    worker.update(models[1])
    assert worker.logprobs() == same(expected)


def test_a_wake_without_memory_can_be_tried_again(models, tmp_path):
    worker = Worker(models[0], tmp_path)
    expected = worker.logprobs()
    worker.sleep(1)
    full = mock.patch.object(offload.Offload, "restore", side_effect=torch.OutOfMemoryError("full"))
    with full, pytest.raises(ModelError, match="could not be taken back: full"):
        worker.sleep(0)
    worker.sleep(0)
    assert worker.logprobs() == same(expected)


@on_gpu
@pytest.mark.parametrize(
    "fields, settings",
    [
        (HYBRID, {}),
        (EXPERTS, {"quantization": "q8_0"}),
        ({}, {"model_impl": "transformers"}),
        ({}, {"kv_host_gb": 0.01, "kv_cache_gb": 2e-4, "max_context_tokens": 64}),
    ],
    ids=["recurrent", "quantised experts", "transformers", "host tier"],
)
def test_every_kind_of_model_sleeps_and_is_updated(tmp_path, fields, settings):
    first, second = saved(tmp_path, **fields)
    expected = Worker(second, tmp_path, **settings).logprobs()
    worker = Worker(first, tmp_path, **settings)
    worker.sleep(1)
    worker.update(second)
    for level in (1, 2):
        worker.sleep(level)
        worker.sleep(0)
        assert worker.logprobs() == same(expected)
        for start in range(60, 64):  # With a tier, these evict the first prompt's blocks.
            worker.logprobs(range(start, start + 40))
        assert worker.logprobs() == same(expected)


@on_gpu
def test_an_adapter_and_a_draft_model_wake_with_the_model(models, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", models[0])
    speculation = {"drafter": "model", "draft_model": models[0]}
    worker = Worker(models[0], tmp_path, lora={"folder": str(tmp_path)}, speculation=speculation)
    expected = [worker.logprobs(), worker.logprobs(adapter=adapter)]
    for level in (1, 2):
        worker.sleep(level)
        worker.sleep(0)
        assert [worker.logprobs(), worker.logprobs(adapter=adapter)] == [*map(same, expected)]


@on_gpu
def test_a_vision_tower_wakes_with_the_model(tiny_vision_model, tmp_path):
    oracle, image = Oracle(tiny_vision_model), noise(1)
    prompt = oracle.inputs([turn(image, "?")], [image])["input_ids"][0].tolist()
    places = [at for at, token in enumerate(prompt) if token == oracle.processor.image_token_id]
    media = (Media(b"digest", places[0], places[-1] + 1 - places[0], encoded(image)),)
    worker = Worker(tiny_vision_model, tmp_path, images={"feature_cache_mb": 0})
    expected = worker.logprobs(prompt, media=media)
    for level in (1, 2):
        worker.sleep(level)
        worker.sleep(0)
        assert worker.logprobs(prompt, media=media) == same(expected)


@on_gpu
def test_sleep_gives_the_memory_to_the_driver_and_updates_leak_none(tmp_path):
    first, second = saved(tmp_path, hidden_size=1024, intermediate_size=8192)  # 200 MiB each
    gc.collect()
    torch.cuda.empty_cache()
    worker = Worker(first, tmp_path, kv_cache_gb=1)
    worker.logprobs()
    torch.cuda.empty_cache()
    awake = torch.cuda.memory_reserved()
    for level in (1, 2):
        worker.sleep(level)
        assert awake - torch.cuda.memory_reserved() > (1024 + 170) * MIB
        worker.sleep(0)
    torch.cuda.reset_peak_memory_stats()
    for folder in [second, first] * 2:
        worker.update(folder)
    assert torch.cuda.max_memory_reserved() < awake + 150 * MIB
