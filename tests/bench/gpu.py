"""Each CUDA kernel and the whole step, beside the card's measured limits and beside transformers.

The weights are random, in the shapes of Llama 3.2 1B, Llama 3.1 8B, a quarter of the layers of
Qwen3-30B-A3B and half of Qwen3.5-9B's, so nothing is downloaded. Both copies of the 8B model, with
their caches, need about 60 GB.
"""

import argparse
import gc
import random
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from measure import Figure, print_table, seconds, verdict
from safetensors.torch import save_file

from prefixserve.kernels.draws import Strategy
from prefixserve.kernels.interface import Rotation
from prefixserve.workers import assembly
from prefixserve.workers.engine.warmup import synthetic_step
from prefixserve.workers.models.layers.experts import Experts
from prefixserve.workers.models.layers.recurrent import Recurrent
from prefixserve.workers.models.loading.safetensors import SafetensorsFiles
from prefixserve.workers.runner.inputs import Shape

sys.path.insert(0, str(Path(__file__).parents[1]))
from gpu_experts import expert_operations, expert_work
from gpu_quantised import product, quantised_matrices
from gpu_recurrent import recurrent_operations, recurrent_work

from gpu_kit.events import emit
from gpu_kit.plan import MODELS, QUANTISED
from support.backends import backend
from support.checkpoints import tiny_tokenizer
from support.draws import Row, stage
from support.engines import make_engine, make_request
from support.fake_runner import FixedCosts

SAMPLING = {
    "greedy": {},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k, top-p, penalty": {
        "temperature": 0.7,
        "top_k": 50,
        "top_p": 0.9,
        "repetition": 1.1,
        "history": list(range(100)),
    },
}
DECODE_TARGET, PREFILL_TARGET, SAMPLING_TARGET = 0.75, 0.6, 0.03


@dataclass(frozen=True)
class Sizes:
    batches: tuple[int, ...] = (1, 64)
    context: int = 1024  # tokens before the first decoded one
    prefill: int = 4096
    drafts: int = 4
    rounds: int = 20
    stream_bytes: int = 1 << 30  # far more than the card's caches hold
    matrix_side: int = 8192


# What emulation can afford.
TINY_SIZES = Sizes((2,), 5, prefill=8, drafts=1, rounds=1, stream_bytes=4096, matrix_side=16)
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


def timed(work, rounds):
    """Seconds until the device has finished, after one round of warm-up."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    return Figure(tuple([seconds(lambda: (work(), wait())) for _ in range(1 + rounds)][1:]))


def device_seconds(kernels, launches, rounds):
    """The mean of `launches`, replayed as one graph so that no Python lies between them."""
    replay = kernels.gpu.capture(lambda: [launch() for launch in launches])
    return timed(replay, rounds).median / len(launches)


def measure_card(kernels, sizes):
    """Bytes a second, as the better of reading and copying, and operations a second."""
    tensor = partial(torch.randn, dtype=kernels.dtype, device=kernels.device)
    source, target = tensor(2, sizes.stream_bytes // kernels.dtype.itemsize)
    a, b, product = tensor(3, sizes.matrix_side, sizes.matrix_side)

    def rate(amount, work, repeats=10):
        return repeats * amount / timed(lambda: [work() for _ in range(repeats)], 5).median

    bandwidth = max(
        rate(source.nbytes, source.sum), rate(2 * source.nbytes, partial(target.copy_, source))
    )
    return bandwidth, rate(2 * len(a) ** 3, partial(torch.mm, a, b.T, out=product))


def build(kernels, shape, sizes):
    """A model of transformers, and an engine with a copy of its weights."""
    context = 32 + max(sizes.context + 2 * sizes.rounds, sizes.prefill)
    config = transformers.AutoConfig.for_model(**shape, max_position_embeddings=context)
    with kernels.device:
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=kernels.dtype).eval()
    weights = peer.state_dict()
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    tokens = max(sizes.batches) * (sizes.context + 2 * sizes.rounds + 32) + context
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(SafetensorsFiles, "tensor", lambda _, name, shape=None: weights[name]),
    ):
        # The file holds only the names. The weights never leave the card.
        save_file({name: torch.zeros(1) for name in weights}, f"{folder}/model.safetensors")
        config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        engine = make_engine(
            folder,
            kernels,
            dtype=str(kernels.dtype).removeprefix("torch."),
            kv_cache_gb=tokens * token_bytes * kernels.dtype.itemsize / 2**30,
            max_step_tokens=sizes.prefill,
            max_running_sequences=max(sizes.batches),
            speculation={"drafter": "none"},
        )
    return engine, peer


def sublayers(decoder):
    """The attention mixers, the recurrent ones, and each layer's feed-forward."""
    mixers, mlps = ([layer.branches[at].sublayer for layer in decoder.layers] for at in (0, 1))
    recurrent = [mixer for mixer in mixers if isinstance(mixer, Recurrent)]
    return [mixer for mixer in mixers if not isinstance(mixer, Recurrent)], recurrent, mlps


