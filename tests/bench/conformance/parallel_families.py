"""Every family and weight format on 2 and 4 ranks, against one rank, bit for bit.

With --stages, the same on two pipeline stages. With --split-sums, on two ranks of the reference
back end that split their sums as GPUs do, within rounding. With --emulated, a few of them on the
emulated CUDA back end, with graphs: on two ranks within its rounding, and on two stages exactly.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from prefixserve.workers.building import assembly
from prefixserve.workers.models.checkpoint.gguf.file import TYPES
from prefixserve.workers.models.stages import possible_cuts
from prefixserve.workers.parallel.group import Leader
from prefixserve.workers.serving.follower import follow

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.adapters import save_adapter
from support.checkpoints import VOCABULARY, save_model, save_tiny_model
from support.engines import answer
from support.gguf_families import FAMILIES, family_model
from support.gguf_samples import records, sample
from support.quantised_checkpoints import FORMATS, save_mxfp4, save_quantised
from support.ranks import (
    CUTTABLE,
    ForkingLauncher,
    all_logits,
    engine_on,
    follow_splitting_sums,
    logprob_table,
    splitting_sums,
)

FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
NARROW = {"hidden_size": 72, "intermediate_size": 45, "moe_intermediate_size": 22}


def checkpoints(folder):
    """A name, a path and settings for each."""
    for name, fields in FAMILIES.items():
        changes = FOUR_HEADS if "kv_lora_rank" in fields else CUTTABLE.get(name, {})
        model = family_model(name, **changes)
        yield name, save_model(folder / name, model.to(torch.bfloat16)), {}
    for name in records():
        yield f"{name}, GGUF", sample(name).encoded(*TYPES).write(folder / f"{name}.gguf"), {}
    plain = save_tiny_model(folder / "plain", "mixtral", num_local_experts=3)
    for name in FORMATS:
        yield name, save_quantised(plain, folder / name, name)[0], {}
    for name in ("q8_0", "q4_0"):
        yield f"{name} at load", plain, {"quantization": name}
    gpt_oss = save_tiny_model(folder / "gpt", "gpt_oss", num_local_experts=5, sliding_window=16)
    yield "MXFP4 experts", save_mxfp4(gpt_oss, folder / "mxfp4")[0], {}


def on_the_cpu(folder):
    with ExitStack() as stack:
        group_of = cache(lambda size: stack.enter_context(closing(Leader(size, ForkingLauncher()))))
        for name, path, settings in checkpoints(folder):
            one = engine_on(None, path, **settings)
            possible, expected = one.runner.decoder.model.tensor_parallel_sizes, all_logits(one)
            for size in [size for size in (2, 4) if size in possible] or [3]:
                assert all_logits(engine_on(group_of(size), path, **settings)) == expected, name
                print(f"{name}: equal on {size} ranks")


def on_two_stages(folder):
    with closing(Leader(2, ForkingLauncher())) as leader:
        for name, path, settings in checkpoints(folder):
            one = engine_on(None, path, **settings)
            if not possible_cuts(one.runner.decoder.model):
                print(f"{name}: cannot be cut, as its few layers all share KV")
                continue
            staged = engine_on(leader, path, stages=2, **settings)
            assert all_logits(staged) == all_logits(one), name
            print(f"{name}: equal on 2 stages", flush=True)


def with_split_sums(folder):
    launcher = ForkingLauncher(life=follow_splitting_sums)
    with splitting_sums(), closing(Leader(2, launcher)) as leader:
        for name, path, settings in checkpoints(folder):
            one = engine_on(None, path, device="reference", **settings)
            if 2 in one.runner.decoder.model.tensor_parallel_sizes:
                two = engine_on(leader, path, device="reference", **settings)
                expected = logprob_table(one)
                error = (logprob_table(two) - expected).abs().max() / expected.std()
                assert error < 1e-3, name
                print(f"{name}: within {error:.1e} of the logprobs' deviation", flush=True)


def emulated_kernels(*_):
    from support.emulator import emulated_kernels

    kernels = emulated_kernels(torch.float32)
    kernels.call = kernels.gpu._enqueue  # a real capture takes in torch's operations by itself
    return kernels


def follow_emulated(*arguments):
    with mock.patch.object(assembly, "load_kernels", emulated_kernels):
        follow(*arguments)


def on_emulated_gpus(folder):
    def logprobs(engine, **fields):
        entries = answer(engine, range(5, 11), 3, logprobs=VOCABULARY, **fields).logprobs
        return torch.tensor([[value for _, value in sorted(entry.top)] for entry in entries])

    graphs = {"batch_sizes": (1,), "token_counts": (2,)}
    with closing(Leader(2, ForkingLauncher(life=follow_emulated))) as leader:
        for name in ("llama", "qwen3_5_moe_text", "gemma4_text small", "deepseek_v3"):
            heads = FOUR_HEADS if "kv_lora_rank" in FAMILIES[name] else {}
            path = save_model(folder / name, family_model(name, **NARROW | heads))
            settings, fields = {"graphs": graphs, "max_step_tokens": 8}, {}
            if name == "llama":
                settings["lora"] = {"folder": str(folder)}
                fields["adapter"] = save_adapter(folder / "adapter", path)
            expected = logprobs(engine_on(None, path, **settings), **fields)
            engine = engine_on(leader, path, kernels := emulated_kernels(), **settings)
            torch.testing.assert_close(logprobs(engine, **fields), expected, atol=1e-3, rtol=0)
            assert kernels.gpu.replays == 2
            print(f"{name}: close on 2 emulated GPUs")
        path = save_tiny_model(folder / "staged")
        settings = {"graphs": graphs, "max_step_tokens": 8}
        expected = logprobs(engine_on(None, path, emulated_kernels(), **settings))
        staged = engine_on(leader, path, emulated_kernels(), stages=2, **settings)
        assert torch.equal(logprobs(staged), expected)
        print("llama: equal on 2 emulated stages")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    checks = {"stages": on_two_stages, "split-sums": with_split_sums, "emulated": on_emulated_gpus}
    for flag, function in checks.items():
        parser.add_argument(f"--{flag}", dest="check", action="store_const", const=function)
    check = parser.parse_args().check or on_the_cpu
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary))
