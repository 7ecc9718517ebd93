"""GGUF files, read, changed and written with the `gguf` library, and the logprobs they give."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from prefixserve.workers.building import assembly
from support.backends import backend
from support.checkpoints import VOCABULARY
from support.engines import make_engine, make_request, run
from support.fake_runner import FixedCosts

PROMPT = random.Random(0).choices(range(3, VOCABULARY - 9), k=80)

# Where a block's float16 scales lie, for the types that `gguf` cannot encode
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
_SCALES_AT |= {kind.name: (0,) for kind in Type if kind.name.startswith("IQ")}


@dataclass(frozen=True)
class GgufContent:
    metadata: dict
    tensors: dict  # of (data, type). Blocks are bytes, with a row's in the last dimension.

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        fields = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
        return cls(fields, {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors})

    def write(self, path, split_tensors=0):
        """Returns the path of the file, or of its first split."""
        metadata = dict(self.metadata)
        architecture = metadata.pop("general.architecture")
        writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_tensors)
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            unsigned = kind == gguf.GGUFValueType.INT32  # as llama.cpp wants its counts
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else kind)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return str(writer.format_shard_names(Path(path))[0])

    def changed(self, metadata=None, tensors=None):
        """None takes one out."""
        both = self.metadata | (metadata or {}), self.tensors | (tensors or {})
        return GgufContent(*({k: v for k, v in d.items() if v is not None} for d in both))

    def decoded(self):
        tensors = {name: (gguf.dequantize(*each), Type.F32) for name, each in self.tensors.items()}
        return replace(self, tensors=tensors)

    def encoded(self, *kinds):
        """The matrices take these types in turn, where their rows are whole blocks."""
        tensors = dict(self.tensors)
        for turn, (name, (data, _)) in enumerate(self.tensors.items()):
            kind = Type[kinds[turn % len(kinds)]]
            small = data.ndim < 2 or any(part in name for part in ("gate_inp", "norm", "conv1d"))
            if not small and not data.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                tensors[name] = encode(data, kind, turn), kind
        return replace(self, tensors=tensors)


def encode(weights, kind, seed=0):
    """For a type that `gguf` cannot encode, random blocks of about the weights' size."""
    if kind.name not in _SCALES_AT:
        return gguf.quantize(weights, kind)
    rng, (count, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(weights.size // count, size), dtype=np.uint8)

    def scaled(factor):
        scales = (
            factor * rng.uniform(0.5, 1, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
        )
        for at, times in zip(
            _SCALES_AT[kind.name], (1, 1.5 if kind == Type.Q2_K else 8), strict=False
        ):
            blocks[:, at : at + 2] = (times * scales).astype(np.float16).view(np.uint8)
        return blocks.reshape(*weights.shape[:-1], -1)

    return scaled(weights.std() / gguf.dequantize(scaled(1), kind).std())


def quick_engine(model, kernels=None, **settings):
    """One that does not time its steps as it starts."""
    with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts()):
        return make_engine(str(model), kernels, **{"max_step_tokens": 48} | settings)


def all_logprobs(model, kernels="cpu", **settings):
    """Of every token, after each of the prompt's, in float32."""
    engine = quick_engine(model, backend(f"{kernels}-float32"), **settings)
    [output] = run(engine, make_request(PROMPT, 1, logprobs=VOCABULARY, prompt_logprobs=True))
    entries = output.prefill.logprobs + output.deltas[0].logprobs
    return torch.tensor([[value for _, value in sorted(entry.top)] for entry in entries])


def oracle_logprobs(model):
    with torch.no_grad():
        return model(torch.tensor([PROMPT]), use_cache=False).logits[0].log_softmax(-1)
