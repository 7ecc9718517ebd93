"""Each CUDA kernel and the whole step, beside the card's measured limits and beside transformers.

The weights are random, in the shapes of Llama 3.2 1B, Llama 3.1 8B, a quarter of the layers of
Qwen3-30B-A3B and half of Qwen3.5-9B's, so nothing is downloaded. Both copies of the 8B model, with
their caches, need about 60 GB.
"""

import gc
import sys
from functools import partial
from pathlib import Path

import torch

from prefixserve.kernels.interface import Rotation
from prefixserve.kernels.sampling import Strategy
from prefixserve.workers.engine.warmup import synthetic_step
from prefixserve.workers.models.layers.experts import Experts
from prefixserve.workers.models.layers.mixers.recurrent import Recurrent
from prefixserve.workers.runner.inputs import Shape

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, print_table
from bench.gpu.common import (
    TINY_SIZES,
    Sizes,
    device_seconds,
    measure_card,
    parse_arguments,
    random_peer,
    shrunk,
    start_engine,
    time_prefill,
    time_steps,
    timed,
)
from bench.gpu.experts import expert_operations, expert_work
from bench.gpu.quantised import matmul, quantised_matrices
from bench.gpu.recurrent import recurrent_operations, recurrent_work
from gpu_kit.events import emit
from gpu_kit.plan import MODELS, QUANTISED
from support.sampling import Row, stage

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
DECODE_TARGET = 0.85  # of the bandwidth limit
PREFILL_TARGET = 0.7  # of the matmul rate
SAMPLING_TARGET = 0.03  # of a decoding step, at most


def verdict(ratio, target):
    return f"{target:g}, {'met' if ratio.median >= target else 'MISSED'}"


def sublayers(decoder):
    """Return the attention layers, the recurrent layers, and each layer's feed-forward."""
    mixers, mlps = ([layer.branches[at].sublayer for layer in decoder.layers] for at in (0, 1))
    recurrent = [mixer for mixer in mixers if isinstance(mixer, Recurrent)]
    return [mixer for mixer in mixers if not isinstance(mixer, Recurrent)], recurrent, mlps


def projections(decoder):
    """Return {name of a projection: its matrix in each layer}."""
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
    """Return one step's kernels, as {name: (a launch for each layer, bytes, operations)}.

    Each launch has its own layer's weights and cache, so that none finds them in the card's L2.
    """
    decoder = runner.decoder
    rows = sequences * tokens
    [attention, *_], recurrent, mlps = sublayers(decoder)
    kernels, model, heads = decoder.kernels, decoder.model, attention.heads
    layers = decoder.layers
    size = kernels.dtype.itemsize
    shape = Shape(rows, sequences)
    runner.inputs.fill(
        synthetic_step(runner.capacity, sequences, tokens, 0, earlier).chunks, shape, None
    )
    runner.inputs.staging.upload()
    batch, cache = runner.inputs.batch(shape), runner.cache.normal_()
    levels = [decoder.layout.layer_cache(cache, layer) for layer in model.caches]
    rotary = Rotation(attention.rotary.table(model.context_tokens).to(kernels.device))
    pages = batch.pages[0].for_one_pass()
    query_width = heads.queries * heads.size
    kv_width = heads.kv * heads.size

    def tensor(width, count=rows):
        return torch.randn(count, width, dtype=kernels.dtype, device=kernels.device)

    x, residual, normed = (tensor(model.hidden_size) for _ in range(3))
    qkv, mixed = tensor(query_width + 2 * kv_width), tensor(query_width)
    found = {}
    for name, matrices in (projections(decoder) | quantised).items():
        found[f"linear: {name}"] = matmul(kernels, matrices, tensor(matrices[0].outputs))
    output = [decoder.embeddings.output] * 2
    found["linear: logits"] = matmul(kernels, output, runner.logits[:sequences])
    norms = [layer.branches[1].norm.weight for layer in layers]
    found["rms_norm"] = (
        [partial(kernels.rms_norm, x, norm, 1e-5, normed, residual) for norm in norms],
        4 * x.nbytes,
        0,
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
    """Return the bytes that any implementation of a step must read, and its operations."""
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


def time_peer(peer, sequences, tokens, earlier, rounds):
    """Time one forward pass and an argmax in transformers."""
    ids = torch.randint(peer.config.vocab_size, (sequences, earlier or tokens), device=peer.device)
    step = partial(peer, ids, logits_to_keep=1)
    if earlier:
        step = partial(peer, ids[:, :tokens], cache=step().cache)
    return timed(lambda: step().logits.argmax(-1).tolist(), rounds)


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
    """Time whole steps, and return a decoding step's seconds by the number of sequences."""
    rows, decode_s = [], {}
    for step, (sequences, tokens, earlier) in steps.items():
        read, computed = least_work(engine.runner.decoder, sequences, tokens, earlier)
        if earlier:
            ours = time_steps(engine, [earlier] * sequences, sizes)
            limit_s, target = read / bandwidth, DECODE_TARGET
            decode_s[sequences] = ours.median
        else:
            ours = time_prefill(engine, sizes)
            limit_s, target = computed / matrix_rate, PREFILL_TARGET
        theirs = time_peer(peer, sequences, tokens, earlier, sizes.rounds)
        share = Figure(tuple(limit_s / took for took in ours.samples))
        medians = {"s": ours.median, "limit_s": limit_s, "transformers_s": theirs.median}
        emit(result={"step": step, **medians, "of_limit": share.median, "samples_s": ours.samples})
        times = (f"{took * 1e3:.2f}" for took in medians.values())
        rows.append((step, *times, theirs / ours, share, verdict(share, target)))
    header = ("Step", "ms", "Limit, ms", "transformers, ms", "Speed-up", "Of the limit", "Target")
    print_table(header, rows)
    return decode_s


def report_sampling(kernels, vocabulary, decode_s, sizes):
    """Time sampling as a share of a step without drafts, which is the shorter kind of step."""
    rows, logits = [], 3 * torch.randn(1 + sizes.drafts, vocabulary)
    for sequences, step_s in decode_s.items():
        for drafts in (0, sizes.drafts):
            for name, rule in SAMPLING.items():
                sequence = partial(Row, logits[: 1 + drafts], [0] * drafts, **rule)
                batch = [sequence(key=i) for i in range(sequences)]
                staged, metadata, out = stage(batch, kernels.device)
                launch = partial(kernels.sample, staged, metadata, Strategy.ACCEPT_ALL, 0, out)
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
        peer = random_peer(kernels, shape, sizes, sizes.context)
        engine = start_engine(kernels, peer, sizes)
        decode_s = report_steps(engine, peer, steps, sizes, *limits)
        print()
        report_kernels(engine.runner, QUANTISED.get(name, ()), steps, sizes, *limits)
        print()
        report_sampling(kernels, shape["vocab_size"], decode_s, sizes)
        del engine, peer
        gc.collect()


def report_tiny(kernels, models):
    """Run the report at sizes that emulation can afford. Its figures mean nothing."""
    report(kernels, {name: shrunk(shape) for name, shape in models.items()}, TINY_SIZES)


if __name__ == "__main__":
    names, cuda, emulated = parse_arguments(__doc__, "--models", MODELS)
    chosen = {name: MODELS[name] for name in names}
    if emulated:
        report_tiny(cuda, chosen)
    else:
        report(cuda, chosen, Sizes())
