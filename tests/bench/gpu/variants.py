"""Whole steps of each kind, with each setting that changes the kernels, beside the plain engine."""

import gc
import json
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from bench.common.measure import print_table
from bench.gpu.common import random_peer, start_engine, time_prefill, time_steps
from gpu_kit.events import emit
from prefixserve.kernels.quantised import Fp8Activations
from prefixserve.workers.models.loading.packer import Packer
from support.adapters import adapter_in
from support.quantised import random_quantised

ADAPTERS, RANK = 4, 16


def random_adapter(folder, peer):
    """Write a random LoRA adapter of every projection to `folder`, and return it."""
    factors, targets = {}, set()
    for name, module in peer.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            at, (outputs, inputs) = f"base_model.model.model.{name}", module.weight.shape
            factors[f"{at}.lora_A.weight"] = torch.randn(RANK, inputs).half() / inputs
            factors[f"{at}.lora_B.weight"] = torch.randn(outputs, RANK).half() / RANK
            targets.add(name.rpartition(".")[2])
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return adapter_in(folder)


def start_quantised(kernels, peer, sizes, form, activations=None):
    """Start an engine whose layers all copy the same codes, since quantising takes minutes."""
    packed = cache(lambda *shape: kernels.pack(random_quantised(form, *shape, None, activations)))

    def linear(_, name, weight, *others):
        matrix = packed(*weight.shape)
        return replace(matrix, data=matrix.data.clone())

    with mock.patch.object(Packer, "linear", linear):
        return start_engine(kernels, peer, sizes)


def time_kinds(engine, sizes, adapters):
    """Yields each kind of step's name and seconds."""
    batch, context, chunk = max(sizes.batches), sizes.context, sizes.prefill // 2
    others = [context] * (batch - 1)
    kinds = {f"decode, {n} x {context}": ([context] * n, 0) for n in sizes.batches} | {
        f"decode, {len(others)} x {context} and {sizes.long_context}": (
            [sizes.long_context, *others],
            0,
        ),
        f"decode, {len(others)} x {context}, and prefill, {chunk}": (others, chunk),
    }
    for name, (lengths, prefill) in kinds.items():
        yield name, time_steps(engine, lengths, sizes, prefill, adapters)
    yield f"prefill, {sizes.prefill}", time_prefill(engine, sizes, adapters[0])


def report_steps(kernels_with, shape, sizes):
    """Time every variant. `kernels_with(cache type, whether invariant)` makes a back end."""
    kernels, rows, plain_s = kernels_with(None, False), [], {}
    peer = random_peer(kernels, shape, sizes, sizes.long_context)
    lora = {"folder": ".", "max_resident": ADAPTERS, "max_rank": RANK}
    starts = {
        "plain": lambda: start_engine(kernels, peer, sizes),
        "batch_invariant": lambda: start_engine(kernels_with(None, True), peer, sizes),
        "Q4_K": lambda: start_quantised(kernels, peer, sizes, "q4_k"),
        "AWQ": lambda: start_quantised(kernels, peer, sizes, "awq"),
        "FP8 by row": lambda: start_quantised(kernels, peer, sizes, "fp8_by_row", Fp8Activations()),
        "FP8 by block": lambda: start_quantised(kernels, peer, sizes, "fp8", Fp8Activations()),
        "int8 KV": lambda: start_engine(kernels_with(torch.int8, False), peer, sizes),
        "adapters": lambda: start_engine(kernels, peer, sizes, lora=lora),
    }
    with tempfile.TemporaryDirectory() as folder:
        adapters = [random_adapter(Path(folder, str(n)), peer) for n in range(ADAPTERS)]
        for variant, start in starts.items():
            used = adapters if variant == "adapters" else [None]
            for step, took in time_kinds(start(), sizes, used):
                ratio = took.median / plain_s.setdefault(step, took.median)
                figures = {"s": took.median, "of_plain": ratio, "samples_s": took.samples}
                emit(result={"variant": variant, "step": step} | figures)
                rows.append((variant, step, f"{took.median * 1e3:.2f}", f"{ratio:.2f}"))
            gc.collect()
    print_table(("Variant", "Step", "ms", "Of the plain time"), rows)
