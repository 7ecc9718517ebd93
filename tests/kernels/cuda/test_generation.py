"""A tiny model generates through the CUDA back end's own launch code."""

import warnings
from array import array
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from msgspec import structs
from torch.overrides import TorchFunctionMode

from prefixserve.workers.building import assembly
from prefixserve.workers.engine.drafting.speculator import Speculator
from prefixserve.workers.engine.step import QueryChunk, Step
from prefixserve.workers.engine.warmup import synthetic_step
from prefixserve.workers.runner import staging
from prefixserve.workers.runner.inputs import Shape
from prefixserve.workers.runner.staging import Download
from support.adapters import save_adapter
from support.backends import CUDA, ON_GPU, backend
from support.checkpoints import save_tiny_model
from support.engines import answer, make_engine, make_request, run
from support.fake_runner import FixedCosts

SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
BUCKETS = {"batch_sizes": (1, 4), "token_counts": (1, 6, 16)}
PROMPT = list(range(10, 80))


def start(model, name, **settings):
    """Drafts cost nothing, and host and device have separate memory even under emulation."""
    settings = {"max_step_tokens": 48, "max_running_sequences": 4, "kv_cache_gb": 4e-4} | settings
    buffers = staging._buffers

    def separate(size, device):
        host, on_device = buffers(size, device)
        return (host.clone() if host is on_device else host), on_device

    with (
        mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts()),
        mock.patch.object(staging, "_buffers", separate),
    ):
        return make_engine(model, backend(name), max_context_tokens=96, **settings)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_model(folder, "gemma3_text", tie_word_embeddings=False, **SHAPE, **WINDOWED)


@pytest.fixture(scope="module")
def engine(model):
    return start(model, f"{CUDA}-float32", graphs=BUCKETS)


def tokens_of(outputs):
    return [[delta.token_ids for delta in output.deltas] for output in outputs]


def test_tokens_are_the_references_with_drafts_padding_windows_forks_and_an_adapter(
    model, tmp_path
):
    modules = ["v_proj", "down_proj", "embed_tokens", "lm_head"]
    adapter = save_adapter(tmp_path, model, spread=0.3, target_modules=modules)
    lora = {"folder": ".", "max_resident": 1, "max_rank": 4}
    sampled = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3}
    requests = [
        make_request(PROMPT, 9, logprobs=3),
        make_request(PROMPT[:21], 4, adapter=adapter),
        make_request(PROMPT[5:14], 6, n=2, **sampled),
    ]
    plain = start(model, "reference", lora=lora, speculation={"drafter": "none"})
    expected = run(plain, *requests)
    assert answer(plain, PROMPT[:21], 4).token_ids != expected[1].deltas[0].token_ids

    guess = expected[0].deltas[0].token_ids.copy()
    guess[5] += 1
    requests[0] = replace(requests[0], prediction=guess)
    engine = start(model, f"{CUDA}-float32", graphs=BUCKETS | {"batch_sizes": (4,)}, lora=lora)
    gpu = engine.runner.decoder.kernels.gpu
    with mock.patch.object(gpu, "capture", side_effect=AssertionError("captured while serving")):
        outputs = run(engine, *requests)
    assert tokens_of(outputs) == tokens_of(expected)
    assert 0 < engine.stats.accepted_drafts < engine.stats.drafts
    for ours, theirs in zip(*(o[0].deltas[0].logprobs for o in (outputs, expected)), strict=True):
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"] if ON_GPU else ["bfloat16"])
def test_graphs_equal_eager_steps_of_the_same_shapes(model, dtype):
    graphs = {"batch_sizes": (1,), "token_counts": (1, 16)}
    replayed, eager = (
        answer(
            start(model, f"{CUDA}-{dtype}", graphs=each),
            PROMPT[:16],
            4,
            logprobs=5,
            speculative=False,
        )
        for each in (graphs, {"enabled": False})
    )
    assert replayed == eager


@pytest.mark.parametrize(
    ("tokens", "chunks", "shape"),
    [(1, 1, (1, 1)), (2, 1, (6, 1)), (3, 3, (6, 4)), (16, 2, (16, 4)), (17, 2, (17, 2))],
)
def test_a_step_takes_the_smallest_bucket_that_holds_it(engine, tokens, chunks, shape):
    assert engine.runner.replays.fit(tokens, chunks, False) == Shape(*shape)