def projections(decoder):
    """{name: its matrix in each layer}"""
    attentions, recurrent, mlps = sublayers(decoder)
    found = {
        "qkv": [attention.qkv.matrix for attention in attentions],
        "attention_output": [attention.output.matrix for attention in attentions],
    }
    if recurrent:
        found["recurrent_input"] = [mixer.project.matrix for mixer in recurrent]
        found["recurrent_output"] = [mixer.output.matrix for mixer in recurrent]
    if isinstance(mlps[0], Experts):
        return found | {"router": [mlp.router.matrix for mlp in mlps]}
    return found | {
        "gate_up": [mlp.gate_up.matrix for mlp in mlps],
        "down": [mlp.down.matrix for mlp in mlps],
    }


def operations(runner, quantised, sequences, tokens, earlier):
    """For one step, {name: (a launch for each layer, bytes that one moves, its operations)}.

    Each launch has its own layer's weights and cache, so that none finds them in the card's L2.
    """
    decoder, rows = runner.decoder, sequences * tokens
    [attention, *_], recurrent, mlps = sublayers(decoder)
    kernels, model, heads = decoder.kernels, decoder.model, attention.heads
    layers, size, shape = decoder.layers, kernels.dtype.itemsize, Shape(rows, sequences)
    runner.inputs.fill(
        synthetic_step(runner.capacity, sequences, tokens, 0, earlier).spans, shape, None
    )
    runner.inputs.staging.upload()
    batch, cache = runner.inputs.batch(shape), runner.cache.normal_()
    levels = [decoder.layout.layer_cache(cache, layer) for layer in model.caches]
    rotary = Rotation(attention.rotary.table(model.context_tokens).to(kernels.device))
    [pages], query_width, kv_width = batch.pages, heads.queries * heads.size, heads.kv * heads.size

    def tensor(width, count=rows):
        return torch.randn(count, width, dtype=kernels.dtype, device=kernels.device)

    x, residual, normed = (tensor(model.hidden_size) for _ in range(3))
    qkv, mixed = tensor(query_width + 2 * kv_width), tensor(query_width)
    found = {}
    for name, matrices in (projections(decoder) | quantised).items():
        found[f"linear: {name}"] = product(kernels, matrices, tensor(matrices[0].outputs))
    output = [decoder.embeddings.output] * 2
    found["linear: logits"] = product(kernels, output, runner.logits[:sequences])
    norms = [layer.branches[1].norm.weight for layer in layers]
    found["rms_norm"] = (
        [partial(kernels.rms_norm, x, norm, 1e-5, normed, residual) for norm in norms],
        *(4 * x.nbytes, 0),
    )
    if isinstance(mlps[0], Experts):
        found |= expert_operations(kernels, mlps, x)
    else:
        gate, up, gated = (tensor(mlps[0].down.inputs) for _ in range(3))
        activate = partial(kernels.activate, gate, "silu", gated, up)
        found["activate"] = [activate] * len(layers), 3 * gate.nbytes, 0
    if recurrent:
        found |= recurrent_operations(kernels, recurrent, sequences, tokens)
    rotate = partial(kernels.rotate_and_store, qkv, heads, batch.positions, rotary)
    found["rotate_and_store"] = [partial(rotate, kv, pages) for kv in levels], 2 * qkv.nbytes, 0
    attend = partial(kernels.paged_attention, qkv[:, :query_width], heads, attention.scale)
    found["paged_attention"] = (
        [partial(attend, kv, pages, mixed) for kv in levels],
        2 * sequences * (earlier + tokens) * kv_width * size + 2 * mixed.nbytes,
        4 * rows * (earlier + (tokens + 1) / 2) * query_width,
    )
    return found


