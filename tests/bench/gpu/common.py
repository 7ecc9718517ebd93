"""What the GPU benchmarks share: sizes, timing, and engines with random weights."""

import argparse
import random
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from bench.common.measure import Figure, seconds
from prefixserve.workers.building import assembly
from prefixserve.workers.models.loading.safetensors import SafetensorsFiles
from support.backends import backend
from support.checkpoints import tiny_tokenizer
from support.engines import make_engine, make_request, run
from support.fake_runner import FixedCosts


@dataclass(frozen=True)
class Sizes:
    """The batch sizes, lengths and repetitions of a benchmark run."""

    batches: tuple[int, ...] = (1, 64)
    context: int = 1024  # tokens before the first decoded one
    prefill: int = 4096
    long_context: int = 32_768
    drafts: int = 4
    rounds: int = 20
    stream_bytes: int = 1 << 30  # far more than the card's caches hold
    matrix_side: int = 8192


# What emulation can afford.
TINY_SIZES = Sizes(
    (2,), 5, prefill=8, long_context=20, drafts=1, rounds=1, stream_bytes=4096, matrix_side=16
)
TINY_SHAPE = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
TINY_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TINY_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}


def shrunk(shape):
    """Return a model's config fields at sizes that emulation can afford."""
    experts = TINY_EXPERTS if "num_experts" in shape else {}
    return shape | TINY_SHAPE | experts | (TINY_HYBRID if "layer_types" in shape else {})


def parse_arguments(description, option, choices):
    """Return the selected `choices`, the back end, and whether it is emulated."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(option, dest="chosen", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--emulate", action="store_true", help="rehearse, with no card")
    arguments = parser.parse_args()
    kernels = backend(f"{'emulated' if arguments.emulate else 'cuda'}-{arguments.dtype}")
    if arguments.emulate:
        print("Emulated on the CPU, at tiny sizes: these figures say nothing of a GPU.")
    else:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.dtype}")
    return arguments.chosen, kernels, arguments.emulate


def timed(work, rounds):
    """Return the seconds until the device finishes `work`, after one round of warm-up."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    return Figure(tuple([seconds(lambda: (work(), wait())) for _ in range(1 + rounds)][1:]))


def device_seconds(kernels, launches, rounds):
    """Return the mean time of `launches`, replayed as one graph with no Python between them."""
    replay = kernels.gpu.capture(lambda: [launch() for launch in launches])
    return timed(replay, rounds).median / len(launches)


def measure_card(kernels, sizes):
    """Return the GPU's bytes a second, the better of reading and copying, and its matmul rate."""
    tensor = partial(torch.randn, dtype=kernels.dtype, device=kernels.device)
    source, target = tensor(2, sizes.stream_bytes // kernels.dtype.itemsize)
    a, b, product = tensor(3, sizes.matrix_side, sizes.matrix_side)

    def rate(amount, work, repeats=10):
        return repeats * amount / timed(lambda: [work() for _ in range(repeats)], 5).median

    bandwidth = max(
        rate(source.nbytes, source.sum), rate(2 * source.nbytes, partial(target.copy_, source))
    )
    return bandwidth, rate(2 * len(a) ** 3, partial(torch.mm, a, b.T, out=product))


def random_peer(kernels, shape, sizes, context):
    """Return a random transformers model, long enough to decode from `context` tokens."""
    positions = max(context + _max_decoded(sizes), sizes.prefill + 32)
    config = transformers.AutoConfig.for_model(**shape, max_position_embeddings=positions)
    with kernels.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=kernels.dtype).eval()


def start_engine(kernels, peer, sizes, **settings):
    """Start an engine on the peer's weights. It drafts nothing, so it needs no calibration."""
    config, weights, batch = peer.config, peer.state_dict(), max(sizes.batches)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    tokens = batch * (sizes.context + _max_decoded(sizes)) + 2 * config.max_position_embeddings
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(SafetensorsFiles, "tensor", lambda _, name, shape=None: weights[name]),
        mock.patch.object(assembly, "check_tensor_names"),
        mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts()),
    ):
        # The file holds only the names. The weights never leave the card.
        save_file({name: torch.zeros(1) for name in weights}, f"{folder}/model.safetensors")
        config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        defaults = {
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "kv_cache_gb": tokens * token_bytes * kernels.dtype.itemsize / 2**30,
            "max_step_tokens": sizes.prefill,
            "max_running_sequences": batch,
            "speculation": {"drafter": "none"},
            "graphs": {"batch_sizes": sizes.batches, "token_counts": sizes.batches},
        }
        return make_engine(folder, kernels, **defaults | settings)


def random_request(engine, prompt_tokens, max_tokens, adapter=None):
    prompt = random.choices(range(engine.worker_info.vocabulary), k=prompt_tokens)
    return make_request(prompt, max_tokens, temperature=0.7, top_p=0.9, adapter=adapter)


def time_steps(engine, lengths, sizes, prefill=0, adapters=(None,)):
    """Time whole steps, from scheduling to text, of sequences that decode from these lengths.

    With `prefill`, each step also takes a new prompt of that many tokens. Nothing but the engine
    waits for the device, so one step's host work overlaps another's device work, as in a server.
    """
    turns = cycle(adapters)

    def step():
        if prefill:
            engine.add(engine.prepare(random_request(engine, prefill, 1, next(turns))))
        return engine.step()

    with _decoding(
        engine, [random_request(engine, n, _max_decoded(sizes), next(turns)) for n in lengths]
    ):
        step(), step()
        samples = tuple([seconds(step) for _ in range(sizes.rounds)])
        answered = len(step())
        assert answered == len(lengths) + bool(prefill), f"a step answered {answered} requests"
    return Figure(samples)


def time_prefill(engine, sizes, adapter=None):
    def prefill():
        [output] = run(engine, random_request(engine, sizes.prefill, 1, adapter))
        assert output.prefill.cached_tokens == 0

    return timed(prefill, sizes.rounds)


@contextmanager
def _decoding(engine, requests):
    for request in requests:
        engine.add(engine.prepare(request))
    waiting = {request.id for request in requests}
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    yield
    for request in requests:
        engine.cancel(request.id)
    run(engine)


def _max_decoded(sizes):
    """The most tokens that a sequence decodes: while others are prefilled, and then while timed."""
    return 2 * sizes.rounds + 32