def test_padding_writes_nothing_even_after_a_fuller_step(engine):
    runner = engine.runner
    runner.submit(synthetic_step(runner.capacity, sequences=4, tokens=4)).result()
    runner.cache.fill_(7)
    tables = [tuple(array("i", [block]).tobytes() for block in own) for own in ((2, 3), (5, 6))]
    chunks = [QueryChunk([9] * 4, 0, tables[0]), QueryChunk([9] * 3, 0, tables[1])]
    runner.submit(Step((), chunks, ())).result()
    pages = runner.cache[0].unflatten(-1, (2, runner.capacity.block_size, -1))  # of one KV head
    written = (pages != 7).any(-1).any(1).nonzero().tolist()
    counts = {2: 4, 3: 4, 5: 3, 6: 3}
    assert written == [[block, at] for block, count in counts.items() for at in range(count)]


@contextmanager
def waits_for_device():
    """Yields a list that gets an entry whenever the host waits."""
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as waits:
                warnings.filterwarnings("ignore")
                warnings.filterwarnings("always", ".*called a synchronizing")
                yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return

    reads = {"item", "tolist", "cpu", "numpy", "nonzero", "to", "__bool__", "__int__", "__float__"}
    waits = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            copies = name == "copy_" and args[0].dtype == torch.uint8  # a staging buffer
            if name in reads or (copies and not kwargs.get("non_blocking")):
                waits.append(name)
            return function(*args, **kwargs)

    with Watch():
        yield waits


@pytest.mark.parametrize("logprobs", [-1, 1])
@pytest.mark.parametrize("shape", [(1, 1, 0), (2, 3, 2), (2, 20, 0)], ids=str)
def test_a_step_waits_for_the_device_once_and_only_in_its_future(engine, shape, logprobs):
    runner = engine.runner
    step = synthetic_step(runner.capacity, *shape)
    params = structs.replace(step.sampling_requests[0].params, logprobs=logprobs)
    sampling_requests = [structs.replace(draw, params=params) for draw in step.sampling_requests]
    fetch = mock.patch.object(Download, "wait", autospec=True, side_effect=Download.wait)
    with fetch as fetched, waits_for_device() as waits:
        future = runner.submit(Step([(7, 8)], step.chunks, sampling_requests))
        assert not waits and not fetched.called
        future.result()
    assert fetched.call_count == 1 and len(waits) <= 1


def test_overlapped_steps_keep_their_tokens_on_the_device(model, engine, monkeypatch):
    requests = [
        make_request(PROMPT[:5], 4),
        make_request(PROMPT[5:8], 3, 0.9, repetition_penalty=1.3),
        make_request(PROMPT[8:9], 4, 0.9, grammar="start: /[a-m]{30}/"),
    ]
    expected = tokens_of(run(start(model, "reference"), *requests))
    submit, carried = engine.runner.submit, []

    def submit_without_waiting(step):
        carried.append(step.decodes.carried)
        with waits_for_device() as waits:
            future = submit(step)
        assert not waits
        return future

    monkeypatch.setattr(engine.runner, "asynchronous", True)
    monkeypatch.setattr(engine.runner, "submit", submit_without_waiting)
    monkeypatch.setattr(engine, "speculator", Speculator([], engine.costs, 0))
    assert tokens_of(run(engine, *requests)) == expected
    assert carried == [False, True, True, True]


def test_adapters_add_two_launches_to_each_matmul(model, monkeypatch):
    lora, names = {"folder": ".", "max_resident": 1, "max_rank": 4}, []
    gpu = backend(f"{CUDA}-float32").gpu
    engine = start(model, f"{CUDA}-float32", graphs={"enabled": False}, lora=lora)
    _, run_layers = engine.runner.replays.unrecorded(Shape(48, 1, adapters=True))
    monkeypatch.setattr(
        gpu, "launch_triton", lambda kernel, *_, **__: names.append(kernel.__name__)
    )
    run_layers()
    matmuls = 2 * 4  # in each layer: Q, K and V; the output; gate and up; down
    assert names.count("project_down") == names.count("project_up") == matmuls


def test_quantised_weights_serve_under_graphs_with_an_adapter_and_8_bit_kv(model, tmp_path):
    adapter = save_adapter(tmp_path, model, spread=0.3, target_modules=["v_proj"])
    settings = {
        "quantization": "q4_0",
        "lora": {"folder": ".", "max_resident": 1, "max_rank": 4},
        "graphs": {"batch_sizes": (1,), "token_counts": (4,)},
    }
    engines = [start(model, f"{name}-float32-int8", **settings) for name in (CUDA, "reference")]
    assert engines[0].runner.cache.dtype == torch.int8
    assert engines[0].runner.decoder.embeddings.output.data.dtype == torch.uint8
    ours, theirs = (
        answer(engine, PROMPT[:3], 2, logprobs=2, adapter=adapter) for engine in engines
    )
    for own, expected in zip(ours.logprobs, theirs.logprobs, strict=True):
        assert dict(own.top) == pytest.approx(dict(expected.top), abs=1e-2)