def least_work(decoder, sequences, tokens, earlier):
    """What any implementation of a step has to do: bytes read, and operations."""
    attentions, recurrent, mlps = sublayers(decoder)
    heads, rows = attentions[0].heads, sequences * tokens
    body = sum(matrix.data.numel() for each in projections(decoder).values() for matrix in each)
    head, per_head = decoder.embeddings.output.data.numel(), len(attentions) * heads.size
    cached = 2 * sequences * earlier * heads.kv * per_head
    attention = 4 * rows * (earlier + (tokens + 1) / 2) * heads.queries * per_head
    read, multiplied = expert_work(mlps, rows) if isinstance(mlps[0], Experts) else (0, 0)
    state_bytes, recurrence = recurrent_work(recurrent, sequences, rows)
    return (
        (body + read + head + cached) * decoder.kernels.dtype.itemsize + state_bytes,
        2 * ((body + multiplied) * rows + head * sequences) + attention + recurrence,
    )


def add_request(engine, prompt_tokens, max_tokens):
    prompt = random.choices(range(engine.card.vocabulary), k=prompt_tokens)
    request = make_request(prompt, max_tokens, temperature=0.7, top_p=0.9)
    engine.add(engine.prepare(request))
    return request.id


def time_decode(engine, peer, sequences, sizes):
    """Ours is a whole engine step, from scheduling to text; the peer's, a pass and an argmax."""
    waiting = {add_request(engine, sizes.context, 2 * sizes.rounds + 32) for _ in range(sequences)}
    ids = set(waiting)
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    ours = timed(engine.step, sizes.rounds)
    assert len(engine.step()) == sequences, "a sequence ended before the measurement did"
    for request_id in ids:
        engine.cancel(request_id)

    tokens = torch.randint(engine.card.vocabulary, (sequences, sizes.context), device=peer.device)
    cache = peer(tokens, logits_to_keep=1).cache
    step = partial(peer, tokens[:, :1], cache=cache)
    return ours, timed(lambda: step().logits.argmax(-1).tolist(), sizes.rounds)


def time_prefill(engine, peer, sizes):
    def step():
        add_request(engine, sizes.prefill, 1)
        [output] = engine.step()
        assert output.finished and output.prefill.cached_tokens == 0

    tokens = torch.randint(engine.card.vocabulary, (1, sizes.prefill), device=peer.device)
    theirs = timed(lambda: peer(tokens, logits_to_keep=1).logits.argmax().item(), sizes.rounds)
    return timed(step, sizes.rounds), theirs


def report_kernels(runner, formats, steps, sizes, bandwidth, matrix_rate):
    rows, quantised = [], {}
    if formats:
        [down, *_] = projections(runner.decoder)["down"]
        found = quantised_matrices(runner.decoder.kernels, down.outputs, down.inputs, formats)
        quantised = {f"down, {name}": matrices for name, matrices in found.items()}
    for step, shape in steps.items():
        for name, (launches, moved, computed) in operations(runner, quantised, *shape).items():
            took = device_seconds(runner.decoder.kernels, launches, sizes.rounds)
            shares = {
                "of_bandwidth": moved / took / bandwidth,
                "of_matrix_rate": computed / took / matrix_rate,
            }
            emit(result={"step": step, "kernel": name, "s": took} | shares)
            rows.append((step, name, f"{took * 1e6:,.1f}", *map("{:.0%}".format, shares.values())))
    print_table(("Step", "Kernel", "µs", "Of bandwidth", "Of matrix rate"), rows)


