"""Whole decoding steps with a random EAGLE-3 head of the usual size, beside steps with no head."""

import gc
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from safetensors.torch import load_file

from bench.common.measure import print_table
from bench.gpu.common import random_peer, start_engine, time_steps
from gpu_kit.events import emit
from prefixserve.workers.engine.drafting.head_costs import HeadRecord
from support.heads import Eagle3

DRAFTS = 3
DRAFT_VOCABULARY = 32_000
_LAYER_SIZES = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")


def save_random_head(folder, peer):
    """Return the peer with the head's weights among its own, as `start_engine` reads only those."""
    config = peer.config
    depth = config.num_hidden_layers
    layers = {name: getattr(config, name) for name in _LAYER_SIZES}
    outputs = min(DRAFT_VOCABULARY, config.vocab_size // 2)
    head = Eagle3(peer, (0, depth // 2, depth), outputs, layers=layers).to(peer.dtype)
    head.write(
        folder,
        head.speculators_config("eagle3") | {"eagle_aux_hidden_state_layer_ids": head.taps},
        lambda name: "model.lm_head.weight" if name == "lm_head.weight" else name,
    )
    weights = load_file(folder / "model.safetensors") | peer.state_dict()
    return SimpleNamespace(config=config, state_dict=lambda: weights)


def report_heads(kernels_with, shape, sizes):
    """The head's drafts are made and verified inside overlapped steps, and mostly rejected."""
    kernels, rows, plain_s = kernels_with(None, False), [], {}
    peer = random_peer(kernels, shape, sizes, sizes.context)
    tokens = sorted({batch * each for batch in sizes.batches for each in (1, 1 + DRAFTS)})
    graphs = {"batch_sizes": sizes.batches, "token_counts": tokens}

    def measure(variant, engine, depth=0):
        engine.speculator._drafters.clear()
        for batch in sizes.batches:
            with mock.patch.object(HeadRecord, "best_depth", lambda *_: depth):
                took = time_steps(engine, [sizes.context] * batch, sizes)
            step = f"decode, {batch} x {sizes.context}"
            ratio = took.median / plain_s.setdefault(step, took.median)
            emit(result={"variant": variant, "step": step, "s": took.median, "of_plain": ratio})
            rows.append((variant, step, f"{took.median * 1e3:.2f}", f"{ratio:.2f}"))

    measure("no head", start_engine(kernels, peer, sizes, graphs=graphs))
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        both = save_random_head(Path(folder), peer)
        speculation = {"draft_model": folder}
        engine = start_engine(kernels, both, sizes, graphs=graphs, speculation=speculation)
    measure("a head that does not draft", engine)
    measure(f"{DRAFTS} drafts for each row", engine, DRAFTS)
    assert engine.stats.drafts
    print_table(("Variant", "Step", "ms", "Of the plain time"), rows)
