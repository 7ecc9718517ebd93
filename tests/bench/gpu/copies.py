"""The host tier's copies of scattered blocks, beside one plain copy of as many pinned bytes."""

import random
from functools import partial

import torch

from bench.common.measure import print_table
from bench.gpu.common import timed
from gpu_kit.events import emit
from prefixserve.workers.runner.page_copier import make_page_copier

BLOCK = 16


def report_copies(kernels_with, shape, sizes):
    kernels, rows = kernels_with(None, False), []
    head_size = shape["hidden_size"] // shape["num_attention_heads"]
    counts = sorted({-(-tokens // BLOCK) for tokens in (1, sizes.context, sizes.long_context)})
    values = 2 * shape["num_key_value_heads"] * head_size
    cache = kernels.allocate_cache(shape["num_hidden_layers"], 2 * counts[-1], BLOCK, values)
    pages = make_page_copier(cache.normal_(), None)
    memory = pages.allocate(0, counts[-1])
    for count in counts:
        blocks = random.sample(range(cache.shape[1]), count)
        locations = (0, blocks, memory, random.sample(range(len(memory)), count))
        host, expected = torch.from_numpy(memory[:count]), cache[:, blocks]
        device = torch.empty_like(host, device=kernels.device)
        directions = {
            "to the host": (partial(pages.save, *locations, held=True), host, device),
            "to the card": (partial(pages.load, *locations), device, host),
        }
        plain_s = {
            name: timed(partial(target.copy_, source, non_blocking=True), sizes.rounds).median
            for name, (_, target, source) in directions.items()
        }
        for name, (copy, _, _) in directions.items():
            if name == "to the card":
                cache[:, blocks] = 0
            took, tokens = timed(copy, sizes.rounds).median, count * BLOCK
            rate, share = host.nbytes / took, plain_s[name] / took
            emit(
                result={"copy": name, "tokens": tokens, "s": took}
                | {"bytes_per_s": rate, "of_plain_rate": share}
            )
            rows.append((name, tokens, f"{took * 1e3:.3f}", f"{rate / 1e9:.1f}", f"{share:.0%}"))
        assert torch.equal(cache[:, blocks], expected), "the blocks came back changed"
    print_table(("Copy", "Tokens", "ms", "GB/s", "Of a plain copy's rate"), rows)