def report_steps(engine, peer, steps, sizes, bandwidth, matrix_rate):
    """Returns the seconds of a decoding step, by the number of sequences."""
    rows, decode_s = [], {}
    for step, (sequences, tokens, earlier) in steps.items():
        read, computed = least_work(engine.runner.decoder, sequences, tokens, earlier)
        if earlier:
            ours, theirs = time_decode(engine, peer, sequences, sizes)
            limit_s, target, decode_s[sequences] = read / bandwidth, DECODE_TARGET, ours.median
        else:
            ours, theirs = time_prefill(engine, peer, sizes)
            limit_s, target = computed / matrix_rate, PREFILL_TARGET
        share = Figure(tuple(limit_s / took for took in ours.samples))
        medians = {"s": ours.median, "limit_s": limit_s, "transformers_s": theirs.median}
        emit(result={"step": step, **medians, "of_limit": share.median, "samples_s": ours.samples})
        times = (f"{took * 1e3:.2f}" for took in medians.values())
        rows.append((step, *times, theirs / ours, share, verdict(share, target)))
    header = ("Step", "ms", "Limit, ms", "transformers, ms", "Speed-up", "Of the limit", "Target")
    print_table(header, rows)
    return decode_s


def report_sampling(kernels, vocabulary, decode_s, sizes):
    """Against a step without drafts, which is the shorter one."""
    rows, logits = [], 3 * torch.randn(1 + sizes.drafts, vocabulary)
    for sequences, step_s in decode_s.items():
        for drafts in (0, sizes.drafts):
            for name, rule in SAMPLING.items():
                draw = partial(Row, logits[: 1 + drafts], [0] * drafts, **rule)
                staged, draws, out = stage([draw(key=i) for i in range(sequences)], kernels.device)
                launch = partial(kernels.sample, staged, draws, Strategy.ACCEPT_ALL, 0, out)
                took = device_seconds(kernels, [launch] * 4, sizes.rounds)
                share = took / step_s
                case = {"sampling": name, "sequences": sequences, "drafts": drafts}
                emit(result=case | {"s": took, "of_step": share})
                met = f"{SAMPLING_TARGET:.0%}, {'met' if share < SAMPLING_TARGET else 'MISSED'}"
                rows.append((sequences, drafts, name, f"{took * 1e6:,.1f}", f"{share:.1%}", met))
    print_table(("Sequences", "Drafts", "Sampling", "µs", "Of a step", "Target"), rows)


@torch.no_grad()
def report(kernels, models, sizes):
    limits = measure_card(kernels, sizes)
    emit(result={"bytes_per_s": limits[0], "operations_per_s": limits[1]})
    print(f"Measured: {limits[0] / 1e9:,.0f} GB/s and {limits[1] / 1e12:,.0f} TFLOP/s")
    print("The targets are those of the 8B model in bfloat16 on an H100.")
    steps = {
        f"decode, {count} x {sizes.context}": (count, 1, sizes.context) for count in sizes.batches
    }
    steps[f"prefill, {sizes.prefill}"] = (1, sizes.prefill, 0)
    for name, shape in models.items():
        print(f"\n## {name}\n")
        engine, peer = build(kernels, shape, sizes)
        decode_s = report_steps(engine, peer, steps, sizes, *limits)
        print()
        report_kernels(engine.runner, QUANTISED.get(name, ()), steps, sizes, *limits)
        print()
        report_sampling(kernels, shape["vocab_size"], decode_s, sizes)
        del engine, peer
        gc.collect()


def shrunk(shape):
    experts = TINY_EXPERTS if "num_experts" in shape else {}
    return shape | TINY_SHAPE | experts | (TINY_HYBRID if "layer_types" in shape else {})


def report_tiny(kernels, models):
    """The same steps at sizes whose figures mean nothing."""
    with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts()):
        report(kernels, {name: shrunk(shape) for name, shape in models.items()}, TINY_SIZES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--emulate", action="store_true", help="rehearse, with no card")
    arguments = parser.parse_args()
    chosen = {name: MODELS[name] for name in arguments.models}
    if arguments.emulate:
        print("Emulated on the CPU, at tiny sizes: these figures say nothing of a GPU.")
        report_tiny(backend(f"emulated-{arguments.dtype}"), chosen)
    else:
        cuda = backend(f"cuda-{arguments.dtype}")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.dtype}")
        report(cuda, chosen, Sizes())
